//! Hashes a build's input files, and writes them into the tar that is sent to Docker.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file. A "copy" is one
//! instruction to copy local files into the image, and its entries are those files, folders and
//! links.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tar::{EntryType, Header};

use crate::formats::tar_entries::{EPOCH, TarEntry, header};
use crate::host::docker::{TarWriter, upload_error};
use crate::host::store::Store;
use crate::model::{Blob, CacheKey, Cause, Error, HashingReader, IoContext, Result};
use crate::plan::dockerfile::{ContextContent, ContextInput};
use crate::plan::{LocalFileKind, LocalFiles};

/// The mtime of a copy's first entry under [`CopyTimes::ByPosition`]. It is well above zero,
/// because reproducible base images use the times near zero.
const FIRST_ENTRY_MTIME: u64 = 1000;

/// The hash and size that each copied file had when the cache key was computed.
#[derive(Clone, Default)]
pub struct FileHashes(Arc<HashMap<PathBuf, Blob>>);

impl FileHashes {
    pub fn size(&self, file: &Path) -> Option<u64> {
        Some(self.0.get(file)?.size)
    }
}

/// The mtimes with which copied files are sent.
#[derive(Clone, Copy)]
pub enum CopyTimes {
    /// Every file has this mtime.
    Fixed(u64),
    /// The copy's first entry gets [`FIRST_ENTRY_MTIME`], and each later entry one second more. The
    /// mtime then identifies the file wherever a build script puts it.
    ByPosition,
}

/// Returns the position of the entry that was sent with this mtime under [`CopyTimes::ByPosition`].
pub fn position_from_mtime(time: Duration) -> Option<usize> {
    time.as_secs()
        .checked_sub(FIRST_ENTRY_MTIME)?
        .try_into()
        .ok()
}

/// Returns the cache key of some instructions and of all the files that they read.
pub fn key(instructions: impl Serialize, inputs: &[ContextInput]) -> Result<CacheKey> {
    Ok(key_and_file_hashes(instructions, inputs)?.0)
}

/// Returns the same key as [`key`], and the hash of each copied file that went into it.
pub fn key_and_file_hashes(
    instructions: impl Serialize,
    inputs: &[ContextInput],
) -> Result<(CacheKey, FileHashes)> {
    let hash_file = |path: &Path| Blob::of_file(path).io_context("read", path);
    let mut keys = Vec::new();
    let mut hashes = HashMap::new();
    for ContextInput { path, content } in inputs {
        match content {
            ContextContent::Text { text, executable } => {
                keys.push(CacheKey::new("text", (path, executable, text)))
            }
            // A local file whose hash is in the lock file need not be read.
            ContextContent::Cached(blob) | ContextContent::Local(_, Some(blob)) => {
                keys.push(CacheKey::new("file", (path, blob)))
            }
            ContextContent::Local(file, None) => {
                keys.push(CacheKey::new("file", (path, hash_file(file)?)))
            }
            ContextContent::LocalFiles(copied) => {
                for (entry, kind) in &copied.entries {
                    let name = (path, entry.as_os_str());
                    keys.push(match kind {
                        LocalFileKind::Folder => CacheKey::new("copied folder", name),
                        LocalFileKind::Link(target) => {
                            CacheKey::new("copied link", (name, target.as_os_str()))
                        }
                        LocalFileKind::File { mode } => {
                            // `source` returns the entry's path on this machine.
                            let file = copied.source(entry);
                            let blob = hash_file(&file)?;
                            hashes.insert(file, blob);
                            CacheKey::new("copied file", (name, mode, blob))
                        }
                    });
                }
            }
        }
    }
    Ok((
        CacheKey::new("instructions and inputs", (instructions, keys)),
        FileHashes(hashes.into()),
    ))
}

/// Appends inputs to the tar, with [`EPOCH`] as the mtime of every file.
pub fn write(tar: &mut TarWriter, store: &Store, inputs: &[ContextInput]) -> Result<()> {
    write_verified(
        tar,
        store,
        inputs,
        &FileHashes::default(),
        CopyTimes::Fixed(EPOCH),
    )
}

/// Appends inputs to the tar. Fails if a file has changed since it was hashed, because the result
/// would be cached under the key of the old content.
pub fn write_verified(
    tar: &mut TarWriter,
    store: &Store,
    inputs: &[ContextInput],
    hashes: &FileHashes,
    times: CopyTimes,
) -> Result<()> {
    for ContextInput { path, content } in inputs {
        match content {
            ContextContent::Text { text, executable } => append_text(tar, path, text, *executable)?,
            ContextContent::Cached(blob) => append_verified(tar, store, path, blob)?,
            ContextContent::Local(from, locked_hash) => {
                let sent_hash = append_file(
                    tar,
                    Path::new(path),
                    from,
                    header(EntryType::Regular, 0, false),
                )?;
                check_unchanged(from, locked_hash.as_ref(), sent_hash)?;
            }
            ContextContent::LocalFiles(copied) => {
                append_copied_files(tar, Path::new(path), copied, hashes, times)?
            }
        }
    }
    Ok(())
}

