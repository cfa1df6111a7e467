//! The OCI's documents. Their fields have a fixed order, since their bytes are what a digest names.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::model::{Blob, Sha256};
use crate::model::serde_as_text;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// `sha256:…`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub Sha256);

serde_as_text!(Digest);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.strip_prefix("sha256:").ok_or_else(|| format!("`{text}` is not a SHA-256 digest"))?.parse().map(Self)
    }
}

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
}

impl Descriptor {
    pub fn new(media_type: &str, Blob { size, sha256 }: Blob) -> Self {
        let (media_type, digest) = (media_type.into(), Digest(sha256));
        Self { media_type, digest, size, artifact_type: None, annotations: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: u32,
    #[serde(default)]
    pub media_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub artifact_type: Option<String>,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<Descriptor>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Manifest {
    pub fn new(config: Descriptor, layers: Vec<Descriptor>) -> Self {
        let (media_type, annotations) = (MANIFEST.into(), BTreeMap::new());
        Self { schema_version: 2, media_type, artifact_type: None, config, layers, subject: None, annotations }
    }

    /// `layers` are gzips.
    pub fn of_image(config: &[u8], layers: &[Blob]) -> Self {
        let layers = layers.iter().map(|layer| Descriptor::new(LAYER, *layer));
        Self::new(Descriptor::new(CONFIG, Blob::of(config)), layers.collect())
    }

    pub fn bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("text, numbers, lists and maps are always JSON")
    }

    pub fn digest(&self) -> Digest {
        self.descriptor().digest
    }

    /// How an index lists it.
    pub fn descriptor(&self) -> Descriptor {
        let Self { artifact_type, annotations, .. } = self.clone();
        Descriptor { artifact_type, annotations, ..Descriptor::new(MANIFEST, Blob::of(&self.bytes())) }
    }
}

/// Other programs write to the same indexes, so what they wrote is kept as it is.
#[derive(Serialize, Deserialize)]
pub struct Index {
    pub manifests: Vec<serde_json::Value>,
    #[serde(flatten)]
    rest: serde_json::Map<String, serde_json::Value>,
}

impl Default for Index {
    fn default() -> Self {
        let rest = [("schemaVersion".into(), 2.into()), ("mediaType".into(), INDEX.into())];
        Self { manifests: Vec::new(), rest: rest.into_iter().collect() }
    }
}

impl Index {
    /// Adds `entry`, in place of any that has the same value of the annotation `key`.
    pub fn with(mut self, entry: &Descriptor, key: &str) -> Vec<u8> {
        self.manifests.retain(|other| other["annotations"][key] != entry.annotations[key]);
        self.manifests.push(serde_json::json!(entry));
        serde_json::json!(self).to_string().into()
    }
}
