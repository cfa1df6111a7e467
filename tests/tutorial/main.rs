//! Follows the tutorial and the guides as a reader would: saves the files that a page shows, runs
//! the commands in its `console` blocks, and compares their exit codes and output with the page.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod output;
mod page;
#[path = "../support/skip.rs"]
mod skip;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use page::{ShownCommand, Step};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

/// The name of the tutorial's folder, and therefore of its image.
const TUTORIAL_PROJECT: &str = "hello-cuda";

#[test]
fn tutorial() {
    if skip::lacks_docker() {
        return;
    }
    // A name of its own keeps the test away from an image that someone built from the tutorial.
    let name = format!("cudabox-test-tutorial-{}", process::id());
    let markdown = TUTORIAL.replace(TUTORIAL_PROJECT, &name);

    let mut shell = Shell::new("tutorial");
    let mut images = BuiltImages::default();
    for step in steps_of(&markdown) {
        shell.follow(&step);
        images.record(&name);
    }
}

/// The README's example is the tutorial's first build, so it need not be built a second time.
#[test]
fn the_readme_quotes_the_tutorial() {
    for step in steps_of(include_str!("../../README.md")) {
        match step {
            Step::SaveFile { content, .. } => assert!(TUTORIAL.contains(&content), "{content}"),
            Step::Run(shown) => {
                let lines: Vec<&str> = shown.output.iter().map(String::as_str).collect();
                assert_eq!(output::first_missing_line(&lines, TUTORIAL), None);
            }
        }
    }
}

#[test]
fn guide_to_building_a_project() {
    follow_guide(
        "build-a-project",
        include_str!("../../docs/guides/build-a-project.md"),
    );
}

#[test]
fn guide_to_publishing_a_base_image() {
    follow_guide(
        "publish-a-base-image",
        include_str!("../../docs/guides/publish-a-base-image.md"),
    );
}

#[test]
fn guide_to_reproducing_a_setup() {
    follow_guide(
        "reproduce-a-setup",
        include_str!("../../docs/guides/reproduce-a-setup.md"),
    );
}

/// The guides show output only for commands that need neither Docker nor a network.
fn follow_guide(name: &str, markdown: &str) {
    let mut shell = Shell::new(name);
    for step in steps_of(markdown) {
        shell.follow(&step);
    }
}

fn steps_of(markdown: &str) -> Vec<Step> {
    let steps = page::parse(markdown);
    let shows_output = |step: &Step| matches!(step, Step::Run(shown) if !shown.output.is_empty());
    assert!(
        steps.iter().any(shows_output),
        "the page shows no output to compare"
    );
    steps
}

/// A reader's terminal, which starts in an empty folder and has the compiled cudabox on its `PATH`.
struct Shell {
    root: PathBuf,
    current_dir: PathBuf,
}

impl Shell {
    fn new(page: &str) -> Self {
        // Inside `target`, cudabox would take this repository for the project's git checkout.
        let root = env::temp_dir().join(format!("cudabox-test-{page}-{}", process::id()));
        fs::create_dir(&root).unwrap();
        Self {
            current_dir: root.clone(),
            root,
        }
    }

    fn follow(&mut self, step: &Step) {
        match step {
            Step::SaveFile { name, content } => {
                fs::write(self.current_dir.join(name), content).unwrap();
            }
            Step::Run(shown) => match shown.line.strip_prefix("cd ") {
                Some(folder) => self.current_dir.push(folder),
                None => self.run_and_compare(shown),
            },
        }
    }

    fn run_and_compare(&self, shown: &ShownCommand) {
        let binary = Path::new(env!("CARGO_BIN_EXE_cudabox"));
        let path = format!(
            "{}:{}",
            binary.parent().unwrap().display(),
            env::var("PATH").unwrap()
        );
        // The pipeline tests use the same cache, so the packages are downloaded only once.
        let cache = concat!(env!("CARGO_TARGET_TMPDIR"), "/cache");
        let result = Command::new("sh")
            .args(["-c", &format!("exec 2>&1\n{}", shown.line)])
            .current_dir(&self.current_dir)
            .env("PATH", path)
            .env("CUDABOX_CACHE", cache)
            .output()
            .unwrap();

        let printed = String::from_utf8_lossy(&result.stdout);
        let transcript = format!("$ {}\n{printed}", shown.line);
        assert_eq!(
            result.status.code(),
            Some(shown.exit_code),
            "the exit code is not the page's:\n{transcript}"
        );

        let mut expected: Vec<&str> = shown.output.iter().map(String::as_str).collect();
        if Path::new("/dev/nvidiactl").exists() {
            expected.retain(|line| !reports_missing_gpu(line));
        }
        if let Some(line) = output::first_missing_line(&expected, &printed) {
            panic!("the page shows\n{line}\nbut the command printed no such line:\n{transcript}");
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.root) {
            eprintln!("could not remove {}: {error}", self.root.display());
        }
    }
}

/// The tutorial shows the output of a machine without a GPU. One with a GPU omits these lines.
fn reports_missing_gpu(line: &str) -> bool {
    ["not-tested", "not tested", "no GPU"]
        .iter()
        .any(|words| line.contains(words))
}

/// The images that a test has built, which are removed when it ends. They are kept by id, because
/// each rebuild leaves the previous image without a name.
#[derive(Default)]
struct BuiltImages {
    ids: BTreeSet<String>,
}

impl BuiltImages {
    fn record(&mut self, name: &str) {
        let listing = Command::new("docker")
            .args(["images", "--quiet", name])
            .output()
            .unwrap();
        let ids = String::from_utf8(listing.stdout).unwrap();
        self.ids.extend(ids.lines().map(str::to_owned));
    }
}

impl Drop for BuiltImages {
    fn drop(&mut self) {
        // The status is ignored, since the tutorial's last command has already removed one image.
        if let Err(error) = Command::new("docker").arg("rmi").args(&self.ids).output() {
            eprintln!("could not remove the tutorial's images: {error}");
        }
    }
}
