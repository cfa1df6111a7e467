//! Tests mirrors that are damaged, or behind a password, a proxy or a private certificate
//! authority. The cache's unit tests cover servers that stall, reset and throttle.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use super::{Fixture, flip_a_byte};
use crate::nvidia;
use crate::project::{Outcome, sh};

/// Locks from an empty cache with these variables, and asserts that no password is printed and that
/// a lock is written only on success.
fn lock_with(fixture: &Fixture, env: &[(&str, &str)]) -> Outcome {
    fixture.sh("rm -rf cudabox.yaml.lock $cache/*");
    let outcome = Outcome::of(
        &fixture
            .project
            .command("lock")
            .envs(env.iter().copied())
            .output()
            .unwrap(),
    );
    assert_eq!(
        fixture.project.path("cudabox.yaml.lock").exists(),
        outcome.exit == 0
    );
    assert!(!outcome.text.contains("hunter"), "{}", outcome.text);
    outcome
}

#[test]
fn an_index_that_is_not_what_was_signed_is_refused() {
    let Some(fixture) = Fixture::small() else {
        return;
    };
    let folder = nvidia::repository(&fixture.project.server);
    let assert_refused = |change: &dyn Fn(), words: &str| {
        sh(&folder, "mkdir kept && cp InRelease Packages.gz kept");
        change();
        lock_with(&fixture, &[]).exits(3).says(words);
        sh(&folder, "mv kept/* . && rmdir kept");
        fixture.run("lock").exits(0);
    };
    assert_refused(
        &|| flip_a_byte(&folder.join("Packages.gz")),
        "Packages.gz is not the expected file",
    );
    assert_refused(
        &|| drop(sh(&folder, "echo | gzip > Packages.gz")),
        "in the middle of an update",
    );
    assert_refused(
        &|| drop(sh(&folder, "sed -i s/NVIDIA/Other/ InRelease")),
        "no trusted key has signed it",
    );
    assert_refused(
        &|| drop(sh(&folder, "cp Release InRelease")),
        "it is not a signed file",
    );
    assert_refused(
        &|| drop(sh(&folder, "rm InRelease")),
        "InRelease answered 404",
    );
}

const HTTPS_SERVER: &str = "
import http.server, ssl
server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain('site.pem', 'site.key')
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
import sys, threading
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()";

#[test]
fn a_password_a_proxy_and_a_private_authority_are_used() {
    let Some(fixture) = Fixture::small() else {
        return;
    };
    let server = &fixture.project.server;
    let wrong = format!("{}/cuda/repos", server.url.replace("//", "//me:hunter3@"));
    lock_with(&fixture, &[("CUDABOX_NVIDIA_MIRROR", &wrong)])
        .exits(3)
        .says("answered 401")
        .says("credentials");

    // Nothing listens there, so only the proxy can have answered.
    let closed = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let mirror = format!("http://me:hunter2@{closed}/cuda/repos");
    let proxy = server.url.replace("//", "//me:hunter4@");
    let proxies = [
        ("http_proxy", &*proxy),
        ("HTTP_PROXY", &proxy),
        ("no_proxy", ""),
        ("NO_PROXY", ""),
    ];
    lock_with(
        &fixture,
        &[&proxies[..], &[("CUDABOX_NVIDIA_MIRROR", &mirror)]].concat(),
    )
    .exits(0);
    assert!(
        !server
            .offsets(&format!("http://{closed}/cuda/repos"))
            .is_empty()
    );

    let certificates =
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=company -keyout company.key -out company.pem
        $new -subj /CN=site -keyout site.key -out site.pem -CA company.pem -CAkey company.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    sh(server.root(), certificates);
    let mut https = Command::new("python3");
    https
        .args(["-c", HTTPS_SERVER])
        .current_dir(server.root())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut https = https.stderr(Stdio::null()).spawn().unwrap();
    let port = BufReader::new(https.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let mirror = format!("https://127.0.0.1:{port}/cuda/repos");
    let authority = server.root().join("company.pem");
    lock_with(&fixture, &[("CUDABOX_NVIDIA_MIRROR", &mirror)])
        .exits(3)
        .says("SSL_CERT_FILE");
    lock_with(
        &fixture,
        &[
            ("CUDABOX_NVIDIA_MIRROR", &mirror),
            ("SSL_CERT_FILE", authority.to_str().unwrap()),
        ],
    )
    .exits(0);
    https.wait().unwrap();
}

#[test]
fn a_version_that_the_mirror_has_dropped_comes_from_the_snapshots() {
    let Some(mut fixture) = Fixture::small() else {
        return;
    };
    let snapshots = format!(
        "{}/snapshots",
        fixture.project.server.url.replace("//", "//me:hunter2@")
    );
    fixture
        .project
        .env
        .push(("CUDABOX_DEBIAN_SNAPSHOTS", snapshots));
    let server = &fixture.project.server;
    let into_debian = r#"
        export GNUPGHOME=$PWD/gnupg; mkdir -p debian/pool debian/dists/bookworm/main/binary-amd64
        mv cuda/repos/*/*/bulk* debian/pool && cd debian && index=main/binary-amd64/Packages.gz
        dpkg-scanpackages pool | gzip > dists/bookworm/$index && cd dists/bookworm
        printf 'SHA256:\n %s %s %s\n' "$(sha256sum < $index | cut -c-64)" "$(wc -c < $index)" $index |
            gpg --batch --digest-algo SHA256 --clearsign > InRelease"#;
    sh(server.root(), into_debian);
    nvidia::sign(server);
    fixture.run("lock").exits(0);
    fixture.sh("sed -i 's/^date = .*/date = \"2026-02-28T10:00:00Z\"/' cudabox.yaml.lock");

    sh(server.root(), "mv debian/pool gone");
    let refused = fixture
        .run("build --no-verify")
        .exits(3)
        .says("/debian/pool/bulk_1_all.deb answered 404");
    refused
        .says("/snapshots/debian/20260228T100000Z/pool/bulk_1_all.deb")
        .says("cudabox lock");
    sh(
        server.root(),
        "mkdir -p snapshots/debian/20260301T100000Z && mv gone snapshots/debian/20260301T100000Z/pool",
    );
    fixture.build_and_check();
}
