//! Keeps a recipe's build stages compatible with its final image.

mod compiler;
mod preferences;

pub use compiler::{add_compiler_stage, assign_sdists};
pub use preferences::preferred_versions;
