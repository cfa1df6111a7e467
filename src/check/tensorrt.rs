//! Checks TensorRT against the image's CUDA, its cuDNN and the target GPUs.

use super::Toolkit;
use crate::model::facts::Sm;
use crate::model::version::TensorrtVersion;
use crate::model::{Cause, Finding, join_words};
use crate::recipe::Recipe;

/// Checks the requested TensorRT version. The limits come from TensorRT's release notes and support
/// matrices.
pub fn check_tensorrt(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    let requested = recipe.tensorrt.as_ref()?.version();
    let cuda = toolkit.version.major();
    let release = TensorrtVersion::new;
    let is_before =
        |first: &[u32]| requested.is_some_and(|version| version.is_below(&release(first)));
    let first: &[u32] = if cuda > 12 { &[10, 13] } else { &[8, 6] };
    let name = requested.map_or("the newest TensorRT".into(), |version| {
        format!("TensorRT {version}")
    });
    let too_old = recipe.gpus().find_map(|gpu| {
        let (dropped_by, last): (&[u32], _) = if gpu.sm < Sm(70) {
            (&[10], [8, 6])
        } else {
            (&[10, 5], [10, 4])
        };
        (gpu.sm < Sm(75) && !is_before(dropped_by)).then_some((gpu, last))
    });
    let too_new = recipe
        .gpus()
        .find(|gpu| gpu.sm >= Sm(100) && is_before(&[10, 8]));
    let cudnn = recipe
        .cudnn
        .as_ref()
        .and_then(|cudnn| cudnn.version.version())
        .map(|version| version.major());
    let lacks_cudnn = |version: Option<&TensorrtVersion>| {
        version.is_some_and(|version| version.major() < 9) && cudnn != Some(8)
    };

    let (message, version) = if cuda > 11 && is_before(first) {
        (format!("{name} predates CUDA {cuda}"), release(&[10]))
    } else if let Some((gpu, last)) = too_old {
        (format!("{name} has dropped {gpu}"), release(&last))
    } else if let Some(gpu) = too_new {
        (format!("{name} predates {gpu}"), release(&[10]))
    } else if lacks_cudnn(requested) {
        (format!("{name} needs cuDNN 8"), requested?.clone())
    } else {
        return None;
    };

    let mut fix = Vec::new();
    let mut set = Vec::new();
    if requested != Some(&version) {
        fix.push(format!("`tensorrt: {version}`"));
        set.push(format!("tensorrt={version}"));
    }
    if lacks_cudnn(Some(&version)) {
        fix.push("`cudnn: 8`".into());
        set.push("cudnn.version=8".into());
    }
    let finding = Finding::error(Cause::TensorrtVersionMismatch, message)
        .with_fix(format!("set {}", join_words(fix, "and")));
    Some(Finding {
        set,
        ..finding.with_span(recipe.span_of("tensorrt"))
    })
}
