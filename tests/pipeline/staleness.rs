//! Tests that every command uses the image of exactly the recipe, lock and files that it is given.

use serde_json::Value;

use crate::project::{DEBIAN, Outcome, Project, sh, write};
use crate::skip::lacks_docker;

fn run_in_folder(project: &Project, folder: &str, arguments: &str) -> Outcome {
    Outcome::of(
        &project
            .command(arguments)
            .current_dir(project.path(folder))
            .output()
            .unwrap(),
    )
}

/// Returns the status of one check in the output of `verify --json`.
fn status(json: &Value, name: &str) -> String {
    let checks = json["images"][0]["checks"].as_array().unwrap();
    checks.iter().find(|check| check["name"] == name).unwrap()["status"]
        .as_str()
        .unwrap()
        .into()
}

/// Asserts that a command succeeded without starting a build.
#[track_caller]
fn assert_not_built(outcome: Outcome) -> Outcome {
    assert!(
        !outcome.text.contains("Built") && !outcome.text.contains("Fresh"),
        "{}",
        outcome.text
    );
    outcome.exits(0)
}

#[test]
fn two_projects_with_one_name_each_get_their_own_image() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    let [a, b] = ["a", "b"].map(|parent| format!("{parent}/{}", project.name));
    let recipe = |folder: &str, who: &str, check: &str| {
        let keys = format!("env: {{WHO: {who}}}\nchecks: {{name: own, gpus: 0, run: \"{check}\"}}");
        let text = format!(
            "os: debian 12\nbase: {}\ncuda: {{version: 12.9, profile: runtime}}\n{keys}",
            *DEBIAN
        );
        write(&project.path(folder).join("cudabox.yaml"), &text);
    };
    let who = |folder: &str, flags: &str| {
        run_in_folder(
            &project,
            folder,
            &format!("run --gpus none{flags} -- printenv WHO"),
        )
    };
    recipe(&a, "alice", "false\\necho done");
    recipe(&b, "bob", "true");
    who(&a, " --no-build")
        .exits(125)
        .says("no image that was built from cudabox.yaml");
    who(&a, "")
        .exits(0)
        .says("alice")
        .says(&format!("Built {}:latest", project.name));
    run_in_folder(&project, &b, "build --no-verify").exits(0);

    assert_not_built(who(&a, "")).says("alice");
    assert_eq!(
        status(
            &run_in_folder(&project, &a, "verify --json").exits(1).json(),
            "own"
        ),
        "failed"
    );
    assert_eq!(
        status(&run_in_folder(&project, &b, "verify --json").json(), "own"),
        "passed"
    );

    who(&b, " --set env.WHO=carol").exits(0).says("carol");
    assert_eq!(
        project.run_in_image("", "echo $WHO"),
        "bob\n",
        "an override leaves the name alone"
    );
    recipe(&b, "dave", "true");
    assert_not_built(who(&b, " --no-build")).says("bob");
    who(&b, "").exits(0).says("dave");
}

#[test]
fn run_follows_copied_files_but_not_those_that_git_ignores() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("steps: [{copy: ., to: /app}]");
    let edit = |script: &str| sh(&project.path(""), script);
    let run = || project.run("run --gpus none -- cat /app/code");
    edit("git init -q; echo '*.pt' > .gitignore; echo first > code");
    project
        .run(&format!("build --no-verify --tag {}-mine", project.name))
        .exits(0);
    assert_not_built(run()).says("first");
    let verified = project.run("verify --json").json();
    assert_eq!(
        verified["images"][0]["reference"],
        format!("{}-mine:latest", project.name)
    );

    edit("mkdir runs; echo weights > runs/1.pt");
    assert_not_built(run()).says("first");
    project.run("verify").says("Built");
    edit("echo other > code");
    run().exits(0).says("other");
    assert_eq!(project.run_in_image("-mine", "cat /app/code"), "first\n");
}

#[test]
fn run_accepts_an_image_that_was_built_as_is() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("targets: [K80]");
    project
        .run("run --gpus none -- true")
        .exits(125)
        .says("K80");
    project.run("build --no-verify --as-is").exits(0);
    assert_not_built(project.run("run --gpus none -- true"));
    project.remove_images();
    project
        .run("run --gpus none -- true")
        .exits(0)
        .says("Built");
}

#[test]
fn diff_sees_every_deb_variable_and_file_of_two_images() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("steps: [{copy: notes, to: /}]");
    let name = &project.name;
    let build = |tag: &str, flags: &str| {
        project
            .run(&format!("build --no-verify --tag {name}:{tag}{flags}"))
            .exits(0)
    };
    let differences = |tag: &str| {
        let json = project
            .run(&format!("diff {name}:a {name}:{tag} --json"))
            .json();
        Vec::from_iter(
            json["differences"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| row["name"].as_str().unwrap().to_owned()),
        )
    };
    write(&project.path("notes"), "one");
    build("a", "");
    build("jq", " --set apt=jq --set env.MODE=fast");
    write(&project.path("notes"), "two");
    build("edited", "");
    assert_eq!(
        differences("jq"),
        ["apt.jq", "apt.libjq1", "apt.libonig5", "env.MODE"]
    );
    assert_eq!(differences("edited"), ["files"]);
    project.run(&format!("diff {name}:a {name}:a")).exits(0);
}

#[test]
fn render_and_diff_follow_the_lock_and_the_copied_files() {
    let project = Project::with_real_mirrors("");
    sh(
        &project.path(""),
        concat!(
            "cp '",
            env!("CARGO_MANIFEST_DIR"),
            "'/tests/fixtures/formats/lock-1/* ."
        ),
    );
    project
        .run("render --set apt=jq")
        .exits(1)
        .says("`apt` changed");
    project.run("render --set apt=jq --no-lock").exits(0);

    for folder in ["a", "b"] {
        write(
            &project.path(folder).join("r.yaml"),
            "os: noble\ncuda: 12.9.0\nsteps: {copy: code, to: /}",
        );
        write(&project.path(folder).join("code"), folder);
    }
    project
        .run("render a/r.yaml")
        .exits(1)
        .says("may not be 12.9.0");
    project
        .run("diff a/r.yaml b/r.yaml")
        .exits(1)
        .says("copied-files");
    project.run("diff a/r.yaml a/r.yaml").exits(0);
}
