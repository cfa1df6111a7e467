//! One download: locked against other processes, resumed where it stopped, and checked.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use reqwest::header::CONTENT_RANGE;
use reqwest::{Method, StatusCode};

use super::http::{Setback, interrupted, patiently, refuse_a_page};
use super::{Store, blocking};
use crate::files;
use crate::model::{Blob, Cause, Error, Hasher, IoContext, RedactedUrl, Result, Sha256};

impl Store {
    pub(super) fn partial(&self, name: Sha256) -> PathBuf {
        self.root().join("partial").join(name.to_string())
    }

    pub(super) async fn download(&self, from: &RedactedUrl, expected: Option<Blob>) -> Result<Blob> {
        let name = expected.map_or_else(|| Sha256::of(from.to_string()), |blob| blob.sha256);
        let partial = self.partial(name);
        let _lock = self.lock_key(name.into()).await?;
        if let Some(blob) = expected.filter(|blob| self.has(blob)) {
            return Ok(blob);
        }
        let kept = || fs::metadata(&partial).map_or(0, |file| file.len());
        let blob = loop {
            let before = kept();
            match patiently(|| self.attempt(from, expected, &partial)).await {
                Ok(blob) => break blob,
                // A large file may break off many times: it is worth going on while it grows.
                Err(error) if error.is(Cause::Network) && expected.is_some() && kept() > before => {}
                Err(error) => {
                    if expected.is_none() || kept() == 0 {
                        fs::remove_file(&partial).ok();
                    }
                    return Err(error);
                }
            }
        };
        let path = self.path(&blob.sha256);
        fs::create_dir_all(files::folder_of(&path))
            .and_then(|()| fs::rename(&partial, &path))
            .or_cannot("write", &path)?;
        Ok(blob)
    }

    async fn attempt(&self, from: &RedactedUrl, expected: Option<Blob>, partial: &Path) -> Result<Blob, Setback> {
        let mut file = open(partial)?;
        if expected.is_none() {
            // With no hash to check, the two halves could be of different files.
            file.set_len(0).or_cannot("write", partial)?;
        }
        let kept = file.try_clone().or_cannot("read", partial)?;
        let mut hasher = blocking(move || Hasher::of(kept)).await.or_cannot("read", partial)?;
        let limit = expected.map_or(u64::MAX, |blob| blob.size);
        let mut transfer = None;
        let mut sent_whole = false;
        if hasher.size() < limit {
            let mut response = self.http.send(Method::GET, from, hasher.size()).await?;
            refuse_a_page(from, &response, expected.map(|blob| blob.size))?;
            let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
            if !range.is_some_and(|range| range.starts_with(&format!("bytes {}-", hasher.size()))) {
                file.set_len(0).and_then(|()| file.rewind()).or_cannot("write", partial)?;
                hasher = Hasher::default();
                if response.status() != StatusCode::OK {
                    response = self.http.send(Method::GET, from, 0).await?;
                }
            }
            sent_whole = hasher.size() == 0 && response.content_length().is_some();
            let size = expected.map(|blob| blob.size).or(response.content_length()).unwrap_or(0);
            let transfer = transfer.insert(self.terminal.transfer(&label(from), size));
            while hasher.size() <= limit
                && let Some(chunk) = response.chunk().await.map_err(|error| interrupted(from, error))?
            {
                file.write_all(&chunk).or_cannot("write", partial)?;
                hasher.update(&chunk);
                transfer.reached(hasher.size());
            }
        }
        let blob = hasher.blob();
        if let Some(expected) = expected.filter(|expected| *expected != blob) {
            fs::remove_file(partial).or_cannot("remove", partial)?;
            let message =
                format!("{from} is not the expected file: its SHA-256 is {}, not {}", blob.sha256, expected.sha256);
            let fix = "the mirror may be in the middle of an update: try again in a few minutes, or use another";
            let error = Error::external(Cause::HashMismatch, message, fix);
            // Gigabytes are fetched again only if the fault may lie in what was kept, or in an unnoticed cut.
            return Err(if sent_whole { Setback::Final(error) } else { Setback::Passing(error) });
        }
        blocking(move || file.sync_all()).await.or_cannot("write", partial)?;
        transfer.into_iter().for_each(|transfer| transfer.done());
        Ok(blob)
    }
}

/// The file's name, or for an index fetched by its hash, the suite and component.
fn label(from: &RedactedUrl) -> String {
    from.tail(6).split_once("/by-hash/").map_or_else(|| from.file_name(), |(index, _)| index.to_owned())
}

pub(super) fn open(path: &Path) -> Result<File> {
    fs::create_dir_all(files::folder_of(path))
        .and_then(|()| File::options().read(true).write(true).create(true).truncate(false).open(path))
        .or_cannot("write", path)
}
