//! Installs Python wheels into an image layer, as pip would install them into the image's
//! Python environment. It follows Python's binary distribution format.
//!
//! A wheel's RECORD is the CSV file that lists its files with their hashes and sizes. `Store` is
//! cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use pep508_rs::PackageName;
use zip::ZipArchive;
use zip::read::ZipFile;
use zip::result::ZipError;

use super::entry_points::{launchers, shebang};
use super::unpack::{PackageLayer, map_unpack_error};
use crate::formats::tar_entries::{self, TarEntry};
use crate::host::store::Store;
use crate::model::version::PythonVersion;
use crate::model::{Blob, LogError, Result, SafeName, Sha256};
use crate::plan::layers::{DuplicateLibraries, VENV_DIR};
use crate::plan::lock::Wheel;

/// The most that is read of a wheel's RECORD or `entry_points.txt`.
const MAX_TEXT_BYTES: u64 = 64 << 20;

type Zip = ZipArchive<BufReader<File>>;

/// The wheels that share one layer.
#[derive(Clone, Debug, serde::Serialize)]
pub struct WheelGroup {
    pub wheels: Vec<WheelFile>,
    python: PythonVersion,
    /// The folder of the Python environment. The usual one is left out of cache keys.
    #[serde(skip_serializing_if = "is_venv")]
    pub python_dir: &'static str,
    /// The files that are replaced by symlinks: each one's path in its wheel, and the link's
    /// target.
    pub links: BTreeMap<String, String>,
    /// Whether the wheels come from local folders, and so change with every edit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_local: bool,
}

