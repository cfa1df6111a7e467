//! Tests recipes that build on a team's base image.

use crate::project::{DOCKER_BUILD, Project, sh, write};
use crate::python::publish;
use crate::skip::lacks_docker;

/// Creates a project whose index has two releases of numpy, and packages that need one or the
/// other.
fn project(keys: &str) -> Project {
    let mut project = Project::with_stand_ins(keys);
    project.env.retain(|(name, _)| *name != "CUDABOX_KEYRING");
    crate::install_methods::publish_redist(&project.server, "12.9.1");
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
fn a_base_from_cudabox_supplies_its_own_versions_and_keeps_its_pins() {
    if lacks_docker() {
        return;
    }
    let project =
        project("cuda: {version: 12.9, from: redist, profile: runtime}\npip: [numpy<2.3, scipy]");
    // The base's name looks like that of an image of CUDA 24.10.
    let base = format!("{}/cuda:24.10", project.name);
    project
        .run(&format!("build --no-verify --tag {base}"))
        .exits(0);
    publish(&project.server, "simple", "scipy", "2.0", &["numpy>=2.3"]);
    let write_recipe_on = |base: &str, keys: &str| {
        std::fs::remove_file(project.path("cudabox.yaml.lock")).ok();
        project.write_recipe(&format!("base: {base}\n{keys}"));
    };

    write_recipe_on(
        &base,
        "os: debian 12\ncuda: {version: 12.9, from: base, profile: runtime}\npip: [pandas]",
    );
    project
        .run("lock")
        .exits(0)
        .says("the base pins `numpy<2.3`");
    assert_eq!(project.locked_packages("wheel", ""), ["pandas 2.0"]);
    write_recipe_on(&base, "pip: [pandas, numpy>=2.4]");
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        ["numpy 2.4", "pandas 3.0", "scipy 2.0"]
    );
    write_recipe_on(&base, "python: 3.12");
    project
        .run("lock")
        .exits(2)
        .says("the base has Python 3.11");

    let middle = format!("{}-middle", project.name);
    write_recipe_on(&base, "");
    project
        .run(&format!("build --no-verify --tag {middle}"))
        .exits(0);
    write_recipe_on(&middle, "pip: [pandas]");
    project.run("check").exits(0).says("debian 12");
    project
        .run("build --no-verify")
        .exits(0)
        .says("CUDA 12.9.1, Python 3.11");
    assert_eq!(
        project.run_in_image("", "pip freeze"),
        "numpy==2.2\npandas==2.0\nscipy==1.0\n"
    );
    project.run("lock").exits(0).says("Unchanged");
    // The lock records what the base contains, so a colleague needs no image to read the recipe.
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
        project.build_base_with("python3-venv ca-certificates"),
        project.server.url
    );
    write(&project.path("base/Dockerfile"), &dockerfile);
    sh(
        &project.path("base"),
        &format!("{} -t {}-team .", *DOCKER_BUILD, project.name),
    );
    let cuda = "cuda: {version: 12.9, from: redist, profile: runtime}";
    let keys = format!(
        "os: debian 12\nbase: {}-team\n{cuda}\npip: [pandas]",
        project.name
    );

    project.write_recipe(&format!("{keys}\npython: {{from: new}}"));
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        ["numpy 2.4", "pandas 3.0"]
    );
    project.write_recipe(&keys);
    project.run("lock").exits(0);
    assert_eq!(project.locked_packages("wheel", ""), ["pandas 2.0"]);
}
