//! Tests a full disk, a Docker daemon that dies, and damaged files in the cache.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use super::{BULK, Fixture, flip_a_byte};
use crate::project::Outcome;
use crate::skip;

/// Runs `script` with the cache on a disk of this size. In the script, `$@` is a `cudabox build`
/// command.
fn on_a_small_disk(fixture: &Fixture, size: &str, script: &str) -> Outcome {
    let build = fixture.project.command("build --no-verify");
    let script = format!("mount -t tmpfs -o size={size} small $CUDABOX_CACHE || exit 99\n{script}");
    let mut command = Command::new("unshare");
    command
        .args(["-rm", "sh", "-c", &script, "sh"])
        .arg(build.get_program())
        .args(build.get_args());
    Outcome::of(
        &command
            .current_dir(fixture.project.path(""))
            .envs(fixture.project.env.clone())
            .output()
            .unwrap(),
    )
}

#[test]
fn a_full_disk_is_reported_before_the_download_where_possible() {
    let Some(fixture) = Fixture::small() else {
        return;
    };
    if on_a_small_disk(&fixture, "1m", "true").exit != 0 {
        return skip::unavailable("this user cannot mount a tmpfs in a mount namespace");
    }
    on_a_small_disk(&fixture, "8m", r#""$@""#)
        .exits(3)
        .says("the downloads need 10.5")
        .says("cudabox cache prune");
    assert!(fixture.project.server.offsets(BULK).is_empty());
    let script = r#""$@"; echo "exit $?"; ls -A $CUDABOX_CACHE/store-v1/unfinished; echo grown
        mount -o remount,size=99m $CUDABOX_CACHE && "$@" && "$1" cache check"#;
    on_a_small_disk(&fixture, "16m", script)
        .exits(0)
        .says("No space left on device")
        .says("exit 3\ngrown\n");
}

/// Relays `socket` to the real Docker daemon until a request contains `fatal`, and then closes
/// every connection as if the daemon had died.
fn start_dying_relay(socket: PathBuf, real: PathBuf, fatal: &'static str) {
    let listener = UnixListener::bind(&socket).unwrap();
    let open = Arc::new(Mutex::new(Vec::<UnixStream>::new()));
    let relay = move |mut client: UnixStream| -> io::Result<()> {
        let mut daemon = UnixStream::connect(&real)?;
        open.lock()
            .unwrap()
            .extend([client.try_clone()?, daemon.try_clone()?]);
        let mut answers = daemon.try_clone()?;
        let mut back = client.try_clone()?;
        thread::spawn(move || {
            (
                io::copy(&mut answers, &mut back),
                back.shutdown(Shutdown::Both),
            )
        });
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = client.read(&mut buffer)? {
            daemon.write_all(&buffer[..count])?;
            if String::from_utf8_lossy(&buffer[..count.min(2000)]).contains(fatal) {
                std::fs::remove_file(&socket).ok();
                for stream in open.lock().unwrap().iter() {
                    stream.shutdown(Shutdown::Both).ok();
                }
            }
        }
        daemon.shutdown(Shutdown::Write)
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let relay = relay.clone();
            thread::spawn(move || relay(client));
        }
    });
}

#[test]
fn a_build_recovers_from_a_dead_daemon_and_a_damaged_download() {
    let Some(fixture) = Fixture::small() else {
        return;
    };
    fixture.run("lock").exits(0);

    flip_a_byte(&fixture.bulk_deb());
    fixture
        .run("build --no-verify")
        .exits(3)
        .says(&format!("{BULK} is not the expected file"));
    flip_a_byte(&fixture.bulk_deb());

    // The daemon dies while it loads an image, while a script runs, and while the changes are read.
    for fatal in ["/images/load", "umask 022", "tar --create"] {
        let socket = fixture.cache.path().join("relay");
        start_dying_relay(socket.clone(), fixture.docker_socket(), fatal);
        let mut build = fixture.project.command("build --no-verify");
        Outcome::of(
            &build
                .env("DOCKER_HOST", format!("unix://{}", socket.display()))
                .output()
                .unwrap(),
        )
        .exits(3)
        .says("Docker");
    }
    fixture.build_and_check();
}

#[test]
fn every_damaged_file_of_the_cache_is_replaced_in_one_run() {
    let Some(fixture) = Fixture::small() else {
        return;
    };
    let damage = |folder: &str| {
        let files = fixture.sh(&format!("find $cache/store-v1/{folder} -type f -size +0"));
        assert!(files.lines().count() >= 5);
        for path in files.lines() {
            flip_a_byte(path.as_ref());
        }
    };
    let id = fixture.build_and_check();
    for folder in ["sha256", "records"] {
        fixture.sh("docker rmi $name");
        damage(folder);
        assert_eq!(
            fixture.run("build --no-verify --json").exits(0).json()["images"][0]["id"],
            id
        );
    }

    let export = |out: &str| {
        fixture
            .run(&format!("export oci --out {out} --json"))
            .exits(0)
            .json()["digest"]
            .clone()
    };
    let digest = export("before");
    damage("sha256");
    assert_eq!(export("after"), digest);
    fixture
        .run("export bundle --no-verify --out bundle")
        .exits(0)
        .says("which was damaged");
}
