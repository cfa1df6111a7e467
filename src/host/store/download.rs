//! Downloads one file into the cache. The download is locked against other processes, resumes where
//! it stopped, and has its hash checked.
//!
//! A `Blob` is the size and hash of a file, not its content.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use reqwest::header::CONTENT_RANGE;
use reqwest::{Method, StatusCode};
use tokio::sync::Mutex;
use tracing::debug;

use super::http::{HttpAttemptError, reject_html_page, transient_error, with_retries};
use super::label::progress_label;
use super::{Store, run_blocking};
use crate::files;
use crate::model::{
    Blob, Cause, Error, Hasher, IoContext, LogIoError, RedactedUrl, Result, Sha256,
};

/// How much of a download is written between two syncs to disk.
const SYNC_INTERVAL_BYTES: u64 = 16 << 20;

impl Store {
    /// Returns where an unfinished download is kept. `name` is the file's expected hash, or the
    /// hash of its URL if no hash is known.
    pub(super) fn partial_path(&self, name: Sha256) -> PathBuf {
        self.root().join("partial").join(name.to_string())
    }

    /// Downloads a file with retries, and checks it against `expected` if that is known.
    pub(super) async fn download(
        &self,
        from: &RedactedUrl,
        expected: Option<Blob>,
    ) -> Result<Blob> {
        let partial_name =
            expected.map_or_else(|| Sha256::of(from.to_string()), |blob| blob.sha256);
        let partial = self.partial_path(partial_name);
        let _lock = self.lock_key(partial_name.into()).await?;
        if let Some(blob) = expected.filter(|blob| self.has(blob)) {
            debug!(sha256 = %blob.sha256, "another download has stored the file meanwhile");
            return Ok(blob);
        }

        let partial_size = || fs::metadata(&partial).map_or(0, |file| file.len());
        let blob = loop {
            let size_before = partial_size();
            match with_retries(|| self.try_download(from, expected, &partial)).await {
                Ok(blob) => break blob,
                // A large file may be interrupted many times, so continue as long as it grows.
                Err(error)
                    if error.has_cause(Cause::Network)
                        && expected.is_some()
                        && partial_size() > size_before =>
                {
                    debug!(
                        bytes = partial_size(),
                        "resuming a download that is making progress: {error}"
                    );
                }
                Err(error) => {
                    // Keep the partial file only if a later attempt can resume from it.
                    if expected.is_none() || partial_size() == 0 {
                        fs::remove_file(&partial).ok_if_exists("remove a partial download");
                    }
                    return Err(error);
                }
            }
        };

        let path = self.path(&blob.sha256);
        fs::create_dir_all(files::folder_of(&path))
            .and_then(|()| fs::rename(&partial, &path))
            .io_context("write", &path)?;
        self.note_written(blob);
        debug!(sha256 = %blob.sha256, size = blob.size, "stored {from}");
        Ok(blob)
    }

    /// Makes one attempt to complete the file at `partial`.
    async fn try_download(
        &self,
        from: &RedactedUrl,
        expected: Option<Blob>,
        partial: &Path,
    ) -> Result<Blob, HttpAttemptError> {
        let mut file = open(partial)?;
        if expected.is_none() {
            // Do not resume without a hash to check, since the two halves could be of different
            // files.
            file.set_len(0).io_context("write", partial)?;
        }
        let existing = file.try_clone().io_context("read", partial)?;
        let mut hasher = run_blocking(move || Hasher::of(existing))
            .await
            .io_context("read", partial)?;

        let expected_size = expected.map_or(u64::MAX, |blob| blob.size);
        let mut progress = None;
        let mut is_whole_file_of_known_length = false;
        if hasher.size() < expected_size {
            let mut response = self.http.send(Method::GET, from, hasher.size()).await?;
            reject_html_page(from, &response, expected.map(|blob| blob.size))?;
            let range = response
                .headers()
                .get(CONTENT_RANGE)
                .and_then(|range| range.to_str().ok());
            if !range.is_some_and(|range| range.starts_with(&format!("bytes {}-", hasher.size()))) {
                // The server did not resume at the requested offset, so start from the beginning.
                file.set_len(0)
                    .and_then(|()| file.rewind())
                    .io_context("write", partial)?;
                hasher = Hasher::default();
                if response.status() != StatusCode::OK {
                    response = self.http.send(Method::GET, from, 0).await?;
                }
            }
            is_whole_file_of_known_length =
                hasher.size() == 0 && response.content_length().is_some();
            let size = expected
                .map(|blob| blob.size)
                .or(response.content_length())
                .unwrap_or(0);
            let progress =
                progress.insert(self.terminal.download_progress(&progress_label(from), size));
            progress.resume_at(hasher.size());
            if let Some(share) = &self.share_of_total {
                share.resume_at(hasher.size());
            }
            let mut synced_size = hasher.size();
            while hasher.size() <= expected_size
                && let Some(chunk) = response
                    .chunk()
                    .await
                    .map_err(|error| transient_error(from, error))?
            {
                file.write_all(&chunk).io_context("write", partial)?;
                hasher.update(&chunk);
                if hasher.size() - synced_size >= SYNC_INTERVAL_BYTES {
                    synced_size = hasher.size();
                    sync_in_turn(&file).await.io_context("write", partial)?;
                }
                progress.set_position(hasher.size());
                if let Some(share) = &self.share_of_total {
                    share.set_position(hasher.size());
                }
            }
        }

        let blob = hasher.blob();
        if let Some(expected) = expected.filter(|expected| *expected != blob) {
            fs::remove_file(partial).io_context("remove", partial)?;
            let error = hash_mismatch(from, blob, expected);
            // Files can be gigabytes, so retry only if the mismatch may be temporary: the download
            // was resumed from bad bytes, or a response without a length was cut short.
            return Err(if is_whole_file_of_known_length {
                HttpAttemptError::Permanent(error)
            } else {
                HttpAttemptError::Transient(error)
            });
        }
        run_blocking(move || file.sync_all())
            .await
            .io_context("write", partial)?;
        if let Some(progress) = progress {
            progress.finish();
        }
        Ok(blob)
    }
}

/// Syncs what has been written of a download, once no other download is doing that.
///
/// Docker syncs several times for each layer that it loads. If the network is faster than the disk,
/// each of those syncs would otherwise wait behind gigabytes of downloads.
async fn sync_in_turn(file: &File) -> io::Result<()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let file = file.try_clone()?;
    let _turn = TURN.lock().await;
    run_blocking(move || file.sync_data()).await
}

fn hash_mismatch(from: &RedactedUrl, actual: Blob, expected: Blob) -> Error {
    let message = format!(
        "{from} is not the expected file: its SHA-256 is {}, not {}",
        actual.sha256, expected.sha256
    );
    let fix =
        "the mirror may be in the middle of an update: try again in a few minutes, or use another";
    Error::external(Cause::HashMismatch, message, fix)
}

/// Opens a file for reading and writing, and creates it and its folder if they are missing.
pub(super) fn open(path: &Path) -> Result<File> {
    fs::create_dir_all(files::folder_of(path))
        .and_then(|()| {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)
        })
        .io_context("write", path)
}
