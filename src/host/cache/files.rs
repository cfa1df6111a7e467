//! Lists, checks and removes cudabox's files in the cache folder. Other programs' files there are
//! left alone.
//!
//! The store is the subfolder that contains downloads and layers, each named after its SHA-256
//! hash.

use std::fs::{self, DirEntry};
use std::io;
use std::path::Path;

use futures::{StreamExt, TryStreamExt, stream};
use tracing::debug;
use walkdir::WalkDir;

use super::{CacheCategory, CacheItem, CacheLocation};
use crate::files::folder_entries;
use crate::host::settings::Settings;
use crate::host::store::{OVERRIDES_FOLDER, Store, run_blocking};
use crate::model::{Blob, IoContext, LogError, Result, Sha256, core_count};

/// The store's subfolders, and the kind of item in each.
const STORE_FOLDERS: [(&str, CacheCategory); 6] = [
    ("sha256", CacheCategory::Files),
    ("records", CacheCategory::Indexes),
    ("latest", CacheCategory::Indexes),
    ("locks", CacheCategory::Indexes),
    ("partial", CacheCategory::Unfinished),
    ("unfinished", CacheCategory::Unfinished),
];
/// The folders next to the store that contain parsed package indexes and signing keys.
const INDEX_FOLDERS: [&str; 2] = ["catalogs-v1", "keys-v1"];

/// Lists everything that cudabox has put in the cache folder.
pub(super) fn list(settings: &Settings, store: &Store) -> Vec<CacheItem> {
    let cache = &settings.cache;
    let mut entries = Vec::new();
    for (name, kind) in STORE_FOLDERS {
        entries.extend(folder_entries(&store.root().join(name)).map(|entry| (entry, kind)));
    }
    for name in INDEX_FOLDERS {
        entries
            .extend(folder_entries(&cache.join(name)).map(|entry| (entry, CacheCategory::Indexes)));
    }
    // These folders contain the lock files of cudabox's own nvcc images and of builds with `--set`.
    for name in ["compilers", OVERRIDES_FOLDER] {
        let lockfiles = folder_entries(&cache.join(name)).filter(is_lockfile);
        entries.extend(lockfiles.map(|entry| (entry, CacheCategory::Indexes)));
    }
    entries.extend(
        folder_entries(cache)
            .filter(is_uv_install)
            .map(|entry| (entry, CacheCategory::Tools)),
    );
    for (folder, kind) in [
        (settings.container_files_folder(), CacheCategory::Indexes),
        (settings.homes_folder(), CacheCategory::Homes),
    ] {
        entries.extend(folder_entries(&folder).map(|entry| (entry, kind)));
    }
    // A library's own folder stays, because running containers have it mounted.
    for library in folder_entries(&settings.models_folder()) {
        entries.extend(folder_entries(&library.path()).map(|entry| (entry, CacheCategory::Models)));
    }

    entries
        .into_iter()
        .filter_map(|(entry, kind)| to_item(&entry, kind))
        .collect()
}

fn is_lockfile(entry: &DirEntry) -> bool {
    entry
        .path()
        .extension()
        .is_some_and(|extension| extension == "lock")
}

/// Returns whether the entry is a copy of uv, the Python package manager, that cudabox unpacked.
fn is_uv_install(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().into_owned();
    name.starts_with("uv-") && entry.path().join(name + ".dist-info").is_dir()
}

fn to_item(entry: &DirEntry, kind: CacheCategory) -> Option<CacheItem> {
    let bytes = disk_usage(&entry.path());
    let last_used = entry
        .metadata()
        .and_then(|metadata| metadata.modified())
        .ok_or_log("read a cached file's time")?;
    Some(CacheItem {
        kind,
        bytes,
        last_used,
        location: CacheLocation::Disk(entry.path()),
    })
}

/// Returns the total size of the regular files at or below `path`.
fn disk_usage(path: &Path) -> u64 {
    WalkDir::new(path)
        .follow_root_links(false)
        .into_iter()
        .filter_map(|entry| {
            entry
                .and_then(|entry| entry.metadata())
                .ok_or_log("measure a cached file")
        })
        .filter(|metadata| metadata.is_file())
        .map(|metadata| metadata.len())
        .sum()
}

/// Removes a file or a folder. It is not an error if it is already gone.
pub(super) fn remove(path: &Path) -> Result<()> {
    debug!(path = %path.display(), "removing from the cache");
    let removed = if path.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.io_context("remove", path),
    }
}

/// Hashes every cached file, and removes each one whose content does not match the hash in its
/// name. Returns the number of files checked and the hashes of the damaged ones.
pub async fn remove_damaged_files(store: &Store) -> Result<(usize, Vec<Sha256>)> {
    let hashes = folder_entries(&store.root().join("sha256"))
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let hashes: Vec<Sha256> = hashes.collect();
    let check = |expected_hash: &Sha256| {
        let expected_hash = *expected_hash;
        let path = store.path(&expected_hash);
        run_blocking(move || -> Result<Option<Sha256>> {
            if Blob::of_file(&path).io_context("read", &path)?.sha256 == expected_hash {
                return Ok(None);
            }
            debug!(sha256 = %expected_hash, "the cached file is damaged");
            remove(&path)?;
            Ok(Some(expected_hash))
        })
    };
    let cores = core_count();
    let damaged: Vec<_> = stream::iter(&hashes)
        .map(check)
        .buffer_unordered(cores)
        .try_collect()
        .await?;
    Ok((hashes.len(), damaged.into_iter().flatten().collect()))
}
