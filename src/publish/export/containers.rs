//! Writes Compose and dev container files. They start an image as `cudabox run` does: with the
//! GPU, the project's directory and enough shared memory.
//!
//! A recipe is the user's YAML description of an image. `SIGNATURE` is the sentence that marks a
//! file as written by cudabox.

use super::{SIGNATURE, json_string, short_name};
use crate::model::ImageRef;
use crate::recipe::Recipe;

/// The size of `/dev/shm`. NCCL and PyTorch's data loaders need more than Docker's default of 64
/// MiB. Only the amount in use takes up memory.
const SHARED_MEMORY: &str = "8g";

/// Whether the image that an exported file refers to can be pulled.
#[derive(Clone, Copy, PartialEq)]
pub enum ImageAvailability {
    /// The image exists only on this machine. It must never be pulled, because its name may belong
    /// to someone else in a registry.
    Local,
    /// The image is in a registry.
    Published,
}

/// Returns a Compose file with one service for each image.
pub fn compose(images: &[(&ImageRef, &Recipe)], availability: ImageAvailability) -> String {
    let pull_policy = if availability == ImageAvailability::Local {
        "\n    pull_policy: never"
    } else {
        ""
    };
    let service = |(image, recipe): &(&ImageRef, &Recipe)| {
        format!(
            "  {name}:
    image: {image}{pull_policy}
    init: true
    stdin_open: true
    tty: true
    shm_size: {SHARED_MEMORY}{working_dir}
    volumes:
      - .:/workspace
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
",
            name = json_string(short_name(image)),
            image = json_string(image),
            working_dir = if recipe.image.workdir.is_some() {
                ""
            } else {
                "\n    working_dir: /workspace"
            },
        )
    };
    format!(
        "# {SIGNATURE}.\nservices:\n{}",
        images.iter().map(service).collect::<String>()
    )
}

/// Returns a `devcontainer.json`. The format allows comments, but the file has none, so that
/// scripts can read it as plain JSON.
pub fn devcontainer(image: &ImageRef) -> String {
    format!(
        r#"{{
  "name": {name},
  "image": {image},
  "hostRequirements": {{ "gpu": true }},
  "runArgs": ["--gpus=all", "--shm-size={SHARED_MEMORY}"],
  "init": true,
  "customizations": {{ "cudabox": {{ "note": "{SIGNATURE}." }} }}
}}
"#,
        name = json_string(short_name(image)),
        image = json_string(image),
    )
}
