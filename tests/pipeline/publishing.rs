//! Tests `publish` against a real registry.

use serde_json::{Value, json};

use crate::matrix::statuses;
use crate::nvidia;
use crate::project::{Project, sh, write};
use crate::registry::{PASSWORD, Registry, UploadFault};
use crate::skip::lacks_docker;

const TAG: &str = "12.9.0-runtime-debian12";
/// The recipe keys of the published image. The stand-in packages have no real libraries, so a step
/// copies libdl under their names. Without a GPU, `verify` only checks that they load.
pub const KEYS: &str = "cuda: {version: 12.9, profile: runtime}\nsteps:
- run: cd /usr/lib/*-linux-gnu && cp libdl.so.2 libcudart.so.12 && cp libdl.so.2 libcublas.so.12";

/// Creates a project and a registry that it is logged in to. If a tool is missing, reports a skip
/// and returns `None`.
pub fn project() -> Option<(Project, Registry)> {
    if lacks_docker() {
        return None;
    }
    let registry = Registry::start()?;
    let mut project = Project::with_stand_ins(KEYS);
    project
        .env
        .push(("DOCKER_CONFIG", registry.docker_config()));
    nvidia::publish_all(&project.server);
    Some((project, registry))
}

/// Returns the arguments of a `publish` to the repository `team/cuda`.
pub fn publish(registry: &Registry, flags: &str) -> String {
    format!("publish --to {}/team/cuda {flags}", registry.host)
}

fn digest(json: &Value) -> String {
    json["images"][0]["digest"].as_str().unwrap().into()
}

#[test]
fn an_image_is_pushed_once_with_its_sbom_and_report_and_can_be_checked() {
    let Some((project, registry)) = project() else {
        return;
    };
    let run = |flags| project.run(&publish(&registry, flags));
    registry.log_in("wrong");
    let refused = run("--json").exits(3).says("docker login");
    assert_eq!(refused.json()["findings"][0]["cause"], "registry-denied");
    assert!(
        !project.path("cudabox.yaml.lock").exists(),
        "the login is tried before any work"
    );
    registry.log_in(PASSWORD);

    let plan = run("--dry-run --json").exits(1).says("did not run").json();
    assert_eq!((registry.tag(TAG), registry.upload_count("")), (None, 0));
    *registry.fault.lock().unwrap() = Some(UploadFault::CutConnection);
    let first = digest(
        &run("--allow-untested --json")
            .exits(0)
            .says("Retrying")
            .json(),
    );
    assert_eq!(
        (registry.tag(TAG), digest(&plan)),
        (Some(first.clone()), first.clone())
    );
    let [sbom, report] = &registry.attachments(&first)[..] else {
        panic!("two files are attached")
    };
    assert!(
        sbom["components"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == "cuda-cudart-12-9")
    );
    assert_eq!(
        (&report["digest"], &report["verified"]),
        (&json!(first), &json!(false))
    );

    write(&project.path("notes"), "new");
    project.write_bootstrap_recipe(&format!(
        "{KEYS}\n- {{copy: notes, to: /notes}}\nenv: {{A: b}}\nchecks: {{name: own, run: exit 1, gpus: 0}}"
    ));
    run("--allow-untested").exits(1).says("since `own` failed");
    let outcome = run("--check")
        .exits(1)
        .says("/notes: only here")
        .says("config.Env.A: only here");
    assert!(
        outcome
            .text
            .contains("/usr/share/cudabox/recipe.yaml: differs in content")
            && !outcome.text.contains("/bin/")
    );
    assert_eq!(registry.tag(TAG), Some(first));
}

#[test]
fn a_published_image_is_not_sent_again_and_can_be_verified_and_imported_from_the_registry() {
    let Some((mut project, registry)) = project() else {
        return;
    };
    let helper = project.path("bin/docker-credential-team");
    registry.configure(json!({"credHelpers": {&registry.host: "team"}}));
    project.env.push((
        "PATH",
        format!(
            "{}:{}",
            project.path("bin").display(),
            std::env::var("PATH").unwrap()
        ),
    ));
    let run = |flags| project.run(&publish(&registry, flags));
    run("--allow-untested").exits(3).says("credential helper");
    write(
        &helper,
        &format!(
            "#!/bin/sh\ncat >/dev/null; echo '{}'",
            json!({"Username": "team", "Secret": PASSWORD})
        ),
    );
    sh(&project.path("bin"), "chmod +x *");

    run("--allow-untested --tag {cuda.minor}").exits(0);
    let first = registry.tag("12.9").unwrap();
    let upload_count = registry.upload_count("");
    run("--check").exits(1).says("is not in the registry");
    run("--allow-untested").exits(0).says("Pushed 0 of");
    assert_eq!(
        (
            registry.tag(TAG),
            registry.upload_count(""),
            registry.attachments(&first).len()
        ),
        (Some(first.clone()), upload_count, 2)
    );
    run("--check").exits(0).says("is what the lock builds");

    project.remove_images();
    let lock = project.read("cudabox.yaml.lock");
    let reference = format!("{}/team/cuda@{first}", registry.host);
    project
        .run(&format!("verify {reference}"))
        .exits(0)
        .says("Pulling")
        .says("libcudart.so.12 loads");
    project
        .run(&format!("import {reference} --out again.yaml"))
        .exits(0);
    sh(&project.path(""), &format!("docker rmi {reference}"));
    assert_eq!(project.read("again.yaml.lock"), lock);
}

#[test]
fn a_registry_that_dies_during_a_push_keeps_its_old_tag() {
    let Some((project, registry)) = project() else {
        return;
    };
    project
        .run(&publish(&registry, "--allow-untested"))
        .exits(0);
    let old = registry.tag(TAG).unwrap();
    project.write_bootstrap_recipe(&format!("{KEYS}\n- run: head -c 8M /dev/urandom > /noise"));
    *registry.fault.lock().unwrap() = Some(UploadFault::KillRegistry);
    project
        .run(&publish(&registry, "--allow-untested"))
        .exits(3)
        .says("Retrying")
        .says("cannot push to");
    assert_eq!(registry.tag(TAG), Some(old));
}

#[test]
fn a_matrix_pushes_shared_layers_once_and_continues_after_a_failed_entry() {
    let Some((project, registry)) = project() else {
        return;
    };
    let check = "checks: {name: own, run: test $MODE != bad, gpus: 0}";
    project.write_bootstrap_recipe(&format!(
        "{KEYS}\n{check}\nmatrix: {{env.MODE: [one, bad, two]}}"
    ));
    project
        .run(&publish(&registry, "--allow-untested --tag {cuda}"))
        .exits(2)
        .says("would have the same tag, `12.9.0`");
    let json = project
        .run(&publish(&registry, "--allow-untested --json"))
        .exits(1)
        .json();
    assert_eq!(statuses(&json), ["one ok", "bad failed", "two ok"]);
    assert_eq!(
        ["one", "bad", "two"].map(|mode| registry.tag(&format!("{TAG}-{mode}")).is_some()),
        [true, false, true]
    );
    let base = |image: usize| {
        json["images"][image]["layers"][0]["digest"]
            .as_str()
            .unwrap()
    };
    assert_eq!((base(0), registry.upload_count(base(0))), (base(2), 1));
    project
        .run("verify --only mode=two")
        .exits(0)
        .says("1 checked");
}
