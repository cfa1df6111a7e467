//! Chooses and checks the GPU architectures that extensions are compiled for.
//!
//! An extension is a Python package that is built from source, such as a PyTorch CUDA extension. A
//! target is a machine (a GPU and a driver) that the image must run on.

use std::collections::BTreeSet;

use crate::model::facts::{CodeArch, Gpu, ToolkitRelease};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Finding};
use crate::recipe::Recipe;

/// Returns the architectures that extensions are compiled for, and adds any problems to `findings`.
/// `release` is `None` if cudabox has no data on the toolkit's version.
///
/// The recipe's `archs` are used if it has any. Otherwise each target GPU gets the newest
/// architecture that nvcc supports and that is not newer than the GPU.
pub fn resolve_archs(
    recipe: &Recipe,
    release: Option<&ToolkitRelease>,
    findings: &mut Vec<Finding>,
) -> Vec<CodeArch> {
    if recipe.archs.is_empty() {
        // `sm_list` has the compute capabilities that this nvcc can compile for. PTX is added if
        // native code for the chosen one does not run on the GPU.
        let nearest_supported_arch = |gpu: &Gpu| {
            let newest_supported_sm = release
                .and_then(|release| release.sm_list.iter().filter(|sm| **sm <= gpu.sm).max());
            let sm = newest_supported_sm.copied().unwrap_or(gpu.sm);
            CodeArch {
                sm,
                suffix: None,
                ptx: !sm.cubin_runs_on(gpu.sm),
            }
        };
        return BTreeSet::from_iter(recipe.gpus().map(nearest_supported_arch))
            .into_iter()
            .collect();
    }

    let mut errors = Vec::new();
    // The profile says how much of the toolkit is installed. `runtime` has no nvcc.
    if let Some(release) = release
        && recipe.cuda.profile.has_nvcc()
    {
        for arch in &recipe.archs {
            // Family targets such as `sm_100f` need CUDA 12.9, and targets such as `sm_90a` need
            // 12.0.
            let first_cuda_with_suffix = CudaVersion::new(match arch.suffix {
                Some('f') => &[12, 9],
                Some(_) => &[12, 0],
                None => &[0],
            });
            if !release.sm_list.contains(&arch.sm) || release.cuda < first_cuda_with_suffix {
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
