//! Tests that commands recover from `kill -9` and Ctrl-C, sent at random moments from a fixed seed.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::{BULK, Fixture};
use crate::project::Outcome;
use crate::publishing::{KEYS, publish};
use crate::registry::Registry;

/// Starts cudabox commands and stops them with signals.
struct Interrupter<'a> {
    fixture: &'a Fixture,
    random: fastrand::Rng,
    stopped_pids: Vec<u32>,
}

impl Interrupter<'_> {
    /// Kills a build in the middle of a download. On a busy machine, every random moment could come
    /// before the download has begun.
    fn stop_during_download(&mut self) {
        let mut build = self
            .fixture
            .project
            .command("build --no-verify")
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let has_begun = || {
            !self.fixture.project.server.offsets(BULK).is_empty()
                && !self
                    .fixture
                    .sh("find $cache/store-v1/partial -size +200k 2> /dev/null || true")
                    .is_empty()
        };
        while !has_begun() {
            assert!(
                build.try_wait().unwrap().is_none(),
                "the build ended before its download was seen"
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        build.kill().unwrap();
        build.wait().unwrap();
        self.stopped_pids.push(build.id());
    }

    /// Runs a command again and again until a signal has stopped it `count` times. After each run,
    /// it calls `after` with whether the command ended by itself.
    fn interrupt_repeatedly(
        &mut self,
        arguments: &str,
        count: usize,
        mut within: Duration,
        after: impl Fn(bool),
    ) {
        let goal = self.stopped_pids.len() + count;
        while self.stopped_pids.len() < goal {
            let mut command = self.fixture.project.command(arguments);
            let mut child = command
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap();
            let started = Instant::now();
            let moment = started + within.mul_f64(self.random.f64());
            while Instant::now() < moment && child.try_wait().unwrap().is_none() {
                std::thread::sleep(Duration::from_millis(2));
            }
            let pid = child.id();
            let signal = if self.random.bool() { 9 } else { 2 };
            if child.try_wait().unwrap().is_none() {
                self.fixture.sh(&format!("kill -{signal} {pid}"));
            }
            let output = child.wait_with_output().unwrap();
            let was_stopped =
                output.status.signal() == Some(signal) || output.status.code() == Some(130);
            assert!(
                !String::from_utf8_lossy(&output.stderr).contains("panicked"),
                "{output:?}"
            );
            if was_stopped {
                self.stopped_pids.push(pid);
            } else {
                Outcome::of(&output).exits(0);
                within = within.min(started.elapsed());
            }
            self.fixture.run("cache check").exits(0);
            after(!was_stopped);
        }
    }
}

#[test]
fn fifty_kills_change_nothing() {
    let Some(mut fixture) = Fixture::new(KEYS) else {
        return;
    };
    let Some(registry) = Registry::start() else {
        return;
    };
    fixture
        .project
        .env
        .push(("DOCKER_CONFIG", registry.docker_config()));
    // These times are not asserted. They only set the range of the random moments.
    let time = |arguments: &str| {
        let started = Instant::now();
        fixture.run(arguments).exits(0);
        started.elapsed()
    };
    let push = |tag: &str| publish(&registry, &format!("--allow-untested --tag {tag}"));
    let lock_time = time("lock");
    let build_time = time("build --no-verify");
    let push_time = time(&push("calm"));
    let lock = fixture.project.read("cudabox.yaml.lock");
    let digest = registry.tag("calm").unwrap();
    let empty_the_cache = || drop(fixture.run("cache prune --all").exits(0));
    let mut interrupter = Interrupter {
        fixture: &fixture,
        random: fastrand::Rng::with_seed(8),
        stopped_pids: Vec::new(),
    };

    fixture.sh("rm cudabox.yaml.lock");
    empty_the_cache();
    let without_date = |lock: &str| {
        Vec::from_iter(
            lock.lines()
                .filter(|it| !it.starts_with("date"))
                .map(String::from),
        )
    };
    interrupter.interrupt_repeatedly("lock", 15, lock_time, |has_ended| {
        match std::fs::read_to_string(fixture.project.path("cudabox.yaml.lock")) {
            Ok(text) => assert_eq!(without_date(&text), without_date(&lock)),
            Err(_) => assert!(!has_ended),
        }
        fixture.sh("rm -f cudabox.yaml.lock");
    });
    crate::project::write(&fixture.project.path("cudabox.yaml.lock"), &lock);

    let state = &fixture.project.server.state;
    state.lock().unwrap().log.clear();
    state.lock().unwrap().is_slow = true;
    interrupter.stop_during_download();
    interrupter.interrupt_repeatedly("build --no-verify", 14, Duration::from_millis(600), |_| {});
    state.lock().unwrap().is_slow = false;
    interrupter.interrupt_repeatedly("build --no-verify", 10, build_time / 2, |has_ended| {
        if has_ended {
            fixture.sh("docker rmi $name; rm -r $cache/store-v1/records");
        }
    });
    fixture.build_and_check();
    let offsets = fixture.project.server.offsets(BULK);
    assert!(
        offsets.is_sorted() && offsets.last() > Some(&0),
        "a download goes on where it stopped: {offsets:?}"
    );

    let push = push("rough").replace("team/cuda", "team/rough");
    let tag = || registry.tag_in("team/rough", "rough");
    interrupter.interrupt_repeatedly(&push, 10, push_time / 2, |has_ended| {
        assert!(tag() == Some(digest.clone()) || tag().is_none() && !has_ended)
    });
    fixture.run(&push).exits(0);
    assert_eq!((tag(), interrupter.stopped_pids.len()), (Some(digest), 50));

    empty_the_cache();
    let owners = fixture.sh(r#"docker ps --all --format '{{.Label "cudabox.pid"}}'"#);
    assert!(
        !owners.lines().any(|pid| pid
            .parse()
            .is_ok_and(|pid| interrupter.stopped_pids.contains(&pid))),
        "{owners}"
    );
    assert_eq!(
        fixture.sh("ls -A; docker images -q $name; find $cache -type f -size +0"),
        "cudabox.yaml\ncudabox.yaml.lock\n"
    );
}

#[test]
fn a_killed_builds_containers_do_not_keep_its_unfinished_images() {
    let Some(fixture) = Fixture::small() else {
        return;
    };
    fixture.build_and_check();
    // The script leaves an unnamed and a named image, each held by a container. The containers'
    // owner is dead for certain, because no process has an id above 2^22.
    fixture.sh(r#"
        space="$(cat /proc/sys/kernel/random/boot_id) $(readlink /proc/self/ns/pid)"
        for start in create "run --detach"; do
            from=$(docker create $name true)
            docker commit --change "LABEL cudabox.key=cudabox-packages:$name" $from cudabox-packages:$name
            docker rm $from
            docker $start --rm --label "cudabox.pid-space=$space" --label cudabox.pid=9999999 \
                cudabox-packages:$name sleep 60
        done"#);
    fixture.build_and_check();
}
