//! A build's inputs: their hash, and their way into the tar that the engine reads.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tar::{EntryType, Header};

use crate::formats::tar_entries::{EPOCH, Member, header};
use crate::host::docker::{TarWriter, hung_up};
use crate::host::store::Store;
use crate::model::{Blob, CacheKey, Cause, Error, Hashing, IoContext, Result};
use crate::plan::dockerfile::{Content, Input};
use crate::plan::{LocalFileKind, LocalFiles};

/// Under [`Times::Positions`], the time of a copy's first entry. Reproducible bases use the times next to zero.
const FIRST_POSITION: u64 = 1000;

/// The copied files as they were when they went into a key.
#[derive(Clone, Default)]
pub struct Hashed(Arc<HashMap<PathBuf, Blob>>);

impl Hashed {
    pub fn size(&self, file: &Path) -> Option<u64> {
        Some(self.0.get(file)?.size)
    }
}

/// The times that copied files are sent with.
#[derive(Clone, Copy)]
pub enum Times {
    All(u64),
    /// Each has its position among the copy's entries, by which it is found again wherever the script puts it.
    Positions,
}

/// The entry that was sent with this time under [`Times::Positions`].
pub fn position(time: Duration) -> Option<usize> {
    time.as_secs().checked_sub(FIRST_POSITION)?.try_into().ok()
}

/// The key of some instructions and of all the files that they read.
pub fn key(instructions: impl Serialize, inputs: &[Input]) -> Result<CacheKey> {
    Ok(key_and_files(instructions, inputs)?.0)
}

/// Returns the same key as [`key`], and the hash of each copied file that went into it.
pub fn key_and_files(instructions: impl Serialize, inputs: &[Input]) -> Result<(CacheKey, Hashed)> {
    let of_file = |path: &Path| Blob::of_file(path).or_cannot("read", path);
    let mut keys = Vec::new();
    let mut hashed = HashMap::new();
    for Input { path, content } in inputs {
        match content {
            Content::Text { text, executable } => keys.push(CacheKey::new("text", (path, executable, text))),
            Content::Stored(blob) | Content::Local(_, Some(blob)) => keys.push(CacheKey::new("file", (path, blob))),
            Content::Local(file, None) => keys.push(CacheKey::new("file", (path, of_file(file)?))),
            Content::LocalFiles(copied) => {
                for (entry, kind) in &copied.entries {
                    let name = (path, entry.as_os_str());
                    keys.push(match kind {
                        LocalFileKind::Folder => CacheKey::new("copied folder", name),
                        LocalFileKind::Link(target) => CacheKey::new("copied link", (name, target.as_os_str())),
                        LocalFileKind::File { mode } => {
                            let file = copied.source(entry);
                            let blob = of_file(&file)?;
                            hashed.insert(file, blob);
                            CacheKey::new("copied file", (name, mode, blob))
                        }
                    });
                }
            }
        }
    }
    Ok((CacheKey::new("instructions and inputs", (instructions, keys)), Hashed(hashed.into())))
}

pub fn write(tar: &mut TarWriter, store: &Store, inputs: &[Input]) -> Result<()> {
    write_hashed(tar, store, inputs, &Hashed::default(), Times::All(EPOCH))
}

/// Refuses a file that has changed since it was hashed, which would be cached under the key of its old bytes.
pub fn write_hashed(tar: &mut TarWriter, store: &Store, inputs: &[Input], hashed: &Hashed, times: Times) -> Result<()> {
    for Input { path, content } in inputs {
        match content {
            Content::Text { text: content, executable } => text(tar, path, content, *executable)?,
            Content::Stored(blob) => stored(tar, store, path, blob)?,
            Content::Local(from, locked) => {
                let sent = file(tar, Path::new(path), from, header(EntryType::Regular, 0, false))?;
                refuse_change(from, locked.as_ref(), sent)?;
            }
            Content::LocalFiles(copied) => tree(tar, Path::new(path), copied, hashed, times)?,
        }
    }
    Ok(())
}

