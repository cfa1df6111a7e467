//! Python's package formats: wheel tags, package metadata and source distributions.

mod metadata;
mod sdist;
mod tags;

pub use metadata::{Metadata, Provided};
pub use sdist::{Backend, Toolchain};
pub use tags::Platform;
