//! Checks each build stage by itself, and against the image that copies from it.

use super::Stack;
use crate::model::{Cause, Finding, Severity};
use crate::recipe::{CopyOrigin, Recipe, Step};

/// Checks the recipe's stages. `known` holds the findings about the recipe itself, which are not
/// repeated for the stages that inherit them.
pub fn check_stages(recipe: &Recipe, stack: &Stack, known: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, stage) in recipe.stage_recipes() {
        let verdict = super::check(&stage);
        let is_new = |finding: &Finding| {
            finding.severity < Severity::Note
                && known.iter().all(|old| old.message != finding.message)
        };
        // A stage never has a GPU, so its variables may hide the GPUs.
        let stage_findings = verdict
            .findings
            .into_iter()
            .filter(|finding| finding.cause != Cause::GpuHidden);
        findings.extend(stage_findings.filter(is_new).map(|finding| {
            Finding {
                message: format!("in the stage `{name}`, {}", finding.message),
                set: finding
                    .set
                    .iter()
                    .map(|key| format!("stages.{name}.{key}"))
                    .collect(),
                ..finding
            }
        }));

        let copy = recipe.steps.iter().find_map(|step| match step {
            Step::CopyFrom {
                from: CopyOrigin::Stage(from),
                span,
                ..
            } if from == name => Some(span),
            _ => None,
        });
        let Some(span) = copy else { continue };
        if !stage.cuda.profile.has_nvcc() {
            continue;
        }
        let stage_major = verdict.stack.toolkit().version.major();
        // If the stage leaves its version open, the lock gives it the image's.
        let is_stated = stage.cuda.toolkits[0].version.version().is_some();
        if is_stated
            && stack
                .toolkits
                .iter()
                .all(|toolkit| toolkit.version.major() != stage_major)
        {
            let message = format!(
                "the stage `{name}` compiles against CUDA {stage_major}, \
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
