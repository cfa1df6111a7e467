//! Chooses a stack for a recipe and judges it. This is pure: no network, no Docker, no files.
//!
//! An error is something known to fail. What is unsupported, or newer than the tables, is a warning.

mod builds;
mod change;
mod companions;
mod extensions;
mod frameworks;
mod habits;
mod inference;
mod kernels;
mod libraries;
mod newest;
mod packages;
mod repair;
mod sharing;
mod stack;
mod stages;
mod targets;
#[cfg(test)]
mod tests;
mod toolkit;
mod unlisted;
pub mod variables;

use std::collections::BTreeMap;

pub use builds::is_pin;
pub use habits::refused_variables;
pub use libraries::can_share_cudnn;
pub use packages::named_cuda_major;
pub use stack::{ResolvedCudnn, ResolvedFramework, ResolvedPython, Stack, Toolkit};

use crate::model::facts::{FrameworkBuild, ToolkitRelease};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Finding, Severity};
use crate::recipe::Recipe;
use frameworks::Chooser;
use newest::{Score, newest_that_fits};
use toolkit::Candidate;

/// The rules that need no recipe, for judging a setup that exists.
pub mod rules {
    pub use super::kernels::against_target as build_against_target;
    pub use super::targets::{Setting, card as toolkit_against_card, driver_against_card, floor, oldest_card};
    pub use super::toolkit::{against_gcc, against_glibc};
}

pub struct Verdict {
    /// The nearest that could be chosen, even when it cannot work.
    pub stack: Stack,
    /// Errors first.
    pub findings: Vec<Finding>,
}

impl Verdict {
    pub fn is_possible(&self) -> bool {
        errors(&self.findings) == 0
    }
}

/// For each toolkit of the recipe, the releases that its source really has, where that is known.
pub type AvailableToolkits = [Option<Vec<CudaVersion>>];

/// Judges by the tables alone.
pub fn check(recipe: &Recipe) -> Verdict {
    check_among(recipe, &[])
}

/// Each refusal comes with a change that has been tried and passes.
pub fn check_among(recipe: &Recipe, offered: &AvailableToolkits) -> Verdict {
    let mut verdict = judge(recipe, offered);
    if !verdict.is_possible() {
        repair::suggest(recipe, offered, &mut verdict);
    }
    // These have fixes of their own, and no choice of versions depends on them.
    if verdict.is_possible() {
        verdict.findings.extend(inference::tensorrt(recipe, verdict.stack.toolkit()));
        verdict.findings.extend(extensions::judge(recipe, &verdict.stack));
    }
    let of_stages = stages::judge(recipe, &verdict.stack, &verdict.findings);
    verdict.findings.extend(of_stages);
    verdict.findings.extend(recipe.notes.iter().cloned());
    verdict.findings.sort_by_key(|finding| finding.severity);
    if recipe.as_is {
        verdict.findings.iter_mut().for_each(|finding| finding.severity = finding.severity.max(Severity::Warning));
    }
    verdict
}

/// Whether the recipe's targets run the cubins of this CUDA.
pub fn toolkit_runs(recipe: &Recipe, cuda: &CudaVersion) -> bool {
    errors(&targets::against_themselves(recipe)) == 0
        && targets::can_run(recipe, cuda)
        && !recipe.cards().any(|gpu| targets::predates(cuda, gpu.sm))
}

/// Whether a build of a framework runs on the recipe's OS, architecture and targets.
pub fn build_runs(recipe: &Recipe, build: &FrameworkBuild) -> bool {
    builds::suits_os(recipe, build) && builds::suits_arch(recipe, build) && kernels::runs_on_targets(recipe, build)
}

/// Whether [`judge`] finds no error. It is much quicker, since it explains nothing.
fn passes_among(recipe: &Recipe, offered: &AvailableToolkits) -> bool {
    if errors(&targets::against_themselves(recipe)) > 0 {
        return false;
    }
    let mut by_major = BTreeMap::new();
    let mut any_works = |candidates: &[Candidate], others: &[Toolkit]| {
        candidates.iter().filter(|candidate| targets::can_run(recipe, &candidate.version)).any(|candidate| {
            let major = candidate.version.major();
            if by_major.get(&major) == Some(&false) || errors(&toolkit::judge(recipe, 0, candidate).1) > 0 {
                return false;
            }
            let (stack, findings) = around(recipe, candidate, others);
            // What stands against cuDNN stands against the toolkit's whole major.
            let of_cudnn = |it: &Finding| matches!(it.cause, Cause::CudnnVersionMismatch | Cause::GpuTooOldForCudnn);
            if findings.iter().any(|finding| finding.is_error() && of_cudnn(finding)) {
                by_major.insert(major, false);
            }
            errors(&findings) == 0
                && *by_major.entry(major).or_insert_with(|| Chooser::new(recipe, &stack).can_choose())
        })
    };
    // Choosing the other toolkits is the costly part, and they can only take choices away from the default one.
    if recipe.cuda.toolkits.len() > 1 && !any_works(&toolkit::candidates(recipe, 0, offered, &[]), &[]) {
        return false;
    }
    let (others, candidates, findings) = apart_from_default(recipe, offered);
    errors(&findings) == 0 && any_works(&candidates, &others)
}

