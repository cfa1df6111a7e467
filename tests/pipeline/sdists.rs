//! Tests Python packages that have no wheel, for which a lock takes the sdist by itself.

use std::fs;

use tempfile::TempDir;

use crate::extensions::publish_devel;
use crate::project::{Outcome, Project, sh, write};
use crate::python::{lock_pip, project, publish};
use crate::server::Server;
use crate::skip::lacks_docker;

/// A build backend that needs no tools. If it runs outside a container, it creates the file MARK.
const BACKEND: &str = r#"
import os, shutil, zipfile
if os.path.isdir(os.path.dirname("MARK")):
    open("MARK", "w").close()

def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/NAME-VERSION-py3-none-any.whl", "w") as wheel:
        wheel.writestr("NAME.py", f"print('NAME', {[it for it in ('g++', 'nvcc') if shutil.which(it)]})")
        wheel.writestr("NAME-VERSION.dist-info/METADATA", "Metadata-Version: 2.1\nName: NAME\nVersion: VERSION\nRequires-Dist: numpy\n")
        wheel.writestr("NAME-VERSION.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("NAME-VERSION.dist-info/RECORD", "")
    return "NAME-VERSION-py3-none-any.whl"
"#;

const REQUIRES_TXT: (&str, &str) = ("own.egg-info/requires.txt", "numpy\n");

fn pyproject(tools: &str) -> String {
    format!(
        "[build-system]\nrequires = [{tools}]\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
    )
}

/// Adds an sdist whose PKG-INFO is too old to list its requirements. `files` add to its files or
/// replace them.
fn publish_sdist(server: &Server, name: &str, version: &str, files: &[(&str, &str)]) {
    let folder = server.root().join("simple").join(name);
    let stem = format!("{name}-{version}");
    let mark = server.root().join("ran-here").display().to_string();
    let backend = BACKEND
        .replace("NAME", name)
        .replace("VERSION", version)
        .replace("MARK", &mark);
    let info = format!("Metadata-Version: 1.1\nName: {name}\nVersion: {version}\n");
    for (path, text) in [
        &[
            ("backend.py", &*backend),
            ("pyproject.toml", &pyproject("")),
            ("PKG-INFO", &info),
        ],
        files,
    ]
    .concat()
    {
        write(&folder.join(&stem).join(path), text);
    }
    sh(
        &folder,
        &format!(
            "tar -czf {stem}.tar.gz {stem} && echo '<a href={stem}.tar.gz>{stem}.tar.gz</a>' >> index.html"
        ),
    );
}

#[track_caller]
fn assert_nothing_ran_here(project: &Project) {
    assert!(
        !project.server.root().join("ran-here").exists(),
        "a package's code ran on this machine"
    );
}

#[test]
fn the_newest_release_is_locked_though_it_needs_an_sdist() {
    let project = project("pip: [hydra]");
    publish(&project.server, "simple", "hydra", "0.11", &[]);
    publish(&project.server, "simple", "hydra", "1.3", &["antlr==4.9.*"]);
    publish(&project.server, "simple", "hydra", "1.4rc1", &[]);
    publish(&project.server, "simple", "antlr", "4.13", &[]);
    publish_sdist(&project.server, "antlr", "4.9.3", &[REQUIRES_TXT]);
    for pip in ["hydra>=1.3", "hydra"] {
        lock_pip(&project, pip).exits(0).says("antlr-4.9.3.tar.gz");
        assert_eq!(
            project.locked_packages("wheel", ""),
            ["hydra 1.3", "numpy 2.0"]
        );
        assert_eq!(project.locked_packages("extension", ""), ["antlr 4.9.3"]);
    }
    assert_nothing_ran_here(&project);

    let lock = project.read("cudabox.yaml.lock");
    assert!(
        lock.contains("format = 3") && !lock.contains("[stage"),
        "{lock}"
    );
    publish_sdist(&project.server, "antlr", "4.9.4", &[REQUIRES_TXT]);
    project.run("lock").exits(0);
    assert_eq!(project.read("cudabox.yaml.lock"), lock);
}

/// This test uses the real Python index.
#[test]
fn hydra_and_iopath_are_the_releases_that_pip_takes() {
    let cuda = "cuda: {version: auto, from: wheels, profile: runtime}";
    let project = Project::with_real_mirrors(&format!(
        "os: debian 12\nbase: bootstrap\n{cuda}\npip: [hydra-core, iopath]"
    ));
    project.run("lock").exits(0);
    let hydra = project.locked_packages("wheel", "hydra-core").concat();
    assert!(
        hydra.starts_with("hydra-core 1.") && !hydra.contains("rc"),
        "{hydra}"
    );
    assert_eq!(
        project.locked_packages("extension", "iopath"),
        ["iopath 0.1.10"]
    );
}

#[test]
fn locking_pycuda_runs_none_of_its_code() {
    let project = project("");
    project.write_bootstrap_recipe("cuda: {version: 12.9, profile: devel}\nframeworks: [pycuda]");
    publish_devel(&project.server);
    for name in ["setuptools", "wheel", "pytools"] {
        publish(&project.server, "simple", name, "1.0", &[]);
    }
    publish_sdist(
        &project.server,
        "pycuda",
        "2022.1",
        &[("pycuda.egg-info/requires.txt", "pytools\n")],
    );
    let outcome = project.run("lock");
    assert_nothing_ran_here(&project);
    outcome.exits(0);
    assert_eq!(
        project.locked_packages("wheel", "py"),
        ["numpy 2.0", "pycuda 2022.1", "pytools 1.0"]
    );
}

#[test]
fn an_sdist_that_needs_a_network_is_held_back_with_a_message() {
    let project = project("pip: [rusty]");
    publish(&project.server, "simple", "rusty", "1.0", &[]);
    publish_sdist(
        &project.server,
        "rusty",
        "2.0",
        &[("pyproject.toml", &pyproject("'maturin'"))],
    );
    project
        .run("lock")
        .exits(0)
        .says("rusty is held back to 1.0")
        .says("needs Rust");
    project
        .run("lock --set pip=rusty>=2")
        .exits(1)
        .says("the sdist of rusty 2.0 needs Rust");
}

#[test]
fn kernels_get_a_stage_with_nvcc() {
    let project = project("pip: [kernels]");
    publish_devel(&project.server);
    let files = [
        REQUIRES_TXT,
        ("a.cu", ""),
        ("setup.py", "CUDAExtension('a', ['a.cu'])"),
    ];
    publish_sdist(&project.server, "kernels", "1.0", &files);
    project
        .run("lock")
        .exits(0)
        .says("so the build compiles it");
    let lock: toml::Table = project.read("cudabox.yaml.lock").parse().unwrap();
    assert!(!lock["deb"].to_string().contains("cuda-nvcc"));
    assert!(
        lock["stage"]["extensions"]["deb"]
            .to_string()
            .contains("cuda-nvcc")
    );
    project.run("lock --locked").exits(0);
    project.run("render --out out").exits(0);
    assert!(
        project
            .read("out/Dockerfile")
            .contains("--from=extensions /tmp/built/kernels")
    );
    crate::examples::lint(&project.path("out/Dockerfile"));
}

#[test]
fn sdists_are_inspected_and_built_in_containers_with_only_the_tools_that_they_need() {
    if lacks_docker() {
        return;
    }
    let project = project("");
    let server = &project.server;
    let base = project.build_base_with("python3-venv ca-certificates");
    let recipe = |pip: &str| {
        project.write_recipe(&format!(
            "os: debian 12\nbase: {base}\ncuda: {{version: 12.9, profile: runtime}}\npip: [{pip}]"
        ))
    };
    // No file of this sdist lists its requirements, and its backend needs a tool before it can
    // report them.
    publish(server, "simple", "tool", "1.0", &[]);
    publish_sdist(server, "silent", "1.0", &[]);
    let backend =
        fs::read_to_string(server.root().join("simple/silent/silent-1.0/backend.py")).unwrap();
    let backend_with_tool = backend.replace("**__):\n", "**__):\n    import tool\n")
        + "\ndef get_requires_for_build_wheel(*_, **__):\n    return ['tool']\n";
    fs::remove_dir_all(server.root().join("simple/silent")).unwrap();
    publish_sdist(
        server,
        "silent",
        "1.0",
        &[("backend.py", &backend_with_tool)],
    );
    recipe("silent");
    project
        .run("build --no-verify")
        .exits(0)
        .says("Asking silent");
    assert_eq!(
        project.run_in_image(
            "",
            "python -c 'import numpy, silent'; ! pip show -q tool 2>/dev/null"
        ),
        "silent []\n"
    );

    publish_sdist(server, "native", "1.0", &[REQUIRES_TXT, ("a.c", "")]);
    recipe("native");
    project
        .run("export bundle --no-verify --out bundle")
        .exits(0);
    let mut build = project.command("build --no-verify --offline --bundle bundle");
    let empty = TempDir::new().unwrap();
    Outcome::of(&build.env("CUDABOX_CACHE", empty.path()).output().unwrap()).exits(0);
    assert_eq!(
        project.run_in_image("", "python -c 'import native'; ! command -v g++"),
        "native ['g++']\n"
    );
    assert_nothing_ran_here(&project);
}
