//! Reads recipes, the YAML files that describe images. A [`Recipe`] is what the author requested,
//! before exact versions are chosen.
//!
//! The `yaml` module loads a recipe's files into one YAML tree. `project` adds the dependencies
//! from a `pyproject.toml` to that tree. `parse` turns the tree into typed values.

mod apt_source;
mod base;
mod conda;
mod cuda;
mod custom_check;
mod definition;
mod env;
mod extension;
mod framework;
mod image;
mod markers;
mod parse;
mod project;
mod record;
mod requirements;
mod resolution;
mod restore;
mod run;
mod schema;
mod stages;
mod steps;
#[cfg(test)]
mod tests;
mod torch_index;
mod trust;
mod unevaluated;
mod unsaved;
mod values;
mod waiver;
mod yaml;

pub use apt_source::AptSource;
pub use base::{Base, BaseDefaults};
pub use conda::{ChannelPriority, Conda, CondaFile, CondaFileKind};
pub use cuda::{Cuda, Cudnn, CudnnInstallMethod, InstallMethod, Profile, RequestedToolkit, Tool};
pub use custom_check::CustomCheck;
pub use definition::Recipe;
pub use env::{EnvSegment, EnvValue};
pub use extension::{Extension, ExtensionSource, PackageFolder, parse_package_requirement};
pub use framework::RequestedFramework;
pub use image::{Healthcheck, ImageSettings};
pub use markers::MarkerContext;
pub use project::{ProjectReader, PyProjectToml, SUPPORTED_LOCKS, SetupScript};
pub use record::refuse_credentials_in_overrides;
pub use requirements::{main_requirements_file, requirement_lines};
pub use resolution::PipResolution;
pub use run::{NamedTask, WorkSettings};
pub use schema::schema;
pub use stages::{EXTENSIONS_STAGE, Stage};
pub use steps::{CopyOrigin, CopySource, Destination, Step};
pub use torch_index::{TorchIndexOption, torch_index_for};
pub use trust::{Grants, Trust};
pub use unevaluated::{EvaluationInputs, UnevaluatedRecipe};
pub use values::{AptPackage, FileLocation, ImageName};
pub use waiver::Waiver;
pub use yaml::matrix::MatrixEntry;
