//! Tests a Python project's `pyproject.toml`, with the lock and settings of its own package
//! manager.

use crate::nvidia;
use crate::project::{Project, sh, write};
use crate::python::publish;
use crate::skip::{lacks_docker, lacks_program};

const PYPROJECT: &str = r#"
[project]
name = "app"
version = "0"
requires-python = ">=3.10"
dependencies = ["web", "colours; sys_platform == 'win32'", "private"]
optional-dependencies = {train = ["torch"], docs = ["sphinx"]}

[tool.uv]
sources = {private = {index = "company"}}
index = [{name = "company", url = "URL/company", explicit = true}]
"#;

#[test]
fn a_project_gets_the_versions_of_its_own_lock() {
    if lacks_program("uv") {
        return;
    }
    let project = Project::with_stand_ins(
        "cuda: {version: 12.9, profile: runtime}\npython: {project: app, extras: [train]}",
    );
    let server = &project.server;
    nvidia::publish_all(server);
    publish(
        server,
        "simple",
        "web",
        "1.0",
        &[
            "below<2; python_version < '3.11'",
            "below>=2; python_version >= '3.11'",
        ],
    );
    for (name, version) in [
        ("below", "1.0"),
        ("below", "2.0"),
        ("colours", "1.0"),
        ("sphinx", "1.0"),
        ("numpy", "2.0"),
    ] {
        publish(server, "simple", name, version, &[]);
    }
    publish(server, "simple", "torch", "2.8.0", &[]);
    publish(server, "company", "private", "1.0", &[]);
    write(
        &project.path("app/pyproject.toml"),
        &PYPROJECT.replace("URL", &server.url),
    );
    project.run("check").exits(2).says("no uv.lock");
    sh(
        &project.path("app"),
        &format!(
            "uv lock --no-cache --python python3 --default-index {}/simple",
            server.url
        ),
    );
    for (name, version) in [
        ("web", "9.0"),
        ("below", "9.0"),
        ("torch", "2.9.1"),
        ("private", "1.0"),
    ] {
        publish(server, "simple", name, version, &[]);
    }

    project.run("lock --update").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        [
            "below 2.0",
            "numpy 2.0",
            "private 1.0",
            "torch 2.8.0",
            "web 1.0"
        ]
    );
    assert_eq!(
        project
            .read("cudabox.yaml.lock")
            .matches("index = \"company\"")
            .count(),
        1
    );
    project
        .run("check --set python.extras=trian")
        .exits(2)
        .says("did you mean `train`");
    project
        .run("check --set python.version=3.9")
        .exits(2)
        .says("needs Python >=3.10");

    let edited = project
        .read("app/pyproject.toml")
        .replace("\"web\"", "\"web>=9\"");
    write(&project.path("app/pyproject.toml"), &edited);
    project.run("lock").exits(2).says("does not meet `web>=9`");
    write(
        &project.path("conda/environment.yml"),
        "dependencies: [numpy]",
    );
    project
        .run("check --set python.project=conda")
        .exits(2)
        .says("conda environment");
}

fn project_with_cuda(keys: &str) -> Project {
    let project = Project::with_stand_ins(&format!(
        "cuda: {{version: 12.9, profile: runtime}}\n{keys}"
    ));
    nvidia::publish_all(&project.server);
    project
}

fn copy_fixture(project: &Project, name: &str) {
    let case = format!(
        "{}/tests/fixtures/projects/{name}",
        env!("CARGO_MANIFEST_DIR")
    );
    sh(
        &project.path(""),
        &format!("find {case} -type f ! -name cudabox.yaml -exec cp {{}} . ';'"),
    );
}

#[test]
fn a_poetry_lock_that_comes_later_is_followed() {
    let project = project_with_cuda("python: {project: .}");
    for version in ["1.0", "2.0"] {
        publish(&project.server, "simple", "web", version, &["below"]);
        publish(&project.server, "simple", "below", version, &[]);
    }
    write(
        &project.path("pyproject.toml"),
        "project = {name = 'app', dependencies = ['web']}",
    );
    project.run("lock").exits(0);
    let lock = "package = [{name = 'web', version = '1.0', dependencies.below = '*'}, {name = 'below', version = '1.0'}]";
    write(&project.path("poetry.lock"), lock);
    project.run("lock --locked").exits(1).says("out of date");
    project.run("lock --update").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        ["below 1.0", "web 1.0"]
    );
}

