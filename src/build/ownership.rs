//! Distinguishes images that cudabox built from the user's own, so that a build never replaces one
//! of the user's.

use super::KEY_LABEL;
use crate::host::Context;
use crate::host::docker::{DockerImage, is_helper_image};
use crate::model::facts::Distro;
use crate::model::{ImageRef, Result};

/// The last history entry of every image from the layer builder, which is cudabox's default
/// builder. Existing images are recognised by this text, so it must not change.
pub const LAST_LAYER_TITLE: &str = "What this image was made from";

/// Returns whether a build must not use this name. That is so if an image that cudabox did not
/// build has the name. It is also so for the names that other builds rely on: cudabox's internal
/// helper images, and official base images such as `ubuntu:24.04`.
pub async fn is_protected_tag(context: &Context, name: &ImageRef) -> Result<bool> {
    let short_name = name
        .as_str()
        .trim_start_matches("docker.io/")
        .trim_start_matches("library/");
    if is_helper_image(name)
        || Distro::all()
            .iter()
            .any(|os| os.official_image() == short_name)
    {
        return Ok(true);
    }
    match context.engine().await?.inspect_image(name).await? {
        Some(image) => Ok(!is_built_by_cudabox(context, &image).await?),
        None => Ok(false),
    }
}

/// Returns whether cudabox built this image.
///
/// An image built `FROM` one of cudabox's inherits [`KEY_LABEL`], so the last history entry is
/// checked too. The Dockerfile builder's last instruction is the one that sets that label.
pub async fn is_built_by_cudabox(context: &Context, image: &DockerImage) -> Result<bool> {
    if !image.labels.contains_key(KEY_LABEL) {
        return Ok(false);
    }
    let last_instruction = context.engine().await?.last_instruction(&image.id).await?;
    Ok(ends_a_build(&last_instruction))
}

/// Returns whether an entry of an image's history is the last one that a build by cudabox writes.
pub fn ends_a_build(instruction: &str) -> bool {
    instruction == LAST_LAYER_TITLE || instruction.contains(&format!("LABEL {KEY_LABEL}="))
}
