//! Merges neighbouring image layers into one, for an image that would have more layers than Docker
//! allows.
//!
//! A whiteout is a `.wh.NAME` entry, which deletes `NAME` from the layers below. `Store` is
//! cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Seek, SeekFrom, Write};

use tar::EntryType;

use super::LAYER_FORMAT_VERSION;
use super::unpack::map_unpack_error;
use crate::build::log_lookup;
use crate::formats::tar_entries::{self, TarEntry, TarPath, WHITEOUT};
use crate::host::store::Store;
use crate::model::{Blob, CacheKey, Result};

/// The name of the marker file that makes its folder opaque. An opaque folder hides whatever lower
/// layers have in that folder.
pub const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";

/// Returns one layer with the same effect as `layers`, which are given lowest first.
pub fn merge_layers(store: &Store, layers: &[Blob]) -> Result<Blob> {
    let key = CacheKey::new("merged layers", (LAYER_FORMAT_VERSION, &layers));
    let cached = store.get_record(key).filter(|blob| store.has(blob));
    log_lookup("a merged layer", key, cached.is_some());
    if let Some(blob) = cached {
        return Ok(blob);
    }

    let mut files = layers
        .iter()
        .map(|layer| store.open(layer, "a layer"))
        .collect::<Result<Vec<_>>>()?;
    let mut out = store.writer()?;
    map_unpack_error(
        write_merged(&mut files, &mut out),
        store,
        "the layers to merge",
    )?;
    let blob = out.finish()?;
    store.put_record(key, &blob)?;
    Ok(blob)
}

/// What the merged layer does to one path.
#[derive(Clone)]
enum MergedEntry {
    Removed,
    /// An entry, and the position of the layer that holds its data. A hard link is represented by a
    /// copy of its target's entry.
    Present(usize, Box<TarEntry>),
}

/// The combined effect of the layers that have been read so far.
#[derive(Default)]
struct MergedTree {
    entries: BTreeMap<TarPath, MergedEntry>,
    /// The folders that must hide the contents that lower layers have at the same path.
    opaque_folders: Vec<TarPath>,
}

impl MergedTree {
    fn remove_descendants(&mut self, path: &[u8]) {
        let start = [path, b"/"].concat();
        let descendants = self
            .entries
            .range(start.clone()..)
            .map(|(path, _)| path)
            .take_while(|path| path.starts_with(&start));
        for path in Vec::from_iter(descendants.cloned()) {
            self.entries.remove(&path);
        }
        self.opaque_folders
            .retain(|folder| folder != path && !folder.starts_with(&start));
    }

    /// Applies one entry of the layer at position `layer`.
    fn add(&mut self, layer: usize, entry: TarEntry) -> io::Result<()> {
        let path = entry.path.clone();
        let name = tar_entries::file_name(&path);
        let folder = &path[..path.len() - name.len()];
        if name == OPAQUE_MARKER {
            let folder = folder.strip_suffix(b"/").unwrap_or_default();
            self.remove_descendants(folder);
            self.opaque_folders.push(folder.into());
        } else if let Some(name) = name.strip_prefix(WHITEOUT) {
            let removed = [folder, name].concat();
            self.remove_descendants(&removed);
            self.entries.insert(removed, MergedEntry::Removed);
        } else if entry.kind().is_dir() {
            let replaced = self
                .entries
                .insert(path.clone(), MergedEntry::Present(layer, entry.into()));
            // If one of the merged layers deleted this path or made it a file, the contents that
            // lower layers have there must stay hidden.
            let replaces_non_folder = match replaced {
                Some(MergedEntry::Present(_, earlier)) => !earlier.kind().is_dir(),
                Some(MergedEntry::Removed) => true,
                None => false,
            };
            if replaces_non_folder {
                self.opaque_folders.push(path);
            }
        } else {
            let merged_entry = if entry.is_hard_link() {
                self.entries
                    .get(&entry.link)
                    .cloned()
                    .ok_or_else(|| io::Error::other("the target of a hard link is missing"))?
            } else {
                MergedEntry::Present(layer, entry.into())
            };
            self.remove_descendants(&path);
            self.entries.insert(path, merged_entry);
        }
        Ok(())
    }
}

