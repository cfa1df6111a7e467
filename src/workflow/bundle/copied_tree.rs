//! Describes the files of a `copy` step in a bundle, and unpacks them so that no path or link leads
//! outside their directory.
//!
//! A bundle is one archive with everything that an offline build needs. A `copy` step copies local
//! files into the image, like `COPY` in a Dockerfile. A blob is a file's hash and size, without its
//! contents.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Component, MAIN_SEPARATOR, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::files;
use crate::host::store::Store;
use crate::model::{Blob, Error, IoContext, Result, Sha256};
use crate::plan::{LocalFileKind, LocalFiles};

/// The files, directories and links that one `copy` step copies.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CopiedTree {
    /// Whether the step copies a directory, as opposed to a single file.
    pub is_folder: bool,
    pub entries: Vec<CopiedEntry>,
    /// The mode of every file, if the step overrides the default modes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CopiedEntry {
    /// The path relative to the tree's root, with `/` as the separator.
    pub path: String,
    #[serde(flatten)]
    pub kind: CopiedEntryKind,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum CopiedEntryKind {
    Folder,
    File {
        executable: bool,
        /// The number of distinct modification times in the tree that are older than this file's.
        /// It preserves the order of the files' times, but not the times themselves.
        #[serde(default)]
        rank: u32,
        #[serde(flatten)]
        blob: Blob,
    },
    Link {
        target: String,
    },
}

impl CopiedTree {
    /// Describes local files, and records in `sources` the path of each file's contents.
    pub fn from_local(copied: &LocalFiles, sources: &mut HashMap<Sha256, PathBuf>) -> Result<Self> {
        let mut entries = Vec::new();
        for ((path, kind), rank) in copied.entries.iter().zip(copied.modification_ranks()?) {
            if path == Path::new("") {
                // This entry is the copied directory itself.
                continue;
            }
            let kind = match kind {
                LocalFileKind::Folder => CopiedEntryKind::Folder,
                LocalFileKind::Link(target) => CopiedEntryKind::Link {
                    target: portable_path(target)?,
                },
                LocalFileKind::File { mode } => {
                    let source = copied.source(path);
                    let blob = Blob::of_file(&source).io_context("read", &source)?;
                    sources.insert(blob.sha256, source);
                    CopiedEntryKind::File {
                        // `0o100` is the owner's execute bit.
                        executable: mode & 0o100 != 0,
                        rank: rank as u32,
                        blob,
                    }
                }
            };
            entries.push(CopiedEntry {
                path: portable_path(path)?,
                kind,
            });
        }

        let tree = Self {
            is_folder: copied.is_folder,
            entries,
            mode: copied.mode,
        };
        let fix = "a bundle cannot hold that: list it in .dockerignore, and make the link in a \
                   `run` step";
        tree.check().map_err(|reason| Error::input(reason, fix))?;
        Ok(tree)
    }

    /// Returns the path of each regular file, with its hash and size.
    pub fn files(&self) -> impl Iterator<Item = (&str, Blob)> {
        self.entries.iter().filter_map(|entry| match entry.kind {
            CopiedEntryKind::File { blob, .. } => Some((entry.path.as_str(), blob)),
            _ => None,
        })
    }

    /// Checks that no path or link leads outside the tree.
    pub fn check(&self) -> Result<(), String> {
        if !self.is_folder
            && !matches!(
                self.entries[..],
                [CopiedEntry {
                    kind: CopiedEntryKind::File { .. },
                    ..
                }]
            )
        {
            return Err("a `copy` of a single file does not hold exactly one regular file".into());
        }
        for CopiedEntry { path, kind } in &self.entries {
            if !path.split('/').all(is_plain_name) {
                return Err(format!("the path `{path}` leads outside its folder"));
            }
            if let CopiedEntryKind::Link { target } = kind
                && !link_stays_inside(path, target)
            {
                return Err(format!(
                    "the link `{path}` leads outside its folder, to `{target}`"
                ));
            }
        }
        Ok(())
    }

    /// Unpacks a checked tree into the new directory `root`, and returns the path to copy from.
    ///
    /// Every directory is created before any link and nothing is overwritten, so nothing is ever
    /// written through a link.
    pub fn unpack(&self, store: &Store, root: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(root)?;
        for CopiedEntry { path, kind } in &self.entries {
            let path = root.join(path);
            fs::create_dir_all(if matches!(kind, CopiedEntryKind::Folder) {
                &path
            } else {
                files::folder_of(&path)
            })?;
        }
        for CopiedEntry { path, kind } in &self.entries {
            let path = root.join(path);
            match kind {
                CopiedEntryKind::Folder => {}
                CopiedEntryKind::Link { target } => files::symlink(target.as_ref(), &path)?,
                CopiedEntryKind::File {
                    executable,
                    rank,
                    blob,
                } => {
                    let mut file = File::create_new(&path)?;
                    io::copy(&mut File::open(store.path(&blob.sha256))?, &mut file)?;
                    // The times start in 2001 and are two seconds apart, because FAT stores times
                    // in steps of two seconds, and none before 1980.
                    let seconds = 1_000_000_000 + 2 * u64::from(*rank);
                    file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds))?;
                    files::set_mode(&path, files::world_readable_mode(*executable))?;
                }
            }
        }
        Ok(if self.is_folder {
            root.to_owned()
        } else {
            root.join(&self.entries[0].path)
        })
    }
}

/// Returns whether `text` is a single file name on this system. On Windows, `C:` and `a\..` are
/// not.
fn is_plain_name(text: &str) -> bool {
    Path::new(text)
        .components()
        .eq([Component::Normal(text.as_ref())])
}

/// Returns whether the link at `path` points inside the tree.
///
/// `..` is allowed only at the start of the target. In a target such as `a/..`, `a` may be another
/// link, and `..` would then go up from wherever `a` leads.
fn link_stays_inside(path: &str, target: &str) -> bool {
    if target.is_empty() || target.starts_with('/') {
        return false;
    }
    let components: Vec<_> = target
        .split('/')
        .filter(|component| !["", "."].contains(component))
        .collect();
    let levels_up = components
        .iter()
        .take_while(|component| **component == "..")
        .count();
    let depth = path.matches('/').count();
    levels_up <= depth && components[levels_up..].iter().copied().all(is_plain_name)
}

/// Converts a path to UTF-8 text with `/` as the separator.
fn portable_path(path: &Path) -> Result<String> {
    let fix = "rename it, or list it in .dockerignore";
    let text = path
        .to_str()
        .ok_or_else(|| Error::input(format!("{} is not UTF-8", path.display()), fix))?;
    Ok(text.replace(MAIN_SEPARATOR, "/"))
}
