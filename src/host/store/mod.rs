//! Implements the store: the content-addressed cache of downloads and layers. All builds share the
//! store, and several processes can use it at once.
//!
//! A file appears under its hash only when it is complete and the hash has been checked.
//!
//! A `Blob` is the size and hash of a file, not its content. A record is a small JSON value, such
//! as the result of earlier work, that is stored under a key.

mod background;
mod changing;
mod download;
mod http;
mod image_records;
mod integrity;
mod label;
mod lease;
mod page;
#[cfg(test)]
mod tests;
mod writer;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tracing::debug;

pub use background::{BackgroundTask, PendingDownloads, spawn_background};
pub use changing::Validators;
pub use http::{Http, MAX_PLAIN_HTTP_REQUESTS};
pub use image_records::BuiltImageRecord;
pub use page::WebPage;
pub use writer::BlobWriter;

use super::Terminal;
use super::terminal::ShareOfTotal;
use crate::files;
use crate::model::{
    Blob, CacheKey, Cause, Error, Finding, IoContext, LogError, LogIoError, RedactedUrl, Result,
    Sha256,
};

/// A file with a known hash, and where to get it.
#[derive(Clone, Debug)]
pub struct Download {
    pub blob: Blob,
    pub from: RedactedUrl,
    /// URLs in the distro's snapshot archive, which keeps old packages. They are tried if the
    /// mirror no longer has the file.
    pub fallback_urls: Vec<RedactedUrl>,
}

impl Download {
    pub fn new(blob: Blob, from: RedactedUrl) -> Self {
        Self {
            blob,
            from,
            fallback_urls: Vec::new(),
        }
    }
}

/// The cache of downloads, layers and records.
#[derive(Clone)]
pub struct Store {
    /// The store's folder. Use [`Self::root`], which first takes `lease`.
    root: PathBuf,
    /// The shared file lock that keeps `cache prune` from running.
    lease: lease::Lease,
    /// The hashes of the files that this process has found in the cache, or found damaged.
    seen: integrity::SeenFiles,
    http: Http,
    terminal: Terminal,
    /// Where a download reports its bytes, in the clone that fetches one file of several.
    share_of_total: Option<ShareOfTotal>,
}

impl Store {
    pub fn new(cache: &Path, http: Http, terminal: Terminal) -> Self {
        Self {
            root: cache.join("store-v1"),
            lease: lease::Lease::default(),
            seen: integrity::SeenFiles::default(),
            http,
            terminal,
            share_of_total: None,
        }
    }

    /// Returns the store's folder, and from then on keeps `cache prune` from running.
    pub fn root(&self) -> &Path {
        self.lease.take(&self.root);
        &self.root
    }

    /// Returns where the file with this hash is kept, whether or not it exists.
    pub fn path(&self, sha256: &Sha256) -> PathBuf {
        self.root().join("sha256").join(sha256.to_string())
    }

    /// Returns whether a file of this size is stored under this hash. The content is not checked.
    pub fn has(&self, blob: &Blob) -> bool {
        self.find(blob.sha256) == Some(*blob)
    }

    /// Downloads a file, unless the cache has an intact copy.
    pub async fn fetch(&self, download: &Download) -> Result<()> {
        let Download {
            blob,
            from,
            fallback_urls,
        } = download;
        if self.is_intact(blob).await {
            return Ok(());
        }
        let mut not_on_mirror = match self.download(from, Some(*blob)).await {
            Err(error) if error.has_cause(Cause::NotOnMirror) && !fallback_urls.is_empty() => error,
            done => return done.map(drop),
        };
        let note = "the mirror has dropped locked packages, so they come from the distro's \
                    snapshots, which are slow";
        let fix = "run `cudabox lock` to move to the versions that the mirror has now";
        self.terminal
            .emit(Finding::note(Cause::NotOnMirror, note).with_fix(fix));
        for fallback_url in fallback_urls {
            match self.download(fallback_url, Some(*blob)).await {
                Ok(_) => return Ok(()),
                Err(error) if error.has_cause(Cause::Disk) => return Err(error),
                Err(error) => not_on_mirror.finding.output.push(error.finding.message),
            }
        }
        Err(not_on_mirror)
    }

