//! Parses and verifies OpenPGP signature packets (RFC 9580, section 5.2).
//!
//! A signature's attributes are subpackets, in two areas. The signature covers the hashed area but
//! not the unhashed one. The bound key is the key that a self-signature or subkey binding applies
//! to.

use super::packet::PacketReader;
use super::{PgpPublicKey, SignatureFailure, algorithm};

// Signature types (section 5.2.1).
pub const BINARY: u8 = 0x00;
pub const TEXT: u8 = 0x01;
/// The four types that certify a user ID, and the type that revokes a certification.
pub const CERTIFICATIONS: [u8; 5] = [0x10, 0x11, 0x12, 0x13, 0x30];
pub const SUBKEY_BINDING: u8 = 0x18;
pub const PRIMARY_KEY_BINDING: u8 = 0x19;
pub const DIRECT_KEY: u8 = 0x1f;
pub const KEY_REVOCATION: u8 = 0x20;
pub const SUBKEY_REVOCATION: u8 = 0x28;

// Subpacket types (section 5.2.3.7).
const CREATION_TIME: u8 = 2;
const EXPIRATION_TIME: u8 = 3;
const KEY_EXPIRATION_TIME: u8 = 9;
const ISSUER_KEY_ID: u8 = 16;
const KEY_FLAGS: u8 = 27;
const EMBEDDED_SIGNATURE: u8 = 32;
const ISSUER_FINGERPRINT: u8 = 33;

/// A parsed signature, with the subpackets that verification needs.
#[derive(Clone, Default)]
pub struct Signature {
    /// The signature's creation time, in seconds since the Unix epoch.
    pub created: Option<u32>,
    /// The seconds from the signature's creation to its expiry. Zero means that it never expires.
    pub lifetime: Option<u32>,
    /// The seconds from the bound key's creation to its expiry. Zero means that it never expires.
    pub key_lifetime: Option<u32>,
    /// The signature type, such as [`TEXT`] or [`SUBKEY_BINDING`].
    pub(super) kind: u8,
    /// Whether the key flags allow the bound key to sign data.
    pub(super) allows_signing: bool,
    /// The body of the embedded back signature, which a subkey makes over its primary key.
    pub(super) embedded: Option<Vec<u8>>,
    version: u8,
    algorithm: u8,
    hash: u8,
    /// The issuer's fingerprints and key IDs. They only rule out keys that need not be tried, so
    /// they may come from the unhashed area.
    issuers: Vec<Vec<u8>>,
    has_unknown_critical_subpacket: bool,
    /// The bytes that are hashed before the data.
    salt: Vec<u8>,
    /// The bytes that are hashed after the data.
    trailer: Vec<u8>,
    /// The algorithm-specific fields.
    value: Vec<u8>,
}

