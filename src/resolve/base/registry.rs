//! Locks an image by reading it from its registry, without Docker. This is for images of another
//! architecture than this machine's.
//!
//! To lock an image is to record its digest and layers. Its system files are dpkg's status file,
//! `os-release` and the apt sources.

use bollard::models::ImageConfig;
use oci_client::client::ClientConfig;
use oci_client::manifest::ImageIndexEntry;
use serde_json::Value;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tracing::debug;

use super::image::locked_image;
use super::packages::SystemFiles;
use crate::formats::decompress;
use crate::host::Context;
use crate::host::docker::registry_access;
use crate::host::store::run_blocking;
use crate::model::facts::Arch;
use crate::model::{Cause, Error, ImageRef, Result, root_cause};
use crate::plan::lock::LockedBase;

/// Locks the `arch` variant of an image, and reads its system files from its layers.
pub async fn lock_in_registry(
    context: &Context,
    reference: &ImageRef,
    arch: Arch,
) -> Result<(LockedBase, SystemFiles)> {
    let read_error = |why: String| {
        let fix =
            "check the name, the network and `docker login`; `base: bootstrap` needs no registry";
        Error::external(
            Cause::Network,
            format!("cannot read {reference} for {arch} from its registry: {why}"),
            fix,
        )
    };
    if context.http.is_offline() {
        return Err(read_error("--offline forbids it".into()));
    }

    let (client_config, auth) = registry_access(reference);
    let choose_manifest = move |entries: &[ImageIndexEntry]| manifest_digest_for(arch, entries);
    let client = oci_client::Client::new(ClientConfig {
        platform_resolver: Some(Box::new(choose_manifest)),
        ..client_config
    });
    let name: oci_client::Reference = reference
        .as_str()
        .parse()
        .map_err(|error| read_error(root_cause(&error)))?;
    debug!("pulling the manifest of {reference} for {arch}");
    let (manifest, digest, config, list_digest) = client
        .pull_manifest_and_config_and_list_digest(&name, &auth)
        .await
        .map_err(|error| read_error(root_cause(&error)))?;
    let config: Value =
        serde_json::from_str(&config).map_err(|error| read_error(error.to_string()))?;
    if config["architecture"] != arch.to_string() {
        return Err(read_error(format!("it is for {}", config["architecture"])));
    }

    // The layers are read from the top, because a file in an upper layer hides those below it.
    let mut files = SystemFiles::default();
    for layer in manifest.layers.iter().rev() {
        debug!("pulling the layer {} of {reference}", layer.digest);
        let stream = client
            .pull_blob_stream(&name, layer)
            .await
            .map_err(|error| read_error(root_cause(&error)))?;
        let reader = SyncIoBridge::new(StreamReader::new(stream));
        let extension = compression_extension(&layer.media_type);
        files = run_blocking(move || files.fill_from_layer(decompress(extension, reader)?))
            .await
            .map_err(|error| read_error(error.to_string()))?;
        if files.dpkg_status.is_some() && files.os_release.is_some() {
            break;
        }
    }

    // `diff_ids` are the hashes of the uncompressed layers.
    let layers = serde_json::from_value(config["rootfs"]["diff_ids"].clone())
        .map_err(|error| read_error(error.to_string()))?;
    let image_config: Option<ImageConfig> = serde_json::from_value(config["config"].clone())
        .map_err(|error| read_error(error.to_string()))?;
    // `list_digest` is the digest of the multi-platform index, if the image has one.
    let digest = list_digest.unwrap_or(digest);
    Ok((
        locked_image(
            reference,
            Some(&digest),
            &image_config.unwrap_or_default(),
            layers,
        ),
        files,
    ))
}

/// Returns the digest that the tag of `reference` has in its registry now. Nothing is pulled.
pub async fn newest_digest(context: &Context, reference: &ImageRef) -> Result<String> {
    let tagged = format!("{}:{}", reference.repository(), reference.tag());
    let ask_error = |why: String| {
        Error::external(
            Cause::Network,
            format!("cannot ask the registry for the newest {tagged}: {why}"),
            "check the network and `docker login`",
        )
    };
    if context.http.is_offline() {
        return Err(ask_error("--offline forbids it".into()));
    }
    let (client_config, auth) = registry_access(reference);
    let name: oci_client::Reference = tagged
        .parse()
        .map_err(|error| ask_error(root_cause(&error)))?;
    oci_client::Client::new(client_config)
        .fetch_manifest_digest(&name, &auth)
        .await
        .map_err(|error| ask_error(root_cause(&error)))
}

/// Returns the digest of the manifest for Linux on `arch` in a multi-platform index.
fn manifest_digest_for(arch: Arch, entries: &[ImageIndexEntry]) -> Option<String> {
    let entry = entries.iter().find(|entry| {
        entry.platform.as_ref().is_some_and(|platform| {
            platform.os.to_string() == "linux"
                && platform.architecture.to_string() == arch.to_string()
        })
    })?;
    Some(entry.digest.clone())
}

/// Returns the file extension that tells `decompress` the format, or `""` for a plain tar.
fn compression_extension(media_type: &str) -> &'static str {
    if media_type.ends_with("gzip") {
        "gz"
    } else if media_type.ends_with("zstd") {
        "zst"
    } else {
        ""
    }
}
