//! Tests that the layers of large packages go below those of scripts, and that scripts wait neither
//! for Docker to load them nor for the disk.

use tempfile::TempDir;

use crate::layers::{assert_builders_agree, layer_ids};
use crate::project::{Outcome, Project, sh};
use crate::skip::lacks_docker;
use crate::{nvidia, python};

/// A shell function that prints 10.1 MB which depend only on its argument and do not compress.
const BULK: &str = r#"
    bulk() { python3 -c "import random, sys; sys.stdout.buffer.write(random.Random('$1').randbytes(10100000))"; }"#;

/// A script that builds a cuBLAS laid out as NVIDIA's is, and a large package for the `apt` list.
const DEBS: &str = r#"
    start() {
        mkdir -p $1/DEBIAN && cd $1
        printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: test\nDescription: test\n' $1 $2 > DEBIAN/control
    }
    pack() { dpkg-deb -Znone --root-owner-group --build . "$out" >&2 && cd ..; }

    start libcublas-12-9 12.9.37.1-1
    lib=usr/local/cuda-12.9/lib64
    mkdir -p $lib && bulk twin > $lib/libtwin.so.2025 && ln -s libtwin.so.2025 $lib/libtwin.so.1
    echo small > $lib/libsmall.so.1 && echo other > $lib/libother.so.1
    pack

    start extra 1
    mkdir -p usr/lib && bulk extra > usr/lib/extra
    pack"#;

const WHEEL: &str = r#"
    mkdir -p nvidia/twin/lib
    bulk twin > nvidia/twin/lib/libtwin.so.1 && bulk own > nvidia/twin/lib/libown.so.1
    echo small > nvidia/twin/lib/libsmall.so.1 && echo OTHER > nvidia/twin/lib/libother.so.1
    echo 'def where(): return where.__code__.co_filename' > nvidia/twin/__init__.py"#;

#[test]
fn large_packages_go_below_the_scripts_and_are_loaded_meanwhile() {
    if lacks_docker() {
        return;
    }
    let mut project = Project::with_stand_ins("");
    // What is unpacked, compiled and saved depends on the cache, which other tests share.
    project.env.push(("CUDABOX_CACHE", "empty".into()));
    let (server, name) = (&project.server, &project.name);
    let repository = nvidia::repository(server);
    nvidia::publish_toolkit(&repository, "12.9.0", 37);
    let script = format!("umask 022; out={}{BULK}{DEBS}", repository.display());
    sh(TempDir::new().unwrap().path(), &script);
    nvidia::sign(server);
    let tree = TempDir::new().unwrap();
    sh(tree.path(), &format!("{BULK}{WHEEL}"));
    python::publish_with_files(server, "simple", "nvidia-twin", "1.0", &[], &tree);
    let base = project.build_base_with("python3-venv ca-certificates");
    let recipe = format!(
        "os: debian 12\nbase: {base}\ncuda: {{version: 12.9, profile: runtime}}\npip: [nvidia-twin]"
    );
    project.write_recipe(&recipe);

    let mut build = project.command("build --no-verify");
    let log = Outcome::of(&build.env("CUDABOX_LOG", "debug").output().unwrap()).exits(0);
    assert!(log.text.contains("-preloaded into Docker"));
    assert_eq!(
        log.text
            .matches("the unpacked files of nvidia-twin")
            .count(),
        1,
        "the wheel's links were foreseen"
    );

    let (_, wheel_task) = log.text.split_once("Building CUDA's wheels, for").unwrap();
    let (wheel_task, _) = wheel_task.split_once("Building CUDA's wheels in").unwrap();
    assert!(wheel_task.contains("compiled bytecode"));
    assert!(
        !wheel_task.contains("POST /containers/create"),
        "the wheel's task uses the container of the task before it"
    );

    // The cache has every layer but the base's, so Docker need not save the whole image.
    let mut export = project.command("export oci --out layout");
    let log = Outcome::of(&export.env("CUDABOX_LOG", "debug").output().unwrap()).exits(0);
    let saves = log
        .text
        .lines()
        .filter(|line| line.contains(": saving sha256:"));
    let only_the_base = format!("layers={}", layer_ids(&base).len());
    assert_eq!(
        Vec::from_iter(saves.map(|line| line.rsplit(' ').next().unwrap())),
        [only_the_base]
    );

    let history =
        format!("docker history --no-trunc --human=false --format '{{{{.Size}}}}' {name}");
    let history = sh("/".as_ref(), &history);
    let megabytes = (history.lines().rev().skip(layer_ids(&base).len()))
        .map(|size| size.parse::<u64>().unwrap() / 1_000_000);
    assert_eq!(Vec::from_iter(megabytes.take(3)), [10, 10, 0]);

    let folder = "/opt/venv/lib/python3.11/site-packages/nvidia/twin";
    let script = format!(
        "readlink {folder}/lib/libtwin.so.1
        python -Bv -c 'import nvidia.twin' 2>&1 | grep -c 'twin/__pycache__.* matches'
        python -Bc 'import nvidia.twin; print(nvidia.twin.where())'"
    );
    assert_eq!(
        project.run_in_image("", &script),
        format!("/usr/local/cuda-12.9/lib64/libtwin.so.1\n1\n{folder}/__init__.py\n")
    );

    // The recipe's own lists change often, so their packages stay on top.
    let mut before = layer_ids(name);
    before.pop();
    project.write_recipe(&format!("{recipe}\napt: [extra, cuda-cudart-12-9]"));
    project.run("build --no-verify").exits(0);
    assert!(layer_ids(name).starts_with(&before));

    let leftovers = format!("docker images -aq --filter label=cudabox.key=cudabox-packages:{name}");
    assert_eq!(sh("/".as_ref(), &leftovers), "");
}

