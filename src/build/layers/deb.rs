//! Splits a deb in two: a layer of its large files, and an uncompressed "stripped" deb in which
//! those files are empty.
//!
//! dpkg installs the stripped deb with `path-exclude` rules for those files. It still records them,
//! runs every script and trigger in its usual order, and finds the files already in place.
//!
//! The layer depends only on the deb, so images can share it. `Store` is cudabox's cache on disk. A
//! `Blob` is the hash and size of a file, not its content.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufWriter, Read, Seek, Write};
use std::path::Path;

use md5::{Digest, Md5};
use tar::EntryType;

use super::payload_writer::PayloadWriter;
use super::unpack::{UnpackOutput, map_unpack_error};
use crate::formats::deb::read_member;
use crate::formats::tar_entries::{self, TarEntry, TarPath};
use crate::host::store::{BlobWriter, Store};
use crate::model::{Blob, Result, SafeName};
use crate::plan::layers::is_static_library;

/// The minimum size of a file that goes into the layer. dpkg tests every file against every
/// `path-exclude` rule, so small files are not worth a rule.
const LARGE_FILE_BYTES: u64 = 256 << 10;
/// The size from which a deb's large files are divided among several layers.
const HUGE_DEB_BYTES: u64 = 300_000_000;
/// The size at which one of those layers is complete.
const PART_BYTES: u64 = 150_000_000;
/// The folders of `/usr/share` that slim base images tell dpkg to leave out.
const OFTEN_EXCLUDED_FOLDERS: [&str; 6] = ["doc", "groff", "info", "lintian", "locale", "man"];

/// A deb to unpack.
#[derive(Clone, Debug, serde::Serialize)]
pub struct DebInput {
    pub name: SafeName,
    pub blob: Blob,
    /// How to split the deb. If this is `None`, dpkg installs all of its files.
    pub split: Option<SplitOptions>,
}

/// The settings for a deb that is split.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct SplitOptions {
    /// Whether static libraries keep their content. If not, they are emptied.
    pub keeps_static: bool,
    /// The size at which a layer is complete, so that further files go into another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_bytes: Option<u64>,
}

impl SplitOptions {
    /// Returns the settings for a deb of this size.
    ///
    /// A very large deb gets several layers. Docker then loads the first while the others are being
    /// unpacked, which takes about as long.
    pub fn new(deb_size: u64, keeps_static: bool) -> Self {
        Self {
            keeps_static,
            part_bytes: (deb_size >= HUGE_DEB_BYTES).then_some(PART_BYTES),
        }
    }
}

/// Returns about how many layers a deb of this size has beyond its first. A part holds whole files,
/// so it is usually twice [`PART_BYTES`], and its files compress to half their size.
pub fn likely_extra_parts(deb_size: u64) -> usize {
    if deb_size < HUGE_DEB_BYTES {
        return 0;
    }
    (deb_size / PART_BYTES) as usize
}

impl DebInput {
    /// Writes the stripped deb, and the layers of large files if there are any. `on_part` receives
    /// each layer but the last as soon as it is complete.
    pub fn unpack(&self, store: &Store, on_part: &dyn Fn(Blob)) -> Result<UnpackOutput> {
        let mut deb = store.open(&self.blob, self.name.as_str())?;
        let part_bytes = self.split.and_then(|split| split.part_bytes);
        let mut layer = PayloadWriter::new(store, part_bytes, on_part)?;
        let mut stripped = store.writer()?;
        let mut splitter = DebSplitter {
            split: self.split,
            md5sums: self.split.is_some().then(Md5Sums::default),
            ..DebSplitter::default()
        };
        let result = splitter.run(&mut deb, &mut layer, &mut stripped, store.root());
        map_unpack_error(result, store, self.name.as_str())?;

        let other_paths = splitter.other_paths;
        let payload = layer.finish()?;
        Ok(UnpackOutput {
            payload,
            stripped_deb: Some(stripped.finish()?),
            other_paths,
            ..UnpackOutput::default()
        })
    }
}

