//! Reports that a test, or a part of one, did not run. Each test crate includes this file with
//! `#[path]`.
#![allow(
    dead_code,
    reason = "each test crate uses only some of these functions"
)]

use std::io::Write;
use std::process::Command;
use std::sync::LazyLock;

/// Reports that the test needs a tool that is not installed, or a Docker daemon.
///
/// # Panics
///
/// Panics when the variable `CI` is set, because `.ci/install` must supply every such tool.
#[track_caller]
pub fn missing(what: &str) {
    report(&format!("needs {what}"));
    assert!(
        std::env::var_os("CI").is_none(),
        "CI is set, so this test may not be skipped: it needs {what}"
    );
}

/// Reports that the test needs something that CI cannot install: other people's data, a privilege
/// or another kind of machine. This never fails the test.
pub fn unavailable(why: &str) {
    report(why);
}

/// Returns true, after a call to [`missing`], if `program` cannot be started.
#[track_caller]
pub fn lacks_program(program: &str) -> bool {
    let is_missing = Command::new(program).arg("--version").output().is_err();
    if is_missing {
        missing(program);
    }
    is_missing
}

/// Returns true, after a call to [`missing`], if the `docker` client cannot reach a daemon.
#[track_caller]
pub fn lacks_docker() -> bool {
    static DOCKER_ANSWERS: LazyLock<bool> = LazyLock::new(|| {
        Command::new("docker")
            .arg("version")
            .output()
            .is_ok_and(|output| output.status.success())
    });
    if !*DOCKER_ANSWERS {
        missing("the Docker client and a running Docker daemon");
    }
    !*DOCKER_ANSWERS
}

fn report(reason: &str) {
    // The test harness names each thread after its test.
    let line = format!(
        "skipped {}: {reason}\n",
        std::thread::current().name().unwrap_or("a test")
    );
    // The harness hides what a passing test prints with `eprintln!`, but not a direct write.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
