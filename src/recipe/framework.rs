//! Defines what a recipe can ask for of a framework such as torch or jax.

use pep440_rs::VersionSpecifiers;

/// What a recipe asks of one framework, under `frameworks` or `pip`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestedFramework {
    pub version: VersionSpecifiers,
    /// The CUDA build, such as `cu126` for torch, or `local` for a jax that uses the image's CUDA.
    pub variant: Option<String>,
    pub extras: Vec<String>,
    pub from_base: bool,
}
