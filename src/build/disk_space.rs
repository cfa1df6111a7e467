//! Compares the disk space that a build needs with what is free, before anything is downloaded.
//!
//! The size of a package's files is not known until it is unpacked. A build is therefore refused
//! only if it cannot fit with the smallest likely size, and gets a warning if the usual size does
//! not fit.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;

use indicatif::DecimalBytes;

use crate::host::Context;
use crate::host::cache::{self, CacheCategory};
use crate::host::store::Store;
use crate::model::{Blob, Cause, Error, FREE_SPACE_HINT, Finding, LogError, Result, join_words};

/// The smallest likely size of the layers, in percent of their downloads. It is below 100 because
/// static libraries and duplicates are left out.
const LEAST_LAYER_PERCENT: u64 = 50;
const USUAL_LAYER_PERCENT: u64 = 200;
const MAX_IMAGES_NAMED: usize = 3;

/// What a build is about to write, in bytes.
#[derive(Clone, Copy)]
pub struct SpaceNeeds {
    /// The files that are still to be downloaded.
    pub downloads: u64,
    /// The files that are to be unpacked into layers, whether or not they are downloaded.
    pub packages: u64,
    /// The layers that are in the cache, and that Docker does not have.
    pub layers_to_load: u64,
    /// Whether the new layers are written to the cache as well as to Docker.
    pub caches_layers: bool,
}

impl SpaceNeeds {
    /// Returns what it takes to download these packages and to install them in Docker.
    pub fn of_packages(store: &Store, packages: impl IntoIterator<Item = Blob>) -> Self {
        let packages = HashSet::<_>::from_iter(packages);
        let missing = packages.iter().map(|blob| store.missing_bytes(blob));
        let sizes = packages.iter().map(|blob| blob.size);
        Self {
            downloads: missing.fold(0, u64::saturating_add),
            packages: sizes.fold(0, u64::saturating_add),
            layers_to_load: 0,
            caches_layers: false,
        }
    }
}

/// A file system that the build writes to.
struct BuildDisk<'a> {
    folder: &'a Path,
    free: u64,
    has_cache: bool,
    /// How many times Docker stores each layer there.
    engine_copies: u64,
}

impl BuildDisk<'_> {
    /// Returns a message if the build does not fit with layers of this size.
    fn shortage(&self, needs: SpaceNeeds, layer_percent: u64, qualifier: &str) -> Option<String> {
        let new_layers = needs.packages.saturating_mul(layer_percent) / 100;
        let in_engine = new_layers.saturating_add(needs.layers_to_load);
        let mut layers = in_engine.saturating_mul(self.engine_copies);
        let mut downloads = 0;
        if self.has_cache {
            downloads = needs.downloads;
        }
        if self.has_cache && needs.caches_layers {
            layers = layers.saturating_add(new_layers);
        }
        if downloads.saturating_add(layers) <= self.free {
            return None;
        }

        let has_no_layers = layers == 0;
        let layers = format!("{qualifier} {}", DecimalBytes(layers));
        let need = if has_no_layers {
            format!("the downloads need {}", DecimalBytes(downloads))
        } else if downloads > 0 {
            let downloads = DecimalBytes(downloads);
            format!("the downloads need {downloads} and the image's layers {layers}")
        } else {
            format!("the image's layers need {layers}")
        };
        let (folder, free) = (self.folder.display(), DecimalBytes(self.free));
        Some(format!("{need}, but {folder} has {free} free"))
    }
}