/// Sends each entry of one deb to the layer or to the stripped deb.
#[derive(Default)]
struct DebSplitter {
    split: Option<SplitOptions>,
    /// The checksums being computed for a package that ships none. dpkg would compute them itself,
    /// but it does not see the large files.
    md5sums: Option<Md5Sums>,
    /// The package's configuration files, which dpkg must install itself.
    conffiles: HashSet<String>,
    /// The modes of the package's folders that root owns.
    root_owned_folders: HashMap<TarPath, u32>,
    /// The paths that are left to dpkg, apart from folders.
    other_paths: Vec<String>,
}

impl DebSplitter {
    /// Reads the whole deb, and writes both outputs.
    fn run(
        &mut self,
        deb: &mut (impl BufRead + Seek),
        layer: &mut PayloadWriter,
        stripped: &mut BlobWriter,
        temporary_folder: &Path,
    ) -> io::Result<()> {
        let mut control = Vec::new();
        read_member(&mut *deb, "control.tar", |tar| {
            tar_entries::for_each_entry(tar, |entry, bytes| {
                self.add_control_entry(entry, bytes, &mut control)
            })
        })?;

        deb.rewind()?;
        let mut data = BufWriter::new(tempfile::tempfile_in(temporary_folder)?);
        read_member(&mut *deb, "data.tar", |tar| {
            tar_entries::for_each_entry(tar, |entry, bytes| {
                self.add_data_entry(entry, bytes, layer, &mut data)
            })
        })?;

        if let Some(Md5Sums { text, .. }) = &self.md5sums {
            write_for_dpkg(
                TarEntry::file("md5sums", text.len() as u64, false),
                &mut &text[..],
                &mut control,
            )?;
        }
        tar_entries::write_end(&mut control)?;
        tar_entries::write_end(&mut data)?;

        let mut data = data.into_inner()?;
        let size = data.stream_position()?;
        data.rewind()?;
        // A deb is an `ar` archive of three members. The first has the format's version, 2.0.
        let mut ar = ar::Builder::new(stripped);
        ar.append(&ar::Header::new("debian-binary".into(), 4), &b"2.0\n"[..])?;
        ar.append(
            &ar::Header::new("control.tar".into(), control.len() as u64),
            &control[..],
        )?;
        ar.append(&ar::Header::new("data.tar".into(), size), data)
    }

    fn add_control_entry(
        &mut self,
        entry: TarEntry,
        data: &mut dyn Read,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        if entry.path == b"md5sums" {
            // The package ships its own checksums, so none need to be computed.
            self.md5sums = None;
        }
        if entry.path != b"conffiles" {
            return write_for_dpkg(entry, data, out);
        }
        let text = io::read_to_string(data)?;
        self.conffiles = text
            .lines()
            .map(|line| line.trim().trim_start_matches('/').to_owned())
            .collect();
        write_for_dpkg(entry, &mut text.as_bytes(), out)
    }

    fn add_data_entry(
        &mut self,
        mut entry: TarEntry,
        data: &mut dyn Read,
        layer: &mut PayloadWriter,
        stripped: &mut dyn Write,
    ) -> io::Result<()> {
        let path = String::from_utf8_lossy(&entry.path).into_owned();
        let empties_static_libraries = self.split.is_some_and(|split| !split.keeps_static);
        if empties_static_libraries
            && entry.kind().is_file()
            && is_static_library(&format!("/{path}"))
        {
            entry.header.set_size(0);
            return write_for_dpkg(entry, data, stripped);
        }
        let mut data = Md5Reader {
            data,
            md5: self.md5sums.is_some().then(Md5::default),
        };
        if self.belongs_in_layer(&entry, &path, layer) {
            layer.add(&entry, &mut data, &self.root_owned_folders)?;
            write_for_dpkg(
                TarEntry::file(entry.path.clone(), 0, false),
                &mut io::empty(),
                stripped,
            )?;
        } else {
            if !entry.kind().is_dir() {
                self.other_paths.push(path);
            } else if is_owned_by_root(&entry) {
                self.root_owned_folders
                    .insert(entry.path.clone(), entry.header.mode()?);
            }
            write_for_dpkg(entry.clone(), &mut data, stripped)?;
        }
        if let Some((md5sums, md5)) = self.md5sums.as_mut().zip(data.md5) {
            md5sums.add(&entry, md5);
        }
        Ok(())
    }

