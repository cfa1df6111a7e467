//! Replaces a file only if cudabox wrote it and nobody has edited it since.
//!
//! A text file that users commit carries its own checksum, so that this works in every clone.
//! For any other file, the cache records what was written.

use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use tracing::debug;

use super::store::Store;
use crate::files::{self, overwrite_error};
use crate::model::{Blob, CacheKey, Error, LogError, LogIoError, Result, Sha256};

/// The phrase near the top of every exported text file. The checksum follows it.
pub const SIGNATURE: &str = "Written by cudabox";
/// The largest file that is hashed. Larger files are compared by size and modification time,
/// because hashing them takes seconds.
const MAX_HASHED_BYTES: u64 = 64 << 20;
/// The largest file that is searched for a checksum.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Writes output files without destroying the user's own files or edits.
pub struct OverwriteGuard<'a> {
    pub store: &'a Store,
    /// Whether the user passed `--force`.
    pub force: bool,
}

impl OverwriteGuard<'_> {
    /// Fails if the file at `path` is the user's own, or was edited after cudabox wrote it.
    pub fn check_replaceable(&self, path: &Path) -> Result<()> {
        let Some(metadata) = path.metadata().ok_if_exists("inspect the output file") else {
            return Ok(());
        };
        // The finished file is renamed into place, which would remove a device or a pipe.
        if !metadata.is_file() {
            return Err(Error::input(
                format!("{} is not a plain file", path.display()),
                "choose another --out",
            ));
        }
        let recorded_fingerprint = self.store.get_record::<String>(record_key(path));
        if self.force
            || metadata.len() == 0
            || (recorded_fingerprint.is_some() && recorded_fingerprint == fingerprint(path))
        {
            return Ok(());
        }
        let source =
            files::read_text(path, MAX_TEXT_BYTES).ok_or_log("read the existing output file");
        let text = source.map(|source| source.text.clone()).unwrap_or_default();
        let is_unedited =
            without_checksum(&text).is_some_and(|original| with_checksum(&original) == text);
        debug!(path = %path.display(), is_unedited, "compared an output file with its checksum");
        if is_unedited {
            return Ok(());
        }
        Err(overwrite_error(
            path,
            // Whether cudabox once wrote the file, which changes the message.
            recorded_fingerprint.is_some() || text.contains(SIGNATURE),
        ))
    }

    /// Records that cudabox has just written the file at `path`.
    pub fn record(&self, path: &Path) -> Result<()> {
        self.store.put_record(record_key(path), &fingerprint(path))
    }

    /// Like [`Self::check_replaceable`], but also passes if the file already contains exactly
    /// `text`.
    pub fn check_replaceable_with(&self, path: &Path, text: &str) -> Result<()> {
        let is_unchanged = path.is_file()
            && files::read_text(path, MAX_TEXT_BYTES)
                .ok_or_log("read the existing output file")
                .is_some_and(|source| source.text == text);
        if is_unchanged {
            Ok(())
        } else {
            self.check_replaceable(path)
        }
    }

    /// Writes a text that contains [`SIGNATURE`], and inserts the checksum of the text after that
    /// phrase.
    pub fn write_signed(&self, path: &Path, text: &str) -> Result<()> {
        self.check_replaceable_with(path, text)?;
        files::write_atomically(path, with_checksum(text).as_bytes())
    }

    /// Writes a text that cannot carry a checksum, and records it in the cache.
    pub fn write(&self, path: &Path, text: &str) -> Result<()> {
        self.check_replaceable_with(path, text)?;
        files::write_atomically(path, text.as_bytes())?;
        self.record(path)
    }
}

fn with_checksum(text: &str) -> String {
    text.replacen(
        SIGNATURE,
        &format!("{SIGNATURE} (checksum {})", Sha256::of(text).short()),
        1,
    )
}

fn without_checksum(text: &str) -> Option<String> {
    let (before, rest) = text.split_once(&format!("{SIGNATURE} (checksum "))?;
    Some(format!("{before}{SIGNATURE}{}", rest.split_once(')')?.1))
}

fn record_key(path: &Path) -> CacheKey {
    let path = path
        .canonicalize()
        .ok_or_log("resolve the output file's path")
        .unwrap_or_default();
    CacheKey::of_text(format!("written to {}", path.display()))
}

/// Returns a text that changes whenever the file does.
fn fingerprint(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok_or_log("inspect the output file")?;
    if metadata.len() <= MAX_HASHED_BYTES {
        return Some(
            Blob::of_file(path)
                .ok_or_log("hash the output file")?
                .sha256
                .to_string(),
        );
    }
    let modified = metadata
        .modified()
        .ok_or_log("read the output file's time")?;
    let since_epoch = modified
        .duration_since(UNIX_EPOCH)
        .ok_or_log("use the output file's time")?;
    Some(format!("{} {}", metadata.len(), since_epoch.as_nanos()))
}
