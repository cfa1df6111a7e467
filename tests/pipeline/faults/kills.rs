//! `kill -9` and Ctrl-C, at seeded moments.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::{BULK, Scene};
use crate::project::Seen;
use crate::publishing::{KEYS, publish};
use crate::registry::Registry;

struct Killer<'a> {
    scene: &'a Scene,
    moments: fastrand::Rng,
    victims: Vec<u32>,
}

impl Killer<'_> {
    /// On a busy machine, every seeded moment may come before the download has begun.
    fn stop_during_download(&mut self) {
        let mut build = self.scene.project.command("build --no-verify").stderr(Stdio::null()).spawn().unwrap();
        let has_begun = || {
            !self.scene.project.server.offsets(BULK).is_empty()
                && !self.scene.sh("find $cache/store-v1/partial -size +200k 2> /dev/null || true").is_empty()
        };
        while !has_begun() {
            assert!(build.try_wait().unwrap().is_none(), "the build ended before its download was seen");
            std::thread::sleep(Duration::from_millis(10));
        }
        build.kill().unwrap();
        build.wait().unwrap();
        self.victims.push(build.id());
    }

    /// Runs a command until it has been stopped `count` times. `after` is told of each run whether it ended by itself.
    fn harass(&mut self, arguments: &str, count: usize, mut within: Duration, after: impl Fn(bool)) {
        let goal = self.victims.len() + count;
        while self.victims.len() < goal {
            let mut command = self.scene.project.command(arguments);
            let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let started = Instant::now();
            let moment = started + within.mul_f64(self.moments.f64());
            while Instant::now() < moment && child.try_wait().unwrap().is_none() {
                std::thread::sleep(Duration::from_millis(2));
            }
            let (pid, signal) = (child.id(), if self.moments.bool() { 9 } else { 2 });
            if child.try_wait().unwrap().is_none() {
                self.scene.sh(&format!("kill -{signal} {pid}"));
            }
            let output = child.wait_with_output().unwrap();
            let was_stopped = output.status.signal() == Some(signal) || output.status.code() == Some(130);
            assert!(!String::from_utf8_lossy(&output.stderr).contains("panicked"), "{output:?}");
            match was_stopped {
                true => self.victims.push(pid),
                false => {
                    Seen::of(&output).exits(0);
                    within = within.min(started.elapsed());
                }
            }
            self.scene.run("cache check").exits(0);
            after(!was_stopped);
        }
    }
}

#[test]
fn fifty_kills_change_nothing() {
    let Some((mut scene, registry)) = Scene::new(KEYS).zip(Registry::start()) else { return };
    scene.project.env.push(("DOCKER_CONFIG", registry.docker_config()));
    // How long each takes undisturbed only says where the moments must lie.
    let timed = |arguments: &str| {
        let started = Instant::now();
        scene.run(arguments).exits(0);
        started.elapsed()
    };
    let push = |tag: &str| publish(&registry, &format!("--allow-untested --tag {tag}"));
    let (locking, building, pushing) = (timed("lock"), timed("build --no-verify"), timed(&push("calm")));
    let (lock, digest) = (scene.project.read("cudabox.yaml.lock"), registry.tag("calm").unwrap());
    let forget = || drop(scene.run("cache prune --all").exits(0));
    let mut killer = Killer { scene: &scene, moments: fastrand::Rng::with_seed(8), victims: Vec::new() };

    scene.sh("rm cudabox.yaml.lock");
    forget();
    let undated = |lock: &str| Vec::from_iter(lock.lines().filter(|it| !it.starts_with("date")).map(String::from));
    killer.harass("lock", 15, locking, |has_ended| {
        match std::fs::read_to_string(scene.project.path("cudabox.yaml.lock")) {
            Ok(text) => assert_eq!(undated(&text), undated(&lock)),
            Err(_) => assert!(!has_ended),
        }
        scene.sh("rm -f cudabox.yaml.lock");
    });
    crate::project::write(&scene.project.path("cudabox.yaml.lock"), &lock);

    let habits = &scene.project.server.habits;
    habits.lock().unwrap().log.clear();
    habits.lock().unwrap().is_slow = true;
    killer.stop_during_download();
    killer.harass("build --no-verify", 14, Duration::from_millis(600), |_| {});
    habits.lock().unwrap().is_slow = false;
    killer.harass("build --no-verify", 10, building / 2, |has_ended| {
        if has_ended {
            scene.sh("docker rmi $name; rm -r $cache/store-v1/records");
        }
    });
    scene.recovers();
    let offsets = scene.project.server.offsets(BULK);
    assert!(offsets.is_sorted() && offsets.last() > Some(&0), "a download goes on where it stopped: {offsets:?}");

    let push = push("rough").replace("team/cuda", "team/rough");
    let tag = || registry.tag_in("team/rough", "rough");
    killer.harass(&push, 10, pushing / 2, |has_ended| {
        assert!(tag() == Some(digest.clone()) || tag().is_none() && !has_ended)
    });
    scene.run(&push).exits(0);
    assert_eq!((tag(), killer.victims.len()), (Some(digest), 50));

    forget();
    let owners = scene.sh(r#"docker ps --all --format '{{.Label "cudabox.pid"}}'"#);
    assert!(!owners.lines().any(|pid| pid.parse().is_ok_and(|pid| killer.victims.contains(&pid))), "{owners}");
    assert_eq!(
        scene.sh("ls -A; docker images -q $name; find $cache -type f -size +0"),
        "cudabox.yaml\ncudabox.yaml.lock\n"
    );
}

#[test]
fn a_killed_builds_containers_do_not_keep_its_unfinished_images() {
    let Some(scene) = Scene::small() else { return };
    scene.recovers();
    // A nameless image and a named one, each held by a container. No process has an id above 2^22.
    scene.sh(r#"
        space="$(cat /proc/sys/kernel/random/boot_id) $(readlink /proc/self/ns/pid)"
        for start in create "run --detach"; do
            from=$(docker create $name true)
            docker commit --change "LABEL cudabox.key=cudabox-packages:$name" $from cudabox-packages:$name
            docker rm $from
            docker $start --rm --label "cudabox.pid-space=$space" --label cudabox.pid=9999999 \
                cudabox-packages:$name sleep 60
        done"#);
    scene.recovers();
}
