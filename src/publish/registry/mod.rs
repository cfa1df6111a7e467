//! A client for one repository of an OCI registry. It uses the user's Docker login, and retries
//! after temporary failures.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file.

mod reading;

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use futures::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::header::HeaderValue;
use tokio_util::io::ReaderStream;

use super::manifest::Digest;
use super::registry_error::{explain, http_status, is_transient};
use super::tags::ImageRepository;
use crate::host::docker::registry_access;
use crate::host::store::{Store, run_blocking};
use crate::host::{Context, Terminal};
use crate::model::{Blob, LogError, Result};
use reading::RegistryReader;

/// How long a request may transfer nothing before it fails. A registry may take minutes to check a
/// large upload after its last byte.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_RETRIES: usize = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest pause that a registry may ask for. Docker Hub's limits can last for hours.
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// How much longer the delays are after a rate limit that does not say how long it lasts.
const RATE_LIMIT_FACTOR: u32 = 4;

/// An authenticated connection to one repository.
pub struct RegistryClient {
    pub repository: ImageRepository,
    oci_reference: Reference,
    client: Client,
    reader: RegistryReader,
    store: Store,
    terminal: Terminal,
    /// A lock for each layer, so that images that are pushed at once upload a shared layer only
    /// once.
    upload_locks: Mutex<HashMap<Digest, Arc<tokio::sync::Mutex<()>>>>,
}

/// Counts the bytes that one request has sent or received.
type BytesTransferred = Arc<AtomicU64>;

impl RegistryClient {
    /// Connects and logs in at once, so that a wrong login is reported before a long build.
    pub async fn open(
        context: &Context,
        repository: &ImageRepository,
        plain_http: bool,
        will_push: bool,
    ) -> Result<Self> {
        let (docker_client_config, login) = registry_access(repository.reference());
        let config = ClientConfig {
            protocol: if plain_http {
                ClientProtocol::Http
            } else {
                docker_client_config.protocol.clone()
            },
            // Upload each blob in one request, and not in chunks.
            use_monolithic_push: true,
            connect_timeout: Some(CONNECT_TIMEOUT),
            ..docker_client_config
        };
        let registry = Self {
            repository: repository.clone(),
            oci_reference: repository.oci_reference().clone(),
            reader: RegistryReader::new(repository.oci_reference(), &config, login)
                .map_err(|error| explain(repository, "log in to", &error))?,
            client: Client::try_from(config)
                .map_err(|error| explain(repository, "log in to", &error))?,
            store: context.store.clone(),
            terminal: context.terminal.clone(),
            upload_locks: Mutex::default(),
        };

        let operation = if will_push {
            RegistryOperation::Push
        } else {
            RegistryOperation::Pull
        };
        let log_in = async |_| {
            tracing::debug!(%repository, will_push, "logging in to the registry");
            registry.log_in(operation).await?;
            // A registry checks a password only when a request needs it, so an arbitrary blob is
            // looked up.
            registry.blob_exists(&Blob::of(b"{}")).await
        };
        registry.with_retries("log in to", 1, log_in).await?;
        Ok(registry)
    }