fn refuse_change(file: &Path, expected: Option<&Blob>, sent: Blob) -> Result<()> {
    if expected.is_some_and(|expected| *expected != sent) {
        let message = format!("{} changed during the build", file.display());
        return Err(Error::refused(Cause::LockStale, message, "build again"));
    }
    Ok(())
}

/// The store checks a file when it arrives, and this checks it again as it leaves.
pub fn stored(tar: &mut TarWriter, store: &Store, path: &str, blob: &Blob) -> Result<()> {
    let sent = file(tar, Path::new(path), &store.path(&blob.sha256), header(EntryType::Regular, 0, false))?;
    if sent != *blob {
        return Err(store.damaged(blob, path.rsplit('/').next().unwrap_or_default()));
    }
    Ok(())
}

pub fn unchecked(tar: &mut TarWriter, store: &Store, path: &str, blob: &Blob) -> Result<()> {
    let from = store.path(&blob.sha256);
    let file = io::BufReader::with_capacity(1 << 18, File::open(&from).or_cannot("read", &from)?);
    Member::file(path, blob.size, false).write(tar.get_mut(), file).map_err(hung_up)
}

pub fn text(tar: &mut TarWriter, path: &str, text: &str, executable: bool) -> Result<()> {
    tar.append_data(&mut header(EntryType::Regular, text.len() as u64, executable), path, text.as_bytes())
        .map_err(hung_up)
}

fn file(tar: &mut TarWriter, path: &Path, from: &Path, mut header: Header) -> Result<Blob> {
    let file = File::open(from).or_cannot("read", from)?;
    let size = file.metadata().or_cannot("read", from)?.len();
    let mut hashing = Hashing::new(file.take(size));
    let reader = io::BufReader::with_capacity(1 << 18, &mut hashing);
    header.set_size(size);
    tar.append_data(&mut header, path, reader).map_err(hung_up)?;
    Ok(hashing.hasher.blob())
}

fn tree(tar: &mut TarWriter, path: &Path, copied: &LocalFiles, hashed: &Hashed, times: Times) -> Result<()> {
    for ((entry, kind), position) in copied.entries.iter().zip(FIRST_POSITION..) {
        let to = path.join(entry);
        match kind {
            LocalFileKind::Folder => {
                tar.append_data(&mut header(EntryType::Directory, 0, true), to, io::empty()).map_err(hung_up)?
            }
            LocalFileKind::Link(target) => {
                tar.append_link(&mut header(EntryType::Symlink, 0, true), to, target).map_err(hung_up)?
            }
            LocalFileKind::File { mode } => {
                let mut header = header(EntryType::Regular, 0, false);
                header.set_mode(*mode);
                header.set_mtime(match times {
                    Times::All(time) => time,
                    Times::Positions => position,
                });
                let from = copied.source(entry);
                refuse_change(&from, hashed.0.get(&from), file(tar, &to, &from, header)?)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Terminal;
    use crate::host::store::Http;
    use crate::recipe::CopySource;

    #[test]
    fn a_file_that_changes_after_it_was_hashed_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path(), Http::new(true), Terminal::default());
        std::fs::write(folder.path().join("app.c"), "old").unwrap();
        let source = CopySource { folder: folder.path().into(), path: "app.c".into(), mode: None, recipes: Vec::new() };
        let inputs =
            [Input { path: "copy".into(), content: Content::LocalFiles(LocalFiles::gather(&source, None).unwrap()) }];
        let (_, hashed) = key_and_files("", &inputs).unwrap();
        let send =
            || write_hashed(&mut TarWriter::new(Box::new(io::sink())), &store, &inputs, &hashed, Times::Positions);
        send().unwrap();
        std::fs::write(folder.path().join("app.c"), "new").unwrap();
        assert!(send().unwrap_err().finding.message.ends_with("app.c changed during the build"));
    }
}
