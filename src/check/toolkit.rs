//! A toolkit against its source, the OS, the host compiler and the tools asked for.

use std::fmt;

use super::{AvailableToolkits, Toolkit};
use crate::model::facts::{Sm, ToolkitRelease};
use crate::model::version::{CudaVersion, GccVersion, GlibcVersion};
use crate::model::{Cause, Finding, Severity, Span, listed};
use crate::recipe::{InstallMethod, Recipe, Tool};

pub struct Candidate {
    pub version: CudaVersion,
    /// Whether its source has been seen to have it, which overrides what the tables say of that source.
    offered: Option<bool>,
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.version.fmt(f)
    }
}

/// The newest release of each series that the recipe allows, newest first. There is always one.
/// The series in `taken` belong to its other toolkits.
pub fn candidates(
    recipe: &Recipe,
    position: usize,
    offered: &AvailableToolkits,
    taken: &[CudaVersion],
) -> Vec<Candidate> {
    let wanted = &recipe.cuda.toolkits[position];
    let offered = offered.get(position).and_then(Option::as_deref);
    let needs_installer = matches!(wanted.from, InstallMethod::Runfile | InstallMethod::LocalDeb);
    let mut versions: Vec<_> = match (offered, wanted.from) {
        (Some(offered), _) => offered.to_vec(),
        (None, _) if wanted.file.is_some() => Vec::new(),
        (None, InstallMethod::Distro) => recipe.os.own_cuda.iter().cloned().collect(),
        (None, _) => {
            let rows = ToolkitRelease::all().iter().filter(|row| row.runfile.is_some() || !needs_installer);
            rows.map(|row| row.cuda.clone()).collect()
        }
    };
    versions.retain(|version| wanted.version.admits(version));
    versions.sort_by(|a, b| b.cmp(a));
    versions.dedup_by_key(|version| version.series());
    let is_free = |version: &CudaVersion| !taken.contains(&version.series());
    if versions.iter().any(is_free) {
        versions.retain(is_free);
    }
    if versions.is_empty() {
        let asked = wanted.version.version().unwrap_or(&recipe.os.cuda_min);
        let version = if asked.parts().len() == 1 { CudaVersion::new(&[asked.major(), 0]) } else { asked.clone() };
        // Sources number the releases of a series in their own ways, so a patch is left for the lock to find.
        let offered = offered.map(|offered| offered.iter().any(|it| it.series() == version.series()));
        return vec![Candidate { version, offered }];
    }
    versions.into_iter().map(|version| Candidate { version, offered: offered.map(|_| true) }).collect()
}

fn place(recipe: &Recipe, position: usize) -> Option<Span> {
    recipe.place(&format!("cuda.version.{position}")).or_else(|| recipe.place("cuda"))
}

pub fn judge(recipe: &Recipe, position: usize, candidate: &Candidate) -> (Toolkit, Vec<Finding>) {
    let wanted = &recipe.cuda.toolkits[position];
    let mut toolkit =
        Toolkit { version: candidate.version.clone(), from: wanted.from, file: wanted.file.clone(), gcc: None };
    let mut findings = Vec::from_iter(existence(&toolkit, candidate.offered == Some(true)));
    match candidate.offered {
        _ if findings.iter().any(Finding::is_error) => {}
        None => findings.extend(source(recipe, &toolkit)),
        Some(false) => {
            let message = format!("`from: {}` has no CUDA {} for {}", toolkit.from, wanted.version, recipe.os);
            findings = vec![Finding::error(Cause::CudaUnavailable, message)];
        }
        Some(true) => {}
    }
    findings.extend(runfile(recipe, &toolkit));
    if recipe.cuda.profile.has_nvcc() {
        if toolkit.from == InstallMethod::Wheels && toolkit.version.major() < 13 {
            let message = format!(
                "the wheels of CUDA {} have no nvcc, which `profile: {}` needs",
                toolkit.version.series(),
                recipe.cuda.profile
            );
            findings.push(Finding::error(Cause::CudaUnavailable, message));
        }
        findings.extend(glibc(recipe, &toolkit));
        toolkit.gcc = Some(gcc(recipe, &toolkit.version, &mut findings));
    }
    if position == 0 {
        findings.extend(recipe.cuda.tools.iter().filter_map(|tool| self::tool(recipe, &toolkit, *tool)));
        findings.extend(compat(recipe, &toolkit));
    }
    findings.iter_mut().filter(|it| it.place.is_none()).for_each(|finding| finding.place = place(recipe, position));
    (toolkit, findings)
}

