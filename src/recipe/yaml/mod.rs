//! A recipe as a YAML tree that keeps each value's position: `extends`, `--set` and `matrix` act here.

pub mod axis;
pub mod load;
pub mod matrix;
pub mod node;
pub mod overrides;
pub mod text;
