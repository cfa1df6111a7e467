//! Reads, writes and compares locks, which list the exact files of an image. `resolve` decides what
//! goes into them.

mod artifacts;
mod base_stack;
mod changes;
mod first_archs;
mod format;
mod inputs;
mod matrix;
mod queries;
mod stages;
mod summary;
mod verdict;

pub use artifacts::{Artifact, ArtifactKind};
pub use base_stack::{BasePins, BaseStack};
pub use changes::{LockChange, changes};
pub use format::{
    Deb, Downloaded, FORMAT, FORMAT_WITH_SDISTS, File, Lock, LockedBase, LockedExtension, LockedStack, Wheel,
};
pub use inputs::{LockInputs, asked, extension_lines, stage_in_short};
pub use matrix::{Lockfile, name_of};
pub use stages::{in_stage, stage_for};
pub use summary::{Update, summary};
pub use verdict::stale;
