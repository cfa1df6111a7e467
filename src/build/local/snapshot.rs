//! Hashes the files of a Python package in a local folder, and computes the key under which its
//! build backend's wheel is cached.
//!
//! A native file is one that a compiler or its build system may read, such as a `.cu` file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use crate::formats::tar_entries::{self, TarEntry};
use crate::formats::wheel::FolderMetadata;
use crate::model::{Blob, CacheKey, IoContext, Result, pattern};
use crate::plan::{LocalFileKind, LocalFiles, is_native_file};

/// The state of a package's files at one time.
pub struct SourceSnapshot {
    /// The hash and the executable bit of each regular file, by its path with `/` as the separator.
    pub files: BTreeMap<String, (Blob, bool)>,
    /// A hash of what the backend reads, apart from the files that it only copies.
    pub key: CacheKey,
    /// The files that a native file includes, and whose own names do not look native.
    pub included: BTreeSet<String>,
}

impl SourceSnapshot {
    /// Reads the files, and writes the same bytes to `archive` as an sdist-like tar.
    ///
    /// The key of a package that is not compiled covers everything but the code of its modules. The
    /// key of a compiled one covers only what could change the compiler's output.
    pub fn read(
        files: &LocalFiles,
        is_compiled: bool,
        mut archive: Option<&mut dyn Write>,
    ) -> Result<Self> {
        let metadata = FolderMetadata::read(&files.root).io_context("read", &files.root)?;
        let mut hashes = BTreeMap::new();
        let included = included_files(files)?;
        let native_folders = native_folders(files);
        let mut inputs = vec![(String::new(), metadata.compiler_settings)];
        for (entry, kind) in &files.entries {
            let name = with_slashes(entry);
            let archived_name = format!("source/{name}");
            let source = files.source(entry);
            let is_executable = match kind {
                LocalFileKind::Folder => continue,
                LocalFileKind::File { mode } => mode & 0o100 != 0,
                LocalFileKind::Link(target) => {
                    let target = target.to_string_lossy().into_owned();
                    if let Some(archive) = &mut archive {
                        let link = TarEntry::symlink(archived_name, target.as_str());
                        link.write(*archive, io::empty())
                            .io_context("archive", &source)?;
                    }
                    inputs.push((name, target));
                    continue;
                }
            };
            let is_module = name.ends_with(".py");
            let mut bytes = Vec::new();
            let blob = if is_module || archive.is_some() {
                bytes = fs::read(&source).io_context("read", &source)?;
                Blob::of(&bytes)
            } else {
                Blob::of_file(&source).io_context("read", &source)?
            };
            if let Some(archive) = &mut archive {
                let file = TarEntry::file(archived_name, blob.size, is_executable);
                file.write(*archive, &bytes[..])
                    .io_context("archive", &source)?;
            }

            let is_input = if is_compiled && name == "pyproject.toml" {
                false
            } else {
                metadata.build_files.contains(entry)
                    || included.contains(&name)
                    || (is_compiled
                        && is_module
                        && entry.parent().is_some_and(|it| native_folders.contains(it)))
                    || (!is_module && (!is_compiled || is_native_file(entry)))
            };
            if is_input {
                inputs.push((name.clone(), format!("{} {is_executable}", blob.sha256)));
            } else if is_module {
                let version = version_lines(&bytes);
                if !is_compiled || !version.is_empty() || is_top_level_package(files, entry) {
                    inputs.push((name.clone(), version));
                }
            }
            hashes.insert(name, (blob, is_executable));
        }
        if let Some(archive) = archive {
            tar_entries::write_end(archive).io_context("archive", &files.root)?;
        }
        Ok(Self {
            files: hashes,
            included,
            key: CacheKey::new("sources of a wheel", inputs),
        })
    }
}

/// Returns the subfolders that have native sources and are not Python packages. A script in such a
/// folder usually generates code.
fn native_folders(files: &LocalFiles) -> BTreeSet<&Path> {
    let paths = files.entries.iter().map(|(entry, _)| entry.as_path());
    let mut folders = BTreeSet::from_iter(
        paths
            .filter(|it| is_native_file(it))
            .filter_map(Path::parent),
    );
    folders.retain(|folder| {
        *folder != Path::new("") && !files.source(&folder.join("__init__.py")).exists()
    });
    folders
}

fn with_slashes(path: &Path) -> String {
    path.to_string_lossy()
        .replace(std::path::MAIN_SEPARATOR, "/")
}

/// Follows the `include` lines of the native files. A file counts if its name is included from any
/// folder, since the compiler's search path is not known.
fn included_files(files: &LocalFiles) -> Result<BTreeSet<String>> {
    let regular = files
        .entries
        .iter()
        .filter(|(_, kind)| matches!(kind, LocalFileKind::File { .. }))
        .map(|(entry, _)| entry);
    let (mut pending, others): (Vec<_>, Vec<_>) = regular.partition(|entry| is_native_file(entry));
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for entry in others {
        by_name
            .entry(entry.file_name().unwrap_or_default().to_owned())
            .or_default()
            .push(entry);
    }
    let include = pattern!(r#"(?m)^[ \t]*#?[ \t]*(?:include|embed)[ \t]*[<"']([^>"'\n]+)"#);
    let mut included = BTreeSet::new();
    while let Some(entry) = pending.pop() {
        let source = files.source(entry);
        let bytes = fs::read(&source).io_context("read", &source)?;
        for path in include.values(&String::from_utf8_lossy(&bytes)) {
            let name = Path::new(path).file_name().unwrap_or_default();
            for found in by_name.remove(name).unwrap_or_default() {
                included.insert(with_slashes(found));
                pending.push(found);
            }
        }
    }
    Ok(included)
}

/// Returns the lines of a module from which a backend may read the package's version.
fn version_lines(module: &[u8]) -> String {
    let text = String::from_utf8_lossy(module);
    let assignment = pattern!(r"^((?:__version\w*|_?VERSION|version)\b[^=\n]*=.*)");
    assignment.values(&text).collect()
}

/// Returns whether `entry` is the `__init__.py` of a package that is not inside another one.
fn is_top_level_package(files: &LocalFiles, entry: &Path) -> bool {
    entry.ends_with("__init__.py")
        && (entry.ancestors().nth(2))
            .is_some_and(|parent| !files.root.join(parent).join("__init__.py").exists())
}
