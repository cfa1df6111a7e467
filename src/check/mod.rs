//! Chooses a stack for a recipe and checks that it can work. Nothing here uses the network, Docker
//! or files.
//!
//! The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks.
//! The tables are the compatibility data built into cudabox. A target is a machine (a GPU and a
//! driver) that the image must run on. The default toolkit is the recipe's first one, at position
//! 0.
//!
//! An error means that something is known to fail. Something that is unsupported, or newer than the
//! tables, is a warning.
//!
//! A series is a `major.minor` version, such as 12.9. An extension is a Python package that is
//! built from source. A stage is a helper image that the main image copies files from.

mod archs;
mod builds;
mod companions;
mod conda;
mod conda_request;
mod driver_packages;
mod edit;
mod env;
mod extensions;
mod frameworks;
mod host_compiler;
mod jit;
mod kernels;
mod libraries;
mod newest;
mod packages;
mod prebuilt;
mod repair;
mod sharing;
mod stack;
mod stages;
mod targets;
mod tensorrt;
#[cfg(test)]
mod tests;
mod toolkit;
mod unlisted;
pub mod variables;

use std::collections::BTreeMap;

pub use builds::is_pin;
pub use conda::add_conda_findings;
pub use conda_request::{CondaRequest, RequestItem, conda_request};
pub use env::refused_variables;
pub use extensions::check_compiling;
pub use libraries::can_share_cudnn;
pub use packages::named_cuda_major;
pub use prebuilt::{ImageTorch, NoFit, PrebuiltWheel, WheelTarget, fitting_wheels};
pub use stack::{ResolvedCudnn, ResolvedFramework, ResolvedPython, Stack, Toolkit};

use crate::model::facts::{FrameworkBuild, ToolkitRelease};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Finding, Severity};
use crate::recipe::Recipe;
use frameworks::FrameworkSelector;
use newest::{Score, newest_that_fits};
use toolkit::ToolkitCandidate;

/// The rules that need no recipe. `doctor` uses them to check an existing setup.
pub mod rules {
    pub use super::host_compiler::{check_nvcc_gcc, check_nvcc_glibc};
    pub use super::kernels::check_build_on_target;
    pub use super::packages::format_specifiers;
    pub use super::targets::{
        MachineContext, check_driver_on_gpu, check_minimum_driver, check_toolkit_on_gpu,
        oldest_supported_sm,
    };
}

/// The result of checking a recipe.
pub struct Verdict {
    /// The stack that was chosen. If no stack can work, this is the closest one.
    pub stack: Stack,
    /// The findings, with errors first.
    pub findings: Vec<Finding>,
}

impl Verdict {
    /// Returns whether the stack can work, which means that no finding is an error.
    pub fn is_possible(&self) -> bool {
        error_count(&self.findings) == 0
    }
}

/// For each of the recipe's toolkits, the releases that its install method offers, if they are
/// known.
pub type AvailableToolkits = [Option<Vec<CudaVersion>>];

/// Checks a recipe using only the built-in tables.
pub fn check(recipe: &Recipe) -> Verdict {
    check_among(recipe, &[])
}

/// Checks a recipe, choosing among the toolkit releases in `offered` where they are known.
///
/// Each error comes with a fix that has been tried and passes.
pub fn check_among(recipe: &Recipe, offered: &AvailableToolkits) -> Verdict {
    let mut verdict = choose_stack(recipe, offered);
    if !verdict.is_possible() {
        repair::suggest_fix(recipe, offered, &mut verdict);
    }
    // These checks have their own fixes, and the choice of versions does not depend on them.
    if verdict.is_possible() {
        verdict
            .findings
            .extend(tensorrt::check_tensorrt(recipe, verdict.stack.toolkit()));
        verdict
            .findings
            .extend(extensions::check_extensions(recipe, &verdict.stack));
    }
    verdict
        .findings
        .extend(conda::check_conda(recipe, &verdict.stack));
    let stage_findings = stages::check_stages(recipe, &verdict.stack, &verdict.findings);
    verdict.findings.extend(stage_findings);
    // `notes` are the warnings from loading the recipe, about the files that it refers to.
    verdict.findings.extend(recipe.notes.iter().cloned());
    verdict.findings.sort_by_key(|finding| finding.severity);
    // `--as-is` turns errors into warnings. `Severity` sorts errors first, so `max` is the milder
    // one.
    if recipe.as_is {
        for finding in &mut verdict.findings {
            finding.severity = finding.severity.max(Severity::Warning);
        }
    }
    verdict
}

