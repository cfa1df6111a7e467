//! Pushes a built image to a registry, and exports it in other formats.
//!
//! Docker takes no part in a push, so an image's digest depends only on its contents. The layers
//! are pushed first, then the manifest, the attachments and the tags. A tag therefore never points
//! to an incomplete image.
//!
//! The attachments are the software bill of materials (SBOM) and the report of the checks that ran
//! in the image. A recipe is the user's YAML description of an image. The lock is the file that
//! records the version and hash of every package in the image. A `Blob` is the size and hash of a
//! file, not its content.

mod attachment;
mod compare;
pub mod export;
mod gzip;
mod image_files;
mod layer_files;
mod layout;
mod manifest;
mod published;
mod redistribution;
mod registry;
mod registry_error;
pub mod sbom;
pub mod shared_tag;
mod shared_wheels;
mod tags;

use serde::Serialize;

pub use attachment::VerificationStatus;
pub use compare::ImageDifference;
pub use layout::write_layout;
pub use manifest::{Descriptor, Digest};
pub use published::PublishedImage;
pub use registry::RegistryClient;
pub use shared_wheels::SharedWheels;
pub use tags::{ImageRepository, TagTemplate, default_tag, expand_tags};

use crate::build::ImageContents;
use crate::formats::wheel::PackageMetadata;
use crate::host::Context;
use crate::host::store::{Store, run_blocking};
use crate::model::{Blob, LogError, Result, Sha256};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;
use crate::verify::VerificationReport;
use attachment::ImageAttachment;
use gzip::compress_layers;
use image_files::FinalFileSystem;
use manifest::{MANIFEST_MEDIA_TYPE, OciManifest};
use redistribution::UnlistedFiles;

/// A summary of what a push changed in the registry, or would change.
#[derive(Serialize)]
pub struct PushSummary {
    pub digest: Digest,
    pub layers: Vec<PushedLayer>,
    pub tags: Vec<TagUpdate>,
    /// The manifest, as an index would list it.
    #[serde(skip)]
    pub descriptor: Descriptor,
}

/// A compressed layer of a pushed image.
#[derive(Serialize)]
pub struct PushedLayer {
    pub digest: Digest,
    pub size: u64,
    /// Whether the registry lacked the layer before the push.
    pub new: bool,
}

/// A tag that a push points at the image.
#[derive(Serialize)]
pub struct TagUpdate {
    pub tag: String,
    /// The digest that the tag pointed to before the push, if the tag existed.
    #[serde(rename = "was")]
    pub previous: Option<Digest>,
}

/// An image, with the registry and the tags under which it is published.
pub struct Upload<'a> {
    pub context: &'a Context,
    pub registry: &'a RegistryClient,
    pub contents: &'a ImageContents,
    pub tags: &'a [String],
}

