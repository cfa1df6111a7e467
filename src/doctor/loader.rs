//! What the environment's variables and the loader's search path do to a program.

use super::capture::{Capture, Library};
use super::case::Case;
use super::signs;
use crate::check::variables::{self, CudaFolder};
use crate::model::facts::ForwardCompatibility;
use crate::model::version::{DriverVersion, leading_numbers};
use crate::model::{Cause, Finding, Severity, pattern};

pub fn judge(case: &Case) -> Vec<Finding> {
    let libraries = case.capture.as_ref().map(Capture::libraries).unwrap_or_default();
    let libcuda = libraries.iter().find(|library| library.name == "libcuda.so.1");
    let compat = libcuda.and_then(|libcuda| compat(case, libcuda));
    let found = [stub(case, libcuda), compat, hidden(case)].into_iter().flatten();
    found.chain(shadowed(case, &libraries)).chain(nvcc_off_path(case)).chain(of_image(case)).collect()
}

/// In a running container, the runtime has rewritten these variables, and pasted text does not tell empty from unset.
fn of_image(case: &Case) -> Vec<Finding> {
    if !case.capture.as_ref().is_some_and(Capture::is_of_image) {
        return Vec::new();
    }
    let others = case.seen.env.iter().filter(|(name, _)| *name != "CUDA_VISIBLE_DEVICES");
    let fault = |(name, value): (&String, &String)| {
        Some(variables::judge(name, value)?.fix(format!("build the image without {name}")))
    };
    others.filter_map(fault).collect()
}

fn is_in_stubs(file: &str) -> bool {
    file.rsplit_once('/').is_some_and(|(folder, _)| CudaFolder::of(folder) == Some(CudaFolder::Stubs))
}

fn with_line(finding: Finding, library: &Library) -> Finding {
    Finding { output: vec![format!("{}/{} -> {}", library.folder, library.name, library.real)], ..finding }
}

fn is_on_path(case: &Case, folder: &str) -> bool {
    case.env("LD_LIBRARY_PATH").is_some_and(|path| path.split(':').any(|it| it.trim_end_matches('/') == folder))
}

/// The commands that stop the loader from looking in `folder`.
fn take_off(case: &Case, folder: &str) -> String {
    let quoted = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    if !is_on_path(case, folder) {
        return format!(
            "remove that file, or the line that names its folder, then run `sudo ldconfig`:\n  grep -rF {} /etc/ld.so.conf.d",
            quoted(folder)
        );
    }
    let folders = case.env("LD_LIBRARY_PATH").unwrap_or_default().split(':');
    let rest: Vec<_> = folders.filter(|it| !it.is_empty() && it.trim_end_matches('/') != folder).collect();
    let command = match rest.is_empty() {
        true => "unset LD_LIBRARY_PATH".into(),
        false => format!("export LD_LIBRARY_PATH={}", quoted(&rest.join(":"))),
    };
    format!("take that folder off LD_LIBRARY_PATH, here and in the file that sets it:\n  {command}")
}

fn stub(case: &Case, libcuda: Option<&Library>) -> Option<Finding> {
    let cause = Cause::StubLibraryLoaded;
    if case.env("LD_PRELOAD").is_some_and(|files| files.split([':', ' ']).any(is_in_stubs)) {
        let finding = Finding::error(cause, "LD_PRELOAD loads the toolkit's stub in place of the driver's libcuda");
        return Some(case.showing(finding.fix("unset LD_PRELOAD"), pattern!("LD_PRELOAD")));
    }
    if case.capture.is_some() {
        let stub = libcuda.filter(|it| it.is_stub || is_in_stubs(it.real))?;
        let message =
            format!("the first libcuda.so.1 that the loader finds, in {}, is the toolkit's stub", stub.folder);
        return Some(with_line(Finding::error(cause, message).fix(take_off(case, stub.folder)), stub));
    }
    // The folder is harmless until someone adds a libcuda.so.1 to it, which pasted text does not show.
    let mut folders = case.env("LD_LIBRARY_PATH")?.split(':').map(|it| it.trim_end_matches('/'));
    let folder = folders.find(|it| CudaFolder::of(it) == Some(CudaFolder::Stubs))?;
    let severity = if case.fails && !case.works { Severity::Error } else { Severity::Warning };
    let finding = Finding::new(severity, cause, format!("{folder}, which is only for linking, is on LD_LIBRARY_PATH"));
    Some(case.showing(finding, pattern!("/stubs")))
}

fn compat(case: &Case, libcuda: &Library) -> Option<Finding> {
    let own: DriverVersion = libcuda.real.split_once("/compat/")?.1.rsplit_once(".so.")?.1.parse().ok()?;
    let driver = case.seen.driver.as_ref().filter(|driver| **driver != own)?;
    let refusing = case.seen.gpus.iter().find(|gpu| gpu.forward_compatibility() == ForwardCompatibility::Refused);
    let why = match refusing {
        _ if own.is_below(driver) => format!("is older than driver {driver}"),
        Some(gpu) => format!("is refused by {gpu}"),
        None => return None,
    };
    let finding = Finding::error(Cause::CompatLibraryMismatch, format!("the libcuda of cuda-compat, {own}, {why}"));
    Some(with_line(finding.fix(take_off(case, libcuda.folder)), libcuda))
}

