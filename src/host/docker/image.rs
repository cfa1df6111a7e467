//! Images in the engine: finding, pulling, importing, tagging and reading them.

use std::collections::HashMap;
use std::fmt;

use bollard::models::{ContainerCreateBody, ImageConfig};
use bollard::query_parameters::{CreateImageOptionsBuilder, ListContainersOptionsBuilder, RemoveImageOptions};
use futures::TryStreamExt;
use serde::Serialize;

use super::{Container, Engine, is_not_found, login};
use crate::model::facts::Arch;
use crate::model::{Cause, ImageRef, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ImageId(pub(super) String);

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug)]
pub struct Image {
    pub id: ImageId,
    /// Its digest in the registry that it came from, if [`Engine::is_published`] agrees.
    pub digest: Option<String>,
    /// The layers' diff ids, which are the same in every engine and registry.
    pub layers: Vec<String>,
    pub arch: Option<Arch>,
    pub size: u64,
    pub labels: HashMap<String, String>,
    /// How its containers run, which an image on top of it inherits.
    pub settings: ImageConfig,
}

impl Engine {
    pub async fn image(&self, reference: &ImageRef) -> Result<Option<Image>> {
        let found = match self.docker.inspect_image(reference.as_str()).await {
            Err(error) if is_not_found(&error) || is_incomplete(&error) => return Ok(None),
            found => found.map_err(|error| self.fault(&format!("inspect {reference}"), &error))?,
        };
        let config = found.config.unwrap_or_default();
        fn short(repository: &str) -> &str {
            repository.trim_start_matches("docker.io/").trim_start_matches("library/")
        }
        let own_digest = |full: &String| {
            let (repository, digest) = full.split_once('@')?;
            (short(repository) == short(reference.repository())).then(|| digest.to_owned())
        };
        Ok(Some(Image {
            id: ImageId(found.id.unwrap_or_default()),
            digest: found.repo_digests.iter().flatten().find_map(own_digest),
            layers: found.root_fs.and_then(|root| root.layers).unwrap_or_default(),
            arch: found.architecture.and_then(|name| name.parse().ok()),
            size: found.size.unwrap_or_default().unsigned_abs(),
            labels: config.labels.clone().unwrap_or_default(),
            settings: config,
        }))
    }

    /// Whether a registry has the image with this digest.
    ///
    /// Docker's older store knows only the digests that it has pulled or pushed. The others give one to every image,
    /// so the registry is asked, which `is_offline` forbids.
    pub async fn is_published(&self, reference: &ImageRef, digest: &str, is_offline: bool) -> Result<bool> {
        let name = format!("{}@{digest}", reference.repository());
        if self.is_podman().await? {
            // Its API has no way to ask.
            let (access, auth) = login::registry_access(reference);
            let Some(name) = name.parse().ok().filter(|_| !is_offline) else { return Ok(false) };
            return Ok(oci_client::Client::new(access).fetch_manifest_digest(&name, &auth).await.is_ok());
        }
        if !self.keeps_tars().await {
            return Ok(true);
        }
        Ok(!is_offline && self.docker.inspect_registry_image(&name, login::credentials(reference)).await.is_ok())
    }

    /// An image that the engine has just made or fetched.
    pub async fn fresh_image(&self, reference: &ImageRef) -> Result<Image> {
        let error = bollard::errors::Error::DockerStreamError { error: "it is gone".into() };
        self.image(reference).await?.ok_or_else(|| self.fault(&format!("find {reference}"), &error))
    }

    /// Without `arch`, the engine's own.
    pub async fn pull(&self, reference: &ImageRef, arch: Option<Arch>) -> Result<Image> {
        let options = CreateImageOptionsBuilder::new()
            .from_image(reference.repository())
            .tag(reference.digest().unwrap_or(reference.tag()))
            .platform(&arch.map(|arch| format!("linux/{arch}")).unwrap_or_default());
        let progress = self.docker.create_image(Some(options.build()), None, login::credentials(reference));
        progress.try_for_each(async |_| Ok(())).await.map_err(|error| {
            let mut error = self.fault(&format!("pull {reference}"), &error);
            error.finding.cause = Cause::Network;
            error.finding.fix = "check the name, the network and `docker login`".into();
            error
        })?;
        self.fresh_image(reference).await
    }

    /// What made the image's last layer or setting, by its history.
    pub async fn last_instruction(&self, image: &ImageId) -> Result<String> {
        let history = self.docker.image_history(&image.0).await;
        let history = history.map_err(|error| self.fault(&format!("inspect {image}"), &error))?;
        Ok(history.into_iter().next().map(|latest| latest.created_by).unwrap_or_default())
    }

    /// Removes a tag, and its image if nothing else holds that. The tag need not exist.
    pub async fn untag(&self, tag: &ImageRef) {
        self.docker.remove_image(tag.as_str(), None::<RemoveImageOptions>, None).await.ok();
    }

    /// Whether an image has a container, or more than this many names.
    pub async fn is_wanted(&self, image: &ImageId, names: usize) -> Result<bool> {
        let options = ListContainersOptionsBuilder::new().all(true).filters(&[("ancestor", vec![&image.0])].into());
        let asked =
            tokio::try_join!(self.docker.inspect_image(&image.0), self.docker.list_containers(Some(options.build())));
        let (found, containers) = asked.map_err(|error| self.fault(&format!("inspect {image}"), &error))?;
        Ok(found.repo_tags.unwrap_or_default().len() > names || !containers.is_empty())
    }

    /// The text of files in an image, which is not started. What is not a plain file there gives `None`.
    pub async fn read_files(&self, image: &ImageId, paths: &[&str]) -> Result<Vec<Option<String>>> {
        let body =
            ContainerCreateBody { image: Some(image.0.clone()), cmd: Some(vec!["true".into()]), ..Default::default() };
        let container = Container::create(self, body).await?;
        let read = async |path: &&str| Ok(container.get(path).await?.and_then(|bytes| String::from_utf8(bytes).ok()));
        futures::future::try_join_all(paths.iter().map(read)).await
    }
}

/// The containerd image store gives an empty `RootFS` for an image that lacks a layer, as after a load that failed.
fn is_incomplete(error: &bollard::errors::Error) -> bool {
    error.to_string().contains("missing field `Type`")
}
