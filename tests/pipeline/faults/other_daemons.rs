//! Tests how cudabox works with other container daemons, through a relay that rewrites the real
//! daemon's responses. The responses are those of Docker 28.5.2 with the containerd image store,
//! and of Podman 4.3.1.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use serde_json::{Value, json};

use super::Fixture;
use crate::project::DEBIAN;

/// A rule of the relay: a text to find in a request's first line, and a function that rewrites the
/// body of the response. If the function returns `None`, the relay answers 404.
type Rewrite = (&'static str, fn(&str) -> Option<String>);

const CONTAINERD_STORE: Rewrite = ("/info", |body| {
    edit_json(body, |info| {
        info["DriverStatus"] = json!([["driver-type", "io.containerd.snapshotter.v1"]])
    })
});

/// Starts a relay with these rules, and points the fixture's commands at it.
fn start_relay(fixture: &mut Fixture, rewrites: &'static [Rewrite]) {
    let real = fixture.docker_socket();
    let socket = fixture.cache.path().join("relay");
    let listener = UnixListener::bind(&socket).unwrap();
    fixture
        .project
        .env
        .push(("DOCKER_HOST", format!("unix://{}", socket.display())));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let real = real.clone();
            thread::spawn(move || relay(client, &real, rewrites));
        }
    });
}

/// Serves one request. The daemon is told to close the connection after it.
fn relay(mut client: UnixStream, real: &Path, rewrites: &[Rewrite]) -> io::Result<()> {
    let mut request = BufReader::new(client.try_clone()?);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if request.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    if !head.to_lowercase().contains("upgrade") {
        head.insert_str(head.len() - 2, "Connection: close\r\n");
    }
    let rewrite = rewrites
        .iter()
        .find(|(part, _)| head.lines().next().unwrap().contains(part));
    // The real daemon would contact a real registry.
    if head.contains("/distribution/") {
        return respond(&mut client, rewrite.and_then(|(_, change)| change("")));
    }
    let mut daemon = UnixStream::connect(real)?;
    daemon.write_all(head.as_bytes())?;
    let mut onward = daemon.try_clone()?;
    thread::spawn(move || {
        io::copy(&mut request, &mut onward).and_then(|_| onward.shutdown(Shutdown::Write))
    });
    let Some((_, change)) = rewrite else {
        io::copy(&mut daemon, &mut client)?;
        return client.shutdown(Shutdown::Both);
    };
    let mut response = String::new();
    daemon.read_to_string(&mut response)?;
    let body: String = response
        .lines()
        .filter(|line| line.starts_with('{'))
        .collect();
    let rewritten = if response.starts_with("HTTP/1.1 200") {
        change(&body)
    } else {
        None
    };
    respond(&mut client, rewritten)
}

fn respond(client: &mut UnixStream, body: Option<String>) -> io::Result<()> {
    let status = if body.is_some() {
        "200 OK"
    } else {
        "404 Not Found"
    };
    let body = body.unwrap_or_else(|| json!({"message": "not found"}).to_string());
    write!(
        client,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )?;
    client.shutdown(Shutdown::Both)
}

fn edit_json(body: &str, change: impl FnOnce(&mut Value)) -> Option<String> {
    let mut value = serde_json::from_str(body).unwrap();
    change(&mut value);
    Some(value.to_string())
}

#[test]
fn an_image_that_docker_could_not_unpack_is_neither_built_nor_fresh() {
    fn fail_to_unpack(body: &str) -> Option<String> {
        let name = body.split_once("Loaded image: ")?.1.split('\\').next()?;
        if name.starts_with("cudabox-packages") {
            return Some(format!("{body}\n"));
        }
        let why = "apply layer error for \"docker.io/library/x:latest\": failed to extract layer sha256:1: write /a: no space left on device";
        Some(format!(
            "{body}\n{}\n",
            json!({"stream": format!("Error unpacking image {name}: {why}\n")})
        ))
    }
    let Some(mut fixture) = Fixture::small() else {
        return;
    };
    start_relay(&mut fixture, &[("/images/load", fail_to_unpack)]);
    fixture
        .run("build --no-verify")
        .exits(3)
        .says("no space left on device")
        .says("free some space");
    fixture.project.env.pop();
    assert_eq!(
        fixture.run("build --no-verify --json").exits(0).json()["built"],
        true
    );
}

#[test]
fn a_failed_builds_images_do_not_stall_a_build_whose_cache_has_no_record_of_them() {
    let keys = "cuda: {version: 12.9, profile: runtime}\nsteps: [{run: exit 7}]";
    let Some(mut fixture) = Fixture::new(keys) else {
        return;
    };
    fixture.run("build --no-verify").exits(1);
    fixture.sh(r#"docker images cudabox-packages | grep "$name.*-preloaded""#);
    fixture.sh("rm -r $cache/store-v1/records");

    start_relay(&mut fixture, &[CONTAINERD_STORE]);
    fixture
        .run("build --no-verify")
        .exits(1)
        .says("failed with exit status 7");
}

#[test]
fn an_image_that_lacks_a_layer_counts_as_absent() {
    let Some(mut fixture) = Fixture::small() else {
        return;
    };
    start_relay(
        &mut fixture,
        &[("/images/cudabox-test-debian", |body| {
            edit_json(body, |image| image["RootFS"] = json!({}))
        })],
    );
    fixture
        .run("lock --offline")
        .exits(3)
        .says("Docker lacks the base");
}

#[test]
fn a_base_is_locked_by_digest_only_if_a_registry_has_that() {
    const DIGESTS: Rewrite = ("/images/cudabox-test-debian", |body| {
        edit_json(body, |image| {
            image["RepoDigests"] = json!([format!("{}@{}", *DEBIAN, image["Id"].as_str().unwrap())])
        })
    });
    const PUBLISHED: Rewrite = ("/distribution/", |_| {
        Some(json!({"Descriptor": {}, "Platforms": []}).to_string())
    });
    for (rewrites, has_digest) in [
        (&[CONTAINERD_STORE, DIGESTS][..], false),
        (&[CONTAINERD_STORE, DIGESTS, PUBLISHED], true),
    ] {
        let Some(mut fixture) = Fixture::small() else {
            return;
        };
        start_relay(&mut fixture, rewrites);
        fixture.run("lock").exits(0);
        assert_eq!(
            fixture
                .project
                .read("cudabox.yaml.lock")
                .contains("@sha256:"),
            has_digest
        );
    }
}

#[test]
fn podman_gives_the_commands_exit_status() {
    const REWRITES: [Rewrite; 2] = [
        ("/version", |body| {
            edit_json(body, |version| {
                version["Components"] = json!([{"Name": "Podman Engine", "Version": "4.3.1"}])
            })
        }),
        ("condition=removed", |_| {
            Some(json!({"StatusCode": 0, "Error": null}).to_string())
        }),
    ];
    let Some(mut fixture) = Fixture::small() else {
        return;
    };
    start_relay(&mut fixture, &REWRITES);
    let mut run = fixture
        .project
        .command(&format!("run {} --gpus none -- sh -c", *DEBIAN));
    assert_eq!(run.arg("exit 7").output().unwrap().status.code(), Some(7));
}
