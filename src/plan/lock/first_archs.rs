//! Derives the GPU architectures to compile for when a lock file was written by cudabox 0.1.0,
//! which did not record them.

use std::collections::BTreeSet;

use crate::model::facts::{CodeArch, Sm};
use crate::model::version::CudaVersion;
use crate::recipe::Recipe;

/// The compute capabilities that nvcc supported according to cudabox 0.1.0. Each entry is a CUDA
/// major version, its first and last minor version, and the capabilities (`86` means sm_86). This
/// is part of the lock format, so corrections to the current table must not be applied here.
const CAPABILITIES: [(u32, [u32; 2], &str); 9] = [
    (11, [0, 0], "35 37 50 52 53 60 61 62 70 72 75 80"),
    (11, [1, 3], "35 37 50 52 53 60 61 62 70 72 75 80 86"),
    (11, [4, 7], "35 37 50 52 53 60 61 62 70 72 75 80 86 87"),
    (
        11,
        [8, 8],
        "35 37 50 52 53 60 61 62 70 72 75 80 86 87 89 90",
    ),
    (12, [0, 6], "50 52 53 60 61 62 70 72 75 80 86 87 89 90"),
    (
        12,
        [8, 8],
        "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 120",
    ),
    (
        12,
        [9, 9],
        "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 103 120 121",
    ),
    (13, [0, 3], "75 80 86 87 88 89 90 100 103 110 120 121"),
    (13, [4, 5], "75 80 86 87 88 89 90 100 103 107 110 120 121"),
];

/// Returns an architecture for each GPU that the recipe targets: the newest supported one that is
/// not newer than the GPU. For example, an sm_89 GPU gets sm_87 with CUDA 11.7. If there is none,
/// the GPU's own is used.
pub fn for_target_gpus(recipe: &Recipe, cuda: &CudaVersion) -> Vec<CodeArch> {
    let table_entry = CAPABILITIES.iter().find(|(major, [first, last], _)| {
        cuda.major() == *major && (*first..=*last).contains(&cuda.minor())
    });
    let supported = Vec::from_iter(
        table_entry
            .iter()
            .flat_map(|(.., list)| list.split(' '))
            .filter_map(|number| number.parse().ok().map(Sm)),
    );
    let nearest = |target: Sm| {
        let sm = supported
            .iter()
            .copied()
            .rfind(|sm| *sm <= target)
            .unwrap_or(target);
        CodeArch {
            sm,
            suffix: None,
            // If the compiled code cannot run on the GPU, PTX lets the driver compile it.
            ptx: !sm.cubin_runs_on(target),
        }
    };
    BTreeSet::from_iter(recipe.gpus().map(|gpu| nearest(gpu.sm)))
        .into_iter()
        .collect()
}
