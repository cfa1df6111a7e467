//! A built image in a registry. Its digest follows from its contents alone, since no engine takes part in the push.
//!
//! The order is layers, manifest, attachments, tags: a tag never names an image of which something is missing.

mod attach;
mod compare;
pub mod export;
mod gzip;
mod layout;
mod manifest;
mod refusal;
mod registry;
pub mod sbom;
mod tags;
mod tree;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

pub use layout::write_layout;
pub use manifest::Digest;
pub use registry::Registry;
pub use tags::{Repository, Template, tags};

use crate::build::Contents;
use crate::host::Context;
use crate::host::store::blocking;
use crate::model::{Blob, Result, Sha256};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;
use crate::verify::Report;
use attach::Attachment;
use compare::Difference;
use manifest::{MANIFEST, Manifest};

const PARALLEL_LAYERS: usize = 3;

/// What a push did, or would do.
#[derive(Serialize)]
pub struct Push {
    pub digest: Digest,
    pub layers: Vec<PushedLayer>,
    pub tags: Vec<MovedTag>,
}

#[derive(Serialize)]
pub struct PushedLayer {
    pub digest: Digest,
    pub size: u64,
    /// Whether the registry lacked it.
    pub new: bool,
}

#[derive(Serialize)]
pub struct MovedTag {
    pub tag: String,
    /// What it named before.
    pub was: Option<Digest>,
}

/// An image, and where it belongs.
pub struct Upload<'a> {
    pub context: &'a Context,
    pub registry: &'a Registry,
    pub contents: &'a Contents,
    pub tags: &'a [String],
}

impl Upload<'_> {
    /// It writes nothing to the registry.
    pub async fn plan(&self) -> Result<Push> {
        self.survey(async |blob, _| Ok(!self.registry.has(blob).await?)).await.map(|(push, _)| push)
    }

    pub async fn push(&self, recipe: &Recipe, lock: &Lock, report: &Report) -> Result<Push> {
        let Self { context, registry, contents, .. } = *self;
        let sbom = Attachment::sbom(sbom_of(context, recipe, lock, contents).await?);
        let (push, manifest) = self.survey(async |blob, title| registry.push_stored(blob, title).await).await?;
        registry.push_bytes(&contents.config).await?;
        let digest = push.digest.to_string();
        if registry.manifest(&digest).await?.is_none() {
            registry.push_manifest(&digest, MANIFEST, &manifest.bytes()).await?;
        }
        for attachment in [sbom, Attachment::verification(push.digest, report)] {
            attachment.attach(registry, &manifest, context.started).await?;
        }
        // A registry whose tags are immutable refuses even the same image again.
        for moved in push.tags.iter().filter(|moved| moved.was != Some(push.digest)) {
            registry.push_manifest(&moved.tag, MANIFEST, &manifest.bytes()).await?;
        }
        Ok(push)
    }

    /// Gives each layer to `take` as soon as it is compressed, which tells whether it is new.
    async fn survey(&self, take: impl AsyncFn(&Blob, &str) -> Result<bool>) -> Result<(Push, Manifest)> {
        let count = self.contents.layers.len();
        let _spinner = self.context.terminal.spinner(&format!("layers for {}", self.registry.repository));
        let each = async |position: usize, blob: Blob| {
            Ok((blob, take(&blob, &format!("layer {} of {count}", position + 1)).await?))
        };
        let layers = each_compressed(self.context, self.contents, each).await?;
        let manifest = Manifest::of_image(&self.contents.config, &Vec::from_iter(layers.iter().map(|(blob, _)| *blob)));
        let layers =
            layers.into_iter().map(|(blob, new)| PushedLayer { digest: Digest(blob.sha256), size: blob.size, new });
        let mut tags = Vec::new();
        for tag in self.tags {
            let was = self.registry.manifest(tag).await?.map(|bytes| Digest(Sha256::of(bytes)));
            tags.push(MovedTag { tag: tag.clone(), was });
        }
        Ok((Push { digest: manifest.digest(), layers: layers.collect(), tags }, manifest))
    }

    /// Against another image of the repository. There is no answer if that is a list of images.
    pub async fn differences(&self, other: Digest) -> Result<Option<Vec<Difference>>> {
        let bytes = self.registry.manifest(&other.to_string()).await?.unwrap_or_default();
        let Ok(theirs) = serde_json::from_slice(&bytes) else { return Ok(None) };
        let _spinner = self.context.terminal.spinner("comparing files");
        compare::differences(&self.context.store, self.registry, self.contents, &theirs).await.map(Some)
    }
}

/// The SBOM of what is really in an image.
pub async fn sbom_of(context: &Context, recipe: &Recipe, lock: &Lock, contents: &Contents) -> Result<String> {
    let (store, layers) = (context.store.clone(), contents.layers.clone());
    let installed = blocking(move || tree::installed(&store, &layers)).await?;
    Ok(sbom::cyclonedx(recipe, lock, Some(&installed)))
}

/// The largest go first, so that the small ones fill the gaps. The results are in the layers' order.
async fn each_compressed<T>(
    context: &Context,
    contents: &Contents,
    take: impl AsyncFn(usize, Blob) -> Result<T>,
) -> Result<Vec<T>> {
    let mut layers = Vec::from_iter(contents.layers.iter().copied().enumerate());
    layers.sort_by_key(|(_, layer)| std::cmp::Reverse(layer.size));
    let each =
        async |(position, layer)| Ok((position, take(position, gzip::compressed(&context.store, layer).await?).await?));
    let done: Result<std::collections::BTreeMap<_, _>> =
        stream::iter(layers).map(each).buffer_unordered(PARALLEL_LAYERS).try_collect().await;
    Ok(done?.into_values().collect())
}
