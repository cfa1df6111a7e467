//! A build's inputs: their hash, and their way into the tar that the engine reads.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tar::{EntryType, Header};

use super::members::Member;
use crate::docker::{TarWriter, hung_up};
use crate::plan::{Copied, CopiedKind};
use crate::render::{Content, Input};
use crate::report::{Cause, Error, IoContext, Result};
use crate::store::{Blob, Hashing, Sha256, Store};

/// The time of every file. Not zero, which a zip file cannot hold: Python could not build a wheel of such sources.
pub const EPOCH: u64 = 1_000_000_000;

/// The hash of some instructions and of all that they read.
pub fn key(instructions: &str, inputs: &[Input]) -> Result<Sha256> {
    let of_file = |path: &Path| Blob::of_file(path).map(|blob| blob.sha256).or_cannot("read", path);
    let mut lines = vec![Sha256::of(instructions).to_string()];
    for Input { path, content } in inputs {
        match content {
            Content::Text { text, executable } => lines.push(format!("{path} {executable} {}", Sha256::of(text))),
            Content::Stored(blob) | Content::Local(_, Some(blob)) => lines.push(format!("{path} {}", blob.sha256)),
            Content::Local(file, None) => lines.push(format!("{path} {}", of_file(file)?)),
            Content::Copied(copied) => {
                for (entry, kind) in &copied.entries {
                    let hash =
                        matches!(kind, CopiedKind::File { .. }).then(|| of_file(&copied.source(entry))).transpose()?;
                    lines.push(format!(
                        "{path} {entry:?} {kind:?} {}",
                        hash.map(|hash| hash.to_string()).unwrap_or_default()
                    ));
                }
            }
        }
    }
    Ok(Sha256::of(lines.join("\n")))
}

pub fn write(tar: &mut TarWriter, store: &Store, inputs: &[Input]) -> Result<()> {
    for Input { path, content } in inputs {
        match content {
            Content::Text { text: content, executable } => text(tar, path, content, *executable)?,
            Content::Stored(blob) => stored(tar, store, path, blob)?,
            Content::Local(from, locked) => {
                let blob = file(tar, Path::new(path), from, 0o644)?;
                if locked.is_some_and(|locked| locked != blob) {
                    return Err(Error::refused(
                        Cause::LockStale,
                        format!("{} changed during the build", from.display()),
                        "build again",
                    ));
                }
            }
            Content::Copied(copied) => tree(tar, Path::new(path), copied)?,
        }
    }
    Ok(())
}

/// The store checks a file when it arrives, and this checks it again as it leaves.
pub fn stored(tar: &mut TarWriter, store: &Store, path: &str, blob: &Blob) -> Result<()> {
    match file(tar, Path::new(path), &store.path(&blob.sha256), 0o644)? == *blob {
        true => Ok(()),
        false => Err(store.damaged(blob, path.rsplit('/').next().unwrap_or_default())),
    }
}

pub fn unchecked(tar: &mut TarWriter, store: &Store, path: &str, blob: &Blob) -> Result<()> {
    let from = store.path(&blob.sha256);
    let file = io::BufReader::with_capacity(1 << 18, File::open(&from).or_cannot("read", &from)?);
    Member::file(path, blob.size, false).write(tar.get_mut(), file).map_err(hung_up)
}

/// Owned by root and from no particular time, so that the same files give the same context.
pub fn header(kind: EntryType, size: u64, executable: bool) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(if executable { 0o755 } else { 0o644 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(EPOCH);
    header
}

pub fn text(tar: &mut TarWriter, path: &str, text: &str, executable: bool) -> Result<()> {
    tar.append_data(&mut header(EntryType::Regular, text.len() as u64, executable), path, text.as_bytes())
        .map_err(hung_up)
}

fn file(tar: &mut TarWriter, path: &Path, from: &Path, mode: u32) -> Result<Blob> {
    let file = File::open(from).or_cannot("read", from)?;
    let size = file.metadata().or_cannot("read", from)?.len();
    let mut hashing = Hashing::new(file.take(size));
    let reader = io::BufReader::with_capacity(1 << 18, &mut hashing);
    let mut header = header(EntryType::Regular, size, false);
    header.set_mode(mode);
    tar.append_data(&mut header, path, reader).map_err(hung_up)?;
    Ok(hashing.hasher.blob())
}

fn tree(tar: &mut TarWriter, path: &Path, copied: &Copied) -> Result<()> {
    for (entry, kind) in &copied.entries {
        let to = path.join(entry);
        match kind {
            CopiedKind::Folder => {
                tar.append_data(&mut header(EntryType::Directory, 0, true), to, io::empty()).map_err(hung_up)?
            }
            CopiedKind::Link(target) => {
                tar.append_link(&mut header(EntryType::Symlink, 0, true), to, target).map_err(hung_up)?
            }
            CopiedKind::File { mode } => drop(file(tar, &to, &copied.source(entry), *mode)?),
        }
    }
    Ok(())
}
