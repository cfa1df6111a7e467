//! Checks each build stage by itself, and against the image that copies from it.
//!
//! A stage is a helper image that the main image copies files from. The stack is the set of
//! versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks.
//!
//! A profile says how much of the toolkit is installed.

use super::Stack;
use crate::model::{Cause, Finding, Severity};
use crate::recipe::{CopyOrigin, Recipe, Step};

/// Checks the recipe's stages. Stages inherit from the recipe, so a finding that is already in
/// `image_findings` is not repeated.
pub fn check_stages(recipe: &Recipe, stack: &Stack, image_findings: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, stage) in recipe.stage_recipes() {
        let verdict = super::check(&stage);
        // `Severity` sorts errors first, so this keeps errors and warnings.
        let is_new = |finding: &Finding| {
            finding.severity < Severity::Note
                && image_findings
                    .iter()
                    .all(|old| old.message != finding.message)
        };
        // A stage never runs with a GPU, so a variable that hides the GPUs does no harm there.
        let stage_findings = verdict
            .findings
            .into_iter()
            .filter(|finding| finding.cause != Cause::GpuHidden);
        findings.extend(stage_findings.filter(is_new).map(|finding| {
            Finding {
                message: format!("in the stage `{name}`, {}", finding.message),
                suggested_overrides: finding
                    .suggested_overrides
                    .iter()
                    .map(|assignment| format!("stages.{name}.{assignment}"))
                    .collect(),
                ..finding
            }
        }));

        let copy_step_span = recipe.steps.iter().find_map(|step| match step {
            Step::CopyFrom {
                from: CopyOrigin::Stage(from),
                span,
                ..
            } if from == name => Some(span),
            _ => None,
        });
        let Some(span) = copy_step_span else { continue };
        // The remaining checks are about code that the stage compiles with nvcc.
        if !stage.cuda.profile.has_nvcc() {
            continue;
        }
        let stage_cuda_major = verdict.stack.toolkit().version.major();
        // A stage that states no CUDA version is locked to the image's version, so it cannot
        // differ.
        let stage_states_version = stage.cuda.toolkits[0].version.version().is_some();
        if stage_states_version
            && stack
                .toolkits
                .iter()
                .all(|toolkit| toolkit.version.major() != stage_cuda_major)
        {
            let message = format!(
                "the stage `{name}` compiles against CUDA {stage_cuda_major}, \
                 whose libraries the image lacks"
            );
            let finding = Finding::warning(Cause::CudaLibraryMissing, message);
            findings.push(
                finding
                    .with_fix(
                        "give the stage and the image the same CUDA major version, \
                         or link statically",
                    )
                    .with_span(span.clone()),
            );
        }
        if stage.os.glibc > recipe.os.glibc {
            let stage_glibc = &stage.os.glibc;
            let image_glibc = &recipe.os.glibc;
            let message = format!(
                "the stage `{name}` compiles against glibc {stage_glibc}, \
                 and the image has {image_glibc}"
            );
            findings.push(
                Finding::warning(Cause::GlibcTooOld, message)
                    .with_fix("give the stage and the image the same `os`")
                    .with_span(span.clone()),
            );
        }
    }
    findings
}
