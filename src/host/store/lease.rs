//! Keeps pruning and all other work apart. A process that has seen a file in the store can count on it until it ends.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::download::open;
use super::{Store, blocking};
use crate::model::{IoContext, Result};

const IN_USE: &str = "in-use";

/// Empty until the store is first used, so that a command which has no need of it writes nothing.
#[derive(Clone, Default)]
pub(super) struct Lease(Arc<Mutex<Option<Option<File>>>>);

impl Lease {
    fn held(&self) -> MutexGuard<'_, Option<Option<File>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A store that cannot be written can still be read.
    pub fn take(&self, root: &Path) {
        self.held().get_or_insert_with(|| open(&root.join(IN_USE)).ok().filter(|file| file.lock_shared().is_ok()));
    }
}

impl Store {
    /// For a process that goes on for long, with no more need of the store.
    pub fn release(&self) {
        self.lease.held().take();
    }

    /// Waits until no other process uses the store, and keeps them all out until this one ends.
    pub async fn have_alone(&self) -> Result<()> {
        self.release();
        let path = self.root.join(IN_USE);
        let mut file = open(&path)?;
        if file.try_lock().is_err() {
            self.terminal.status("Waiting", "for other cudabox commands to finish with the cache");
            file = blocking(move || file.lock().map(|()| file)).await.or_cannot("lock", &path)?;
        }
        *self.lease.held() = Some(Some(file));
        Ok(())
    }
}
