//! Checks environment variables and the dynamic loader's search path for settings that break CUDA.
//!
//! A report is the text that is diagnosed: pasted output, or a capture. A capture is the output of
//! cudabox's script that describes a machine or an image. A finding is an error, warning or note
//! for the user.

use super::capture::{Capture, CapturedLibrary};
use super::evidence::Evidence;
use super::markers;
use crate::check::variables::{self, CudaFolder};
use crate::model::facts::ForwardCompatibility;
use crate::model::version::{DriverVersion, leading_numbers};
use crate::model::{Cause, Finding, Severity, pattern};

/// Returns the problems with the environment and the loader's search path.
pub fn check(evidence: &Evidence) -> Vec<Finding> {
    let libraries = evidence
        .capture
        .as_ref()
        .map(Capture::libraries)
        .unwrap_or_default();
    let libcuda = libraries
        .iter()
        .find(|library| library.name == "libcuda.so.1");

    let mut findings = Vec::new();
    findings.extend(check_stub(evidence, libcuda));
    findings.extend(libcuda.and_then(|libcuda| check_compat(evidence, libcuda)));
    findings.extend(check_visible_devices(evidence));
    findings.extend(check_shadowing(evidence, &libraries));
    findings.extend(check_nvcc_on_path(evidence));
    findings.extend(check_image_variables(evidence));
    findings
}

/// Checks the variables of a captured image. Other reports are skipped: the container runtime
/// rewrites these variables in a running container, and pasted text does not distinguish an empty
/// variable from an unset one.
fn check_image_variables(evidence: &Evidence) -> Vec<Finding> {
    if !evidence.capture.as_ref().is_some_and(Capture::is_of_image) {
        return Vec::new();
    }
    // `check_visible_devices` already checks `CUDA_VISIBLE_DEVICES`.
    let other_variables = evidence
        .observed
        .env
        .iter()
        .filter(|(name, _)| *name != "CUDA_VISIBLE_DEVICES");
    let check_variable = |(name, value): (&String, &String)| {
        Some(
            variables::check_variable(name, value)?
                .with_fix(format!("build the image without {name}")),
        )
    };
    other_variables.filter_map(check_variable).collect()
}

fn is_in_stubs_folder(file: &str) -> bool {
    file.rsplit_once('/')
        .is_some_and(|(folder, _)| CudaFolder::of(folder) == Some(CudaFolder::Stubs))
}

/// Returns `finding` with the capture's line for `library` as its output.
fn with_library_line(finding: Finding, library: &CapturedLibrary) -> Finding {
    Finding {
        output: vec![format!(
            "{}/{} -> {}",
            library.folder, library.name, library.real_path
        )],
        ..finding
    }
}

fn is_on_library_path(evidence: &Evidence, folder: &str) -> bool {
    evidence.env("LD_LIBRARY_PATH").is_some_and(|path| {
        path.split(':')
            .any(|entry| entry.trim_end_matches('/') == folder)
    })
}

/// Returns advice on how to stop the loader from searching `folder`.
fn remove_from_search_path(evidence: &Evidence, folder: &str) -> String {
    let quoted = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    if !is_on_library_path(evidence, folder) {
        return format!(
            "remove that file, or the line that names its folder, then run `sudo \
             ldconfig`:\n  \
             grep -rF {} /etc/ld.so.conf.d",
            quoted(folder)
        );
    }
    let folders = evidence
        .env("LD_LIBRARY_PATH")
        .unwrap_or_default()
        .split(':');
    let rest: Vec<_> = folders
        .filter(|entry| !entry.is_empty() && entry.trim_end_matches('/') != folder)
        .collect();
    let command = if rest.is_empty() {
        "unset LD_LIBRARY_PATH".into()
    } else {
        format!("export LD_LIBRARY_PATH={}", quoted(&rest.join(":")))
    };
    format!(
        "take that folder off LD_LIBRARY_PATH, in this shell and in the file that sets \
         it:\n  \
         {command}"
    )
}

