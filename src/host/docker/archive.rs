//! Whole images into and out of the engine, as the tars of `docker load` and `docker save`.

use std::io::{self, Read};

use bollard::errors::Error as ApiError;
use bollard::query_parameters::{ImportImageOptionsBuilder, ListImagesOptionsBuilder};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::upload::upload;
use super::{Engine, Image, ImageId, TarWriter};
use crate::host::store::blocking;
use crate::model::{ImageRef, Result};

impl Engine {
    /// Loads the archive that `write` writes.
    pub async fn load(&self, write: impl FnOnce(&mut TarWriter) -> Result<()> + Send + 'static) -> Result<()> {
        let options = ImportImageOptionsBuilder::new().quiet(true).build();
        let send = async |body| {
            let events = self.docker.import_image_stream(options, body, None).try_collect::<Vec<_>>().await;
            let events = events.map_err(|error| self.fault("load the image", &error))?;
            // The containerd image store names an image first, and reports a failure to unpack it as ordinary output.
            let output: String = events.into_iter().filter_map(|event| event.stream).collect();
            let failure = output.lines().find_map(|line| line.strip_prefix("Error unpacking image ")?.split_once(": "));
            let Some((name, why)) = failure else { return Ok(()) };
            self.untag(&ImageRef::known(name)).await;
            Err(self.fault("load the image", &ApiError::DockerStreamError { error: why.into() }))
        };
        upload(write, send).await
    }

    pub async fn save<T: Send + 'static>(
        &self,
        image: &ImageId,
        read: impl FnOnce(&mut dyn Read) -> T + Send + 'static,
    ) -> T {
        let bytes = self.docker.export_image(&image.0).map_err(io::Error::other).boxed();
        let mut reader = SyncIoBridge::new(StreamReader::new(bytes));
        blocking(move || read(&mut reader)).await
    }

    pub async fn images_labelled(&self, label: &str) -> Result<Vec<Image>> {
        let options = ListImagesOptionsBuilder::new().filters(&[("label", vec![label])].into()).build();
        let listed = self.docker.list_images(Some(options)).await.map_err(|error| self.fault("list images", &error))?;
        let found = stream::iter(listed).map(async |image| self.image(&ImageRef::known(image.id)).await);
        found.buffered(8).try_filter_map(async |image| Ok(image)).try_collect().await
    }

    /// Whether it has containerd's image store, which keeps each layer's tar as well as its files.
    pub async fn keeps_tars(&self) -> bool {
        let status = self.docker.info().await.ok().and_then(|info| info.driver_status);
        status.into_iter().flatten().flatten().any(|word| word.starts_with("io.containerd.snapshotter"))
    }

    /// Removes an image that has lost its tag, unless something else needs it.
    pub async fn discard(&self, image: &ImageId) {
        self.untag(&ImageRef::known(&image.0)).await;
    }
}
