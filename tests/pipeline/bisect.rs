//! Tests `bisect` with real builds of stand-in packages.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::project::{DEBIAN, Outcome, Project, sh, write};
use crate::skip::{self, lacks_docker};
use crate::{nvidia, python};

fn project() -> Project {
    let project = Project::with_stand_ins("");
    nvidia::publish_all(&project.server);
    project
}

fn write_recipe(project: &Project, name: &str, keys: &str) {
    let head = format!(
        "os: debian 12\nbase: {}\ncuda: {{version: 12.9, profile: runtime}}",
        *DEBIAN
    );
    write(&project.path(name), &format!("{head}\n{keys}\n"));
}

/// Writes and locks `good.yaml` and `bad.yaml`, which have the same packages.
fn write_two_recipes(project: &Project, good: &str, bad: &str) {
    write_recipe(project, "good.yaml", good);
    write_recipe(project, "bad.yaml", bad);
    project.run("lock good.yaml").exits(0);
    std::fs::copy(
        project.path("good.yaml.lock"),
        project.path("bad.yaml.lock"),
    )
    .unwrap();
}

/// Returns an `env` key that sets `count` variables, `V0`, `V1` and so on, to `value`.
fn variables(count: usize, value: &str) -> String {
    format!(
        "env:\n{}",
        (0..count)
            .map(|at| format!("  V{at}: {value}\n"))
            .collect::<String>()
    )
}

/// Runs `bisect` with `script` as its command, and asserts that it writes no file in the project.
fn bisect(project: &Project, arguments: &str, script: &str) -> Outcome {
    write(&project.path("test.sh"), script);
    let files = || sh(&project.path(""), "ls -A; cat *.lock || true");
    let before = files();
    let outcome = project.run(&format!("bisect {arguments} --gpus none -- sh test.sh"));
    eprintln!("{}", outcome.text);
    assert_eq!(files(), before);
    outcome
}

fn culprit_names(report: &Value) -> Vec<&str> {
    report["culprits"]
        .as_array()
        .unwrap()
        .iter()
        .map(|culprit| culprit["name"].as_str().unwrap())
        .collect()
}

#[test]
fn one_version_among_30_differences_takes_8_builds() {
    if lacks_docker() {
        return;
    }
    // Both recipes list the same package, but their locks differ in two dependencies that neither
    // names.
    let project = project();
    let publish = |version| {
        ["one", "two"].map(|name| python::publish(&project.server, "simple", name, version, &[]))
    };
    python::publish(&project.server, "simple", "app", "1.0", &["one", "two"]);
    for (name, version) in [("good", "1.0"), ("bad", "2.0")] {
        publish(version);
        write_recipe(
            &project,
            &format!("{name}.yaml"),
            &format!("pip: [app]\n{}", variables(28, name)),
        );
        project.run(&format!("lock {name}.yaml")).exits(0);
    }
    let script = r#"python -c 'import two; assert two.version == "1.0", "two has moved"'"#;
    let report = bisect(&project, "good.yaml bad.yaml --json", script)
        .exits(1)
        .says("two has moved")
        .json();
    assert_eq!(
        report["culprits"],
        json!([{"name": "pip.two", "good": "1.0", "bad": "2.0"}])
    );
    assert_eq!(report["differences"].as_array().unwrap().len(), 30);
    assert!(report["builds"].as_u64().unwrap() <= 8, "{report:#}");
}

#[test]
fn two_culprits_are_found_although_some_combinations_do_not_build() {
    if lacks_docker() {
        return;
    }
    let project = project();
    // The good recipe's step fails with the bad recipe's V3.
    write_recipe(
        &project,
        "good.yaml",
        &format!("{}steps: [{{run: '[ $V3 = good ]'}}]", variables(6, "good")),
    );
    write_recipe(
        &project,
        "bad.yaml",
        &format!("{}steps: [{{run: 'true'}}]", variables(6, "bad")),
    );
    let outcome = bisect(
        &project,
        "good.yaml bad.yaml --json",
        "[ $V1$V4 != badbad ]",
    )
    .exits(1)
    .says("Skipped");
    assert_eq!(culprit_names(&outcome.json()), ["env.V1", "env.V4"]);
}

