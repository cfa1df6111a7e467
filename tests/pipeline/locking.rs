//! Tests what a lock holds, and when its versions change.

use crate::nvidia;
use crate::project::{Project, sh, write};
use crate::skip::{self, lacks_docker};

fn project(keys: &str) -> Project {
    let project = Project::with_stand_ins(keys);
    nvidia::publish_all(&project.server);
    project
}

#[test]
fn every_package_belongs_to_the_release_and_its_major() {
    let project = project(
        "cuda: {version: 12.8.0, profile: compiler}\ncudnn: 9\nnccl: latest\ntargets: [V100]",
    );
    project
        .run("lock")
        .exits(0)
        .says("CUDA 12.8.0, cuDNN 9.10.2.21, NCCL 2.25.1");
    insta::assert_snapshot!(
        ["cuda", "cublas", "nccl"]
            .map(|part| project.locked_packages("deb", part))
            .concat()
            .join("\n")
    );
    let lock = project.read("cudabox.yaml.lock");
    assert!(
        !lock.contains("://") && !lock.contains("/tmp"),
        "a lock names no address or path"
    );
}

#[test]
fn versions_move_only_when_they_must() {
    let keys = "cuda: {version: 12, profile: runtime}\ncudnn: 9";
    let project = project(keys);
    project
        .run("lock --locked")
        .exits(1)
        .says("there is no lock");
    project
        .run("lock")
        .exits(0)
        .says("CUDA 12.9.0, cuDNN 9.14.0.64");
    let first = project.read("cudabox.yaml.lock");

    nvidia::publish_toolkit(&nvidia::repository(&project.server), "12.9.1", 79);
    nvidia::publish_cudnn(&nvidia::repository(&project.server), "9.15.1.9", 12);
    nvidia::sign(&project.server);
    project.run("lock").exits(0).says("Unchanged");
    project.write_bootstrap_recipe(&format!("{keys}\nenv: {{A: b}}"));
    project.run("lock --locked --offline").exits(0);
    assert_eq!(project.read("cudabox.yaml.lock"), first);

    project.write_bootstrap_recipe(&format!("{keys}\napt: [hello]"));
    project.run("lock --locked").exits(1).says("`apt` changed");
    let outcome = project.run("lock").exits(0);
    let changes: Vec<_> = outcome
        .text
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with(['+', '-', '~']))
        .collect();
    assert!(
        matches!(changes[..], [only] if only.starts_with("+ hello ")),
        "{changes:?}"
    );

    project
        .run("lock --update")
        .exits(0)
        .says("CUDA 12.9.1, cuDNN 9.15.1.9")
        .says("| `cuda-cudart-12-9` | deb | `12.9.37-1` | `12.9.79-1` |");
}

#[test]
fn what_a_repository_cannot_give_is_refused_and_nothing_is_written() {
    let project = project("cuda: {version: 12.8, profile: runtime}");
    for (set, words) in [
        (
            "cuda.version=12.6",
            "it has 13.0.2, 12.9.0, 12.8.1 and 12.8.0",
        ),
        ("cudnn=9.3", "it has 9.14.0.64-1 and 9.10.2.21-1"),
        ("nccl=2.28", "no libnccl2 that fits the recipe and CUDA 12"),
        ("apt=[cmkae]", "did you mean `cmake`?"),
        ("apt=[cuda-demo-suite-12-8]", "it is part of the driver"),
        (
            "apt=[postfix,exim4-daemon-light]",
            "cannot be installed together",
        ),
    ] {
        project
            .run(&format!("lock --set {set}"))
            .exits(1)
            .says(words);
    }
    assert!(!project.path("cudabox.yaml.lock").exists());
}

#[test]
fn an_index_needs_a_trusted_signature() {
    let mut project = project("cuda: {version: 12.8, profile: runtime}");
    // The mirror serves its own key under the name of NVIDIA's, which must not be enough.
    project.env.retain(|(name, _)| *name != "CUDABOX_KEYRING");
    project
        .run("lock")
        .exits(3)
        .says("no trusted key has signed it");
}

