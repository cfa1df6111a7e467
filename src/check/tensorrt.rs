//! Checks TensorRT against the image's CUDA, its cuDNN and the target GPUs.
//!
//! A target is a machine (a GPU and a driver) that the image must run on.

use super::Toolkit;
use crate::model::facts::Sm;
use crate::model::version::TensorrtVersion;
use crate::model::{Cause, Finding, join_words};
use crate::recipe::Recipe;

/// Checks the requested TensorRT version. The limits come from TensorRT's release notes and support
/// matrices.
pub fn check_tensorrt(recipe: &Recipe, toolkit: &Toolkit) -> Option<Finding> {
    let requested = recipe.tensorrt.as_ref()?.version();
    let cuda_major = toolkit.version.major();
    let release = TensorrtVersion::new;
    let requested_is_before =
        |limit: &[u32]| requested.is_some_and(|version| version.is_below(&release(limit)));
    // The first TensorRT for CUDA 13 is 10.13, and the first for CUDA 12 is 8.6.
    let first_release: &[u32] = if cuda_major > 12 { &[10, 13] } else { &[8, 6] };
    let name = requested.map_or("the newest TensorRT".into(), |version| {
        format!("TensorRT {version}")
    });
    // TensorRT 10 dropped the GPUs before Volta (sm_70), and 10.5 dropped Volta.
    let dropped_gpu = recipe.gpus().find_map(|gpu| {
        let (dropped_by, last_supporting): (&[u32], _) = if gpu.sm < Sm(70) {
            (&[10], [8, 6])
        } else {
            (&[10, 5], [10, 4])
        };
        (gpu.sm < Sm(75) && !requested_is_before(dropped_by)).then_some((gpu, last_supporting))
    });
    // Blackwell GPUs (sm_100 and later) need TensorRT 10.8.
    let too_new_gpu = recipe
        .gpus()
        .find(|gpu| gpu.sm >= Sm(100) && requested_is_before(&[10, 8]));
    let cudnn_major = recipe
        .cudnn
        .as_ref()
        .and_then(|cudnn| cudnn.version.version())
        .map(|version| version.major());
    // TensorRT before version 9 needs cuDNN 8.
    let lacks_cudnn = |version: Option<&TensorrtVersion>| {
        version.is_some_and(|version| version.major() < 9) && cudnn_major != Some(8)
    };

    let (message, suggested) = if cuda_major > 11 && requested_is_before(first_release) {
        (format!("{name} predates CUDA {cuda_major}"), release(&[10]))
    } else if let Some((gpu, last_supporting)) = dropped_gpu {
        (
            format!("{name} has dropped {gpu}"),
            release(&last_supporting),
        )
    } else if let Some(gpu) = too_new_gpu {
        (format!("{name} predates {gpu}"), release(&[10]))
    } else if lacks_cudnn(requested) {
        (format!("{name} needs cuDNN 8"), requested?.clone())
    } else {
        return None;
    };

    let mut fix = Vec::new();
    let mut overrides = Vec::new();
    if requested != Some(&suggested) {
        fix.push(format!("`tensorrt: {suggested}`"));
        overrides.push(format!("tensorrt={suggested}"));
    }
    if lacks_cudnn(Some(&suggested)) {
        fix.push("`cudnn: 8`".into());
        overrides.push("cudnn.version=8".into());
    }
    let finding = Finding::error(Cause::TensorrtVersionMismatch, message)
        .with_fix(format!("set {}", join_words(fix, "and")));
    Some(Finding {
        suggested_overrides: overrides,
        ..finding.with_span(recipe.span_of("tensorrt"))
    })
}
