//! Files that refer to an image in its registry, and so leave its digest as it is.

use jiff::Timestamp;
use serde_json::json;

use super::manifest::{Descriptor, Digest, INDEX, Index, MANIFEST, Manifest};
use super::registry::Registry;
use crate::model::{Blob, Cause, Error, Result};
use crate::verify::Report;

/// The hash of an attachment's file, by which the same one is not attached twice.
const CONTENT: &str = "cudabox.content";
const EMPTY: &[u8] = b"{}";

pub struct Attachment {
    pub file: &'static str,
    pub media_type: &'static str,
    pub text: String,
}

impl Attachment {
    pub fn sbom(text: String) -> Self {
        Self { file: "sbom.cdx.json", media_type: crate::publish::sbom::MEDIA_TYPE, text }
    }

    pub fn verification(image: Digest, report: &Report) -> Self {
        let gpus = report.cards.iter().map(|card| json!({"name": card.name, "driver": card.driver, "sm": card.sm}));
        let document = json!({
            "format": 1,
            "digest": image,
            "verified": report.is_verified(),
            "gpus": Vec::from_iter(gpus),
            "checks": report.checks,
        });
        let media_type = "application/vnd.cudabox.verification.v1+json";
        Self { file: "verification.json", media_type, text: format!("{document:#}\n") }
    }

    pub async fn attach(&self, registry: &Registry, image: &Manifest, date: Timestamp) -> Result<()> {
        let mut file = Descriptor::new(self.media_type, Blob::of(self.text.as_bytes()));
        let (content, subject) = (file.digest.to_string(), image.digest());
        let is_listed = async || {
            let mut notes = registry.referrers(subject).await.into_iter().filter_map(|entry| entry.annotations);
            notes.any(|notes| notes.get(CONTENT) == Some(&content))
        };
        if is_listed().await {
            return Ok(());
        }
        file.annotations.insert("org.opencontainers.image.title".into(), self.file.into());
        let manifest = Manifest {
            artifact_type: Some(self.media_type.into()),
            subject: Some(image.descriptor()),
            annotations: [
                ("org.opencontainers.image.created".into(), date.to_string()),
                (CONTENT.into(), content.clone()),
            ]
            .into(),
            ..Manifest::new(Descriptor::new("application/vnd.oci.empty.v1+json", Blob::of(EMPTY)), vec![file])
        };
        tokio::try_join!(registry.push_bytes(EMPTY), registry.push_bytes(self.text.as_bytes()))?;
        registry.push_manifest(&manifest.digest().to_string(), MANIFEST, &manifest.bytes()).await?;
        if is_listed().await {
            return Ok(());
        }
        // Where a registry lists no referrers, its clients keep the list under this tag.
        let tag = subject.to_string().replace(':', "-");
        let index = registry.manifest(&tag).await?.map_or(Ok(Index::default()), |bytes| serde_json::from_slice(&bytes));
        let index = index.map_err(|_| {
            let message = format!("{}:{tag} is not a list of attachments", registry.repository);
            Error::external(Cause::Network, message, "delete that tag")
        })?;
        registry.push_manifest(&tag, INDEX, &index.with(&manifest.descriptor(), CONTENT)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verify::Card;
    use crate::verify::Check;

    #[test]
    fn a_report_of_format_1_keeps_its_keys() {
        let card =
            Card { name: "NVIDIA L4".into(), driver: "580.95.05".into(), sm: "8.9".parse().ok(), exclusive: false };
        let checks = vec![Check::passed("nvcc", "release 13.0"), Check::not_tested("pair", "it needs 2 GPUs")];
        let report = Report { checks, cards: vec![card], no_gpu: None, no_probes: None };
        let attached = Attachment::verification(Digest(Blob::of(EMPTY).sha256), &report);
        assert_eq!(attached.text, include_str!("../../tests/fixtures/formats/verification-1.json"));
    }
}
