//! Locks Python packages and interpreters, with uv as the resolver.
//!
//! uv is the Python package manager that resolves the requirements.

mod backend;
mod build_tools;
mod dependencies;
mod environment;
mod extensions;
pub mod git;
mod inputs;
mod interpreter;
mod outdated;
mod prebuilt;
mod project_files;
mod pylock;
mod release;
mod resolution;
mod sdists;
mod torch;
mod undeclared;
mod uv;
mod wheels;

pub use backend::{BackendAnswer, BackendQuery, SdistSandbox};
pub use inputs::{ExistingPackages, UvInputs};
pub use outdated::project_lock_name;
pub use uv::Uv;

use release::{Distribution, PackageRelease};
