//! Attaches files to an image in a registry, as OCI referrers. The image's digest does not change.
//!
//! There are two attachments: the software bill of materials (SBOM), and the report of the checks
//! that cudabox ran in the image.
//!
//! A `Blob` is the size and hash of a file, not its content. `sm` is a GPU's compute capability.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::json;

use super::manifest::{
    Descriptor, Digest, INDEX_MEDIA_TYPE, MANIFEST_MEDIA_TYPE, OciIndex, OciManifest,
};
use super::registry::RegistryClient;
use super::sbom;
use crate::model::{Blob, Cause, Error, LogError, Result};
use crate::verify::VerificationReport;

/// The annotation that holds the hash of the attached file, so that no file is attached twice.
const CONTENT_ANNOTATION: &str = "cudabox.content";
/// The configuration blob that OCI prescribes for an artifact that has no configuration.
const EMPTY_CONFIG: &[u8] = b"{}";

/// A document about an image, such as its SBOM.
pub struct ImageAttachment {
    pub file_name: &'static str,
    pub media_type: &'static str,
    pub text: String,
}

impl ImageAttachment {
    pub fn sbom(text: String) -> Self {
        Self {
            file_name: "sbom.cdx.json",
            media_type: sbom::MEDIA_TYPE,
            text,
        }
    }

    /// Creates the verification report, which is a stored format with its own version.
    pub fn verification(image: Digest, report: &VerificationReport) -> Self {
        let gpus: Vec<_> = report
            .gpus
            .iter()
            .map(|gpu| json!({"name": gpu.name, "driver": gpu.driver, "sm": gpu.sm}))
            .collect();
        let mut document = json!({
            "format": 1,
            "digest": image,
            "verified": report.is_verified(),
            "gpus": gpus,
            "checks": report.checks,
        });
        if let Some(limits) = &report.limits {
            document["runs_on"] = json!(limits);
        }
        if !report.warnings.is_empty() {
            document["warnings"] = json!(report.warnings);
        }
        let media_type = "application/vnd.cudabox.verification.v1+json";
        Self {
            file_name: "verification.json",
            media_type,
            text: format!("{document:#}\n"),
        }
    }

    /// Attaches the file to `image`, unless a file with the same contents is already attached.
    pub async fn attach(
        &self,
        registry: &RegistryClient,
        image: &OciManifest,
        date: Timestamp,
    ) -> Result<()> {
        let image_digest = image.digest();
        if self.is_attached(registry, image_digest).await? {
            tracing::debug!(file = self.file_name, "the file is already attached");
            return Ok(());
        }

        let manifest = self.manifest(image, date);
        tokio::try_join!(
            registry.push_bytes(EMPTY_CONFIG),
            registry.push_bytes(self.text.as_bytes())
        )?;
        registry
            .push_manifest(
                &manifest.digest().to_string(),
                MANIFEST_MEDIA_TYPE,
                &manifest.bytes(),
            )
            .await?;

        if !self.is_attached(registry, image_digest).await? {
            // The registry did not list the new attachment by itself, so it has no referrers API.
            add_to_referrers_tag(registry, image_digest, &manifest).await?;
        }
        Ok(())
    }

    fn descriptor(&self) -> Descriptor {
        let mut descriptor = Descriptor::new(self.media_type, Blob::of(self.text.as_bytes()));
        descriptor.annotations.insert(
            "org.opencontainers.image.title".into(),
            self.file_name.into(),
        );
        descriptor
    }

    fn manifest(&self, image: &OciManifest, date: Timestamp) -> OciManifest {
        let file = self.descriptor();
        let config = Descriptor::new("application/vnd.oci.empty.v1+json", Blob::of(EMPTY_CONFIG));
        let annotations = BTreeMap::from([
            ("org.opencontainers.image.created".into(), date.to_string()),
            (CONTENT_ANNOTATION.into(), file.digest.to_string()),
        ]);
        OciManifest {
            artifact_type: Some(self.media_type.into()),
            subject: Some(image.descriptor()),
            annotations,
            ..OciManifest::new(config, vec![file])
        }
    }

    async fn is_attached(&self, registry: &RegistryClient, image: Digest) -> Result<bool> {
        let digest = self.descriptor().digest.to_string();
        let referrers = registry.referrers(image).await?;
        Ok(referrers
            .iter()
            .any(|referrer| referrer.annotations.get(CONTENT_ANNOTATION) == Some(&digest)))
    }
}

/// Adds an attachment to the index under the tag `sha256-DIGEST`. OCI clients list an image's
/// attachments under that tag when a registry has no referrers API.
async fn add_to_referrers_tag(
    registry: &RegistryClient,
    image: Digest,
    attachment: &OciManifest,
) -> Result<()> {
    let tag = image.referrers_tag();
    let index = match registry.pull_manifest(&tag).await? {
        None => OciIndex::default(),
        Some(bytes) => serde_json::from_slice(&bytes)
            .ok_or_log("parse the list of attachments")
            .ok_or_else(|| {
                let message = format!("{}:{tag} is not a list of attachments", registry.repository);
                Error::external(Cause::Network, message, "delete that tag")
            })?,
    };
    let index = index.with_entry(&attachment.descriptor(), CONTENT_ANNOTATION);
    registry
        .push_manifest(&tag, INDEX_MEDIA_TYPE, &index.bytes())
        .await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verify::{Check, ContainerGpu};

    #[test]
    fn verification_report_format_1_keeps_its_json_keys() {
        let gpu = ContainerGpu {
            name: "NVIDIA L4".into(),
            driver: "580.95.05".into(),
            sm: "8.9".parse().ok(),
            is_in_exclusive_mode: false,
        };
        let checks = vec![
            Check::passed("nvcc", "release 13.0"),
            Check::not_tested("pair", "it needs 2 GPUs"),
        ];
        let report = VerificationReport {
            checks,
            gpus: vec![gpu],
            ..VerificationReport::default()
        };
        let attached =
            ImageAttachment::verification(Digest(Blob::of(EMPTY_CONFIG).sha256), &report);
        assert_eq!(
            attached.text,
            include_str!("../../tests/fixtures/formats/verification-1.json")
        );
    }
}
