//! An image as files of the store, and its way out of an engine.

use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;

use super::loader::Loader;
use crate::formats::decompress;
use crate::host::Context;
use crate::host::docker::{Image, ImageId};
use crate::host::store::Store;
use crate::model::{Blob, CacheKey, Cause, Error, FREE_SPACE, ImageRef, Result, Sha256};

/// Configurations are far smaller.
const MAX_CONFIG_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub struct Contents {
    pub config: Vec<u8>,
    /// Uncompressed tars in the store, so that each one's hash is its diff id.
    pub layers: Vec<Blob>,
}

/// Asks the engine only for an image that the store lacks a part of, or has a damaged one.
pub async fn contents(context: &Context, image: &Image) -> Result<Contents> {
    let store = &context.store;
    store.all_sound(diff_ids(image).into_iter().filter_map(|id| store.find(id)).collect()).await;
    unchecked_contents(context, image).await
}

/// For an engine, which hashes the layers itself.
pub(super) async fn unchecked_contents(context: &Context, image: &Image) -> Result<Contents> {
    let (store, wanted) = (context.store.clone(), diff_ids(image));
    let layers = || wanted.iter().map(|id| context.store.find(*id)).collect::<Option<Vec<_>>>();
    let kept = store.get_record::<String>(config_key(&image.id));
    if let Some((config, layers)) = kept.clone().zip(layers()) {
        return Ok(Contents { config: config.into(), layers });
    }
    let (_spinner, ids) = (context.terminal.spinner("reading the image from Docker"), wanted.clone());
    let config = context.engine().await?.save(&image.id, move |tar| take_saved(tar, &store, &ids)).await?;
    config.or(kept.map(Into::into)).zip(layers()).map(|(config, layers)| Contents { config, layers }).ok_or_else(|| {
        Error::external(
            Cause::Docker,
            format!("Docker saved {} with parts missing", image.id),
            "pull or build it again",
        )
    })
}

pub async fn load(context: &Context, contents: &Contents, tag: &ImageRef) -> Result<Image> {
    let layers: Vec<_> = contents.layers.iter().map(|layer| layer.sha256).collect();
    Loader::new(context, None).await?.load(&contents.config, &layers, tag).await
}

pub(super) fn diff_ids(image: &Image) -> Vec<Sha256> {
    image.layers.iter().filter_map(|id| id.strip_prefix("sha256:")?.parse().ok()).collect()
}

pub(super) fn config_key(image: &ImageId) -> CacheKey {
    CacheKey::of_text(format!("config of {image}"))
}

/// Stores the wanted layers, and gives the configuration that lists them.
fn take_saved(tar: &mut dyn Read, store: &Store, wanted: &[Sha256]) -> Result<Option<Vec<u8>>> {
    #[derive(Deserialize)]
    struct Config {
        rootfs: Root,
    }
    #[derive(Deserialize)]
    struct Root {
        diff_ids: Vec<String>,
    }
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::StorageFull => Error::external(Cause::Disk, "the cache's disk is full", FREE_SPACE),
        _ => Error::external(Cause::Docker, format!("Docker cannot save the image: {error}"), "see the engine's log"),
    };
    let (mut archive, mut config) = (tar::Archive::new(tar), None);
    for entry in archive.entries().map_err(failed)? {
        let mut entry = BufReader::with_capacity(1 << 18, entry.map_err(failed)?);
        // The manifest that says what each file is may come last.
        let ending = match entry.fill_buf().map_err(failed)? {
            [b'{', b'"' | b'\n' | b' ', ..] => {
                let text = io::read_to_string(entry.take(MAX_CONFIG_BYTES)).unwrap_or_default();
                let listed = serde_json::from_str(&text).map(|Config { rootfs }| rootfs.diff_ids).unwrap_or_default();
                if listed.into_iter().eq(wanted.iter().map(|id| format!("sha256:{id}"))) {
                    config = Some(text.into());
                }
                continue;
            }
            [0x1f, 0x8b, ..] => "gz",
            [0x28, 0xb5, 0x2f, 0xfd, ..] => "zst",
            _ => "tar",
        };
        let mut writer = store.writer()?;
        decompress(ending, entry).and_then(|mut plain| io::copy(&mut plain, &mut writer)).map_err(failed)?;
        if wanted.contains(&writer.blob().sha256) {
            writer.finish()?;
        }
    }
    Ok(config)
}
