//! Represents a recipe (an image's YAML description) as a tree that keeps each value's position in
//! its file. Inheritance (`extends`), command-line overrides (`--set`) and variants (`matrix`) are
//! applied to this tree before it is parsed.

pub mod axis;
pub mod load;
pub mod matrix;
pub mod merge;
pub mod node;
pub mod normalise;
pub mod overrides;
pub mod text;
