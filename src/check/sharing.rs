//! Checks whether frameworks can share one Python environment, which can contain only one version
//! of each of NVIDIA's wheels.
//!
//! A build is one release of a framework for one CUDA version, such as torch 2.9.1 for CUDA 12.8.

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
pub fn find_conflict(left: &BuildCandidate, right: &BuildCandidate) -> Option<DependencyConflict> {
    let left_build = left.build;
    let right_build = right.build;
    if triton_crashes(left_build, right_build) || triton_crashes(right_build, left_build) {
        Some(DependencyConflict::Triton)
    } else if left.uses_toolkit || right.uses_toolkit {
        // A build that loads the image's toolkit installs none of NVIDIA's wheels.
        None
    } else if left_build.cuda.major() != right_build.cuda.major() {
        Some(DependencyConflict::Cuda)
    } else if !overlap(&left_build.nccl, &right_build.nccl) {
        Some(DependencyConflict::Nccl)
    } else if !overlap(&left_build.cudnn, &right_build.cudnn) {
        Some(DependencyConflict::Cudnn)
    } else {
        None
    }
}

/// Returns whether the triton that `torch` requires crashes Python beside `tensorflow`. It is false
/// for builds of other frameworks.
fn triton_crashes(torch: &FrameworkBuild, tensorflow: &FrameworkBuild) -> bool {
    torch
        .triton
        .as_ref()
        .zip(tensorflow.crashing_triton.as_ref())
        .is_some_and(|(required, first_crashing)| required >= first_crashing)
}

/// Returns whether two version ranges overlap, by testing the higher of the two lower bounds
/// against the other range. Each range's first specifier must be its lower bound.
fn overlap(left: &VersionSpecifiers, right: &VersionSpecifiers) -> bool {
    let (Some(left_lower), Some(right_lower)) = (left.first(), right.first()) else {
        return true;
    };
    if left_lower.version() < right_lower.version() {
        left.contains(right_lower.version())
    } else {
        right.contains(left_lower.version())
    }
}

/// Explains why two builds cannot share an environment, if they cannot.
pub fn describe_conflict(left: &BuildCandidate, right: &BuildCandidate) -> Option<String> {
    let dependency = find_conflict(left, right)?;
    let left = left.build;
    let right = right.build;
    Some(match dependency {
        DependencyConflict::Cuda => {
            let left_major = left.cuda.major();
            let right_major = right.cuda.major();
            format!(
                "{left} brings CUDA {left_major} and {right} CUDA {right_major}, whose wheels overwrite each other"
            )
        }
        DependencyConflict::Cudnn => {
            format!(
                "{left} needs cuDNN {} and {right} needs {}",
                left.cudnn, right.cudnn
            )
        }
        DependencyConflict::Nccl => format!(
            "{left} needs NCCL {} and {right} needs {}",
            left.nccl, right.nccl
        ),
        DependencyConflict::Triton => {
            let (torch, tensorflow) = if left.triton.is_some() {
                (left, right)
            } else {
                (right, left)
            };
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