impl Signature {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let mut reader = PacketReader(body);
        let mut signature = Self {
            version: reader.byte()?,
            ..Self::default()
        };
        // The number of bytes in the length field of each subpacket area.
        let length_width = match signature.version {
            2 | 3 => return signature.with_legacy_fields(reader),
            4 => 2,
            6 => 4,
            _ => return None,
        };
        signature.kind = reader.byte()?;
        signature.algorithm = reader.byte()?;
        signature.hash = reader.byte()?;
        signature.read_subpackets(reader.length_prefixed(length_width)?, true)?;
        let hashed = body.get(..body.len() - reader.0.len())?;
        let length = u32::try_from(hashed.len()).ok()?.to_be_bytes();
        // The RFC prescribes the byte 0xff in the trailer (section 5.2.4).
        signature.trailer = [hashed, &[signature.version, 0xff], &length].concat();
        signature.read_subpackets(reader.length_prefixed(length_width)?, false)?;
        // Skip the digest's first two bytes, which are not signed and prove nothing.
        reader.take(2)?;
        if signature.version == 6 {
            signature.salt = reader.length_prefixed(1)?.to_vec();
            if Some(signature.salt.len()) != algorithm::salt_length(signature.hash) {
                return None;
            }
        }
        signature.value = reader.0.to_vec();
        Some(signature)
    }

    /// Parses just enough of a version 2 or 3 signature to keep it with its key. Such a signature
    /// never verifies.
    fn with_legacy_fields(self, mut reader: PacketReader) -> Option<Self> {
        let kind = *reader.length_prefixed(1)?.first()?;
        Some(Self {
            kind,
            // The next eight bytes are the issuer's key ID.
            issuers: vec![reader.take(8)?.to_vec()],
            ..self
        })
    }

    /// Reads one area of subpackets. Anyone can modify the unhashed area, so only the issuer and
    /// the embedded signature are taken from it: verification checks both of them.
    fn read_subpackets(&mut self, area: &[u8], is_hashed: bool) -> Option<()> {
        let mut reader = PacketReader(area);
        while !reader.0.is_empty() {
            let (first, data) = reader.variable_length_prefixed()?.split_first()?;
            // The top bit marks a critical subpacket, which a verifier must understand.
            let (kind, is_critical) = (first & 0x7f, first & 0x80 != 0);
            let seconds = || data.try_into().ok().map(u32::from_be_bytes);
            match kind {
                ISSUER_KEY_ID => self.issuers.push(data.to_vec()),
                // The first byte is the key's version.
                ISSUER_FINGERPRINT => self.issuers.push(data.get(1..)?.to_vec()),
                EMBEDDED_SIGNATURE => _ = self.embedded.get_or_insert_with(|| data.to_vec()),
                _ if !is_hashed => {}
                CREATION_TIME => self.created = Some(seconds()?),
                EXPIRATION_TIME => self.lifetime = Some(seconds()?),
                KEY_EXPIRATION_TIME => self.key_lifetime = Some(seconds()?),
                // The flag 0x02 means that the key may sign data.
                KEY_FLAGS => {
                    self.allows_signing |= data.first().is_some_and(|flags| flags & 0x02 != 0)
                }
                // The RFC defines these (preferences, notations and so on), but no check needs
                // them.
                4..=7 | 11 | 12 | 20..=26 | 28..=31 | 34 | 35 | 39 => {}
                _ => self.has_unknown_critical_subpacket |= is_critical,
            }
        }
        Some(())
    }

    /// Returns `body`, from which this signature was parsed, with the bit length of each integer
    /// corrected. Some signing programs write a length that is too large.
    pub(super) fn normalise_body(&self, body: &[u8]) -> Vec<u8> {
        match (
            body.strip_suffix(&self.value[..]),
            algorithm::normalise_signature_value(self.algorithm, &self.value),
        ) {
            (Some(fields), Some(value)) => [fields, &value].concat(),
            _ => body.to_vec(),
        }
    }

    /// Returns whether the signature uses MD5, SHA-1 or RIPEMD-160.
    pub fn has_weak_hash(&self) -> bool {
        algorithm::is_weak_hash(self.hash)
    }

    pub fn revokes_subkey(&self) -> bool {
        self.kind == SUBKEY_REVOCATION
    }

    /// Verifies that `signer` made this signature over `data`, and that its type is one of `kinds`.
    pub(super) fn verify(
        &self,
        kinds: &[u8],
        signer: &PgpPublicKey,
        data: &[u8],
    ) -> Result<(), SignatureFailure> {
        let issuer_matches = self.issuers.is_empty()
            || self
                .issuers
                .iter()
                .any(|issuer| signer.matches_issuer(issuer));
        if !issuer_matches || !kinds.contains(&self.kind) || self.has_unknown_critical_subpacket {
            return Err(SignatureFailure::Invalid);
        }
        if self.version < 4 {
            return Err(SignatureFailure::Unsupported(format!(
                "version {} of the signature format",
                self.version
            )));
        }
        if self.version != signer.version || self.algorithm != signer.algorithm {
            return Err(SignatureFailure::Invalid);
        }
        algorithm::verify(
            signer,
            self.hash,
            &[&self.salt, data, &self.trailer].concat(),
            &self.value,
        )
    }
}
