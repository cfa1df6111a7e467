//! Gives the fix for each cause, both for an image and for a machine.

mod image;
mod install;
mod machine;

pub use image::fix_in_image;
pub use install::{install_driver, module_key};
pub use machine::fix_on_machine;
