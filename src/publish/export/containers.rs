//! Files that start an image as `cudabox run` does: with the GPU, the project's folder and ample shared memory.

use super::{SIGNATURE, short_name, string};
use crate::model::ImageRef;
use crate::recipe::Recipe;

/// NCCL and torch's data loaders overrun Docker's 64 MiB. Only what is used takes memory.
const SHARED_MEMORY: &str = "8g";

/// An image that is only built here must not be pulled: its name may be a stranger's in a registry.
#[derive(Clone, Copy, PartialEq)]
pub enum Whence {
    Built,
    Published,
}

pub fn compose(images: &[(&ImageRef, &Recipe)], whence: Whence) -> String {
    let pull = if whence == Whence::Built { "\n    pull_policy: never" } else { "" };
    let service = |(image, recipe): &(&ImageRef, &Recipe)| {
        format!(
            "  {name}:
    image: {image}{pull}
    init: true
    stdin_open: true
    tty: true
    shm_size: {SHARED_MEMORY}{folder}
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
            name = string(short_name(image)),
            image = string(image),
            folder = if recipe.image.workdir.is_some() { "" } else { "\n    working_dir: /workspace" },
        )
    };
    format!("# {SIGNATURE}.\nservices:\n{}", images.iter().map(service).collect::<String>())
}

/// Plain JSON, though its readers allow comments: scripts read it too.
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
        name = string(short_name(image)),
        image = string(image),
    )
}
