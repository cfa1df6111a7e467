//! Tests `--host` and `--gpu-host` against Docker daemons that the tests start themselves.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::matrix::statuses;
use crate::project::{Outcome, sh, write};
use crate::publishing::{KEYS, project, publish};
use crate::skip::{self, lacks_docker, lacks_program};

/// A Docker daemon with no images. It runs in its own mount, network and process namespaces, so
/// that killing it leaves nothing behind.
struct Daemon {
    host: String,
    process: Child,
    folder: TempDir,
}

impl Daemon {
    /// Starts a daemon. If this machine cannot, reports a skip and returns `None`.
    fn start() -> Option<Self> {
        if lacks_docker() || lacks_program("dockerd") || lacks_program("unshare") {
            return None;
        }
        if !Command::new("unshare")
            .args(["--mount", "--net", "true"])
            .output()
            .unwrap()
            .status
            .success()
        {
            skip::unavailable("only root can start another Docker daemon");
            return None;
        }
        let folder = TempDir::new().unwrap();
        let root = folder.path().display();
        let name = &folder.path().file_name().unwrap().to_string_lossy()[4..];
        write(&folder.path().join("daemon.json"), "{}");
        let command = format!(
            "--mount --net --pid --fork --kill-child --mount-proc dockerd -H unix://{root}/socket --data-root {root}/data \
             --exec-root {root}/run --pidfile {root}/pid --config-file {root}/daemon.json --containerd-namespace {name} \
             --containerd-plugins-namespace {name}-plugins --bridge=none --iptables=false"
        );
        let log = folder.path().join("log");
        let mut unshare = Command::new("unshare");
        unshare
            .args(command.split(' '))
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap());
        let mut daemon = Self {
            host: format!("unix://{root}/socket"),
            process: unshare.spawn().unwrap(),
            folder,
        };
        while daemon.process.try_wait().unwrap().is_none() {
            if Command::new("docker")
                .args(["-H", &daemon.host, "version"])
                .output()
                .unwrap()
                .status
                .success()
            {
                return Some(daemon);
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        panic!(
            "dockerd ended before it answered:\n{}",
            fs::read_to_string(log).unwrap()
        );
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

#[test]
fn a_matrix_over_two_docker_hosts_finishes_when_one_is_killed() {
    let Some((project, registry)) = project() else {
        return;
    };
    let Some(mut first) = Daemon::start() else {
        return;
    };
    let Some(second) = Daemon::start() else {
        return;
    };
    project.write_bootstrap_recipe(&format!(
        "{KEYS}\n- run: sleep 3; echo {} > /name\nmatrix: {{cuda: [12.8, 12.9], env.N: [a, b]}}",
        project.name
    ));
    project.run("lock").exits(0);
    let flags = format!(
        "--allow-untested --json --host {} --host {}",
        first.host, second.host
    );
    let mut child = project
        .command(&publish(&registry, &flags))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    // When this line appears, the first daemon is in the middle of its first entry.
    assert!(lines.any(|line| line.contains("[cuda12.8-a] `run` steps have a network")));
    first.process.kill().unwrap();
    let rest = Vec::from_iter(lines).join("\n");
    assert!(rest.contains("moving on without it"), "{rest}");
    let json = Outcome::of(&child.wait_with_output().unwrap())
        .exits(0)
        .json();
    assert_eq!(
        statuses(&json),
        [
            "cuda12.8-a ok",
            "cuda12.8-b ok",
            "cuda12.9-a ok",
            "cuda12.9-b ok"
        ]
    );
    for image in json["images"].as_array().unwrap() {
        let tag = image["tags"][0]["tag"].as_str().unwrap();
        assert_eq!(Value::from(registry.tag(tag)), image["digest"]);
    }
    project
        .run(&format!("build --host {}", first.host))
        .exits(3)
        .says("Docker does not answer");
}

#[test]
fn the_checks_run_on_the_gpu_host() {
    let Some((project, registry)) = project() else {
        return;
    };
    let Some(gpu_daemon) = Daemon::start() else {
        return;
    };
    let run = || {
        project
            .run(&publish(
                &registry,
                &format!("--allow-untested --json --gpu-host {}", gpu_daemon.host),
            ))
            .exits(0)
    };
    let id = run().says("Sending").json()["images"][0]["id"].clone();
    let events = format!(
        "docker -H {} events --since 0 --until 0s --filter event=exec_die --format {{{{.From}}}}",
        gpu_daemon.host
    );
    assert!(sh(gpu_daemon.folder.path(), &events).contains(id.as_str().unwrap()));
    assert!(!run().text.contains("Sending"));
}
