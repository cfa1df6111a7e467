//! Reads, writes and compares locks. A lock records the exact versions and hashes of everything
//! that a recipe installs. The `resolve` module chooses those versions.

mod artifacts;
mod base_stack;
mod changes;
mod conda;
mod explain;
mod first_archs;
mod format;
mod graph;
mod inputs;
mod local;
mod matrix;
mod queries;
mod reasons;
mod stages;
mod summary;
mod verdict;

pub use artifacts::{Artifact, ArtifactKind};
pub use base_stack::{BasePins, BaseStack};
pub use changes::{LockChange, LockEntryKind, changes};
pub use conda::{CONDA_LAYER, CondaPackage, LockedConda, Noarch, dependency_name};
pub use explain::{DependencyChain, PackageExplanation};
pub use format::{
    Deb, FORMAT, Lock, LockedBase, LockedDownload, LockedExtension, LockedFile, LockedStack, Wheel,
};
pub use graph::{DependencyNames, Ecosystem, LockedDependencies, PackageId};
pub use inputs::{LockInputs, extension_lines, lock_inputs, stage_fingerprint};
pub use local::{LockedFolder, LockedWork, work_inputs};
pub use matrix::{Lockfile, lock_entry_name};
pub use reasons::is_line_for;
pub use stages::{compiler_stage_recipe, error_in_stage};
pub use summary::{LockUpdate, inline_code, update_summary};
pub use verdict::stale_lock_error;
