//! Reads what a registry knows about an image, without downloading the image's packages.
//!
//! The records are the copies of the recipe and its lock that cudabox stores in each image. They
//! have a small layer of their own, which is the last one.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::Deserialize;

use super::attachment::AttachedFiles;
use super::layer_files::{LayerListing, merge_layers};
use super::manifest::{Descriptor, MANIFEST_MEDIA_TYPE, OciIndex, OciManifest};
use super::registry::RegistryClient;
use crate::build::{LAST_LAYER_TITLE, ends_a_build};
use crate::formats::decompress;
use crate::model::facts::Arch;
use crate::model::{Blob, LogError, Result};

const RECORDS_FOLDER: &str = "usr/share/cudabox/";
/// The most that is unpacked of a layer of records.
const MAX_RECORDS_BYTES: u64 = 32 << 20;

/// One image in a registry, for one architecture.
pub struct PublishedImage {
    /// The manifest, as an index would list it.
    pub descriptor: Descriptor,
    manifest: OciManifest,
    pub config: PublishedConfig,
}

/// The parts of an image's configuration that cudabox reads. Go writes `null` for an empty list.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PublishedConfig {
    pub architecture: String,
    /// How containers start.
    #[serde(rename = "config")]
    pub settings: Option<bollard::models::ImageConfig>,
    pub rootfs: PublishedRootfs,
    history: Option<Vec<HistoryStep>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PublishedRootfs {
    /// The hashes of the uncompressed layers.
    pub diff_ids: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HistoryStep {
    created_by: String,
    empty_layer: bool,
}

impl PublishedImage {
    /// Returns the image with this tag or digest, or the Linux images of an index. Returns `None`
    /// if the registry has neither.
    pub async fn find(registry: &RegistryClient, tag_or_digest: &str) -> Result<Option<Vec<Self>>> {
        let Some(bytes) = registry.pull_manifest(tag_or_digest).await? else {
            return Ok(None);
        };
        let Ok(index) = serde_json::from_slice::<OciIndex>(&bytes) else {
            return Ok(Some(Vec::from_iter(Self::read(registry, &bytes).await?)));
        };
        let mut images = Vec::new();
        for entry in index.descriptors() {
            // BuildKit lists its attestations with the platform `unknown`.
            let is_supported = entry.platform.as_ref().is_some_and(|platform| {
                platform.os == "linux" && platform.architecture.parse::<Arch>().is_ok()
            });
            if is_supported {
                let digest = entry.digest.to_string();
                let bytes = registry.pull_manifest(&digest).await?.ok_or_else(|| {
                    registry.lacks(&format!("{digest}, a part of {tag_or_digest}"))
                })?;
                images.extend(Self::read(registry, &bytes).await?);
            }
        }
        Ok(Some(images))
    }

    /// Reads the image that a manifest describes. Returns `None` for any other artifact.
    async fn read(registry: &RegistryClient, manifest_bytes: &[u8]) -> Result<Option<Self>> {
        let manifest = serde_json::from_slice::<OciManifest>(manifest_bytes)
            .ok_or_log("parse an image's manifest");
        let Some(manifest) = manifest.filter(OciManifest::is_image) else {
            return Ok(None);
        };
        let config = serde_json::from_slice(&registry.pull_bytes(&manifest.config).await?)
            .ok_or_log("parse an image's configuration");
        let media_type = match manifest.media_type.as_str() {
            "" => MANIFEST_MEDIA_TYPE,
            stated => stated,
        };
        let descriptor = Descriptor::new(media_type, Blob::of(manifest_bytes));
        Ok(config.map(|config| Self {
            descriptor,
            manifest,
            config,
        }))
    }

    /// Returns the size of the compressed layers.
    pub fn size(&self) -> u64 {
        let sizes = self.manifest.layers.iter().map(|layer| layer.size);
        sizes.fold(0, u64::saturating_add)
    }

    pub async fn attachments<'a>(&self, registry: &'a RegistryClient) -> Result<AttachedFiles<'a>> {
        AttachedFiles::list(registry, self.descriptor.digest).await
    }

    /// Returns the positions of the layers that hold the records. Docker's own builder makes a
    /// layer for each file.
    fn record_layers(&self) -> Vec<usize> {
        let steps = self.config.history.iter().flatten();
        let steps: Vec<_> = steps.filter(|step| !step.empty_layer).collect();
        if steps.len() != self.manifest.layers.len() {
            return Vec::new();
        }
        let holds_records = |position: &usize| {
            let instruction = &steps[*position].created_by;
            instruction == LAST_LAYER_TITLE
                || (instruction.contains("COPY ")
                    && instruction.contains(&format!("/{RECORDS_FOLDER}recipe.yaml")))
        };
        // The base image's records are further down, if cudabox built that image too.
        let positions = (0..steps.len()).rev();
        let mut positions: Vec<_> = positions
            .skip_while(|position| !holds_records(position))
            .take_while(holds_records)
            .collect();
        positions.reverse();
        positions
    }

    /// Returns whether nothing was changed after cudabox built the image. An instruction such as
    /// `ENV` adds no layer, so only the history shows it.
    pub fn is_built_by_cudabox(&self) -> bool {
        let last_step = self.config.history.as_deref().and_then(<[_]>::last);
        last_step.is_some_and(|step| ends_a_build(&step.created_by))
            && (self.record_layers().last())
                .is_some_and(|last| last + 1 == self.manifest.layers.len())
    }

    /// Returns the texts of the records by their absolute paths. It is empty if there are none.
    pub async fn records(&self, registry: &RegistryClient) -> Result<BTreeMap<String, String>> {
        let mut listings = Vec::new();
        for position in self.record_layers() {
            let layer = &self.manifest.layers[position];
            let bytes = registry.pull_bytes(layer).await?;
            listings.push(read_records(layer, &bytes).map_err(|error| {
                registry.bad_answer(&format!("the layer {} is damaged: {error}", layer.digest))
            })?);
        }
        let files = merge_layers(&listings).into_iter();
        Ok(files
            .map(|(path, text)| (format!("/{path}"), text.clone()))
            .collect())
    }
}

fn read_records(layer: &Descriptor, bytes: &[u8]) -> io::Result<LayerListing<String>> {
    let tar = decompress(layer.compression_extension(), bytes)?.take(MAX_RECORDS_BYTES);
    LayerListing::read(tar::Archive::new(tar).entries()?, |path, entry| {
        if path.starts_with(RECORDS_FOLDER) && entry.header().entry_type().is_file() {
            io::read_to_string(entry).map(Some)
        } else {
            Ok(None)
        }
    })
}
