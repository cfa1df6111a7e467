//! Checks a CUDA toolkit against its install method, the OS, the host compiler and the requested
//! tools.

use std::fmt;

use super::{AvailableToolkits, Toolkit};
use crate::model::facts::{Sm, ToolkitRelease};
use crate::model::version::{CudaVersion, GccVersion, GlibcVersion};
use crate::model::{Cause, Finding, Severity, Span, join_words};
use crate::recipe::{InstallMethod, Recipe, Tool};

/// A toolkit version that the recipe allows.
pub struct ToolkitCandidate {
    pub version: CudaVersion,
    /// Whether the install method offers this version, if that was looked up. It overrides the
    /// tables.
    offered: Option<bool>,
}

impl fmt::Display for ToolkitCandidate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.version.fmt(f)
    }
}

/// Returns the newest release of each series that the recipe allows for the toolkit at `position`,
/// newest first. The list is never empty.
///
/// The series in `taken` belong to the recipe's other toolkits, and are avoided if possible.
pub fn candidates(
    recipe: &Recipe,
    position: usize,
    offered: &AvailableToolkits,
    taken: &[CudaVersion],
) -> Vec<ToolkitCandidate> {
    let wanted = &recipe.cuda.toolkits[position];
    let offered = offered.get(position).and_then(Option::as_deref);
    let needs_installer = matches!(
        wanted.from,
        InstallMethod::Runfile | InstallMethod::LocalDeb
    );
    let mut versions: Vec<_> = match (offered, wanted.from) {
        (Some(offered), _) => offered.to_vec(),
        (None, _) if wanted.file.is_some() => Vec::new(),
        (None, InstallMethod::Distro) => recipe.os.own_cuda.iter().cloned().collect(),
        (None, _) => {
            let rows = ToolkitRelease::all()
                .iter()
                .filter(|row| row.runfile.is_some() || !needs_installer);
            rows.map(|row| row.cuda.clone()).collect()
        }
    };

    versions.retain(|version| wanted.version.matches(version));
    versions.sort_by(|a, b| b.cmp(a));
    versions.dedup_by_key(|version| version.series());
    let is_free = |version: &CudaVersion| !taken.contains(&version.series());
    if versions.iter().any(is_free) {
        versions.retain(is_free);
    }

    if versions.is_empty() {
        let asked = wanted.version.version().unwrap_or(&recipe.os.cuda_min);
        let version = if asked.parts().len() == 1 {
            CudaVersion::new(&[asked.major(), 0])
        } else {
            asked.clone()
        };
        // Install methods number patch releases differently, so the lock finds the exact one.
        let offered = offered.map(|offered| {
            offered
                .iter()
                .any(|other| other.series() == version.series())
        });
        return vec![ToolkitCandidate { version, offered }];
    }
    versions
        .into_iter()
        .map(|version| ToolkitCandidate {
            version,
            offered: offered.map(|_| true),
        })
        .collect()
}

/// Returns where the recipe asks for the toolkit at `position`.
fn toolkit_span(recipe: &Recipe, position: usize) -> Option<Span> {
    recipe
        .span_of(&format!("cuda.version.{position}"))
        .or_else(|| recipe.span_of("cuda"))
}

/// Checks `candidate` as the toolkit at `position`, and chooses its host compiler.
pub fn check_toolkit(
    recipe: &Recipe,
    position: usize,
    candidate: &ToolkitCandidate,
) -> (Toolkit, Vec<Finding>) {
    let wanted = &recipe.cuda.toolkits[position];
    let mut toolkit = Toolkit {
        version: candidate.version.clone(),
        from: wanted.from,
        file: wanted.file.clone(),
        gcc: None,
    };
    let mut findings = Vec::from_iter(check_release_exists(
        &toolkit,
        candidate.offered == Some(true),
    ));
    match candidate.offered {
        _ if findings.iter().any(Finding::is_error) => {}
        None => findings.extend(check_install_method(recipe, &toolkit)),
        Some(false) => {
            let message = format!(
                "`from: {}` has no CUDA {} for {}",
                toolkit.from, wanted.version, recipe.os
            );
            findings = vec![Finding::error(Cause::CudaUnavailable, message)];
        }
        Some(true) => {}
    }

    findings.extend(check_runfile(recipe, &toolkit));
    if recipe.cuda.profile.has_nvcc() {
        if toolkit.from == InstallMethod::Wheels && toolkit.version.major() < 13 {
            let message = format!(
                "the wheels of CUDA {} have no nvcc, which `profile: {}` needs",
                toolkit.version.series(),
                recipe.cuda.profile
            );
            findings.push(Finding::error(Cause::CudaUnavailable, message));
        }
        findings.extend(check_glibc(recipe, &toolkit));
        toolkit.gcc = Some(choose_gcc(recipe, &toolkit.version, &mut findings));
    }

    if position == 0 {
        findings.extend(
            recipe
                .cuda
                .tools
                .iter()
                .filter_map(|tool| check_tool(recipe, &toolkit, *tool)),
        );
        findings.extend(check_compat(recipe, &toolkit));
    }
    for finding in &mut findings {
        if finding.span.is_none() {
            finding.span = toolkit_span(recipe, position);
        }
    }
    (toolkit, findings)
}

