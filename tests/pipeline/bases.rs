//! Recipes on top of a team's base image.

use crate::project::{DOCKER_BUILD, Project, sh, write};
use crate::python::publish;
use crate::skip::lacks_docker;

/// With two releases each of numpy and of what needs it.
fn project(keys: &str) -> Project {
    let mut project = Project::new(keys);
    project.env.retain(|(name, _)| *name != "CUDABOX_KEYRING");
    crate::routes::publish_redist(&project.server, "12.9.1");
    for (name, version, requires) in [
        ("numpy", "2.2", &[][..]),
        ("numpy", "2.4", &[]),
        ("pandas", "2.0", &["numpy"]),
        ("pandas", "3.0", &["numpy>=2.3"]),
        ("scipy", "1.0", &["numpy<2.3"]),
    ] {
        publish(&project.server, "simple", name, version, requires);
    }
    project
}

#[test]
fn a_base_from_cudabox_answers_for_itself_and_keeps_its_pins() {
    if lacks_docker() {
        return;
    }
    let project = project("cuda: {version: 12.9, from: redist, profile: runtime}\npip: [numpy<2.3, scipy]");
    // Its name looks like that of CUDA 24.10.
    let base = format!("{}/cuda:24.10", project.name);
    project.run(&format!("build --no-verify --tag {base}")).exits(0);
    publish(&project.server, "simple", "scipy", "2.0", &["numpy>=2.3"]);
    let on = |base: &str, keys: &str| {
        std::fs::remove_file(project.path("cudabox.yaml.lock")).ok();
        project.recipe(&format!("base: {base}\n{keys}"));
    };

    on(&base, "os: debian 12\ncuda: {version: 12.9, from: base, profile: runtime}\npip: [pandas]");
    project.run("lock").exits(0).says("the base pins `numpy<2.3`");
    assert_eq!(project.locked("wheel", ""), ["pandas 2.0"]);
    on(&base, "pip: [pandas, numpy>=2.4]");
    project.run("lock").exits(0);
    assert_eq!(project.locked("wheel", ""), ["numpy 2.4", "pandas 3.0", "scipy 2.0"]);
    on(&base, "python: 3.12");
    project.run("lock").exits(2).says("the base has Python 3.11");

    let middle = format!("{}-middle", project.name);
    on(&base, "");
    project.run(&format!("build --no-verify --tag {middle}")).exits(0);
    on(&middle, "pip: [pandas]");
    project.run("check").exits(0).says("debian 12");
    project.run("build --no-verify").exits(0).says("CUDA 12.9.1, Python 3.11");
    assert_eq!(project.inside("", "pip freeze"), "numpy==2.2\npandas==2.0\nscipy==1.0\n");
    project.run("lock").exits(0).says("Unchanged");
    // The lock has the answers, so a colleague needs no image to read the recipe.
    project.remove_images();
    for command in ["check", "lock --locked --offline", "render"] {
        project.run(command).exits(0);
    }
}

#[test]
fn any_base_keeps_its_python_packages_and_its_constraints() {
    if lacks_docker() {
        return;
    }
    let project = project("");
    let dockerfile = format!(
        "FROM {}\nRUN python3 -m venv /opt/own && echo 'numpy<2.3 # ours' > /etc/pins.txt\n\
         ENV PATH=/opt/own/bin:$PATH PIP_CONSTRAINT=/etc/pins.txt\nRUN pip install --index-url {}/simple numpy",
        project.base_with("python3-venv ca-certificates"),
        project.server.url
    );
    write(&project.path("base/Dockerfile"), &dockerfile);
    sh(&project.path("base"), &format!("{} -t {}-team .", *DOCKER_BUILD, project.name));
    let cuda = "cuda: {version: 12.9, from: redist, profile: runtime}";
    let keys = format!("os: debian 12\nbase: {}-team\n{cuda}\npip: [pandas]", project.name);

    project.recipe(&format!("{keys}\npython: {{from: new}}"));
    project.run("lock").exits(0);
    assert_eq!(project.locked("wheel", ""), ["numpy 2.4", "pandas 3.0"]);
    project.recipe(&keys);
    project.run("lock").exits(0);
    assert_eq!(project.locked("wheel", ""), ["pandas 2.0"]);
}
