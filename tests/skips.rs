//! A skipped test is visible in a plain `cargo test`, and a missing tool fails it under CI.
//!
//! Each test starts this test program again, and the copy of the test that runs there skips itself.

#[path = "support/skip.rs"]
mod skip;

use std::process::Command;

/// This variable is set in the copy of the test program.
const CHILD: &str = "CUDABOX_TEST_SKIP_CHILD";

fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// Runs the current test in a new process, and returns whether it passed and its stderr.
fn run_in_child(under_ci: bool) -> (bool, String) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command
        .env(CHILD, "1")
        .env_remove("CI")
        .env_remove("RUST_TEST_NOCAPTURE");
    if under_ci {
        command.env("CI", "true");
    }
    let output = command.output().unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn a_missing_tool_is_visible_and_fails_under_ci() {
    if is_child() {
        return assert!(skip::lacks_program("no-such-program"));
    }
    let line = "skipped a_missing_tool_is_visible_and_fails_under_ci: needs no-such-program\n";
    assert_eq!(run_in_child(false), (true, line.into()));
    assert_eq!(run_in_child(true), (false, line.into()));
}

#[test]
fn an_unavailable_thing_is_visible_and_never_fails() {
    if is_child() {
        return skip::unavailable("this machine has no GPU");
    }
    let line = "skipped an_unavailable_thing_is_visible_and_never_fails: this machine has no GPU\n";
    assert_eq!(run_in_child(false), (true, line.into()));
    assert_eq!(run_in_child(true), (true, line.into()));
}
