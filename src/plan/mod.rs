//! Turns a recipe and its lock into a plan: the layers of an image in order, and what goes into
//! each. The code that renders and builds images reads only plans.

mod build_plan;
pub mod dockerfile;
mod dockerignore;
mod extensions;
mod git_version;
mod image_plan;
pub mod layers;
mod local_files;
pub mod lock;
mod locked_recipe;
mod modification_times;
mod planner;
pub mod public_sources;
mod stage_outputs;
mod steps;
mod venv_layers;

pub use build_plan::{BuildPlan, Compilation, ImageBuild};
pub use dockerignore::{Decision, Dockerignore};
pub use extensions::Extension;
pub use image_plan::{Bootstrap, ImagePlan, Layer, PROGRAMS};
pub use local_files::{LocalFileKind, LocalFiles};
pub use locked_recipe::LockedRecipe;
pub use planner::{copies, plan, stages};
pub use stage_outputs::{ImageCopy, ImageFiles, StageOutputs};
pub use steps::Step;
