//! Warns of Dockerfile lines that are often copied from install guides and that break an image.
//! With `--fixed`, harmful packages and variables are left out of the recipe.
//!
//! A recipe is the YAML file from which cudabox builds an image. A step is a command, copy or
//! download in the recipe's `steps` list.

use crate::check::variables::{self, CudaFolder};
use crate::import::{ImportDraft, ImportMode};
use crate::model::{Cause, Finding, installs_driver, join_words, pattern};

/// Warns of a problem, or notes that `--fixed` removed it. Returns whether the recipe keeps it.
fn report_problem(
    cause: Cause,
    line: usize,
    what: &str,
    fix: &str,
    draft: &mut ImportDraft,
) -> bool {
    match draft.mode {
        ImportMode::Faithful => draft
            .notes
            .push(Finding::warning(cause, format!("line {line}: {what}")).with_fix(fix)),
        ImportMode::Fixed => {
            draft.note_change(format!("line {line} no longer has this fault: {what}"))
        }
    }
    draft.mode == ImportMode::Faithful
}

/// Checks an apt package, and returns whether the recipe keeps it.
pub fn check_package(package: &str, line: usize, draft: &mut ImportDraft) -> bool {
    let (cause, harm) = match package.split('=').next().unwrap_or(package) {
        name if installs_driver(name) => (
            Cause::DriverInImage,
            "puts a driver in the image, where it clashes with the host's",
        ),
        "nvidia-cuda-toolkit" => (
            Cause::WrongNvccOnPath,
            "is the distro's own CUDA, a second one beside the base's",
        ),
        _ => return true,
    };
    report_problem(
        cause,
        line,
        &format!("{package} {harm}"),
        "remove it, as `--fixed` does",
        draft,
    )
}

/// Checks a variable, and returns the value that the recipe keeps, if any.
pub fn check_variable(
    name: &str,
    value: &str,
    line: usize,
    draft: &mut ImportDraft,
) -> Option<String> {
    if let Some(finding) = variables::check_variable(name, value)
        && !report_problem(
            finding.cause,
            line,
            &finding.message,
            "remove it, as `--fixed` does",
            draft,
        )
    {
        return None;
    }
    let is_search_path = name.ends_with("_PATH") || ["CPATH", "PYTHONPATH"].contains(&name);
    if !is_search_path || !value.contains('/') {
        return Some(value.into());
    }
    // A variable that only the original base had leaves an empty entry, which would mean the
    // current directory.
    let mut folders: Vec<_> = value
        .split(':')
        .filter(|folder| !folder.is_empty())
        .collect();
    // Without `--fixed`, `check` reports the harmful directories, because it also knows the
    // frameworks.
    if draft.mode == ImportMode::Fixed && name == "LD_LIBRARY_PATH" {
        let harmful: Vec<_> = folders
            // `CudaFolder` recognises the folders of CUDA's libraries, stubs and cuda-compat.
            .extract_if(.., |folder| CudaFolder::of(folder).is_some())
            .collect();
        if !harmful.is_empty() {
            let harmful = join_words(harmful, "and");
            draft.note_change(format!(
                "line {line}: LD_LIBRARY_PATH no longer has {harmful}, \
                 since ld.so.conf has CUDA's libraries"
            ));
        }
    }
    Some(folders.join(":")).filter(|value| !value.is_empty())
}

/// Warns if a `COPY` source is a cuDNN or driver library.
pub fn check_copy_source(source: &str, line: usize, draft: &mut ImportDraft) {
    // The pattern matches file names such as `libcudnn.so.9` and `libnvidia-ml.so.1`.
    let (cause, what, fix) =
        match pattern!(r"\b(libcudnn|libcuda\.so|libnvidia-)[^/]*\z").value(source) {
            None => return,
            Some("libcudnn") => (
                Cause::LibraryShadowed,
                "a cuDNN, which can shadow the image's or a framework's",
                "set `cudnn` instead",
            ),
            Some(_) => (
                Cause::DriverInImage,
                "a driver's library, which clashes with the host's",
                "remove that step",
            ),
        };
    draft.notes.push(
        Finding::warning(cause, format!("line {line}: this step copies {what}")).with_fix(fix),
    );
}

