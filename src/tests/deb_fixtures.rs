//! What the tests of this module are made from: real keys, debs and indexes, only tiny.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::host::store::Store;
use crate::host::{Context, Terminal};

/// Says why a test does nothing, past the harness's capture.
pub fn skip(why: &str) {
    writeln!(std::io::stderr(), "SKIPPED {}: {why}", std::thread::current().name().unwrap_or_default()).unwrap();
}

pub fn installed(program: &str) -> bool {
    let found = Command::new(program).arg("--version").output().is_ok();
    if !found {
        skip(&format!("{program} is not installed"));
    }
    found
}

/// Another party's file, which is not in this repository.
pub fn outside(name: &str) -> Option<Vec<u8>> {
    let bytes = fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data").join(name)).ok();
    if bytes.is_none() {
        skip(&format!("../shared/data/{name} is absent"));
    }
    bytes
}

pub fn context(cache: &Path, offline: bool) -> Context {
    let mut context = Context::new(&Terminal::default(), offline).unwrap();
    context.store = Store::new(cache, context.http.clone(), context.terminal.clone());
    context.settings.cache = cache.to_owned();
    context
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A package whose members are compressed as `ending` says.
pub fn deb(control: &str, files: &[(&str, &[u8])], ending: &str) -> Vec<u8> {
    let pack = |files: &[(&str, &[u8])]| {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, bytes) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, path, *bytes).unwrap();
        }
        let plain = archive.into_inner().unwrap();
        match ending {
            ".gz" => gzip(&plain),
            ".xz" => liblzma::encode_all(plain.as_slice(), 0).unwrap(),
            ".zst" => zstd::encode_all(plain.as_slice(), 1).unwrap(),
            _ => plain,
        }
    };
    let mut deb = ar::Builder::new(Vec::new());
    for (name, bytes) in [
        ("debian-binary".to_owned(), b"2.0\n".to_vec()),
        (format!("control.tar{ending}"), pack(&[("./control", control.as_bytes())])),
        (format!("data.tar{ending}"), pack(files)),
    ] {
        deb.append(&ar::Header::new(name.into_bytes(), bytes.len() as u64), bytes.as_slice()).unwrap();
    }
    deb.into_inner().unwrap()
}

/// gpg with one key of its own.
pub struct Signer(TempDir);

impl Signer {
    /// `usage` and `lifetime` are gpg's, as in `sign` and `2d`.
    pub fn new(usage: &str, lifetime: &str) -> Self {
        Self::with_options(&[], usage, lifetime)
    }

    pub fn with_options(options: &[&str], usage: &str, lifetime: &str) -> Self {
        let signer = Self(TempDir::new().unwrap());
        signer.gpg(&[options, &["--quick-generate-key", "Mirror", "rsa2048", usage, lifetime]].concat(), b"");
        signer
    }

    pub fn gpg(&self, arguments: &[&str], input: &[u8]) -> Vec<u8> {
        let mut command = Command::new("gpg");
        command.env("GNUPGHOME", self.0.path()).args(["--batch", "--passphrase", ""]).args(arguments);
        let mut gpg = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        gpg.stdin.take().unwrap().write_all(input).unwrap();
        let output = gpg.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub fn sign(&self, text: &str) -> Vec<u8> {
        self.gpg(&["--clearsign"], text.as_bytes())
    }

    pub fn key(&self) -> Vec<u8> {
        self.gpg(&["--export"], b"")
    }

    pub fn fingerprint(&self) -> String {
        let listing = String::from_utf8(self.gpg(&["--with-colons", "--list-keys"], b"")).unwrap();
        listing.lines().find_map(|line| line.strip_prefix("fpr")).unwrap().trim_matches(':').to_owned()
    }

    /// Imports the revocation that gpg wrote with the key.
    pub fn revoke(&self) {
        let path = self.0.path().join(format!("openpgp-revocs.d/{}.rev", self.fingerprint()));
        self.gpg(&["--import"], fs::read_to_string(path).unwrap().replace(":-----BEGIN", "-----BEGIN").as_bytes());
    }
}

impl Drop for Signer {
    fn drop(&mut self) {
        Command::new("gpgconf").env("GNUPGHOME", self.0.path()).args(["--kill", "gpg-agent"]).output().ok();
    }
}
