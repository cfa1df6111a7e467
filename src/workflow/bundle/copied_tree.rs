//! What a `copy` step takes, in a form that cannot lead out of the folder in which it is laid out.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::files;
use crate::host::store::Store;
use crate::model::{Blob, Error, IoContext, Result, Sha256};
use crate::plan::{LocalFileKind, LocalFiles};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Tree {
    /// Otherwise it is one file.
    pub is_folder: bool,
    pub entries: Vec<Entry>,
    /// The mode of every file, if they are not to have the usual ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Names joined by `/`.
    pub path: String,
    #[serde(flatten)]
    pub kind: Kind,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Kind {
    Folder,
    File {
        executable: bool,
        /// How many different times of the tree's files are older than this file's.
        #[serde(default)]
        rank: u32,
        #[serde(flatten)]
        blob: Blob,
    },
    Link {
        target: String,
    },
}

impl Tree {
    /// Notes in `sources` where each file's bytes are.
    pub fn of(copied: &LocalFiles, sources: &mut HashMap<Sha256, PathBuf>) -> Result<Self> {
        let text = |path: &Path| {
            let fix = "rename it, or list it in .dockerignore";
            let text = path.to_str().ok_or_else(|| Error::input(format!("{} is not UTF-8", path.display()), fix))?;
            Ok::<_, Error>(text.replace(std::path::MAIN_SEPARATOR, "/"))
        };
        let mut entries = Vec::new();
        let ranked = copied.entries.iter().zip(copied.ranks()?);
        for ((path, kind), rank) in ranked.filter(|((path, _), _)| path != Path::new("")) {
            let kind = match kind {
                LocalFileKind::Folder => Kind::Folder,
                LocalFileKind::Link(target) => Kind::Link { target: text(target)? },
                LocalFileKind::File { mode } => {
                    let from = copied.source(path);
                    let blob = Blob::of_file(&from).or_cannot("read", &from)?;
                    sources.insert(blob.sha256, from);
                    Kind::File { executable: mode & 0o100 != 0, rank: rank as u32, blob }
                }
            };
            entries.push(Entry { path: text(path)?, kind });
        }
        let tree = Self { is_folder: copied.is_folder, entries, mode: copied.mode };
        let fix = "a bundle cannot hold that: list it in .dockerignore, and make the link in a `run` step";
        tree.check().map(|()| tree).map_err(|why| Error::input(why, fix))
    }

    pub fn files(&self) -> impl Iterator<Item = (&str, Blob)> {
        self.entries.iter().filter_map(|entry| match entry.kind {
            Kind::File { blob, .. } => Some((entry.path.as_str(), blob)),
            _ => None,
        })
    }

    pub fn check(&self) -> Result<(), String> {
        if !self.is_folder && !matches!(self.entries[..], [Entry { kind: Kind::File { .. }, .. }]) {
            return Err("a `copy` of one file has something else".into());
        }
        for Entry { path, kind } in &self.entries {
            if !path.split('/').all(is_name) {
                return Err(format!("the path `{path}` leads outside its folder"));
            }
            let Kind::Link { target } = kind else { continue };
            // A `..` after a name would climb from wherever that name leads, which may be another link's end.
            let steps: Vec<_> = target.split('/').filter(|step| !["", "."].contains(step)).collect();
            let (climb, descent) = steps.split_at(steps.iter().take_while(|step| **step == "..").count());
            let stays = climb.len() <= path.matches('/').count() && descent.iter().copied().all(is_name);
            if !stays || target.starts_with('/') || target.is_empty() {
                return Err(format!("the link `{path}` leads outside its folder, to `{target}`"));
            }
        }
        Ok(())
    }

    /// Lays out a checked tree in a new folder, and gives what the step must copy.
    ///
    /// Every folder is made before any link, and nothing is replaced, so nothing is written through a link.
    pub fn lay_out(&self, store: &Store, root: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(root)?;
        for Entry { path, kind } in &self.entries {
            let path = root.join(path);
            fs::create_dir_all(if matches!(kind, Kind::Folder) { &path } else { files::folder_of(&path) })?;
        }
        for Entry { path, kind } in &self.entries {
            let path = root.join(path);
            match kind {
                Kind::Folder => {}
                Kind::Link { target } => files::link(target.as_ref(), &path)?,
                Kind::File { executable, rank, blob } => {
                    let mut file = File::create_new(&path)?;
                    io::copy(&mut File::open(store.path(&blob.sha256))?, &mut file)?;
                    // FAT keeps a time to two seconds, and none before 1980.
                    file.set_modified(UNIX_EPOCH + Duration::from_secs(1_000_000_000 + 2 * u64::from(*rank)))?;
                    files::set_mode(&path, files::usual_mode(*executable))?;
                }
            }
        }
        Ok(if self.is_folder { root.to_owned() } else { root.join(&self.entries[0].path) })
    }
}

/// One step down, on this system: on Windows `C:` and `a\..` are not.
fn is_name(text: &str) -> bool {
    Path::new(text).components().eq([Component::Normal(text.as_ref())])
}
