//! Lists the differences between two locks.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. A stage is a
//! helper image that the main image copies files from. An extension is a Python package that is
//! built from source. A blob is the size and SHA-256 hash of a file, not its content.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::{ArtifactKind, Lock, LockedBase};
use crate::model::Sha256;
use crate::plan::layers::VENV_LAYER;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum LockEntryKind {
    Deb,
    Conda,
    Wheel,
    /// A wheel that is installed outside the Python environment, such as part of a toolkit or
    /// cuDNN.
    ToolkitWheel,
    File,
    Image,
    /// CUDA, cuDNN, NCCL, TensorRT or a standalone Python, whichever packages it consists of.
    Component,
}

/// A package, file or image that was added, removed or changed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct LockChange {
    pub name: String,
    pub kind: LockEntryKind,
    pub from: Option<String>,
    pub to: Option<String>,
}

/// Formats a change as `+ git 1:2.43`, `- vim 9.1` or `~ torch 2.10.0 -> 2.11.0`.
impl fmt::Display for LockChange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.from, &self.to) {
            (Some(before), Some(after)) => write!(f, "~ {} {before} -> {after}", self.name),
            (None, after) => write!(
                f,
                "+ {} {}",
                self.name,
                after.as_deref().unwrap_or_default()
            ),
            (Some(before), None) => write!(f, "- {} {before}", self.name),
        }
    }
}

/// Returns the changes from `old` to `new`, sorted by name.
pub fn changes(old: &Lock, new: &Lock) -> Vec<LockChange> {
    let (old, new) = (versions(old, new), versions(new, old));
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();

    let mut changes = Vec::new();
    for key @ (name, kind) in keys {
        let from = old.get(key).cloned();
        let to = new.get(key).cloned();
        if from != to {
            changes.push(LockChange {
                name: name.clone(),
                kind: *kind,
                from,
                to,
            });
        }
    }
    changes
}

/// Returns the version of everything in a lock. The key includes the kind, because a deb and a
/// wheel may share a name. A short hash stands in for a missing version.
///
/// The base's debs are included if they are known on both sides, so that a patch shows as a change
/// of version.
fn versions(lock: &Lock, other: &Lock) -> BTreeMap<(String, LockEntryKind), String> {
    let mut versions_by_entry = BTreeMap::new();
    let with_base_debs = if lock.base == other.base && !lock.knows_base_debs() {
        Some(other)
    } else if lock.base == other.base || other.knows_base_debs() {
        Some(lock)
    } else {
        None
    };
    for (name, version) in with_base_debs.iter().flat_map(|lock| &lock.base_debs) {
        versions_by_entry.insert((name.to_string(), LockEntryKind::Deb), version.to_string());
    }
    for artifact in lock.artifacts() {
        let kind = match artifact.kind {
            ArtifactKind::Deb(_) => LockEntryKind::Deb,
            ArtifactKind::Wheel if artifact.layer != Some(VENV_LAYER) => {
                LockEntryKind::ToolkitWheel
            }
            ArtifactKind::Wheel | ArtifactKind::Extension => LockEntryKind::Wheel,
            ArtifactKind::File | ArtifactKind::Download => LockEntryKind::File,
            ArtifactKind::Conda => LockEntryKind::Conda,
            ArtifactKind::BuildTool => continue,
        };
        let version = artifact
            .version
            .unwrap_or_else(|| artifact.blob.sha256.short());
        versions_by_entry.insert((artifact.name.to_owned(), kind), version);
    }

    for wheel in lock.work.iter().flat_map(|work| &work.wheels) {
        versions_by_entry.insert(
            (wheel.name.to_string(), LockEntryKind::Wheel),
            wheel.version.to_string(),
        );
    }

    if let Some(base) = &lock.base {
        versions_by_entry.insert(
            ("base".to_owned(), LockEntryKind::Image),
            base_version(base),
        );
    }
    for locked in &lock.images {
        let name = format!("{}:{}", locked.image.repository(), locked.image.tag());
        versions_by_entry.insert(
            (name, LockEntryKind::Image),
            Sha256::of(locked.layers.concat()).short(),
        );
    }

    // A stage's packages are listed only where they differ from the image's.
    for (stage, stage_lock) in &lock.stages {
        let mut differing = versions(stage_lock, other.stages.get(stage).unwrap_or(other));
        differing.retain(|key, version| versions_by_entry.get(key) != Some(version));
        for ((name, kind), version) in differing {
            versions_by_entry.insert((format!("{stage}/{name}"), kind), version);
        }
    }
    versions_by_entry
}

fn base_version(base: &LockedBase) -> String {
    if base.image.digest().is_some() {
        return base.image.to_string();
    }
    // A local image has no digest, so its layers and configuration identify it.
    let content =
        base.layers.concat() + &base.config.map(|hash| hash.to_string()).unwrap_or_default();
    format!("{} ({})", base.image, Sha256::of(&content).short())
}