    /// Returns whether an entry can go into the layer rather than through dpkg.
    ///
    /// Only `/usr` and `/opt` qualify. The symlinks of the merged `/usr`, and the files that dpkg
    /// treats specially, lie outside them.
    fn belongs_in_layer(&self, entry: &TarEntry, path: &str, layer: &PayloadWriter) -> bool {
        let is_large = match entry.kind() {
            EntryType::Regular => entry.size() >= LARGE_FILE_BYTES,
            // A hard link goes into the layer if its target did.
            EntryType::Link => layer.has_file(&entry.link),
            _ => false,
        };
        let is_often_excluded = || {
            path.strip_prefix("usr/share/").is_some_and(|rest| {
                OFTEN_EXCLUDED_FOLDERS
                    .iter()
                    .any(|folder| rest.starts_with(folder))
            })
        };
        let has_root_owned_parents = || {
            tar_entries::ancestors(&entry.path)
                .all(|folder| self.root_owned_folders.contains_key(folder))
        };
        self.split.is_some()
            && is_large
            && is_owned_by_root(entry)
            && (path.starts_with("usr/") || path.starts_with("opt/"))
            && !is_often_excluded()
            && !self.conffiles.contains(path)
            // The path becomes a glob pattern on one line of dpkg's configuration. It must
            // therefore be short enough for that line, and have no wildcards or spaces.
            && path.len() < 900
            && path.chars().all(|c| c.is_ascii_alphanumeric() || "/+-._~@:".contains(c))
            && has_root_owned_parents()
    }
}

/// The text of a package's `md5sums` file, as it is being built.
#[derive(Default)]
struct Md5Sums {
    by_path: HashMap<TarPath, String>,
    text: Vec<u8>,
}

impl Md5Sums {
    fn add(&mut self, entry: &TarEntry, md5: Md5) {
        let sum = match entry.kind() {
            EntryType::Regular => Some(hex::encode(md5.finalize())),
            EntryType::Link => self.by_path.get(&entry.link).cloned(),
            _ => None,
        };
        if let Some(sum) = sum {
            self.text
                .extend([sum.as_bytes(), b"  ", &entry.path, b"\n"].concat());
            self.by_path.insert(entry.path.clone(), sum);
        }
    }
}

/// A reader that can also hash what passes through it.
struct Md5Reader<'a> {
    data: &'a mut dyn Read,
    md5: Option<Md5>,
}

impl Read for Md5Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.data.read(buffer)?;
        if let Some(md5) = &mut self.md5 {
            md5.update(&buffer[..count]);
        }
        Ok(count)
    }
}

fn is_owned_by_root(TarEntry { header, .. }: &TarEntry) -> bool {
    let is_root = |name: Option<&[u8]>| matches!(name, None | Some(b"" | b"root"));
    matches!((header.uid(), header.gid()), (Ok(0), Ok(0)))
        && is_root(header.username_bytes())
        && is_root(header.groupname_bytes())
}

/// Writes an entry with the `./` prefix that dpkg expects of paths.
fn write_for_dpkg(mut entry: TarEntry, data: &mut dyn Read, out: &mut dyn Write) -> io::Result<()> {
    let with_dot_prefix = |path: &[u8]| {
        if path.is_empty() {
            b".".to_vec()
        } else {
            [b"./", path].concat()
        }
    };
    entry.path = with_dot_prefix(&entry.path);
    if entry.is_hard_link() {
        entry.link = with_dot_prefix(&entry.link);
    }
    entry.write(out, data)
}
