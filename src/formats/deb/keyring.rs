//! Decides which signatures on an apt repository's index are trusted.
//!
//! Trust comes from a list of fingerprints, so the keys themselves may be fetched from anywhere.
//!
//! A certificate is an OpenPGP primary key with its subkeys. A binding is a signature by the
//! primary key that vouches for a key and sets its expiry. Armour is OpenPGP's Base64 text form.

use crate::formats::openpgp::{Certificate, Cleartext, PgpPublicKey, Signature, SignatureFailure};
use crate::model::facts::DistroFamily;

/// The fingerprints of Debian 11 to 13's archive, security and release keys, from
/// `debian-archive-keyring`.
const DEBIAN_FINGERPRINTS: [&str; 9] = [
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

/// The fingerprints of Ubuntu's 2012 and 2018 archive keys, from `ubuntu-keyring`.
const UBUNTU_FINGERPRINTS: [&str; 2] = [
    "790BC7277767219C42C86F933B4FE6ACC0B21F32",
    "F6ECB3762474EDA9D21B7022871920D1991BC93C",
];

/// Returns the fingerprints of the keys that sign a distribution's own repositories.
pub fn distro_fingerprints(family: DistroFamily) -> &'static [&'static str] {
    match family {
        DistroFamily::Debian => &DEBIAN_FINGERPRINTS,
        DistroFamily::Ubuntu => &UBUNTU_FINGERPRINTS,
    }
}

/// A set of OpenPGP public keys.
#[derive(Clone, Default)]
pub struct Keyring(pub(super) Vec<Certificate>);

impl Keyring {
    /// Parses every key in a binary or armoured file, which may be several armoured files joined
    /// together.
    pub fn read(bytes: &[u8]) -> Self {
        Self(Certificate::read_all(bytes))
    }

    /// Keeps only the keys whose fingerprint, in upper-case hex, is in `fingerprints`.
    pub fn retain_fingerprints(mut self, fingerprints: &[&str]) -> Self {
        self.0.retain(|key| {
            fingerprints.contains(&hex::encode_upper(&key.primary.fingerprint).as_str())
        });
        self
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the first key as an armoured block, or `None` if the keyring is empty.
    pub fn armoured(&self) -> Option<String> {
        self.0.first().map(Certificate::armoured)
    }

    /// Returns the text of a clear-signed file, if a valid key of this keyring signed it with a
    /// secure hash. Otherwise returns the reason for rejecting it.
    pub fn verify(&self, signed_file: &[u8], now: jiff::Timestamp) -> Result<String, String> {
        let message = parse(signed_file)?;
        let mut rejection = "no trusted key has signed it".to_owned();
        for signature in message.signatures() {
            for key in &self.0 {
                rejection = match verify_signer(&message, signature, key, now) {
                    Err(SignatureFailure::Invalid) => continue,
                    _ if signature.has_weak_hash() => "its signature uses a broken hash".into(),
                    Err(SignatureFailure::Unsupported(algorithm)) => format!(
                        "its signature or key uses {algorithm}, which cudabox cannot check \
                         (RSA and Ed25519 with SHA256 or SHA512 work)"
                    ),
                    Ok(false) => "the key that signed it has expired or been revoked".into(),
                    Ok(true)
                        if has_expired(signature.created.unwrap_or(0), signature.lifetime, now) =>
                    {
                        "its signature has expired".into()
                    }
                    Ok(true) => return Ok(message.text()),
                };
            }
        }
        Err(rejection)
    }
}

/// Returns the text of a clear-signed file without verifying it. Use it only to find the keys.
pub fn unverified_text(signed_file: &[u8]) -> Result<String, String> {
    Ok(parse(signed_file)?.text())
}

fn parse(signed_file: &[u8]) -> Result<Cleartext, String> {
    Cleartext::parse(signed_file).ok_or_else(|| "it is not a signed file".into())
}

/// Verifies that the certificate's primary key or one of its subkeys made the signature. Returns
/// whether that signer is still valid, which means neither expired nor revoked.
fn verify_signer(
    message: &Cleartext,
    signature: &Signature,
    certificate: &Certificate,
    now: jiff::Timestamp,
) -> Result<bool, SignatureFailure> {
    let mut result = message
        .verify(signature, &certificate.primary)
        .map(|()| true);
    for subkey in &certificate.subkeys {
        if result.is_ok() {
            break;
        }
        match message
            .verify(signature, &subkey.key)
            .and_then(|()| subkey.bindings(&certificate.primary))
        {
            Ok(bindings) => result = Ok(is_key_valid(&subkey.key, &bindings, now)),
            Err(SignatureFailure::Invalid) => {}
            Err(unsupported) => result = Err(unsupported),
        }
    }
    let is_signer_valid = result?;
    if is_certificate_valid(certificate, now) {
        return Ok(is_signer_valid);
    }
    // A key whose self-signature cannot be checked must not be reported as expired.
    let unsupported = certificate
        .self_signatures()
        .filter_map(Result::err)
        .find(|failure| *failure != SignatureFailure::Invalid);
    unsupported.map_or(Ok(false), Err)
}

/// Returns whether a certificate is self-signed, and neither revoked nor expired.
///
/// The self-signatures are verified, because the key comes from the same server as the signature
/// that is being checked. They may use SHA-1, as NVIDIA's key and Ubuntu's 2012 key do.
pub(super) fn is_certificate_valid(key: &Certificate, now: jiff::Timestamp) -> bool {
    let self_signatures: Vec<_> = key.self_signatures().flatten().collect();
    !key.is_revoked() && is_key_valid(&key.primary, &self_signatures, now)
}

/// Returns whether a key has a binding, and is neither revoked nor expired. Its newest binding
/// signature determines when it expires.
fn is_key_valid(key: &PgpPublicKey, bindings: &[&Signature], now: jiff::Timestamp) -> bool {
    let is_revoked = bindings.iter().any(|signature| signature.revokes_subkey());
    let newest = bindings
        .iter()
        .max_by_key(|signature| (signature.created, signature.key_lifetime.is_some()));
    !is_revoked && newest.is_some_and(|newest| !has_expired(key.created, newest.key_lifetime, now))
}

/// Returns whether `lifetime` seconds have passed since the Unix time `created`. A lifetime that is
/// missing or zero never ends.
fn has_expired(created: u32, lifetime: Option<u32>, now: jiff::Timestamp) -> bool {
    lifetime.is_some_and(|seconds| {
        seconds != 0 && now.as_second() >= i64::from(created) + i64::from(seconds)
    })
}
