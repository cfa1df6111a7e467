//! Parses the packet of a version 4 or version 6 OpenPGP public key (RFC 9580, section 5.5).

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

use super::packet::PacketReader;

/// A primary public key or a public subkey.
#[derive(Clone)]
pub struct PgpPublicKey {
    pub fingerprint: Vec<u8>,
    /// The key's creation time, in seconds since the Unix epoch.
    pub created: u32,
    pub(super) version: u8,
    pub(super) algorithm: u8,
    /// The algorithm-specific fields. They are parsed only when the key verifies a signature.
    pub(super) material: Vec<u8>,
    /// The encoding of the key that is hashed for fingerprints and signatures.
    pub(super) hashed_form: Vec<u8>,
}

impl PgpPublicKey {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let mut reader = PacketReader(body);
        let version = reader.byte()?;
        let created = reader.number(4)?;
        let algorithm = reader.byte()?;
        // The RFC prescribes the prefix bytes 0x99 and 0x9b (section 5.5.4).
        let (material, hashed_form, fingerprint_algorithm) = match version {
            4 => {
                let length = u16::try_from(body.len()).ok()?.to_be_bytes();
                (
                    reader.0,
                    [&[0x99][..], &length, body].concat(),
                    &SHA1_FOR_LEGACY_USE_ONLY,
                )
            }
            6 => {
                let length = u32::try_from(body.len()).ok()?.to_be_bytes();
                (
                    reader.length_prefixed(4)?,
                    [&[0x9b][..], &length, body].concat(),
                    &SHA256,
                )
            }
            _ => return None,
        };
        let fingerprint = digest(fingerprint_algorithm, &hashed_form)
            .as_ref()
            .to_vec();
        Some(Self {
            fingerprint,
            created,
            version,
            algorithm,
            material: material.to_vec(),
            hashed_form,
        })
    }

    /// Returns whether `issuer` is this key's fingerprint or its key ID.
    pub(super) fn matches_issuer(&self, issuer: &[u8]) -> bool {
        let key_id = if self.version == 4 {
            self.fingerprint.last_chunk::<8>()
        } else {
            self.fingerprint.first_chunk()
        };
        issuer == self.fingerprint || key_id.is_some_and(|key_id| issuer == key_id)
    }
}
