//! Links conda packages into an image layer, straight from their archives.
//!
//! To link is conda's word for installing a package's files into an environment, whose folder is
//! called the prefix. Nothing is written to this machine's file system by its path in the archive.
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::bytecode::BytecodeLedger;
use super::clashes::resolve_in_prefix;
use super::record;
use crate::build::layers::entry_points::parse_launcher;
use crate::build::layers::unpack::{PackageLayer, UnpackOutput, map_unpack_error};
use crate::formats::conda::{CondaArchive, CondaInfo, CondaPath, PrefixReplacer};
use crate::formats::tar_entries::{self, TarEntry};
use crate::host::store::Store;
use crate::model::conda::CONDA_PREFIX;
use crate::model::{Result, SafeName};
use crate::plan::lock::CondaPackage;

/// The size above which a text file with a placeholder is kept on disk until its size is known.
const MAX_TEXT_IN_MEMORY: usize = 4 << 20;

/// The conda packages that share one layer.
#[derive(Clone, Debug, Serialize)]
pub struct CondaGroup {
    /// The packages, in the order of their installation.
    pub packages: Vec<CondaPackage>,
    /// Python's `site-packages` folder in the prefix, if one of the packages may need it.
    pub site_packages: Option<String>,
    /// The paths that must go elsewhere because of another package, by package and path. A path
    /// with no destination is left out.
    pub overrides: BTreeMap<SafeName, BTreeMap<String, Option<String>>>,
}

/// What one package installs. It is stored in the cache as JSON.
#[derive(Serialize, Deserialize)]
pub struct LinkedPackage {
    pub name: SafeName,
    /// The paths in the prefix, before any override.
    pub paths: BTreeMap<String, LinkedPath>,
    /// The Python modules that have no valid bytecode.
    pub modules: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LinkedPath {
    /// A file, with the hash that its package declares.
    File(Option<String>),
    /// A symlink with this target.
    Link(String),
    Folder,
}

impl CondaGroup {
    /// Writes the group's layer.
    pub fn link(&self, store: &Store) -> Result<UnpackOutput> {
        let mut out = store.writer()?;
        let mut layer = PrefixLayer {
            out: &mut out,
            folders: BTreeMap::new(),
            files: HashSet::new(),
        };
        // The last package wins a path that several have, and a layer may hold a path only once.
        let mut conda_packages = Vec::new();
        for package in self.packages.iter().rev() {
            let file = store.open(&package.blob, package.file.as_str())?;
            let linker = PackageLinker {
                group: self,
                package,
                layer: &mut layer,
                temporary_folder: store.root(),
                paths: BTreeMap::new(),
                bytecode: BytecodeLedger::default(),
            };
            let linked = CondaArchive::open(file, package.file.as_str(), store.root())
                .and_then(|(mut archive, info)| linker.link(&mut archive, &info));
            conda_packages.push(map_unpack_error(linked, store, package.file.as_str())?);
        }
        let folders = layer.folders;
        map_unpack_error(tar_entries::write_end(&mut out), store, "conda packages")?;
        Ok(UnpackOutput {
            payload: Some(PackageLayer {
                earlier_parts: Vec::new(),
                layer: out.finish()?,
                folders,
                files: Vec::new(),
            }),
            conda_packages,
            ..UnpackOutput::default()
        })
    }
}

/// A layer that is being written. Its paths have no leading slash.
struct PrefixLayer<'a> {
    out: &'a mut dyn Write,
    folders: BTreeMap<String, u32>,
    /// The files and links.
    files: HashSet<String>,
}

impl PrefixLayer<'_> {
    /// Writes an entry whose path is relative to the prefix, with the folders above it.
    ///
    /// Returns `false`, and writes nothing, if the layer has that path or has no folder above it.
    /// `clashes` deals with the second case.
    fn add(&mut self, mut entry: TarEntry, data: impl Read) -> io::Result<bool> {
        let path = in_layer(&String::from_utf8_lossy(&entry.path));
        let ancestors = || path.match_indices('/').map(|(end, _)| &path[..end]);
        if self.folders.contains_key(&path)
            || self.files.contains(&path)
            || ancestors().any(|folder| self.files.contains(folder))
        {
            return Ok(false);
        }
        for folder in ancestors() {
            if !self.folders.contains_key(folder) {
                self.folders.insert(folder.into(), 0o755);
                TarEntry::folder(folder, 0o755).write(self.out, io::empty())?;
            }
        }
        entry.path = path.clone().into();
        entry.write(self.out, data)?;
        if entry.kind().is_dir() {
            self.folders.insert(path, 0o755);
        } else {
            self.files.insert(path);
        }
        Ok(true)
    }

    fn add_text(&mut self, path: &str, text: &str, executable: bool) -> io::Result<bool> {
        let file = TarEntry::file(path, text.len() as u64, executable);
        self.add(file, text.as_bytes())
    }
}

