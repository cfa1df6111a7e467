//! Tests `import` of whole Dockerfiles. The importer's unit tests cover what each instruction
//! becomes.

use crate::support::{Folder, assert_contains, assert_lacks};

const SERVER: &str = include_str!("../fixtures/dockerfiles/server.Dockerfile");
const TRAINING: &str = include_str!("../fixtures/dockerfiles/training.Dockerfile");

#[test]
fn stages_and_the_images_settings_are_carried_however_the_file_was_saved() {
    let folder = Folder::new();
    let clean = folder.import(SERVER, "");
    insta::assert_snapshot!(clean);
    folder.run("check", 0);
    let utf16 = "\u{feff}"
        .encode_utf16()
        .chain(SERVER.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    let latin1 = [b"# caf\xe9", &SERVER.as_bytes()[1..]].concat();
    for saved in [
        format!("\u{feff}{SERVER}")
            .replace('\n', " \r\n")
            .into_bytes(),
        utf16,
        latin1,
    ] {
        assert_eq!(folder.import(saved, ""), clean);
    }
}

#[test]
fn a_stage_and_an_argument_can_be_chosen() {
    let folder = Folder::new();
    let recipe = folder.import(
        SERVER,
        "--target build --build-arg CUDA=12.8.1 --build-arg JOBS=9",
    );
    assert_contains(&recipe, &["version: 12.8.1\n  profile: devel", "JOBS=9"]);
    for (flag, words) in [
        ("--target biuld", "no stage of that name"),
        ("--build-arg CUDNN=9", "no ARG CUDNN"),
    ] {
        assert_contains(
            folder.run(&format!("import report.txt --force {flag}"), 2)["error"]
                .as_str()
                .unwrap(),
            &[words],
        );
    }
    assert_eq!(folder.read("cudabox.yaml"), recipe);
}

#[test]
fn faults_are_reported_once_and_fixed_on_request() {
    let folder = Folder::new();
    folder.write("Dockerfile", TRAINING);
    folder.write("requirements.txt", "tqdm\n");
    let answer = folder.run("import Dockerfile", 0);
    let warnings = answer["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["severity"] == "warning");
    assert_eq!(
        Vec::from_iter(warnings.map(|it| &it["cause"])),
        ["driver-in-image", "library-shadowed"]
    );
    folder.run("check", 1);
    let fixed = folder.import(TRAINING, "--fixed");
    insta::assert_snapshot!(fixed);
    assert_lacks(&folder.run("check", 0).to_string(), &["library-shadowed"]);
}
