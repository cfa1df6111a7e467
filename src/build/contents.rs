//! Represents an image as files in the cache, and moves images between the cache and Docker.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file. A layer's diff
//! id is the hash of its uncompressed tar.

use std::io::{self, BufRead, BufReader, Read};

use bollard::models::ImageConfig;
use serde::Deserialize;

use super::loader::ImageLoader;
use super::log_lookup;
use crate::formats::decompress;
use crate::host::Context;
use crate::host::docker::{DockerImage, ImageId};
use crate::host::store::Store;
use crate::model::{
    Blob, CacheKey, Cause, Error, FREE_SPACE_HINT, ImageRef, LogError, Result, Sha256,
};

/// The most that is read of a JSON file in a saved image. Real configurations are far smaller.
const MAX_CONFIG_BYTES: u64 = 8 << 20;

/// An image's configuration and layers.
#[derive(Clone)]
pub struct ImageContents {
    /// The image's configuration, as JSON.
    pub config: Vec<u8>,
    /// The layers, as uncompressed tars in the cache. Each one's hash is therefore its diff id.
    pub layers: Vec<Blob>,
}

/// Returns an image's contents. Docker is asked to save the image only if part of it is missing
/// from the cache or damaged.
pub async fn image_contents(context: &Context, image: &DockerImage) -> Result<ImageContents> {
    let store = &context.store;
    // `all_intact` removes any damaged layer from the cache, so that it is read again below.
    store
        .all_intact(
            diff_ids(image)
                .into_iter()
                .filter_map(|id| store.find(id))
                .collect(),
        )
        .await;
    unverified_contents(context, image).await
}

/// Returns an image's contents without hashing the cached layers. That is enough for loading them
/// into Docker, which hashes them itself.
pub(super) async fn unverified_contents(
    context: &Context,
    image: &DockerImage,
) -> Result<ImageContents> {
    let layer_ids = diff_ids(image);
    let cached_layers = || {
        layer_ids
            .iter()
            .map(|id| context.store.find(*id))
            .collect::<Option<Vec<_>>>()
    };
    let key = config_key(&image.id);
    let cached_config = cached_config(&context.store, &image.id);
    if cached_config.is_some() {
        let saved = save_missing_layers_from_base(context, image).await;
        saved.log_error("read the layers of the image's base");
    }
    let cached = cached_config.clone().zip(cached_layers());
    log_lookup(
        format_args!("the contents of {}", image.id),
        key,
        cached.is_some(),
    );
    if let Some((config, layers)) = cached {
        return Ok(ImageContents {
            config: config.into(),
            layers,
        });
    }

    let saved_config = save(context, image).await?;
    match (
        saved_config.or(cached_config.map(Into::into)),
        cached_layers(),
    ) {
        (Some(config), Some(layers)) => {
            let text = String::from_utf8_lossy(&config);
            let key = saved_config_key(&image.id);
            context.store.put_record(key, &text)?;
            Ok(ImageContents { config, layers })
        }
        _ => Err(Error::external(
            Cause::Docker,
            format!(
                "Docker saved {} without its configuration or some of its layers",
                image.id
            ),
            "pull or build it again",
        )),
    }
}

/// Saves the smallest other image that has all the layers that the cache lacks, if there is one.
/// After a build those are the base's, and Docker can only save whole images.
async fn save_missing_layers_from_base(context: &Context, image: &DockerImage) -> Result<()> {
    let is_missing = |id: &Sha256| context.store.find(*id).is_none();
    let Some(last_missing) = diff_ids(image).iter().rposition(is_missing) else {
        return Ok(());
    };
    let below = context.engine().await?.images_below(image).await?;
    let sufficient = below.iter().filter(|base| base.layers.len() > last_missing);
    if let Some(base) = sufficient.min_by_key(|base| base.layers.len()) {
        save(context, base).await?;
    }
    Ok(())
}

/// Copies an image's layers from Docker into the cache, and returns its configuration.
async fn save(context: &Context, image: &DockerImage) -> Result<Option<Vec<u8>>> {
    tracing::debug!(layers = image.layers.len(), "saving {}", image.id);
    let _spinner = context.terminal.spinner("reading the image from Docker");
    let (store, ids) = (context.store.clone(), diff_ids(image));
    let read = move |tar: &mut dyn Read| read_saved_image(tar, &store, &ids);
    context.engine().await?.save(&image.id, read).await
}

