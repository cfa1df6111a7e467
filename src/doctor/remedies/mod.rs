//! Provides the advice that `cudabox doctor` prints for each cause, in a Docker image or on a
//! machine.
//!
//! A cause is the id of a kind of problem.

mod image;
mod install;
mod machine;

pub use image::fix_in_image;
pub use install::{install_driver, module_key};
pub use machine::fix_on_machine;
