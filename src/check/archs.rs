//! Chooses and checks the GPU architectures that extensions are compiled for.

use std::collections::BTreeSet;

use crate::model::facts::{CodeArch, Gpu, ToolkitRelease};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Finding};
use crate::recipe::Recipe;

/// Returns the architectures that extensions are compiled for, and adds any problems with them to
/// `findings`.
///
/// They are the recipe's `archs`, or else the nearest one to each target GPU that nvcc supports.
pub fn resolve_archs(
    recipe: &Recipe,
    release: Option<&ToolkitRelease>,
    findings: &mut Vec<Finding>,
) -> Vec<CodeArch> {
    if recipe.archs.is_empty() {
        let nearest = |gpu: &Gpu| {
            let known = release
                .and_then(|release| release.sm_list.iter().filter(|sm| **sm <= gpu.sm).max());
            let sm = known.copied().unwrap_or(gpu.sm);
            CodeArch {
                sm,
                suffix: None,
                ptx: !sm.cubin_runs_on(gpu.sm),
            }
        };
        return BTreeSet::from_iter(recipe.gpus().map(nearest))
            .into_iter()
            .collect();
    }

    let mut errors = Vec::new();
    if let Some(release) = release
        && recipe.cuda.profile.has_nvcc()
    {
        for arch in &recipe.archs {
            let first = CudaVersion::new(match arch.suffix {
                Some('f') => &[12, 9],
                Some(_) => &[12, 0],
                None => &[0],
            });
            if !release.sm_list.contains(&arch.sm) || release.cuda < first {
                let cause = if arch.sm < release.sm_min {
                    Cause::GpuTooOldForToolkit
                } else {
                    Cause::GpuTooNewForToolkit
                };
                errors.push(Finding::error(
                    cause,
                    format!("nvcc {} cannot compile for {arch}", release.cuda.series()),
                ));
            }
        }
    }
    for gpu in recipe
        .gpus()
        .filter(|gpu| !recipe.archs.iter().any(|arch| arch.runs_on(gpu.sm)))
    {
        errors.push(Finding::error(
            Cause::NoKernelImage,
            format!("no code compiled for `archs` runs on {gpu}"),
        ));
    }
    findings.extend(
        errors
            .into_iter()
            .map(|finding| finding.with_span(recipe.span_of("archs"))),
    );
    recipe.archs.clone()
}