impl Upload<'_> {
    /// Returns what a push would change, without writing to the registry.
    pub async fn dry_run(&self) -> Result<PushSummary> {
        let (summary, _) = self
            .prepare(async |blob, _| Ok(!self.registry.has_blob(blob).await?))
            .await?;
        Ok(summary)
    }

    /// Pushes the image, attaches its SBOM and its verification report, and moves the tags.
    pub async fn push(
        &self,
        recipe: &Recipe,
        lock: &Lock,
        report: &VerificationReport,
    ) -> Result<PushSummary> {
        let Self {
            context,
            registry,
            contents,
            ..
        } = *self;
        let sbom = ImageAttachment::sbom(image_sbom(context, recipe, lock, contents).await?);
        let (summary, manifest) = self
            .prepare(async |blob, title| registry.push_cached_blob(blob, title).await)
            .await?;

        registry.push_bytes(&contents.config).await?;
        let digest = summary.digest.to_string();
        if registry.pull_manifest(&digest).await?.is_none() {
            registry
                .push_manifest(&digest, MANIFEST_MEDIA_TYPE, &manifest.bytes())
                .await?;
        }

        for attachment in [sbom, ImageAttachment::verification(summary.digest, report)] {
            attachment
                .attach(registry, &manifest, context.started)
                .await?;
        }

        // A tag that is already correct is skipped, because a registry with immutable tags refuses
        // even the same image a second time.
        for update in summary
            .tags
            .iter()
            .filter(|update| update.previous != Some(summary.digest))
        {
            registry
                .push_manifest(&update.tag, MANIFEST_MEDIA_TYPE, &manifest.bytes())
                .await?;
        }
        Ok(summary)
    }

    /// Compresses the layers, builds the manifest, and reads where the tags point now.
    ///
    /// `on_layer` receives each compressed layer and its title as soon as the layer is ready. It
    /// returns whether the registry lacked that layer.
    async fn prepare(
        &self,
        on_layer: impl AsyncFn(&Blob, &str) -> Result<bool>,
    ) -> Result<(PushSummary, OciManifest)> {
        let layer_count = self.contents.layers.len();
        let _spinner = self.context.terminal.spinner(&format!(
            "preparing the layers for {}",
            self.registry.repository
        ));
        let handle_layer = async |position: usize, blob: Blob| {
            let new = on_layer(&blob, &format!("layer {} of {layer_count}", position + 1)).await?;
            Ok((
                blob,
                PushedLayer {
                    digest: Digest(blob.sha256),
                    size: blob.size,
                    new,
                },
            ))
        };
        let results = compress_layers(self.context, self.contents, handle_layer).await?;
        let (blobs, layers): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let manifest = OciManifest::for_image(&self.contents.config, &blobs);

        let mut tags = Vec::new();
        for tag in self.tags {
            let previous = self
                .registry
                .pull_manifest(tag)
                .await?
                .map(|bytes| Digest(Sha256::of(bytes)));
            tags.push(TagUpdate {
                tag: tag.clone(),
                previous,
            });
        }
        Ok((
            PushSummary {
                digest: manifest.digest(),
                descriptor: manifest.descriptor(),
                layers,
                tags,
            },
            manifest,
        ))
    }

    /// Compares this image with the image `other` in the repository.
    ///
    /// Returns `None` if `other` is not a single image, for example if it is an index.
    pub async fn differences(&self, other: Digest) -> Result<Option<Vec<ImageDifference>>> {
        let bytes = self
            .registry
            .pull_manifest(&other.to_string())
            .await?
            .unwrap_or_default();
        let Some(published) =
            serde_json::from_slice(&bytes).ok_or_log("parse the published image's manifest")
        else {
            return Ok(None);
        };
        let _spinner = self.context.terminal.spinner("comparing files");
        compare::differences(
            &self.context.store,
            self.registry,
            self.contents,
            &published,
        )
        .await
        .map(Some)
    }
}

/// Returns the SBOM of a built image, which lists the packages that are found in its layers.
pub async fn image_sbom(
    context: &Context,
    recipe: &Recipe,
    lock: &Lock,
    contents: &ImageContents,
) -> Result<String> {
    let mut installed = read_files(&context.store, contents)
        .await?
        .installed_packages();
    for wheel in sbom::unpacked_wheels(lock) {
        let metadata = PackageMetadata::text_in_wheel(&context.store.path(&wheel.blob.sha256));
        if let Some(text) = metadata.ok_or_log("read the licence of a cached wheel") {
            installed.add_file(wheel.file.as_str(), &text);
        }
    }
    Ok(sbom::cyclonedx(recipe, lock, Some(&installed)))
}

/// Says so if the image holds files of the CUDA toolkit that NVIDIA's licence does not list as
/// distributable, and returns their paths.
pub async fn report_unlisted_files(
    context: &Context,
    contents: &ImageContents,
) -> Result<Vec<String>> {
    let unlisted =
        UnlistedFiles::among(read_files(&context.store, contents).await?.regular_files());
    if let Some(note) = unlisted.note() {
        context.terminal.emit(note);
    }
    Ok(unlisted.paths)
}

async fn read_files(store: &Store, contents: &ImageContents) -> Result<FinalFileSystem> {
    let store = store.clone();
    let layers = contents.layers.clone();
    run_blocking(move || FinalFileSystem::read(&store, &layers)).await
}
