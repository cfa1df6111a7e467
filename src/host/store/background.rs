//! Runs downloads in the background, so that each file can be used as soon as it arrives.
//!
//! A `Blob` is the size and hash of a file, not its content.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{RemoteHandle, Shared, try_join_all};
use indicatif::DecimalBytes;
use tokio::sync::Semaphore;
use tracing::debug;

use super::{Download, Store};
use crate::model::{Blob, Cause, Error, FREE_SPACE_HINT, LogError, Result, pluralize};

pub(super) const PARALLEL_DOWNLOADS: usize = 8;

/// A running task that several callers can await. Dropping the last clone cancels it.
pub type BackgroundTask<T> = Shared<RemoteHandle<Result<T>>>;

/// Starts `work` as a [`BackgroundTask`].
pub fn spawn_background<T: Clone + Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> BackgroundTask<T> {
    let (work, handle) = work.remote_handle();
    tokio::spawn(work);
    handle.shared()
}

/// A set of downloads that are running in the background.
#[derive(Clone, Default)]
pub struct PendingDownloads(Arc<HashMap<Blob, BackgroundTask<()>>>);

impl Store {
    /// Starts downloading the files that are not in the cache, in the order given.
    pub fn start_fetching(&self, downloads: Vec<Download>) -> PendingDownloads {
        let permits = Arc::new(Semaphore::new(PARALLEL_DOWNLOADS));
        let mut tasks = HashMap::new();
        let missing: Vec<_> = downloads
            .into_iter()
            .filter(|download| !self.has(&download.blob))
            .collect();
        let blobs: HashSet<_> = missing.iter().map(|download| download.blob).collect();
        let size = blobs
            .iter()
            .fold(0, |sum, blob| blob.size.saturating_add(sum));
        if !blobs.is_empty() {
            let files = pluralize(blobs.len(), "file");
            self.terminal
                .status("Fetching", format!("{files} ({})", DecimalBytes(size)));
        }
        let total = self.terminal.total_progress(blobs.len(), size);
        for download in missing {
            tasks.entry(download.blob).or_insert_with(|| {
                // Poll once to join the semaphore's queue now. Spawned tasks start in no particular
                // order, so this keeps the downloads in the order given.
                let mut acquire =
                    Box::pin(tokio::task::unconstrained(permits.clone().acquire_owned()));
                let ready_permit = (&mut acquire).now_or_never();
                let share = total.share();
                let store = Self {
                    share_of_total: Some(share.clone()),
                    ..self.clone()
                };
                spawn_background(async move {
                    let _permit = match ready_permit {
                        Some(permit) => permit,
                        None => acquire.await,
                    };
                    store.fetch(&download).await?;
                    // Another process may have downloaded the file meanwhile.
                    share.set_position(download.blob.size);
                    Ok(())
                })
            });
        }
        PendingDownloads(Arc::new(tasks))
    }

    /// Returns how much of a file is still to be downloaded.
    pub fn missing_bytes(&self, blob: &Blob) -> u64 {
        if self.has(blob) {
            return 0;
        }
        let partial = std::fs::metadata(self.partial_path(blob.sha256));
        blob.size
            .saturating_sub(partial.map_or(0, |file| file.len()))
    }

    /// Fails if the cache's disk is too small for what remains to be downloaded.
    fn check_free_space(&self, blobs: &HashSet<Blob>) -> Result<()> {
        let missing = blobs.iter().map(|blob| self.missing_bytes(blob));
        let needed = missing.fold(0, u64::saturating_add);
        let Some(free) = fs4::available_space(self.root()).ok_or_log("measure the free disk space")
        else {
            return Ok(());
        };
        debug!(needed, free, "checked the disk space for downloads");
        if free < needed {
            let message = format!(
                "the downloads need {}, but {} has {} free",
                DecimalBytes(needed),
                self.root().display(),
                DecimalBytes(free)
            );
            return Err(Error::external(Cause::Disk, message, FREE_SPACE_HINT));
        }
        Ok(())
    }

    /// Downloads the files that are not in the cache. The largest start first, so that no large
    /// download is left running alone at the end.
    pub async fn fetch_all(&self, mut downloads: Vec<Download>) -> Result<()> {
        self.check_free_space(&downloads.iter().map(|download| download.blob).collect())?;
        downloads.sort_by_key(|download| std::cmp::Reverse(download.blob.size));
        self.start_fetching(downloads).wait_for_all().await
    }
}

impl PendingDownloads {
    /// Waits for one file. Returns at once if it is not being downloaded.
    pub async fn wait_for(&self, blob: &Blob) -> Result<()> {
        match self.0.get(blob) {
            Some(task) => task.clone().await,
            None => Ok(()),
        }
    }

    /// Waits for every file, or for the first failure.
    pub async fn wait_for_all(&self) -> Result<()> {
        try_join_all(self.0.values().cloned()).await.map(drop)
    }
}
