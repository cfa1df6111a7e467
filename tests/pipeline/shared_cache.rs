//! Tests the team's cache of compiled wheels against a real registry.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::extensions::publish_devel;
use crate::project::{Outcome, Project, sh, write};
use crate::publishing::{KEYS, publish};
use crate::registry::Registry;
use crate::skip::lacks_docker;

/// A build backend that needs a compiler, and whose wheel differs each time that it runs.
const BACKEND: &str = r#"
import os, subprocess, zipfile

def build_wheel(folder, *_, **__):
    subprocess.run(["g++", "--version"], check=True)
    with zipfile.ZipFile(f"{folder}/NAME-1.5-py3-none-any.whl", "w") as wheel:
        wheel.write("NAME.py")
        wheel.writestr("NAME_built.py", f"stamp = {os.urandom(8).hex()!r}")
        wheel.writestr("NAME-1.5.dist-info/METADATA", "Metadata-Version: 2.1\nName: NAME\nVersion: 1.5\n")
        wheel.writestr("NAME-1.5.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("NAME-1.5.dist-info/RECORD", "")
    return "NAME-1.5-py3-none-any.whl"
"#;

pub fn write_source_package(folder: &Path, name: &str) {
    write(&folder.join("backend.py"), &BACKEND.replace("NAME", name));
    write(&folder.join(format!("{name}.py")), "word = 'first'\n");
    let build = "requires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    write(
        &folder.join("pyproject.toml"),
        &format!("[build-system]\n{build}\n[project]\nname = '{name}'\nversion = '1.5'\n"),
    );
}

/// Returns a cache without any package, layer or wheel. It shares only the package indexes and uv
/// with the other tests.
pub fn empty_cache() -> TempDir {
    let cache = TempDir::new().unwrap();
    let of_tests = concat!(env!("CARGO_TARGET_TMPDIR"), "/cache");
    let link = format!(
        "for part in {of_tests}/*; do [ $part = {of_tests}/store-v1 ] || ln -s $part; done"
    );
    sh(cache.path(), &link);
    cache
}

fn run(command: &mut Command) -> Outcome {
    Outcome::of(&command.output().unwrap())
}

#[track_caller]
fn assert_nothing_is_compiled(outcome: &Outcome) {
    assert!(!outcome.text.contains("Compiling"), "{}", outcome.text);
}

#[test]
fn two_empty_machines_with_one_shared_cache_publish_one_digest() {
    if lacks_docker() {
        return;
    }
    let Some(registry) = Registry::start() else {
        return;
    };
    let mut project = Project::with_stand_ins("");
    let shared = format!("{}/team/wheels", registry.host);
    project.env.extend([
        ("DOCKER_CONFIG", registry.docker_config()),
        ("CUDABOX_SHARED_CACHE", shared.clone()),
    ]);
    let server = &project.server;
    let base = project.build_base_with("python3-venv ca-certificates");
    publish_devel(server);
    write_source_package(&server.root().join("kernels-1.5"), "kernels");
    sh(server.root(), "tar -czf kernels-1.5.tar.gz kernels-1.5");
    write_source_package(&project.path("ops"), "ops");
    let write_recipe = |mode: &str| {
        let kernels = format!(
            "{{name: 'kernels @ {}/kernels-1.5.tar.gz', env: {{MODE: {mode}}}}}",
            server.url
        );
        project.write_recipe(&format!(
            "os: debian 12\nbase: {base}\npip: [{kernels}, {{name: ./ops, compiler: gcc}}]\n{KEYS}"
        ));
    };
    let on = |machine: &TempDir, arguments: &str| {
        let mut command = project.command(arguments);
        command.env("CUDABOX_CACHE", machine.path());
        command
    };
    let publish = publish(&registry, "--allow-untested --json");
    let digest = |outcome: &Outcome| {
        outcome.json()["images"][0]["digest"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let remove_image = || sh(&project.path(""), &format!("docker rmi {}", project.name));

    write_recipe("one");
    let first = empty_cache();
    let published = run(&mut on(&first, &publish))
        .exits(0)
        .says(&format!("Missing kernels in the shared cache {shared}"))
        .says("Compiling kernels")
        .says("Shared kernels-1.5-py3-none-any.whl")
        .says("Shared ops-1.5-py3-none-any.whl");

    // The second machine asks for neither the source nor the compiler.
    remove_image();
    let second = empty_cache();
    server.state.lock().unwrap().log.clear();
    let uploads = registry.upload_count("");
    let again = run(&mut on(&second, &format!("{publish} --locked")))
        .exits(0)
        .says("Reusing kernels-1.5-py3-none-any.whl from the shared cache")
        .says("Reusing ops-1.5-py3-none-any.whl");
    assert_nothing_is_compiled(&again);
    assert_eq!(digest(&again), digest(&published));
    assert_eq!(registry.upload_count(""), uploads);
    let requests =
        ["kernels-1.5", "cuda-nvcc", "cuda-cudart"].map(|part| server.offsets(part).len());
    assert_eq!(requests, [0, 0, 1]);

    // An edited module replaces its copy in the shared wheel.
    write(&project.path("ops/ops.py"), "word = 'second'\n");
    assert_nothing_is_compiled(&run(&mut on(&second, "build --no-verify")).exits(0));
    let script = "python -c 'import kernels, ops; print(kernels.word, ops.word)'";
    assert_eq!(project.run_in_image("", script), "first second\n");

    // A registry that is down costs only the compilation. A socket that is bound and does not listen
    // refuses every connection.
    write_recipe("two");
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = format!("{}/team/wheels", socket.local_addr().unwrap());
    let published = run(on(&first, &publish).env("CUDABOX_SHARED_CACHE", closed))
        .exits(0)
        .says("kernels is compiled, not taken from the shared cache")
        .says("Compiling kernels")
        .says("kernels was not put into the shared cache");
    run(&mut on(&first, &publish))
        .exits(0)
        .says("Shared kernels");

    sh(
        first.path(),
        "rm $(grep -l kernels-1.5-py3 store-v1/records/*)",
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let watched = format!("{}/team/wheels", listener.local_addr().unwrap());
    run(on(&first, "build --no-verify --offline").env("CUDABOX_SHARED_CACHE", watched))
        .exits(0)
        .says("because of --offline")
        .says("Compiling kernels");
    assert!(listener.accept().is_err(), "--offline made a request");

    // The machine has now compiled its own wheel, and still publishes the one that the team has.
    let again = run(&mut on(&first, &publish))
        .exits(0)
        .says("Reusing kernels");
    assert_eq!(digest(&again), digest(&published));

    // A wheel whose bytes were changed in the registry is not installed.
    let tags = "docker/registry/v2/repositories/team/wheels/_manifests/tags";
    let storage = Path::new(&registry.docker_config()).to_owned();
    let manifest = registry.json(&sh(
        &storage,
        &format!("cat $(ls -t {tags}/kernels-*/current/link | head -1)"),
    ));
    let hash = &manifest["layers"][0]["digest"].as_str().unwrap()["sha256:".len()..];
    let stored = format!("docker/registry/v2/blobs/sha256/{}/{hash}/data", &hash[..2]);
    sh(&storage, &format!("sed -i s/first/worse/ {stored}"));
    sh(first.path(), &format!("rm store-v1/sha256/{hash}"));
    run(&mut on(&first, &publish))
        .exits(0)
        .says("has another hash")
        .says("Compiling kernels")
        .says("another wheel is there already");
    assert_eq!(project.run_in_image("", script), "first second\n");
}
