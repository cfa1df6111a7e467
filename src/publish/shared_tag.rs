//! Points one tag at the images of several architectures, through an OCI index.
//!
//! Separate jobs may publish the images, and a registry cannot update an index atomically. So no
//! job edits an index. Each tags its own image with a part tag, whose name is a hash of what the
//! image is built from. It then looks for the part tags of the others, and writes the whole index if
//! all are there. The last job to finish always sees them all, and two jobs that both do so write
//! the same index.

use serde::Serialize;
use serde_json::json;

use super::manifest::{Descriptor, Digest, INDEX_MEDIA_TYPE, OciIndex, OciPlatform};
use super::published::PublishedImage;
use super::registry::RegistryClient;
use crate::model::facts::Arch;
use crate::model::{CacheKey, Result, Sha256, pattern};

/// Returns the part tag of the image for `arch` that is built from `sources`.
pub fn part_tag(arch: Arch, sources: CacheKey) -> String {
    format!("cudabox-{arch}-{}", sources.short())
}

/// Returns whether a tag is a part tag, or one that lists the attachments or signatures of an image.
pub fn is_auxiliary_tag(tag: &str) -> bool {
    pattern!(r"^(cudabox-[a-z0-9]+-[0-9a-f]{16}|sha256-[0-9a-f]{64}(\..+)?)$").is_match(tag)
}

/// What happened to a tag that several architectures share, or what would happen.
#[derive(Serialize)]
pub struct IndexUpdate {
    pub digest: Digest,
    /// The digest that the tag pointed to before, if the tag existed.
    #[serde(rename = "was")]
    pub previous: Option<Digest>,
}

/// Returns whether a tag exists and points to an index.
pub async fn is_index(registry: &RegistryClient, tag: &str) -> Result<bool> {
    let bytes = registry.pull_manifest(tag).await?;
    Ok(bytes.is_some_and(|bytes| serde_json::from_slice::<OciIndex>(&bytes).is_ok()))
}

/// Returns the manifest of the image for `arch` under a tag, if there is one.
pub async fn manifest_for_arch(
    registry: &RegistryClient,
    tag: &str,
    arch: Arch,
) -> Result<Option<Descriptor>> {
    let images = PublishedImage::find(registry, tag).await?;
    let mut images = images.into_iter().flatten();
    let image = images.find(|image| image.config.architecture == arch.to_string());
    Ok(image.map(|image| image.descriptor))
}

/// Points `tag` at an index of the manifests, which the registry must have.
pub async fn push_index(
    registry: &RegistryClient,
    tag: &str,
    mut manifests: Vec<(Arch, Descriptor)>,
    dry_run: bool,
) -> Result<IndexUpdate> {
    manifests.sort_by_key(|(arch, _)| arch.to_string());
    let mut index = OciIndex::default();
    for (arch, mut descriptor) in manifests {
        descriptor.platform = Some(OciPlatform {
            architecture: arch.to_string(),
            os: "linux".into(),
        });
        index.manifests.push(json!(descriptor));
    }
    let bytes = index.bytes();
    let digest = Digest(Sha256::of(&bytes));
    let previous = registry.pull_manifest(tag).await?;
    let previous = previous.map(|bytes| Digest(Sha256::of(bytes)));
    // A registry with immutable tags refuses even the same index a second time.
    if !dry_run && previous != Some(digest) {
        registry
            .push_manifest(tag, INDEX_MEDIA_TYPE, &bytes)
            .await?;
    }
    Ok(IndexUpdate { digest, previous })
}
