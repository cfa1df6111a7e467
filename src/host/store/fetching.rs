//! Downloads that go on in the background, so that each file can be used as soon as it is there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{RemoteHandle, Shared, try_join_all};
use indicatif::DecimalBytes;
use tokio::sync::Semaphore;

use super::{Download, Store};
use crate::model::{Blob, Cause, Error, FREE_SPACE, Result, counted};

pub(super) const PARALLEL_DOWNLOADS: usize = 8;

/// Work that is under way, and stops when the last copy of this is dropped.
pub type Job<T> = Shared<RemoteHandle<Result<T>>>;

pub fn start<T: Clone + Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Job<T> {
    let (work, handle) = work.remote_handle();
    tokio::spawn(work);
    handle.shared()
}

#[derive(Clone, Default)]
pub struct Fetching(Arc<HashMap<Blob, Job<()>>>);

impl Store {
    /// Starts on what is missing, in the order given.
    pub fn start_fetching(&self, downloads: Vec<Download>) -> Fetching {
        let (turns, mut jobs) = (Arc::new(Semaphore::new(PARALLEL_DOWNLOADS)), HashMap::new());
        let missing: Vec<_> = downloads.into_iter().filter(|download| !self.has(&download.blob)).collect();
        if let Err(error) = self.has_room(missing.iter().map(|download| download.blob).collect()) {
            let refused = start(async { Err(error) });
            return Fetching(Arc::new(missing.iter().map(|download| (download.blob, refused.clone())).collect()));
        }
        for download in missing {
            jobs.entry(download.blob).or_insert_with(|| {
                // Asked for here, since tasks start in no particular order.
                let mut turn = Box::pin(tokio::task::unconstrained(turns.clone().acquire_owned()));
                let (at_once, store) = ((&mut turn).now_or_never(), self.clone());
                start(async move {
                    let _turn = if let Some(turn) = at_once { turn } else { turn.await };
                    store.fetch(&download).await
                })
            });
        }
        if !jobs.is_empty() {
            let size = jobs.keys().fold(0, |sum, blob| blob.size.saturating_add(sum));
            self.terminal.status("Fetching", format!("{} ({})", counted(jobs.len(), "file"), DecimalBytes(size)));
        }
        Fetching(Arc::new(jobs))
    }

    fn has_room(&self, blobs: HashSet<Blob>) -> Result<()> {
        let arrived = |blob: &Blob| std::fs::metadata(self.partial(blob.sha256)).map_or(0, |file| file.len());
        let needed = blobs.iter().fold(0, |sum, blob| blob.size.saturating_sub(arrived(blob)).saturating_add(sum));
        match fs4::available_space(self.root()) {
            Ok(free) if free < needed => Err(Error::external(
                Cause::Disk,
                format!(
                    "the downloads need {}, but {} has {} free",
                    DecimalBytes(needed),
                    self.root().display(),
                    DecimalBytes(free)
                ),
                FREE_SPACE,
            )),
            _ => Ok(()),
        }
    }

    /// Downloads what is missing, the largest first so that the small ones fill the gaps.
    pub async fn fetch_all(&self, mut downloads: Vec<Download>) -> Result<()> {
        downloads.sort_by_key(|download| std::cmp::Reverse(download.blob.size));
        self.start_fetching(downloads).all().await
    }
}

impl Fetching {
    /// Waits for one file, if it is among these.
    pub async fn one(&self, blob: &Blob) -> Result<()> {
        match self.0.get(blob) {
            Some(job) => job.clone().await,
            None => Ok(()),
        }
    }

    pub async fn all(&self) -> Result<()> {
        try_join_all(self.0.values().cloned()).await.map(drop)
    }
}
