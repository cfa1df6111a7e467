//! TensorRT and onnxruntime, which load the image's own CUDA.

use pep440_rs::{Version, VersionSpecifiers};

use super::Toolkit;
use crate::model::facts::{CudaUser, Framework, Sm};
use crate::model::version::TensorrtVersion;
use crate::model::{Cause, Finding, listed};
use crate::recipe::{Profile, Recipe};

/// From TensorRT's release notes and support matrices.
pub fn tensorrt(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    let (wanted, cuda, release) = (recipe.tensorrt.as_ref()?.version(), toolkit.version.major(), TensorrtVersion::new);
    let is_before = |first: &[u32]| wanted.is_some_and(|it| it.is_below(&release(first)));
    let first: &[u32] = if cuda > 12 { &[10, 13] } else { &[8, 6] };
    let name = wanted.map_or("the newest TensorRT".into(), |version| format!("TensorRT {version}"));
    let too_old = recipe.cards().find_map(|gpu| {
        let (dropped_by, last): (&[u32], _) = if gpu.sm < Sm(70) { (&[10], [8, 6]) } else { (&[10, 5], [10, 4]) };
        (gpu.sm < Sm(75) && !is_before(dropped_by)).then_some((gpu, last))
    });
    let too_new = recipe.cards().find(|gpu| gpu.sm >= Sm(100) && is_before(&[10, 8]));
    let cudnn = recipe.cudnn.as_ref().and_then(|it| it.version.version()).map(|it| it.major());
    let lacks_cudnn = |version: Option<&TensorrtVersion>| version.is_some_and(|it| it.major() < 9) && cudnn != Some(8);
    let (message, version) = match (too_old, too_new) {
        _ if cuda > 11 && is_before(first) => (format!("{name} predates CUDA {cuda}"), release(&[10])),
        (Some((gpu, last)), _) => (format!("{name} has dropped {gpu}"), release(&last)),
        (_, Some(gpu)) => (format!("{name} predates {gpu}"), release(&[10])),
        _ if lacks_cudnn(wanted) => (format!("{name} needs cuDNN 8"), wanted?.clone()),
        _ => return None,
    };
    let (mut fix, mut set) = (Vec::new(), Vec::new());
    if wanted != Some(&version) {
        fix.push(format!("`tensorrt: {version}`"));
        set.push(format!("tensorrt={version}"));
    }
    if lacks_cudnn(Some(&version)) {
        fix.push("`cudnn: 8`".into());
        set.push("cudnn.version=8".into());
    }
    let finding = Finding::error(Cause::TensorrtVersionMismatch, message).fix(format!("set {}", listed(fix, "and")));
    Some(Finding { set, ..finding.at(recipe.place("tensorrt")) })
}

/// The releases of `onnxruntime-gpu` that the default index has for a CUDA major, or for the nearest that is known.
pub fn onnxruntime_for(cuda: u32) -> VersionSpecifiers {
    let nearest = CudaUser::rows("onnxruntime-gpu").min_by_key(|row| row.cuda.abs_diff(cuda));
    nearest.expect("the table has rows").versions.clone()
}

pub fn onnxruntime(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    let (wanted, cuda) = (&recipe.frameworks[&Framework::Onnxruntime].version, toolkit.version.major());
    let (built, cudnn) = (onnxruntime_for(cuda), if cuda > 11 { 9 } else { 8 });
    let mut releases = (0..100).flat_map(|minor| (0..5).map(move |patch| Version::new([1, minor, patch])));
    let own = recipe.cudnn.as_ref().map(|it| it.version.version().map_or(9, |version| version.major()));
    let (cause, message) = match own {
        _ if recipe.cuda.profile == Profile::Compiler => {
            (Cause::CudaLibraryMissing, "onnxruntime needs CUDA's libraries, which `profile: compiler` lacks".into())
        }
        _ if !releases.any(|it| wanted.contains(&it) && built.contains(&it)) => {
            (Cause::CudaLibraryMissing, format!("onnxruntime{wanted} is not for CUDA {cuda}, which takes {built}"))
        }
        None => (Cause::CudnnMissing, format!("onnxruntime needs cuDNN {cudnn}, and the recipe has none")),
        Some(own) if own != cudnn => {
            (Cause::CudnnVersionMismatch, format!("onnxruntime for CUDA {cuda} needs cuDNN {cudnn}, not {own}"))
        }
        Some(_) => return None,
    };
    Some(Finding::error(cause, message))
}
