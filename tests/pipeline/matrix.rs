//! Tests a matrix, which makes several images from one recipe.

use serde_json::Value;

use crate::nvidia;
use crate::project::Project;

/// Returns `name status` for each entry of a matrix.
pub fn statuses(json: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    json["entries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| word(&it["name"]) + " " + &word(&it["status"]))
        .collect()
}

#[test]
fn impossible_entries_are_listed_and_skipped() {
    let project =
        Project::with_real_mirrors("os: noble\ntargets: [V100]\nmatrix: {cuda: [12.8, 13.0]}");
    project
        .run("check")
        .exits(0)
        .says("possible cuda12.8")
        .says("skipped cuda13.0")
        .says("1 possible and 1 skipped");
    let json = project.run("check --json").exits(0).json();
    assert_eq!(statuses(&json), ["cuda12.8 ok", "cuda13.0 skipped"]);
    assert_eq!(json["findings"][0]["cause"], "gpu-too-old-for-toolkit");
    project
        .run("check --only cuda=13.0")
        .exits(1)
        .says("every entry is impossible");

    project.run("render").exits(2).says("--only cuda12.8");
    project.run("render --out out").exits(0);
    let alone = project.run("render --only cuda12.8 --json").exits(0).json();
    assert_eq!(alone["dockerfile"], project.read("out/cuda12.8/Dockerfile"));
    assert!(!project.path("out/cuda13.0").exists());
}

#[test]
fn one_file_locks_a_matrix_and_a_failure_stops_no_other_entry() {
    let project =
        Project::with_stand_ins("cuda: {profile: runtime}\nmatrix: {cuda: [12.6, 12.8, 12.9]}");
    nvidia::publish_all(&project.server);
    let json = project.run("lock --json").exits(1).json();
    assert_eq!(
        statuses(&json),
        ["cuda12.6 failed", "cuda12.8 ok", "cuda12.9 ok"]
    );
    assert!(
        json["findings"][0]["message"]
            .as_str()
            .unwrap()
            .starts_with("[cuda12.6] ")
    );
    let lock = || {
        project
            .read("cudabox.yaml.lock")
            .parse::<toml::Table>()
            .unwrap()["entry"]
            .clone()
    };
    let first = lock();
    assert_eq!(first["cuda12.8"]["date"], first["cuda12.9"]["date"]);
    project
        .run("lock --locked --offline --only cuda=12.8")
        .exits(0);
    project
        .run("lock --locked --offline")
        .exits(1)
        .says("no lock for this recipe");
    project
        .run("diff cudabox.yaml.lock cudabox.yaml.lock")
        .exits(2)
        .says("lock of a whole matrix");

    // An entry that is renamed keeps its versions, and one that is gone leaves the file.
    nvidia::publish_toolkit(&nvidia::repository(&project.server), "12.9.1", 79);
    nvidia::sign(&project.server);
    project.write_bootstrap_recipe("matrix: {cuda: [12.9], cuda.profile: [runtime]}");
    project.run("lock").exits(0).says("Dropped cuda12.8");
    assert_eq!(
        lock(),
        toml::Table::from_iter([("cuda12.9-runtime".into(), first["cuda12.9"].clone())]).into()
    );

    let summary =
        String::from_utf8(project.command("lock --update").output().unwrap().stdout).unwrap();
    assert!(summary.starts_with(
        "### Update `cudabox.yaml.lock`\n\n- `cuda12.9-runtime`: CUDA 12.9.0 → **CUDA 12.9.1**"
    ));
    assert!(
        summary.contains(
            "| `cuda-cudart-12-9` | deb | `12.9.37-1` | `12.9.79-1` | cuda12.9-runtime |\n"
        ),
        "{summary}"
    );
}
