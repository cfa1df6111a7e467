//! Tests what Python packages need but do not declare: the torch that they were built for, a major
//! version of CUDA, or an index.

use crate::project::{Project, write};
use crate::python::{lock_pip, project, publish, publish_with_files};
use crate::skip::lacks_docker;

/// Creates a project whose index imitates the real one, where torchaudio stops declaring a torch at
/// 2.11 and torchcodec never declares one.
fn project_with_torch(keys: &str) -> Project {
    let project = project(keys);
    let server = &project.server;
    for version in ["2.3.1", "2.8.0", "2.10.0"] {
        publish(server, "simple", "torch", version, &[]);
        publish(
            server,
            "simple",
            "torchaudio",
            version,
            &[&format!("torch=={version}")],
        );
    }
    publish(server, "simple", "torch", "2.12.1", &[]);
    publish(server, "simple", "torchaudio", "2.11.0", &[]);
    for version in ["0.7.0", "0.10.0", "0.12.0"] {
        publish(server, "simple", "torchcodec", version, &[]);
    }
    publish(
        server,
        "simple",
        "speechbrain",
        "1.0",
        &["torch", "torchaudio"],
    );
    project
}

#[test]
fn torchaudio_follows_the_torch_of_an_imported_dockerfile() {
    let project = project_with_torch("");
    let dockerfile =
        "FROM pytorch/pytorch:2.3.1-cuda12.1-cudnn8-runtime\nRUN pip install soundfile\n";
    write(&project.path("Dockerfile"), dockerfile);
    project
        .run("import Dockerfile --out imported.yaml")
        .exits(0);
    project.run("render imported.yaml --out out").exits(0);
    assert!(
        project
            .read("out/Dockerfile.d/constraints.txt")
            .contains("torchaudio==2.3.1")
    );

    project.write_bootstrap_recipe(
        "cuda: {version: 12.9, profile: runtime}\npip: [torch==2.3.1, torchaudio]",
    );
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", "torch"),
        ["torch 2.3.1", "torchaudio 2.3.1"]
    );
}

#[test]
fn torchaudio_and_torchcodec_match_torch_whichever_package_needs_them() {
    let project = project_with_torch("");
    publish(
        &project.server,
        "simple",
        "picky",
        "1.0",
        &["torch==2.8.0", "torchcodec"],
    );
    for (pip, expected) in [
        (
            "torch,torchaudio",
            &["torch 2.10.0", "torchaudio 2.10.0"][..],
        ),
        ("torch,speechbrain", &["torch 2.10.0", "torchaudio 2.10.0"]),
        ("speechbrain", &["torch 2.10.0", "torchaudio 2.10.0"]),
        ("torch,picky", &["torch 2.8.0", "torchcodec 0.7.0"]),
        (
            "torch,torchcodec==0.7.0",
            &["torch 2.8.0", "torchcodec 0.7.0"],
        ),
    ] {
        lock_pip(&project, pip).exits(0);
        assert_eq!(project.locked_packages("wheel", "torch"), expected, "{pip}");
    }
    project
        .run("lock --set pip=[torch==2.10.0,torchcodec==0.7.0]")
        .exits(1)
        .says("was built for torch==2.8.*");
}

#[test]
fn a_working_torch_dependency_does_not_downgrade_a_listed_package() {
    let project = project_with_torch("pip: [server]");
    publish(&project.server, "simple", "server", "0.1", &["torch"]);
    publish(
        &project.server,
        "simple",
        "server",
        "2.0",
        &["torch==2.12.1"],
    );
    project.run("lock").exits(0).says("runs on its own CUDA 13");
    assert_eq!(project.locked_packages("wheel", "server"), ["server 2.0"]);
    project.write_bootstrap_recipe(
        "cuda: {version: 12.9, profile: runtime}\npip: [server>=2]\ntargets: [{gpu: B200, driver: 575}]",
    );
    project
        .run("lock")
        .exits(1)
        .says("need a torch that cannot work here");
}

#[test]
fn a_package_that_pins_torch_keeps_its_newest_release() {
    let project = project_with_torch("");
    publish(&project.server, "simple", "aligner", "0.1", &["torch"]);
    publish(
        &project.server,
        "simple",
        "aligner",
        "3.7",
        &["torch==2.8.0"],
    );
    for pip in ["torch, aligner", "aligner", "torch, aligner>=3"] {
        project.write_bootstrap_recipe(&format!(
            "cuda: {{version: auto, profile: runtime}}\npip: [{pip}]"
        ));
        project
            .run("lock --update")
            .exits(0)
            .says("CUDA is held back to 12");
        assert_eq!(
            project.locked_packages("wheel", "aligner"),
            ["aligner 3.7"],
            "{pip}"
        );
    }
    lock_pip(&project, "torch, aligner").exits(0);
    assert_eq!(project.locked_packages("wheel", "aligner"), ["aligner 3.7"]);
    project
        .write_bootstrap_recipe("cuda: {version: 13.0, profile: runtime}\npip: [torch, aligner]");
    project
        .run("lock --update")
        .exits(0)
        .says("aligner is held back to 0.1: aligner 3.7 needs torch 2.8.0");
}

