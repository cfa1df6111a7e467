//! Lists the paths in a cached layer, without reading the files' contents.
//!
//! A whiteout is a `.wh.NAME` entry, which deletes `NAME` from the layers below. `Store` is
//! cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};

use super::merge::OPAQUE_MARKER;
use crate::formats::tar_entries::{self, TarPath, WHITEOUT};
use crate::host::store::Store;
use crate::model::{Blob, IoContext, Result};

/// What a layer does to one path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PathEffect {
    Folder,
    /// The path becomes a file or a link.
    File,
    /// The path is deleted, or everything in it is.
    Removed,
}

/// The paths of one layer. Every layer that cudabox writes has the parent folders of its paths.
pub struct LayerPaths(HashMap<TarPath, PathEffect>);

impl LayerPaths {
    pub fn of_cached(store: &Store, layer: &Blob) -> Result<Self> {
        let path = store.path(&layer.sha256);
        File::open(&path).and_then(Self::read).or_else(|error| {
            // Opening a cached file checks its hash, so that a damaged one is made again.
            store.open(layer, "a layer")?;
            Err(error).io_context("read", &path)
        })
    }

    pub fn read(layer: impl Read + Seek) -> io::Result<Self> {
        let mut effects = HashMap::new();
        for entry in tar::Archive::new(layer).entries_with_seek()? {
            let entry = entry?;
            let path = entry.path_bytes();
            let path = path.strip_suffix(b"/").unwrap_or(&path);
            let name = tar_entries::file_name(path);
            let folder = &path[..path.len() - name.len()];
            if name == OPAQUE_MARKER {
                let folder = folder.strip_suffix(b"/").unwrap_or_default();
                effects.insert(folder.to_vec(), PathEffect::Removed);
            } else if let Some(removed) = name.strip_prefix(WHITEOUT) {
                effects.insert([folder, removed].concat(), PathEffect::Removed);
            } else if entry.header().entry_type().is_dir() {
                effects.entry(path.to_vec()).or_insert(PathEffect::Folder);
            } else {
                effects.insert(path.to_vec(), PathEffect::File);
            }
        }
        Ok(Self(effects))
    }

    /// Returns whether the two layers give the same files in either order, which they do if they
    /// have only folders in common.
    pub fn is_independent_of(&self, other: &Self) -> bool {
        self.0.iter().all(|(path, effect)| {
            other.0.get(path).is_none_or(|other_effect| {
                (*effect, *other_effect) == (PathEffect::Folder, PathEffect::Folder)
            })
        })
    }
}