/// Two toolkits of one series would be installed over each other.
pub fn twin(recipe: &Recipe, position: usize, toolkit: &Toolkit, others: &[Toolkit]) -> Option<Finding> {
    let series = toolkit.version.series();
    let other = others.iter().find(|other| other.version.series() == series)?;
    let message = format!("CUDA {} and {} would both be /usr/local/cuda-{series}", toolkit.version, other.version);
    Some(Finding::error(Cause::PackageConflict, message).at(place(recipe, position)))
}

fn existence(toolkit: &Toolkit, offered: bool) -> Option<Finding> {
    let (version, rows) = (&toolkit.version, ToolkitRelease::all());
    if ToolkitRelease::of(version).is_some_and(|row| version.covers(&row.cuda)) {
        return None;
    }
    let is_gap = ToolkitRelease::of(version).is_none()
        && rows.iter().any(|row| row.cuda.major() == version.major() && row.cuda > *version);
    let is_ancient = version.is_below(&rows[0].cuda.series());
    let at_hand =
        offered || toolkit.file.is_some() || matches!(toolkit.from, InstallMethod::Distro | InstallMethod::Base);
    Some(match () {
        _ if is_gap && !at_hand => {
            Finding::error(Cause::CudaUnavailable, format!("NVIDIA never released a CUDA {}", version.series()))
        }
        _ if is_ancient && !at_hand => Finding::error(
            Cause::CudaUnavailable,
            format!("CUDA {version} is older than any that `from: {}` can find", toolkit.from),
        ),
        _ => Finding::warning(
            Cause::NotInTables,
            format!("CUDA {version} is not in this cudabox's tables, so it is tried with few checks"),
        )
        .fix("check the version, or upgrade cudabox"),
    })
}

fn source(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    let (os, series) = (recipe.os, toolkit.version.series());
    let finding = |known: bool, message: String| match known {
        true => Finding::error(Cause::CudaUnavailable, message),
        false => Finding::warning(Cause::CudaUnavailable, message).fix("`from: redist` works on any OS"),
    };
    match toolkit.from {
        InstallMethod::Nvidia | InstallMethod::LocalDeb if toolkit.file.is_none() => match &os.cuda_max {
            _ if series.is_below(&os.cuda_min) => Some(finding(
                os.lists_complete,
                format!("NVIDIA has no CUDA {series} for {os}: its packages there start at {}", os.cuda_min),
            )),
            Some(last) if last.is_below(&series) => Some(finding(
                last.major() < series.major(),
                format!("NVIDIA has no CUDA {series} for {os}: its packages there end at {last}"),
            )),
            _ => None,
        },
        InstallMethod::Distro => match &os.own_cuda {
            Some(own) if *own == toolkit.version => None,
            Some(own) => Some(finding(true, format!("{os}'s own toolkit is CUDA {own}, not {}", toolkit.version))),
            None => Some(finding(false, format!("it is not known which CUDA {os} has of its own"))),
        },
        InstallMethod::Runfile if toolkit.file.is_none() && ToolkitRelease::of(&toolkit.version)?.runfile.is_none() => {
            let message = format!("the name of CUDA {}'s runfile is not known", toolkit.version);
            Some(Finding::warning(Cause::CudaUnavailable, message).fix("give its path or URL as `cuda.file`"))
        }
        InstallMethod::Wheels if series < CudaVersion::new(&[11, 8]) => {
            Some(finding(true, format!("NVIDIA's `cuda-toolkit` wheel starts at CUDA 11.8, after {series}")))
        }
        InstallMethod::Redist if toolkit.version.is_below(&ToolkitRelease::first_with_archives()) => {
            let first = ToolkitRelease::first_with_archives();
            let message = format!("NVIDIA's archives start at CUDA {first}, after {}", toolkit.version);
            Some(Finding::error(Cause::CudaUnavailable, message).fix("take it `from: runfile`"))
        }
        _ => None,
    }
}

fn runfile(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    if toolkit.from != InstallMethod::Runfile || recipe.os.libxml2_abi == 2 {
        return None;
    }
    let message = format!("the installer in NVIDIA's runfile needs libxml2.so.2, which {} lacks", recipe.os);
    Some(Finding::error(Cause::CudaUnavailable, message))
}

