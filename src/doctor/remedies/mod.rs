//! Gives the fix for each cause, both for an image and for a machine.

mod image;
mod machine;

pub use image::fix_in_image;
pub use machine::{fix_on_machine, install_driver, module_key};
