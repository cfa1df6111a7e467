//! Ends a test run in which a test hangs, and shows what every process is waiting for. Test
//! crates include this file with `#[path]`.

use std::io::Write;
use std::process::{self, Command};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

/// Several times as long as the slowest test takes on two cores.
const LIMIT: Duration = Duration::from_secs(20 * 60);

/// Ends the process unless it is dropped within [`LIMIT`]. The harness cannot stop a single test.
pub struct Deadline {
    _cancel_on_drop: Sender<()>,
}

impl Deadline {
    pub fn start() -> Self {
        // The harness names each thread after its test.
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            if receiver.recv_timeout(LIMIT) == Err(RecvTimeoutError::Timeout) {
                report_hang(&test);
                process::exit(101);
            }
        });
        Self {
            _cancel_on_drop: sender,
        }
    }
}

fn report_hang(test: &str) {
    // Arguments are left out, because those of other programs may hold tokens.
    let columns = "pid,stat,etime,time,wchan:24,comm";
    let processes = Command::new("ps")
        .args(["-e", "--forest", "-o", columns])
        .output()
        .map_or_else(
            |error| format!("cannot run ps: {error}"),
            |ps| String::from_utf8_lossy(&ps.stdout).into_owned(),
        );
    let seconds = LIMIT.as_secs();
    let report = format!("{test} has not ended after {seconds} s.\n{processes}\n");
    // The harness captures `eprintln!`, and would never get to print it.
    std::io::stderr().write_all(report.as_bytes()).unwrap();
}