/// Reports a toolkit of the same series as one of `others`. Both would be installed into the same
/// directory.
pub fn check_duplicate_series(
    recipe: &Recipe,
    position: usize,
    toolkit: &Toolkit,
    others: &[Toolkit],
) -> Option<Finding> {
    let series = toolkit.version.series();
    let other = others
        .iter()
        .find(|other| other.version.series() == series)?;
    let message = format!(
        "CUDA {} and {} would both be /usr/local/cuda-{series}",
        toolkit.version, other.version
    );
    Some(Finding::error(Cause::PackageConflict, message).with_span(toolkit_span(recipe, position)))
}

/// Reports a version that is not in the tables. It is an error only if it also cannot be installed.
fn check_release_exists(toolkit: &Toolkit, offered: bool) -> Option<Finding> {
    let version = &toolkit.version;
    let rows = ToolkitRelease::all();
    if ToolkitRelease::of(version).is_some_and(|row| version.is_prefix_of(&row.cuda)) {
        return None;
    }
    let is_gap = ToolkitRelease::of(version).is_none()
        && rows
            .iter()
            .any(|row| row.cuda.major() == version.major() && row.cuda > *version);
    let is_ancient = version.is_below(&rows[0].cuda.series());
    let is_obtainable = offered
        || toolkit.file.is_some()
        || matches!(toolkit.from, InstallMethod::Distro | InstallMethod::Base);

    if is_gap && !is_obtainable {
        let message = format!("NVIDIA never released a CUDA {}", version.series());
        return Some(Finding::error(Cause::CudaUnavailable, message));
    }
    if is_ancient && !is_obtainable {
        let message = format!(
            "CUDA {version} is older than any that `from: {}` can find",
            toolkit.from
        );
        return Some(Finding::error(Cause::CudaUnavailable, message));
    }
    let message =
        format!("CUDA {version} is not in this cudabox's tables, so it is tried with few checks");
    Some(
        Finding::warning(Cause::NotInTables, message)
            .with_fix("check the version, or upgrade cudabox"),
    )
}

/// Checks against the tables that the toolkit's install method offers this version on the recipe's
/// OS.
fn check_install_method(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    let os = recipe.os;
    let series = toolkit.version.series();
    let finding = |is_certain: bool, message: String| {
        if is_certain {
            Finding::error(Cause::CudaUnavailable, message)
        } else {
            Finding::warning(Cause::CudaUnavailable, message)
                .with_fix("`from: redist` works on any OS")
        }
    };
    match toolkit.from {
        InstallMethod::Nvidia | InstallMethod::LocalDeb if toolkit.file.is_none() => match &os
            .cuda_max
        {
            _ if series.is_below(&os.cuda_min) => Some(finding(
                os.lists_complete,
                format!(
                    "NVIDIA has no CUDA {series} for {os}: its packages there start at {}",
                    os.cuda_min
                ),
            )),
            Some(last) if last.is_below(&series) => Some(finding(
                last.major() < series.major(),
                format!("NVIDIA has no CUDA {series} for {os}: its packages there end at {last}"),
            )),
            _ => None,
        },
        InstallMethod::Distro => match &os.own_cuda {
            Some(own) if *own == toolkit.version => None,
            Some(own) => Some(finding(
                true,
                format!("{os}'s own toolkit is CUDA {own}, not {}", toolkit.version),
            )),
            None => Some(finding(
                false,
                format!("it is not known which CUDA {os} has of its own"),
            )),
        },
        InstallMethod::Runfile
            if toolkit.file.is_none()
                && ToolkitRelease::of(&toolkit.version)?.runfile.is_none() =>
        {
            let message = format!(
                "the name of CUDA {}'s runfile is not known",
                toolkit.version
            );
            Some(
                Finding::warning(Cause::CudaUnavailable, message)
                    .with_fix("give its path or URL as `cuda.file`"),
            )
        }
        InstallMethod::Wheels if series < CudaVersion::new(&[11, 8]) => Some(finding(
            true,
            format!("NVIDIA's `cuda-toolkit` wheel starts at CUDA 11.8, after {series}"),
        )),
        InstallMethod::Redist
            if toolkit
                .version
                .is_below(&ToolkitRelease::first_with_archives()) =>
        {
            let first = ToolkitRelease::first_with_archives();
            let message = format!(
                "NVIDIA's archives start at CUDA {first}, after {}",
                toolkit.version
            );
            Some(
                Finding::error(Cause::CudaUnavailable, message)
                    .with_fix("install it with `from: runfile`"),
            )
        }
        _ => None,
    }
}