#[test]
fn a_mirrors_password_reaches_no_lock_or_message() {
    let mut project = project("cuda: {version: 12.8, profile: runtime}\npip: [absent]");
    // No other test has this index, so it is downloaded although the cache is shared.
    let repository = nvidia::repository(&project.server);
    nvidia::publish_deb(&repository, &project.name, "1", "", &[]);
    nvidia::sign(&project.server);
    for (_, value) in &mut project.env {
        *value = value.replace("http://", "http://me:hunter2@");
    }
    let refused = project.run("lock").exits(1).says("absent");
    crate::python::publish(&project.server, "simple", "absent", "1.0", &[]);
    let locked = project.run("lock").exits(0);
    assert!(
        !(refused.text + &locked.text + &project.read("cudabox.yaml.lock")).contains("hunter2")
    );
}

#[test]
fn arm64_is_locked_from_the_registry_and_rendered() {
    let project = project("");
    let root = project.server.root();
    sh(
        root,
        "cp -r cuda/repos/debian12/x86_64 cuda/repos/debian12/sbsa",
    );
    write(
        &root.join("layer/usr/lib/os-release"),
        "ID=debian\nVERSION_ID=\"12\"\n",
    );
    write(
        &root.join("layer/var/lib/dpkg/status"),
        "Package: debconf\nStatus: install ok installed\nArchitecture: all\nVersion: 99\n",
    );
    let registry = r#"
        mkdir -p v2/base/blobs v2/base/manifests && touch v2/index.html
        store() { digest=sha256:$(sha256sum < $2 | cut -c-64); cp $2 v2/base/$1/$digest
                  printf '"mediaType": "application/vnd.oci.image.%s", "digest": "%s", "size": %s' $3 $digest $(wc -c < $2); }
        tar -czf layer.tgz -C layer .
        echo '{"architecture": "arm64", "os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": ["sha256:1d"]}}' > config
        echo "{\"schemaVersion\": 2, \"config\": {$(store blobs config config.v1+json)}, \"layers\": [{$(store blobs layer.tgz layer.v1.tar+gzip)}]}" > manifest
        echo "{\"schemaVersion\": 2, \"manifests\": [{$(store manifests manifest manifest.v1+json), \"platform\": {\"architecture\": \"arm64\", \"os\": \"linux\"}}]}" > v2/base/manifests/12
        sha256sum < v2/base/manifests/12 | cut -c-64"#;
    let digest = sh(root, registry);
    let base = format!(
        "{}/base:12",
        project.server.url.trim_start_matches("http://")
    );
    project.write_recipe(&format!(
        "os: debian 12\narch: arm64\nbase: {base}\ncuda: {{version: 13.0, profile: runtime}}"
    ));
    if cfg!(target_arch = "aarch64") {
        return skip::unavailable(
            "an arm64 machine reads its base from Docker, not from the registry",
        );
    }
    project.run("lock").exits(0);
    let lock = project.read("cudabox.yaml.lock");
    assert!(
        lock.contains("_arm64.deb") && !lock.contains("_amd64.deb") && lock.contains("sha256:1d")
    );
    assert_eq!(
        project.locked_packages("deb", "debconf"),
        [""; 0],
        "the base has it"
    );
    project
        .run("render")
        .exits(0)
        .says(&format!("ARG BASE={base}@sha256:{digest}"))
        .says("/debian12/sbsa/");
}

#[test]
fn a_lock_of_format_1_opens_whole() {
    let project = Project::with_real_mirrors("");
    sh(
        &project.path(""),
        &format!(
            "cp {}/tests/fixtures/formats/lock-1/* .",
            env!("CARGO_MANIFEST_DIR")
        ),
    );
    project.run("lock --locked --offline").exits(0);
    let rendered = project.run("render").exits(0).text;
    insta::assert_snapshot!(rendered);

    let lock = project.read("cudabox.yaml.lock");
    let render_with_lock = |text: &str| {
        write(&project.path("cudabox.yaml.lock"), text);
        project.run("render")
    };
    assert_eq!(
        render_with_lock(&format!("\u{feff}{}", lock.replace('\n', "\r\n")))
            .exits(0)
            .text,
        rendered
    );
    render_with_lock(&lock.replace("format = 1", "format = 99"))
        .exits(2)
        .says("upgrade cudabox");
    render_with_lock(&format!("<<<<<<< HEAD\n{lock}"))
        .exits(2)
        .says("unfinished merge");
    render_with_lock(&lock.replace("name = \"cuda-nvcc-12-9\"", "name = \"x; reboot\""))
        .exits(2)
        .says("not a plain name");
    render_with_lock(&lock.replace("path = \"pool/", "path = \"../"))
        .exits(2)
        .says("not a plain relative path");
    render_with_lock(&lock.replace("layer = \"nccl\"", "layer = \"other\""))
        .exits(2)
        .says("does not match its recipe");
}