fn write_merged(layers: &mut [impl Read + Seek], out: &mut dyn Write) -> io::Result<()> {
    let mut tree = MergedTree::default();
    for (position, layer) in layers.iter_mut().enumerate() {
        tar_entries::for_each_layer_entry(layer, |entry, _| tree.add(position, entry))?;
    }

    // Hard-linked paths share their data. The first such path is written with the data, and the
    // others as hard links to that path.
    let mut paths_by_data = HashMap::new();
    for (path, merged_entry) in tree.entries {
        let MergedEntry::Present(layer, mut entry) = merged_entry else {
            TarEntry::whiteout(&path).write(out, io::empty())?;
            continue;
        };
        entry.header.set_mtime(entry.modified);
        entry.path = path.clone();
        // `offset` is the position of the entry's data in its layer, so it identifies that data.
        let first_path = paths_by_data
            .entry((layer, entry.offset))
            .or_insert_with(|| path.clone());
        if *first_path != path {
            entry.link = first_path.clone();
            entry.header.set_entry_type(EntryType::Link);
            entry.header.set_size(0);
        }
        layers[layer].seek(SeekFrom::Start(entry.offset))?;
        entry.write(out, &mut layers[layer])?;
        if tree.opaque_folders.contains(&path) {
            TarEntry::file([&path[..], b"/", OPAQUE_MARKER].concat(), 0, false)
                .write(out, io::empty())?;
        }
    }
    tar_entries::write_end(out)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::build::layers::layer_paths::LayerPaths;

    /// The content of each path. A folder has `None`.
    type Files = BTreeMap<TarPath, Option<Vec<u8>>>;

    /// Applies a layer as Docker would.
    fn unpack(files: &mut Files, layer: &[u8]) {
        let clear = |files: &mut Files, folder: &[u8]| {
            files.retain(|path, _| !path.starts_with(&[folder, b"/"].concat()))
        };
        tar_entries::for_each_layer_entry(&mut &layer[..], |entry, data| {
            let name = tar_entries::file_name(&entry.path);
            let folder = &entry.path[..entry.path.len() - name.len()];
            if name == OPAQUE_MARKER {
                clear(files, &folder[..folder.len() - 1]);
            } else if let Some(name) = name.strip_prefix(WHITEOUT) {
                files.remove(&[folder, name].concat());
                clear(files, &[folder, name].concat());
            } else if entry.kind().is_dir() {
                files.insert(entry.path, None);
            } else {
                let content = Some(io::read_to_string(data)?.into_bytes());
                let bytes = if entry.is_hard_link() {
                    files[&entry.link].clone()
                } else {
                    content
                };
                clear(files, &entry.path);
                files.insert(entry.path, bytes);
            }
            Ok(())
        })
        .unwrap();
    }

    /// Returns a layer that acts on one path: action 0 removes it, 1 makes it a folder, 2 makes it
    /// a file, and 3 also adds a hard link to that file.
    fn layer(number: usize, (path, action): &(String, u8)) -> Vec<u8> {
        let mut tar = Vec::new();
        let mut entries = Vec::from_iter(
            tar_entries::ancestors(path.as_bytes()).map(|path| TarEntry::folder(path, 0o755)),
        );
        entries.push(match action {
            0 => TarEntry::whiteout(path.as_bytes()),
            1 => TarEntry::folder(path.as_str(), 0o755),
            _ => TarEntry::file(path.as_str(), 2, false),
        });
        if *action == 3 {
            let mut link = TarEntry::symlink("link", path.as_str());
            link.header.set_entry_type(EntryType::Link);
            entries.push(link);
        }
        for entry in entries {
            entry
                .write(&mut tar, format!("{number:02}").as_bytes())
                .unwrap();
        }
        tar
    }

    fn merge(layers: &[Vec<u8>]) -> Vec<u8> {
        let mut out = Vec::new();
        write_merged(
            &mut Vec::from_iter(layers.iter().map(io::Cursor::new)),
            &mut out,
        )
        .unwrap();
        out
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(500))]

        #[test]
        fn merging_layers_does_not_change_the_resulting_files(
            actions in vec(("[ab](/[ab]){0,2}", 0..4_u8), 10),
        ) {
            let layers: Vec<_> = actions
                .iter()
                .enumerate()
                .map(|(number, action)| layer(number, action))
                .collect();
            let merged_once = merge(&layers[5..8]);
            let merged_twice = merge(&[&layers[3..5], &[merged_once], &layers[8..]].concat());
            let with_merged = [&layers[..3], &[merged_twice]].concat();
            let [separate, merged] = [layers, with_merged].map(|layers| {
                let mut files = Files::new();
                for layer in &layers { unpack(&mut files, layer); }
                files
            });
            prop_assert_eq!(separate, merged);
        }

        #[test]
        fn independent_layers_give_the_same_files_in_either_order(
            actions in vec(("[ab](/[ab]){0,2}", 0..3_u8), 5),
        ) {
            let layers: Vec<_> = actions
                .iter()
                .enumerate()
                .map(|(number, action)| layer(number, action))
                .collect();
            let (base, upper) = (merge(&layers[..2]), &layers[4]);
            let lower = &merge(&layers[2..4]);
            let paths = |layer| LayerPaths::read(io::Cursor::new(layer)).unwrap();
            let [in_order, swapped] = [[lower, upper], [upper, lower]].map(|layers| {
                let mut files = Files::new();
                for layer in [&base].into_iter().chain(layers) { unpack(&mut files, layer); }
                files
            });
            if paths(upper).is_independent_of(&paths(lower)) {
                prop_assert_eq!(in_order, swapped);
            } else {
                // The layers have one path in common at least.
                let top = |path: &String| path.split('/').next().map(String::from);
                prop_assert!(actions[2..4].iter().any(|(path, _)| top(path) == top(&actions[4].0)));
            }
        }
    }
}
