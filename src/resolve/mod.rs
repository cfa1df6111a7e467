//! Locks a recipe: finds the name, version, size and SHA-256 of every deb, wheel and archive.
//!
//! The versions in a previous lock are preferred, so that editing one key of the recipe changes as
//! few versions as possible. Start reading at [`lock`].
//!
//! A recipe is the user's description of an image. The result, called a lock, lets every later
//! build install the same files.

pub mod apt;
mod base;
mod conda;
mod cuda;
mod files;
mod locker;
mod outdated;
pub mod python;
mod recipes;
mod resolver;
mod stages;
mod steps;
#[cfg(test)]
mod tests;
mod upgrade;
mod work;

pub use base::{base_configuration, obtain_base};
pub use conda::conda_download;
pub use files::{hash_local, publisher_url};
pub use outdated::{OutdatedPackage, OutdatedReport, held_after_upgrade, outdated};
pub use python::{BackendAnswer, BackendQuery, SdistSandbox};
pub use recipes::{
    LockIntent, RecipeLocks, check_up_to_date, read_recipes, read_recipes_as_locked,
};
pub use resolver::{Resolver, lock};
pub use upgrade::{Upgrade, UpgradeNames, upgrade};

use locker::Locker;
