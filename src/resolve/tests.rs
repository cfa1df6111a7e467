//! Tests reading stored locks and NVIDIA's manifests.

use std::fs;
use std::path::Path;

use super::check_up_to_date;
use super::files::redist_archives;
use crate::check;
use crate::model::{RelativePath, SafeName};
use crate::plan::LockedRecipe;
use crate::plan::layers::{self, LayerFiles};
use crate::plan::lock::{Lock, Lockfile, lock_inputs};
use crate::recipe::Recipe;
use crate::tests::skip;

#[test]
fn a_lock_of_format_1_is_written_back_unchanged() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures/formats/lock-1/cudabox.yaml.lock");
    assert_eq!(
        Lock::read(&path).unwrap().unwrap().to_text(),
        fs::read_to_string(&path).unwrap()
    );
}

#[tokio::test]
async fn locks_of_formats_3_and_4_keep_their_sdists_and_their_stage() {
    let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats");
    let recipe = Recipe::load(&formats.join("lock-3/cudabox.yaml"), &[]).unwrap();
    for format in ["lock-3", "lock-4"] {
        let path = formats.join(format).join("cudabox.yaml.lock");
        let locks = Lockfile::read(&path).unwrap();
        let lock = locks.of(&recipe).unwrap();
        check_up_to_date(lock, &recipe).await.unwrap();
        assert_eq!(
            Vec::from_iter(
                lock.implicit_sdists()
                    .map(|sdist| (sdist.file.as_str(), sdist.in_stage))
            ),
            [("pesq-0.0.4.tar.gz", true)]
        );
        assert!(
            lock.compiler_stage(&recipe)
                .unwrap()
                .apt
                .iter()
                .any(|package| package.name == "g++")
        );

        let copy = tempfile::tempdir().unwrap();
        locks.write(&copy.path().join("lock")).unwrap();
        assert_eq!(
            fs::read_to_string(copy.path().join("lock")).unwrap(),
            fs::read_to_string(&path).unwrap()
        );
    }
}

#[tokio::test]
async fn locks_of_formats_5_and_6_keep_their_conda_packages() {
    let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats");
    let recipe = Recipe::load(&formats.join("lock-5/cudabox.yaml"), &[]).unwrap();
    for format in ["lock-5", "lock-6"] {
        let path = formats.join(format).join("cudabox.yaml.lock");
        let locks = Lockfile::read(&path).unwrap();
        let lock = locks.of(&recipe).unwrap();
        check_up_to_date(lock, &recipe).await.unwrap();
        assert_eq!(lock.headline(), "CUDA 12.9, Python 3.12.15");
        let ordered = lock.conda.as_ref().unwrap().in_install_order();
        assert_eq!(
            Vec::from_iter(ordered.iter().map(|package| package.name.as_str())),
            ["cuda-version", "cuda-nvcc-impl", "python", "numpy", "pip"]
        );

        let copy = tempfile::NamedTempFile::new().unwrap();
        locks.write(copy.path()).unwrap();
        assert_eq!(fs::read(copy.path()).unwrap(), fs::read(&path).unwrap());
    }
}

#[tokio::test]
async fn locks_of_formats_7_and_8_keep_their_patches_and_dependencies() {
    let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats");
    let recipe = Recipe::load(&formats.join("lock-7/cudabox.yaml"), &[]).unwrap();
    for format in ["lock-7", "lock-8"] {
        let path = formats.join(format).join("cudabox.yaml.lock");
        let locks = Lockfile::read(&path).unwrap();
        let lock = locks.of(&recipe).unwrap();
        check_up_to_date(lock, &recipe).await.unwrap();
        let chains = &lock.explain(&recipe, "libssl3")[0].chains;
        assert_eq!(chains[1].names, ["curl", "libcurl4", "libssl3"]);

        // The snapshot service has each version only as of a date when the archive had it.
        let plan = LockedRecipe::new(recipe.clone(), lock.clone())
            .plan(None)
            .unwrap();
        let pythons = plan.debs().filter(|deb| deb.name.as_str() == "python3.11");
        assert_eq!(
            Vec::from_iter(pythons.map(|deb| (deb.version.as_str(), plan.date_of(deb)))),
            [
                ("3.11.2-6+deb12u8", lock.debs_date.unwrap()),
                ("3.11.2-6+deb12u9", lock.date)
            ]
        );

        let copy = tempfile::NamedTempFile::new().unwrap();
        locks.write(copy.path()).unwrap();
        assert_eq!(fs::read(copy.path()).unwrap(), fs::read(&path).unwrap());
    }
}