#[test]
fn a_good_side_that_fails_or_a_bad_side_that_passes_is_an_error() {
    if lacks_docker() {
        return;
    }
    let project = project();
    write_two_recipes(&project, &variables(1, "good"), &variables(1, "bad"));
    std::fs::copy(project.path("good.yaml.lock"), project.path("old.lock")).unwrap();
    bisect(&project, "old.lock good.yaml", "")
        .exits(2)
        .says("nothing to bisect");
    bisect(&project, "good.yaml bad.yaml", "true")
        .exits(2)
        .says("must fail in BAD, but it passed");
    bisect(&project, "good.yaml bad.yaml --timeout 1", "sleep 600")
        .exits(2)
        .says("GOOD, but it was still running");
}

#[test]
fn an_image_can_be_the_bad_side() {
    if lacks_docker() {
        return;
    }
    let project = project();
    write_two_recipes(&project, &variables(2, "good"), &variables(2, "bad"));
    project
        .run(&format!(
            "build bad.yaml --no-verify --tag {}",
            project.name
        ))
        .exits(0);
    let outcome = bisect(
        &project,
        &format!("good.yaml {} --json", project.name),
        "[ $V1 = good ]",
    )
    .exits(1);
    assert_eq!(culprit_names(&outcome.json()), ["env.V1"]);
    assert_eq!(project.run_in_image("", "echo $V1"), "bad\n");
}

#[test]
#[ignore = "needs the image debian:12-slim from Docker Hub, which `.ci/install ignored` pulls"]
fn pasted_text_can_be_either_side() {
    if lacks_docker() {
        return;
    }
    // An imported recipe starts from the official image.
    if sh(Path::new("/"), "docker images -q debian:12-slim").is_empty() {
        return skip::missing("the image debian:12-slim");
    }
    let project = project();
    let script = "[ -n \"$CUDA_VISIBLE_DEVICES\" ] || { echo no card is visible; exit 1; }";
    for (name, gpus) in [("good", "0"), ("bad", "")] {
        let text =
            format!("Debian 12\r\nCUDA toolkit: 12.9\r\nexport CUDA_VISIBLE_DEVICES={gpus}\r\n");
        write(&project.path(&format!("{name}.txt")), &text);
    }
    bisect(&project, "good.txt bad.txt", script)
        .exits(1)
        .says("env.CUDA_VISIBLE_DEVICES makes the command fail");
}

#[test]
fn ctrl_c_leaves_no_container_and_no_image() {
    if lacks_docker() {
        return;
    }
    let project = project();
    let shell = |script: &str| sh(&project.path(""), script).trim().to_owned();
    // The odd duration tells this `sleep` from those of other tests.
    let sleep = format!("sleep 600.{}", std::process::id());
    let find = format!(
        "for it in $(docker ps -q); do ! docker top $it | grep -q '{sleep}' || echo $it; done"
    );
    // Ctrl-C comes once during the command, and once during a step of the build.
    let step = format!("steps: [{{run: '{sleep}'}}]");
    for (bad, command) in [
        (variables(1, "bad"), format!("[ $V0 = good ] || {sleep}")),
        (step, "true".into()),
    ] {
        write_recipe(&project, "good.yaml", &variables(1, "good"));
        write_recipe(&project, "bad.yaml", &bad);
        write(&project.path("test.sh"), &command);
        let mut child = project
            .command("bisect good.yaml bad.yaml --gpus none -- sh test.sh")
            .spawn()
            .unwrap();
        let container = loop {
            assert!(child.try_wait().unwrap().is_none());
            let container = shell(&find);
            if !container.is_empty() {
                break container;
            }
            std::thread::sleep(Duration::from_secs(1));
        };
        let image =
            format!("docker image inspect $(docker inspect -f '{{{{.Image}}}}' {container})");
        let run = shell(&format!(
            "{image} | grep -o -m1 'cudabox-bisect.[0-9a-f]*' | cut -c16-"
        ));
        let leftovers = || {
            shell(&format!(
                "(docker images; docker ps -a) | grep -e {run} -e {container} || true"
            ))
        };
        assert!(leftovers().contains("cudabox-bisect"));
        shell(&format!("kill -INT {}", child.id()));
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!(leftovers(), "");
    }
}
