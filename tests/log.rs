//! Tests the debug log that `CUDABOX_LOG` turns on, by locking against a mirror on loopback.

use std::process::Command;
use std::{fs, io};

use axum::Router;
use axum::http::StatusCode;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

const PASSWORD: &str = "hunter2";
const PATH_TOKEN: &str = "in-the-path";
const TOKEN: &str = "opensesame";
/// This recipe is locked without Docker, and only needs the mirrors that are set below.
const RECIPE: &str = "os: debian 12\nbase: bootstrap\ncuda: 12\n";

/// The result of `cudabox lock` against a mirror that answers every request with 404.
struct LockRun {
    /// The mirror's URL without its credentials.
    mirror: String,
    exit_code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl LockRun {
    fn new(filter: Option<&str>, flags: &[&str]) -> io::Result<Self> {
        let runtime = Runtime::new()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let address = listener.local_addr()?;
        let router = Router::new().fallback(async || StatusCode::NOT_FOUND);
        runtime.spawn(async move { axum::serve(listener, router).await });

        let folder = TempDir::new()?;
        fs::write(folder.path().join("cudabox.yaml"), RECIPE)?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_cudabox"));
        command
            .arg("lock")
            .args(flags)
            .current_dir(&folder)
            .env_clear();
        command
            .env("HOME", folder.path())
            .env("CUDABOX_CACHE", folder.path().join("cache"));
        command.env("DOCKER_HOST", format!("tcp://{address}"));
        // Windows cannot open a socket without this variable.
        command.envs(std::env::var_os("SystemRoot").map(|value| ("SystemRoot", value)));
        for setting in [
            "DEBIAN_MIRROR",
            "DEBIAN_SNAPSHOTS",
            "NVIDIA_MIRROR",
            "NVIDIA_DOWNLOADS",
            "PYTHON_INDEX",
        ] {
            let url = format!("http://me:{PASSWORD}@{address}/{PATH_TOKEN}/mirror?token={TOKEN}");
            command.env(format!("CUDABOX_{setting}"), url);
        }
        if let Some(filter) = filter {
            command.env("CUDABOX_LOG", filter);
        }

        let output = command.output()?;
        Ok(Self {
            mirror: format!("http://{address}"),
            exit_code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    }

    fn log_lines(&self) -> Vec<&str> {
        self.stderr
            .lines()
            .filter(|line| line.contains(" DEBUG "))
            .collect()
    }

    /// Returns whether one line of the log contains all of `fragments`.
    fn has_logged(&self, fragments: &[&str]) -> bool {
        self.log_lines()
            .iter()
            .any(|line| fragments.iter().all(|fragment| line.contains(fragment)))
    }
}

#[test]
fn requests_and_cache_decisions_are_logged_without_secrets() {
    let run = LockRun::new(Some("debug"), &[]).unwrap();
    let request = format!("GET {}/", run.mirror);
    assert!(
        run.has_logged(&[&request, "answered 404"]),
        "{}",
        run.stderr
    );
    assert!(
        run.has_logged(&[&run.mirror, "is_cached=false"]),
        "{}",
        run.stderr
    );
    assert!(
        !run.log_lines().concat().contains(PATH_TOKEN),
        "{}",
        run.stderr
    );
    for text in [PASSWORD, TOKEN, "a log line is hidden"] {
        assert!(!run.stderr.contains(text), "{}", run.stderr);
    }
    assert!(
        run.log_lines()
            .iter()
            .all(|line| line.contains(" DEBUG cudabox::")),
        "{}",
        run.stderr
    );
    assert_eq!(run.stdout, "");
}

#[test]
fn a_request_that_offline_refuses_is_logged() {
    let run = LockRun::new(Some("debug"), &["--offline"]).unwrap();
    assert!(
        run.has_logged(&[&run.mirror, "refused because of --offline"]),
        "{}",
        run.stderr
    );
    assert!(!run.has_logged(&["answered"]), "{}", run.stderr);
}

#[test]
fn nothing_is_logged_without_a_filter() {
    for filter in [None, Some("")] {
        let run = LockRun::new(filter, &[]).unwrap();
        assert!(
            run.stderr.contains(&run.mirror),
            "the mirror was not asked: {}",
            run.stderr
        );
        assert!(run.log_lines().is_empty(), "{}", run.stderr);
    }
}

#[test]
fn a_target_narrows_the_log() {
    let target = "cudabox::host::store::http";
    let run = LockRun::new(Some(&format!("{target}=debug")), &[]).unwrap();
    assert!(run.has_logged(&["answered 404"]), "{}", run.stderr);
    assert!(
        run.log_lines().iter().all(|line| line.contains(target)),
        "{}",
        run.stderr
    );
}

#[test]
fn a_bad_filter_is_an_input_error() {
    let run = LockRun::new(Some("cudabox=loud"), &[]).unwrap();
    assert_eq!(run.exit_code, Some(2), "{}", run.stderr);
    assert!(
        run.stderr.contains("CUDABOX_LOG is not a log filter"),
        "{}",
        run.stderr
    );
}