/// Fails if the build cannot fit, and warns if it probably will not.
pub async fn check(context: &Context, needs: SpaceNeeds) -> Result<()> {
    if needs.packages == 0 && needs.layers_to_load == 0 {
        return Ok(());
    }
    let engine = context.engine().await?;
    let (engine_folder, keeps_archives) =
        tokio::join!(engine.storage_folder(), engine.uses_containerd_store());
    let engine_copies = if keeps_archives { 2 } else { 1 };
    let disks = disks(
        context.store.root(),
        engine_folder.as_deref(),
        engine_copies,
    );

    // A package that was downloaded before may be unpacked already. Docker may have the layers too,
    // and containerd may keep them in another folder.
    let certain_needs = SpaceNeeds {
        packages: needs.downloads,
        ..needs
    };
    let certain_shortage = disks.iter().find(|disk| disk.has_cache).and_then(|disk| {
        let engine_copies = if keeps_archives {
            0
        } else {
            disk.engine_copies
        };
        let disk = BuildDisk {
            engine_copies,
            ..*disk
        };
        disk.shortage(certain_needs, LEAST_LAYER_PERCENT, "at least")
    });
    if let Some(message) = certain_shortage {
        return Err(Error::external(Cause::Disk, message, advice(context).await));
    }
    let likely_shortage = |disk: &BuildDisk| disk.shortage(needs, USUAL_LAYER_PERCENT, "about");
    if let Some(message) = disks.iter().find_map(likely_shortage) {
        let warning = Finding::warning(Cause::Disk, format!("the build may not fit: {message}"));
        context
            .terminal
            .emit(warning.with_fix(advice(context).await));
    }
    Ok(())
}

fn disks<'a>(cache: &'a Path, engine: Option<&'a Path>, engine_copies: u64) -> Vec<BuildDisk<'a>> {
    /// How much the free space of one file system may change between two readings.
    const SAME_DISK_BYTES: u64 = 500_000_000;

    let measure = |folder: &'a Path| {
        let stats = fs4::statvfs(folder).ok_or_log("measure the free disk space")?;
        let disk = BuildDisk {
            folder,
            free: stats.available_space(),
            has_cache: folder == cache,
            engine_copies: if folder == cache { 0 } else { engine_copies },
        };
        Some((disk, stats.total_space()))
    };
    match (measure(cache), engine.and_then(measure)) {
        // Sizes are compared, because the volumes of one pool have different device numbers.
        (Some((cache, cache_size)), Some((engine, engine_size)))
            if cache_size == engine_size && cache.free.abs_diff(engine.free) < SAME_DISK_BYTES =>
        {
            vec![BuildDisk {
                engine_copies,
                ..cache
            }]
        }
        (cache, engine) => Vec::from_iter(cache.into_iter().chain(engine).map(|(disk, _)| disk)),
    }
}

/// Says what `cudabox cache prune` could remove.
async fn advice(context: &Context) -> String {
    let items = cache::list_items(context, true).await;
    let mut items = items.ok_or_log("list the cache").unwrap_or_default();
    items.sort_by_key(|item| Reverse(item.bytes));

    let mut prunable = Vec::new();
    for item in &items {
        if prunable.len() < MAX_IMAGES_NAMED
            && let Some(name) = item.image_name()
            && matches!(item.must_keep(context, false).await, Ok(false))
        {
            prunable.push(format!("the image {name} ({})", DecimalBytes(item.bytes)));
        }
    }
    let files = items.iter().filter(|it| it.kind == CacheCategory::Files);
    let file_bytes: u64 = files.map(|item| item.bytes).sum();
    if file_bytes > 0 {
        let size = DecimalBytes(file_bytes);
        prunable.push(format!("{size} of cached packages and layers"));
    }
    if prunable.is_empty() {
        return FREE_SPACE_HINT.into();
    }
    format!(
        "free some space: `cudabox cache prune --max-size SIZE` removes the least recently used of \
         what cudabox keeps, which includes {}",
        join_words(prunable, "and")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_needs_room_for_each_copy_that_it_holds() {
        const GB: u64 = 1_000_000_000;
        let needs = SpaceNeeds {
            downloads: 4 * GB,
            packages: 4 * GB,
            layers_to_load: GB,
            caches_layers: true,
        };
        let shortage = |free, has_cache, engine_copies| {
            let disk = BuildDisk {
                folder: Path::new("/disk"),
                free: free * GB,
                has_cache,
                engine_copies,
            };
            disk.shortage(needs, 50, "at least")
        };
        assert_eq!(
            shortage(8, true, 1).unwrap(),
            "the downloads need 4.00 GB and the image's layers at least 5.00 GB, but /disk has \
             8.00 GB free"
        );
        assert_eq!(
            shortage(5, false, 2).unwrap(),
            "the image's layers need at least 6.00 GB, but /disk has 5.00 GB free"
        );
        let enough = [(9, true, 1), (6, true, 0), (6, false, 2)];
        for (free, has_cache, engine_copies) in enough {
            assert_eq!(shortage(free, has_cache, engine_copies), None);
        }
    }
}
