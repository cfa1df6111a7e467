//! One repository of a registry, with the user's Docker login, retries, and one sentence for each way that it fails.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError as Failure;
use oci_client::manifest::ImageIndexEntry;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::header::HeaderValue;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::manifest::{Descriptor, Digest, INDEX, MANIFEST};
use super::refusal::{explain, is_passing, status};
use super::tags::Repository;
use crate::host::docker::registry_access;
use crate::host::store::{Store, blocking};
use crate::host::{Context, Terminal};
use crate::model::{Blob, Result};

/// A registry may take minutes to check gigabytes after their last byte.
const SILENCE: Duration = Duration::from_secs(300);
const RETRIES: usize = 4;
const ACCEPTED: [&str; 4] = [
    MANIFEST,
    INDEX,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];

pub struct Registry {
    pub repository: Repository,
    name: Reference,
    client: Client,
    store: Store,
    terminal: Terminal,
    /// Entries of a matrix that share a layer wait for one upload of it.
    uploads: Mutex<HashMap<Digest, Arc<tokio::sync::Mutex<()>>>>,
}

/// Bytes that have passed in one request.
type Moved = Arc<AtomicU64>;

impl Registry {
    /// Tries the login at once, so that a wrong one is not found after a build.
    pub async fn open(context: &Context, repository: &Repository, plain_http: bool, will_push: bool) -> Result<Self> {
        let failed = |failure| explain(repository, "log in to", &failure);
        let (access, login) = registry_access(repository.reference());
        let config = ClientConfig {
            protocol: if plain_http { ClientProtocol::Http } else { access.protocol.clone() },
            use_monolithic_push: true,
            connect_timeout: Some(Duration::from_secs(15)),
            ..access
        };
        let registry = Self {
            repository: repository.clone(),
            name: repository.name().clone(),
            client: Client::try_from(config).map_err(failed)?,
            store: context.store.clone(),
            terminal: context.terminal.clone(),
            uploads: Mutex::default(),
        };
        let operation = if will_push { RegistryOperation::Push } else { RegistryOperation::Pull };
        let greet = async |_| {
            registry.client.auth(&registry.name, &login, operation).await?;
            // A password is judged only when something is asked for.
            registry.holds(&Blob::of(b"{}")).await
        };
        registry.patiently("log in to", 1, greet).await?;
        Ok(registry)
    }