#[test]
fn torchvision_that_a_dependency_needs_comes_from_torchs_index() {
    let project = project_with_torch("frameworks: {torch: 2.12}\npip: [timm]");
    let server = &project.server;
    publish(
        server,
        "simple",
        "timm",
        "1.0",
        &["torch", "torchvision", "torchcodec"],
    );
    publish(
        server,
        "simple",
        "torchvision",
        "0.27.1",
        &["torch==2.12.1"],
    );
    publish(server, "whl/cu126", "torch", "2.12.1+cu126", &[]);
    publish(
        server,
        "whl/cu126",
        "torchvision",
        "0.27.1+cu126",
        &["torch==2.12.1"],
    );
    publish(server, "whl/cu126", "torchcodec", "0.12.0+cu126", &[]);
    project.run("lock").exits(0);
    let expected = [
        "torch 2.12.1+cu126",
        "torchcodec 0.12.0+cu126",
        "torchvision 0.27.1+cu126",
    ];
    assert_eq!(project.locked_packages("wheel", "torch"), expected);
    // A bundle fetches every file from where the lock says that it is.
    project
        .run("export bundle --no-verify --out bundle")
        .exits(0);
    project.run("render --no-lock --out out").exits(0);
    assert!(
        project
            .read("out/Dockerfile")
            .contains(r#"--find-links "${TORCH_INDEX}/cu126/torchvision/""#)
    );
}

#[test]
fn an_overridden_package_keeps_its_index() {
    let keys = "frameworks: {torch: 2.12}\npip: [strict, {name: ours, index: company}]";
    let project = project_with_torch(&format!(
        "{keys}\npython: {{overrides: [numpy==2.0, ours>=1, torch>=2.12.1]}}"
    ));
    let server = &project.server;
    publish(
        server,
        "simple",
        "strict",
        "1.0",
        &["numpy<2", "ours<1", "torch<2"],
    );
    publish(server, "simple", "ours", "9.0", &[]);
    publish(server, "company", "ours", "1.5", &["needed"]);
    publish(server, "simple", "needed", "1.0", &[]);
    publish(server, "whl/cu126", "torch", "2.12.1+cu126", &[]);
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", ""),
        [
            "needed 1.0",
            "numpy 2.0",
            "ours 1.5",
            "strict 1.0",
            "torch 2.12.1+cu126"
        ]
    );
    project.run("render --no-lock --out out").exits(0);
    assert!(
        project
            .read("out/Dockerfile")
            .contains("--overrides /tmp/overrides.txt")
    );
    crate::examples::lint(&project.path("out/Dockerfile"));
}

#[test]
fn a_dependency_for_one_cuda_holds_back_cuda_or_itself() {
    let project = project("");
    let server = &project.server;
    publish(server, "simple", "transcriber", "1.0", &["ctranslate2"]);
    publish(server, "simple", "ctranslate2", "4.6.0", &[]);
    publish(server, "simple", "detector", "1.0", &["onnxruntime-gpu"]);
    publish(server, "simple", "onnxruntime-gpu", "1.26.0", &[]);
    publish(server, "simple", "onnxruntime-gpu", "1.27.0", &[]);
    project.write_bootstrap_recipe("cuda: {version: auto, profile: runtime}\npip: [transcriber]");
    project
        .run("lock")
        .exits(0)
        .says("CUDA is held back to 12.9");
    project.run("lock --locked").exits(0).says("CUDA 12.9");
    project
        .run("lock --set cuda.version=13")
        .exits(1)
        .says("ctranslate2 4.6.0 is for CUDA 12, not 13");
    lock_pip(&project, "detector").exits(0);
    assert_eq!(
        project.locked_packages("wheel", "onnx"),
        ["onnxruntime-gpu 1.26.0"]
    );
}

#[test]
fn arm64_gets_a_torch_with_cuda() {
    let project = project_with_torch("");
    project.write_bootstrap_recipe(
        "arch: arm64\ncuda: {version: 12.9, from: wheels, profile: runtime}\nframeworks: {torch: 2.10}",
    );
    publish(&project.server, "simple", "cuda-toolkit", "12.9.1", &[]);
    publish(&project.server, "whl/cu128", "torch", "2.10.0+cu128", &[]);
    project.run("lock").exits(0);
    assert_eq!(
        project.locked_packages("wheel", "torch"),
        ["torch 2.10.0+cu128"]
    );
}

#[test]
fn tensorflow_gets_a_triton_that_does_not_crash_it_and_finds_its_cusolver() {
    let project = project("frameworks: {tensorflow: 2.21}\npip: [kernels]");
    let server = &project.server;
    let tree = tempfile::TempDir::new().unwrap();
    write(
        &tree.path().join("nvidia/cusolver/lib/libcusolver.so.11"),
        "cusolver\n",
    );
    write(&tree.path().join("nvidia/cublas/lib/libcublas.so.12"), "");
    publish_with_files(server, "simple", "tensorflow", "2.21.0", &[], &tree);
    publish(server, "simple", "kernels", "1.0", &["triton"]);
    publish(server, "simple", "triton", "3.6.0", &[]);
    publish(server, "simple", "triton", "3.7.1", &[]);
    project
        .run("lock")
        .exits(0)
        .says("crashes Python beside tensorflow 2.21.0");
    assert_eq!(project.locked_packages("wheel", "triton"), ["triton 3.6.0"]);
    project.run("lock --set pip=triton==3.7.1").exits(1);
    if lacks_docker() {
        return;
    }
    let base = project.build_base_with("python3-venv ca-certificates");
    project
        .run(&format!("build --no-verify --set base={base}"))
        .exits(0);
    assert_eq!(
        project.run_in_image(
            "",
            "cat /opt/venv/lib/*/site-packages/nvidia/cublas/lib/libcusolver.so.11"
        ),
        "cusolver\n"
    );
}
