//! Tests the wording of `check`, which is part of the product.

use insta::assert_snapshot;

use crate::Folder;

fn check_each(recipes: &[&str]) -> String {
    recipes
        .iter()
        .map(|recipe| {
            format!(
                "=== {recipe}\n{}\n",
                Folder::with_recipe(recipe).transcript(&["check"])
            )
        })
        .collect()
}

#[test]
fn refusals_name_the_clash_and_the_smallest_change() {
    assert_snapshot!(check_each(&[
        "os: debian 13; cuda: 12.9",
        "os: noble; cuda: 12.7",
        "os: noble; cuda: 11.8",
        "os: noble; cuda: [13.0, 11.8]",
        "os: jammy; cuda: 12.4; gcc: 14",
        "os: noble; cuda: 13.0; targets: [V100]",
        "os: noble; cuda: 13.0; targets: [{gpu: L4, driver: 550.54.15}]",
        "os: noble; cuda: 12.9; targets: [{gpu: RTX 5090, driver: 550}]",
        "os: noble; cuda: auto; targets: [{gpu: GTX 1080, driver: 470}]",
        "os: noble; cuda: 12.9; frameworks: {torch: 2.15, tensorflow: latest}",
        "os: noble; cuda: 12.9; pip: [torch==2.10.0, tensorflow==2.21.0]",
        "os: noble; cuda: 13.0; cudnn: 8; apt: [git, cuda-drivers]",
        "os: noble; cuda: {version: 12.9, from: wheels}",
        "os: noble; cuda: {version: 12.9, profile: runtime}; frameworks: [pycuda]",
    ]));
}

#[test]
fn choices_say_what_held_them_back() {
    assert_snapshot!(check_each(&[
        "os: ubuntu 24.04; cuda: 12.9; cudnn: 9; frameworks: [torch, tensorflow]",
        "os: noble; cuda: auto; targets: [L4, B200]",
        "os: noble; cuda: auto; cudnn: 9; frameworks: [torch]; targets: [1080 Ti]",
        "os: noble; cuda: 12; python: latest; frameworks: {tensorflow: 2.19}",
        "os: noble; cuda: 12.9; targets: [GH200]",
    ]));
}

#[test]
fn a_refusal_is_json_too() {
    assert_snapshot!(format!(
        "{:#}",
        Folder::with_recipe("os: noble; cuda: 13.0; targets: [V100]").json(&["check"])
    ));
}

#[test]
fn cupy_keeps_the_cuda_in_its_name() {
    for cuda in ["auto", "[13.0, 12.9]"] {
        let folder = Folder::with_recipe(&format!(
            "os: noble; cuda: {cuda}; pip: [cupy-cuda12x, cudf-cu12]"
        ));
        let dockerfile = folder.transcript(&["render"]);
        assert!(
            dockerfile.contains("cupy-cuda12x") && !dockerfile.contains("cupy-cuda13x"),
            "{dockerfile}"
        );
    }
}

#[test]
fn a_pinned_torchaudio_chooses_the_torch_that_is_rendered() {
    let folder = Folder::with_recipe("os: noble; cuda: 12.9; pip: [torch, torchaudio==2.7.1]");
    assert!(!folder.transcript(&["check"]).contains("held back"));
    let dockerfile = folder.transcript(&["render"]);
    assert!(dockerfile.contains("torch>=2.7,<2.8"), "{dockerfile}");
    let refusal =
        Folder::with_recipe("os: noble; cuda: 12.9; pip: [torch==2.10.0, torchcodec==0.7.0]")
            .transcript(&["check"]);
    assert!(
        refusal.contains("torchcodec==0.7.0 was built for torch==2.8.*, not 2.10.0"),
        "{refusal}"
    );
}

#[test]
fn torchcodec_follows_a_recent_torch_to_its_index() {
    let render = |keys: &str| {
        Folder::with_recipe(&format!("os: noble; cuda: 12.9; {keys}")).transcript(&["render"])
    };
    let named = render("frameworks: {torch: 2.12}; pip: [torchcodec]");
    let (_, after_torch_index) = named
        .split_once(r#"--index-url "${TORCH_INDEX}/cu126""#)
        .unwrap();
    assert!(
        after_torch_index
            .split("pip install")
            .next()
            .unwrap()
            .contains("torchcodec"),
        "{named}"
    );
    let link = r#"--find-links "${TORCH_INDEX}/cu126/torchcodec/""#;
    assert!(render("frameworks: {torch: 2.12}; pip: [timm]").contains(link));
    assert!(
        !render("frameworks: {torch: {version: 2.9, variant: cu126}}; pip: [timm]").contains(link)
    );
}

#[test]
fn a_variable_that_hides_the_gpus_is_refused_only_if_the_lock_checked_variables() {
    let folder = Folder::new();
    let write = |name: &str, text: &str| std::fs::write(folder.0.path().join(name), text).unwrap();
    let recipe = include_str!("../fixtures/formats/lock-1/cudabox.yaml");
    let released_lock = include_str!("../fixtures/formats/lock-1/cudabox.yaml.lock");
    let cache = folder.0.path().join("cache");
    let run = |line: &str| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_cudabox"));
        let output = command
            .args(line.split(' '))
            .current_dir(&folder.0)
            .env("CUDABOX_CACHE", &cache)
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8(output.stderr)
                .unwrap()
                .contains("hides every GPU"),
        )
    };
    write(
        "cudabox.yaml",
        &format!("{recipe}env: {{CUDA_VISIBLE_DEVICES: '-1'}}\n"),
    );
    write("cudabox.yaml.lock", released_lock);
    assert_eq!(run("lock --locked --offline").0, 0);
    assert_eq!(run("render --out out"), (0, true));

    write(
        "cudabox.yaml.lock",
        &released_lock.replace("[stack]\n", "[stack]\nenv-judged = true\n"),
    );
    assert_eq!(run("lock --locked --offline"), (1, true));
    assert_eq!(run("render --out other"), (1, true));
    write("cudabox.yaml", recipe);
    assert_eq!(run("lock --locked --offline"), (0, false));
}
