//! Whether two frameworks can share one Python environment, where NVIDIA's wheels exist only once.

use pep440_rs::VersionSpecifiers;

use super::builds::Offer;
use crate::model::facts::FrameworkBuild;

pub enum Clash {
    Cuda,
    Cudnn,
    Nccl,
    Triton,
}

pub fn clash(a: &Offer, b: &Offer) -> Option<Clash> {
    match (a.build, b.build) {
        (a, b) if triton_crashes(a, b) || triton_crashes(b, a) => Some(Clash::Triton),
        _ if a.uses_toolkit || b.uses_toolkit => None,
        (a, b) if a.cuda.major() != b.cuda.major() => Some(Clash::Cuda),
        (a, b) if !overlap(&a.nccl, &b.nccl) => Some(Clash::Nccl),
        (a, b) if !overlap(&a.cudnn, &b.cudnn) => Some(Clash::Cudnn),
        _ => None,
    }
}

fn triton_crashes(torch: &FrameworkBuild, tensorflow: &FrameworkBuild) -> bool {
    torch.triton.as_ref().zip(tensorflow.crashing_triton.as_ref()).is_some_and(|(own, first)| own >= first)
}

/// Two ranges that overlap share the higher of their lower bounds, which sort first.
fn overlap(x: &VersionSpecifiers, y: &VersionSpecifiers) -> bool {
    let (Some(a), Some(b)) = (x.first(), y.first()) else { return true };
    if a.version() < b.version() { x.contains(b.version()) } else { y.contains(a.version()) }
}

/// The clash in words.
pub fn conflict(a: &Offer, b: &Offer) -> Option<String> {
    let (clash, a, b) = (clash(a, b)?, a.build, b.build);
    Some(match clash {
        Clash::Cuda => {
            let (x, y) = (a.cuda.major(), b.cuda.major());
            format!("{a} brings CUDA {x} and {b} CUDA {y}, whose wheels overwrite each other")
        }
        Clash::Cudnn => format!("{a} needs cuDNN {} and {b} needs {}", a.cudnn, b.cudnn),
        Clash::Nccl => format!("{a} needs NCCL {} and {b} needs {}", a.nccl, b.nccl),
        Clash::Triton => {
            let (torch, tensorflow) = if a.triton.is_some() { (a, b) } else { (b, a) };
            format!("{torch} needs a triton whose import crashes Python beside {tensorflow}")
        }
    })
}

/// The first build of each list such that all of them share, going back on a choice that leaves none.
pub fn first_that_share(lists: &[Vec<Offer>]) -> Option<Vec<Offer>> {
    let Some((first, rest)) = lists.split_first() else { return Some(Vec::new()) };
    first.iter().find_map(|pick| {
        let beside = |list: &Vec<Offer>| {
            let left: Vec<_> = list.iter().filter(|other| clash(pick, other).is_none()).copied().collect();
            (!left.is_empty()).then_some(left)
        };
        let rest = rest.iter().map(beside).collect::<Option<Vec<_>>>()?;
        Some([vec![*pick], first_that_share(&rest)?].concat())
    })
}
