//! Reads Python's package formats: wheel tags, package metadata and source distributions (sdists).

mod metadata;
mod provided;
mod sdist;
mod tags;

pub use metadata::PackageMetadata;
pub use provided::ProvidedPackage;
pub use sdist::{BuildBackend, Toolchain};
pub use tags::Platform;
