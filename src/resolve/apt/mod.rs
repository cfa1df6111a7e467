//! Reads signed apt repositories, and chooses a complete set of packages from them.

mod catalog;
#[cfg(test)]
mod catalog_tests;
mod index;
mod mirrors;
#[cfg(test)]
mod oracle_tests;
mod repository;
#[cfg(test)]
mod repository_tests;
mod solver;
#[cfg(test)]
mod solver_tests;

pub use catalog::Catalog;
pub use index::Index;
pub use mirrors::{DEBIAN_SOURCE_FILES, Mirrors, snapshots};
pub use repository::{Repositories, nvidia_key};
pub use solver::{Problem, Solution, solve};
