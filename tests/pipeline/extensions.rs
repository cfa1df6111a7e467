//! Tests Python packages that are compiled from an sdist or a commit, and those that a base image
//! already has.

use std::path::Path;

use tempfile::TempDir;

use crate::nvidia;
use crate::project::{Project, sh, write};
use crate::python::{publish, publish_with_files};
use crate::server::Server;
use crate::skip::lacks_docker;

/// A build backend whose wheel prints what its build saw. It imports packages that only the image
/// has, so running it anywhere else fails the test.
const BACKEND: &str = r#"
import os, shutil, zipfile
import tool, torch

def build_wheel(folder, *_, **__):
    seen = [torch.version, tool.version, os.environ["TORCH_CUDA_ARCH_LIST"], os.environ.get("FLAVOUR"), bool(shutil.which("jq"))]
    with zipfile.ZipFile(f"{folder}/NAME-1.5-py3-none-any.whl", "w") as wheel:
        wheel.writestr("NAME.py", f"print(*{seen!r})")
        wheel.writestr("NAME-1.5.dist-info/METADATA", "Metadata-Version: 2.1\nName: NAME\nVersion: 1.5\nRequires-Dist: needed\n")
        wheel.writestr("NAME-1.5.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("NAME-1.5.dist-info/RECORD", "")
    return "NAME-1.5-py3-none-any.whl"
"#;

fn write_source_package(folder: &Path, name: &str, project: &str) {
    write(&folder.join("backend.py"), &BACKEND.replace("NAME", name));
    let build = "[build-system]\nrequires = ['tool', 'torch']\nbuild-backend = 'backend'\nbackend-path = ['.']\n";
    write(&folder.join("pyproject.toml"), &format!("{build}{project}"));
}

/// Adds to NVIDIA's repository what `profile: devel` needs of CUDA 12.9.0.
pub fn publish_devel(server: &Server) {
    nvidia::publish_toolkit(&nvidia::repository(server), "12.9.0", 37);
    for rest_of_devel in ["cupti-dev", "libraries-dev", "nvml-dev", "nvtx"] {
        nvidia::publish_deb(
            &nvidia::repository(server),
            &format!("cuda-{rest_of_devel}-12-9"),
            "12.9.0-1",
            "",
            &[],
        );
    }
    nvidia::sign(server);
}

/// Creates a project with the sdist `kernels` on the company's index and the package `fused` in a
/// git repository. Returns the project and the name of its base image.
fn project() -> (Project, String) {
    let project = Project::with_stand_ins("");
    let server = &project.server;
    let base = project.build_base_with("python3-venv ca-certificates");
    publish_devel(server);
    for name in [
        "numpy",
        "tool",
        "needed",
        "other",
        "setuptools",
        "wheel",
        "ninja",
        "packaging",
    ] {
        publish(server, "simple", name, "1.0", &[]);
    }
    publish(server, "simple", "torch", "2.9.1", &[]);
    let sdist = server.root().join("company/kernels/kernels-1.5");
    write_source_package(&sdist, "kernels", "");
    write(
        &sdist.join("PKG-INFO"),
        "Metadata-Version: 2.1\nName: kernels\nVersion: 1.5\nRequires-Dist: needed\n",
    );
    sh(
        &sdist,
        "cd .. && tar -czf kernels-1.5.tar.gz * && echo '<a href=kernels-1.5.tar.gz>kernels-1.5.tar.gz</a>' > index.html",
    );
    write_source_package(
        &server.root().join("fused/python"),
        "fused",
        "[project]\nname = 'fused'\ndynamic = ['version']",
    );
    sh(
        &server.root().join("fused"),
        &format!("git init -qb main && {COMMIT}"),
    );
    (project, base)
}

const COMMIT: &str =
    "git add . && git -c user.name=a -c user.email=a@b commit -qm a && git update-server-info";

#[test]
fn an_extension_is_compiled_again_only_when_its_inputs_change() {
    if lacks_docker() {
        return;
    }
    let (project, base) = project();
    let name = &project.name;
    let url = &project.server.url;
    // The cache outlives the test, so the project's unique name is made an input of the
    // compilation.
    let kernels = format!(
        "{{name: kernels, index: company, build-isolation: false, env: {{FLAVOUR: {name}, MAX_JOBS: 1}}}}"
    );
    let recipe = |pip: &str, more: &str| {
        let stack = "cuda: {version: 12.9, profile: runtime}\nframeworks: {torch: 2.9}\nstages: {extensions: {apt: [jq]}}";
        project.write_recipe(&format!(
            "os: debian 12\nbase: {base}\n{stack}\npip: [{pip}]\n{more}"
        ));
    };
    recipe("{name: kernels, index: company, from: source}", "");
    project
        .run("lock")
        .exits(1)
        .says("give this `build-isolation: false`");
    recipe("{name: other, from: source}", "");
    project.run("lock").exits(1).says("no `.tar.gz` of other");
    recipe("{name: other, index: elsewhere}", "");
    project.run("lock").exits(2).says("CUDABOX_INDEX_ELSEWHERE");

    let fused = format!(
        "{{name: 'fused @ git+{url}/fused/.git@main#subdirectory=python', build-isolation: false}}"
    );
    recipe(&format!("{kernels}, {fused}"), "targets: [L4]");
    project
        .run("build --no-verify")
        .exits(0)
        .says("Compiling kernels");
    let inspect = "python -c 'import kernels, fused'; pip freeze | cut -d= -f1 | cut -d' ' -f1 | xargs; command -v jq || true";
    let expected = format!(
        "2.9.1 1.0 8.9 {name} True\n2.9.1 1.0 8.9 None True\nfused kernels needed numpy torch\n"
    );
    assert_eq!(project.run_in_image("", inspect), expected);
    project.run("render --out out").exits(0);
    crate::examples::lint(&project.path("out/Dockerfile"));

    let lock = project.read("cudabox.yaml.lock");
    sh(
        &project.server.root().join("fused"),
        &format!("touch python/new && {COMMIT}"),
    );
    recipe(
        &format!("other, {}, {fused}", kernels.replace("JOBS: 1", "JOBS: 2")),
        "targets: [L4]\napt: [hello]\nenv: {A: b}",
    );
    let again = project
        .run("build --no-verify --builder dockerfile")
        .exits(0);
    assert!(!again.text.contains("Compiling"), "{}", again.text);
    assert_eq!(
        project.run_in_image("", inspect),
        expected.replace("numpy", "numpy other")
    );
    project
        .run("lock --update")
        .exits(0)
        .says("| `fused` | wheel |");

    write(&project.path("cudabox.yaml.lock"), &lock);
    recipe(
        &format!("{kernels}, {fused}"),
        "targets: [L4]\nenv: {TORCH_CUDA_ARCH_LIST: '9.0'}",
    );
    project
        .run("export bundle --no-verify --out bundle")
        .exits(0);
    let mut build = project.command("build --no-verify --offline --bundle bundle");
    let empty = TempDir::new().unwrap();
    crate::project::Outcome::of(&build.env("CUDABOX_CACHE", empty.path()).output().unwrap())
        .exits(0);
    assert_eq!(
        project.run_in_image("", inspect),
        expected.replace("8.9", "9.0")
    );
}

#[test]
fn a_rendered_dockerfile_compiles_the_same_extension() {
    if lacks_docker() {
        return;
    }
    let (project, base) = project();
    let kernels = "{name: kernels, index: company, build-isolation: false, build-requires: [tool]}";
    let stack = "cuda: {version: 12.9, profile: runtime}\nframeworks: {torch: 2.9}\ntargets: [L4]";
    project.write_recipe(&format!(
        "os: debian 12\nbase: {base}\n{stack}\nstages: {{extensions: {{apt: [jq]}}}}\npip: [{kernels}]"
    ));
    project.run("lock").exits(0);
    for (suffix, flags) in [("-locked", ""), ("-open", " --no-lock")] {
        project.docker_build(suffix, flags);
        assert_eq!(
            project.run_in_image(suffix, "python -c 'import kernels, needed'"),
            "2.9.1 1.0 8.9 None True\n"
        );
    }
}

#[test]
fn what_the_base_has_is_not_installed_again() {
    if lacks_docker() {
        return;
    }
    let mut project = Project::with_stand_ins("");
    project.env.retain(|(name, _)| *name != "CUDABOX_KEYRING");
    let server = &project.server;
    let name = &project.name;
    let below = project.build_base_with("python3-venv ca-certificates");
    let tree = TempDir::new().unwrap();
    write(
        &tree.path().join("torch/version.py"),
        "cuda: str = '12.4'\n",
    );
    write(
        &tree.path().join("runner.py"),
        "def main():\n    import added\n    print(added.version)\n",
    );
    write(
        &tree
            .path()
            .join("torch-2.5.1+own.dist-info/entry_points.txt"),
        "[console_scripts]\ntorchrun = runner:main\n",
    );
    publish_with_files(server, "own", "torch", "2.5.1+own", &[], &tree);
    publish(server, "own", "kept", "1.0", &[]);
    for (project, version, requires) in [
        ("torch", "2.9.1", &[][..]),
        ("kept", "2.0", &[]),
        ("added", "3.0", &["torch", "kept"]),
    ] {
        publish(server, "simple", project, version, requires);
    }
    publish(server, "simple", "picky", "1.0", &["torch>=2.9"]);
    let dockerfile = format!(
        "FROM {below}\nRUN python3 -m venv /opt/own && /opt/own/bin/pip install --index-url {}/own torch kept \
         && mkdir -p /usr/local/cuda-12.4/lib64 && ln -s cuda-12.4 /usr/local/cuda && touch /usr/local/cuda/lib64/libcudart.so.12\n\
         ENV PATH=/opt/own/bin:$PATH CUDA_VERSION=12.4.1",
        server.url
    );
    write(&project.path("base/Dockerfile"), &dockerfile);
    sh(
        &project.path("base"),
        &format!("{} -t {name}-team .", *crate::project::DOCKER_BUILD),
    );

    let keys =
        "cuda: {from: base, profile: runtime}\nframeworks: {torch: {from: base}}\npip: [added]";
    project.write_recipe(&format!("os: debian 12\nbase: {name}-team\n{keys}"));
    project
        .run("check")
        .exits(0)
        .says("the base decides cuda, python and torch");
    project
        .run("lock --set cuda.version=12.6")
        .exits(1)
        .says("has CUDA 12.4.1, not 12.6");
    project
        .run("lock --set targets=B200")
        .exits(1)
        .says("torch 2.5.1+cu124");
    project
        .run("lock --set pip=picky")
        .exits(1)
        .says("no set of wheels");
    project
        .run("build --no-verify")
        .exits(0)
        .says("CUDA 12.4.1, Python 3.11.2, torch 2.5.1+own (1 wheel)");
    project
        .run(&format!(
            "build --no-verify --builder dockerfile --tag {name}-oracle"
        ))
        .exits(0);
    for suffix in ["", "-oracle"] {
        let inspect = "torchrun; pip freeze; ls -d /opt/venv/lib/*/*/*-info | xargs -n1 basename";
        assert_eq!(
            project.run_in_image(suffix, inspect),
            "3.0\nadded==3.0\nkept==1.0\ntorch==2.5.1+own\nadded-3.0.dist-info\n"
        );
    }
}
