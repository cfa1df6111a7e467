//! Keeps a team's compiled wheels in a registry repository.
//!
//! Each wheel is an OCI artifact with one layer, which is the wheel, and with its description as the
//! configuration. A `Blob` is the size and hash of a file, not its content.

use std::io::{self, Read, Write};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::OnceCell;

use super::manifest::{Descriptor, MANIFEST_MEDIA_TYPE, OciManifest};
use super::registry::RegistryClient;
use super::tags::ImageRepository;
use crate::build::{SharedCache, SharedEntry};
use crate::host::Context;
use crate::model::{Blob, Cause, Error, Finding, Result};

const DESCRIPTION_MEDIA_TYPE: &str = "application/vnd.cudabox.wheel.v1+json";
const WHEEL_MEDIA_TYPE: &str = "application/zip";
/// How long a build waits for the registry to answer. A push would wait for minutes, but a build can
/// compile instead.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the download of a wheel may receive nothing.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The repository that the setting `shared-cache` names.
pub struct SharedWheels {
    context: Context,
    repository: ImageRepository,
    plain_http: bool,
    will_push: bool,
    /// The connection, which is opened on first use. A failure is kept too, so that an unreachable
    /// registry is waited for only once.
    registry: OnceCell<Result<RegistryClient, Box<Finding>>>,
}

impl SharedWheels {
    /// Reads the setting, without contacting the registry. Returns `None` if it is not set.
    pub fn from_settings(context: &Context, will_push: bool) -> Result<Option<Self>> {
        let Some(setting) = &context.settings.shared_cache else {
            return Ok(None);
        };
        let (repository, plain_http) = parse_setting(setting)?;
        Ok(Some(Self {
            context: context.clone(),
            repository,
            plain_http,
            will_push,
            registry: OnceCell::new(),
        }))
    }

    async fn registry(&self) -> Result<&RegistryClient> {
        let open = async || {
            let open = RegistryClient::open(
                &self.context,
                &self.repository,
                self.plain_http,
                self.will_push,
            );
            self.in_time(open).await.map_err(|error| error.finding)
        };
        let registry = self.registry.get_or_init(open).await;
        registry.as_ref().map_err(|finding| {
            // The registry client's own advice for these is about `publish`.
            let fix = match &finding.fix {
                fix if fix.contains("--plain-http") => {
                    "if this registry has no TLS, start CUDABOX_SHARED_CACHE with http://"
                }
                fix if fix.starts_with("check the network") => {
                    "check the network and CUDABOX_SHARED_CACHE"
                }
                fix => fix,
            };
            Error::external(finding.cause, &finding.message, fix)
        })
    }

    async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, request).await;
        answer.unwrap_or_else(|_| Err(self.timeout_error(ANSWER_TIMEOUT)))
    }

    fn timeout_error(&self, waited: Duration) -> Error {
        let message = format!(
            "{} gave no answer in {} s",
            self.repository,
            waited.as_secs()
        );
        Error::external(
            Cause::Network,
            message,
            "check the network and the registry",
        )
    }

    async fn read_entry(
        &self,
        registry: &RegistryClient,
        tag: &str,
    ) -> Result<Option<SharedEntry>> {
        let Some(bytes) = registry.pull_manifest(tag).await? else {
            return Ok(None);
        };
        let manifest = serde_json::from_slice::<OciManifest>(&bytes).ok();
        let Some(OciManifest { config, layers, .. }) = manifest.filter(|manifest| {
            manifest.config.media_type == DESCRIPTION_MEDIA_TYPE && manifest.layers.len() == 1
        }) else {
            let message = format!("{}:{tag} is not a wheel", self.repository);
            let fix = "delete that tag, so that the next `publish` replaces it";
            return Err(Error::external(Cause::HashMismatch, message, fix));
        };
        let wheel = layers[0].blob();
        // A registry's garbage collection may have removed the wheel and left its tag.
        if !registry.has_blob(&wheel).await? {
            return Ok(None);
        }
        let description = registry.pull_bytes(&config).await?;
        Ok(Some(SharedEntry { description, wheel }))
    }

    async fn download_wheel(&self, wheel: Blob, file: &str) -> Result<()> {
        let store = self.context.store.clone();
        if store.is_intact(&wheel).await {
            return Ok(());
        }
        let received = Arc::new(AtomicU64::new(0));
        let (counter, terminal, title) = (
            received.clone(),
            self.context.terminal.clone(),
            file.to_owned(),
        );
        // The reader fails unless it gives exactly the bytes of `wheel`.
        let save = move |mut reader: Box<dyn Read>| {
            let progress = terminal.download_progress(&title, wheel.size);
            let mut writer = store
                .writer()
                .map_err(|error| io::Error::other(error.to_string()))?;
            let mut buffer = vec![0; 1 << 18];
            let mut position = 0;
            while let count @ 1.. = reader.read(&mut buffer)? {
                writer.write_all(&buffer[..count])?;
                counter.fetch_add(count as u64, Ordering::Relaxed);
                position += count as u64;
                progress.set_position(position);
            }
            Ok(writer)
        };

        let descriptor = Descriptor::new(WHEEL_MEDIA_TYPE, wheel);
        let mut download = pin!(self.registry().await?.read_blob(&descriptor, save));
        let writer = loop {
            let received_before = received.load(Ordering::Relaxed);
            match tokio::time::timeout(STALL_TIMEOUT, &mut download).await {
                Ok(writer) => break writer?,
                Err(_) if received.load(Ordering::Relaxed) > received_before => {}
                Err(_) => return Err(self.timeout_error(STALL_TIMEOUT)),
            }
        };
        writer.finish().map(drop)
    }

    async fn upload_entry(&self, tag: &str, entry: &SharedEntry, file: &str) -> Result<()> {
        let registry = self.registry().await?;
        tokio::try_join!(
            registry.push_bytes(&entry.description),
            registry.push_cached_blob(&entry.wheel, file)
        )?;
        let config = Descriptor::new(DESCRIPTION_MEDIA_TYPE, Blob::of(&entry.description));
        let mut layer = Descriptor::new(WHEEL_MEDIA_TYPE, entry.wheel);
        (layer.annotations).insert("org.opencontainers.image.title".into(), file.into());
        let manifest = OciManifest::new(config, vec![layer]);
        registry
            .push_manifest(tag, MANIFEST_MEDIA_TYPE, &manifest.bytes())
            .await
    }
}

