//! cudabox's files in the cache folder, which may hold others too.

use std::fs::{self, DirEntry};
use std::io;
use std::path::Path;

use futures::{StreamExt, TryStreamExt, stream};
use walkdir::WalkDir;

use super::{Item, Kind, Location};
use crate::host::store::{OVERRIDES_FOLDER, Store, blocking};
use crate::model::{Blob, IoContext, Result, Sha256};

const IN_STORE: [(&str, Kind); 6] = [
    ("sha256", Kind::Files),
    ("records", Kind::Indexes),
    ("latest", Kind::Indexes),
    ("locks", Kind::Indexes),
    ("partial", Kind::Unfinished),
    ("unfinished", Kind::Unfinished),
];
const BESIDE_STORE: [&str; 2] = ["catalogs-v1", "keys-v1"];

pub(super) fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub(super) fn all(cache: &Path, store: &Store) -> Vec<Item> {
    let folders = IN_STORE.map(|(name, kind)| (store.root().join(name), kind));
    let folders = folders.into_iter().chain(BESIDE_STORE.map(|name| (cache.join(name), Kind::Indexes)));
    let is_lock = |entry: &DirEntry| entry.path().extension().is_some_and(|ending| ending == "lock");
    let is_uv = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with("uv-") && entry.path().join(name + ".dist-info").is_dir()
    };
    let locks = ["compilers", OVERRIDES_FOLDER].map(|name| entries(&cache.join(name)));
    let found = folders
        .flat_map(|(folder, kind)| entries(&folder).map(move |entry| (entry, kind)))
        .chain(locks.into_iter().flatten().filter(is_lock).map(|entry| (entry, Kind::Indexes)))
        .chain(entries(cache).filter(is_uv).map(|entry| (entry, Kind::Tools)));
    let item = |(entry, kind): (DirEntry, Kind)| {
        let files = WalkDir::new(entry.path()).follow_root_links(false).into_iter().flatten();
        let bytes = files.filter_map(|it| it.metadata().ok()).filter(|it| it.is_file()).map(|it| it.len()).sum();
        Some(Item { kind, bytes, used: entry.metadata().ok()?.modified().ok()?, place: Location::Disk(entry.path()) })
    };
    found.filter_map(item).collect()
}

pub(super) fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.or_cannot("remove", path),
    }
}

/// Hashes every stored file, and removes those that are not what their names say. Gives how many there were, and those.
pub async fn damaged(store: &Store) -> Result<(usize, Vec<Sha256>)> {
    let names = entries(&store.root().join("sha256")).filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let names: Vec<Sha256> = names.collect();
    let check = |name: &Sha256| {
        let (name, path) = (*name, store.path(name));
        blocking(move || match Blob::of_file(&path).or_cannot("read", &path)?.sha256 == name {
            true => Ok(None),
            false => remove(&path).map(|()| Some(name)),
        })
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let found: Vec<_> = stream::iter(&names).map(check).buffer_unordered(cores).try_collect().await?;
    Ok((names.len(), found.into_iter().flatten().collect()))
}
