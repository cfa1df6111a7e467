//! Replaces a file only if cudabox wrote it and nobody has edited it since.
//!
//! A text that people commit carries its own checksum, so that every clone can tell. Of any other file, the cache
//! remembers what was written.

use std::fs;
use std::path::Path;

use super::store::Store;
use crate::files::{self, refusal};
use crate::model::{Blob, CacheKey, Error, Result, Sha256};

/// Near the top of every text that is exported. The checksum follows it.
pub const SIGNATURE: &str = "Written by cudabox";
/// Hashing a larger file would take seconds, and nobody edits one without changing its time.
const MAX_HASHED_BYTES: u64 = 64 << 20;

pub struct Overwrite<'a> {
    pub store: &'a Store,
    /// `--force`.
    pub force: bool,
}

impl Overwrite<'_> {
    /// Refuses what is at `path`, unless it can be replaced with no loss.
    pub fn allow(&self, path: &Path) -> Result<()> {
        let Ok(metadata) = path.metadata() else { return Ok(()) };
        // The finished file is renamed into place, which would remove a device or a pipe.
        if !metadata.is_file() {
            return Err(Error::input(format!("{} is not a plain file", path.display()), "choose another --out"));
        }
        let recorded = self.store.get_record::<String>(record_key(path));
        if self.force || metadata.len() == 0 || (recorded.is_some() && recorded == stamp(path)) {
            return Ok(());
        }
        let text = files::read_text(path, 1 << 20).map(|source| source.text.clone()).unwrap_or_default();
        if unsealed(&text).is_some_and(|plain| sealed(&plain) == text) {
            return Ok(());
        }
        Err(refusal(path, recorded.is_some() || text.contains(SIGNATURE)))
    }

    /// Notes that cudabox has just written the file at `path`.
    pub fn record(&self, path: &Path) -> Result<()> {
        self.store.put_record(record_key(path), &stamp(path))
    }

    /// The same as [`Self::allow`], but the very text that would be written may also be there.
    pub fn allow_text(&self, path: &Path, text: &str) -> Result<()> {
        let is_there = path.is_file() && files::read_text(path, 1 << 20).is_ok_and(|source| source.text == text);
        if is_there { Ok(()) } else { self.allow(path) }
    }

    /// Writes a text that holds [`SIGNATURE`].
    pub fn write_signed(&self, path: &Path, text: &str) -> Result<()> {
        self.allow_text(path, text)?;
        files::write_atomically(path, sealed(text).as_bytes())
    }

    pub fn write(&self, path: &Path, text: &str) -> Result<()> {
        self.allow_text(path, text)?;
        files::write_atomically(path, text.as_bytes())?;
        self.record(path)
    }
}

fn sealed(text: &str) -> String {
    text.replacen(SIGNATURE, &format!("{SIGNATURE} (checksum {})", Sha256::of(text).short()), 1)
}

fn unsealed(text: &str) -> Option<String> {
    let (before, rest) = text.split_once(&format!("{SIGNATURE} (checksum "))?;
    Some(format!("{before}{SIGNATURE}{}", rest.split_once(')')?.1))
}

fn record_key(path: &Path) -> CacheKey {
    CacheKey::of_text(format!("written to {}", path.canonicalize().unwrap_or_default().display()))
}

fn stamp(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    if metadata.len() <= MAX_HASHED_BYTES {
        return Some(Blob::of_file(path).ok()?.sha256.to_string());
    }
    Some(format!(
        "{} {}",
        metadata.len(),
        metadata.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_nanos()
    ))
}