    /// Sends a request, and repeats it with growing delays after a temporary failure. `action` is
    /// the verb for the error message, such as "push to" in "cannot push to REPOSITORY".
    async fn with_retries<T>(
        &self,
        action: &str,
        max_retries: usize,
        request: impl AsyncFn(BytesTransferred) -> Result<T, OciDistributionError>,
    ) -> Result<T> {
        // An attempt times out only when a whole period passes in which it transfers nothing.
        let attempt = || async {
            let transferred = BytesTransferred::default();
            let mut response = pin!(request(transferred.clone()));
            loop {
                let bytes_before = transferred.load(Ordering::Relaxed);
                match tokio::time::timeout(IDLE_TIMEOUT, &mut response).await {
                    Ok(result) => return result,
                    Err(_) if transferred.load(Ordering::Relaxed) > bytes_before => {}
                    Err(_) => return Err(io::Error::from(io::ErrorKind::TimedOut).into()),
                }
            }
        };
        let report_retry = |error: &OciDistributionError, _| {
            self.terminal.status(
                "Retrying",
                explain(&self.repository, action, error).finding.message,
            );
        };
        // A rate limit gets all the retries even where other failures are reported early.
        let mut failure_count = 0;
        let choose_delay = |error: &OciDistributionError, delay: Option<Duration>| {
            failure_count += 1;
            match self.reader.remaining_pause() {
                Some(pause) if pause > MAX_PAUSE => None,
                Some(pause) => delay.map(|delay| delay.max(pause)),
                None if http_status(error) == Some(429) => {
                    delay.map(|delay| delay * RATE_LIMIT_FACTOR)
                }
                None => delay.filter(|_| failure_count <= max_retries),
            }
        };

        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_secs(1))
            .with_max_times(MAX_RETRIES);
        let result = attempt
            .retry(backoff)
            .when(is_transient)
            .adjust(choose_delay)
            .notify(report_retry)
            .await;
        result.map_err(|error| {
            let mut error = explain(&self.repository, action, &error);
            if let Some(pause) = self.reader.remaining_pause() {
                let seconds = pause.as_secs() + 1;
                error.finding.message += &format!("; it asks for a pause of {seconds} s");
            }
            error
        })
    }

    pub async fn has_blob(&self, blob: &Blob) -> Result<bool> {
        self.with_retries("read", MAX_RETRIES, async |_| self.blob_exists(blob).await)
            .await
    }

    /// Uploads a file from the cache, unless the registry already has it. Returns whether it was
    /// uploaded.
    pub async fn push_cached_blob(&self, blob: &Blob, title: &str) -> Result<bool> {
        let digest = Digest(blob.sha256);
        let upload_lock = self
            .upload_locks
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(digest)
            .or_default()
            .clone();
        let _guard = upload_lock.lock().await;
        if self.has_blob(blob).await? {
            return Ok(false);
        }

        let path = self.store.path(&blob.sha256);
        let push = async |transferred: BytesTransferred| {
            tracing::debug!(repository = %self.repository, %digest, blob.size, "pushing a layer");
            // An upload uses the same progress bar as a download.
            let progress = self.terminal.download_progress(title, blob.size);
            let report_progress = move |bytes: &Bytes| {
                progress.set_position(transferred.fetch_add(bytes.len() as u64, Ordering::Relaxed));
            };
            let bytes = ReaderStream::with_capacity(tokio::fs::File::open(&path).await?, 1 << 18);
            let bytes = bytes
                .inspect_ok(report_progress)
                .map_err(OciDistributionError::from);
            self.client
                .push_blob_stream(
                    &self.oci_reference,
                    bytes,
                    &digest.to_string(),
                    Some(blob.size),
                )
                .await
        };
        let Err(error) = self.with_retries("push to", MAX_RETRIES, push).await else {
            return Ok(true);
        };

        // The registry checks the digest of an upload, so the cached file may be damaged.
        let cached = run_blocking(move || Blob::of_file(&path))
            .await
            .ok_or_log("hash the cached layer");
        if cached.is_some_and(|cached| cached != *blob) {
            return Err(self.store.remove_damaged(blob, title));
        }
        Err(error)
    }

    /// Uploads a blob from memory, unless the registry already has it.
    pub async fn push_bytes(&self, bytes: &[u8]) -> Result<()> {
        let blob = Blob::of(bytes);
        if self.has_blob(&blob).await? {
            return Ok(());
        }
        let digest = Digest(blob.sha256).to_string();
        tracing::debug!(repository = %self.repository, digest, blob.size, "pushing a blob");
        let push = async |_| {
            self.client
                .push_blob(&self.oci_reference, bytes.to_vec(), &digest)
                .await
        };
        self.with_retries("push to", MAX_RETRIES, push).await?;
        Ok(())
    }

    fn reference(&self, tag_or_digest: &str) -> Reference {
        let registry = self.oci_reference.registry().into();
        let repository = self.oci_reference.repository().into();
        if tag_or_digest.contains(':') {
            Reference::with_digest(registry, repository, tag_or_digest.into())
        } else {
            Reference::with_tag(registry, repository, tag_or_digest.into())
        }
    }

    pub async fn push_manifest(
        &self,
        tag_or_digest: &str,
        media_type: &'static str,
        bytes: &[u8],
    ) -> Result<()> {
        tracing::debug!(repository = %self.repository, tag_or_digest, "pushing a manifest");
        let reference = self.reference(tag_or_digest);
        let content_type = HeaderValue::from_static(media_type);
        let push = async |_| {
            self.client
                .push_manifest_raw(&reference, bytes.to_vec(), content_type.clone())
                .await
        };
        self.with_retries("push to", MAX_RETRIES, push).await?;
        Ok(())
    }
}
