//! Tests that no command makes the user lose a pinned version, an edit or an exported image.

use crate::project::{Outcome, Project, QUICKSTART, sh, write};
use crate::skip::lacks_docker;
use crate::{nvidia, python};

#[test]
fn an_override_never_changes_the_recipes_own_lock() {
    let project = Project::with_stand_ins(
        "cuda: {version: 12.9, profile: runtime}\npip: [app]\nmatrix: {cuda.version: [12.8, 12.9]}",
    );
    nvidia::publish_all(&project.server);
    python::publish(&project.server, "simple", "app", "1.0", &[]);
    python::publish(&project.server, "simple", "extra", "1.0", &[]);
    project.run("lock").exits(0);
    let own_lock = project.read("cudabox.yaml.lock");
    python::publish(&project.server, "simple", "app", "2.0", &[]);

    project
        .run("export sbom --from-lock --out a.json --set matrix=")
        .exits(0);
    project
        .run("export sbom --from-lock --out b.json --only cuda12.9 --set pip=[app,extra]")
        .exits(0);
    assert!(
        project.read("b.json").contains("pkg:pypi/app@1.0"),
        "an override starts from the recipe's versions"
    );
    assert_eq!(sh(&project.path(""), "ls *.lock"), "cudabox.yaml.lock\n");
    project
        .run("lock --set matrix.cuda.version=[12.9]")
        .exits(0);
    project
        .run("lock --locked --set pip=")
        .exits(1)
        .says("with the same `--set`");
    let written = project.run("lock --set pip= --json").exits(0).json()["lock"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        written.starts_with("cudabox.yaml.set-") && !project.read(&written).contains("app-1.0"),
        "{written}"
    );
    project.run("lock --locked --offline --set pip=").exits(0);
    project.run("lock").exits(0);
    assert_eq!(project.read("cudabox.yaml.lock"), own_lock);
}

#[test]
fn the_lock_of_the_largest_matrix_can_be_read_again() {
    let numbers = Vec::from_iter(0..256);
    let project = Project::with_stand_ins(&format!(
        "cuda: {{version: 12.9, profile: runtime}}\napt: [g++, git]\nmatrix: {{env.N: {numbers:?}}}"
    ));
    nvidia::publish_all(&project.server);
    // Entries that differ only in `env` reuse the existing lock, so dependencies are resolved only
    // once.
    project.run("lock --only n=0").exits(0);
    let mut command = project.command("export lmod --offline --out tree");
    write(&project.path("bin/apptainer"), "#!/bin/sh\n");
    sh(&project.path(""), "chmod +x bin/apptainer");
    command.env("PATH", project.path("bin")).env(
        "DOCKER_HOST",
        format!("unix://{}", project.path("none").display()),
    );
    Outcome::of(&command.output().unwrap()).exits(3);
    let lock = project.read("cudabox.yaml.lock");
    assert_eq!(lock.matches("\nformat = 1\n").count(), 256);
    assert!(
        lock.matches("\nsha256 = ").count() > 35_000,
        "it must be too large to be parsed at once"
    );
    project
        .run("lock --locked --offline")
        .exits(0)
        .says("256 locked");
}

#[test]
fn an_output_replaces_only_what_cudabox_wrote_and_nobody_edited() {
    let project = Project::with_real_mirrors("");
    sh(
        &project.path(""),
        concat!(
            "cp '",
            env!("CARGO_MANIFEST_DIR"),
            "'/tests/fixtures/formats/lock-1/* ."
        ),
    );
    let sh = |script: &str| sh(&project.path(""), script);
    for (first, second) in [
        ("export compose", "export compose --set name=other"),
        (
            "export devcontainer",
            "export devcontainer --set name=other",
        ),
        ("export github", "export github --runs-on gpu"),
        ("export slurm --image a.sif", "export slurm --image b.sif"),
        (
            "export sbom --from-lock --locked",
            "export sbom --from-lock --locked --set name=other",
        ),
        ("capture --script", "capture --script powershell"),
    ] {
        let run = |command: &str| project.run(&format!("{command} --out a.json"));
        sh("echo mine > a.json");
        run(first).exits(2);
        run(&format!("{first} --force")).exits(0);
        run(second).exits(0);
        sh("echo '# mine' >> a.json");
        run(first).exits(2).says("edited");
        assert!(project.read("a.json").ends_with("# mine\n"), "{first}");
    }
    project
        .run("export bundle --out a.json")
        .exits(2)
        .says("--force");

    // A colleague's checkout has another path and cache, and perhaps other line endings.
    project.run("export compose --out compose.yaml").exits(0);
    project.run("render --out out").exits(0);
    sh("mv compose.yaml moved.yaml; sed -i 's/$/\\r/' moved.yaml out/Dockerfile");
    project
        .run("export compose --out moved.yaml --set name=other")
        .exits(0);
    project.run("render --out out --set env.A=b").exits(0);
    for edit in [
        "echo 'RUN mine' >> out/Dockerfile",
        "touch out/Dockerfile.d/mine",
    ] {
        sh(edit);
        project.run("render --out out").exits(2).says("edited");
        project.run("render --out out --force").exits(0);
    }
}

#[test]
fn an_oci_layout_keeps_two_images_with_one_tag() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    let other = format!("{}-b", project.name);
    let export = |flags: &str| {
        project
            .run(&format!("export oci --out layout --json{flags}"))
            .exits(0)
            .json()
    };
    let first = export("");
    export(&format!(" --set name={other}"));
    let second = export(&format!(" --set name={other} --set env.A=b"));
    let index: serde_json::Value =
        serde_json::from_str(&project.read("layout/index.json")).unwrap();
    let listed = index["manifests"].as_array().unwrap().iter();
    let listed = listed.map(|it| {
        (
            it["annotations"]["org.opencontainers.image.ref.name"]
                .as_str()
                .unwrap(),
            &it["digest"],
        )
    });
    assert_eq!(
        Vec::from_iter(listed),
        [
            ("latest", &first["digest"]),
            (&format!("{other}:latest"), &second["digest"])
        ]
    );
}

#[test]
fn a_tilde_in_a_path_is_the_home_folder() {
    let project = Project::with_real_mirrors(QUICKSTART);
    let run = |setting: &str, arguments: &str| {
        write(
            &project.path("config.toml"),
            &format!("cache = '{setting}'"),
        );
        let mut command = project.command(arguments);
        command
            .env_remove("CUDABOX_CACHE")
            .env("CUDABOX_CONFIG", "config.toml")
            .env("HOME", project.path("home"));
        Outcome::of(&command.output().unwrap())
    };
    for setting in ["~/x", "$HOME/x", "${HOME}/x"] {
        assert_eq!(
            run(setting, "cache dir").exits(0).text.trim(),
            project.path("home/x").display().to_string()
        );
    }
    run("~someone/x", "cache dir")
        .exits(2)
        .says("the setting `cache`");
    run("$NO_SUCH_VARIABLE/x", "cache dir")
        .exits(2)
        .says("not set");
    run("~/x", "export compose --out=~/compose.yaml").exits(0);
    assert!(project.path("home/compose.yaml").exists() && !project.path("~").exists());
}
