//! Each stage on its own, and against the image that copies from it.

use super::Stack;
use crate::model::{Cause, Finding, Severity};
use crate::recipe::{CopyOrigin, Recipe, Step};

/// `known` is what has been found of the recipe itself, and holds for the stages that inherit it.
pub fn judge(recipe: &Recipe, stack: &Stack, known: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, stage) in recipe.each_stage() {
        let verdict = super::check(&stage);
        let is_new = |it: &Finding| it.severity < Severity::Note && known.iter().all(|old| old.message != it.message);
        // A stage never has a GPU, so its variables may hide the cards.
        let own = verdict.findings.into_iter().filter(|it| it.cause != Cause::GpuHidden);
        findings.extend(own.filter(is_new).map(|it| Finding {
            message: format!("in the stage `{name}`, {}", it.message),
            set: it.set.iter().map(|key| format!("stages.{name}.{key}")).collect(),
            ..it
        }));
        let copy = recipe.steps.iter().find_map(|step| match step {
            Step::CopyFrom { from: CopyOrigin::Stage(from), place, .. } if from == name => Some(place),
            _ => None,
        });
        let Some(place) = copy.filter(|_| stage.cuda.profile.has_nvcc()) else { continue };
        let theirs = verdict.stack.toolkit().version.major();
        // Versions that are left open follow the image's in the lock.
        let is_stated = stage.cuda.toolkits[0].version.version().is_some();
        if is_stated && stack.toolkits.iter().all(|toolkit| toolkit.version.major() != theirs) {
            let message = format!("the stage `{name}` compiles against CUDA {theirs}, whose libraries the image lacks");
            let finding = Finding::warning(Cause::CudaLibraryMissing, message);
            findings.push(finding.fix("give both one CUDA major, or link statically").at(place.clone()));
        }
        if stage.os.glibc > recipe.os.glibc {
            let (theirs, ours) = (&stage.os.glibc, &recipe.os.glibc);
            let message = format!("the stage `{name}` compiles against glibc {theirs}, and the image has {ours}");
            findings.push(Finding::warning(Cause::GlibcTooOld, message).fix("give both one `os`").at(place.clone()));
        }
    }
    findings
}