/// Returns whether all the recipe's targets can run native code compiled by this CUDA version.
pub fn toolkit_runs(recipe: &Recipe, cuda: &CudaVersion) -> bool {
    error_count(&targets::check_targets(recipe)) == 0
        && targets::can_run(recipe, cuda)
        && !recipe.gpus().any(|gpu| targets::predates(cuda, gpu.sm))
}

/// Returns whether a framework's build runs on the recipe's OS, architecture and targets.
pub fn build_runs(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    builds::suits_os(recipe, build)
        && builds::suits_arch(recipe, build)
        && kernels::runs_on_targets(recipe, build)
}

/// Returns whether [`choose_stack`] would find no error. This is much faster, because it explains
/// nothing.
fn has_working_stack(recipe: &Recipe, offered: &AvailableToolkits) -> bool {
    if error_count(&targets::check_targets(recipe)) > 0 {
        return false;
    }
    // Caches whether cuDNN and the frameworks work with a CUDA major version. A missing entry means
    // that this is not known yet.
    let mut works_by_cuda_major = BTreeMap::new();
    let mut any_candidate_works = |candidates: &[ToolkitCandidate], others: &[Toolkit]| {
        candidates
            .iter()
            .filter(|candidate| targets::can_run(recipe, &candidate.version))
            .any(|candidate| {
                let major = candidate.version.major();
                if works_by_cuda_major.get(&major) == Some(&false)
                    || error_count(&toolkit::check_toolkit(recipe, 0, candidate).1) > 0
                {
                    return false;
                }
                let (stack, findings) = stack_with_toolkit(recipe, candidate, others);
                // A cuDNN error applies to every toolkit of this major version.
                let is_about_cudnn = |finding: &Finding| {
                    matches!(
                        finding.cause,
                        Cause::CudnnVersionMismatch | Cause::GpuTooOldForCudnn
                    )
                };
                if findings
                    .iter()
                    .any(|finding| finding.is_error() && is_about_cudnn(finding))
                {
                    works_by_cuda_major.insert(major, false);
                }
                error_count(&findings) == 0
                    && *works_by_cuda_major
                        .entry(major)
                        .or_insert_with(|| FrameworkSelector::new(recipe, &stack).can_choose())
            })
    };
    // Choosing the other toolkits is slow, and can only remove candidates for the default one. So
    // first try without them.
    if recipe.cuda.toolkits.len() > 1
        && !any_candidate_works(&toolkit::candidates(recipe, 0, offered, &[]), &[])
    {
        return false;
    }
    let OtherToolkits {
        toolkits,
        default_candidates,
        findings,
    } = choose_other_toolkits(recipe, offered);
    error_count(&findings) == 0 && any_candidate_works(&default_candidates, &toolkits)
}

/// Chooses the newest stack that fits the recipe, and returns it with its findings.
fn choose_stack(recipe: &Recipe, offered: &AvailableToolkits) -> Verdict {
    let OtherToolkits {
        toolkits: others,
        default_candidates: candidates,
        findings: other_findings,
    } = choose_other_toolkits(recipe, offered);

    // The frameworks' score depends only on the toolkit's major version, so it is cached.
    let mut framework_score_by_major = BTreeMap::new();
    let score = |candidate: &ToolkitCandidate| {
        let (stack, findings) = stack_with_toolkit(recipe, candidate, &others);
        let score_frameworks = || {
            let (_, _, findings) = FrameworkSelector::new(recipe, &stack).choose();
            Score::of(&findings)
        };
        Score::of(&findings)
            + *framework_score_by_major
                .entry(candidate.version.major())
                .or_insert_with(score_frameworks)
    };
    let (stack, mut findings) = newest_that_fits("CUDA", &candidates, score, |candidate| {
        let (stack, findings) = stack_with_toolkit(recipe, candidate, &others);
        let (python, frameworks, framework_findings) =
            FrameworkSelector::new(recipe, &stack).choose();
        (
            Stack {
                jit: jit::supported_compilers(recipe, stack.toolkit(), &frameworks),
                python,
                frameworks,
                ..stack
            },
            [findings, framework_findings].concat(),
        )
    });

    findings.extend(
        targets::check_targets(recipe)
            .into_iter()
            .chain(other_findings),
    );
    if error_count(&findings) > 0 {
        // Notes on why a version was held back do not help when the stack cannot work.
        findings.retain(|finding| {
            finding.severity != Severity::Note || finding.cause == Cause::NothingFits
        });
        findings.retain(|finding| finding.cause != Cause::FrameworkToolkitMismatch);
    }
    findings.sort_by_key(|finding| finding.severity);
    Verdict { stack, findings }
}

