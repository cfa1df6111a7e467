//! Tests reading signed repositories from a mirror on the loopback interface.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::http::{StatusCode, Uri};
use jiff::Timestamp;
use tempfile::TempDir;

use super::*;
use crate::formats::deb::Origin;
use crate::host::Context;
use crate::model::facts::{Arch, Distro};
use crate::model::{Blob, Cause, RedactedUrl, Result};
use crate::tests::deb_fixtures::{GpgSigner, context_with_cache, deb, gzip};
use crate::tests::skip;

const NVIDIA: &str = "/nvidia/debian12/x86_64";

struct TestMirror {
    files: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    address: RedactedUrl,
    signer: GpgSigner,
    cache: TempDir,
}

impl TestMirror {
    async fn start() -> Self {
        let files = Arc::<Mutex<HashMap<String, Vec<u8>>>>::default();
        let served = files.clone();
        let answer = move |uri: Uri| {
            std::future::ready(
                served
                    .lock()
                    .unwrap()
                    .get(uri.path())
                    .cloned()
                    .ok_or(StatusCode::NOT_FOUND),
            )
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address =
            RedactedUrl::from_trusted(&format!("http://{}", listener.local_addr().unwrap()));
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self {
            files,
            address,
            signer: GpgSigner::new("sign", "never"),
            cache: TempDir::new().unwrap(),
        }
    }

    fn put(&self, path: &str, bytes: Vec<u8>) {
        self.files.lock().unwrap().insert(path.into(), bytes);
    }

    fn get(&self, path: &str) -> Vec<u8> {
        self.files.lock().unwrap()[path].clone()
    }

    /// Publishes a signed index with one package, whose file has this `content`.
    fn publish(&self, folder: &str, index: &str, fields: &str, name: &str, content: &[u8]) {
        let Blob { size, sha256 } = Blob::of(content);
        let stanza = format!(
            "Package: {name}\nVersion: 1\nArchitecture: all\n\
             Filename: ./a.deb\nSize: {size}\nSHA256: {sha256}\n"
        );
        let packed = gzip(stanza.as_bytes());
        let Blob { size, sha256 } = Blob::of(&packed);
        let release = format!("{fields}\nSHA256:\n {sha256}        {size} {index}Packages.gz\n");
        self.put(&format!("{folder}/InRelease"), self.signer.sign(&release));
        self.put(&format!("{folder}/{index}Packages.gz"), packed);
    }

    fn publish_suite(&self, folder: &str, fields: &str, name: &str) {
        self.publish(folder, "main/binary-amd64/", fields, name, b"");
    }

    fn context(&self, trusted: bool, offline: bool) -> Context {
        let mut context = context_with_cache(self.cache.path(), offline);
        let keyring = self.cache.path().join("keyring");
        std::fs::write(&keyring, self.signer.key()).unwrap();
        context.settings.keyring = trusted.then_some(keyring);
        context.settings.debian_mirror = Some(self.address.join("debian"));
        context.settings.nvidia_mirror = self.address.join("nvidia");
        context
    }
}

/// Reads NVIDIA's or the distro's repository, and returns each package's name and origin.
async fn read(context: &Context, origin: Origin) -> Result<Vec<(String, Origin)>> {
    let os = Distro::find("debian 12").unwrap();
    let arch = Arch::Amd64;
    let mirrors = &Mirrors::new(&context.settings, os, arch, &[], Timestamp::now());
    let repositories = Repositories {
        context,
        mirrors,
        os,
        arch,
    };
    let catalogs = match origin {
        Origin::Nvidia => vec![
            repositories
                .nvidia(nvidia_key(context, mirrors, os).await?.as_deref())
                .await?,
        ],
        _ => repositories.distro().await?,
    };
    Ok(catalogs
        .iter()
        .flat_map(|catalog| catalog.names().map(|name| (name.into(), catalog.origin)))
        .collect())
}

#[tokio::test]
async fn a_distros_suites_are_read_and_kept_for_offline_use() {
    if skip::lacks_program("gpg") {
        return;
    }
    let mirror = TestMirror::start().await;
    // The mirror announces files by hash but has none, as partial copies of a mirror do.
    mirror.publish_suite(
        "/debian/dists/bookworm",
        "Codename: bookworm\nAcquire-By-Hash: yes",
        "git",
    );
    let fields = "Codename: bookworm-security\nValid-Until: Fri, 01 Jan 2100 08:00:00 UTC";
    mirror.publish_suite("/debian-security/dists/bookworm-security", fields, "curl");
    assert!(
        read(&mirror.context(true, true), Origin::Debian)
            .await
            .unwrap_err()
            .finding
            .message
            .contains("--offline")
    );
    for offline in [false, true] {
        let context = mirror.context(true, offline);
        let packages = read(&context, Origin::Debian).await.unwrap();
        assert_eq!(
            packages,
            [
                ("git".into(), Origin::Debian),
                ("curl".into(), Origin::DebianSecurity)
            ]
        );
        assert!(
            context.terminal.findings()[0]
                .message
                .contains("no bookworm-updates")
        );
    }
}

#[tokio::test]
async fn an_index_that_is_old_or_of_another_release_is_refused() {
    if skip::lacks_program("gpg") {
        return;
    }
    let mirror = TestMirror::start().await;
    for (fields, words) in [
        ("Codename: bullseye", "it is for bullseye, not bookworm"),
        (
            "Valid-Until: Sat, 01 Jan 2000 08:00:00 UTC",
            "expired on 2000-01-01",
        ),
    ] {
        mirror.publish_suite("/debian/dists/bookworm", fields, "git");
        let error = read(&mirror.context(true, false), Origin::Debian)
            .await
            .unwrap_err();
        assert!(
            error.has_cause(Cause::UntrustedIndex) && error.finding.message.contains(words),
            "{error:?}"
        );
    }
}

#[tokio::test]
async fn a_key_from_the_mirror_itself_is_not_trusted() {
    if skip::lacks_program("gpg") {
        return;
    }
    let mirror = TestMirror::start().await;
    let keyring = deb(
        "",
        &[(
            "./usr/share/keyrings/debian-archive-keyring.gpg",
            &mirror.signer.key(),
        )],
        ".xz",
    );
    mirror.publish(
        "/debian/dists/bookworm",
        "main/binary-amd64/",
        "Origin: Debian",
        "debian-archive-keyring",
        &keyring,
    );
    mirror.put("/debian/a.deb", keyring);
    mirror.publish(NVIDIA, "", "Origin: NVIDIA", "cuda-nvcc-13-0", b"");
    mirror.put(&format!("{NVIDIA}/3bf863cc.pub"), mirror.signer.key());
    for origin in [Origin::Debian, Origin::Nvidia] {
        let error = read(&mirror.context(false, false), origin)
            .await
            .unwrap_err();
        assert!(
            error
                .finding
                .message
                .ends_with("no trusted key has signed it"),
            "{error:?}"
        );
        assert!(error.finding.fix.contains("CUDABOX_KEYRING"));
    }
}

#[tokio::test]
async fn nvidias_flat_index_must_be_the_one_that_was_signed() {
    if skip::lacks_program("gpg") {
        return;
    }
    let mirror = TestMirror::start().await;
    let context = mirror.context(true, false);
    let fields = "Origin: NVIDIA\nArchitecture: x86_64\nDate: Tue, 09 Sep 2025 18:00:00 +0000";
    mirror.publish(NVIDIA, "", fields, "cuda-nvcc-13-0", b"");
    assert_eq!(
        read(&context, Origin::Nvidia).await.unwrap(),
        [("cuda-nvcc-13-0".into(), Origin::Nvidia)]
    );
    mirror.publish(NVIDIA, "", fields, "cuda-nvcc-13-1", b"");
    mirror.put(
        &format!("{NVIDIA}/Packages.gz"),
        gzip(b"an earlier posting"),
    );
    assert!(
        read(&context, Origin::Nvidia)
            .await
            .unwrap_err()
            .has_cause(Cause::HashMismatch)
    );
}

#[tokio::test]
async fn a_cached_catalog_replaces_its_index_and_is_rebuilt_when_damaged() {
    if skip::lacks_program("gpg") {
        return;
    }
    let mirror = TestMirror::start().await;
    mirror.publish(NVIDIA, "", "Origin: NVIDIA", "cuda-nvcc-13-0", b"");
    let first = read(&mirror.context(true, false), Origin::Nvidia)
        .await
        .unwrap();
    let offline = mirror.context(true, true);
    let path = std::fs::read_dir(mirror.cache.path().join("catalogs-v1"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let intact = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, intact.replace("nvcc", "nvcd")).unwrap();
    assert_eq!(read(&offline, Origin::Nvidia).await.unwrap(), first);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), intact);
    std::fs::remove_file(
        offline
            .store
            .path(&Blob::of(&mirror.get(&format!("{NVIDIA}/Packages.gz"))).sha256),
    )
    .unwrap();
    assert_eq!(read(&offline, Origin::Nvidia).await.unwrap(), first);
}