#[test]
fn a_lock_that_ignored_a_poetry_lock_stays_valid() {
    let project = Project::with_real_mirrors("");
    sh(
        &project.path(""),
        &format!(
            "cp {}/tests/fixtures/formats/lock-1-poetry/* .",
            env!("CARGO_MANIFEST_DIR")
        ),
    );
    let installs = || {
        project.run("lock --locked --offline").exits(0);
        project
            .run("render --out out")
            .exits(0)
            .says("without following all of the project's files");
        sh(
            &project.path("out"),
            "grep -h -o '^humanize==[^ ]*' */pip.txt",
        )
    };
    assert_eq!(installs(), "humanize==4.17.0\n");
    write(
        &project.path("poetry.lock"),
        "what today's reader would refuse",
    );
    assert_eq!(installs(), "humanize==4.17.0\n");
    write(
        &project.path("pyproject.toml"),
        &project.read("pyproject.toml").replace(">=4", ">=4.1"),
    );
    project
        .run("lock --locked --offline")
        .exits(2)
        .says("cannot read");
}

/// Replaces text in the lock, to imitate a lock that was made with other compatibility tables.
fn edit_lock(project: &Project, from: &str, to: &str) {
    let lock = project.read("cudabox.yaml.lock");
    assert!(lock.contains(from), "no `{from}` in:\n{lock}");
    write(&project.path("cudabox.yaml.lock"), &lock.replace(from, to));
}

#[test]
fn a_rule_that_is_newer_than_a_lock_is_a_warning() {
    let keys = "cuda: {version: 12.9, profile: runtime}\ntargets: {gpu: L4, driver: 470.57}";
    for matrix in ["matrix: {cudnn: [9, none]}", ""] {
        let project = project(&format!("{keys}\n{matrix}"));
        project.run("lock --as-is").exits(0);
        project.run("render --out out").exits(1);
        edit_lock(&project, "as-is = true\n", "");

        project.run("check").exits(1);
        project.run("lock --locked").exits(0);
        project.run("export compose").exits(0);
        project
            .run("render --out out")
            .exits(0)
            .says("warning")
            .says("the lock is used as it is");
        if matrix.is_empty() && !lacks_docker() {
            project
                .run("build --no-verify")
                .exits(0)
                .says("needs driver 525");
            project.run("run --gpus none -- true").exits(0);
        }
    }
}

#[test]
fn a_variable_that_is_added_after_locking_is_still_checked() {
    let project = project("cuda: {version: 12.9, profile: runtime}");
    project.run("lock").exits(0);
    project.write_bootstrap_recipe(
        "cuda: {version: 12.9, profile: runtime}\nenv: {CUDA_VISIBLE_DEVICES: '-1'}",
    );
    project
        .run("lock --locked")
        .exits(1)
        .says("hides every GPU");
}

#[test]
fn a_lock_gives_the_same_image_after_the_compatibility_tables_change() {
    let project =
        project("cuda: {version: 12.9, profile: runtime}\ntargets: [L4]\npython: {project: .}");
    crate::python::publish(&project.server, "simple", "numpy", "2.0", &[]);
    crate::python::publish(&project.server, "simple", "torch", "2.8.0", &[]);
    write(
        &project.path("pyproject.toml"),
        "project = {name = 'app', dependencies = ['torch']}",
    );
    write(
        &project.path("pdm.lock"),
        "package = [{name = 'torch', version = '2.8.0'}]",
    );
    project.run("lock").exits(0);

    // Imitate tables in which nvcc did not support this GPU, and this torch was not listed.
    edit_lock(&project, r#"archs = ["8.9"]"#, r#"archs = ["8.6+PTX"]"#);
    edit_lock(&project, "torch==2.8.0 cu128", "torch==2.8.0");
    project.run("lock --locked").exits(0);
    project
        .run("render")
        .exits(0)
        .says(r#"TORCH_CUDA_ARCH_LIST="8.6+PTX""#);
    // Release 0.1.0 wrote no `archs`.
    edit_lock(&project, r#"archs = ["8.6+PTX"]"#, "");
    project
        .run("render")
        .exits(0)
        .says(r#"TORCH_CUDA_ARCH_LIST="8.9""#);
    write(
        &project.path("pdm.lock"),
        "package = [{name = 'torch', version = '2.8.0+cu126'}]",
    );
    project
        .run("lock --locked")
        .exits(1)
        .says("`frameworks` changed");
}