    async fn patiently<T>(
        &self,
        doing: &str,
        retries: usize,
        attempt: impl AsyncFn(Moved) -> Result<T, Failure>,
    ) -> Result<T> {
        let watched = || async {
            let moved = Moved::default();
            let mut request = std::pin::pin!(attempt(moved.clone()));
            loop {
                let before = moved.load(Ordering::Relaxed);
                match tokio::time::timeout(SILENCE, &mut request).await {
                    Ok(result) => return result,
                    Err(_) if moved.load(Ordering::Relaxed) > before => {}
                    Err(_) => return Err(io::Error::from(io::ErrorKind::TimedOut).into()),
                }
            }
        };
        let say = |failure: &Failure, _| {
            self.terminal.status("Retrying", explain(&self.repository, doing, failure).finding.message);
        };
        let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_secs(1)).with_max_times(retries);
        watched.retry(pauses).when(is_passing).notify(say).await.map_err(|it| explain(&self.repository, doing, &it))
    }

    async fn holds(&self, blob: &Blob) -> Result<bool, Failure> {
        match self.client.blob_exists(&self.name, &Digest(blob.sha256).to_string()).await {
            // Some registries answer so for a repository that the first push will make.
            Err(failure) if status(&failure) == Some(403) => Ok(false),
            answer => answer,
        }
    }

    pub async fn has(&self, blob: &Blob) -> Result<bool> {
        self.patiently("read", RETRIES, async |_| self.holds(blob).await).await
    }

    /// Sends a file of the store unless the registry has it, and tells whether it did.
    pub async fn push_stored(&self, blob: &Blob, title: &str) -> Result<bool> {
        let digest = Digest(blob.sha256);
        let turn = self.uploads.lock().unwrap_or_else(PoisonError::into_inner).entry(digest).or_default().clone();
        let (_turn, path) = (turn.lock().await, self.store.path(&blob.sha256));
        if self.has(blob).await? {
            return Ok(false);
        }
        let push = async |moved: Moved| {
            let transfer = self.terminal.transfer(title, blob.size);
            let count = move |bytes: &bytes::Bytes| {
                transfer.reached(moved.fetch_add(bytes.len() as u64, Ordering::Relaxed));
            };
            let bytes = ReaderStream::with_capacity(tokio::fs::File::open(&path).await?, 1 << 18);
            let bytes = bytes.inspect_ok(count).map_err(Failure::from);
            self.client.push_blob_stream(&self.name, bytes, &digest.to_string(), Some(blob.size)).await
        };
        let Err(error) = self.patiently("push to", RETRIES, push).await else { return Ok(true) };
        // The registry checks what it is sent, so the fault may be ours.
        let stored = blocking(move || Blob::of_file(&path)).await;
        Err(if stored.is_ok_and(|stored| stored != *blob) { self.store.damaged(blob, title) } else { error })
    }

    pub async fn push_bytes(&self, bytes: &[u8]) -> Result<()> {
        let blob = Blob::of(bytes);
        let push = async |_| self.client.push_blob(&self.name, bytes.to_vec(), &Digest(blob.sha256).to_string()).await;
        if self.has(&blob).await? { Ok(()) } else { self.patiently("push to", RETRIES, push).await.map(drop) }
    }

    /// `at` is a tag or a digest.
    fn reference(&self, at: &str) -> Reference {
        let (registry, repository) = (self.name.registry().into(), self.name.repository().into());
        match at.contains(':') {
            true => Reference::with_digest(registry, repository, at.into()),
            false => Reference::with_tag(registry, repository, at.into()),
        }
    }

    pub async fn push_manifest(&self, at: &str, media_type: &'static str, bytes: &[u8]) -> Result<()> {
        let (reference, kind) = (self.reference(at), HeaderValue::from_static(media_type));
        let push = async |_| self.client.push_manifest_raw(&reference, bytes.to_vec(), kind.clone()).await;
        self.patiently("push to", RETRIES, push).await.map(drop)
    }

    pub async fn manifest(&self, at: &str) -> Result<Option<Vec<u8>>> {
        // The client keeps the login that it was opened with.
        let (reference, unused) = (self.reference(at), oci_client::secrets::RegistryAuth::Anonymous);
        let pull = async |_| match self.client.pull_manifest_raw(&reference, &unused, &ACCEPTED).await {
            Err(failure) if status(&failure) == Some(404) => Ok(None),
            answer => answer.map(|(bytes, _)| Some(bytes.into())),
        };
        self.patiently("read", RETRIES, pull).await
    }

    /// What is attached to an image, as far as the registry tells.
    pub async fn referrers(&self, image: Digest) -> Vec<ImageIndexEntry> {
        let reference = self.reference(&image.to_string());
        let ask = async |_| self.client.pull_referrers(&reference, None).await;
        self.patiently("read", RETRIES, ask).await.map(|index| index.manifests).unwrap_or_default()
    }

    pub async fn read_blob<T: Send + 'static>(
        &self,
        blob: &Descriptor,
        read: impl Fn(Box<dyn Read>) -> io::Result<T> + Copy + Send + 'static,
    ) -> Result<T> {
        let pull = async |moved: Moved| {
            let bytes = self.client.pull_blob_stream(&self.name, blob.digest.to_string().as_str()).await?;
            let bytes = bytes.inspect_ok(move |bytes| _ = moved.fetch_add(bytes.len() as u64, Ordering::Relaxed));
            let reader = SyncIoBridge::new(StreamReader::new(bytes));
            Ok(blocking(move || read(Box::new(reader))).await?)
        };
        self.patiently("read", RETRIES, pull).await
    }
}
