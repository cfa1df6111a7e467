//! Follows the tutorial and the guides as a reader would: saves the files that a page shows, runs
//! the commands in its `console` blocks, and compares their exit codes and output with the page.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

#[path = "../support/deadline.rs"]
mod deadline;
mod output;
mod page;
#[path = "../support/skip.rs"]
mod skip;
#[path = "../support/user.rs"]
mod user;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use deadline::Deadline;
use page::{ShownCommand, Step};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");
const TUTORIAL_PART_2: &str = include_str!("../../docs/tutorial-project.md");

/// Follows both parts as a user who is not root, and whose cache is empty at the start.
#[test]
fn tutorial() {
    if skip::lacks_docker() || ["uv", "git", "curl"].into_iter().any(skip::lacks_program) {
        return;
    }
    let free_port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let port = free_port.unwrap().port().to_string();
    let mut shell = Shell::new("tutorial");
    if !shell.become_ordinary_user() {
        return;
    }

    for (page, folder) in [(TUTORIAL, "hello-cuda"), (TUTORIAL_PART_2, "my-squares")] {
        // A name of its own keeps the test away from an image that someone built from the tutorial.
        let name = format!("cudabox-test-{folder}-{}", process::id());
        shell.current_dir = shell.root.clone();
        for step in steps_of(&page.replace(folder, &name).replace("8765", &port)) {
            shell.follow(&step);
        }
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
    user: Option<user::OrdinaryUser>,
    _deadline: Deadline,
}

impl Shell {
    fn new(page: &str) -> Self {
        // Inside `target`, cudabox would take this repository for the project's git checkout.
        let root = env::temp_dir().join(format!("cudabox-test-{page}-{}", process::id()));
        fs::create_dir_all(root.join("bin")).unwrap();
        user::copy_program(Path::new(env!("CARGO_BIN_EXE_cudabox")), &root.join("bin"));
        Self {
            current_dir: root.clone(),
            root,
            user: None,
            _deadline: Deadline::start(),
        }
    }

    /// Returns false if this machine lets only root use Docker.
    fn become_ordinary_user(&mut self) -> bool {
        self.user = user::OrdinaryUser::with_home(&self.root);
        let path = env::var_os("PATH").unwrap();
        let mut candidates = env::split_paths(&path).map(|folder| folder.join("uv"));
        let uv = candidates.find(|file| file.exists()).unwrap();
        user::copy_program(&uv, &self.root.join("bin"));
        self.user.is_some()
    }

    fn command(&self, script: &str) -> Command {
        let path = env::var("PATH").unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("exec 2>&1\n{script}"), "sh"])
            .current_dir(&self.current_dir)
            .env("PATH", format!("{}/bin:{path}", self.root.display()))
            .env("CUDABOX_CACHE", self.root.join("cache"));
        if let Some(user) = &self.user {
            user.apply_to(&mut command);
        }
        command
    }

    fn follow(&mut self, step: &Step) {
        match step {
            // The shell writes the file, so that it belongs to the reader.
            Step::SaveFile { name, content } => {
                let mut save = self.command(r#"mkdir -p "$(dirname "$1")"; printf %s "$2" > "$1""#);
                assert!(save.args([name, content]).status().unwrap().success());
            }
            Step::Run(shown) => match shown.line.strip_prefix("cd ") {
                Some(folder) => self.current_dir.push(folder),
                None => self.run_and_compare(shown),
            },
        }
    }

    fn run_and_compare(&self, shown: &ShownCommand) {
        let result = self.command(&shown.line).output().unwrap();
        let printed = String::from_utf8_lossy(&result.stdout);
        let transcript = format!("$ {}\n{printed}", shown.line);
        println!("{transcript}");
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
        // This removes the images that were built with the shell's own cache.
        if self.user.is_some()
            && let Err(error) = self.command("cudabox cache prune --all").output()
        {
            eprintln!("could not remove the tutorial's images: {error}");
        }
        if let Err(error) = fs::remove_dir_all(&self.root) {
            eprintln!("could not remove {}: {error}", self.root.display());
        }
    }
}

/// The tutorial shows the output of a machine without a GPU. One with a GPU omits these lines.
fn reports_missing_gpu(line: &str) -> bool {
    ["not-tested", "not tested", "no GPU", "CPU"]
        .iter()
        .any(|words| line.contains(words))
}
