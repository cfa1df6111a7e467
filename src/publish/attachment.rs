//! Attaches files to an image in a registry, as OCI referrers. The image's digest does not change.
//!
//! There are two attachments: the software bill of materials (SBOM), and the report of the checks
//! that cudabox ran in the image.
//!
//! A `Blob` is the size and hash of a file, not its content. `sm` is a GPU's compute capability.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::manifest::{
    Descriptor, Digest, INDEX_MEDIA_TYPE, MANIFEST_MEDIA_TYPE, OciIndex, OciManifest,
};
use super::registry::RegistryClient;
use super::sbom;
use crate::formats::installed::InstalledPackages;
use crate::model::{Blob, Cause, Error, LogError, Result};
use crate::verify::{CheckStatus, VerificationReport};

/// The annotation that holds the hash of the attached file, so that no file is attached twice.
const CONTENT_ANNOTATION: &str = "cudabox.content";
const REPORT_MEDIA_TYPE: &str = "application/vnd.cudabox.verification.v1+json";
/// The configuration blob that OCI prescribes for an artifact that has no configuration.
const EMPTY_CONFIG: &[u8] = b"{}";
/// The type of that blob. Some registries list it as the type of the whole artifact.
const EMPTY_MEDIA_TYPE: &str = "application/vnd.oci.empty.v1+json";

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
        Self {
            file_name: "verification.json",
            media_type: REPORT_MEDIA_TYPE,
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
        let config = Descriptor::new(EMPTY_MEDIA_TYPE, Blob::of(EMPTY_CONFIG));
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
        let referrers = registry.referrers_for_attaching(image).await?;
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

/// What is known about an image's checks. Of several reports, the greatest status counts.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum VerificationStatus {
    /// There is no report.
    Unknown,
    /// No check failed, but some could not run.
    NotTested,
    Verified,
    Failed,
}

impl VerificationStatus {
    pub fn of(report: &VerificationReport) -> Self {
        if report.is_verified() {
            Self::Verified
        } else if report.count(CheckStatus::Failed) > 0 {
            Self::Failed
        } else {
            Self::NotTested
        }
    }
}

/// The files that cudabox has attached to an image in a registry.
pub struct AttachedFiles<'a> {
    registry: &'a RegistryClient,
    image: Digest,
    referrers: Vec<Descriptor>,
}

impl<'a> AttachedFiles<'a> {
    pub(super) async fn list(registry: &'a RegistryClient, image: Digest) -> Result<Self> {
        let mut referrers = registry.referrers(image).await?;
        referrers.retain(|referrer| referrer.annotations.contains_key(CONTENT_ANNOTATION));
        Ok(Self {
            registry,
            image,
            referrers,
        })
    }

    /// Returns the attached files of one type. It passes over one that the registry has deleted.
    async fn of_type(&self, media_type: &str) -> Result<Vec<Descriptor>> {
        let mut files = Vec::new();
        for referrer in &self.referrers {
            if (referrer.artifact_type.as_deref())
                .is_none_or(|it| it == media_type || it == EMPTY_MEDIA_TYPE)
                && let Some(bytes) = self
                    .registry
                    .pull_manifest(&referrer.digest.to_string())
                    .await?
                && let Some(manifest) =
                    serde_json::from_slice::<OciManifest>(&bytes).ok_or_log("parse an attachment")
                && manifest
                    .subject
                    .is_some_and(|subject| subject.digest == self.image)
            {
                files.extend(
                    manifest
                        .layers
                        .into_iter()
                        .filter(|it| it.media_type == media_type),
                );
            }
        }
        Ok(files)
    }

    /// Returns the packages in the image's SBOM, or `None` if it has none that can be read.
    pub async fn packages(&self) -> Result<Option<InstalledPackages>> {
        let Some(file) = self.of_type(sbom::MEDIA_TYPE).await?.pop() else {
            return Ok(None);
        };
        Ok(
            sbom::read_packages(&self.registry.pull_bytes(&file).await?)
                .ok_or_log("parse the SBOM"),
        )
    }

    pub async fn verification(&self) -> Result<VerificationStatus> {
        let mut status = VerificationStatus::Unknown;
        for file in self.of_type(REPORT_MEDIA_TYPE).await? {
            let bytes = self.registry.pull_bytes(&file).await?;
            status = status.max(status_in_report(&bytes, self.image));
        }
        Ok(status)
    }
}

/// Reads an attached report. One that is about another image, or in a later format, says nothing.
fn status_in_report(bytes: &[u8], image: Digest) -> VerificationStatus {
    let report = serde_json::from_slice::<Value>(bytes).ok_or_log("parse a verification report");
    let report = report.unwrap_or_default();
    let mut checks = report["checks"].as_array().into_iter().flatten();
    if report["format"] != 1 || report["digest"] != image.to_string() {
        VerificationStatus::Unknown
    } else if checks.any(|check| check["status"] == "failed") {
        VerificationStatus::Failed
    } else if report["verified"] == true {
        VerificationStatus::Verified
    } else {
        VerificationStatus::NotTested
    }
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
        let status = |text: &str, image: &[u8]| {
            status_in_report(text.as_bytes(), Digest(Blob::of(image).sha256))
        };
        let verified = attached.text.replace("false", "true");
        assert_eq!(
            status(&attached.text, EMPTY_CONFIG),
            VerificationStatus::NotTested
        );
        assert_eq!(
            status(&verified, EMPTY_CONFIG),
            VerificationStatus::Verified
        );
        assert_eq!(
            status(&verified, b"another image"),
            VerificationStatus::Unknown
        );
    }
}