fn judge(recipe: &Recipe, offered: &AvailableToolkits) -> Verdict {
    let (others, candidates, more) = apart_from_default(recipe, offered);
    // What counts against the frameworks depends on the toolkit's major alone.
    let mut by_major = BTreeMap::new();
    let score = |candidate: &Candidate| {
        let (stack, findings) = around(recipe, candidate, &others);
        let of_frameworks = || Score::of(&Chooser::new(recipe, &stack).choose().2);
        Score::of(&findings) + *by_major.entry(candidate.version.major()).or_insert_with(of_frameworks)
    };
    let (stack, mut findings) = newest_that_fits("CUDA", &candidates, score, |candidate| {
        let (stack, findings) = around(recipe, candidate, &others);
        let (python, frameworks, more) = Chooser::new(recipe, &stack).choose();
        (Stack { python, frameworks, ..stack }, [findings, more].concat())
    });
    findings.extend(targets::against_themselves(recipe).into_iter().chain(more));
    if errors(&findings) > 0 {
        // What held back a stack that cannot work is beside the point.
        findings.retain(|it| it.severity != Severity::Note || it.cause == Cause::NothingFits);
        findings.retain(|it| it.cause != Cause::FrameworkToolkitMismatch);
    }
    findings.sort_by_key(|finding| finding.severity);
    Verdict { stack, findings }
}

/// The other toolkits, the candidates that they leave for the default one, and what holds whichever that is,
/// the targets aside.
fn apart_from_default(recipe: &Recipe, offered: &AvailableToolkits) -> (Vec<Toolkit>, Vec<Candidate>, Vec<Finding>) {
    let named = recipe.cuda.toolkits.iter().filter_map(|toolkit| toolkit.version.version());
    let mut taken: Vec<_> = named.map(CudaVersion::series).collect();
    let (mut others, mut findings) = (Vec::new(), Vec::new());
    for position in 1..recipe.cuda.toolkits.len() {
        let judge = |candidate: &Candidate| {
            let (toolkit, mut findings) = toolkit::judge(recipe, position, candidate);
            findings.extend(toolkit::twin(recipe, position, &toolkit, &others));
            if errors(&findings) > 0 {
                return (toolkit, findings);
            }
            // One toolkit that a machine cannot run still leaves it the default one.
            let on_targets = targets::against_toolkit(recipe, &toolkit.version).into_iter();
            findings.extend(on_targets.map(|it| Finding { severity: it.severity.max(Severity::Warning), ..it }));
            (toolkit, findings)
        };
        let candidates = toolkit::candidates(recipe, position, offered, &taken);
        let (toolkit, more) = newest_that_fits("CUDA", &candidates, |it| Score::of(&judge(it).1), judge);
        taken.push(toolkit.version.series());
        others.push(toolkit);
        findings.extend(more);
    }
    findings.extend(habits::judge(recipe));
    (others, toolkit::candidates(recipe, 0, offered, &taken), findings)
}

/// The stack around one default toolkit, as far as Python.
fn around(recipe: &Recipe, candidate: &Candidate, others: &[Toolkit]) -> (Stack, Vec<Finding>) {
    let (toolkit, mut findings) = toolkit::judge(recipe, 0, candidate);
    findings.extend(toolkit::twin(recipe, 0, &toolkit, others));
    findings.extend(targets::against_toolkit(recipe, &toolkit.version));
    let archs = targets::archs(recipe, ToolkitRelease::of(&toolkit.version), &mut findings);
    let cudnn = libraries::cudnn(recipe, &toolkit, &mut findings);
    findings.extend(libraries::nccl(recipe, &toolkit));
    findings.extend(packages::judge(recipe, &toolkit));
    let toolkits = [&[toolkit], others].concat();
    (Stack { os: recipe.os, arch: recipe.arch, toolkits, cudnn, python: None, frameworks: Vec::new(), archs }, findings)
}

fn errors(findings: &[Finding]) -> usize {
    findings.iter().filter(|finding| finding.is_error()).count()
}
