//! Pulls the images that the user specifies on the command line.

use crate::host::Context;
use crate::host::docker::{DockerImage, ImageId};
use crate::model::{ImageRef, Result};

pub async fn pull_if_missing(context: &Context, reference: &ImageRef) -> Result<ImageId> {
    match context.engine().await?.inspect_image(reference).await? {
        Some(image) => Ok(image.id),
        None => Ok(pull(context, reference).await?.id),
    }
}

pub async fn pull(context: &Context, reference: &ImageRef) -> Result<DockerImage> {
    context.terminal.status("Pulling", reference.as_str());
    let _spinner = context.terminal.spinner(reference.as_str());
    context.engine().await?.pull(reference, None).await
}
