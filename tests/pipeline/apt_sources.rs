//! Tests a recipe's own apt repositories, and TensorRT from NVIDIA's repository.

use crate::nvidia;
use crate::project::{DEBIAN, Project, sh};
use crate::server::Server;
use crate::skip::lacks_docker;

#[test]
fn every_package_of_tensorrt_has_one_version() {
    let project = Project::with_stand_ins(
        "cuda: {version: 12.9, profile: runtime}\ntensorrt: 10\napt: [python3-libnvinfer]",
    );
    let folder = nvidia::repository(&project.server);
    for version in [
        "10.9.0.34-1+cuda12.8",
        "10.13.2.6-1+cuda12.9",
        "10.13.2.6-1+cuda13.0",
        "11.0.0.1-1+cuda12.9",
    ] {
        let library = format!("libnvinfer{}", &version[..2]);
        nvidia::publish_deb(&folder, &library, version, "", &[]);
        nvidia::publish_deb(
            &folder,
            "libnvinfer-bin",
            version,
            &format!("{library} (>= {version})"),
            &[],
        );
        nvidia::publish_deb(&folder, "python3-libnvinfer", version, "", &[]);
    }
    nvidia::publish_all(&project.server);
    let packages = |major, version| {
        [
            &format!("libnvinfer-bin {version}"),
            &format!("libnvinfer{major} {version}"),
            &format!("python3-libnvinfer {version}"),
        ]
        .map(String::clone)
    };
    project.run("lock").exits(0).says("TensorRT 10.13.2.6");
    assert_eq!(
        project.locked_packages("deb", "nvinfer"),
        packages(10, "10.13.2.6-1+cuda12.9")
    );
    project.write_bootstrap_recipe(
        "cuda: {version: 12.9, profile: runtime}\ntensorrt: latest\napt: [python3-libnvinfer]",
    );
    project.run("lock --update").exits(0);
    assert_eq!(
        project.locked_packages("deb", "nvinfer"),
        packages(11, "11.0.0.1-1+cuda12.9")
    );
    project
        .run("lock --set tensorrt=10.10")
        .exits(1)
        .says("it has 11.0.0.1-1+cuda12.9");
}

#[test]
fn a_repository_of_the_recipes_own_is_trusted_by_its_fingerprint() {
    if lacks_docker() {
        return;
    }
    let (project, _team) = project_with_team_repository();
    project.run("build --no-verify").exits(0);
    assert_eq!(project.run_in_image("", "team-tool"), "ours\n");
    let update = "apt-get update -o Dir::Etc::SourceList=/dev/null -o APT::Update::Error-Mode=any";
    sh(
        "/".as_ref(),
        &format!("docker run --rm --network=host {} {update}", project.name),
    );
}

#[test]
fn a_rendered_dockerfile_has_the_repository_too() {
    if lacks_docker() {
        return;
    }
    let (project, _team) = project_with_team_repository();
    project.run("lock").exits(0);
    for (suffix, flags) in [("-locked", ""), ("-open", " --no-lock")] {
        project.docker_build(suffix, flags);
        assert_eq!(project.run_in_image(suffix, "team-tool"), "ours\n");
    }
}

/// Creates a project that installs a package from a team's repository, and asserts on the way that
/// two wrong keys are refused. Returns the project and the team's server.
fn project_with_team_repository() -> (Project, Server) {
    let project = Project::with_stand_ins("");
    let team = Server::start();
    nvidia::publish_toolkit(&nvidia::repository(&project.server), "12.9.0", 37);
    nvidia::sign(&project.server);
    nvidia::publish_deb(
        &nvidia::repository(&team),
        "team-tool",
        "1.0",
        "",
        &[("usr/bin/team-tool", "#!/bin/sh\necho ours\n")],
    );
    nvidia::sign(&team);
    let recipe = |key: &str, file: &str| {
        let source = format!(
            "{{url: {0}/cuda/repos/debian12/x86_64, suite: /, key: {key}, key-url: {0}/{file}}}",
            team.url
        );
        let keys = format!(
            "cuda: {{version: 12.9, profile: runtime}}\napt-sources: {{team: {source}}}\napt: [team-tool]"
        );
        project.write_recipe(&format!("os: debian 12\nbase: {}\n{keys}", *DEBIAN));
    };
    let [team_key, other_key] = [&team, &project.server]
        .map(|server| sh(server.root(), "cat fingerprint").trim().to_owned());
    recipe(&"0".repeat(40), "key.asc");
    project.run("lock").exits(1).says("has no key 0000");
    recipe(&other_key, "key.asc");
    project
        .run("lock")
        .exits(3)
        .says("no trusted key has signed it");

    sh(team.root(), "gpg --dearmor < key.asc > key.gpg");
    recipe(&team_key, "key.gpg");
    (project, team)
}
