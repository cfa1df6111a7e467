//! A full disk, an engine that dies, and a store that rots.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use super::{BULK, Scene, flip_a_byte};
use crate::project::Seen;
use crate::skip;

/// Runs `script` with a cache of this size. `$@` is a build.
fn on_a_small_disk(scene: &Scene, size: &str, script: &str) -> Seen {
    let build = scene.project.command("build --no-verify");
    let script = format!("mount -t tmpfs -o size={size} small $CUDABOX_CACHE || exit 99\n{script}");
    let mut command = Command::new("unshare");
    command.args(["-rm", "sh", "-c", &script, "sh"]).arg(build.get_program()).args(build.get_args());
    Seen::of(&command.current_dir(scene.project.path("")).envs(scene.project.env.clone()).output().unwrap())
}

#[test]
fn a_full_disk_is_named_before_the_download_if_it_can_be() {
    let Some(scene) = Scene::small() else { return };
    if on_a_small_disk(&scene, "1m", "true").exit != 0 {
        return skip::unavailable("this user cannot mount a tmpfs in a mount namespace");
    }
    on_a_small_disk(&scene, "8m", r#""$@""#).exits(3).says("the downloads need 10.5").says("cudabox cache prune");
    assert!(scene.project.server.offsets(BULK).is_empty());
    let script = r#""$@"; echo "exit $?"; ls -A $CUDABOX_CACHE/store-v1/unfinished; echo grown
        mount -o remount,size=99m $CUDABOX_CACHE && "$@" && "$1" cache check"#;
    on_a_small_disk(&scene, "16m", script).exits(0).says("No space left on device").says("exit 3\ngrown\n");
}

/// A socket that leads to the real engine until a request has `fatal`, and then to nothing.
fn mortal_engine(socket: PathBuf, real: PathBuf, fatal: &'static str) {
    let (listener, open) = (UnixListener::bind(&socket).unwrap(), Arc::new(Mutex::new(Vec::<UnixStream>::new())));
    let relay = move |mut client: UnixStream| -> io::Result<()> {
        let mut engine = UnixStream::connect(&real)?;
        open.lock().unwrap().extend([client.try_clone()?, engine.try_clone()?]);
        let (mut answers, mut back) = (engine.try_clone()?, client.try_clone()?);
        thread::spawn(move || (io::copy(&mut answers, &mut back), back.shutdown(Shutdown::Both)));
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = client.read(&mut buffer)? {
            engine.write_all(&buffer[..count])?;
            if String::from_utf8_lossy(&buffer[..count.min(2000)]).contains(fatal) {
                std::fs::remove_file(&socket).ok();
                open.lock().unwrap().iter().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
            }
        }
        engine.shutdown(Shutdown::Write)
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let relay = relay.clone();
            thread::spawn(move || relay(client));
        }
    });
}

#[test]
fn a_build_outlives_a_dead_engine_and_a_flipped_byte() {
    let Some(scene) = Scene::small() else { return };
    scene.run("lock").exits(0);

    flip_a_byte(&scene.bulk());
    scene.run("build --no-verify").exits(3).says(&format!("{BULK} is not the expected file"));
    flip_a_byte(&scene.bulk());

    // While it loads an image, while a script runs, and while the changes are read.
    for fatal in ["/images/load", "umask 022", "tar --create"] {
        let socket = scene.cache.path().join("engine");
        mortal_engine(socket.clone(), scene.engine_socket(), fatal);
        let mut build = scene.project.command("build --no-verify");
        Seen::of(&build.env("DOCKER_HOST", format!("unix://{}", socket.display())).output().unwrap())
            .exits(3)
            .says("Docker");
    }
    scene.recovers();
}

#[test]
fn every_damaged_file_of_the_cache_is_replaced_in_one_run() {
    let Some(scene) = Scene::small() else { return };
    let damage = |folder: &str| {
        let files = scene.sh(&format!("find $cache/store-v1/{folder} -type f -size +0"));
        assert!(files.lines().count() >= 5);
        files.lines().for_each(|path| flip_a_byte(path.as_ref()));
    };
    let id = scene.recovers();
    for folder in ["sha256", "records"] {
        scene.sh("docker rmi $name");
        damage(folder);
        assert_eq!(scene.run("build --no-verify --json").exits(0).json()["images"][0]["id"], id);
    }

    let export = |out: &str| scene.run(&format!("export oci --out {out} --json")).exits(0).json()["digest"].clone();
    let digest = export("before");
    damage("sha256");
    assert_eq!(export("after"), digest);
    scene.run("export bundle --no-verify --out bundle").exits(0).says("which was damaged");
}
