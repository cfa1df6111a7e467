//! Keeps `cache prune` from running while other commands use the cache.
//!
//! Every command holds a shared lock on one file, called its lease, and pruning locks that file
//! exclusively. A cached file that a process has seen therefore stays until the process ends.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracing::debug;

use super::download::open;
use super::{Store, run_blocking};
use crate::model::{IoContext, LogError, Result};

const LOCK_FILE_NAME: &str = "in-use";

/// This process's lock on the cache. It is taken on first use, so that a command that does not need
/// the cache writes nothing.
#[derive(Clone, Default)]
pub(super) struct Lease(Arc<Mutex<LeaseState>>);

#[derive(Default)]
enum LeaseState {
    #[default]
    NotTaken,
    /// The lock lasts as long as the file is open.
    Held { _file: File },
    /// Locking failed. A cache that cannot be written can still be read.
    Unavailable,
}

impl Lease {
    fn state(&self) -> MutexGuard<'_, LeaseState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the shared lock, unless that has already been tried.
    pub fn take(&self, root: &Path) {
        let mut state = self.state();
        if !matches!(*state, LeaseState::NotTaken) {
            return;
        }
        debug!("taking a shared lock on the cache, which waits for any prune to finish");
        *state = match lock_shared(&root.join(LOCK_FILE_NAME)).ok_or_log("lock the cache") {
            Some(file) => LeaseState::Held { _file: file },
            None => LeaseState::Unavailable,
        };
    }
}

fn lock_shared(path: &Path) -> Result<File> {
    let file = open(path)?;
    file.lock_shared().io_context("lock", path)?;
    Ok(file)
}

impl Store {
    /// Releases the lock, for a long-running command that no longer needs the cache.
    pub fn release_lease(&self) {
        debug!("releasing the lock on the cache");
        *self.lease.state() = LeaseState::NotTaken;
    }

    /// Waits until no other process uses the cache, and keeps them out until this one ends.
    pub async fn lock_exclusively(&self) -> Result<()> {
        self.release_lease();
        let path = self.root.join(LOCK_FILE_NAME);
        let mut file = open(&path)?;
        if let Err(error) = file.try_lock() {
            debug!("waiting for an exclusive lock on the cache: {error}");
            self.terminal.status(
                "Waiting",
                "for other cudabox commands to finish with the cache",
            );
            file = run_blocking(move || file.lock().map(|()| file))
                .await
                .io_context("lock", &path)?;
        }
        debug!("locked the cache exclusively");
        *self.lease.state() = LeaseState::Held { _file: file };
        Ok(())
    }
}
