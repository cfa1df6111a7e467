//! Checks whether frameworks can share one Python environment, which holds only one version of each
//! of NVIDIA's wheels.

use pep440_rs::VersionSpecifiers;

use super::builds::BuildCandidate;
use crate::model::facts::FrameworkBuild;

/// The dependency on which two framework builds disagree.
pub enum DependencyConflict {
    Cuda,
    Cudnn,
    Nccl,
    Triton,
}

/// Returns the dependency that keeps two builds out of one environment, if any.
pub fn find_conflict(a: &BuildCandidate, b: &BuildCandidate) -> Option<DependencyConflict> {
    let first = a.build;
    let second = b.build;
    if triton_crashes(first, second) || triton_crashes(second, first) {
        Some(DependencyConflict::Triton)
    } else if a.uses_toolkit || b.uses_toolkit {
        None
    } else if first.cuda.major() != second.cuda.major() {
        Some(DependencyConflict::Cuda)
    } else if !overlap(&first.nccl, &second.nccl) {
        Some(DependencyConflict::Nccl)
    } else if !overlap(&first.cudnn, &second.cudnn) {
        Some(DependencyConflict::Cudnn)
    } else {
        None
    }
}

fn triton_crashes(torch: &FrameworkBuild, tensorflow: &FrameworkBuild) -> bool {
    torch
        .triton
        .as_ref()
        .zip(tensorflow.crashing_triton.as_ref())
        .is_some_and(|(required, first_crashing)| required >= first_crashing)
}

/// Returns whether two ranges overlap. If they do, both contain the higher of their lower bounds,
/// and a lower bound is always the first specifier.
fn overlap(x: &VersionSpecifiers, y: &VersionSpecifiers) -> bool {
    let (Some(a), Some(b)) = (x.first(), y.first()) else {
        return true;
    };
    if a.version() < b.version() {
        x.contains(b.version())
    } else {
        y.contains(a.version())
    }
}

/// Explains why two builds cannot share an environment, if they cannot.
pub fn describe_conflict(a: &BuildCandidate, b: &BuildCandidate) -> Option<String> {
    let dependency = find_conflict(a, b)?;
    let a = a.build;
    let b = b.build;
    Some(match dependency {
        DependencyConflict::Cuda => {
            let x = a.cuda.major();
            let y = b.cuda.major();
            format!("{a} brings CUDA {x} and {b} CUDA {y}, whose wheels overwrite each other")
        }
        DependencyConflict::Cudnn => {
            format!("{a} needs cuDNN {} and {b} needs {}", a.cudnn, b.cudnn)
        }
        DependencyConflict::Nccl => format!("{a} needs NCCL {} and {b} needs {}", a.nccl, b.nccl),
        DependencyConflict::Triton => {
            let (torch, tensorflow) = if a.triton.is_some() { (a, b) } else { (b, a) };
            format!("{torch} needs a triton whose import crashes Python beside {tensorflow}")
        }
    })
}

/// Picks the first build of each list such that none conflict. It backtracks when a pick leaves
/// another list empty.
pub fn first_compatible_set(lists: &[Vec<BuildCandidate>]) -> Option<Vec<BuildCandidate>> {
    let Some((first, rest)) = lists.split_first() else {
        return Some(Vec::new());
    };
    first.iter().find_map(|pick| {
        let compatible_with_pick = |list: &Vec<BuildCandidate>| {
            let remaining: Vec<_> = list
                .iter()
                .filter(|other| find_conflict(pick, other).is_none())
                .copied()
                .collect();
            (!remaining.is_empty()).then_some(remaining)
        };
        let rest = rest
            .iter()
            .map(compatible_with_pick)
            .collect::<Option<Vec<_>>>()?;
        Some([vec![*pick], first_compatible_set(&rest)?].concat())
    })
}
