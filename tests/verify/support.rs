//! Makes tiny images from this machine's own programs, and runs cudabox on them.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::deadline::Deadline;

pub const BINARY: &str = env!("CARGO_BIN_EXE_cudabox");
const PROGRAMS: [&str; 10] = [
    "sh", "cat", "sleep", "id", "stty", "df", "grep", "find", "dd", "wc",
];

/// Creates an [`Image`]. Without Docker, it reports a skip and returns from the test.
macro_rules! image {
    ($files:expr) => {
        image!($files, &[])
    };
    ($files:expr, $changes:expr) => {{
        if crate::skip::lacks_docker() {
            return;
        }
        crate::support::Image::new($files, $changes)
    }};
}
pub(crate) use image;

pub struct Image {
    pub name: String,
    /// The folder in which cudabox runs.
    pub folder: TempDir,
    _deadline: Deadline,
}

impl Image {
    /// Imports an image with a shell and `files`, given as paths and bytes. `changes` are
    /// Dockerfile lines.
    pub fn new(files: &[(&str, &[u8])], changes: &[&str]) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let deadline = Deadline::start();
        let name = format!(
            "cudabox-test-{}-{}:latest",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );

        let mut tar = tar::Builder::new(Vec::new());
        let mut add = |path: &str, bytes: &[u8]| {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o755);
            header.set_size(bytes.len() as u64);
            tar.append_data(&mut header, path.trim_start_matches('/'), bytes)
                .unwrap();
        };
        let programs = PROGRAMS.map(|program| format!("/bin/{program}"));
        for path in programs.iter().cloned().chain(libraries_of(&programs)) {
            if files.iter().all(|(given, _)| *given != path) {
                add(&path, &fs::read(&path).unwrap());
            }
        }
        // Images with the same content and time would share an id, and so each other's containers.
        add("name", name.as_bytes());
        for (path, bytes) in files {
            add(path, bytes);
        }

        let mut import = Command::new("docker");
        import
            .arg("import")
            .args(changes.iter().flat_map(|change| ["--change", change]))
            .args(["-", &name]);
        let imported = with_input(&mut import, &tar.into_inner().unwrap());
        assert!(imported.status.success(), "{}", text(&imported.stderr));
        Self {
            name,
            folder: tempfile::tempdir().unwrap(),
            _deadline: deadline,
        }
    }

    /// Prepares `cudabox COMMAND IMAGE ARGUMENTS`.
    pub fn cudabox(&self, command: &str, arguments: &[&str]) -> Command {
        let mut cudabox = cudabox(self.folder.path());
        cudabox.args([command, &self.name]).args(arguments);
        cudabox
    }

    /// Runs `verify --json`, and asserts that no container is left.
    pub fn verify(&self, arguments: &[&str]) -> VerifyReport {
        let output = self
            .cudabox("verify", &["--json"])
            .args(arguments)
            .output()
            .unwrap();
        assert_eq!(self.container_count(), 0);
        VerifyReport {
            exit: output.status.code().unwrap(),
            json: serde_json::from_slice(&output.stdout).unwrap(),
        }
    }

    pub fn container_count(&self) -> usize {
        let filter = format!("ancestor={}", self.name);
        text(
            &Command::new("docker")
                .args(["ps", "-aq", "--filter", &filter])
                .output()
                .unwrap()
                .stdout,
        )
        .lines()
        .count()
    }

    /// Waits until `holds` is true. The time limit only turns a hang into a failure.
    pub fn wait_until(&self, what: &str, holds: impl Fn() -> bool) {
        let held = (0..1200).any(|_| {
            std::thread::sleep(Duration::from_millis(100));
            holds()
        });
        assert!(held, "{what}");
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        Command::new("docker")
            .args(["rmi", "--force", &self.name])
            .output()
            .ok();
    }
}

pub struct VerifyReport {
    pub exit: i32,
    pub json: Value,
}

impl VerifyReport {
    fn checks(&self) -> &[Value] {
        self.json["images"][0]["checks"]
            .as_array()
            .unwrap_or_else(|| panic!("{:#}", self.json))
    }

    /// Returns `name status` for each check.
    pub fn statuses(&self) -> Vec<String> {
        self.checks()
            .iter()
            .map(|check| format!("{} {}", check["name"], check["status"]).replace('"', ""))
            .collect()
    }

    pub fn detail(&self, name: &str) -> &str {
        self.checks()
            .iter()
            .find(|check| check["name"] == name)
            .unwrap()["detail"]
            .as_str()
            .unwrap()
    }

    pub fn errors(&self) -> Vec<&str> {
        let errors = self.json["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["severity"] == "error");
        errors
            .map(|finding| finding["cause"].as_str().unwrap())
            .collect()
    }
}

pub fn cudabox(folder: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command
        .current_dir(folder)
        .env("CUDABOX_CACHE", folder.join("cache"))
        .stdin(Stdio::null());
    command
}

pub fn with_input(command: &mut Command, input: &[u8]) -> Output {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn libraries_of(programs: &[String]) -> BTreeSet<String> {
    let listing = text(&Command::new("ldd").args(programs).output().unwrap().stdout);
    listing
        .split_whitespace()
        .filter(|word| word.starts_with('/') && !word.ends_with(':'))
        .map(String::from)
        .collect()
}
