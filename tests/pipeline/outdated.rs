//! Tests `outdated`, `lock --upgrade-package` and `lock --dry-run` on wheels, conda packages, CUDA
//! and the base. `updates.rs` has the tests for debs.

use serde_json::json;

use crate::conda_channel::{Channel, Package};
use crate::nvidia;
use crate::project::{DEBIAN, Project, sh, write};
use crate::python::{self, publish};
use crate::registry::Registry;
use crate::skip::{lacks_docker, lacks_program};
use crate::updates::{changes, row};

const COLUMNS: &str = "kind locked allowed newest held_by";

fn upgrade(project: &Project, name: &str) -> Vec<String> {
    changes(project.run(&format!("lock --json --upgrade-package {name}")))
}

#[test]
fn wheels_and_cuda_say_what_holds_them_and_move_one_at_a_time() {
    let project = python::project(
        "nccl: 2\ntargets: [{gpu: a100, driver: 575}]\npip: [below-one, web, pinned<2, numpy]",
    );
    let add = |name, version, requires: &[&str]| {
        publish(&project.server, "simple", name, version, requires)
    };
    add("web", "1.0", &["below-one", "capped<2"]);
    for name in ["below-one", "pinned", "capped"] {
        add(name, "1.0", &[]);
    }
    project.run("outdated").exits(1).says("there is no lock");
    project.run("lock --dry-run").exits(0).says("newly locked");
    assert!(!project.path("cudabox.yaml.lock").exists());
    project.run("lock").exits(0);

    add("web", "2.0", &["below-one>=2", "capped<2"]);
    for name in ["below-one", "pinned", "capped", "numpy"] {
        add(name, "2.1", &[]);
    }
    let folder = nvidia::repository(&project.server);
    nvidia::publish_toolkit(&folder, "12.9.1", 79);
    nvidia::publish_deb(&folder, "libnccl2", "2.27.9-1+cuda12.9", "", &[]);
    nvidia::sign(&project.server);
    let locked = project.read("cudabox.yaml.lock");
    let json = project.run("outdated --json").exits(0).json();
    for (name, expected) in [
        ("web", json!(["wheel", "1.0", "2.0", "2.0", []])),
        (
            "pinned",
            json!(["wheel", "1.0", "1.0", "2.1", ["the pin `pinned<2`"]]),
        ),
        (
            "capped",
            json!([
                "wheel",
                "1.0",
                "1.0",
                "2.1",
                ["other packages' requirements (needed by web)"]
            ]),
        ),
        (
            "nccl",
            json!(["component", "2.27.3", "2.27.9", "2.27.9", []]),
        ),
    ] {
        assert_eq!(row(&json, name, COLUMNS), expected);
    }
    let cuda = row(&json, "cuda", "locked allowed newest");
    assert_eq!(cuda, json!(["12.9.0", "12.9.1", "13.0.2"]));
    let reasons = &row(&json, "cuda", "held_by")[0];
    assert_eq!(reasons[0], "the pin `cuda: 12.9`");
    assert!(reasons[1].as_str().unwrap().contains("575"), "{reasons}");
    let dry_run = project.run("lock --update --dry-run");
    dry_run.exits(0).says("| `numpy` | wheel | `2.0` | `2.1` |");
    assert_eq!(project.read("cudabox.yaml.lock"), locked);

    // `below-one` is listed first, so uv alone would keep it and leave `web` where it is.
    assert_eq!(upgrade(&project, "Web"), ["below-one 2.1", "web 2.0"]);
    assert_eq!(upgrade(&project, "nccl"), ["libnccl2 2.27.9-1+cuda12.9"]);
    let moved = upgrade(&project, "cuda");
    assert!(moved.contains(&"cuda-libraries-12-9 12.9.1-1".into()));
    assert!(
        moved.iter().all(|change| change.contains("12.9")),
        "{moved:?}"
    );
    let pinned = project.run("lock --upgrade-package pinned").exits(0);
    pinned.says("Nothing changed").says("the pin `pinned<2`");
    let typo = project.run("lock --upgrade-package nunpy");
    typo.exits(2).says("did you mean `numpy`?");
    project.run("lock --locked").exits(0);
    assert_eq!(project.locked_packages("wheel", "numpy"), ["numpy 2.0"]);
}

