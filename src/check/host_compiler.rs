//! Chooses the gcc that nvcc uses, and checks gcc and glibc against nvcc's limits.
//!
//! A series is a `major.minor` version, such as 12.9.

use std::fmt;

use super::Toolkit;
use crate::model::facts::ToolkitRelease;
use crate::model::version::{CudaVersion, GccVersion, GlibcVersion};
use crate::model::{Cause, Finding, Severity, join_words};
use crate::recipe::{InstallMethod, Recipe};

/// Checks the toolkit's nvcc against the glibc of the recipe's OS.
pub fn check_glibc(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    // A distribution patches the headers of its own toolkit, and a base image may have done so.
    if matches!(toolkit.from, InstallMethod::Distro | InstallMethod::Base) {
        return None;
    }
    check_nvcc_glibc(&toolkit.version, recipe.os, &recipe.os.glibc)
}

/// Checks that this CUDA's nvcc can compile against the headers of `glibc`.
pub fn check_nvcc_glibc(
    cuda: &CudaVersion,
    os: &dyn fmt::Display,
    glibc: &GlibcVersion,
) -> Option<Finding> {
    let limit = ToolkitRelease::of(cuda)?
        .glibc_max
        .as_ref()
        .filter(|limit| glibc > limit)?;
    let message = format!(
        "nvcc {} compiles against glibc up to {limit}, but {os} has {glibc}",
        cuda.series()
    );
    Some(Finding::error(Cause::GlibcTooNew, message))
}

/// Checks that this CUDA's nvcc accepts `gcc` as its host compiler.
pub fn check_nvcc_gcc(cuda: &CudaVersion, gcc: &GccVersion) -> Option<Finding> {
    let limit = Some(&ToolkitRelease::of(cuda)?.gcc_max).filter(|limit| gcc > limit)?;
    let message = format!(
        "nvcc {} accepts gcc up to {limit}, not {gcc}",
        cuda.series()
    );
    Some(Finding::error(Cause::HostCompilerUnsupported, message))
}

/// Returns the gcc that the recipe asks for. Without one, returns the OS's default gcc if nvcc
/// accepts it, or else the OS's newest gcc that nvcc accepts. Adds any problems to `findings`.
pub fn choose_gcc(recipe: &Recipe, cuda: &CudaVersion, findings: &mut Vec<Finding>) -> GccVersion {
    let os = recipe.os;
    let release = ToolkitRelease::of(cuda);
    let nvcc_accepts = |gcc: &&GccVersion| release.is_none_or(|release| release.supports_gcc(gcc));
    let best_os_gcc = Some(&os.gcc_default)
        .filter(nvcc_accepts)
        .or_else(|| os.gcc_available.iter().filter(nvcc_accepts).max());
    let gcc = recipe
        .gcc
        .as_ref()
        .or(best_os_gcc)
        .unwrap_or(&os.gcc_default);
    // `lists_complete` means that a gcc which is not in `gcc_available` is known to be unavailable.
    let severity_if_missing = if os.lists_complete {
        Severity::Error
    } else {
        Severity::Warning
    };
    let available_versions = || join_words(&os.gcc_available, "and");
    if let Some(nvcc_error) = recipe
        .gcc
        .as_ref()
        .and_then(|gcc| check_nvcc_gcc(cuda, gcc))
    {
        findings.push(nvcc_error.with_span(recipe.span_of("gcc")));
        return gcc.clone();
    }
    let availability_problem = match release {
        Some(release) if recipe.gcc.is_none() && best_os_gcc.is_none() => Some((
            severity_if_missing,
            format!(
                "nvcc {} accepts gcc up to {}, but {os} has {}",
                cuda.series(),
                release.gcc_max,
                available_versions()
            ),
        )),
        _ if !os.gcc_available.contains(gcc) => Some((
            severity_if_missing,
            format!("{os} has gcc {}, not {gcc}", available_versions()),
        )),
        _ => None,
    };
    if let Some((severity, message)) = availability_problem {
        findings.push(
            Finding::new(severity, Cause::HostCompilerUnsupported, message)
                .with_span(recipe.span_of("gcc")),
        );
    }
    gcc.clone()
}
