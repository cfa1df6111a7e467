//! Distinguishes images that cudabox built from the user's own, so that a build never replaces one
//! of the user's.

use super::KEY_LABEL;
use crate::host::Context;
use crate::host::docker::{DockerImage, is_helper};
use crate::model::facts::Distro;
use crate::model::{ImageRef, Result};

/// The last history entry of every image that the layer builder makes. Existing images are
/// recognised by this text, so it must not change.
pub(super) const LAST_TITLE: &str = "What this image was made from";

/// Returns whether building under this name would replace an image that cudabox did not build, or
/// one that other builds rely on.
pub async fn is_protected_tag(context: &Context, name: &ImageRef) -> Result<bool> {
    let short = name
        .as_str()
        .trim_start_matches("docker.io/")
        .trim_start_matches("library/");
    if is_helper(name) || Distro::all().iter().any(|os| os.official_image() == short) {
        return Ok(true);
    }
    match context.engine().await?.inspect_image(name).await? {
        Some(image) => Ok(!is_built_by_cudabox(context, &image).await?),
        None => Ok(false),
    }
}

/// Returns whether cudabox built this image. The label alone does not show that, because an image
/// built `FROM` one of cudabox's inherits it, so the last history entry is checked too.
pub(super) async fn is_built_by_cudabox(context: &Context, image: &DockerImage) -> Result<bool> {
    if !image.labels.contains_key(KEY_LABEL) {
        return Ok(false);
    }
    let last = context.engine().await?.last_instruction(&image.id).await?;
    Ok(last == LAST_TITLE || last.contains(&format!("LABEL {KEY_LABEL}=")))
}
