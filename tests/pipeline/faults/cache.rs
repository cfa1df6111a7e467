//! Tests `cudabox cache`, alone and while other commands run.

use std::process::Stdio;

use serde_json::json;

use super::{BULK, Fixture, flip_a_byte};
use crate::project::Outcome;

#[test]
fn eight_commands_share_a_cache_and_pruning_removes_only_what_cudabox_made() {
    let Some(fixture) = Fixture::small() else {
        return;
    };
    let name = &fixture.project.name;
    fixture.run("lock").exits(0);
    fixture.sh("for it in a b c; do cp cudabox.yaml $it.yaml; done; echo mine > $cache/notes; mkdir $cache/uv-mine");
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
    let start = |words| {
        fixture
            .project
            .command(words)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    for child in commands.map(start) {
        Outcome::of(&child.wait_with_output().unwrap()).exits(0);
    }
    fixture.build_and_check();

    fixture.sh(&format!(
        "cp {} {}",
        fixture.bulk_deb().display(),
        fixture.cached_copy(&fixture.bulk_deb()).display()
    ));
    flip_a_byte(&fixture.cached_copy(&fixture.bulk_deb()));
    fixture.run("cache check").exits(1).says("1 damaged");
    fixture.run("cache check").exits(0);
    assert!(
        !fixture.cached_copy(&fixture.bulk_deb()).exists(),
        "{BULK} is fetched again when it is needed"
    );

    let size = || fixture.run("cache --json").exits(0).json();
    let before = size();
    assert_eq!(
        (&before["kinds"][4]["kind"], &before["kinds"][4]["count"]),
        (&json!("images"), &json!(2))
    );
    assert_eq!(
        fixture.run("cache prune --json").exits(0).json()["bytes"],
        0
    );
    assert_eq!(
        fixture
            .run("cache prune --all --dry-run --json")
            .exits(0)
            .json()["bytes"],
        before["bytes"]
    );
    assert_eq!(size(), before);

    // Each command counts as a use of the image. The other image is kept because `--tag` named it.
    let age = || fixture.sh("find $cache -type f -exec touch -d '40 days ago' {} +");
    let unused =
        || fixture.run("cache prune --dry-run --json").exits(0).json()["removed_images"].clone();
    for command in [
        build,
        "run --gpus none -- true",
        &format!("run {name} --gpus none -- true"),
        "verify",
    ] {
        age();
        assert_eq!(unused(), json!([format!("{name}:latest")]));
        fixture.run(command);
        assert_eq!(unused(), json!([]), "{command}");
    }
    fixture
        .run("cache prune")
        .exits(0)
        .says(&format!("Keeping {name}-other"));

    fixture.sh("docker tag $name $name-mine");
    fixture
        .run("cache prune --all")
        .exits(0)
        .says(&format!("Keeping {name}"));
    let derive = "docker rmi $name-mine; tar -c cudabox.yaml | docker import -c 'LABEL cudabox.key=copied' - $name-labelled";
    fixture.sh(derive);
    fixture
        .run("cache prune --max-size 1MB")
        .exits(0)
        .says(&format!("Removed {name}"));
    fixture.run("cache prune --all").exits(0);
    let left = "docker images --format '{{.Repository}}' \"$name*\"; cd $cache; ls -d uv-*; find . -type f -size +0";
    assert_eq!(
        fixture.sh(left),
        format!("{name}-labelled\nuv-mine\n./notes\n")
    );
}
