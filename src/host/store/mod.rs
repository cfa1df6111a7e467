//! Files kept by their hash, shared by all recipes and safe for several processes at once.
//!
//! A file appears under its name only when it is whole and its hash has been checked.

mod claim;
mod download;
mod fetching;
mod http;
mod lease;
mod made;
mod mending;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub use claim::Claim;
pub use fetching::{Fetching, Job, start};
pub use http::Http;
pub use made::Writer;

use super::Terminal;
use crate::files;
use crate::model::{Blob, CacheKey, Cause, Error, Finding, IoContext, RedactedUrl, Result, Sha256};

#[derive(Clone, Debug)]
pub struct Download {
    pub blob: Blob,
    pub from: RedactedUrl,
    /// Where it may still be once `from` has dropped it.
    pub archives: Vec<RedactedUrl>,
}

impl Download {
    pub fn new(blob: Blob, from: RedactedUrl) -> Self {
        Self { blob, from, archives: Vec::new() }
    }
}

#[derive(Clone)]
pub struct Store {
    /// Reached through [`Self::root`].
    root: PathBuf,
    lease: lease::Lease,
    findings: mending::Findings,
    http: Http,
    terminal: Terminal,
}

impl Store {
    pub fn new(cache: &Path, http: Http, terminal: Terminal) -> Self {
        Self {
            root: cache.join("store-v1"),
            lease: lease::Lease::default(),
            findings: mending::Findings::default(),
            http,
            terminal,
        }
    }

    pub fn root(&self) -> &Path {
        self.lease.take(&self.root);
        &self.root
    }

    pub fn path(&self, sha256: &Sha256) -> PathBuf {
        self.root().join("sha256").join(sha256.to_string())
    }

    pub fn has(&self, blob: &Blob) -> bool {
        self.find(blob.sha256) == Some(*blob)
    }

    /// Makes sure of a sound copy.
    pub async fn fetch(&self, download: &Download) -> Result<()> {
        let Download { blob, from, archives } = download;
        if self.is_sound(blob).await {
            return Ok(());
        }
        let mut dropped = match self.download(from, Some(*blob)).await {
            Err(error) if error.is(Cause::NotOnMirror) && !archives.is_empty() => error,
            done => return done.map(drop),
        };
        let note = "the mirror has dropped locked packages, so they come from the distro's snapshots, which are slow";
        self.terminal.emit(Finding::note(Cause::NotOnMirror, note).fix("`cudabox lock` moves them to what it has now"));
        for archive in archives {
            match self.download(archive, Some(*blob)).await {
                Ok(_) => return Ok(()),
                Err(error) if error.is(Cause::Disk) => return Err(error),
                Err(error) => dropped.finding.output.push(error.finding.message),
            }
        }
        Err(dropped)
    }

    /// Downloads a file whose hash nobody publishes, so that it can be locked.
    pub async fn discover(&self, from: &RedactedUrl) -> Result<Blob> {
        self.download(from, None).await
    }

    /// A file's bytes, fetched again if the stored copy has been damaged.
    pub async fn read(&self, download: &Download) -> Result<Vec<u8>> {
        let path = self.path(&download.blob.sha256);
        match fs::read(&path) {
            Ok(bytes) if self.has(&download.blob) && Blob::of(&bytes) == download.blob => return Ok(bytes),
            Ok(_) => drop(fs::remove_file(&path)),
            // Another process may store it at any moment, and its copy must not be removed.
            Err(_) => {}
        }
        self.fetch(download).await?;
        fs::read(&path).or_cannot("read", &path)
    }

    /// The blob of a stored file whose hash alone is known.
    pub fn find(&self, sha256: Sha256) -> Option<Blob> {
        let size = used(&self.path(&sha256))?.len();
        self.findings.names().found.insert(sha256);
        Some(Blob { size, sha256 })
    }

    /// Waits until no other process holds `name`, and holds it until the result is dropped.
    pub async fn lock_key(&self, name: CacheKey) -> Result<fs::File> {
        // The lock is on a file that stays, since what it guards may be renamed while others wait.
        let path = self.root().join("locks").join(name.to_string());
        blocking(move || download::open(&path).and_then(|file| file.lock().or_cannot("lock", &path).map(|()| file)))
            .await
    }

    /// A small file that changes: fetched anew, or offline the copy from last time.
    pub async fn latest(&self, address: &RedactedUrl) -> Result<Vec<u8>> {
        let path = self.root().join("latest").join(Sha256::of(address.to_string()).to_string());
        let kept = fs::read(&path).ok();
        if let Some(bytes) = kept.as_ref().filter(|_| self.http.is_offline()) {
            // An empty copy records that the server had no such file.
            let absent = || {
                Error::external(Cause::NotOnMirror, format!("{address} was not found"), "check the mirror's address")
            };
            return if bytes.is_empty() { Err(absent()) } else { Ok(bytes.clone()) };
        }
        let fetched = self.http.bytes(address).await;
        let record: &[u8] = match &fetched {
            Ok(bytes) => bytes,
            Err(error) if error.is(Cause::NotOnMirror) => &[],
            Err(_) => return fetched,
        };
        if kept.as_deref() != Some(record) {
            files::write_atomically(&path, record)?;
        }
        fetched
    }
}

/// Notes a use of a file in its time, to the hour, for `cache prune`. Many disks keep no time of reading.
fn used(path: &Path) -> Option<fs::Metadata> {
    let metadata = fs::metadata(path).ok()?;
    if metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > Duration::from_secs(3600))) {
        fs::File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now())).ok();
    }
    Some(metadata)
}

/// A task's result. Its panic goes on; it is cancelled only as the program ends, when nobody waits for this.
pub async fn joined<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs work that keeps a core or the disk busy away from the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work)).await
}

/// The folder of the cache that holds the locks of recipes with `--set`.
pub const OVERRIDES_FOLDER: &str = "overrides";
