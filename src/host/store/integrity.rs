//! Detects and removes damaged files in the cache, so that the work that needs them fetches or
//! builds them again.
//!
//! A `Blob` is the size and hash of a file, not its content.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;
use std::{fs, io};

use futures::{StreamExt, stream};
use tracing::debug;

use super::{Store, run_blocking};
use crate::model::{
    Blob, Cause, Error, IoContext, LogError, LogIoError, Result, Sha256, core_count,
};

/// The cached files that this process has seen, shared between the clones of a [`Store`].
#[derive(Clone, Default)]
pub(super) struct SeenFiles(Arc<Mutex<SeenHashes>>);

#[derive(Default)]
pub(super) struct SeenHashes {
    /// The files that this process found in the cache, and so may have relied on.
    pub found: HashSet<Sha256>,
    /// The files that turned out to be damaged.
    damaged: HashSet<Sha256>,
    /// The files that this process hashed as it wrote them, and the mtime that each had then.
    written: HashMap<Blob, SystemTime>,
}

impl SeenFiles {
    pub fn hashes(&self) -> MutexGuard<'_, SeenHashes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store {
    /// Runs `work`, and runs it again each time that it fails after discovering another damaged
    /// file.
    pub async fn retry_on_damage<T>(&self, mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        loop {
            let damaged_before = self.seen.hashes().damaged.len();
            let result = work().await;
            if result.is_ok() || self.seen.hashes().damaged.len() == damaged_before {
                return result;
            }
            // Damage rarely affects one file alone, and each attempt may load gigabytes into Docker
            // again. So check every cached file that this process has used before retrying.
            debug!("retrying because the cache held a damaged file");
            self.seen.hashes().written.clear();
            let found = std::mem::take(&mut self.seen.hashes().found);
            self.all_intact(Vec::from_iter(
                found.into_iter().filter_map(|sha256| self.find(sha256)),
            ))
            .await;
        }
    }

    /// Returns whether the cache has this file with the right hash. A damaged copy is removed.
    pub async fn is_intact(&self, blob: &Blob) -> bool {
        let store = self.clone();
        let blob = *blob;
        run_blocking(move || {
            if store.find(blob.sha256).is_none() {
                return false;
            }
            store
                .open(&blob, &blob.sha256.short())
                .ok_or_log("verify a cached file")
                .is_some()
        })
        .await
    }

    /// Returns whether all of these files are intact. It checks every one, in parallel.
    pub async fn all_intact(&self, blobs: Vec<Blob>) -> bool {
        let cores = core_count();
        let checks = stream::iter(blobs)
            .map(async |blob| self.is_intact(&blob).await)
            .buffer_unordered(cores);
        checks
            .fold(true, async |all, is_intact| all && is_intact)
            .await
    }

    /// Notes that this process has just stored a file, so that [`Self::open`] need not hash it.
    pub(super) fn note_written(&self, blob: Blob) {
        if let Some(modified) = self.modification_time(&blob) {
            self.seen.hashes().written.insert(blob, modified);
        }
    }

    fn modification_time(&self, blob: &Blob) -> Option<SystemTime> {
        let metadata = fs::metadata(self.path(&blob.sha256));
        let modified = metadata.and_then(|metadata| metadata.modified());
        modified.ok_if_exists("read a cached file's time")
    }

    /// Returns the hash and size that the file stored as `blob` really has.
    fn actual_content(&self, blob: &Blob) -> io::Result<Blob> {
        let written = self.seen.hashes().written.get(blob).copied();
        if written.is_some() && written == self.modification_time(blob) {
            return Ok(*blob);
        }
        Blob::of_file(&self.path(&blob.sha256))
    }

    /// Opens a cached file after checking its hash. `name` is what messages call the file.
    pub fn open(&self, blob: &Blob, name: &str) -> Result<io::BufReader<fs::File>> {
        let path = self.path(&blob.sha256);
        match self.actual_content(blob) {
            Ok(actual) if actual == *blob => {
                debug!(sha256 = %blob.sha256, "the cached file is intact")
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(error).io_context("read", &path);
            }
            // A bad sector gives an error. So does a file that another process found damaged and
            // removed.
            Err(error) => {
                debug!(sha256 = %blob.sha256, "the cached file is unreadable: {error}");
                return Err(self.remove_damaged(blob, name));
            }
            Ok(_) => return Err(self.remove_damaged(blob, name)),
        }
        Ok(io::BufReader::with_capacity(
            1 << 18,
            fs::File::open(&path).io_context("read", &path)?,
        ))
    }

    /// Removes a cached file whose hash is wrong. The returned error reaches the user only if
    /// [`Self::retry_on_damage`] cannot recover.
    pub fn remove_damaged(&self, blob: &Blob, name: &str) -> Error {
        debug!(sha256 = %blob.sha256, "removing a damaged file from the cache");
        fs::remove_file(self.path(&blob.sha256)).ok_if_exists("remove a damaged file");
        if self.seen.hashes().damaged.insert(blob.sha256) {
            self.terminal.status(
                "Replacing",
                format!("the cached copy of {name}, which was damaged"),
            );
        }
        let message = format!("the cached copy of {name} is damaged");
        let fix = format!(
            "check the disk that holds {}, and that you may write there",
            self.root.display()
        );
        Error::external(Cause::HashMismatch, message, fix)
    }
}
