//! Stores what cudabox produces itself: files, and records that map inputs to results.
//!
//! Neither is synced to disk. A damaged record counts as a miss, and a file's hash is checked when
//! it is used.
//!
//! A `Blob` is the size and hash of a file, not its content.

use std::any::type_name;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use tracing::debug;

use super::Store;
use crate::files;
use crate::model::{Blob, CacheKey, Hasher, IoContext, LogError, LogIoError, Result, Sha256};

/// The age below which an unfinished file is never removed. A writer locks its file only after
/// creating it, so a new file may be in use without being locked.
const MIN_ABANDONED_AGE: Duration = Duration::from_secs(10);

/// A file that is being written into the cache. Dropping it unfinished removes the file.
pub struct BlobWriter {
    store: Store,
    file: BufWriter<NamedTempFile>,
    hasher: Hasher,
}

impl Store {
    /// Returns the record stored under `key`. A missing or damaged record gives `None`.
    pub fn get_record<T: DeserializeOwned>(&self, key: CacheKey) -> Option<T> {
        let path = self.record_path(key);
        let record_type = type_name::<T>();
        if super::mark_used(&path).is_none() {
            debug!(%key, record = record_type, "cache record miss");
            return None;
        }

        let text = fs::read_to_string(path).ok_or_log("read a cache record")?;
        // A record is a line of JSON and a line with its hash. cudabox 0.1.0 wrote no hash.
        let json = match text.split_once('\n') {
            Some((json, hash)) if hash == Sha256::of(json).to_string() => json,
            Some(_) => {
                debug!(%key, record = record_type, "cache record is damaged");
                return None;
            }
            None => &text,
        };
        let value =
            serde_json::from_str(json).ok_or_log(&format!("parse the cache record {key}"))?;
        debug!(%key, record = record_type, "cache record hit");
        Some(value)
    }

    /// Stores a record under `key`, replacing any earlier one.
    pub fn put_record(&self, key: CacheKey, value: &impl Serialize) -> Result<()> {
        debug!(%key, "writing a cache record");
        let path = self.record_path(key);
        let json = serde_json::to_string(value)
            .map_err(io::Error::from)
            .io_context("write", &path)?;
        let mut writer = self.writer()?;
        write!(writer, "{json}\n{}", Sha256::of(&json)).io_context("write", &path)?;
        writer.persist(path)
    }

    pub(super) fn write_json(&self, path: PathBuf, value: &impl Serialize) -> Result<()> {
        let mut writer = self.writer()?;
        serde_json::to_writer(&mut writer, value)
            .map_err(io::Error::from)
            .io_context("write", &path)?;
        writer.persist(path)
    }

    /// Creates a temporary folder in the cache. If this process is killed, `cache prune` removes
    /// it.
    pub fn temp_dir(&self) -> Result<tempfile::TempDir> {
        let folder = self.root().join("unfinished");
        fs::create_dir_all(&folder)
            .and_then(|()| tempfile::tempdir_in(&folder))
            .io_context("write to", &folder)
    }

    fn record_path(&self, key: CacheKey) -> PathBuf {
        self.root().join("records").join(key.to_string())
    }

    /// Starts writing a new file into the cache.
    pub fn writer(&self) -> Result<BlobWriter> {
        let folder = self.root().join("unfinished");
        let create = || {
            fs::create_dir_all(&folder)?;
            // `File::create_new` follows the umask, but tempfile's default mode is private.
            let file =
                tempfile::Builder::new().make_in(&folder, |path| fs::File::create_new(path))?;
            file.as_file().lock()?;
            io::Result::Ok(file)
        };
        let file = BufWriter::with_capacity(1 << 18, create().io_context("write", &folder)?);
        Ok(BlobWriter {
            store: self.clone(),
            file,
            hasher: Hasher::default(),
        })
    }

    /// Removes the unfinished files of killed processes, which are the ones that nobody has locked.
    pub fn remove_abandoned_files(&self) {
        let is_old = |file: &fs::File| {
            let modified = file
                .metadata()
                .and_then(|metadata| metadata.modified())
                .ok_or_log("read an unfinished file's time");
            modified.is_some_and(|time| time.elapsed().is_ok_and(|age| age > MIN_ABANDONED_AGE))
        };
        for entry in files::folder_entries(&self.root().join("unfinished")) {
            let path = entry.path();
            let file = fs::File::open(&path).ok_if_exists("open an unfinished file");
            if file.is_some_and(|file| is_old(&file) && file.try_lock().is_ok()) {
                debug!(path = %path.display(), "removing an abandoned file");
                fs::remove_file(&path).log_error("remove an abandoned file");
            }
        }
    }
}

impl BlobWriter {
    /// Returns the size and hash of what has been written so far.
    pub fn blob(&self) -> Blob {
        self.hasher.clone().blob()
    }

    /// Moves the file into the cache under its hash.
    pub fn finish(self) -> Result<Blob> {
        let blob = self.blob();
        let store = self.store.clone();
        self.persist(store.path(&blob.sha256))?;
        store.note_written(blob);
        debug!(sha256 = %blob.sha256, size = blob.size, "stored a new file");
        Ok(blob)
    }

    fn persist(self, path: PathBuf) -> Result<()> {
        let persist = || {
            fs::create_dir_all(files::folder_of(&path))?;
            self.file.into_inner()?.persist(&path)?;
            Ok(())
        };
        persist().io_context("write", &path)
    }
}

impl Write for BlobWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
