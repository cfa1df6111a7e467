//! Stored files that have been damaged are removed, and then fetched or made again by the work that needs them.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use futures::{StreamExt, stream};

use super::{Store, blocking};
use crate::model::{Blob, Cause, Error, IoContext, Result, Sha256};

/// What this process has learnt of the stored files.
#[derive(Clone, Default)]
pub(super) struct Findings(Arc<Mutex<Names>>);

#[derive(Default)]
pub(super) struct Names {
    /// Those that it has counted on.
    pub found: HashSet<Sha256>,
    damaged: HashSet<Sha256>,
}

impl Findings {
    pub fn names(&self) -> MutexGuard<'_, Names> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store {
    /// Does `work` again for as long as it fails having met a damaged file that it had not met before.
    pub async fn mending<T>(&self, mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        loop {
            let known = self.findings.names().damaged.len();
            let result = work().await;
            if result.is_ok() || self.findings.names().damaged.len() == known {
                return result;
            }
            // Files are rarely damaged alone, and each further attempt may repeat a load of gigabytes.
            let found = std::mem::take(&mut self.findings.names().found);
            self.all_sound(Vec::from_iter(found.into_iter().filter_map(|name| self.find(name)))).await;
        }
    }

    /// Whether the store has this file with its hash. A damaged copy is removed.
    pub async fn is_sound(&self, blob: &Blob) -> bool {
        let store = self.clone();
        let blob = *blob;
        blocking(move || store.find(blob.sha256).is_some() && store.open(&blob, &blob.sha256.short()).is_ok()).await
    }

    /// Checks every one of these, as [`Self::is_sound`] does.
    pub async fn all_sound(&self, blobs: Vec<Blob>) -> bool {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let checks = stream::iter(blobs).map(async |blob| self.is_sound(&blob).await).buffer_unordered(cores);
        checks.fold(true, async |all, is_sound| all && is_sound).await
    }

    /// A stored file, once it is seen to have its hash still.
    pub fn open(&self, blob: &Blob, name: &str) -> Result<io::BufReader<fs::File>> {
        let path = self.path(&blob.sha256);
        match Blob::of_file(&path) {
            Ok(found) if found == *blob => {}
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(error).or_cannot("read", &path);
            }
            // A bad sector gives an error, and another process may have found the damage and removed the file.
            _ => return Err(self.damaged(blob, name)),
        }
        Ok(io::BufReader::with_capacity(1 << 18, fs::File::open(&path).or_cannot("read", &path)?))
    }

    /// Removes a stored file that no longer has its hash. The error reaches the user only if mending fails.
    pub fn damaged(&self, blob: &Blob, name: &str) -> Error {
        fs::remove_file(self.path(&blob.sha256)).ok();
        if self.findings.names().damaged.insert(blob.sha256) {
            self.terminal.status("Replacing", format!("the stored copy of {name}, which was damaged"));
        }
        let message = format!("the stored copy of {name} is damaged");
        let fix = format!("check the disk that holds {}, and that you may write there", self.root.display());
        Error::external(Cause::HashMismatch, message, fix)
    }
}
