//! Reads recipes together with their lock files, and checks whether those are up to date.
//!
//! A lock records the exact version and hash of everything that a recipe (the description of an
//! image) installs.

mod locks;
mod read;
mod staleness;

pub use locks::RecipeLocks;
pub use read::{LockIntent, read_recipes, read_recipes_as_locked};
pub use staleness::check_up_to_date;
