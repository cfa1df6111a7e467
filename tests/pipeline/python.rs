//! Tests wheels and interpreters, with stand-ins for a PEP 503 index, PyTorch's index and the
//! standalone Python builds.

use std::fs;

use tempfile::TempDir;

use crate::project::{Outcome, Project, sh, write};
use crate::server::Server;
use crate::skip::lacks_docker;

/// Adds a wheel to a static index. As on PyTorch's index, its link has a hash but no size, and `+`
/// is escaped.
pub fn publish(server: &Server, index: &str, name: &str, version: &str, requires: &[&str]) {
    publish_with_files(
        server,
        index,
        name,
        version,
        requires,
        &TempDir::new().unwrap(),
    );
}

/// Adds a wheel as [`publish`] does, with the files of `tree` in it.
pub fn publish_with_files(
    server: &Server,
    index: &str,
    name: &str,
    version: &str,
    requires: &[&str],
    tree: &TempDir,
) {
    let module = name.replace('-', "_");
    let info = tree.path().join(format!("{module}-{version}.dist-info"));
    let requires: String = requires
        .iter()
        .map(|it| format!("Requires-Dist: {it}\n"))
        .collect();
    write(
        &info.join("METADATA"),
        &format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"),
    );
    write(
        &info.join("WHEEL"),
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    write(
        &tree.path().join(format!("{module}.py")),
        &format!("version = '{version}'\n"),
    );
    let row = r#"echo "$0,sha256=$(openssl sha256 -binary "$0" | basenc --base64url | tr -d =),$(wc -c < "$0")""#;
    write(
        &info.join("RECORD"),
        &sh(
            tree.path(),
            &format!("find * -type f -exec sh -c '{row}' {{}} ';'"),
        ),
    );
    let folder = server.root().join(index).join(name);
    let file = format!("{module}-{version}-py3-none-any.whl");
    fs::create_dir_all(&folder).unwrap();
    sh(
        tree.path(),
        &format!("python3 -m zipfile -c {}/{file} *", folder.display()),
    );
    let link = format!("/{index}/{name}/{}", file.replace('+', "%2B"));
    sh(
        &folder,
        &format!(
            r#"echo "<a href=\"{link}#sha256=$(sha256sum < {file} | cut -c-64)\">{file}</a>" >> index.html"#
        ),
    );
}

/// Creates a project with the runtime of CUDA 12.9, and numpy on its index.
pub fn project(keys: &str) -> Project {
    let project = Project::with_stand_ins(&format!(
        "cuda: {{version: 12.9, profile: runtime}}\n{keys}"
    ));
    crate::nvidia::publish_all(&project.server);
    publish(&project.server, "simple", "numpy", "2.0", &[]);
    project
}

/// Locks the recipe of [`project`] afresh, with `pip` as its list of Python packages.
pub fn lock_pip(project: &Project, pip: &str) -> Outcome {
    project.write_bootstrap_recipe(&format!(
        "cuda: {{version: 12.9, profile: runtime}}\npip: [{pip}]"
    ));
    project.run("lock --update")
}

#[test]
fn wheels_stay_until_they_are_updated() {
    let project = project("pip: [numpy]");
    project.run("lock").exits(0);
    publish(&project.server, "simple", "numpy", "2.1", &[]);
    publish(&project.server, "simple", "tqdm", "4.0", &[]);
    project.write_bootstrap_recipe("cuda: {version: 12.9, profile: runtime}\npip: [numpy, tqdm]");
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        ["numpy 2.0", "tqdm 4.0"]
    );
    lock_pip(&project, "numpy").exits(0);
    assert_eq!(project.locked_packages("wheel", ""), ["numpy 2.1"]);
}

#[test]
fn wheels_of_two_cuda_majors_are_refused() {
    let project = project("pip: [old, new]");
    for (name, library) in [("old", "nvidia-cudnn-cu12"), ("new", "nvidia-cudnn-cu13")] {
        publish(&project.server, "simple", name, "1.0", &[library]);
        publish(&project.server, "simple", library, "9.0", &[]);
    }
    project
        .run("lock")
        .exits(1)
        .says("would overwrite each other's files");

    for name in [
        "nvidia-cutlass-dsl-libs-cu12",
        "nvidia-cutlass-dsl-libs-cu13",
    ] {
        publish(&project.server, "simple", name, "4.8.0", &[]);
    }
    publish(
        &project.server,
        "simple",
        "vllm",
        "1.0",
        &[
            "nvidia-cutlass-dsl-libs-cu12",
            "nvidia-cutlass-dsl-libs-cu13",
        ],
    );
    lock_pip(&project, "vllm").exits(0);
}

#[test]
fn torch_comes_from_its_own_index_into_a_standalone_python() {
    if lacks_docker() {
        return;
    }
    let project = project("");
    // The stand-in has the real archive's layout, and leads to the base's interpreter.
    let server = &project.server;
    let base = project.build_base_with("python3-venv");
    sh(
        server.root(),
        "mkdir -p python/bin && ln -s /usr/bin/python3.11 python/bin/python3 && tar -czf any python && mv any python",
    );
    // A GTX 1080 needs a build that the default index does not have.
    let keys = "python: 3.11.9\nframeworks: {torch: 2.9}\ntargets: [GTX 1080]\npip: [torchvision]";
    project.write_recipe(&format!(
        "os: debian 12\nbase: {base}\ncuda: {{version: 12.9, profile: runtime}}\n{keys}"
    ));
    publish(server, "simple", "torch", "2.9.1", &[]);
    publish(server, "whl/cu126", "torch", "2.9.1+cu126", &["numpy"]);
    publish(
        server,
        "whl/cu126",
        "torchvision",
        "0.24.1+cu126",
        &["torch==2.9.1"],
    );
    publish(server, "whl/cu126", "numpy", "9.0", &[]);
    project
        .run("build --no-verify")
        .exits(0)
        .says("Python 3.11.9, torch 2.9.1+cu126");
    assert!(
        project
            .read("cudabox.yaml.lock")
            .contains("/cpython-3.11.9+")
    );
    let output = project.run_in_image(
        "",
        "pip freeze; grep ^home /opt/venv/pyvenv.cfg; echo $TORCH_CUDA_ARCH_LIST",
    );
    assert_eq!(
        output,
        "numpy==2.0\ntorch==2.9.1+cu126\ntorchvision==0.24.1+cu126\nhome = /opt/python/bin\n6.1\n"
    );
}
