//! Which nvcc a build uses, against the one that it should.

use super::case::Case;
use super::observe::Os;
use crate::model::version::CudaVersion;
use crate::model::{Cause, Finding, Severity, pattern};

/// Older torch does not compare the two before it compiles.
pub fn extension(case: &Case) -> Option<Finding> {
    let failed = pattern!(r"Error (compiling objects for|building) extension|nvcc(\.exe)?' failed with exit");
    let nvcc = case.seen.toolkits.first().filter(|toolkit| toolkit.has_nvcc)?.version.series();
    let own = case.seen.torch_cuda.as_ref().filter(|own| own.major() != nvcc.major() && failed.is_in(case.text))?;
    let message = format!("an extension is compiled with nvcc {nvcc}, but torch was built with CUDA {own}");
    Some(case.showing(Finding::error(Cause::FrameworkToolkitMismatch, message), failed))
}

/// An nvcc is in use although a newer toolkit has been installed or asked for.
pub fn wrong_nvcc(case: &Case) -> Option<Finding> {
    let failed = pattern!(r"Compiler: /usr/(lib/nvidia-cuda-toolkit/)?bin/nvcc");
    if failed.is_in(case.text) && case.seen.toolkits.len() == 1 && !case.text.contains("identification is NVIDIA") {
        let message = "CMake failed with the distribution's nvcc, which is likely not the toolkit that is meant";
        return Some(case.showing(Finding::error(Cause::WrongNvccOnPath, message), failed));
    }
    let (used, others) = case.seen.toolkits.split_first().filter(|(first, _)| first.has_nvcc)?;
    let used = used.version.series();
    let paths = pattern!(r"/usr/local/cuda-(\d+\.\d)").values(case.text).filter_map(CudaVersion::leading);
    let meant = others.iter().filter(|it| it.has_nvcc).map(|it| it.version.series()).chain(paths).max()?;
    let is_distros =
        pattern!(r"/usr/bin/nvcc|/usr/lib/nvidia-cuda-toolkit|Found CUDAToolkit: /usr/include").is_in(case.text);
    // Several toolkits side by side are common, and an older default may well be meant.
    if meant <= used || !(is_distros || (case.fails && case.capture.is_none())) {
        return None;
    }
    let build_fails = case.shows(&[
        Cause::GpuTooNewForToolkit,
        Cause::FrameworkToolkitMismatch,
        Cause::HostCompilerUnsupported,
        Cause::WrongNvccOnPath,
    ]);
    let severity = match (build_fails, is_distros) {
        (true, _) => Severity::Error,
        (_, true) => case.toolkit_severity(),
        _ => Severity::Warning,
    };
    let message = format!("the nvcc in use is {used}, although CUDA {meant} is installed");
    let home = format!("/usr/local/cuda-{meant}");
    let mut fix = format!(
        "put the toolkit that you mean first, then build from clean:\n  export CUDA_HOME={home} CUDACXX={home}/bin/nvcc PATH={home}/bin:$PATH"
    );
    if is_distros {
        fix += "\nor remove the distribution's:\n  sudo apt-get purge --autoremove nvidia-cuda-toolkit";
    }
    let fix = if case.seen.os == Some(Os::Windows) { String::new() } else { fix };
    let finding = Finding::new(severity, Cause::WrongNvccOnPath, message).fix(fix);
    Some(case.showing(
        finding,
        pattern!(r"identification is NVIDIA|compilation tools, release|/usr/bin/nvcc$|Found CUDA|holds=nvcc"),
    ))
}