/// Checks whether the toolkit's link-time stub of libcuda is loaded in place of the driver's.
fn check_stub(evidence: &Evidence, libcuda: Option<&CapturedLibrary>) -> Option<Finding> {
    let cause = Cause::StubLibraryLoaded;
    if evidence
        .env("LD_PRELOAD")
        .is_some_and(|files| files.split([':', ' ']).any(is_in_stubs_folder))
    {
        let finding = Finding::error(
            cause,
            "LD_PRELOAD loads the toolkit's stub in place of the driver's libcuda",
        );
        return Some(
            evidence.quote_lines(finding.with_fix("unset LD_PRELOAD"), pattern!("LD_PRELOAD")),
        );
    }
    if evidence.capture.is_some() {
        let stub =
            libcuda.filter(|library| library.is_stub || is_in_stubs_folder(library.real_path))?;
        let message = format!(
            "the first libcuda.so.1 that the loader finds, in {}, is the toolkit's stub",
            stub.folder
        );
        return Some(with_library_line(
            Finding::error(cause, message).with_fix(remove_from_search_path(evidence, stub.folder)),
            stub,
        ));
    }
    // The stubs folder is harmless unless someone has added a libcuda.so.1 to it, and pasted text
    // does not show whether they have.
    let mut folders = evidence
        .env("LD_LIBRARY_PATH")?
        .split(':')
        .map(|entry| entry.trim_end_matches('/'));
    let folder = folders.find(|folder| CudaFolder::of(folder) == Some(CudaFolder::Stubs))?;
    let severity = if evidence.cuda_fails && !evidence.cuda_works {
        Severity::Error
    } else {
        Severity::Warning
    };
    let finding = Finding::new(
        severity,
        cause,
        format!("{folder}, which is only for linking, is on LD_LIBRARY_PATH"),
    );
    Some(evidence.quote_lines(finding, pattern!("/stubs")))
}

/// Checks whether the libcuda of the cuda-compat package is loaded where it cannot work.
fn check_compat(evidence: &Evidence, libcuda: &CapturedLibrary) -> Option<Finding> {
    // The path looks like `/usr/local/cuda/compat/libcuda.so.580.65.06`.
    let compat_version: DriverVersion = libcuda
        .real_path
        .split_once("/compat/")?
        .1
        .rsplit_once(".so.")?
        .1
        .parse()
        .ok()?;
    let driver = evidence
        .observed
        .driver
        .as_ref()
        .filter(|driver| **driver != compat_version)?;
    let problem = if compat_version.is_below(driver) {
        format!("is older than driver {driver}")
    } else {
        let gpu = evidence
            .observed
            .gpus
            .iter()
            .find(|gpu| gpu.forward_compatibility() == ForwardCompatibility::Refused)?;
        format!("is refused by {gpu}")
    };
    let finding = Finding::error(
        Cause::CompatLibraryMismatch,
        format!("the libcuda of cuda-compat, {compat_version}, {problem}"),
    );
    Some(with_library_line(
        finding.with_fix(remove_from_search_path(evidence, libcuda.folder)),
        libcuda,
    ))
}

/// Checks whether `CUDA_VISIBLE_DEVICES` hides every GPU.
fn check_visible_devices(evidence: &Evidence) -> Option<Finding> {
    if evidence.cuda_works {
        return None;
    }
    let value = evidence.env("CUDA_VISIBLE_DEVICES")?;
    // Pasted text may hold a placeholder such as `gpu_id` in place of the value.
    // The first pattern matches a value that is not a list of numbers, and the second exempts words
    // that people really use, such as `none`.
    let is_placeholder = evidence.capture.is_none()
        && pattern!(r"\A *[^-,\d ]").is_match(value)
        && !pattern!(r"(?i)\A(none|nodevfiles|void|all)(,|\z)").is_match(value);
    if is_placeholder {
        return None;
    }
    let finding = variables::check_variable("CUDA_VISIBLE_DEVICES", value)
        .or_else(|| check_gpu_index(evidence, value))?;
    Some(evidence.quote_lines(finding, pattern!("CUDA_VISIBLE_DEVICES")))
}