impl SharedCache for SharedWheels {
    fn name(&self) -> String {
        self.repository.to_string()
    }

    fn look_up<'a>(&'a self, tag: &'a str) -> LocalBoxFuture<'a, Result<Option<SharedEntry>>> {
        async move {
            let registry = self.registry().await?;
            self.in_time(self.read_entry(registry, tag)).await
        }
        .boxed_local()
    }

    fn download<'a>(&'a self, wheel: Blob, file: &'a str) -> LocalBoxFuture<'a, Result<()>> {
        self.download_wheel(wheel, file).boxed_local()
    }

    fn upload<'a>(
        &'a self,
        tag: &'a str,
        entry: &'a SharedEntry,
        file: &'a str,
    ) -> LocalBoxFuture<'a, Result<()>> {
        self.upload_entry(tag, entry, file).boxed_local()
    }
}

/// Returns the repository, and whether the setting asks for plain HTTP. An error does not quote the
/// setting, which may hold a password.
fn parse_setting(setting: &str) -> Result<(ImageRepository, bool)> {
    let (scheme, name) = setting
        .trim()
        .split_once("://")
        .unwrap_or(("https", setting));
    // A name without a host would mean Docker Hub, which must not receive private code by mistake.
    let names_host = |it: &ImageRepository| {
        it.reference().registry().is_some() || name.trim().starts_with("docker.io/")
    };
    let repository = name.parse().ok().filter(names_host);
    let repository = repository.filter(|_| ["https", "http", "oci", "docker"].contains(&scheme));
    let repository = repository.ok_or_else(|| {
        Error::input(
            "the setting `shared-cache` (CUDABOX_SHARED_CACHE) is not a repository",
            "write it in lower case, with its host and no tag or password, as in \
             registry.example/team/wheels",
        )
    })?;
    Ok((repository, scheme == "http"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_a_repository_with_an_optional_scheme() {
        for (setting, plain_http) in [
            ("r.test:5000/team/wheels", false),
            (" https://r.test:5000/team/wheels/ ", false),
            ("oci://r.test:5000/team/wheels", false),
            ("http://r.test:5000/team/wheels", true),
        ] {
            let (repository, is_plain) = parse_setting(setting).unwrap();
            assert_eq!(
                (repository.to_string().as_str(), is_plain),
                ("r.test:5000/team/wheels", plain_http)
            );
        }
        for setting in [
            "r.test/team:hunter2",
            "https://me:hunter2@r.test/team",
            "s3://bucket/a",
            "/mnt/wheels",
            "team/wheels",
            "http://registry/team/wheels",
        ] {
            let printed = format!("{:?}", parse_setting(setting).unwrap_err());
            assert!(
                printed.contains("not a repository") && !printed.contains("hunter2"),
                "{printed}"
            );
        }
    }
}
