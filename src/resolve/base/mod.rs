//! Locks the base image, and finds out what it already contains.
//!
//! To lock an image is to record its digest and layers, so that later builds use the same one.

mod image;
mod inventory;
mod packages;
mod pins;
mod query;
mod registry;
mod stack;

pub use image::{base_configuration, lock_image, obtain_base};
pub use packages::read_base_packages;
pub use query::BaseQuery;
pub use registry::newest_digest;
pub use stack::{drop_wheels_in_base, inspect_base_stack};