fn in_layer(path: &str) -> String {
    format!("{}/{path}", CONDA_PREFIX.trim_start_matches('/'))
}

fn refusal<T>(reason: String) -> io::Result<T> {
    Err(io::Error::other(reason))
}

/// Links one package.
struct PackageLinker<'a, 'b> {
    group: &'a CondaGroup,
    package: &'a CondaPackage,
    layer: &'a mut PrefixLayer<'b>,
    temporary_folder: &'a Path,
    paths: BTreeMap<String, LinkedPath>,
    bytecode: BytecodeLedger,
}

/// A path that the package lists, with its place in the prefix.
#[derive(Clone, Copy)]
struct PlacedPath<'a> {
    listed: &'a CondaPath,
    path: &'a str,
}

impl PackageLinker<'_, '_> {
    fn link(mut self, archive: &mut CondaArchive, info: &CondaInfo) -> io::Result<LinkedPackage> {
        let name = &self.package.name;
        let pre_link = format!("bin/.{name}-pre-link.sh");
        if info.paths.iter().any(|listed| listed.path == pre_link) {
            return refusal("it has a pre-link script, which conda has deprecated".into());
        }
        let site_packages = match &self.group.site_packages {
            _ if !info.is_noarch_python() => None,
            Some(folder) => Some(folder.as_str()),
            None => return refusal("it needs Python, which the environment lacks".into()),
        };
        let places = Vec::from_iter(info.paths.iter().map(|it| place(&it.path, site_packages)));
        let placed = info.paths.iter().zip(&places);
        let placed = Vec::from_iter(placed.map(|(listed, path)| PlacedPath { listed, path }));

        // An entry point replaces a script of the same name.
        for line in info.entry_points.iter().filter(|_| site_packages.is_some()) {
            let (command, text) = parse_launcher(line, CONDA_PREFIX)?;
            let path = format!("bin/{command}");
            if let Some(to) = self.destination(&path) {
                self.layer.add_text(&to, &text, true)?;
            }
            self.paths.insert(path, LinkedPath::File(None));
        }
        self.link_files(archive, &placed)?;

        let text = record::json(self.package, info, &self.paths);
        self.layer
            .add_text(&record::path(self.package), &text, false)?;
        let modules = self.bytecode.modules_to_compile(site_packages);
        Ok(LinkedPackage {
            name: name.clone(),
            paths: self.paths,
            modules,
        })
    }

    /// Returns where a path in the prefix is written, or `None` if another package provides it.
    fn destination(&self, path: &str) -> Option<String> {
        let overrides = self.group.overrides.get(&self.package.name);
        let overridden = overrides.and_then(|paths| paths.get(path));
        overridden.cloned().unwrap_or_else(|| Some(path.into()))
    }

