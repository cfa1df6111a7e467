//! The `archs` of a lock from release 0.1.0, which did not record them.

use std::collections::BTreeSet;

use crate::model::facts::{CodeArch, Sm};
use crate::model::version::CudaVersion;
use crate::recipe::Recipe;

/// What nvcc compiled for according to that release's table, by CUDA's major and range of minors. This is part of the
/// lock's format, and does not follow corrections to the table.
const CAPABILITIES: [(u32, [u32; 2], &str); 9] = [
    (11, [0, 0], "35 37 50 52 53 60 61 62 70 72 75 80"),
    (11, [1, 3], "35 37 50 52 53 60 61 62 70 72 75 80 86"),
    (11, [4, 7], "35 37 50 52 53 60 61 62 70 72 75 80 86 87"),
    (11, [8, 8], "35 37 50 52 53 60 61 62 70 72 75 80 86 87 89 90"),
    (12, [0, 6], "50 52 53 60 61 62 70 72 75 80 86 87 89 90"),
    (12, [8, 8], "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 120"),
    (12, [9, 9], "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 103 120 121"),
    (13, [0, 3], "75 80 86 87 88 89 90 100 103 110 120 121"),
    (13, [4, 5], "75 80 86 87 88 89 90 100 103 107 110 120 121"),
];

/// For each card, the nearest capability below it that nvcc knew, or else its own.
pub fn for_cards(recipe: &Recipe, cuda: &CudaVersion) -> Vec<CodeArch> {
    let row = CAPABILITIES
        .iter()
        .find(|(major, [first, last], _)| cuda.major() == *major && (*first..=*last).contains(&cuda.minor()));
    let known =
        Vec::from_iter(row.iter().flat_map(|(.., list)| list.split(' ')).filter_map(|it| it.parse().ok().map(Sm)));
    let nearest = |card: Sm| {
        let sm = known.iter().copied().rfind(|sm| *sm <= card).unwrap_or(card);
        CodeArch { sm, suffix: None, ptx: !sm.cubin_runs_on(card) }
    };
    BTreeSet::from_iter(recipe.cards().map(|gpu| nearest(gpu.sm))).into_iter().collect()
}