/// The part of a stack that does not depend on which default toolkit is chosen.
struct OtherToolkits {
    /// Every toolkit but the default one.
    toolkits: Vec<Toolkit>,
    /// The candidates for the default toolkit. They avoid the `major.minor` versions of the other
    /// toolkits where possible.
    default_candidates: Vec<ToolkitCandidate>,
    /// The findings about those toolkits, `apt` and `env`.
    findings: Vec<Finding>,
}

fn choose_other_toolkits(recipe: &Recipe, offered: &AvailableToolkits) -> OtherToolkits {
    let stated_versions = recipe
        .cuda
        .toolkits
        .iter()
        .filter_map(|toolkit| toolkit.version.version());
    let mut taken_series: Vec<_> = stated_versions.map(CudaVersion::series).collect();
    let mut others = Vec::new();
    let mut findings = Vec::new();
    for position in 1..recipe.cuda.toolkits.len() {
        let check_candidate = |candidate: &ToolkitCandidate| {
            let (toolkit, mut findings) = toolkit::check_toolkit(recipe, position, candidate);
            findings.extend(toolkit::check_duplicate_series(
                recipe, position, &toolkit, &others,
            ));
            if error_count(&findings) > 0 {
                return (toolkit, findings);
            }
            // A machine that cannot run this toolkit can still use the default one, so only warn.
            let target_findings =
                targets::check_toolkit_on_targets(recipe, &toolkit.version).into_iter();
            findings.extend(target_findings.map(|finding| Finding {
                severity: finding.severity.max(Severity::Warning),
                ..finding
            }));
            (toolkit, findings)
        };
        let candidates = toolkit::candidates(recipe, position, offered, &taken_series);
        let (toolkit, toolkit_findings) = newest_that_fits(
            "CUDA",
            &candidates,
            |candidate| Score::of(&check_candidate(candidate).1),
            check_candidate,
        );
        taken_series.push(toolkit.version.series());
        others.push(toolkit);
        findings.extend(toolkit_findings);
    }

    findings.extend(driver_packages::check_driver_packages(recipe));
    findings.extend(env::check_env(recipe));
    OtherToolkits {
        toolkits: others,
        default_candidates: toolkit::candidates(recipe, 0, offered, &taken_series),
        findings,
    }
}

/// Builds and checks the stack that has `candidate` as its default toolkit. Python and the
/// frameworks are left out.
fn stack_with_toolkit(
    recipe: &Recipe,
    candidate: &ToolkitCandidate,
    others: &[Toolkit],
) -> (Stack, Vec<Finding>) {
    let (toolkit, mut findings) = toolkit::check_toolkit(recipe, 0, candidate);
    findings.extend(toolkit::check_duplicate_series(recipe, 0, &toolkit, others));
    findings.extend(targets::check_toolkit_on_targets(recipe, &toolkit.version));
    let archs = archs::resolve_archs(recipe, ToolkitRelease::of(&toolkit.version), &mut findings);
    let cudnn = libraries::resolve_cudnn(recipe, &toolkit, &mut findings);
    findings.extend(libraries::check_nccl(recipe, &toolkit));
    findings.extend(packages::check_packages(recipe, &toolkit));
    let toolkits = [&[toolkit], others].concat();
    (
        Stack {
            os: recipe.os,
            arch: recipe.arch,
            toolkits,
            cudnn,
            python: None,
            frameworks: Vec::new(),
            jit: Default::default(),
            archs,
        },
        findings,
    )
}

fn error_count(findings: &[Finding]) -> usize {
    findings.iter().filter(|finding| finding.is_error()).count()
}
