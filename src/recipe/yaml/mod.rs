//! Represents a recipe as a YAML tree that keeps the span of each value. `extends`, `--set` and
//! `matrix` are applied to this tree before it is parsed.

pub mod axis;
pub mod load;
pub mod matrix;
pub mod merge;
pub mod node;
pub mod normalise;
pub mod overrides;
pub mod text;