#[test]
fn an_override_replaces_what_a_package_asks_for() {
    let project = project_with_cuda("python: {project: .}");
    publish(
        &project.server,
        "simple",
        "web",
        "1.0",
        &["below<2", "viewer"],
    );
    for (name, version) in [("below", "1.0"), ("below", "2.0"), ("viewer", "1.0")] {
        publish(&project.server, "simple", name, version, &[]);
    }
    let settings =
        "[tool.uv]\noverride-dependencies = ['below>=2']\nexclude-dependencies = ['viewer']";
    write(
        &project.path("pyproject.toml"),
        &format!("project = {{name = 'app', dependencies = ['web']}}\n{settings}"),
    );
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        ["below 2.0", "web 1.0"]
    );
}

#[test]
fn a_package_from_pytorchs_index_needs_no_setting() {
    let project = project_with_cuda("python: {project: .}");
    copy_fixture(&project, "uv-lock-triton-index");
    publish(&project.server, "simple", "numpy", "2.0", &[]);
    publish(&project.server, "simple", "torch", "2.8.0", &["triton"]);
    publish(&project.server, "whl/cu128", "triton", "3.4.0", &[]);
    assert!(
        !project
            .run("render")
            .exits(0)
            .says("${TORCH_INDEX}/cu128")
            .text
            .contains("ARG INDEX_")
    );
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        ["numpy 2.0", "torch 2.8.0", "triton 3.4.0"]
    );
    assert!(
        !project
            .run("render")
            .exits(0)
            .says("${TORCH_INDEX}/cu128")
            .text
            .contains("ARG INDEX_")
    );
}

#[test]
fn check_says_that_a_project_lists_nothing() {
    let project = Project::with_real_mirrors("os: ubuntu 24.04\ncuda: auto\npython: {project: .}");
    copy_fixture(&project, "project-lists-nothing");
    project
        .run("check")
        .exits(0)
        .says("lists no dependencies")
        .says("`pip: [-r requirements.txt]`")
        .says("\ntorch ");
}

#[test]
fn a_real_project_builds_and_its_jupyter_answers_as_its_own_user() {
    if lacks_docker() || lacks_program("uv") || lacks_program("curl") {
        return;
    }
    let project = Project::with_real_mirrors("");
    write(
        &project.path("jupyter.yaml"),
        include_str!("../../recipes/jupyter.yaml"),
    );
    let overrides = "os: debian 12\nbase: bootstrap\ncuda: {from: wheels, profile: compiler}\nframeworks: {cupy: none}";
    project.write_recipe(&format!(
        "extends: jupyter.yaml\n{overrides}\npython: {{project: .}}"
    ));
    // These are old releases, and docopt has no wheel.
    let dependencies = "dependencies = ['humanize>=4.4', 'docopt>=0.6.2']\n[tool.uv]\nresolution = 'lowest-direct'";
    write(
        &project.path("pyproject.toml"),
        &format!("[project]\nname = 'app'\nversion = '0'\n{dependencies}"),
    );
    sh(&project.path(""), "uv lock --python python3");
    project.run("build --no-verify").exits(0);
    assert_eq!(
        project.run_in_image("", "pip freeze 2> /dev/null | grep -e ^humanize -e ^docopt"),
        "docopt==0.6.2\nhumanize==4.4.0\n"
    );

    let request = r#"
        id=$(docker run --detach --rm --publish 127.0.0.1::8888 "$image"); trap 'docker kill $id > /dev/null' EXIT
        curl -fsS --noproxy '*' --retry 60 --retry-all-errors --retry-delay 1 "http://$(docker port $id 8888)/api"
        docker exec $id sh -c 'touch a.ipynb && stat -c " %U" /proc/1 && pwd'"#;
    let answer = sh("/".as_ref(), &format!("image={}{request}", project.name));
    assert!(
        answer.starts_with("{\"version\"") && answer.ends_with(" jovyan\n/notebooks\n"),
        "{answer}"
    );
}