fn hidden(case: &Case) -> Option<Finding> {
    let value = case.env("CUDA_VISIBLE_DEVICES").filter(|_| !case.works)?;
    // Pasted text may hold a placeholder such as `gpu_id` in place of the value.
    let is_placeholder = case.capture.is_none()
        && pattern!(r"\A *[^-,\d ]").is_in(value)
        && !pattern!(r"(?i)\A(none|nodevfiles|void|all)(,|\z)").is_in(value);
    if is_placeholder {
        return None;
    }
    let finding = variables::judge("CUDA_VISIBLE_DEVICES", value).or_else(|| past_the_last_card(case, value))?;
    Some(case.showing(finding, pattern!("CUDA_VISIBLE_DEVICES")))
}

fn past_the_last_card(case: &Case, value: &str) -> Option<Finding> {
    let index: usize = value.split(',').next()?.trim().parse().ok()?;
    let captured = case.capture.as_ref().map(|it| it.lines("gpus").filter(|row| row.contains("MiB")).count());
    let has_one = pattern!(
        r"(?i)\b(only|just|have|has|with|on) (have )?(a )?(one|1|single)[ -](nvidia )?(gpu|card)|只有一[张块个]|单卡"
    );
    let count = captured.filter(|count| *count > 0).or(case.seen.gpu_count);
    let count = count.or_else(|| (has_one.is_in(case.text) && signs::of_no_gpu().is_in(case.text)).then_some(1));
    let stated = format!("CUDA_VISIBLE_DEVICES is {value}");
    match count {
        Some(count) if index >= count => {
            let message = format!("{stated}, but the last card is number {}", count.saturating_sub(1));
            Some(Finding::error(Cause::GpuHidden, message))
        }
        None if index > 0 && case.capture.is_some() => {
            let message = format!("{stated}, which hides every card of a machine with {index} or fewer");
            Some(Finding::warning(Cause::GpuHidden, message))
        }
        _ => None,
    }
}

fn shadowed(case: &Case, libraries: &[Library]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (file, title) in [("libcudnn.so.", "cuDNN"), ("libcublas.so.", "cuBLAS"), ("libnvJitLink.so.", "nvJitLink")] {
        let project = format!("nvidia-{}", title.to_lowercase());
        let is_wheel = |name: &str| {
            name.strip_prefix(&project).is_some_and(|rest| ["", "-cu11", "-cu12", "-cu13"].contains(&rest))
        };
        for (_, wheel) in case.seen.python_packages.iter().filter(|(name, _)| is_wheel(name)) {
            let own: Vec<_> = leading_numbers(&wheel.version).into_iter().take(3).collect();
            let name = format!("{file}{}", own.first().unwrap_or(&0));
            // The loader's cache comes after a wheel's own folders, and LD_LIBRARY_PATH before them.
            let first = libraries.iter().find(|it| it.name == name && is_on_path(case, it.folder));
            let Some(library) = first.filter(|it| !it.real.contains("-packages/")) else { continue };
            let version = library.real.rsplit_once(file).map_or("", |(_, version)| version);
            let found: Vec<_> = leading_numbers(version).into_iter().take(3).collect();
            if own.starts_with(&found) {
                continue;
            }
            // A newer one has all the symbols that are needed. cuDNN's parts also check each other's versions.
            let severity = if found < own || title == "cuDNN" { Severity::Error } else { Severity::Warning };
            let (folder, brought) = (library.folder, &wheel.version);
            let message = format!(
                "LD_LIBRARY_PATH puts {title} {version}, in {folder}, ahead of the {brought} that the framework brings"
            );
            let mut finding = with_line(Finding::new(severity, Cause::LibraryShadowed, message), library);
            finding.output.extend(pattern!("^LD_LIBRARY_PATH=").lines(case.text));
            findings.push(finding.fix(take_off(case, folder)));
        }
    }
    findings
}

fn nvcc_off_path(case: &Case) -> Option<Finding> {
    let capture = case.capture.as_ref().filter(|it| it.lines("nvcc").any(|line| line == "(no nvcc)"))?;
    let toolkit = capture.toolkits().into_iter().find(|toolkit| toolkit.holds.contains(&"nvcc"))?;
    let message = format!("CUDA {} is installed in {}, but its nvcc is not on PATH", toolkit.version, toolkit.home);
    Some(
        case.showing(
            Finding::new(case.toolkit_severity(), Cause::NvccNotOnPath, message),
            pattern!(r"holds=nvcc|^PATH="),
        ),
    )
}
