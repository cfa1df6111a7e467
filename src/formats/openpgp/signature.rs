//! One signature, and what it says about itself and its key (RFC 9580, section 5.2).

use super::packet::Reader;
use super::{Failure, Key, algorithm};

// The types of signature.
pub const BINARY: u8 = 0x00;
pub const TEXT: u8 = 0x01;
/// The four grades of certifying a user ID, and the revocation of one.
pub const CERTIFICATIONS: [u8; 5] = [0x10, 0x11, 0x12, 0x13, 0x30];
pub const SUBKEY_BINDING: u8 = 0x18;
pub const PRIMARY_KEY_BINDING: u8 = 0x19;
pub const DIRECT_KEY: u8 = 0x1f;
pub const KEY_REVOCATION: u8 = 0x20;
pub const SUBKEY_REVOCATION: u8 = 0x28;

// The types of subpacket.
const CREATION_TIME: u8 = 2;
const EXPIRATION_TIME: u8 = 3;
const KEY_EXPIRATION_TIME: u8 = 9;
const ISSUER_KEY_ID: u8 = 16;
const KEY_FLAGS: u8 = 27;
const EMBEDDED_SIGNATURE: u8 = 32;
const ISSUER_FINGERPRINT: u8 = 33;

#[derive(Clone, Default)]
pub struct Signature {
    /// In seconds since 1970.
    pub created: Option<u32>,
    /// Seconds from the signature's creation to its expiry. Zero means that it never expires.
    pub lifetime: Option<u32>,
    /// The same for the key that this signature binds, from the key's creation.
    pub key_lifetime: Option<u32>,
    pub(super) kind: u8,
    pub(super) lets_key_sign: bool,
    /// The body of a subkey's signature over its primary key.
    pub(super) embedded: Option<Vec<u8>>,
    version: u8,
    algorithm: u8,
    hash: u8,
    /// Fingerprints and key IDs. They only save trying keys, so they need not be signed.
    issuers: Vec<Vec<u8>>,
    has_unknown_critical_subpacket: bool,
    /// What is hashed before the data.
    salt: Vec<u8>,
    /// What is hashed after the data.
    trailer: Vec<u8>,
    /// The algorithm's own fields.
    value: Vec<u8>,
}

impl Signature {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body);
        let mut signature = Self { version: reader.byte()?, ..Self::default() };
        let width = match signature.version {
            2 | 3 => return signature.with_legacy_fields(reader),
            4 => 2,
            6 => 4,
            _ => return None,
        };
        (signature.kind, signature.algorithm, signature.hash) = (reader.byte()?, reader.byte()?, reader.byte()?);
        signature.read_subpackets(reader.counted(width)?, true)?;
        let hashed = body.get(..body.len() - reader.0.len())?;
        let length = u32::try_from(hashed.len()).ok()?.to_be_bytes();
        signature.trailer = [hashed, &[signature.version, 0xff], &length].concat();
        signature.read_subpackets(reader.counted(width)?, false)?;
        // The digest's first two bytes, which are not signed and prove nothing.
        reader.take(2)?;
        if signature.version == 6 {
            signature.salt = reader.counted(1)?.to_vec();
            if Some(signature.salt.len()) != algorithm::salt_length(signature.hash) {
                return None;
            }
        }
        signature.value = reader.0.to_vec();
        Some(signature)
    }

    /// Enough of an old signature to keep it with its key. It never verifies.
    fn with_legacy_fields(self, mut reader: Reader) -> Option<Self> {
        let kind = *reader.counted(1)?.first()?;
        Some(Self { kind, issuers: vec![reader.take(8)?.to_vec()], ..self })
    }

    /// Anyone can change the area that is not hashed, so only what proves itself is read from it.
    fn read_subpackets(&mut self, area: &[u8], is_hashed: bool) -> Option<()> {
        let mut reader = Reader(area);
        while !reader.0.is_empty() {
            let (first, data) = reader.variably_counted()?.split_first()?;
            let (kind, is_critical) = (first & 0x7f, first & 0x80 != 0);
            let seconds = || data.try_into().ok().map(u32::from_be_bytes);
            match kind {
                ISSUER_KEY_ID => self.issuers.push(data.to_vec()),
                ISSUER_FINGERPRINT => self.issuers.push(data.get(1..)?.to_vec()),
                EMBEDDED_SIGNATURE => _ = self.embedded.get_or_insert_with(|| data.to_vec()),
                _ if !is_hashed => {}
                CREATION_TIME => self.created = Some(seconds()?),
                EXPIRATION_TIME => self.lifetime = Some(seconds()?),
                KEY_EXPIRATION_TIME => self.key_lifetime = Some(seconds()?),
                KEY_FLAGS => self.lets_key_sign |= data.first().is_some_and(|flags| flags & 0x02 != 0),
                // Preferences, notes and the like, which the RFC defines and no check here needs.
                4..=7 | 11 | 12 | 20..=26 | 28..=31 | 34 | 35 | 39 => {}
                _ => self.has_unknown_critical_subpacket |= is_critical,
            }
        }
        Some(())
    }

    /// The `body` that this was parsed from, with the lengths that some signers overstate put right.
    pub(super) fn normalised(&self, body: &[u8]) -> Vec<u8> {
        match (body.strip_suffix(&self.value[..]), algorithm::normalised(self.algorithm, &self.value)) {
            (Some(fields), Some(value)) => [fields, &value].concat(),
            _ => body.to_vec(),
        }
    }

    /// MD5, SHA-1 or RIPEMD-160.
    pub fn has_weak_hash(&self) -> bool {
        algorithm::is_weak_hash(self.hash)
    }

    pub fn revokes_subkey(&self) -> bool {
        self.kind == SUBKEY_REVOCATION
    }

    /// Checks that `signer` made this signature over `data`, and as one of these types.
    pub(super) fn verify(&self, kinds: &[u8], signer: &Key, data: &[u8]) -> Result<(), Failure> {
        let is_theirs = self.issuers.is_empty() || self.issuers.iter().any(|name| signer.is_called(name));
        if !is_theirs || !kinds.contains(&self.kind) || self.has_unknown_critical_subpacket {
            return Err(Failure::Invalid);
        }
        if self.version < 4 {
            return Err(Failure::Unsupported(format!("version {} of the signature format", self.version)));
        }
        if self.version != signer.version || self.algorithm != signer.algorithm {
            return Err(Failure::Invalid);
        }
        algorithm::verify(signer, self.hash, &[&self.salt, data, &self.trailer].concat(), &self.value)
    }
}