fn is_venv(folder: &&str) -> bool {
    *folder == VENV_DIR
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct WheelFile {
    pub project: PackageName,
    file: SafeName,
    pub blob: Blob,
}

/// Where the content of an installed file comes from.
enum WheelEntry {
    /// A file in a wheel. `wheel` is the wheel's position in the group, and `index` is the file's
    /// position in that wheel's zip archive.
    Zipped {
        wheel: usize,
        index: usize,
        is_script: bool,
    },
    /// A generated file.
    Text { text: Vec<u8>, executable: bool },
    /// A symlink with this target.
    Link(String),
}

impl WheelGroup {
    pub fn new(wheels: &[&Wheel], python: &PythonVersion) -> Self {
        let file = |wheel: &&Wheel| WheelFile {
            project: wheel.name.clone(),
            file: wheel.file.clone(),
            blob: wheel.blob,
        };
        Self {
            wheels: wheels.iter().map(file).collect(),
            python: python.clone(),
            python_dir: VENV_DIR,
            links: BTreeMap::new(),
            is_local: false,
        }
    }

    /// Returns the environment's path in a layer, where paths have no leading slash.
    fn root(&self) -> &str {
        self.python_dir.trim_start_matches('/')
    }

    pub fn site_packages(&self) -> String {
        format!("{}/lib/python{}/site-packages", self.root(), self.python)
    }

    /// Returns the wheels' shared libraries that may duplicate a file of the image. Each comes with
    /// its path in the wheel and the hash from the wheel's RECORD.
    pub fn libraries(&self, store: &Store) -> Result<Vec<(String, Blob)>> {
        let mut libraries = Vec::new();
        for wheel in &self.wheels {
            // The wheel is not hashed, because it may be gigabytes and the RECORD has a checksum.
            // Its hashes only ever select a file that is already in the image.
            let record = File::open(store.path(&wheel.blob.sha256))
                .and_then(|file| Ok(Zip::new(BufReader::new(file))?))
                .and_then(|mut zip| read_record(&mut zip));
            if record.is_err() {
                // This reports a damaged file, and `install` reports a malformed wheel.
                store.open(&wheel.blob, wheel.file.as_str())?;
            }
            for (path, hash_and_size) in record
                .ok_or_log("read a wheel's RECORD")
                .unwrap_or_default()
            {
                if DuplicateLibraries::library_name(&path).is_some()
                    && let Some(blob) = hash_and_size.blob()
                {
                    libraries.push((path, blob));
                }
            }
        }
        Ok(libraries)
    }

    /// Writes the layer that holds all of the group's files, in the order of their paths.
    pub fn install(&self, store: &Store) -> Result<PackageLayer> {
        let mut entries = BTreeMap::new();
        for (position, wheel) in self.wheels.iter().enumerate() {
            let file = store.open(&wheel.blob, wheel.file.as_str())?;
            let result = Zip::new(file)
                .map_err(io::Error::from)
                .and_then(|mut zip| self.entries(position, &mut zip));
            entries.extend(map_unpack_error(result, store, wheel.file.as_str())?);
        }

        let mut layer = store.writer()?;
        let mut folders = BTreeMap::new();
        let mut open_wheel = None;
        for (path, entry) in &entries {
            let result = write_new_ancestors(path, &mut folders, &mut layer)
                .and_then(|()| self.write_entry(store, path, entry, &mut open_wheel, &mut layer));
            map_unpack_error(result, store, &format!("the wheel of /{path}"))?;
        }
        map_unpack_error(tar_entries::write_end(&mut layer), store, "wheels")?;
        Ok(PackageLayer {
            earlier_parts: Vec::new(),
            layer: layer.finish()?,
            folders,
            files: entries.into_keys().collect(),
        })
    }

    /// Writes one file to the layer. `open_wheel` holds the wheel that was read last, and its
    /// position. Only one is open at a time, since there may be more wheels than file descriptors.
    fn write_entry(
        &self,
        store: &Store,
        path: &str,
        entry: &WheelEntry,
        open_wheel: &mut Option<(usize, Zip)>,
        layer: &mut dyn Write,
    ) -> io::Result<()> {
        match entry {
            WheelEntry::Link(target) => {
                TarEntry::symlink(path, target.as_str()).write(layer, io::empty())
            }
            WheelEntry::Text { text, executable } => {
                TarEntry::file(path, text.len() as u64, *executable).write(layer, &text[..])
            }
            WheelEntry::Zipped {
                wheel,
                index,
                is_script,
            } => {
                let zip = match open_wheel.take().filter(|(position, _)| position == wheel) {
                    Some((_, zip)) => zip,
                    None => {
                        let file = File::open(store.path(&self.wheels[*wheel].blob.sha256))?;
                        Zip::new(BufReader::with_capacity(1 << 16, file))?
                    }
                };
                let (_, zip) = open_wheel.insert((*wheel, zip));
                let shebang = is_script.then(|| shebang(self.python_dir));
                copy_zip_entry(zip.by_index(*index)?, path, shebang, layer)
            }
        }
    }

    /// Returns every file that installing one wheel creates, by its path in the image. `wheel` is
    /// the wheel's position in the group.
    fn entries(&self, wheel: usize, zip: &mut Zip) -> io::Result<BTreeMap<String, WheelEntry>> {
        let site_packages = self.site_packages();
        let dist_info = dist_info_folder(zip)?;
        let declared_rows = read_record(zip)?;

        let mut entries = BTreeMap::new();
        // The RECORD rows of the files that are installed unchanged, by their paths in the image.
        let mut unchanged_rows = HashMap::new();
        for (index, name) in zip.file_names().enumerate() {
            let name = name?;
            if name.ends_with('/') {
                continue;
            }
            let name = String::from_utf8_lossy(&tar_entries::normalize_path(name.as_bytes())?)
                .into_owned();
            let (path, is_script) = self.destination(wheel, &name)?;
            if !is_script && let Some(row) = declared_rows.get(&name) {
                unchanged_rows.insert(path.clone(), row);
            }
            let link = self.links.get(&name).cloned().map(WheelEntry::Link);
            entries.insert(
                path,
                link.unwrap_or(WheelEntry::Zipped {
                    wheel,
                    index,
                    is_script,
                }),
            );
        }

        let entry_points = read_text(zip, &format!("{dist_info}/entry_points.txt"))?;
        for (name, text) in launchers(&entry_points, self.python_dir)? {
            let path = format!("{}/bin/{name}", self.root());
            unchanged_rows.remove(&path);
            entries.insert(
                path,
                WheelEntry::Text {
                    text: text.into(),
                    executable: true,
                },
            );
        }

        let metadata_file = |name: &str, text: Vec<u8>| {
            (
                format!("{site_packages}/{dist_info}/{name}"),
                WheelEntry::Text {
                    text,
                    executable: false,
                },
            )
        };
        // RECORD lists itself, so it is added empty before its text is known.
        entries.extend([
            metadata_file("INSTALLER", "cudabox\n".into()),
            metadata_file("REQUESTED", Vec::new()),
            metadata_file("RECORD", Vec::new()),
        ]);
        let record = record_text(entries.keys(), &unchanged_rows, self)?;
        entries.extend([metadata_file("RECORD", record)]);
        Ok(entries)
    }

    /// Returns the path in the image of a wheel's file, and whether the file is a script.
    fn destination(&self, wheel: usize, name: &str) -> io::Result<(String, bool)> {
        // A file in `NAME.data/SCHEME/` goes to that scheme's folder, and any other to
        // site-packages.
        let (scheme, rest) = match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            [first, scheme, rest] if first.ends_with(".data") => (scheme, rest),
            _ => ("purelib", name),
        };
        let root = self.root();
        let folder = match scheme {
            "purelib" | "platlib" => self.site_packages(),
            "scripts" => format!("{root}/bin"),
            "headers" => format!(
                "{root}/include/site/python{}/{}",
                self.python, self.wheels[wheel].project
            ),
            "data" => root.into(),
            _ => {
                return Err(io::Error::other(format!(
                    "{name} is in an unknown .data subfolder"
                )));
            }
        };
        Ok((format!("{folder}/{rest}"), scheme == "scripts"))
    }
}

