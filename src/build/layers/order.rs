//! Decides the order of an image's layers.
//!
//! Tasks run one after another, but the layers of large packages are known long before their tasks
//! run. Those layers are lowered: they go directly above the base, below the layers that earlier
//! scripts wrote. Docker can then load them while the scripts are still running.
//!
//! A task is one unit of a build, such as installing a group of packages. `Store` is cudabox's
//! cache on disk, and a `Blob` is the hash and size of a file.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::layer_paths::LayerPaths;
use super::task::TaskKind;
use crate::host::store::{Store, run_blocking};
use crate::model::{Blob, CacheKey, Result};
use crate::plan::Layer;
use crate::plan::layers::{Component, SYSTEM_LAYER};

/// Chooses the tasks whose large packages may be lowered. It sees each layer of the plan in turn,
/// and only the sizes in the lock, so that the order is the same on every machine.
pub struct LoweringRule {
    min_large_size: u64,
    /// The size of the downloads whose layers have not been lowered, and that a script has run on.
    bytes_above: u64,
    has_toolkit_from_debs: bool,
}

impl LoweringRule {
    pub fn new(min_large_size: u64) -> Self {
        Self {
            min_large_size,
            bytes_above: 0,
            has_toolkit_from_debs: false,
        }
    }

    /// Returns how many of the task's first packages, or groups of wheels, may be lowered.
    pub fn lowered_count(&mut self, layer: &Layer, task: &TaskKind) -> usize {
        let (count, sizes) = match task {
            TaskKind::Packages(debs) => (
                debs.len(),
                Vec::from_iter(debs.iter().map(|deb| deb.blob.size)),
            ),
            // The layers of NVIDIA's wheels depend on the toolkit's files, which can be foreseen
            // only if they are in packages.
            TaskKind::Wheels(_, Some(_)) if !self.has_toolkit_from_debs => return 0,
            TaskKind::Wheels(..) => {
                let sizes = Vec::from_iter(layer.wheels.iter().map(|wheel| wheel.blob.size));
                (
                    sizes.iter().filter(|size| self.is_large(**size)).count(),
                    sizes,
                )
            }
            _ => (0, Vec::new()),
        };
        let large_sizes = sizes.into_iter().filter(|size| self.is_large(*size));
        let large_bytes = large_sizes.fold(0, u64::saturating_add);
        // Docker applies the layers above a second time, and it does so again whenever one of the
        // lowered packages changes. That pays only for packages that are larger and change rarely.
        let is_lowered = large_bytes / 2 > self.bytes_above && is_stable(layer);

        if !layer.is_only_wheels() {
            let lowered_bytes = if is_lowered { large_bytes } else { 0 };
            let added = download_size(layer).saturating_sub(lowered_bytes);
            self.bytes_above = self.bytes_above.saturating_add(added);
        }
        if is_lowered && matches!(layer.spec.provides, Some(Component::Toolkit(_))) {
            self.has_toolkit_from_debs = true;
        }
        if is_lowered { count } else { 0 }
    }

    fn is_large(&self, size: u64) -> bool {
        size >= self.min_large_size
    }
}

/// Returns whether the layer has the compiler, CUDA or the frameworks, rather than the recipe's
/// lists of other packages.
fn is_stable(layer: &Layer) -> bool {
    layer.spec.provides.is_some() || layer.spec.name == SYSTEM_LAYER || layer.has_frameworks()
}

fn download_size(layer: &Layer) -> u64 {
    let conda = layer.conda.iter().flat_map(|conda| &conda.packages);
    (layer.debs.iter().map(|deb| deb.blob))
        .chain(layer.wheels.iter().map(|wheel| wheel.blob))
        .chain(layer.files.iter().map(|file| file.blob))
        .chain(conda.map(|package| package.blob))
        .fold(0, |sum, blob| blob.size.saturating_add(sum))
}

/// A layer in the cache, and its line in the image's history.
pub type CachedLayer = (Blob, String);

/// The layers above the base, as two lists. The image has `lowered` and then `others`.
#[derive(Clone, Default)]
pub struct LayerOrder {
    pub lowered: Vec<CachedLayer>,
    pub others: Vec<CachedLayer>,
    /// The listings that have been read. Clones share them.
    paths: Arc<Mutex<HashMap<Blob, LayerPaths>>>,
}

impl LayerOrder {
    /// Adds a layer. It is lowered if `may_lower` is set and that changes no file of the image.
    pub async fn add(&mut self, store: &Store, layer: CachedLayer, may_lower: bool) -> Result<()> {
        if may_lower && self.is_independent_of_others(store, layer.0).await? {
            self.lowered.push(layer);
        } else {
            self.others.push(layer);
        }
        Ok(())
    }

    async fn is_independent_of_others(&self, store: &Store, layer: Blob) -> Result<bool> {
        let others = blobs(&self.others);
        if others.is_empty() {
            return Ok(true);
        }
        let key = CacheKey::new("whether a layer is independent", (layer, &others));
        if let Some(is_independent) = store.get_record(key) {
            return Ok(is_independent);
        }

        let store = store.clone();
        let paths = self.paths.clone();
        run_blocking(move || {
            let mut paths = paths.lock().unwrap_or_else(PoisonError::into_inner);
            for other in &others {
                if !paths.contains_key(other) {
                    paths.insert(*other, LayerPaths::of_cached(&store, other)?);
                }
            }
            let own_paths = LayerPaths::of_cached(&store, &layer)?;
            let is_independent = others
                .iter()
                .all(|other| own_paths.is_independent_of(&paths[other]));
            store.put_record(key, &is_independent)?;
            Ok(is_independent)
        })
        .await
    }
}

pub fn blobs(layers: &[CachedLayer]) -> Vec<Blob> {
    layers.iter().map(|(blob, _)| *blob).collect()
}
