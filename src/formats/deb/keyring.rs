//! Which signatures count. Trust is a list of fingerprints; the keys' bytes may come from anywhere.

use pgp::composed::{CleartextSignedMessage, Deserializable, SignedPublicKey};
use pgp::crypto::hash::HashAlgorithm;
use pgp::packet::{Packet, PacketParser, Signature, SignatureType};
use pgp::types::{KeyDetails, Tag};

use crate::model::facts::Family;

/// The archive, security and release keys of Debian 11 to 13, from `debian-archive-keyring`.
const DEBIAN: [&str; 9] = [
    "1F89983E0081FDE018F3CC9673A4F27B8DD47936",
    "AC530D520F2F3269F5E98313A48449044AAD5C5D",
    "A4285295FC7B1A81600062A9605C66F00D6C9793",
    "B8B80B5B623EAB6AD8775C45B7C5D7D6350947F8",
    "05AB90340C0C5E797F44A8C8254CF3B5AEC0A8F0",
    "4D64FEC119C2029067D6E791F8D2585B8783D481",
    "04B54C3CDCA79751B16BC6B5225629DF75B188BD",
    "5E04A1E3223A19A20706E20F9904613D4CCE68C6",
    "41587F7DB8C774BCCF131416762F67A0B2C39DE4",
];

/// The archive keys of 2012 and 2018, from `ubuntu-keyring`.
const UBUNTU: [&str; 2] = ["790BC7277767219C42C86F933B4FE6ACC0B21F32", "F6ECB3762474EDA9D21B7022871920D1991BC93C"];

pub fn distro_fingerprints(family: Family) -> &'static [&'static str] {
    match family {
        Family::Debian => &DEBIAN,
        Family::Ubuntu => &UBUNTU,
    }
}

#[derive(Clone, Default)]
pub struct Keyring(pub(super) Vec<SignedPublicKey>);

impl Keyring {
    /// Every key in a binary or armoured file, which may be several armoured files in a row.
    pub fn read(bytes: &[u8]) -> Self {
        const END: &str = "-----END PGP PUBLIC KEY BLOCK-----";
        let Ok(text) = std::str::from_utf8(bytes) else {
            // Ubuntu's keyring has gpg's own trust packets between each key and its self-signature.
            let packets = PacketParser::new(bytes).flatten().filter(|packet| !matches!(packet, Packet::Trust(_)));
            return Self(SignedPublicKey::from_packets(packets.map(Ok).peekable()).flatten().collect());
        };
        let blocks = text.trim_start_matches('\u{feff}').split_inclusive(END);
        let parsed = blocks.filter_map(|block| SignedPublicKey::from_armor_many(block.trim_start().as_bytes()).ok());
        Self(parsed.flat_map(|(keys, _)| keys).flatten().collect())
    }

    pub fn only(mut self, fingerprints: &[&str]) -> Self {
        self.0.retain(|key| fingerprints.contains(&hex::encode_upper(key.fingerprint().as_bytes()).as_str()));
        self
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn armoured(&self) -> Option<String> {
        self.0.first()?.to_armored_string(Default::default()).ok()
    }

    /// The text of a clear-signed file, if a live key of this ring signed it with a sound hash.
    pub fn verify(&self, signed: &[u8], now: jiff::Timestamp) -> Result<String, String> {
        let message = parse(signed)?;
        let text = message.signed_text();
        let mut objection = "no trusted key has signed it";
        // Signatures of other types do not cover the text.
        let over_text = |it: &&Signature| matches!(it.typ(), Some(SignatureType::Text | SignatureType::Binary));
        for signature in message.signatures().iter().filter(over_text) {
            for key in &self.0 {
                let mut live = true;
                if signature.verify(&key.primary_key, text.as_bytes()).is_err() {
                    let subkey = key.public_subkeys.iter().find(|subkey| {
                        signature.verify(&subkey.key, text.as_bytes()).is_ok()
                            && subkey.verify_bindings(&key.primary_key).is_ok()
                    });
                    let Some(subkey) = subkey else { continue };
                    live = is_live(&subkey.key, subkey.signatures.iter(), now);
                }
                live &= is_sound(key, now);
                if matches!(
                    signature.hash_alg(),
                    None | Some(HashAlgorithm::Md5 | HashAlgorithm::Sha1 | HashAlgorithm::Ripemd160)
                ) {
                    objection = "its signature uses a broken hash";
                } else if !live {
                    objection = "the key that signed it has expired or been revoked";
                } else if has_expired(signature, now) {
                    objection = "its signature has expired";
                } else {
                    return Ok(text.replace("\r\n", "\n"));
                }
            }
        }
        Err(objection.into())
    }
}

/// The text of a clear-signed file, taken on trust: good only for finding the keys.
pub fn unverified_text(signed: &[u8]) -> Result<String, String> {
    Ok(parse(signed)?.signed_text().replace("\r\n", "\n"))
}

fn parse(signed: &[u8]) -> Result<CleartextSignedMessage, String> {
    CleartextSignedMessage::from_armor(signed).map(|(message, _)| message).map_err(|_| "it is not a signed file".into())
}

/// Signed by itself, and neither revoked nor expired.
pub(super) fn is_sound(key: &SignedPublicKey, now: jiff::Timestamp) -> bool {
    key.details.revocation_signatures.is_empty() && is_live(key, self_signatures(key), now)
}

/// Checked, because the key's bytes come from the server whose signature is in question.
fn self_signatures(key: &SignedPublicKey) -> impl Iterator<Item = &Signature> + Clone {
    let primary = &key.primary_key;
    let of_users = key.details.users.iter().flat_map(move |user| {
        user.signatures.iter().filter(move |it| it.verify_certification(primary, Tag::UserId, &user.id).is_ok())
    });
    of_users.chain(key.details.direct_signatures.iter().filter(move |it| it.verify_key(primary).is_ok()))
}

fn has_expired(signature: &Signature, now: jiff::Timestamp) -> bool {
    let lifetime = signature.signature_expiration_time().and_then(|lifetime| lifetime.as_secs()).map_or(0, i64::from);
    let created = signature.created().map_or(0, |created| i64::from(created.as_secs()));
    lifetime != 0 && now.as_second() >= created + lifetime
}

/// The newest of the signatures that bind a key says how long it lasts.
fn is_live<'a>(
    key: &impl KeyDetails,
    bindings: impl Iterator<Item = &'a Signature> + Clone,
    now: jiff::Timestamp,
) -> bool {
    let revoked = bindings.clone().any(|signature| signature.typ() == Some(SignatureType::SubkeyRevocation));
    let newest = bindings.max_by_key(|signature| (signature.created(), signature.key_expiration_time().is_some()));
    let lifetime =
        newest.and_then(Signature::key_expiration_time).and_then(|lifetime| lifetime.as_secs()).map_or(0, i64::from);
    newest.is_some()
        && !revoked
        && (lifetime == 0 || now.as_second() < i64::from(key.created_at().as_secs()) + lifetime)
}
