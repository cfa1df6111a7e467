//! Inspects, pulls and removes Docker images, and reads files from them.

use std::collections::HashMap;
use std::fmt;
use std::sync::PoisonError;

use bollard::errors::Error as ApiError;
use bollard::models::ImageConfig;
use bollard::query_parameters::{
    CreateImageOptionsBuilder, ListContainersOptionsBuilder, RemoveImageOptions,
};
use futures::TryStreamExt;
use serde::Serialize;
use tracing::debug;

use super::{Engine, is_conflict, is_not_found, login, podman};
use crate::model::facts::Arch;
use crate::model::{Cause, ImageRef, LogError, Result};

/// Docker's id of a local image, such as `sha256:…`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ImageId(pub(super) String);

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An image that the Docker host has.
#[derive(Clone, Debug)]
pub struct DockerImage {
    pub id: ImageId,
    /// The image's digest in its registry. Trust it only if [`Engine::is_published`] confirms it.
    pub digest: Option<String>,
    /// The layers' diff ids: the hashes of the uncompressed layers, which are the same on every
    /// Docker host and in every registry.
    pub layers: Vec<String>,
    pub arch: Option<Arch>,
    /// The size of the unpacked layers in bytes, including those that other images share.
    pub size: u64,
    pub labels: HashMap<String, String>,
    /// The image's configuration, which images built on it inherit. Podman leaves out the health
    /// check and the shell.
    pub config: ImageConfig,
}

impl Engine {
    /// Returns the image with this name, or `None` if Docker does not have all of it.
    pub async fn inspect_image(&self, reference: &ImageRef) -> Result<Option<DockerImage>> {
        let inspect = || self.docker.inspect_image(reference.as_str());
        let details = match podman::despite_removals(inspect).await {
            Err(error) if is_not_found(&error) || is_incomplete_image(&error) => {
                debug!("Docker does not have the image {reference}: {error}");
                return Ok(None);
            }
            details => {
                details.map_err(|error| self.api_error(&format!("inspect {reference}"), &error))?
            }
        };
        let id = details.id.unwrap_or_default();
        let tags = details.repo_tags.unwrap_or_default();
        if !podman::is_named_by(reference, &id, &tags) && self.is_podman() {
            debug!("Podman has no image named {reference}, only {tags:?}");
            return Ok(None);
        }
        // The containerd store reports the size of the layers' archives, which may be compressed,
        // and from Docker 29 on adds that of their files. The history has the files alone.
        let is_in_containerd_store = details.descriptor.is_some()
            || (details.graph_driver).is_some_and(|driver| driver.name == "overlayfs");
        let mut size = details.size.unwrap_or_default();
        if is_in_containerd_store {
            let history = self.docker.image_history(&id).await;
            let history = history.ok_or_log("read the sizes of an image's layers");
            let unpacked: i64 = history.iter().flatten().map(|layer| layer.size).sum();
            if unpacked > 0 {
                size = unpacked;
            }
        }
        let config = details.config.unwrap_or_default();
        fn without_default_registry(repository: &str) -> &str {
            repository
                .trim_start_matches("docker.io/")
                .trim_start_matches("library/")
        }
        let digest_in_same_repository = |repo_digest: &String| {
            let (repository, digest) = repo_digest.split_once('@')?;
            (without_default_registry(repository)
                == without_default_registry(reference.repository()))
            .then(|| digest.to_owned())
        };
        Ok(Some(DockerImage {
            id: ImageId(id),
            digest: details
                .repo_digests
                .iter()
                .flatten()
                .find_map(digest_in_same_repository),
            layers: details
                .root_fs
                .and_then(|root| root.layers)
                .unwrap_or_default(),
            arch: details.architecture.and_then(|name| name.parse().ok()),
            size: size.unsigned_abs(),
            labels: config.labels.clone().unwrap_or_default(),
            config,
        }))
    }

