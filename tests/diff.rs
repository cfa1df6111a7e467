//! Tests `diff` as a user runs it. No test here needs Docker or a network.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const RECIPE: &str = include_str!("fixtures/formats/lock-1/cudabox.yaml");
const LOCK: &str = include_str!("fixtures/formats/lock-1/cudabox.yaml.lock");

/// Runs `diff` in a folder with these files, and returns its exit code and stdout. The file named
/// `-` is given as stdin.
fn diff(files: &[(&str, &str)], arguments: &str) -> (i32, String) {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_cudabox"));
    command
        .arg("diff")
        .args(arguments.split(' '))
        .current_dir(&folder);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let stdin = files
        .iter()
        .find(|(name, _)| *name == "-")
        .map_or("", |(_, text)| text);
    child
        .stdin
        .take()
        .unwrap()
        .write_all(stdin.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
    )
}

fn diff_json(files: &[(&str, &str)], arguments: &str) -> (i32, Value) {
    let (exit, text) = diff(files, &format!("{arguments} --json"));
    (exit, serde_json::from_str(&text).unwrap())
}

#[test]
fn cuda_comes_first_and_the_rest_is_folded() {
    let files = [
        (
            "a.yaml",
            "os: noble\ncuda: 12.9\ncudnn: 9\napt: [git]\npip: [numpy<2, torch==2.9.1]\nenv: {EDITOR: vi}",
        ),
        (
            "b.yaml",
            "os: noble\ncuda: 12.6\npip: [numpy>=2, torch==2.8.0]\nenv: {CUDA_VISIBLE_DEVICES: ''}",
        ),
    ];
    let (exit, text) = diff(&files, "a.yaml b.yaml");
    assert_eq!(exit, 1);
    insta::assert_snapshot!(text, @r"
                              a.yaml   b.yaml
    cuda                      12.9     12.6
    cudnn                     9        none
    pip.torch                 ==2.9.1  ==2.8.0
    env.CUDA_VISIBLE_DEVICES  none     (empty)

    7 differences, 3 not shown (--all shows everything)
    ");
    let (_, all) = diff(&files, "a.yaml b.yaml --all");
    assert!(
        ["pip.numpy", "apt.git", "env.EDITOR"]
            .iter()
            .all(|name| all.contains(name) && !text.contains(name))
    );
}

#[test]
fn what_is_not_stated_is_no_difference() {
    let pasted = "| NVIDIA-SMI 575.57.08    Driver Version: 575.57.08    CUDA Version: 12.9 |\r\n\
                  Cuda compilation tools, release 12.9, V12.9.86\r\n";
    let files = [
        ("a.yaml", "os: noble\ncuda: 12.9.1\ncudnn: 9"),
        ("-", pasted),
    ];
    let (exit, report) = diff_json(&files, "a.yaml -");
    assert_eq!((exit, &report["differences"]), (0, &json!([])));
    assert_eq!(
        report["unstated"][0],
        json!({"name": "driver", "a": null, "b": "575.57.08", "important": true})
    );
    assert!(diff(&files, "a.yaml -").1.contains("not stated"));
}

#[test]
fn a_recipe_is_read_with_its_lock() {
    let mut lock: toml::Table = LOCK.parse().unwrap();
    let cuda = std::mem::replace(&mut lock["stack"]["cuda"][0], "11.8.0".into());
    let older = lock.to_string();
    let files = [
        ("a.yaml", RECIPE),
        ("a.yaml.lock", LOCK),
        ("a.yaml.lock.old", &older),
    ];
    assert_eq!(diff_json(&files, "a.yaml a.yaml.lock").0, 0);
    let (exit, report) = diff_json(&files, "a.yaml.lock.old a.yaml");
    assert_eq!(
        (exit, &report["differences"]),
        (
            1,
            &json!([{"name": "cuda", "a": "11.8.0", "b": cuda, "important": true}])
        )
    );
}

#[test]
#[cfg(target_os = "linux")]
fn this_machine_is_the_default_and_equals_its_capture() {
    let capture = Command::new(env!("CARGO_BIN_EXE_cudabox"))
        .arg("capture")
        .output()
        .unwrap();
    let (exit, text) = diff(
        &[("mine.txt", &String::from_utf8(capture.stdout).unwrap())],
        "mine.txt",
    );
    assert!(exit == 0 && text.starts_with("No difference"), "{text}");
}

#[test]
fn a_side_with_nothing_to_compare_is_bad_input() {
    let files = [
        ("a.yaml", "os: noble\ncuda: 12.9"),
        ("chat", "it is broken again"),
        (
            "smi.txt",
            "| NVIDIA-SMI 575.57.08    Driver Version: 575.57.08    CUDA Version: 12.9 |",
        ),
    ];
    for (arguments, words) in [
        ("a.yaml chat", "chat states no version"),
        ("a.yaml smi.txt", "nothing can be compared"),
        ("a.yaml typo.txt", "cannot read typo.txt"),
        ("a.yaml a.yaml.lock", "there is no lock"),
        ("a.yaml ./typo", "cannot read ./typo"),
        ("- -", "only one side"),
    ] {
        let (exit, report) = diff_json(&files, arguments);
        assert!(
            exit == 2 && report["error"].as_str().unwrap().contains(words),
            "{arguments}: {report}"
        );
    }
}
