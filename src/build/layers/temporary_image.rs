//! Keeps some of a build's layers in Docker, as an image under a tag of cudabox's own.
//!
//! A plan lists the layers and steps of one image. A diff id is the hash of an uncompressed layer.

use std::collections::HashMap;

use bollard::models::ImageConfig;
use futures::future::try_join_all;

use super::config;
use super::stack::TitledLayer;
use crate::build::contents::diff_ids;
use crate::build::loader::ImageLoader;
use crate::build::{BuildRequest, KEY_LABEL, preloaded_tag, unfinished_tag};
use crate::host::Context;
use crate::host::docker::{DockerImage, ImageId};
use crate::host::store::{BackgroundTask, spawn_background};
use crate::model::{ImageRef, Result, Sha256};
use crate::plan::ImagePlan;

/// An image that each load replaces. It is kept if the build fails, so that the next build finds its
/// layers in Docker.
pub struct TemporaryImage<'a> {
    context: &'a Context,
    plan: &'a ImagePlan,
    tag: ImageRef,
    /// The label by which the next build finds what a killed build has left behind.
    labels: HashMap<String, String>,
    current: Option<DockerImage>,
    replaced: Vec<ImageId>,
    /// Whether images may be removed during other requests, some of which then fail on Podman.
    removes_in_background: bool,
    removals: Vec<BackgroundTask<()>>,
}

impl<'a> TemporaryImage<'a> {
    /// Returns the image that scripts run in.
    pub async fn for_scripts(request: &BuildRequest<'a>) -> Result<Self> {
        Self::find(request, unfinished_tag(request.tag)).await
    }

    /// Returns the image whose layers are loaded in the background.
    pub async fn for_preloading(request: &BuildRequest<'a>) -> Result<Self> {
        let mut image = Self::find(request, preloaded_tag(request.tag)).await?;
        // The two images must not share an id when they have the same layers.
        image
            .labels
            .insert("cudabox.preloaded".into(), "true".into());
        Ok(image)
    }

    async fn find(request: &BuildRequest<'a>, tag: ImageRef) -> Result<Self> {
        let engine = request.context.engine().await?;
        // The label holds a tag, so that no other build has an image with the same id.
        let label = (KEY_LABEL.into(), unfinished_tag(request.tag).to_string());
        Ok(Self {
            context: request.context,
            removals: Vec::new(),
            plan: request.plan,
            labels: HashMap::from([label]),
            current: engine.inspect_image(&tag).await?,
            replaced: Vec::new(),
            removes_in_background: !engine.is_podman(),
            tag,
        })
    }

    /// Makes the image consist of these layers, and returns its id.
    pub async fn load(
        &mut self,
        loader: &mut ImageLoader<'_>,
        layers: &[Sha256],
        working_dir: Option<String>,
    ) -> Result<ImageId> {
        let is_same =
            |image: &&DockerImage| diff_ids(image) == layers && image.labels == self.labels;
        // An image that an earlier build left may be unknown to the loader. It is then loaded again,
        // because the preloader repeats a batch until the loader knows that Docker has its layers.
        if let Some(image) = self.current.as_ref().filter(is_same)
            && loader.shared_layer_count(layers) == layers.len()
        {
            return Ok(image.id.clone());
        }
        let image_config = ImageConfig {
            labels: Some(self.labels.clone()),
            working_dir,
            ..ImageConfig::default()
        };
        let untitled = layers.iter().map(|diff_id| TitledLayer {
            diff_id: *diff_id,
            title: String::new(),
        });
        let config = config::json(
            &image_config,
            self.plan.arch,
            self.plan.created,
            &Vec::from_iter(untitled),
        );
        let image = loader.load(&config, layers, &self.tag).await?;
        let id = image.id.clone();
        let earlier = self.current.replace(image);
        self.replaced.extend(earlier.map(|image| image.id));
        self.replaced.retain(|replaced| *replaced != id);
        Ok(id)
    }

    /// Starts removing the images that had the tag before.
    pub fn begin_removing_replaced(&mut self) {
        if !self.removes_in_background {
            return;
        }
        for id in self.replaced.drain(..) {
            let context = self.context.clone();
            self.removals.push(spawn_background(async move {
                context.engine().await?.remove_untagged(&id).await;
                Ok(())
            }));
        }
    }

    pub async fn remove(self) -> Result<()> {
        let engine = self.context.engine().await?;
        try_join_all(self.removals).await?;
        for id in self.replaced.iter().rev() {
            engine.remove_untagged(id).await;
        }
        if self.current.is_some() {
            engine.untag(&self.tag).await;
        }
        Ok(())
    }
}
