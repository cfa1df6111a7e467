//! Tests the upkeep workflow of `export github`. actionlint reads it, and its scripts run against
//! a real git repository, with stand-ins for `uvx` and `gh`.

use std::process::Command;

use serde_json::{Value, json};

use crate::project::{Outcome, Project, sh, write};
use crate::skip::lacks_program;

const UVX: &str = r#"#!/bin/sh
echo "$*" >> "$RUNNER_TEMP/calls"
case $4 in
lock) [ -e "$RUNNER_TEMP/nothing-new" ] || echo new > cudabox.yaml.lock; echo '| `libssl3` | deb |'; [ ! -e "$RUNNER_TEMP/lock-fails" ] ;;
build) grep -q new cudabox.yaml.lock && cat "$RUNNER_TEMP/$ENTRY.json" && grep -q '"ok":true' "$RUNNER_TEMP/$ENTRY.json" ;;
esac"#;
const GH: &str = r#"#!/bin/sh
echo "gh $*" >> "$RUNNER_TEMP/calls"
case $2 in list) cat "$RUNNER_TEMP/number" 2>/dev/null || true ;; create) echo 7 > "$RUNNER_TEMP/number" ;; esac"#;

#[test]
fn the_upkeep_workflow_opens_one_pull_request_with_the_changes_and_the_checks() {
    let project =
        Project::with_real_mirrors("os: ubuntu 24.04\nmatrix: {cuda: [12.8, 12.9, 13.0]}");
    let export = |flags: &str| project.run(&format!("export github{flags}"));
    export("")
        .exits(0)
        .says("the upkeep workflow needs a file of its own");
    export(" --schedule weekly").exits(2);
    export(" --no-upkeep --out alone/").exits(0);
    assert_eq!(sh(&project.path("alone"), "ls"), "cudabox.yml\n");
    write(&project.path("mine-upkeep.yml"), "name: mine\n");
    export(" --out mine.yml")
        .exits(2)
        .says("cudabox did not write");
    assert!(!project.path("mine.yml").exists());

    export(" --security --schedule 0\t3\t*\t*\t* --runs-on self-hosted --out .github/workflows/")
        .exits(0);
    let text = project.read(".github/workflows/cudabox-upkeep.yml");
    let workflow: Value = serde_saphyr::from_str(&text).unwrap();
    assert!(text.contains("- cron: \"0 3 * * *\""));
    if !lacks_program("actionlint") {
        sh(&project.path(""), "actionlint .github/workflows/*");
    }
    if lacks_program("jq") {
        return;
    }

    write(&project.path("bin/uvx"), UVX);
    write(&project.path("bin/gh"), GH);
    let setup = "chmod +x bin/*; mkdir temp; git init -q --bare -b main origin; git init -q -b main checkout
        cd checkout; echo old > cudabox.yaml.lock; echo '*.lock -diff' > .gitattributes; git add .
        git -c user.name=me -c user.email=me@example.com commit -qm first
        git remote add origin ../origin; git push -q origin main";
    sh(&project.path(""), setup);
    let pull_request_env = workflow["jobs"]["pull-request"]["env"].as_object().unwrap();
    let branch = pull_request_env["BRANCH"].as_str().unwrap();
    let branch = branch
        .strip_suffix("${{ github.ref_name }}")
        .unwrap()
        .to_owned()
        + "main";
    // Runs a job's own scripts in a fresh checkout, as GitHub would.
    let job = |name: &str, entry: &str| {
        let steps = workflow["jobs"][name]["steps"].as_array().unwrap().iter();
        let scripts = steps
            .filter(|step| step["if"].is_null())
            .filter_map(|step| step["run"].as_str());
        let script = String::from_iter(["git checkout -qf main\n"].into_iter().chain(scripts));
        let mut bash = Command::new("bash");
        bash.args(["-ec", &script])
            .current_dir(project.path("checkout"))
            .envs(
                pull_request_env
                    .iter()
                    .map(|(name, value)| (name, value.as_str().unwrap())),
            )
            .envs([
                ("ENTRY", entry),
                ("BRANCH", branch.as_str()),
                ("RESULT", "failure"),
                ("GITHUB_REF_NAME", "main"),
            ])
            .env("RUNNER_TEMP", project.path("temp"))
            .env("GITHUB_OUTPUT", project.path("temp/output"))
            .env(
                "PATH",
                format!(
                    "{}:{}",
                    project.path("bin").display(),
                    std::env::var("PATH").unwrap()
                ),
            );
        Outcome::of(&bash.output().unwrap())
    };

    write(&project.path("temp/nothing-new"), "");
    job("update", "").exits(0);
    assert!(!project.path("temp/output").exists());
    write(&project.path("temp/lock-fails"), "");
    job("update", "").exits(1);
    sh(&project.path("temp"), "rm nothing-new");
    job("update", "").exits(0).says("could not be locked");
    assert_eq!(project.read("temp/output"), "changed=true\n");

    let checks =
        json!([{"name": "nvcc", "status": "passed"}, {"name": "hello", "status": "not-tested"}]);
    let built =
        json!({"ok": true, "findings": [], "images": [{"verified": false, "checks": checks}]});
    let failed = json!({"ok": false, "findings": [{"severity": "error", "message": "a | `b`\nc"}]});
    for (position, entry, result, exit) in [(0, "cuda12.8", built, 0), (1, "cuda12.9", failed, 1)] {
        write(
            &project.path(&format!("temp/{entry}.json")),
            &result.to_string(),
        );
        job("image", entry).exits(exit);
        sh(
            &project.path("temp"),
            &format!("mkdir checks-{position}; mv row.md checks-{position}"),
        );
    }
    job("pull-request", "").exits(0);
    job("pull-request", "").exits(0);
    let body = project.read("temp/body.md");
    for line in [
        "| `cuda12.8` | built, but not verified | nvcc |  | hello |",
        "| `cuda12.9` | **failed**: `a b c` |",
        "| `cuda13.0` | **no result** |",
        "| `libssl3` | deb |",
    ] {
        assert!(body.contains(line), "no `{line}` in:\n{body}");
    }
    let calls = project.read("temp/calls");
    for call in [
        "cudabox lock ./cudabox.yaml --update --security\n",
        "cudabox build ./cudabox.yaml --locked --json --only cuda12.9\n",
        "gh pr edit 7 --title Update the lock of cudabox.yaml (checks failed)",
    ] {
        assert!(calls.contains(call), "no `{call}` in:\n{calls}");
    }
    assert_eq!(calls.matches("gh pr create").count(), 1);
    let show = format!("git show {branch}:cudabox.yaml.lock main:cudabox.yaml.lock");
    assert_eq!(sh(&project.path("origin"), &show), "new\nold\n");

    let commit = "git -c user.name=me -c user.email=me@example.com commit -q --allow-empty -m fix";
    sh(
        &project.path("checkout"),
        &format!("{commit}; git push -q origin {branch}"),
    );
    job("pull-request", "")
        .exits(1)
        .says("has a commit by someone else");
}