#[test]
fn python_is_installed_before_cuda_with_the_libraries_that_both_need() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("pip: [small]");
    let server = &project.server;
    let tree = TempDir::new().unwrap();
    let cublas = r#"
        mkdir -p DEBIAN usr/lib && bulk cublas > usr/lib/cublas
        printf 'Package: libcublas-12-9\nVersion: 12.9.37.1-1\nArchitecture: all\n' > DEBIAN/control
        printf 'Depends: libsqlite3-0\nMaintainer: test\nDescription: test\n' >> DEBIAN/control"#;
    sh(tree.path(), &format!("{BULK}{cublas}"));
    nvidia::pack_deb(tree.path(), &nvidia::repository(server));
    nvidia::sign(server);
    python::publish(server, "simple", "small", "1.0", &[]);

    let report = project.run("build --no-verify --json").exits(0).json();
    let position = |word: &str| {
        let mut costs = report["costs"].as_array().unwrap().iter();
        let position = costs.position(|cost| cost["title"].as_str().unwrap().starts_with(word));
        position.unwrap_or_else(|| panic!("no {word} in {report}"))
    };
    assert!(position("Python") < position("CUDA"), "{report}");
    let lock: toml::Table = project.read("cudabox.yaml.lock").parse().unwrap();
    assert_eq!(lock["python-first"], vec!["libsqlite3-0"].into());
    assert_builders_agree(&project);
}

#[test]
fn syncs_are_skipped_in_a_debs_script_but_not_in_a_step() {
    if lacks_docker() {
        return;
    }
    // A device cannot be synced, so this succeeds only if the request never reaches it.
    let probe = "if sync --data /dev/null; then echo skipped; else echo made; fi >> /syncs";
    let project = Project::small(&format!("steps:\n  - run: '{probe}'"));
    nvidia::publish_deb(
        &nvidia::repository(&project.server),
        "libcublas-12-9",
        "12.9.37.1-1",
        "",
        &[("DEBIAN/postinst", &format!("#!/bin/sh\n{probe}\n"))],
    );
    nvidia::sign(&project.server);
    project.run("build --no-verify").exits(0);
    assert_eq!(project.run_in_image("", "cat /syncs"), "skipped\nmade\n");
}
