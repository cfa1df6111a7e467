//! Checks the NVIDIA kernel module: why it is not loaded, and whether it matches the driver's
//! libraries.
//!
//! A report is the text that is diagnosed: pasted output, or a capture. A capture is the output of
//! cudabox's script that describes a machine or an image. A symptom is a known error message from
//! `symptoms.toml`. A finding is an error, warning or note for the user.

use std::collections::BTreeSet;

use super::capture::Capture;
use super::evidence::Evidence;
use super::observe::Os;
use super::package_manager::PackageManager;
use super::remedies;
use crate::model::version::DriverVersion;
use crate::model::{Cause, Finding, Severity, join_words, pattern};

/// Returns the problems with the driver's installation on the host.
pub fn check(evidence: &Evidence) -> Vec<Finding> {
    // An image has no driver until it is run.
    if evidence.capture.as_ref().is_some_and(Capture::is_of_image) {
        return Vec::new();
    }
    [
        check_module_loaded(evidence),
        check_library_version(evidence),
        check_mixed_install(evidence),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Looks for the reason why the kernel module is not loaded, if the report shows that it is not.
fn check_module_loaded(evidence: &Evidence) -> Option<Finding> {
    let error = |message: &str| Finding::error(Cause::DriverNotLoaded, message);
    // A loaded module reports its version in a line that starts with `NVRM`.
    let shows_no_driver = |capture: &Capture| {
        capture.has("gpus")
            && evidence.observed.driver.is_none()
            && !capture.lines("driver").any(|line| line.starts_with("NVRM"))
    };
    let driverless_capture = evidence
        .capture
        .as_ref()
        .filter(|capture| shows_no_driver(capture));
    let has_symptom = evidence.has_symptom_of(&[Cause::DriverNotLoaded]);
    if driverless_capture.is_none() && !has_symptom {
        return None;
    }
    if driverless_capture.is_some_and(|capture| capture.field("os", "container:").is_some()) {
        let finding = Finding::error(
            Cause::ContainerWithoutGpu,
            "this is a container, and no driver was passed into it",
        );
        return Some(evidence.quote_lines(finding, pattern!(r"^container: yes|\(no nvidia-smi\)")));
    }

    // Matches a line of `lsmod`, `lspci -k` or NVIDIA's installer that shows nouveau (or nova).
    let nouveau = pattern!(
        r"^(nouveau|nova\w*) +\d|driver in use: nouveau|Nouveau kernel driver is currently in use"
    );
    let secure_boot =
        pattern!(r"SecureBoot enabled|Key was rejected by service|Required key not available");
    let no_headers = pattern!(
        r"^headers: no|kernel headers for kernel \S+ cannot be found|Unable to find the kernel source"
    );
    // Matches a line of `dkms status`, such as `nvidia/580.65.06, 6.8.0, x86_64: installed`.
    let dkms_status_line = pattern!(r"^nvidia[\w-]*[/,] ?\d.*: (added|built|installed)");
    let is_built_for_kernel = |kernel: &String| {
        evidence.text.lines().any(|line| {
            dkms_status_line.is_match(line) && line.contains(kernel) && line.contains(": installed")
        })
    };
    let has_dkms = dkms_status_line.is_match(evidence.text);
    let is_module_unbuilt = has_dkms
        && evidence
            .observed
            .kernel
            .as_ref()
            .map_or(!evidence.text.contains(": installed"), |kernel| {
                !is_built_for_kernel(kernel)
            });
    // `^.i ` matches an installed package in `dpkg -l`, such as `ii  nvidia-driver-580`.
    let has_driver = has_dkms
        || driverless_capture.is_none()
        || pattern!(r"^.i +nvidia-(driver|dkms|kernel)|NVIDIA-SMI has failed")
            .is_match(evidence.text);
    let package_manager = PackageManager::of(evidence.observed);

    if has_driver && no_headers.is_match(evidence.text) && (is_module_unbuilt || !has_dkms) {
        let message = "the NVIDIA module cannot be built, because the running kernel's headers are \
            not installed";
        let fix = format!(
            "install the headers and build the module:\n  \
             {}\n  \
             sudo dkms autoinstall && sudo reboot",
            package_manager.install_headers()
        );
        return Some(evidence.quote_lines(error(message).with_fix(fix), no_headers));
    }
    if is_module_unbuilt {
        let message = "dkms has not built the NVIDIA module for the running kernel";
        let fix = "build it, and upgrade the driver if that fails:\n  \
            sudo dkms autoinstall && sudo reboot";
        return Some(evidence.quote_lines(error(message).with_fix(fix), dkms_status_line));
    }
    if has_driver && secure_boot.is_match(evidence.text) {
        let message = "the NVIDIA module is not loaded, and Secure Boot refuses a module whose key \
            is not enrolled";
        let fix = format!(
            "enrol the key and confirm it at the next boot, or turn Secure Boot off:\n  \
             sudo mokutil --import {} && sudo reboot",
            remedies::module_key(evidence.observed)
        );
        return Some(evidence.quote_lines(error(message).with_fix(fix), secure_boot));
    }
    if nouveau.is_match(evidence.text) {
        let message = "the nouveau driver is using the GPU, so the NVIDIA module cannot load";
        let fix = format!(
            "stop nouveau from loading, and install NVIDIA's driver if there is none:\n  \
             echo 'blacklist nouveau' | sudo tee \
             /etc/modprobe.d/blacklist-nouveau.conf\n  \
             {} && sudo reboot",
            package_manager.rebuild_initramfs()
        );
        return Some(evidence.quote_lines(error(message).with_fix(fix), nouveau));
    }

    // Without a capture, there is nothing to add to the symptom's own finding.
    driverless_capture?;
    let finding = if has_driver {
        error("no NVIDIA kernel module is running")
    } else {
        let fix = remedies::install_driver(
            evidence.observed,
            "if the machine has an NVIDIA GPU, install one",
        );
        error("no NVIDIA driver is installed").with_fix(fix)
    };
    Some(evidence.quote_lines(
        finding,
        pattern!(r"\(no nvidia-smi\)|NVIDIA-SMI has failed"),
    ))
}

/// Returns the version of the driver's libraries, from their file names or from NVML's error.
fn library_version(evidence: &Evidence) -> Option<DriverVersion> {
    // Libraries under `/compat/` belong to cuda-compat, and not to the installed driver.
    let mentions_driver_library = |line: &&str| line.contains("lib") && !line.contains("/compat/");
    // Matches `libcuda.so.580.65.06` or `NVML library version: 580.65`.
    let version = pattern!(
        r"lib(?:cuda|nvidia-ml)\.so\.(\d{3}\.[\d.]*\d)",
        r"NVML library version: <version>"
    );
    evidence
        .text
        .lines()
        .filter(mentions_driver_library)
        .find_map(|line| version.value(line)?.parse().ok())
}

/// Checks whether the loaded module and the driver's libraries have different versions.
fn check_library_version(evidence: &Evidence) -> Option<Finding> {
    // Matches `NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06 ...`.
    let module: DriverVersion = pattern!(r"NVRM version:.*? (\d{3}\.[\d.]+) ")
        .value(evidence.text)?
        .parse()
        .ok()?;
    let libraries = library_version(evidence)?;
    if libraries.is_prefix_of(&module) || evidence.cuda_works || evidence.observed.wsl {
        return None;
    }
    let message =
        format!("the loaded kernel module is {module}, but the driver's libraries are {libraries}");
    let lines = pattern!(r"NVRM version|NVML library version|libcuda\.so\.\d{3}");
    Some(evidence.quote_lines(Finding::error(Cause::DriverLibraryMismatch, message), lines))
}

/// Checks whether parts of several driver versions are installed.
fn check_mixed_install(evidence: &Evidence) -> Option<Finding> {
    // Matches package names such as `nvidia-driver-580-open` and `libnvidia-compute-570`.
    let driver_package = pattern!(
        r"^(nvidia-(driver|dkms|utils|kernel-dkms|open)|libnvidia-compute|libcuda1)(-\d+)?(-open|-server)*$"
    );
    let packages = evidence
        .observed
        .debs
        .iter()
        .filter(|(name, _)| driver_package.is_match(name));
    let mut versions: BTreeSet<_> = packages
        .filter_map(|(_, version)| DriverVersion::parse_prefix(version))
        .collect();
    let unpackaged_version = library_version(evidence).filter(|library| {
        !versions.is_empty()
            && !versions.iter().any(|packaged| {
                packaged.major() == library.major() && packaged.minor() == library.minor()
            })
    });
    versions.extend(unpackaged_version.clone());
    if versions.len() < 2 || matches!(evidence.observed.os, Some(Os::Windows)) {
        return None;
    }
    let source = if unpackaged_version.is_some() {
        ", from packages and from a runfile"
    } else {
        ""
    };
    let message = format!(
        "parts of drivers {} are installed{source}",
        join_words(versions, "and")
    );
    let severity = if evidence.cuda_fails && !evidence.cuda_works {
        Severity::Error
    } else {
        Severity::Warning
    };
    let lines = pattern!(r"^.i +(nvidia-(driver|dkms|utils)|libnvidia-compute)|libcuda\.so\.\d{3}");
    Some(evidence.quote_lines(Finding::new(severity, Cause::MixedInstall, message), lines))
}
