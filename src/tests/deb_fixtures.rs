//! Creates tiny but real signing keys and debs for the tests of apt and of the Debian formats.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::skip;
use crate::host::store::Store;
use crate::host::{Context, Terminal};
use crate::model::LogError;

/// Reads a third party's file that is not in this repository. If it is absent, the test is reported
/// as skipped.
pub fn read_third_party_file(name: &str) -> Option<Vec<u8>> {
    let bytes = fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../shared/data")
            .join(name),
    )
    .ok();
    if bytes.is_none() {
        skip::unavailable(&format!("../shared/data/{name} is absent"));
    }
    bytes
}

pub fn context_with_cache(cache: &Path, offline: bool) -> Context {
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

/// Builds a `.deb` whose members have the compression suffix `ending`, such as `.xz`.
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
        (
            format!("control.tar{ending}"),
            pack(&[("./control", control.as_bytes())]),
        ),
        (format!("data.tar{ending}"), pack(files)),
    ] {
        deb.append(
            &ar::Header::new(name.into_bytes(), bytes.len() as u64),
            bytes.as_slice(),
        )
        .unwrap();
    }
    deb.into_inner().unwrap()
}

/// A temporary gpg home that holds one generated key.
pub struct GpgSigner(TempDir);

impl GpgSigner {
    /// Generates a key. `usage` and `lifetime` are in gpg's syntax, such as `sign` and `2d`.
    pub fn new(usage: &str, lifetime: &str) -> Self {
        Self::with_options(&[], usage, lifetime)
    }

    pub fn with_options(options: &[&str], usage: &str, lifetime: &str) -> Self {
        let signer = Self(TempDir::new().unwrap());
        signer.gpg(
            &[
                options,
                &["--quick-generate-key", "Mirror", "rsa2048", usage, lifetime],
            ]
            .concat(),
            b"",
        );
        signer
    }

    /// Runs gpg with `input` on its standard input, and returns its standard output.
    pub fn gpg(&self, arguments: &[&str], input: &[u8]) -> Vec<u8> {
        let mut command = Command::new("gpg");
        command
            .env("GNUPGHOME", self.0.path())
            .args(["--batch", "--passphrase", ""])
            .args(arguments);
        let mut gpg = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        gpg.stdin.take().unwrap().write_all(input).unwrap();
        let output = gpg.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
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
        listing
            .lines()
            .find_map(|line| line.strip_prefix("fpr"))
            .unwrap()
            .trim_matches(':')
            .to_owned()
    }

    /// Revokes the key, by importing the certificate that gpg generated with it.
    pub fn revoke(&self) {
        let path = self
            .0
            .path()
            .join(format!("openpgp-revocs.d/{}.rev", self.fingerprint()));
        self.gpg(
            &["--import"],
            fs::read_to_string(path)
                .unwrap()
                .replace(":-----BEGIN", "-----BEGIN")
                .as_bytes(),
        );
    }
}

impl Drop for GpgSigner {
    fn drop(&mut self) {
        Command::new("gpgconf")
            .env("GNUPGHOME", self.0.path())
            .args(["--kill", "gpg-agent"])
            .output()
            .log_error("stop gpg-agent");
    }
}
