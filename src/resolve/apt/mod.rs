//! Reads signed apt repositories, and chooses a complete set of debs from them.

mod catalog;
#[cfg(test)]
mod catalog_tests;
mod debs;
mod index;
mod keys;
mod layering;
mod mirrors;
#[cfg(test)]
mod oracle_tests;
mod outdated;
mod patches;
#[cfg(test)]
mod patches_tests;
mod pins;
mod python_first;
mod repository;
#[cfg(test)]
mod repository_tests;
mod solver;
#[cfg(test)]
mod solver_tests;
mod sources;

pub use catalog::Catalog;
pub use index::PackageIndex;
pub use keys::nvidia_key;
pub use mirrors::{DEBIAN_SOURCE_FILES, Mirrors, snapshot_urls};
pub use patches::PatchRequest;
pub use repository::Repositories;
pub use solver::{AptProblem, AptSolution, solve};
pub use sources::DebSources;
