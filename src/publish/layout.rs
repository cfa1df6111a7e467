//! Writes an image as an OCI layout, which is a directory of blobs with an `index.json`. The blobs
//! are the same bytes that `cudabox publish` pushes.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use oci_client::Reference;

use super::gzip::compress_layers;
use super::manifest::{Digest, OciIndex, OciManifest};
use crate::build::ImageContents;
use crate::files::{self, write_atomically};
use crate::host::Context;
use crate::host::store::{Store, run_blocking};
use crate::model::{Blob, Error, HashingReader, ImageRef, IoContext, LogError, Result};

/// The annotation that names an image within the layout.
const REF_NAME_ANNOTATION: &str = "org.opencontainers.image.ref.name";
/// The annotation from which `docker load` takes the image's name.
const FULL_NAME_ANNOTATION: &str = "io.containerd.image.name";

/// Creates the layout, or adds the image to an existing one. The index is written last.
///
/// Returns the image's digest and its name in the layout.
pub async fn write_layout(
    context: &Context,
    contents: &ImageContents,
    name: &ImageRef,
    folder: &Path,
) -> Result<(Digest, String)> {
    let marker_file = folder.join("oci-layout");
    if folder.exists() && !marker_file.exists() && !is_empty_dir(folder) {
        return Err(not_a_layout_error(folder));
    }
    write_atomically(&marker_file, br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    let blobs_dir = folder.join("blobs/sha256");
    fs::create_dir_all(&blobs_dir).io_context("write", &blobs_dir)?;
    // Each layer is copied while others are still being compressed.
    let copy = async |_, layer: Blob| {
        let (store, to) = (
            context.store.clone(),
            blobs_dir.join(layer.sha256.to_string()),
        );
        run_blocking(move || copy_layer(&store, &layer, &to)).await?;
        Ok(layer)
    };
    let layers = compress_layers(context, contents, copy).await?;
    let manifest = OciManifest::for_image(&contents.config, &layers);
    for bytes in [&contents.config, &manifest.bytes()] {
        write_atomically(&blobs_dir.join(Blob::of(bytes).sha256.to_string()), bytes)?;
    }

    let index_path = folder.join("index.json");
    let index = match fs::read(&index_path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => OciIndex::default(),
        bytes => serde_json::from_slice(&bytes.io_context("read", &index_path)?)
            .ok_or_log("parse the layout's index")
            .ok_or_else(|| not_a_layout_error(folder))?,
    };
    // The full name includes the default registry, as in `docker.io/team/base:12.9`.
    let full_name = name
        .as_str()
        .parse()
        .map_or(name.to_string(), |name: Reference| name.whole());
    let ref_name = choose_ref_name(&index, name, &full_name);

    let mut entry = manifest.descriptor();
    entry
        .annotations
        .insert(REF_NAME_ANNOTATION.into(), ref_name.clone());
    entry
        .annotations
        .insert(FULL_NAME_ANNOTATION.into(), full_name);
    write_atomically(
        &index_path,
        &index.with_entry(&entry, REF_NAME_ANNOTATION).bytes(),
    )?;
    Ok((entry.digest, ref_name))
}

/// Chooses the image's name in the layout. An image that is already there keeps its name. A new
/// image `team/base:12.9` is called `12.9`, or `team/base:12.9` if another image is called `12.9`.
fn choose_ref_name(index: &OciIndex, name: &ImageRef, full_name: &str) -> String {
    let annotations = || index.manifests.iter().map(|entry| &entry["annotations"]);
    let existing = annotations().find(|entry| entry[FULL_NAME_ANNOTATION] == full_name);
    if let Some(ref_name) = existing.and_then(|entry| entry[REF_NAME_ANNOTATION].as_str()) {
        return ref_name.to_owned();
    }
    let is_tag_taken = annotations().any(|entry| entry[REF_NAME_ANNOTATION] == name.tag());
    if is_tag_taken {
        name.as_str().to_owned()
    } else {
        name.tag().to_owned()
    }
}

fn is_empty_dir(path: &Path) -> bool {
    let entries = fs::read_dir(path).ok_or_log("list the layout's directory");
    entries.is_some_and(|mut entries| entries.next().is_none())
}

fn not_a_layout_error(folder: &Path) -> Error {
    Error::input(
        format!("{} exists, and is not an OCI layout", folder.display()),
        "name a new folder",
    )
}

/// Copies a layer out of the cache and checks its hash, unless it is already at `to`.
fn copy_layer(store: &Store, blob: &Blob, to: &Path) -> Result<()> {
    if to.exists() && Blob::of_file(to).ok_or_log("hash a layer in the layout") == Some(*blob) {
        tracing::debug!(layer = %blob.sha256, "the layout already has the layer");
        return Ok(());
    }
    tracing::debug!(layer = %blob.sha256, "copying a layer into the layout");

    let from = store.path(&blob.sha256);
    let mut reader = HashingReader::new(File::open(&from).io_context("read", &from)?);
    let mut file = files::temp_file_beside(to).io_context("write", to)?;
    io::copy(
        &mut BufReader::with_capacity(1 << 18, &mut reader),
        &mut file,
    )
    .io_context("write", to)?;
    if reader.hasher.blob() != *blob {
        return Err(store.remove_damaged(blob, "a layer"));
    }
    file.persist(to)
        .map_err(io::Error::from)
        .io_context("write", to)?;
    Ok(())
}