/// Returns `image` with all of its configuration, so that an image built on it inherits the same
/// on every engine. Podman reports a health check and a shell only when it saves the image.
pub(super) async fn with_whole_config(
    context: &Context,
    mut image: DockerImage,
) -> Result<DockerImage> {
    #[derive(Deserialize)]
    struct ConfigFile {
        config: Option<ImageConfig>,
    }
    if !context.engine().await?.is_podman() {
        return Ok(image);
    }
    let json = match cached_config(&context.store, &image.id) {
        Some(text) => text.into_bytes(),
        None => unverified_contents(context, &image).await?.config,
    };
    let file: ConfigFile = serde_json::from_slice(&json).map_err(|error| {
        let message = format!("the configuration of {} is not valid: {error}", image.id);
        Error::external(Cause::Docker, message, "pull or build it again")
    })?;
    image.config = file.config.unwrap_or_default();
    Ok(image)
}

/// Loads an image from the cache into Docker under `tag`.
pub async fn load_image(
    context: &Context,
    contents: &ImageContents,
    tag: &ImageRef,
) -> Result<DockerImage> {
    let layers: Vec<_> = contents.layers.iter().map(|layer| layer.sha256).collect();
    ImageLoader::new(context, None)
        .await?
        .load(&contents.config, &layers, tag)
        .await
}

pub(super) fn diff_ids(image: &DockerImage) -> Vec<Sha256> {
    image
        .layers
        .iter()
        .filter_map(|id| id.strip_prefix("sha256:")?.parse().ok())
        .collect()
}

/// Returns the key under which the configuration of an image that cudabox loaded is cached.
pub(super) fn config_key(image: &ImageId) -> CacheKey {
    CacheKey::of_text(format!("config of {image}"))
}

/// Returns the key under which the configuration of any other image is cached, once it is saved.
fn saved_config_key(image: &ImageId) -> CacheKey {
    CacheKey::of_text(format!("saved config of {image}"))
}

fn cached_config(store: &Store, image: &ImageId) -> Option<String> {
    let loaded = store.get_record(config_key(image));
    loaded.or_else(|| store.get_record(saved_config_key(image)))
}

/// Reads the output of `docker save`. Caches the layers in `layer_ids`, and returns the
/// configuration that lists them.
fn read_saved_image(
    tar: &mut dyn Read,
    store: &Store,
    layer_ids: &[Sha256],
) -> Result<Option<Vec<u8>>> {
    #[derive(Deserialize)]
    struct SavedConfig {
        rootfs: SavedRootfs,
    }
    #[derive(Deserialize)]
    struct SavedRootfs {
        diff_ids: Vec<String>,
    }
    let save_error = |error: io::Error| match error.kind() {
        io::ErrorKind::StorageFull => {
            Error::external(Cause::Disk, "the cache's disk is full", FREE_SPACE_HINT)
        }
        _ => Error::external(
            Cause::Docker,
            format!("Docker cannot save the image: {error}"),
            "see the Docker daemon's log",
        ),
    };
    let mut archive = tar::Archive::new(tar);
    let mut config = None;
    for entry in archive.entries().map_err(save_error)? {
        let mut entry = BufReader::with_capacity(1 << 18, entry.map_err(save_error)?);
        // Files are recognised by their first bytes, because the manifest may come last.
        let extension = match entry.fill_buf().map_err(save_error)? {
            // A JSON object, which may be the configuration.
            [b'{', b'"' | b'\n' | b' ', ..] => {
                let text = io::read_to_string(entry.take(MAX_CONFIG_BYTES))
                    .ok_or_log("read a JSON file of a saved image")
                    .unwrap_or_default();
                let listed_ids = serde_json::from_str(&text)
                    .map(|SavedConfig { rootfs }| rootfs.diff_ids)
                    .unwrap_or_default();
                if listed_ids
                    .into_iter()
                    .eq(layer_ids.iter().map(|id| format!("sha256:{id}")))
                {
                    config = Some(text.into());
                }
                continue;
            }
            // The magic numbers of gzip and zstd.
            [0x1f, 0x8b, ..] => "gz",
            [0x28, 0xb5, 0x2f, 0xfd, ..] => "zst",
            _ => "tar",
        };
        let mut writer = store.writer()?;
        decompress(extension, entry)
            .and_then(|mut uncompressed| io::copy(&mut uncompressed, &mut writer))
            .map_err(save_error)?;
        // Any other file is discarded, because its writer is never finished.
        if layer_ids.contains(&writer.blob().sha256) {
            writer.finish()?;
        }
    }
    Ok(config)
}