/// Warns of harmful commands in a script. A step is never edited, even with `--fixed`.
pub fn check_script(script: &str, line: usize, draft: &mut ImportDraft) {
    // Captures the arguments of each `apt install` or `apt-get install`.
    let installs = pattern!(r"\bapt(?:-get)? [^;&|\n]*?install ([^;&|\n]*)").values(script);
    let installs_driver_package = installs
        .flat_map(str::split_whitespace)
        .any(|word| word.split('=').next().is_some_and(installs_driver));
    // Captures the text with the folder in `ldconfig DIR` and `echo DIR >> /etc/ld.so.conf`.
    let loader_arguments = pattern!(r"\bldconfig ([^;&\n]*)", r"\becho ([^;&\n]*)ld\.so\.conf");
    let adds_to_loader_path = |kind: CudaFolder| {
        loader_arguments
            .values(script)
            .any(|words| kind.is_mentioned_in(words))
    };
    let mut warn = |cause: Cause, what: &str, fix: &str| {
        draft
            .notes
            .push(Finding::warning(cause, format!("line {line}: this step {what}")).with_fix(fix));
    };

    // The pattern matches `NVIDIA-Linux-x86_64-550.78.run` and `cuda_12.4.run --driver`.
    if installs_driver_package
        || pattern!(r"NVIDIA-Linux-\S+\.run|cuda_\S+\.run\b.* --driver\b").is_match(script)
    {
        warn(
            Cause::DriverInImage,
            "installs a driver, which clashes with the host's",
            "remove that command",
        );
    }
    // For example `ln -s /usr/local/cuda/lib64/stubs/libcuda.so /usr/lib/libcuda.so.1`.
    if pattern!(r"\b(ln|cp) [^;&\n]*stubs/libcuda\.so\s+/(usr/)?lib\S*").is_match(script)
        || adds_to_loader_path(CudaFolder::Stubs)
    {
        warn(
            Cause::StubLibraryLoaded,
            "puts the link-time stub of libcuda where the loader can take it for the driver",
            "name the `stubs` folder only to the linker, with -L",
        );
    }
    // For example `cp lib/libcudnn* /usr/lib` or `tar -xf cudnn.tar.xz`.
    if pattern!(r"\b(cp|mv|ln) [^;&\n]*libcudnn|\btar [^;&\n]*cudnn").is_match(script) {
        warn(
            Cause::LibraryShadowed,
            "puts a cuDNN in place by hand, where it can shadow the image's or a framework's",
            "remove that command, and set `cudnn`",
        );
    }
    if adds_to_loader_path(CudaFolder::Compat) {
        warn(
            Cause::CompatLibraryMismatch,
            "loads cuda-compat even where the GPU or the driver refuses it",
            "remove that command",
        );
    }
    if pattern!(r"/opt/nvidia/(entrypoint\.d|nvidia_entrypoint\.sh)").is_match(script) {
        warn(
            Cause::NotCarried,
            "uses the entrypoint of NVIDIA's images, which the image lacks",
            "remove that command, and set `image.entrypoint`",
        );
    }
    if pattern!(r"(^|&&|;)\s*nvidia-smi\b|assert torch\.cuda\.is_available").is_match(script) {
        warn(
            Cause::ContainerWithoutGpu,
            "looks for a GPU, which no build has",
            "move that command to `checks`",
        );
    }
    if pattern!(r"\b(yum|dnf|microdnf|zypper) ").is_match(script) {
        warn(
            Cause::NotCarried,
            "uses a package manager that the image lacks",
            "name those packages under `apt`, as Ubuntu calls them",
        );
    }
    // For example `/usr/lib/python3/dist-packages`, or `/usr/bin/python` as a command.
    let original_python_path = pattern!(
        r"/usr/(local/)?lib/python3[\d.]*/(dist|site)-packages|/opt/conda/lib/python|(^|&& )/usr/bin/python"
    );
    if original_python_path.is_match(script) {
        warn(
            Cause::NotCarried,
            "names a path of the old Python, whose packages are now in /opt/venv",
            "change that path",
        );
    }
}