/// Writes the parent folders of `path` that are not in `folders` yet, and adds them to it.
pub fn write_new_ancestors(
    path: &str,
    folders: &mut BTreeMap<String, u32>,
    layer: &mut dyn Write,
) -> io::Result<()> {
    for folder in tar_entries::ancestors(path.as_bytes()) {
        if folders
            .insert(String::from_utf8_lossy(folder).into_owned(), 0o755)
            .is_none()
        {
            TarEntry::folder(folder, 0o755).write(layer, io::empty())?;
        }
    }
    Ok(())
}

/// Copies a wheel's file into the layer. A script's `#!python` line becomes `script_shebang`.
fn copy_zip_entry(
    file: ZipFile<impl Read>,
    path: &str,
    script_shebang: Option<String>,
    layer: &mut dyn Write,
) -> io::Result<()> {
    // `0o170_000` masks the file type (`S_IFMT`), and `0o100_000` is a regular file (`S_IFREG`).
    let is_regular = |mode: u32| mode & 0o170_000 == 0o100_000;
    let executable = file
        .unix_mode()
        .is_some_and(|mode| is_regular(mode) && mode & 0o111 != 0);
    let mut size = file.size();
    let mut file = BufReader::new(file);
    let mut shebang = Vec::new();
    if let Some(line) = script_shebang
        && file.fill_buf()?.starts_with(b"#!python")
    {
        shebang = line.into();
        size = size.saturating_sub(file.skip_until(b'\n')? as u64) + shebang.len() as u64;
    }
    TarEntry::file(path, size, executable).write(layer, shebang.chain(file))
}

fn dist_info_folder(zip: &Zip) -> io::Result<String> {
    let mut folders = BTreeSet::new();
    for name in zip
        .file_names()
        .filter_map(|name| name.ok_or_log("read a file name in a wheel"))
    {
        if let Some((folder, _)) = name.split_once('/')
            && folder.ends_with(".dist-info")
        {
            folders.insert(folder.to_owned());
        }
    }
    match folders.pop_first() {
        Some(folder) if folders.is_empty() => Ok(folder),
        _ => Err(io::Error::other(
            "it must have exactly one .dist-info folder",
        )),
    }
}

/// Returns the text of a file in the wheel, or an empty string if there is no such file.
fn read_text(zip: &mut Zip, name: &str) -> io::Result<String> {
    match zip.by_name(name) {
        Err(ZipError::FileNotFound) => Ok(String::new()),
        file => io::read_to_string(file?.take(MAX_TEXT_BYTES)),
    }
}

/// The hash and size of a file, as a wheel's RECORD spells them.
struct RecordRow {
    hash: String,
    size: String,
}

impl RecordRow {
    /// Returns `None` unless the row has a SHA-256 hash and a size.
    fn blob(&self) -> Option<Blob> {
        let hash = BASE64_URL_SAFE_NO_PAD
            .decode(self.hash.strip_prefix("sha256=")?)
            .ok()?;
        Some(Blob {
            size: self.size.parse().ok()?,
            sha256: hex::encode(hash).parse::<Sha256>().ok()?,
        })
    }
}

/// Returns the rows of a wheel's RECORD by path. Malformed rows are skipped.
fn read_record(zip: &mut Zip) -> io::Result<BTreeMap<String, RecordRow>> {
    let text = read_text(zip, &format!("{}/RECORD", dist_info_folder(zip)?))?;
    let reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let rows = reader
        .into_deserialize()
        .filter_map(|row| row.ok_or_log("parse a row of a wheel's RECORD"));
    Ok(rows
        .map(|(path, hash, size)| (path, RecordRow { hash, size }))
        .collect())
}

/// Returns the RECORD of an installed wheel, whose paths are relative to `site_packages`. A path
/// that is not in `rows` is listed without a hash and size.
fn record_text<'a>(
    paths: impl Iterator<Item = &'a String>,
    rows: &HashMap<String, &RecordRow>,
    group: &WheelGroup,
) -> io::Result<Vec<u8>> {
    let site_packages = group.site_packages();
    let mut record = csv::Writer::from_writer(Vec::new());
    for path in paths {
        let (hash, size) = rows
            .get(path)
            .map_or(("", ""), |row| (&row.hash, &row.size));
        let relative_path = match path.strip_prefix(&format!("{site_packages}/")) {
            Some(inside) => inside.to_owned(),
            // `site_packages` is three folders below the virtual environment.
            None => format!("../../..{}", &path[group.root().len()..]),
        };
        record.write_record([&relative_path, hash, size])?;
    }
    record.into_inner().map_err(|error| error.into_error())
}
