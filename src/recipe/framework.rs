//! Defines how a recipe (an image's YAML description) requests a framework. A framework is a GPU
//! library for Python whose build cudabox chooses, such as torch or jax.

use pep440_rs::VersionSpecifiers;

/// The requested version and build of one framework, from the key `frameworks` or `pip`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestedFramework {
    pub version: VersionSpecifiers,
    /// The CUDA build, such as `cu126` for torch, or `local` for a jax that uses the image's CUDA.
    pub variant: Option<String>,
    /// The package's extras, other than those that select a CUDA build.
    pub extras: Vec<String>,
    /// Whether the base image already has the framework, so that it is not installed.
    pub from_base: bool,
}