#[test]
fn an_update_says_what_the_projects_own_lock_holds() {
    if lacks_program("uv") {
        return;
    }
    let project = python::project("python: {project: app, install-project: false}");
    let pyproject = "[project]\nname = 'app'\nversion = '0'\nrequires-python = '>=3.10'\ndependencies = ['torch']";
    write(&project.path("app/pyproject.toml"), pyproject);
    publish(&project.server, "simple", "torch", "2.8.0", &["numpy"]);
    let index = format!("--default-index {}/simple", project.server.url);
    sh(
        &project.path("app"),
        &format!("uv lock --no-cache --python python3 {index}"),
    );
    project.run("lock").exits(0);
    publish(&project.server, "simple", "torch", "2.9.1", &["numpy"]);
    publish(&project.server, "simple", "numpy", "2.1", &[]);

    (project.run("lock --update").exits(0))
        .says("| `torch` | `2.8.0` | `2.9.1` | uv.lock |")
        .says("| `numpy` | `2.0` | `2.1` | uv.lock |")
        .says("run `uv lock --upgrade`");
    let json = project.run("outdated --json").exits(0).json();
    let expected = json!(["wheel", "2.8.0", "2.8.0", "2.9.1", ["uv.lock"]]);
    assert_eq!(row(&json, "torch", COLUMNS), expected);
}

/// Creates a project with CUDA and Python from a stand-in for conda-forge.
pub fn conda_project(keys: &str) -> (Project, Channel) {
    let cuda = "cuda: {version: 12.4, from: conda, profile: runtime}";
    let mut project = Project::with_stand_ins(&format!("{cuda}\n{keys}"));
    project.env.retain(|(name, _)| *name != "CUDABOX_KEYRING");
    let mut forge = Channel::new(&mut project, "conda-forge");
    let basics = [
        "cuda-version-12.4",
        "cuda-cudart-12.4.1",
        "cuda-libraries-12.4.1",
        "python-3.11.9",
    ];
    forge.publish(basics.map(|stem| Package::new(&format!("{stem}-0"), &[])));
    forge.publish([Package::new("pip-24.0-0", &["python"]).providing("pip", &[])]);
    (project, forge)
}

#[test]
fn conda_packages_say_what_holds_them_and_move_one_at_a_time() {
    let (project, mut forge) = conda_project("conda: [codec, player, pinned=1, calm]");
    let names = ["codec", "pinned", "calm", "capped"];
    forge.publish(names.map(|name| Package::new(&format!("{name}-1.0-0"), &[])));
    forge.publish([Package::new("player-1.0-0", &["codec", "capped <2"])]);
    project.run("lock").exits(0);
    forge.publish(names.map(|name| Package::new(&format!("{name}-2.0-0"), &[])));
    forge.publish([Package::new("player-2.0-0", &["codec >=2", "capped <2"])]);

    let json = project.run("outdated --json").exits(0).json();
    for (name, expected) in [
        ("calm", json!(["conda", "1.0=0", "2.0=0", "2.0=0", []])),
        (
            "pinned",
            json!(["conda", "1.0=0", "1.0=0", "2.0", ["the pin `pinned=1`"]]),
        ),
        (
            "capped",
            json!([
                "conda",
                "1.0=0",
                "1.0=0",
                "2.0",
                ["player, which needs `capped <2`"]
            ]),
        ),
    ] {
        assert_eq!(row(&json, name, COLUMNS), expected);
    }
    assert_eq!(upgrade(&project, "player"), ["codec 2.0=0", "player 2.0=0"]);
    project.run("lock --locked").exits(0);
}

#[test]
fn the_base_keeps_its_digest_until_it_is_upgraded() {
    if lacks_docker() {
        return;
    }
    let Some(registry) = Registry::start() else {
        return;
    };
    let mut project = Project::small("");
    project
        .env
        .push(("DOCKER_CONFIG", registry.docker_config()));
    let base = format!("{}/{}:12", registry.host, project.name);
    let push = |edition: u32| {
        let script = format!(
            "container=$(docker create {} true)\n\
             docker commit --change 'ENV EDITION={edition}' $container {base}\n\
             docker rm $container && docker --config {} push {base}",
            *DEBIAN,
            registry.docker_config()
        );
        sh(&project.path(""), &script);
        registry.tag_in(&project.name, "12").unwrap()
    };
    let write_recipe = |base: &str| {
        let cuda = "cuda: {version: 12.9, profile: runtime}";
        project.write_recipe(&format!("os: debian 12\nbase: {base}\n{cuda}"));
        project.run("lock").exits(0);
    };
    let old = push(1);
    write_recipe(&base);
    let new = push(2);
    let outdated = || {
        row(
            &project.run("outdated --json").exits(0).json(),
            "base",
            COLUMNS,
        )
    };
    assert_eq!(
        outdated(),
        json!(["image", old[..19], new[..19], new[..19], []])
    );
    project.run("lock --update --security").exits(0);
    assert!(project.read("cudabox.yaml.lock").contains(&old));
    assert!(upgrade(&project, "base").contains(&format!("base {base}@{new}")));

    write_recipe(&format!("{base}@{old}"));
    let held = ["the digest in `base`"];
    assert_eq!(
        outdated(),
        json!(["image", old[..19], old[..19], new[..19], held])
    );
    sh(&project.path(""), &format!("docker rmi {base}@{old}"));
}
