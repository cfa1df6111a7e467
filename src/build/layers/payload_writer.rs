//! Writes the large files of a deb into a layer, or into several if they are very large.
//!
//! A part is one of those layers. `Store` is cudabox's cache on disk, and a `Blob` is the hash and
//! size of a file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use super::unpack::PackageLayer;
use crate::formats::tar_entries::{self, BLOCK_BYTES, TarEntry, TarPath};
use crate::host::store::{BlobWriter, Store};
use crate::model::{Blob, IoContext, Result};

/// The layers of one deb, while they are being written.
pub struct PayloadWriter<'a> {
    store: &'a Store,
    /// The size at which a part is complete. With `None` there is only one.
    part_bytes: Option<u64>,
    on_part: &'a dyn Fn(Blob),
    part: BlobWriter,
    /// The folders that `part` has.
    part_folders: HashSet<TarPath>,
    earlier_parts: Vec<Blob>,
    folders: BTreeMap<String, u32>,
    files: Vec<String>,
    /// Where the content of each file was written last.
    contents: HashMap<TarPath, WrittenContent>,
}

#[derive(Clone)]
struct WrittenContent {
    /// The position of the part.
    part: usize,
    /// The position of the content in that part.
    offset: u64,
    entry: TarEntry,
}

impl<'a> PayloadWriter<'a> {
    /// `on_part` receives each part but the last as soon as it is complete.
    pub fn new(
        store: &'a Store,
        part_bytes: Option<u64>,
        on_part: &'a dyn Fn(Blob),
    ) -> Result<Self> {
        Ok(Self {
            store,
            part_bytes,
            on_part,
            part: store.writer()?,
            part_folders: HashSet::new(),
            earlier_parts: Vec::new(),
            folders: BTreeMap::new(),
            files: Vec::new(),
            contents: HashMap::new(),
        })
    }

    pub fn has_file(&self, path: &[u8]) -> bool {
        self.contents.contains_key(path)
    }

    /// Adds a file, or a hard link to one that has been added, and its folders with these modes.
    pub fn add(
        &mut self,
        entry: &TarEntry,
        data: &mut dyn Read,
        folder_modes: &HashMap<TarPath, u32>,
    ) -> io::Result<()> {
        let is_full = |limit| self.part.blob().size >= limit;
        if !entry.is_hard_link() && self.part_bytes.is_some_and(is_full) {
            self.begin_part()?;
        }
        for folder in tar_entries::ancestors(&entry.path) {
            if self.part_folders.insert(folder.into()) {
                let mode = folder_modes[folder];
                self.folders
                    .insert(String::from_utf8_lossy(folder).into(), mode);
                TarEntry::folder(folder, mode).write(&mut self.part, io::empty())?;
            }
        }

        let target = self.contents.get(&entry.link).cloned();
        let content = match target.filter(|_| entry.is_hard_link()) {
            None => self.write_content(entry.clone(), data)?,
            // A hard link cannot lead into another layer. It becomes a copy, which later links share.
            Some(mut target) if target.part < self.earlier_parts.len() => {
                let mut part =
                    File::open(self.store.path(&self.earlier_parts[target.part].sha256))?;
                part.seek(SeekFrom::Start(target.offset))?;
                target.entry.path = entry.path.clone();
                let copy = self.write_content(target.entry, &mut BufReader::new(part))?;
                self.contents.insert(entry.link.clone(), copy.clone());
                copy
            }
            Some(target) => {
                let mut link = entry.clone();
                link.link = target.entry.path.clone();
                link.write(&mut self.part, data)?;
                target
            }
        };
        self.contents.insert(entry.path.clone(), content);
        self.files.push(String::from_utf8_lossy(&entry.path).into());
        Ok(())
    }

    fn write_content(
        &mut self,
        entry: TarEntry,
        data: &mut dyn Read,
    ) -> io::Result<WrittenContent> {
        entry.write(&mut self.part, data)?;
        Ok(WrittenContent {
            part: self.earlier_parts.len(),
            offset: self.part.blob().size - entry.size().next_multiple_of(BLOCK_BYTES),
            entry,
        })
    }

    fn begin_part(&mut self) -> io::Result<()> {
        tar_entries::write_end(&mut self.part)?;
        let next = self.store.writer().map_err(io::Error::other)?;
        let complete = std::mem::replace(&mut self.part, next);
        let complete = complete.finish().map_err(io::Error::other)?;
        (self.on_part)(complete);
        self.earlier_parts.push(complete);
        self.part_folders.clear();
        Ok(())
    }

    /// Returns the layers, or `None` if no file was added.
    pub fn finish(mut self) -> Result<Option<PackageLayer>> {
        if self.files.is_empty() {
            return Ok(None);
        }
        tar_entries::write_end(&mut self.part).io_context("write a layer in", self.store.root())?;
        Ok(Some(PackageLayer {
            layer: self.part.finish()?,
            earlier_parts: self.earlier_parts,
            folders: self.folders,
            files: self.files,
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tar::EntryType;

    use super::*;
    use crate::host::Terminal;
    use crate::host::store::Http;

    #[test]
    fn each_part_is_a_complete_layer_and_a_hard_link_into_another_becomes_a_copy() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path(), Http::new(true), Terminal::default());
        let reported = RefCell::new(Vec::new());
        let report = |part| reported.borrow_mut().push(part);
        let mut writer = PayloadWriter::new(&store, Some(1), &report).unwrap();
        let modes = HashMap::from([(b"usr".to_vec(), 0o755)]);
        let link = |path: &str, target: &str| {
            let mut entry = TarEntry::symlink(path, target);
            entry.header.set_entry_type(EntryType::Link);
            (entry, "")
        };
        let entries = [
            (TarEntry::file("usr/a", 5, true), "first"),
            link("usr/a2", "usr/a"),
            (TarEntry::file("usr/b", 6, false), "second"),
            link("usr/a3", "usr/a"),
            link("usr/a4", "usr/a"),
        ];
        for (entry, text) in entries {
            writer.add(&entry, &mut text.as_bytes(), &modes).unwrap();
        }
        let payload = writer.finish().unwrap().unwrap();

        let describe = |layer: Blob| {
            let mut lines = Vec::new();
            let mut tar = store.open(&layer, "a part").unwrap();
            tar_entries::for_each_entry(&mut tar, |entry, data| {
                let [path, link] = [&entry.path, &entry.link].map(|it| String::from_utf8_lossy(it));
                let text = io::read_to_string(data)?;
                lines.push(format!("{path} {link}{text}"));
                Ok(())
            })
            .unwrap();
            lines
        };
        assert_eq!(
            Vec::from_iter(payload.layers().map(describe)),
            [
                &["usr ", "usr/a first", "usr/a2 usr/a"][..],
                &["usr ", "usr/b second", "usr/a3 first", "usr/a4 usr/a3"]
            ]
        );
        assert_eq!(*reported.borrow(), payload.earlier_parts);
        assert_eq!(
            payload.files,
            ["usr/a", "usr/a2", "usr/b", "usr/a3", "usr/a4"]
        );
    }
}
