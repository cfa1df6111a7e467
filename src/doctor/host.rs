//! The kernel's side of the driver: why its module is not loaded, or is not the one that its libraries need.

use std::collections::BTreeSet;

use super::capture::Capture;
use super::case::Case;
use super::manager::Manager;
use super::observe::Os;
use super::remedies;
use crate::model::version::DriverVersion;
use crate::model::{Cause, Finding, Severity, listed, pattern};

pub fn judge(case: &Case) -> Vec<Finding> {
    // An image has no driver until it is run.
    if case.capture.as_ref().is_some_and(Capture::is_of_image) {
        return Vec::new();
    }
    [not_loaded(case), mismatch(case), mixed(case)].into_iter().flatten().collect()
}

fn not_loaded(case: &Case) -> Option<Finding> {
    let error = |message: &str| Finding::error(Cause::DriverNotLoaded, message);
    let is_silent = |capture: &Capture| {
        capture.has("gpus")
            && case.seen.driver.is_none()
            && !capture.lines("driver").any(|line| line.starts_with("NVRM"))
    };
    let captured = case.capture.as_ref().filter(|capture| is_silent(capture));
    let is_said = case.shows(&[Cause::DriverNotLoaded]);
    if captured.is_none() && !is_said {
        return None;
    }
    if captured.is_some_and(|capture| capture.field("os", "container:").is_some()) {
        let finding =
            Finding::error(Cause::ContainerWithoutGpu, "this is a container, and no driver was passed into it");
        return Some(case.showing(finding, pattern!(r"^container: yes|\(no nvidia-smi\)")));
    }
    let nouveau = pattern!(r"^(nouveau|nova\w*) +\d|driver in use: nouveau|Nouveau kernel driver is currently in use");
    let secure_boot = pattern!(r"SecureBoot enabled|Key was rejected by service|Required key not available");
    let no_headers =
        pattern!(r"^headers: no|kernel headers for kernel \S+ cannot be found|Unable to find the kernel source");
    let dkms = pattern!(r"^nvidia[\w-]*[/,] ?\d.*: (added|built|installed)");
    let is_built = |kernel: &String| {
        case.text.lines().any(|it| dkms.is_in(it) && it.contains(kernel) && it.contains(": installed"))
    };
    let has_dkms = dkms.is_in(case.text);
    let unbuilt = has_dkms && case.seen.kernel.as_ref().map_or(!case.text.contains(": installed"), |it| !is_built(it));
    let has_driver = has_dkms
        || captured.is_none()
        || pattern!(r"^.i +nvidia-(driver|dkms|kernel)|NVIDIA-SMI has failed").is_in(case.text);
    let manager = Manager::of(case.seen);
    Some(match () {
        _ if has_driver && no_headers.is_in(case.text) && (unbuilt || !has_dkms) => case.showing(
            error("the NVIDIA module cannot be built, because the running kernel's headers are not installed")
                .fix(format!("install them and build it:\n  {}\n  sudo dkms autoinstall && sudo reboot", manager.install_headers())),
            no_headers,
        ),
        _ if unbuilt => case.showing(
            error("dkms has not built the NVIDIA module for the running kernel")
                .fix("build it, and upgrade the driver if that fails:\n  sudo dkms autoinstall && sudo reboot"),
            dkms,
        ),
        _ if has_driver && secure_boot.is_in(case.text) => case.showing(
            error("the NVIDIA module is not loaded, and Secure Boot refuses one whose key is not enrolled")
                .fix(format!("enrol the key and confirm it at the next start, or turn Secure Boot off:\n  sudo mokutil --import {} && sudo reboot", remedies::module_key(case.seen))),
            secure_boot,
        ),
        _ if nouveau.is_in(case.text) => case.showing(
            error("nouveau holds the card, so the NVIDIA module cannot load").fix(format!(
                "keep it from loading, and install NVIDIA's driver if there is none:\n  echo 'blacklist nouveau' | sudo tee /etc/modprobe.d/blacklist-nouveau.conf\n  {} && sudo reboot",
                manager.rebuild_initramfs()
            )),
            nouveau,
        ),
        _ => {
            captured?;
            let message = if has_driver { "no NVIDIA kernel module is running" } else { "no NVIDIA driver is installed" };
            let fix = if has_driver { String::new() } else { remedies::install_driver(case.seen, "if it has an NVIDIA card, install one") };
            case.showing(error(message).fix(fix), pattern!(r"\(no nvidia-smi\)|NVIDIA-SMI has failed"))
        }
    })
}

/// The version of the driver's libraries, which is in their files' names.
fn libraries(case: &Case) -> Option<DriverVersion> {
    let of_the_driver = |line: &&str| line.contains("lib") && !line.contains("/compat/");
    let version = pattern!(r"lib(?:cuda|nvidia-ml)\.so\.(\d{3}\.[\d.]*\d)", r"NVML library version: <version>");
    case.text.lines().filter(of_the_driver).find_map(|line| version.value(line)?.parse().ok())
}

fn mismatch(case: &Case) -> Option<Finding> {
    let module: DriverVersion = pattern!(r"NVRM version:.*? (\d{3}\.[\d.]+) ").value(case.text)?.parse().ok()?;
    let libraries = libraries(case).filter(|it| !it.covers(&module) && !case.works && !case.seen.wsl)?;
    let message = format!("the loaded kernel module is {module}, but the driver's libraries are {libraries}");
    let lines = pattern!(r"NVRM version|NVML library version|libcuda\.so\.\d{3}");
    Some(case.showing(Finding::error(Cause::DriverLibraryMismatch, message), lines))
}

fn mixed(case: &Case) -> Option<Finding> {
    let is_driver =
        pattern!(r"^(nvidia-(driver|dkms|utils|kernel-dkms|open)|libnvidia-compute|libcuda1)(-\d+)?(-open|-server)*$");
    let packages = case.seen.debs.iter().filter(|(name, _)| is_driver.is_in(name));
    let mut versions: BTreeSet<_> = packages.filter_map(|(_, version)| DriverVersion::leading(version)).collect();
    let unpackaged = libraries(case).filter(|it| {
        !versions.is_empty() && !versions.iter().any(|own| own.major() == it.major() && own.minor() == it.minor())
    });
    versions.extend(unpackaged.clone());
    if versions.len() < 2 || matches!(case.seen.os, Some(Os::Windows)) {
        return None;
    }
    let source = if unpackaged.is_some() { ", from packages and from a runfile" } else { "" };
    let message = format!("parts of drivers {} are installed{source}", listed(versions, "and"));
    let severity = if case.fails && !case.works { Severity::Error } else { Severity::Warning };
    let lines = pattern!(r"^.i +(nvidia-(driver|dkms|utils)|libnvidia-compute)|libcuda\.so\.\d{3}");
    Some(case.showing(Finding::new(severity, Cause::MixedInstall, message), lines))
}