    /// Returns whether a registry has the image with this digest.
    ///
    /// Docker's classic image store knows only digests that it has pulled or pushed. Podman and the
    /// containerd store give every image a digest, so the registry must be asked. With `is_offline`
    /// the registry cannot be asked, and the answer is `false`.
    pub async fn is_published(
        &self,
        reference: &ImageRef,
        digest: &str,
        is_offline: bool,
    ) -> Result<bool> {
        let name = format!("{}@{digest}", reference.repository());
        if self.is_podman() {
            // Podman's API cannot query a registry.
            let (client_config, auth) = login::registry_access(reference);
            if is_offline {
                return Ok(false);
            }
            let Some(parsed) = name.parse().ok_or_log("parse the image's reference") else {
                return Ok(false);
            };
            debug!("asking the registry for the manifest of {name}");
            // The error is left out of the log, because it may hold a URL with a token.
            let is_published = oci_client::Client::new(client_config)
                .fetch_manifest_digest(&parsed, &auth)
                .await
                .is_ok();
            debug!(is_published, "asked the registry for {name}");
            return Ok(is_published);
        }
        if !self.uses_containerd_store().await {
            return Ok(true);
        }
        if is_offline {
            return Ok(false);
        }
        // This error, too, may quote a registry's URL.
        let is_published = self
            .docker
            .inspect_registry_image(&name, login::credentials(reference))
            .await
            .is_ok();
        debug!(is_published, "asked the registry for {name} through Docker");
        Ok(is_published)
    }

    /// Returns an image that Docker has just built or pulled, and fails if it is missing.
    pub async fn require_image(&self, reference: &ImageRef) -> Result<DockerImage> {
        let error = ApiError::DockerStreamError {
            error: "the image no longer exists".into(),
        };
        self.inspect_image(reference)
            .await?
            .ok_or_else(|| self.api_error(&format!("find {reference}"), &error))
    }

    /// Pulls an image for `arch`, which defaults to the Docker host's architecture.
    pub async fn pull(&self, reference: &ImageRef, arch: Option<Arch>) -> Result<DockerImage> {
        let options = CreateImageOptionsBuilder::new()
            .from_image(reference.repository())
            .tag(reference.digest().unwrap_or(reference.tag()))
            .platform(&arch.map(|arch| format!("linux/{arch}")).unwrap_or_default());
        let progress =
            self.docker
                .create_image(Some(options.build()), None, login::credentials(reference));
        progress
            .try_for_each(async |_| Ok(()))
            .await
            .map_err(|error| {
                let mut error = self.api_error(&format!("pull {reference}"), &error);
                error.finding.cause = Cause::Network;
                error.finding.fix = "check the name, the network and `docker login`".into();
                error
            })?;
        self.require_image(reference).await
    }

    /// Returns the newest instruction in the image's history.
    pub async fn last_instruction(&self, image: &ImageId) -> Result<String> {
        let known = || (self.last_instructions.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some(instruction) = known().get(image) {
            return Ok(instruction.clone());
        }
        let history = self.docker.image_history(&image.0).await;
        let history =
            history.map_err(|error| self.api_error(&format!("inspect {image}"), &error))?;
        let latest = history.into_iter().next();
        let instruction = latest.map(|latest| latest.created_by).unwrap_or_default();
        known().insert(image.clone(), instruction.clone());
        Ok(instruction)
    }

    /// Removes a tag, and its image if nothing else refers to it. The tag need not exist.
    pub async fn untag(&self, tag: &ImageRef) {
        let removed = self
            .docker
            .remove_image(tag.as_str(), None::<RemoveImageOptions>, None)
            .await;
        match removed {
            Err(error) if is_not_found(&error) => {}
            Err(error) if is_conflict(&error) => debug!("Docker keeps {tag}: {error}"),
            removed => removed.log_error("remove an image's tag"),
        }
    }

    /// Returns whether a container uses the image, or someone else has tagged it. `own_tag_count`
    /// is the number of tags that cudabox gave the image.
    pub async fn is_image_in_use(&self, image: &ImageId, own_tag_count: usize) -> Result<bool> {
        let options = ListContainersOptionsBuilder::new()
            .all(true)
            .filters(&[("ancestor", vec![&image.0])].into());
        let responses = tokio::try_join!(
            self.docker.inspect_image(&image.0),
            self.docker.list_containers(Some(options.build()))
        );
        let (details, containers) =
            responses.map_err(|error| self.api_error(&format!("inspect {image}"), &error))?;
        Ok(details.repo_tags.unwrap_or_default().len() > own_tag_count || !containers.is_empty())
    }

    /// Reads text files from an image without starting it. A path that is not a regular UTF-8 file
    /// gives `None`.
    pub async fn read_files(&self, image: &ImageId, paths: &[&str]) -> Result<Vec<Option<String>>> {
        let container = self.create_unstarted(image).await?;
        let read = async |path: &&str| {
            Ok(container
                .read_file(path)
                .await?
                .and_then(|bytes| String::from_utf8(bytes).ok()))
        };
        futures::future::try_join_all(paths.iter().map(read)).await
    }
}

/// Returns whether the error means that the image lacks a layer, as after a failed load. The
/// containerd image store then reports an empty `RootFS`.
fn is_incomplete_image(error: &ApiError) -> bool {
    error.to_string().contains("missing field `Type`")
}