/// Checks that the installer in NVIDIA's runfile can run on the recipe's OS.
fn check_runfile(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    if toolkit.from != InstallMethod::Runfile || recipe.os.libxml2_abi == 2 {
        return None;
    }
    let message = format!(
        "the installer in NVIDIA's runfile needs libxml2.so.2, which {} lacks",
        recipe.os
    );
    Some(Finding::error(Cause::CudaUnavailable, message))
}

/// Checks that the install method offers `cuda-compat`, if the recipe asks for it.
fn check_compat(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    if !recipe.cuda.compat {
        return None;
    }
    let message = match toolkit.from {
        InstallMethod::Nvidia | InstallMethod::LocalDeb => return None,
        InstallMethod::Redist if ToolkitRelease::has_compat_archive(&toolkit.version) => {
            return None;
        }
        InstallMethod::Redist => format!(
            "`from: redist` has no cuda-compat for CUDA {}",
            toolkit.version.series()
        ),
        from => format!("`from: {from}` has no cuda-compat"),
    };
    Some(Finding::error(Cause::CudaUnavailable, message).with_span(recipe.span_of("cuda.compat")))
}

fn check_glibc(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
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

/// Returns the recipe's gcc, or else the best one of the OS that nvcc accepts. Adds any problems to
/// `findings`.
fn choose_gcc(recipe: &Recipe, cuda: &CudaVersion, findings: &mut Vec<Finding>) -> GccVersion {
    let os = recipe.os;
    let release = ToolkitRelease::of(cuda);
    let accepted = |gcc: &&GccVersion| release.is_none_or(|release| release.supports_gcc(gcc));
    let automatic = Some(&os.gcc_default)
        .filter(accepted)
        .or_else(|| os.gcc_available.iter().filter(accepted).max());
    let gcc = recipe.gcc.as_ref().or(automatic).unwrap_or(&os.gcc_default);
    let if_known = if os.lists_complete {
        Severity::Error
    } else {
        Severity::Warning
    };
    let available = || join_words(&os.gcc_available, "and");
    if let Some(refusal) = recipe
        .gcc
        .as_ref()
        .and_then(|gcc| check_nvcc_gcc(cuda, gcc))
    {
        findings.push(refusal.with_span(recipe.span_of("gcc")));
        return gcc.clone();
    }
    let objection = match release {
        Some(release) if recipe.gcc.is_none() && automatic.is_none() => Some((
            if_known,
            format!(
                "nvcc {} accepts gcc up to {}, but {os} has {}",
                cuda.series(),
                release.gcc_max,
                available()
            ),
        )),
        _ if !os.gcc_available.contains(gcc) => {
            Some((if_known, format!("{os} has gcc {}, not {gcc}", available())))
        }
        _ => None,
    };
    if let Some((severity, message)) = objection {
        findings.push(
            Finding::new(severity, Cause::HostCompilerUnsupported, message)
                .with_span(recipe.span_of("gcc")),
        );
    }
    gcc.clone()
}

/// Checks that the toolkit has `tool`, and that the tool supports the target GPUs.
fn check_tool(recipe: &Recipe, toolkit: &Toolkit, tool: Tool) -> Option<Finding> {
    let too_new = recipe.gpus().find(|gpu| gpu.sm >= Sm(80));
    let finding = match (tool, toolkit.from) {
        (Tool::Nvprof, _) if toolkit.version.major() > 12 => Finding::error(
            Cause::ToolUnavailable,
            format!(
                "CUDA {} has no nvprof, which ends with 12.9",
                toolkit.version.series()
            ),
        )
        .with_fix("use nsys or ncu"),
        (
            Tool::Nsys | Tool::Ncu | Tool::CudaGdb | Tool::CudaGdbSrc | Tool::Nvprof,
            InstallMethod::Wheels,
        )
        | (Tool::CudaGdbSrc, InstallMethod::Distro | InstallMethod::Redist) => Finding::error(
            Cause::ToolUnavailable,
            format!("`from: {}` has no {tool}", toolkit.from),
        ),
        (_, InstallMethod::Base) => Finding::error(
            Cause::ToolUnavailable,
            format!("`from: base` installs nothing, and so no {tool}"),
        ),
        (Tool::Nvprof, _) => Finding::warning(
            Cause::ToolUnavailable,
            format!("nvprof refuses {}", too_new?),
        )
        .with_fix("use nsys or ncu"),
        _ => return None,
    };
    Some(finding.with_span(recipe.span_of("cuda.tools")))
}
