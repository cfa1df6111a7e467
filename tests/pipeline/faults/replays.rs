//! Other engines' habits, replayed by a relay in front of this one. Their words are those of Docker 28.5.2 with the
//! containerd image store, and of Podman 4.3.1.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use serde_json::{Value, json};

use super::Scene;
use crate::project::DEBIAN;

/// A part of a request's first line, and what to make of the real engine's answer. No answer is a 404.
type Habit = (&'static str, fn(&str) -> Option<String>);

/// Points the scene's commands at a relay with these habits.
fn imitate(scene: &mut Scene, habits: &'static [Habit]) {
    let real = scene.engine_socket();
    let socket = scene.cache.path().join("relay");
    let listener = UnixListener::bind(&socket).unwrap();
    scene.project.env.push(("DOCKER_HOST", format!("unix://{}", socket.display())));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let real = real.clone();
            thread::spawn(move || relay(client, &real, habits));
        }
    });
}

/// Serves one request, since the engine is told to close the connection after it.
fn relay(mut client: UnixStream, real: &Path, habits: &[Habit]) -> io::Result<()> {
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
    let habit = habits.iter().find(|(part, _)| head.lines().next().unwrap().contains(part));
    // The real engine would ask a real registry.
    if head.contains("/distribution/") {
        return answer(&mut client, habit.and_then(|(_, change)| change("")));
    }
    let mut engine = UnixStream::connect(real)?;
    engine.write_all(head.as_bytes())?;
    let mut onward = engine.try_clone()?;
    thread::spawn(move || io::copy(&mut request, &mut onward).and_then(|_| onward.shutdown(Shutdown::Write)));
    let Some((_, change)) = habit else {
        io::copy(&mut engine, &mut client)?;
        return client.shutdown(Shutdown::Both);
    };
    let mut said = String::new();
    engine.read_to_string(&mut said)?;
    let body: String = said.lines().filter(|line| line.starts_with('{')).collect();
    answer(&mut client, said.starts_with("HTTP/1.1 200").then(|| change(&body)).flatten())
}

fn answer(client: &mut UnixStream, body: Option<String>) -> io::Result<()> {
    let status = if body.is_some() { "200 OK" } else { "404 Not Found" };
    let body = body.unwrap_or_else(|| json!({"message": "not found"}).to_string());
    write!(client, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
    client.shutdown(Shutdown::Both)
}

fn edit(body: &str, change: impl FnOnce(&mut Value)) -> Option<String> {
    let mut value = serde_json::from_str(body).unwrap();
    change(&mut value);
    Some(value.to_string())
}

#[test]
fn an_image_that_the_engine_could_not_unpack_is_neither_built_nor_fresh() {
    fn fail_to_unpack(body: &str) -> Option<String> {
        let name = body.split_once("Loaded image: ")?.1.split('\\').next()?;
        if name.starts_with("cudabox-packages") {
            return Some(format!("{body}\n"));
        }
        let why = "apply layer error for \"docker.io/library/x:latest\": failed to extract layer sha256:1: write /a: no space left on device";
        Some(format!("{body}\n{}\n", json!({"stream": format!("Error unpacking image {name}: {why}\n")})))
    }
    let Some(mut scene) = Scene::small() else { return };
    imitate(&mut scene, &[("/images/load", fail_to_unpack)]);
    scene.run("build --no-verify").exits(3).says("no space left on device").says("free some space");
    scene.project.env.pop();
    assert_eq!(scene.run("build --no-verify --json").exits(0).json()["built"], true);
}

#[test]
fn an_image_that_lacks_a_layer_counts_as_absent() {
    let Some(mut scene) = Scene::small() else { return };
    imitate(&mut scene, &[("/images/cudabox-test-debian", |body| edit(body, |image| image["RootFS"] = json!({})))]);
    scene.run("lock --offline").exits(3).says("Docker lacks the base");
}

#[test]
fn a_base_is_locked_by_digest_only_if_a_registry_has_that() {
    const STORE: Habit = ("/info", |body| {
        edit(body, |info| info["DriverStatus"] = json!([["driver-type", "io.containerd.snapshotter.v1"]]))
    });
    const DIGESTS: Habit = ("/images/cudabox-test-debian", |body| {
        edit(body, |image| image["RepoDigests"] = json!([format!("{}@{}", *DEBIAN, image["Id"].as_str().unwrap())]))
    });
    const PUBLISHED: Habit = ("/distribution/", |_| Some(json!({"Descriptor": {}, "Platforms": []}).to_string()));
    for (habits, has_digest) in [(&[STORE, DIGESTS][..], false), (&[STORE, DIGESTS, PUBLISHED], true)] {
        let Some(mut scene) = Scene::small() else { return };
        imitate(&mut scene, habits);
        scene.run("lock").exits(0);
        assert_eq!(scene.project.read("cudabox.yaml.lock").contains("@sha256:"), has_digest);
    }
}

#[test]
fn podman_gives_the_commands_exit_status() {
    const HABITS: [Habit; 2] = [
        ("/version", |body| {
            edit(body, |version| version["Components"] = json!([{"Name": "Podman Engine", "Version": "4.3.1"}]))
        }),
        ("condition=removed", |_| Some(json!({"StatusCode": 0, "Error": null}).to_string())),
    ];
    let Some(mut scene) = Scene::small() else { return };
    imitate(&mut scene, &HABITS);
    let mut run = scene.project.command(&format!("run {} --gpus none -- sh -c", *DEBIAN));
    assert_eq!(run.arg("exit 7").output().unwrap().status.code(), Some(7));
}
