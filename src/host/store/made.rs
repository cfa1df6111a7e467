//! What cudabox makes itself: files, and records of which inputs gave which files.
//!
//! Neither is synced to disk. A damaged record is a miss, and a file's hash is checked where it is used.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use super::Store;
use crate::files;
use crate::model::{Blob, CacheKey, Hasher, IoContext, Result, Sha256};

/// A file on its way into the store. Dropped unfinished, it leaves nothing.
pub struct Writer {
    store: Store,
    file: BufWriter<NamedTempFile>,
    hasher: Hasher,
}

impl Store {
    pub fn get_record<T: DeserializeOwned>(&self, key: CacheKey) -> Option<T> {
        let path = self.record(key);
        super::used(&path)?;
        let text = fs::read_to_string(path).ok()?;
        // A record is a line of JSON and a line with its hash. The first release wrote no hash.
        let json = match text.split_once('\n') {
            Some((json, hash)) if hash == Sha256::of(json).to_string() => json,
            Some(_) => return None,
            None => &text,
        };
        serde_json::from_str(json).ok()
    }

    pub fn put_record(&self, key: CacheKey, value: &impl Serialize) -> Result<()> {
        let path = self.record(key);
        let json = serde_json::to_string(value).map_err(io::Error::from).or_cannot("write", &path)?;
        let mut writer = self.writer()?;
        write!(writer, "{json}\n{}", Sha256::of(&json)).or_cannot("write", &path)?;
        writer.keep(path)
    }

    pub(super) fn write_json(&self, path: PathBuf, value: &impl Serialize) -> Result<()> {
        let mut writer = self.writer()?;
        serde_json::to_writer(&mut writer, value).map_err(io::Error::from).or_cannot("write", &path)?;
        writer.keep(path)
    }

    /// A folder that goes when it is dropped, or with `cache prune` if this process is killed.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let folder = self.root().join("unfinished");
        fs::create_dir_all(&folder).and_then(|()| tempfile::tempdir_in(&folder)).or_cannot("write to", &folder)
    }

    fn record(&self, key: CacheKey) -> PathBuf {
        self.root().join("records").join(key.to_string())
    }

    pub fn writer(&self) -> Result<Writer> {
        let folder = self.root().join("unfinished");
        let create = || {
            fs::create_dir_all(&folder)?;
            // `File::create_new` follows the umask, where a temporary file would be private.
            let file = tempfile::Builder::new().make_in(&folder, |path| fs::File::create_new(path))?;
            file.as_file().lock().map(|()| file)
        };
        let file = BufWriter::with_capacity(1 << 18, create().or_cannot("write", &folder)?);
        Ok(Writer { store: self.clone(), file, hasher: Hasher::default() })
    }

    /// Removes what killed processes were writing. A live writer holds a lock, from a moment after it began.
    pub fn sweep(&self) {
        let is_settled = |file: &fs::File| {
            let age = file.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            age.is_some_and(|age| age > Duration::from_secs(10))
        };
        for entry in fs::read_dir(self.root().join("unfinished")).into_iter().flatten().flatten() {
            if fs::File::open(entry.path()).is_ok_and(|file| is_settled(&file) && file.try_lock().is_ok()) {
                fs::remove_file(entry.path()).ok();
            }
        }
    }
}

impl Writer {
    /// What has been written so far.
    pub fn blob(&self) -> Blob {
        self.hasher.clone().blob()
    }

    pub fn finish(self) -> Result<Blob> {
        let blob = self.blob();
        let path = self.store.path(&blob.sha256);
        self.keep(path).map(|()| blob)
    }

    fn keep(self, path: PathBuf) -> Result<()> {
        let keep = || {
            fs::create_dir_all(files::folder_of(&path))?;
            self.file.into_inner()?.persist(&path)?;
            Ok(())
        };
        keep().or_cannot("write", &path)
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