/// Fails if the bytes that were sent differ from `expected`. `None` means that no hash is known.
fn check_unchanged(file: &Path, expected: Option<&Blob>, sent: Blob) -> Result<()> {
    if expected.is_some_and(|expected| *expected != sent) {
        let message = format!("{} changed during the build", file.display());
        return Err(Error::refused(
            Cause::LockStale,
            message,
            "build again when nothing is writing to it",
        ));
    }
    Ok(())
}

/// Appends a file from the cache, and checks that it has not been damaged since it was stored.
fn append_verified(tar: &mut TarWriter, store: &Store, path: &str, blob: &Blob) -> Result<()> {
    let sent = append_file(
        tar,
        Path::new(path),
        &store.path(&blob.sha256),
        header(EntryType::Regular, 0, false),
    )?;
    if sent != *blob {
        return Err(store.remove_damaged(blob, path.rsplit('/').next().unwrap_or_default()));
    }
    Ok(())
}

/// Appends a file from the cache without hashing it.
pub fn append_unverified(
    tar: &mut TarWriter,
    store: &Store,
    path: &str,
    blob: &Blob,
) -> Result<()> {
    let from = store.path(&blob.sha256);
    let file = io::BufReader::with_capacity(1 << 18, File::open(&from).io_context("read", &from)?);
    TarEntry::file(path, blob.size, false)
        .write(tar.get_mut(), file)
        .map_err(upload_error)
}

pub fn append_text(tar: &mut TarWriter, path: &str, text: &str, executable: bool) -> Result<()> {
    tar.append_data(
        &mut header(EntryType::Regular, text.len() as u64, executable),
        path,
        text.as_bytes(),
    )
    .map_err(upload_error)
}

/// Appends a local file, and returns the hash and size of the bytes that were sent.
fn append_file(tar: &mut TarWriter, path: &Path, from: &Path, mut header: Header) -> Result<Blob> {
    let file = File::open(from).io_context("read", from)?;
    let size = file.metadata().io_context("read", from)?.len();
    let mut hashing = HashingReader::new(file.take(size));
    let reader = io::BufReader::with_capacity(1 << 18, &mut hashing);
    header.set_size(size);
    tar.append_data(&mut header, path, reader)
        .map_err(upload_error)?;
    Ok(hashing.hasher.blob())
}

fn append_copied_files(
    tar: &mut TarWriter,
    path: &Path,
    copied: &LocalFiles,
    hashes: &FileHashes,
    times: CopyTimes,
) -> Result<()> {
    for ((entry, kind), position_mtime) in copied.entries.iter().zip(FIRST_ENTRY_MTIME..) {
        let to = path.join(entry);
        match kind {
            LocalFileKind::Folder => tar
                .append_data(&mut header(EntryType::Directory, 0, true), to, io::empty())
                .map_err(upload_error)?,
            LocalFileKind::Link(target) => tar
                .append_link(&mut header(EntryType::Symlink, 0, true), to, target)
                .map_err(upload_error)?,
            LocalFileKind::File { mode } => {
                let mut header = header(EntryType::Regular, 0, false);
                header.set_mode(*mode);
                header.set_mtime(match times {
                    CopyTimes::Fixed(time) => time,
                    CopyTimes::ByPosition => position_mtime,
                });
                let from = copied.source(entry);
                let sent = append_file(tar, &to, &from, header)?;
                check_unchanged(&from, hashes.0.get(&from), sent)?;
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
        let source = CopySource {
            folder: folder.path().into(),
            path: "app.c".into(),
            mode: None,
            recipe_files: Vec::new(),
        };
        let inputs = [ContextInput {
            path: "copy".into(),
            content: ContextContent::LocalFiles(LocalFiles::gather(&source, None).unwrap()),
        }];
        let (_, hashes) = key_and_file_hashes("", &inputs).unwrap();
        let send = || {
            write_verified(
                &mut TarWriter::new(Box::new(io::sink())),
                &store,
                &inputs,
                &hashes,
                CopyTimes::ByPosition,
            )
        };
        send().unwrap();
        std::fs::write(folder.path().join("app.c"), "new").unwrap();
        assert!(
            send()
                .unwrap_err()
                .finding
                .message
                .ends_with("app.c changed during the build")
        );
    }
}
