//! The wording of `check`, which is part of the product.

use insta::assert_snapshot;

use crate::Folder;

fn transcript(recipes: &[&str]) -> String {
    recipes.iter().map(|recipe| format!("=== {recipe}\n{}\n", Folder::with(recipe).see(&["check"]))).collect()
}

#[test]
fn refusals_name_the_clash_and_the_smallest_change() {
    assert_snapshot!(transcript(&[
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
    assert_snapshot!(transcript(&[
        "os: ubuntu 24.04; cuda: 12.9; cudnn: 9; frameworks: [torch, tensorflow]",
        "os: noble; cuda: auto; targets: [L4, B200]",
        "os: noble; cuda: auto; cudnn: 9; frameworks: [torch]; targets: [1080 Ti]",
        "os: noble; cuda: 12; python: latest; frameworks: {tensorflow: 2.19}",
        "os: noble; cuda: 12.9; targets: [GH200]",
    ]));
}

#[test]
fn a_refusal_is_json_too() {
    assert_snapshot!(format!("{:#}", Folder::with("os: noble; cuda: 13.0; targets: [V100]").json(&["check"])));
}

/// The case `cupy-names-its-cuda`.
#[test]
fn cupy_keeps_the_cuda_in_its_name() {
    for cuda in ["auto", "[13.0, 12.9]"] {
        let folder = Folder::with(&format!("os: noble; cuda: {cuda}; pip: [cupy-cuda12x, cudf-cu12]"));
        let dockerfile = folder.see(&["render"]);
        assert!(dockerfile.contains("cupy-cuda12x") && !dockerfile.contains("cupy-cuda13x"), "{dockerfile}");
    }
}