    /// Writes the listed paths. As in conda, the archive's other entries are not installed.
    fn link_files(&mut self, archive: &mut CondaArchive, placed: &[PlacedPath]) -> io::Result<()> {
        let mut missing: BTreeMap<&[u8], PlacedPath> = BTreeMap::new();
        for item in placed {
            if item.listed.path_type.as_deref() != Some("directory") {
                missing.insert(item.listed.path.as_bytes(), *item);
            } else if let Some(to) = self.destination(item.path) {
                self.layer.add(TarEntry::folder(to, 0o755), io::empty())?;
                self.paths.insert(item.path.into(), LinkedPath::Folder);
            }
        }

        // The destination and the listing of each file that was written, by its archived path.
        let mut written = HashMap::<_, (String, _)>::new();
        // The hard links that cannot share their target's data, with the path of that target.
        let mut copies = Vec::new();
        archive.for_each_entry(|entry, data| {
            check_entry(&entry)?;
            let Some(item) = missing.remove(&entry.path[..]) else {
                return Ok(());
            };
            let linked = match entry.kind() {
                EntryType::Directory => LinkedPath::Folder,
                EntryType::Symlink => LinkedPath::Link(String::from_utf8_lossy(&entry.link).into()),
                _ => LinkedPath::File(item.listed.sha256.clone()),
            };
            self.paths.insert(item.path.into(), linked);
            let Some(to) = self.destination(item.path) else {
                return Ok(());
            };
            match (entry.kind(), written.get(&entry.link)) {
                (EntryType::Directory, _) => {
                    self.layer.add(TarEntry::folder(to, 0o755), io::empty())?;
                }
                (EntryType::Symlink, _) => {
                    let link = TarEntry::symlink(to, entry.link);
                    self.layer.add(link, io::empty())?;
                }
                (EntryType::Link, Some((target, placeholder)))
                    if *placeholder == item.listed.placeholder() =>
                {
                    let link = TarEntry::hard_link(to, in_layer(target), is_executable(&entry));
                    self.layer.add(link, io::empty())?;
                }
                (EntryType::Link, _) => copies.push((entry.link, item, to)),
                _ => {
                    if self.write_file(&entry, data, item, &to)? {
                        written.insert(entry.path, (to, item.listed.placeholder()));
                    }
                }
            }
            Ok(())
        })?;
        if let Some(item) = missing.values().next() {
            return refusal(format!("it lists {}, but lacks it", item.listed.path));
        }

        // Data can be read once in a pass, so each pass makes one copy of each target.
        while !copies.is_empty() {
            let count = copies.len();
            archive.for_each_entry(|entry, data| {
                let position = copies.iter().position(|(target, ..)| *target == entry.path);
                if let Some(position) = position.filter(|_| entry.kind().is_file()) {
                    let (_, item, to) = copies.remove(position);
                    self.write_file(&entry, data, item, &to)?;
                }
                Ok(())
            })?;
            if copies.len() == count {
                let path = &copies[0].1.listed.path;
                return refusal(format!("its hard link {path} leads to no file"));
            }
        }
        Ok(())
    }

    /// Writes a regular file with its placeholder replaced. Returns whether the layer took it.
    fn write_file(
        &mut self,
        entry: &TarEntry,
        data: &mut dyn Read,
        item: PlacedPath,
        to: &str,
    ) -> io::Result<bool> {
        let placeholder = item.listed.placeholder();
        let head = (self.bytecode).note_file(to, entry, placeholder.is_some(), data)?;
        let data = head.chain(data);
        let file = |size| TarEntry::file(to, size, is_executable(entry));
        let Some(placeholder) = placeholder else {
            return self.layer.add(file(entry.size()), data);
        };
        let mut replaced = PrefixReplacer::new(data, placeholder, CONDA_PREFIX)?;
        if placeholder.is_binary {
            return self.layer.add(file(entry.size()), replaced);
        }
        let mut text = tempfile::spooled_tempfile_in(MAX_TEXT_IN_MEMORY, self.temporary_folder);
        let size = io::copy(&mut replaced, &mut text)?;
        text.rewind()?;
        self.layer.add(file(size), text)
    }
}

/// Returns an archived path's place in the prefix. `site_packages` is given for a `noarch: python`
/// package.
fn place(path: &str, site_packages: Option<&str>) -> String {
    match (path.split_once('/'), site_packages) {
        (Some(("site-packages", rest)), Some(folder)) => format!("{folder}/{rest}"),
        (Some(("python-scripts", rest)), Some(_)) => format!("bin/{rest}"),
        _ => path.into(),
    }
}

fn is_executable(entry: &TarEntry) -> bool {
    entry.header.mode().is_ok_and(|mode| mode & 0o111 != 0)
}

/// Refuses a device or a pipe, and a symlink that leads out of the prefix.
fn check_entry(entry: &TarEntry) -> io::Result<()> {
    let path = String::from_utf8_lossy(&entry.path);
    match entry.kind() {
        EntryType::Regular | EntryType::Directory | EntryType::Link => Ok(()),
        EntryType::Symlink => {
            let target = String::from_utf8_lossy(&entry.link);
            let links = HashMap::from([(&*path, &*target)]);
            match resolve_in_prefix(&path, &links) {
                Some(_) => Ok(()),
                None => refusal(format!("its link {path} leads outside, to {target}")),
            }
        }
        _ => refusal(format!("{path} is not a file, a folder or a link")),
    }
}
