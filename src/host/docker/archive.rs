//! Moves whole images into and out of Docker, as `docker load` and `docker save` do.

use std::io::{self, Read};

use bollard::errors::Error as ApiError;
use bollard::query_parameters::{ImportImageOptionsBuilder, ListImagesOptionsBuilder};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::podman::despite_removals;
use super::upload::upload;
use super::{DockerImage, Engine, ImageId, TarWriter};
use crate::host::store::run_blocking;
use crate::model::{ImageRef, LogError, Result};

impl Engine {
    /// Loads the image archive that `write` produces.
    pub async fn load(
        &self,
        write: impl FnOnce(&mut TarWriter) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let options = ImportImageOptionsBuilder::new().quiet(true).build();
        let send = async |body| {
            let events = self
                .docker
                .import_image_stream(options, body, None)
                .try_collect::<Vec<_>>()
                .await;
            let events = events.map_err(|error| self.api_error("load the image", &error))?;
            // The containerd image store tags an image before unpacking it, and reports a failure
            // to unpack as ordinary output.
            let output: String = events
                .into_iter()
                .filter_map(|event| event.stream)
                .collect();
            let failure = output.lines().find_map(|line| {
                line.strip_prefix("Error unpacking image ")?
                    .split_once(": ")
            });
            let Some((name, reason)) = failure else {
                return Ok(());
            };
            self.untag(&ImageRef::new_unchecked(name)).await;
            Err(self.api_error(
                "load the image",
                &ApiError::DockerStreamError {
                    error: reason.into(),
                },
            ))
        };
        upload(write, send).await
    }

    /// Streams the image's archive to `read`, which runs on a blocking thread.
    pub async fn save<T: Send + 'static>(
        &self,
        image: &ImageId,
        read: impl FnOnce(&mut dyn Read) -> T + Send + 'static,
    ) -> T {
        let bytes = self
            .docker
            .export_image(&image.0)
            .map_err(io::Error::other)
            .boxed();
        let mut reader = SyncIoBridge::new(StreamReader::new(bytes));
        run_blocking(move || read(&mut reader)).await
    }

    /// Returns the images that have this label.
    pub async fn images_with_label(&self, label: &str) -> Result<Vec<DockerImage>> {
        let options = ListImagesOptionsBuilder::new().filters(&[("label", vec![label])].into());
        self.list_images(options).await
    }

    /// Returns the images that consist of some of the lowest layers of `image`, such as its base.
    pub async fn images_below(&self, image: &DockerImage) -> Result<Vec<DockerImage>> {
        let mut images = self.list_images(ListImagesOptionsBuilder::new()).await?;
        images.retain(|other| {
            other.layers != image.layers && image.layers.starts_with(&other.layers)
        });
        Ok(images)
    }

    async fn list_images(&self, options: ListImagesOptionsBuilder) -> Result<Vec<DockerImage>> {
        let options = options.build();
        let listed = despite_removals(|| self.docker.list_images(Some(options.clone())))
            .await
            .map_err(|error| self.api_error("list images", &error))?;
        let inspected = stream::iter(listed)
            .map(async |image| self.inspect_image(&ImageRef::new_unchecked(image.id)).await);
        inspected
            .buffered(8)
            .try_filter_map(async |image| Ok(image))
            .try_collect()
            .await
    }

    /// Returns whether Docker uses the containerd image store, which keeps each layer's tar as well
    /// as its files.
    pub async fn uses_containerd_store(&self) -> bool {
        let info = self
            .docker
            .info()
            .await
            .ok_or_log("ask Docker for its image store");
        // `driver_status` lists pairs such as `["driver-type", "io.containerd.snapshotter.v1"]`.
        let status = info.and_then(|info| info.driver_status);
        status
            .into_iter()
            .flatten()
            .flatten()
            .any(|word| word.starts_with("io.containerd.snapshotter"))
    }

    /// Removes an image by its id, unless a container or another image still needs it.
    pub async fn remove_untagged(&self, image: &ImageId) {
        self.untag(&ImageRef::new_unchecked(&image.0)).await;
    }
}