/// Checks whether the first index in `value` is beyond the machine's last GPU.
fn check_gpu_index(evidence: &Evidence, value: &str) -> Option<Finding> {
    let gpu_index: usize = value.split(',').next()?.trim().parse().ok()?;
    // Each GPU's line states its memory in MiB.
    let captured_gpu_count = evidence.capture.as_ref().map(|capture| {
        capture
            .lines("gpus")
            .filter(|row| row.contains("MiB"))
            .count()
    });
    // Matches phrases such as `only one GPU` and `with a single card`, also in Chinese.
    let mentions_single_gpu = pattern!(
        r"(?i)\b(only|just|have|has|with|on) (have )?(a )?(one|1|single)[ -](nvidia )?(gpu|card)|只有一[张块个]|单卡"
    );
    let mut count = captured_gpu_count
        .filter(|count| *count > 0)
        .or(evidence.observed.gpu_count);
    if count.is_none()
        && mentions_single_gpu.is_match(evidence.text)
        && markers::no_gpu_found().is_match(evidence.text)
    {
        count = Some(1);
    }

    let prefix = format!("CUDA_VISIBLE_DEVICES is {value}");
    match count {
        Some(count) if gpu_index >= count => {
            let message = format!(
                "{prefix}, but the last GPU is number {}",
                count.saturating_sub(1)
            );
            Some(Finding::error(Cause::GpuHidden, message))
        }
        None if gpu_index > 0 && evidence.capture.is_some() => {
            let message =
                format!("{prefix}, which hides every GPU of a machine with {gpu_index} or fewer");
            Some(Finding::warning(Cause::GpuHidden, message))
        }
        _ => None,
    }
}

/// Checks whether `LD_LIBRARY_PATH` puts another version of a library ahead of a wheel's copy.
fn check_shadowing(evidence: &Evidence, libraries: &[CapturedLibrary]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (file_prefix, product) in [
        ("libcudnn.so.", "cuDNN"),
        ("libcublas.so.", "cuBLAS"),
        ("libnvJitLink.so.", "nvJitLink"),
    ] {
        let wheel_name_prefix = format!("nvidia-{}", product.to_lowercase());
        let is_wheel = |name: &str| {
            name.strip_prefix(&wheel_name_prefix)
                .is_some_and(|rest| ["", "-cu11", "-cu12", "-cu13"].contains(&rest))
        };
        for (_, wheel) in evidence
            .observed
            .python_packages
            .iter()
            .filter(|(name, _)| is_wheel(name))
        {
            let bundled_numbers: Vec<_> = leading_numbers(&wheel.version)
                .into_iter()
                .take(3)
                .collect();
            let name = format!("{file_prefix}{}", bundled_numbers.first().unwrap_or(&0));

            // The loader searches LD_LIBRARY_PATH before a wheel's own folders, and its cache after
            // them.
            let first = libraries.iter().find(|library| {
                library.name == name && is_on_library_path(evidence, library.folder)
            });
            // A path under `site-packages/` or `dist-packages/` is a wheel's own copy.
            let Some(library) = first.filter(|library| !library.real_path.contains("-packages/"))
            else {
                continue;
            };
            let version = library
                .real_path
                .rsplit_once(file_prefix)
                .map_or("", |(_, version)| version);
            let loaded_numbers: Vec<_> = leading_numbers(version).into_iter().take(3).collect();
            if bundled_numbers.starts_with(&loaded_numbers) {
                continue;
            }

            // A newer library has every symbol that is needed, so it is only a warning. cuDNN is
            // the exception, because its sub-libraries check each other's versions.
            let severity = if loaded_numbers < bundled_numbers || product == "cuDNN" {
                Severity::Error
            } else {
                Severity::Warning
            };
            let folder = library.folder;
            let bundled_version = &wheel.version;
            let message = format!(
                "LD_LIBRARY_PATH puts {product} {version}, in {folder}, ahead of the \
                 {bundled_version} that the framework bundles"
            );
            let mut finding = with_library_line(
                Finding::new(severity, Cause::LibraryShadowed, message),
                library,
            );
            finding
                .output
                .extend(pattern!("^LD_LIBRARY_PATH=").matching_lines(evidence.text));
            findings.push(finding.with_fix(remove_from_search_path(evidence, folder)));
        }
    }
    findings
}

/// Checks whether a capture shows an installed nvcc that is not on `PATH`.
fn check_nvcc_on_path(evidence: &Evidence) -> Option<Finding> {
    let capture = evidence
        .capture
        .as_ref()
        .filter(|capture| capture.lines("nvcc").any(|line| line == "(no nvcc)"))?;
    let toolkit = capture
        .toolkits()
        .into_iter()
        .find(|toolkit| toolkit.components.contains(&"nvcc"))?;
    let message = format!(
        "CUDA {} is installed in {}, but its nvcc is not on PATH",
        toolkit.version, toolkit.home
    );
    let finding = Finding::new(evidence.toolkit_severity(), Cause::NvccNotOnPath, message);
    // `holds=nvcc` is in the capture's line for a toolkit that has nvcc.
    Some(evidence.quote_lines(finding, pattern!(r"holds=nvcc|^PATH=")))
}
