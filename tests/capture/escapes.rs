//! Tests that escape sequences in someone else's file never reach the terminal.

use crate::support::Folder;

const CAPTURE: &str = include_str!("../fixtures/formats/capture-1.txt");
const LOCK: &str = include_str!("../fixtures/formats/lock-1/cudabox.yaml.lock");
const LOCKED_RECIPE: &str = include_str!("../fixtures/formats/lock-1/cudabox.yaml");

#[test]
fn escapes_in_a_recipe_a_lock_a_capture_or_a_dockerfile_are_not_printed() {
    let raw = "mark\x1b[2J\x1b]0;a\x07\u{9b}2J";
    let escaped = r"mark\u001b[2J\u001b]0;a\u0007\u009b2J";
    let recipe = |rest: String| format!("os: noble\ncuda: 12.9\n{rest}\n");
    let dockerfile = |rest: String| format!("FROM nvidia/cuda:12.6.3-devel-ubuntu24.04\n{rest}\n");
    let folder = Folder::new();
    folder.write("locked.yaml", LOCKED_RECIPE);
    for (file, text, line) in [
        ("a.yaml", recipe(format!("gcc: x # {raw}")), "check a.yaml"),
        (
            "a.yaml",
            recipe(format!("\"{escaped}\": 1")),
            "check a.yaml",
        ),
        (
            "a.yaml",
            recipe(format!("steps: [run: \"{escaped}\"]")),
            "render a.yaml",
        ),
        (
            "a.yaml",
            recipe(format!("steps: [run: \"{escaped}\"]")),
            "diff a.yaml locked.yaml",
        ),
        (
            "a.txt",
            format!("{raw}\n"),
            "check locked.yaml --set pip=-ra.txt",
        ),
        (
            "locked.yaml.lock",
            LOCK.replace("format = 1", &format!("format = 1 # {raw}")),
            "render locked.yaml",
        ),
        (
            "locked.yaml.lock",
            LOCK.replace("layer = \"", &format!("layer = \"{escaped}")),
            "render locked.yaml",
        ),
        (
            "locked.yaml.lock",
            LOCK.replace("\"git\"", &format!("\"{escaped}\"")),
            "diff locked.yaml.lock a.yaml",
        ),
        (
            "a.txt",
            CAPTURE.replace("numpy==", &format!("{raw}==")),
            "import a.txt --force",
        ),
        (
            "a.txt",
            CAPTURE.replace("numpy==", &format!("{raw}==")),
            "diff a.txt a.yaml",
        ),
        (
            "Dockerfile",
            format!("FROM {raw}"),
            "import Dockerfile --force",
        ),
        (
            "Dockerfile",
            dockerfile(format!("COPY [\"{escaped}\", \"/a\"]")),
            "import Dockerfile --force",
        ),
    ] {
        folder.write(file, &text);
        for flags in [&[][..], &["--json"]] {
            let output = folder
                .command(line)
                .args(flags)
                .env("CLICOLOR_FORCE", "1")
                .output()
                .unwrap();
            let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(
                shown.contains("mark") || shown.contains("control character"),
                "`{line}` says nothing of it:\n{shown:?}"
            );
            assert!(
                !["\x1b[2J", "\x1b]", "\x07", "\u{9b}"]
                    .iter()
                    .any(|it| shown.contains(it)),
                "{line}\n{shown:?}"
            );
        }
    }
}