#[test]
fn names_in_a_lock_cannot_be_options_commands_or_escaping_paths() {
    for text in [
        "", "-rf", ".hidden", "a b", "a;b", "$(a)", "a\nb", "a'b", "a*", "é",
    ] {
        assert!(text.parse::<SafeName>().is_err(), "{text}");
        assert!(
            SafeName::sanitize(text)
                .as_str()
                .parse::<SafeName>()
                .is_ok(),
            "{text}"
        );
    }
    for text in ["/a", "../a", "a/../b", "a//b"] {
        assert!(text.parse::<RelativePath>().is_err(), "{text}");
    }
}

/// Uses NVIDIA's real manifests, which may not be committed to this repository.
#[test]
fn real_manifests_have_what_each_profile_needs() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data/redist");
    if !folder.exists() {
        return skip::unavailable(&format!(
            "NVIDIA's manifests are not at {}",
            folder.display()
        ));
    }
    for (cuda, cudnn) in [
        ("11.8.0", "8.6.0"),
        ("12.1.1", "8.9.7"),
        ("12.4.1", "9.1.0"),
        ("12.9.1", "9.10.2"),
        ("13.0.2", "9.28.1"),
    ] {
        for (profile, arch) in [
            ("runtime", "amd64"),
            ("compiler", "arm64"),
            ("devel", "amd64"),
            ("full", "amd64"),
        ] {
            let tools = "[nsys, ncu, cuda-gdb, compute-sanitizer]";
            let keys = format!(
                "cuda: {{version: {cuda}, from: redist, profile: {profile}, tools: {tools}}}\ncudnn: {cudnn}"
            );
            let recipe =
                Recipe::from_text("a.yaml", &format!("os: jammy\narch: {arch}\n{keys}")).unwrap();
            let mut names = Vec::new();
            for spec in layers::layer_specs(&recipe, &check::check(&recipe).stack) {
                let Some(LayerFiles::Redist(redist)) = &spec.files else {
                    continue;
                };
                let manifest = folder.join(
                    redist
                        .manifest(&redist.releases[0])
                        .replace("/redist/", "/"),
                );
                let manifest = serde_json::from_slice(&fs::read(manifest).unwrap()).unwrap();
                names.extend(
                    redist_archives(&manifest, redist, cuda, "")
                        .unwrap()
                        .iter()
                        .map(|file| file.name.to_string()),
                );
            }
            let has = |words: &str| names.iter().any(|name| name.contains(words));
            assert!(
                has(&format!("_cuda{}-archive", &cuda[..2]))
                    && has("cuda_cudart")
                    && !has("driver"),
                "{names:?}"
            );
            assert_eq!(
                (has("cuda_nvcc"), has("cccl"), has("libcufft")),
                (
                    profile != "runtime",
                    profile != "runtime",
                    profile != "compiler"
                )
            );
        }
    }
}

#[test]
fn a_lock_is_stale_when_the_cuda_in_cupys_name_changes() {
    let recipe = |name: &str| {
        Recipe::from_text("r.yaml", &format!("os: noble\ncuda: auto\npip: [{name}]")).unwrap()
    };
    let mut lock = Lock::read(Path::new("tests/fixtures/formats/lock-1/cudabox.yaml.lock"))
        .unwrap()
        .unwrap();
    lock.asked = lock_inputs(&recipe("cupy-cuda12x"));
    assert!(lock.check_inputs_match(&recipe("cupy-cuda12x")).is_ok());
    assert!(lock.check_inputs_match(&recipe("cupy-cuda13x")).is_err());
    // Release 0.1.0 did not record this key.
    lock.asked.remove("cupy");
    assert!(lock.check_inputs_match(&recipe("cupy-cuda12x")).is_ok());
}
