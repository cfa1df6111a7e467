//! Tests that a lack of Docker, permission or network gives one error message and exit code 3.

use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, path::Path};

use crate::project::{Outcome, Project, QUICKSTART};

#[track_caller]
fn assert_one_error(outcome: Outcome, words: &str) {
    let outcome = outcome.exits(3).says(words);
    assert_eq!(
        outcome
            .text
            .lines()
            .filter(|line| line.starts_with("error: "))
            .count(),
        1,
        "{}",
        outcome.text
    );
    assert!(outcome.json()["error"].as_str().unwrap().contains(words));
}

#[test]
fn a_missing_docker_daemon_is_one_error() {
    let mut project = Project::with_real_mirrors(QUICKSTART);
    project.env.push((
        "DOCKER_HOST",
        format!("unix://{}", project.path("absent.sock").display()),
    ));
    assert_one_error(project.run("build --json"), "Docker is not running");
    // An impossible stack is refused before Docker is looked for.
    project.run("build --set cuda.version=12.9").exits(1);
}

#[test]
fn a_forbidden_docker_socket_is_one_error() {
    let project = Project::with_real_mirrors(QUICKSTART);
    let socket = project.path("docker.sock");
    let program = project.path("cudabox");
    let _listener = UnixListener::bind(&socket).unwrap();
    let allow =
        |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    allow(&socket, 0);
    allow(&project.path(""), 0o755);
    crate::project::sh(
        Path::new("/"),
        &format!("cp {} {}", env!("CARGO_BIN_EXE_cudabox"), program.display()),
    );
    let mut command = Command::new(program);
    command
        .args(["build", "--json"])
        .current_dir(project.path(""))
        .env("DOCKER_HOST", format!("unix://{}", socket.display()));
    // Root may use any socket, so the command runs as nobody.
    if fs::metadata(&socket).unwrap().uid() == 0 {
        command.uid(65534);
    }
    assert_one_error(
        Outcome::of(&command.output().unwrap()),
        "may not use Docker's socket",
    );
}

#[test]
fn an_unreachable_mirror_is_one_error() {
    let mut project = Project::with_real_mirrors(QUICKSTART);
    let closed = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    project
        .env
        .push(("CUDABOX_DEBIAN_MIRROR", format!("http://{closed}/debian")));
    assert_one_error(project.run("lock --json"), "cannot fetch http://127.0.0.1");
    assert_one_error(project.run("lock --json --offline"), "--offline forbids");
}
