//! Turns a recipe and its lock into a plan: the layers of an image in order, and what goes into
//! each. The code that renders and builds images reads only plans.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs.

mod build_plan;
mod conda_environment;
pub mod dockerfile;
mod dockerignore;
mod extensions;
mod git_version;
mod image_plan;
mod large_copies;
pub mod layers;
mod local_files;
mod local_package;
pub mod lock;
mod locked_recipe;
mod modification_times;
mod planner;
pub mod public_sources;
mod stage_outputs;
mod steps;
mod venv_layers;
mod wheel_key;

pub use build_plan::{BuildPlan, Compilation, ImageBuild, PackageMounts};
pub use conda_environment::CondaEnvironment;
pub use dockerignore::{Dockerignore, IgnoreDecision};
pub use extensions::PlannedExtension;
pub use image_plan::{Bootstrap, COPIED_PROGRAMS_FILE, ImagePlan, Layer};
pub use local_files::{LocalFileKind, LocalFiles};
pub use local_package::{is_native_file, package_files, package_folder};
pub use locked_recipe::LockedRecipe;
pub use planner::{copied_files, files_of_steps, plan_image, plan_stages};
pub use stage_outputs::{ImageCopy, ImageFiles, StageOutputs};
pub use steps::PlannedStep;
