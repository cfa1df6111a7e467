//! `cudabox cache`, alone and beside other commands.

use std::process::Stdio;

use serde_json::json;

use super::{BULK, Scene, flip_a_byte};
use crate::project::Seen;

#[test]
fn eight_commands_share_a_store_and_pruning_takes_only_what_is_ours() {
    let Some(scene) = Scene::small() else { return };
    let name = &scene.project.name;
    scene.run("lock").exits(0);
    scene.sh("for it in a b c; do cp cudabox.yaml $it.yaml; done; echo mine > $cache/notes; mkdir $cache/uv-mine");
    let other = format!("build --no-verify --set env.A=b --tag {name}-other");
    let build = "build --no-verify";
    let commands = [
        "lock a.yaml",
        "cache prune --all --keep-images",
        build,
        "lock b.yaml",
        build,
        "cache check",
        &other,
        "lock c.yaml",
    ];
    let start = |words| scene.project.command(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    for child in commands.map(start) {
        Seen::of(&child.wait_with_output().unwrap()).exits(0);
    }
    scene.recovers();

    scene.sh(&format!("cp {} {}", scene.bulk().display(), scene.stored(&scene.bulk()).display()));
    flip_a_byte(&scene.stored(&scene.bulk()));
    scene.run("cache check").exits(1).says("1 damaged");
    scene.run("cache check").exits(0);
    assert!(!scene.stored(&scene.bulk()).exists(), "{BULK} is fetched again when it is needed");

    let size = || scene.run("cache --json").exits(0).json();
    let before = size();
    assert_eq!((&before["kinds"][4]["kind"], &before["kinds"][4]["count"]), (&json!("images"), &json!(2)));
    assert_eq!(scene.run("cache prune --json").exits(0).json()["bytes"], 0);
    assert_eq!(scene.run("cache prune --all --dry-run --json").exits(0).json()["bytes"], before["bytes"]);
    assert_eq!(size(), before);

    // Each of these is a use of the image, and a name from `--tag` keeps the other.
    let age = || scene.sh("find $cache -type f -exec touch -d '40 days ago' {} +");
    let unused = || scene.run("cache prune --dry-run --json").exits(0).json()["removed_images"].clone();
    for command in [build, "run --gpus none -- true", &format!("run {name} --gpus none -- true"), "verify"] {
        age();
        assert_eq!(unused(), json!([format!("{name}:latest")]));
        scene.run(command);
        assert_eq!(unused(), json!([]), "{command}");
    }
    scene.run("cache prune").exits(0).says(&format!("Keeping {name}-other"));

    scene.sh("docker tag $name $name-mine");
    scene.run("cache prune --all").exits(0).says(&format!("Keeping {name}"));
    let derive =
        "docker rmi $name-mine; tar -c cudabox.yaml | docker import -c 'LABEL cudabox.key=copied' - $name-labelled";
    scene.sh(derive);
    scene.run("cache prune --max-size 1MB").exits(0).says(&format!("Removed {name}"));
    scene.run("cache prune --all").exits(0);
    let left = "docker images --format '{{.Repository}}' \"$name*\"; cd $cache; ls -d uv-*; find . -type f -size +0";
    assert_eq!(scene.sh(left), format!("{name}-labelled\nuv-mine\n./notes\n"));
}
