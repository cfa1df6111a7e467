//! A client for one repository of an OCI registry. It uses the user's Docker login, and retries
//! after temporary failures.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::collections::HashMap;
use std::io::{self, Read};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use futures::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::ImageIndexEntry;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::header::HeaderValue;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::manifest::{Descriptor, Digest, INDEX_MEDIA_TYPE, MANIFEST_MEDIA_TYPE};
use super::registry_error::{explain, http_status, is_transient};
use super::tags::ImageRepository;
use crate::host::docker::registry_access;
use crate::host::store::{Store, run_blocking};
use crate::host::{Context, Terminal};
use crate::model::{Blob, LogError, Result};

/// How long a request may transfer nothing before it fails. A registry may take minutes to check a
/// large upload after its last byte.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_RETRIES: usize = 4;
const ACCEPTED_MEDIA_TYPES: [&str; 4] = [
    MANIFEST_MEDIA_TYPE,
    INDEX_MEDIA_TYPE,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];

/// An authenticated connection to one repository.
pub struct RegistryClient {
    pub repository: ImageRepository,
    oci_reference: Reference,
    client: Client,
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
            connect_timeout: Some(Duration::from_secs(15)),
            ..docker_client_config
        };
        let registry = Self {
            repository: repository.clone(),
            oci_reference: repository.oci_reference().clone(),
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
            registry
                .client
                .auth(&registry.oci_reference, &login, operation)
                .await?;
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

        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_secs(1))
            .with_max_times(max_retries);
        let result = attempt
            .retry(backoff)
            .when(is_transient)
            .notify(report_retry)
            .await;
        result.map_err(|error| explain(&self.repository, action, &error))
    }

    /// Looks up a blob with a single request. [`Self::has_blob`] adds retries.
    async fn blob_exists(&self, blob: &Blob) -> Result<bool, OciDistributionError> {
        tracing::debug!(repository = %self.repository, blob = %blob.sha256, "looking up a blob");
        match self
            .client
            .blob_exists(&self.oci_reference, &Digest(blob.sha256).to_string())
            .await
        {
            // Some registries answer 403 for a repository that the first push will create.
            Err(error) if http_status(&error) == Some(403) => Ok(false),
            result => result,
        }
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

    /// Returns a manifest's bytes, or `None` if the registry does not have it.
    pub async fn pull_manifest(&self, tag_or_digest: &str) -> Result<Option<Vec<u8>>> {
        tracing::debug!(repository = %self.repository, tag_or_digest, "pulling a manifest");
        let reference = self.reference(tag_or_digest);
        // The client ignores this argument, and keeps the login that it was opened with.
        let auth = RegistryAuth::Anonymous;
        let pull = async |_| match self
            .client
            .pull_manifest_raw(&reference, &auth, &ACCEPTED_MEDIA_TYPES)
            .await
        {
            Err(error) if http_status(&error) == Some(404) => Ok(None),
            result => result.map(|(bytes, _)| Some(bytes.into())),
        };
        self.with_retries("read", MAX_RETRIES, pull).await
    }

    /// Lists the artifacts that are attached to an image. The list is empty if the registry cannot
    /// list them.
    pub async fn referrers(&self, image: Digest) -> Vec<ImageIndexEntry> {
        tracing::debug!(repository = %self.repository, %image, "listing referrers");
        let reference = self.reference(&image.to_string());
        let pull = async |_| self.client.pull_referrers(&reference, None).await;
        let index = self
            .with_retries("read", MAX_RETRIES, pull)
            .await
            .ok_or_log("list the image's referrers");
        index.map(|index| index.manifests).unwrap_or_default()
    }

    /// Downloads a blob and streams it to `read`, which runs again on each retry.
    pub async fn read_blob<T: Send + 'static>(
        &self,
        blob: &Descriptor,
        read: impl Fn(Box<dyn Read>) -> io::Result<T> + Copy + Send + 'static,
    ) -> Result<T> {
        let pull = async |transferred: BytesTransferred| {
            tracing::debug!(repository = %self.repository, digest = %blob.digest, "pulling a blob");
            let bytes = self
                .client
                .pull_blob_stream(&self.oci_reference, blob.digest.to_string().as_str())
                .await?;
            let bytes = bytes.inspect_ok(move |bytes| {
                transferred.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            });
            let reader = SyncIoBridge::new(StreamReader::new(bytes));
            Ok(run_blocking(move || read(Box::new(reader))).await?)
        };
        self.with_retries("read", MAX_RETRIES, pull).await
    }
}
