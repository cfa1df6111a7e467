//! Keeps a recipe's build stages compatible with its final image.
//!
//! A stage is a separate image that is built first, as in a multi-stage Dockerfile.

mod compiler;
mod preferences;

pub use compiler::{add_compiler_stage, assign_sdists};
pub use preferences::preferred_versions;
