//! Defines the OCI image documents: descriptors, manifests and indexes.
//!
//! The order of their fields must not change, because a digest is the hash of a document's bytes. A
//! `Blob` is a file's hash and size. An attachment is a file about an image, such as its SBOM, that
//! is stored beside the image in a registry.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model::{Blob, LogError, Sha256, serde_as_text};

pub const MANIFEST_MEDIA_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX_MEDIA_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG_MEDIA_TYPE: &str = "application/vnd.oci.image.config.v1+json";
const DOCKER_CONFIG_MEDIA_TYPE: &str = "application/vnd.docker.container.image.v1+json";
const LAYER_MEDIA_TYPE: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// An OCI digest, written `sha256:HEX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub Sha256);

serde_as_text!(Digest);

impl Digest {
    /// Returns the tag under which a registry with no referrers API lists this image's attachments.
    pub fn referrers_tag(self) -> String {
        format!("sha256-{}", self.0)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.strip_prefix("sha256:")
            .ok_or_else(|| format!("`{text}` is not a SHA-256 digest"))?
            .parse()
            .map(Self)
    }
}

/// A reference to a blob or to a manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub artifact_type: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// The system that an image in an index is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<OciPlatform>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OciPlatform {
    pub architecture: String,
    pub os: String,
}

impl Descriptor {
    pub fn blob(&self) -> Blob {
        Blob {
            size: self.size,
            sha256: self.digest.0,
        }
    }

    /// Returns the file extension that stands for a layer's compression.
    pub fn compression_extension(&self) -> &'static str {
        if self.media_type.ends_with("gzip") {
            "gz"
        } else if self.media_type.ends_with("zstd") {
            "zst"
        } else {
            "tar"
        }
    }

    pub fn new(media_type: &str, Blob { size, sha256 }: Blob) -> Self {
        Self {
            media_type: media_type.into(),
            digest: Digest(sha256),
            size,
            artifact_type: None,
            annotations: BTreeMap::new(),
            platform: None,
        }
    }
}

/// The manifest of an image or of an attachment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OciManifest {
    pub schema_version: u32,
    #[serde(default)]
    pub media_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub artifact_type: Option<String>,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
    /// The image that an attachment refers to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<Descriptor>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl OciManifest {
    pub fn new(config: Descriptor, layers: Vec<Descriptor>) -> Self {
        Self {
            schema_version: 2,
            media_type: MANIFEST_MEDIA_TYPE.into(),
            artifact_type: None,
            config,
            layers,
            subject: None,
            annotations: BTreeMap::new(),
        }
    }

    /// Creates an image's manifest from its configuration and its gzipped layers.
    pub fn for_image(config: &[u8], layers: &[Blob]) -> Self {
        let layers = layers
            .iter()
            .map(|layer| Descriptor::new(LAYER_MEDIA_TYPE, *layer));
        Self::new(
            Descriptor::new(CONFIG_MEDIA_TYPE, Blob::of(config)),
            layers.collect(),
        )
    }

    /// Returns whether this describes a container image, and not a signature or another artifact.
    pub fn is_image(&self) -> bool {
        let config_type = self.config.media_type.as_str();
        self.artifact_type.is_none()
            && [CONFIG_MEDIA_TYPE, DOCKER_CONFIG_MEDIA_TYPE].contains(&config_type)
    }

    pub fn bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("text, numbers, lists and maps are always JSON")
    }

    pub fn digest(&self) -> Digest {
        self.descriptor().digest
    }

    /// Returns the descriptor that refers to this manifest, as an index would list it.
    pub fn descriptor(&self) -> Descriptor {
        let Self {
            artifact_type,
            annotations,
            ..
        } = self.clone();
        Descriptor {
            artifact_type,
            annotations,
            ..Descriptor::new(MANIFEST_MEDIA_TYPE, Blob::of(&self.bytes()))
        }
    }
}

/// A list of manifests. Other programs write to the same indexes, so unknown fields and entries are
/// preserved.
#[derive(Serialize, Deserialize)]
pub struct OciIndex {
    pub manifests: Vec<Value>,
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

impl Default for OciIndex {
    fn default() -> Self {
        let other_fields = [
            ("schemaVersion".into(), 2.into()),
            ("mediaType".into(), INDEX_MEDIA_TYPE.into()),
        ];
        Self {
            manifests: Vec::new(),
            other_fields: other_fields.into_iter().collect(),
        }
    }
}

impl OciIndex {
    /// Returns the entries, without any that cudabox cannot read, such as one with a SHA-512 digest.
    pub fn descriptors(&self) -> impl Iterator<Item = Descriptor> {
        self.manifests
            .iter()
            .filter_map(|entry| Descriptor::deserialize(entry).ok_or_log("read an index's entry"))
    }

    /// Adds `entry`, replacing any entry that has the same value for the annotation
    /// `annotation_key`.
    pub fn with_entry(mut self, entry: &Descriptor, annotation_key: &str) -> Self {
        self.manifests.retain(|other| {
            other["annotations"][annotation_key] != entry.annotations[annotation_key]
        });
        self.manifests.push(json!(entry));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        json!(self).to_string().into()
    }
}