    /// Downloads a file whose hash nobody publishes, and returns its hash and size for the lock
    /// file.
    pub async fn fetch_unhashed(&self, from: &RedactedUrl) -> Result<Blob> {
        self.download(from, None).await
    }

    /// Returns a file's content, and downloads it if the cached copy is missing or damaged.
    pub async fn read(&self, download: &Download) -> Result<Vec<u8>> {
        let path = self.path(&download.blob.sha256);
        // If the read fails, remove nothing: another process may store the file at any moment.
        if let Some(bytes) = fs::read(&path).ok_if_exists("read a cached file") {
            if self.has(&download.blob) && Blob::of(&bytes) == download.blob {
                return Ok(bytes);
            }
            debug!(sha256 = %download.blob.sha256, "removing a damaged file from the cache");
            fs::remove_file(&path).log_error("remove a damaged file");
        }
        self.fetch(download).await?;
        fs::read(&path).io_context("read", &path)
    }

    /// Looks up a cached file by its hash, and marks it as used.
    pub fn find(&self, sha256: Sha256) -> Option<Blob> {
        let Some(metadata) = mark_used(&self.path(&sha256)) else {
            debug!(%sha256, "cache miss");
            return None;
        };
        let size = metadata.len();
        debug!(%sha256, size, "cache hit");
        self.seen.hashes().found.insert(sha256);
        Some(Blob { size, sha256 })
    }

    /// Waits until no other process has locked `key`, and locks it until the result is dropped.
    pub async fn lock_key(&self, key: CacheKey) -> Result<fs::File> {
        // Lock a separate file, because the one that it guards may be renamed while others wait.
        let path = self.root().join("locks").join(key.to_string());
        run_blocking(move || {
            let file = download::open(&path)?;
            debug!(%key, "waiting for a cache lock");
            file.lock().io_context("lock", &path)?;
            debug!(%key, "took the cache lock");
            Ok(file)
        })
        .await
    }

    /// Downloads a small file that changes over time. With `--offline` it returns the copy from the
    /// last download.
    pub async fn fetch_latest(&self, address: &RedactedUrl) -> Result<Vec<u8>> {
        let path = self
            .root()
            .join("latest")
            .join(Sha256::of(address.to_string()).to_string());
        let cached = fs::read(&path).ok_if_exists("read the last copy of a download");
        if self.http.is_offline()
            && let Some(bytes) = cached
        {
            debug!("using the cached copy of {address} because of --offline");
            // An empty copy records that the server had no such file.
            if bytes.is_empty() {
                return Err(Error::external(
                    Cause::NotOnMirror,
                    format!("{address} was not found"),
                    "check the mirror's address",
                ));
            }
            return Ok(bytes);
        }

        debug!(
            is_cached = cached.is_some(),
            "the cache needs the current {address}"
        );
        let fetched = self.http.bytes(address).await;
        let new_copy: &[u8] = match &fetched {
            Ok(bytes) => bytes,
            Err(error) if error.has_cause(Cause::NotOnMirror) => &[],
            Err(_) => return fetched,
        };
        if cached.as_deref() != Some(new_copy) {
            files::write_atomically(&path, new_copy)?;
        }
        fetched
    }
}

/// Returns a file's metadata, and updates its modification time if that is over an hour old.
/// `cache prune` reads it as the time of last use, because many disks keep no access time.
fn mark_used(path: &Path) -> Option<fs::Metadata> {
    let metadata = fs::metadata(path).ok_if_exists("inspect a cached file")?;
    if metadata.modified().is_ok_and(|time| {
        time.elapsed()
            .is_ok_and(|age| age > Duration::from_secs(3600))
    }) {
        let file = fs::File::options().write(true).open(path);
        file.and_then(|file| file.set_modified(SystemTime::now()))
            .log_error("mark a cached file as used");
    }
    Some(metadata)
}

/// Waits for a task and propagates its panic. A task is cancelled only when the program is ending,
/// so in that case this never returns.
pub async fn join_task<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs work that keeps a core or the disk busy on a thread outside the async runtime.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join_task(tokio::task::spawn_blocking(work)).await
}

/// The cache subfolder for the lock files of builds whose settings were overridden with `--set`.
pub const OVERRIDES_FOLDER: &str = "overrides";