fn compat(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    if !recipe.cuda.compat {
        return None;
    }
    let message = match toolkit.from {
        InstallMethod::Nvidia | InstallMethod::LocalDeb => return None,
        InstallMethod::Redist if ToolkitRelease::has_compat_archive(&toolkit.version) => return None,
        InstallMethod::Redist => format!("`from: redist` has no cuda-compat for CUDA {}", toolkit.version.series()),
        from => format!("`from: {from}` has no cuda-compat"),
    };
    Some(Finding::error(Cause::CudaUnavailable, message).at(recipe.place("cuda.compat")))
}

fn glibc(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    // A distro patches its own toolkit's headers, and a base may have.
    against_glibc(&toolkit.version, recipe.os, &recipe.os.glibc)
        .filter(|_| !matches!(toolkit.from, InstallMethod::Distro | InstallMethod::Base))
}

pub fn against_glibc(cuda: &CudaVersion, os: &dyn fmt::Display, glibc: &GlibcVersion) -> Option<Finding> {
    let limit = ToolkitRelease::of(cuda)?.glibc_max.as_ref().filter(|limit| glibc > limit)?;
    let message = format!("nvcc {} compiles against glibc up to {limit}, but {os} has {glibc}", cuda.series());
    Some(Finding::error(Cause::GlibcTooNew, message))
}

pub fn against_gcc(cuda: &CudaVersion, gcc: &GccVersion) -> Option<Finding> {
    let limit = Some(&ToolkitRelease::of(cuda)?.gcc_max).filter(|limit| gcc > limit)?;
    let message = format!("nvcc {} accepts gcc up to {limit}, not {gcc}", cuda.series());
    Some(Finding::error(Cause::HostCompilerUnsupported, message))
}

fn gcc(recipe: &Recipe, cuda: &CudaVersion, findings: &mut Vec<Finding>) -> GccVersion {
    let (os, release) = (recipe.os, ToolkitRelease::of(cuda));
    let accepted = |gcc: &&GccVersion| release.is_none_or(|release| release.accepts(gcc));
    let automatic = Some(&os.gcc_default).filter(accepted).or_else(|| os.gcc_available.iter().filter(accepted).max());
    let gcc = recipe.gcc.as_ref().or(automatic).unwrap_or(&os.gcc_default);
    let if_known = if os.lists_complete { Severity::Error } else { Severity::Warning };
    let available = || listed(&os.gcc_available, "and");
    if let Some(refusal) = recipe.gcc.as_ref().and_then(|gcc| against_gcc(cuda, gcc)) {
        findings.push(refusal.at(recipe.place("gcc")));
        return gcc.clone();
    }
    let objection = match release {
        Some(release) if recipe.gcc.is_none() && automatic.is_none() => Some((
            if_known,
            format!("nvcc {} accepts gcc up to {}, but {os} has {}", cuda.series(), release.gcc_max, available()),
        )),
        _ if !os.gcc_available.contains(gcc) => Some((if_known, format!("{os} has gcc {}, not {gcc}", available()))),
        _ => None,
    };
    findings.extend(objection.map(|(severity, message)| {
        Finding::new(severity, Cause::HostCompilerUnsupported, message).at(recipe.place("gcc"))
    }));
    gcc.clone()
}

fn tool(recipe: &Recipe, toolkit: &Toolkit, tool: Tool) -> Option<Finding> {
    let too_new = recipe.cards().find(|gpu| gpu.sm >= Sm(80));
    let finding = match (tool, toolkit.from) {
        (Tool::Nvprof, _) if toolkit.version.major() > 12 => Finding::error(
            Cause::ToolUnavailable,
            format!("CUDA {} has no nvprof, which ends with 12.9", toolkit.version.series()),
        )
        .fix("use nsys or ncu"),
        (Tool::Nsys | Tool::Ncu | Tool::CudaGdb | Tool::CudaGdbSrc | Tool::Nvprof, InstallMethod::Wheels)
        | (Tool::CudaGdbSrc, InstallMethod::Distro | InstallMethod::Redist) => {
            Finding::error(Cause::ToolUnavailable, format!("`from: {}` has no {tool}", toolkit.from))
        }
        (_, InstallMethod::Base) => {
            Finding::error(Cause::ToolUnavailable, format!("`from: base` installs nothing, and so no {tool}"))
        }
        (Tool::Nvprof, _) => {
            Finding::warning(Cause::ToolUnavailable, format!("nvprof refuses {}", too_new?)).fix("use nsys or ncu")
        }
        _ => return None,
    };
    Some(finding.at(recipe.place("cuda.tools")))
}
