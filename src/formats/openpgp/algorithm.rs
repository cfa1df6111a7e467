//! Verifies signatures with the aws-lc cryptography library, after converting OpenPGP's keys and
//! signatures to the encodings that aws-lc expects.

use aws_lc_rs::digest;
use aws_lc_rs::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};

use super::packet::PacketReader;
use super::{PgpPublicKey, SignatureFailure};

// Public-key algorithms (RFC 9580, section 9.1).
const RSA: u8 = 1;
const RSA_SIGN_ONLY: u8 = 3;
const DSA: u8 = 17;
const ECDSA: u8 = 19;
const EDDSA_LEGACY: u8 = 22;
const ED25519: u8 = 27;
const ED448: u8 = 28;

// Hash algorithms (section 9.5).
const MD5: u8 = 1;
const SHA1: u8 = 2;
const RIPEMD160: u8 = 3;
const SHA256: u8 = 8;
const SHA384: u8 = 9;
const SHA512: u8 = 10;
const SHA224: u8 = 11;
const SHA3_256: u8 = 12;
const SHA3_512: u8 = 14;

const HASH_NAMES: [(u8, &str); 9] = [
    (MD5, "MD5"),
    (SHA1, "SHA1"),
    (RIPEMD160, "RIPEMD160"),
    (SHA256, "SHA256"),
    (SHA384, "SHA384"),
    (SHA512, "SHA512"),
    (SHA224, "SHA224"),
    (SHA3_256, "SHA3-256"),
    (SHA3_512, "SHA3-512"),
];

/// Returns whether `name` is a known value of a clear-signed file's `Hash:` header.
pub fn is_hash_name(name: &str) -> bool {
    HASH_NAMES
        .iter()
        .any(|(_, known)| known.eq_ignore_ascii_case(name))
}

pub fn is_weak_hash(hash: u8) -> bool {
    matches!(hash, MD5 | SHA1 | RIPEMD160)
}

/// Returns the length in bytes of the salt that a version 6 signature must have with this hash.
pub fn salt_length(hash: u8) -> Option<usize> {
    match hash {
        SHA224 | SHA256 | SHA3_256 => Some(16),
        SHA384 => Some(24),
        SHA512 | SHA3_512 => Some(32),
        _ => None,
    }
}

/// Re-encodes a signature's value so that each integer is prefixed with its exact bit length.
/// Returns `None` if the value is truncated, or if the algorithm's signatures are not integers.
pub fn normalise_signature_value(algorithm: u8, value: &[u8]) -> Option<Vec<u8>> {
    let integer_count = match algorithm {
        RSA | RSA_SIGN_ONLY => 1,
        DSA | ECDSA | EDDSA_LEGACY => 2,
        _ => return None,
    };
    let mut reader = PacketReader(value);
    let mut bytes = Vec::new();
    for _ in 0..integer_count {
        let integer_bytes = reader.integer()?;
        let bits = integer_bytes.first().map_or(0, |first| {
            integer_bytes.len() * 8 - first.leading_zeros() as usize
        });
        bytes.extend(u16::try_from(bits).ok()?.to_be_bytes());
        bytes.extend(integer_bytes);
    }
    Some(bytes)
}

/// Verifies the signature `value` over `message`, which has not been hashed yet.
pub fn verify(
    key: &PgpPublicKey,
    hash: u8,
    message: &[u8],
    value: &[u8],
) -> Result<(), SignatureFailure> {
    let mut material = PacketReader(&key.material);
    let mut value = PacketReader(value);
    match key.algorithm {
        RSA | RSA_SIGN_ONLY => {
            // An RSA key is its modulus `n` and its exponent `e`.
            let n = integer(&mut material)?;
            let e = integer(&mut material)?;
            verify_rsa(
                RsaPublicKeyComponents { n, e },
                hash,
                message,
                integer(&mut value)?,
            )
        }
        ECDSA | EDDSA_LEGACY => {
            let curve = curve_name(
                material
                    .length_prefixed(1)
                    .ok_or(SignatureFailure::Invalid)?,
            );
            let point = integer(&mut material)?;
            // The signature is two integers, which the standards call `r` and `s`.
            let r = integer(&mut value)?;
            let s = integer(&mut value)?;
            match (key.algorithm, curve.as_str(), point) {
                (ECDSA, ..) => verify_ecdsa(&curve, point, hash, message, [r, s]),
                // OpenPGP puts the byte 0x40 before an Ed25519 point.
                (_, "Ed25519", [0x40, point @ ..]) => verify_ed25519(
                    point,
                    hash,
                    message,
                    &[pad_to_length(r, 32)?, pad_to_length(s, 32)?].concat(),
                ),
                _ => Err(unsupported_error(&format!("EdDSA on {curve}"), hash)),
            }
        }
        ED25519 => verify_ed25519(material.0, hash, message, value.0),
        DSA => Err(unsupported_error("DSA", hash)),
        ED448 => Err(unsupported_error("Ed448", hash)),
        other => Err(unsupported_error(
            &format!("public-key algorithm {other}"),
            hash,
        )),
    }
}

fn verify_rsa(
    key: RsaPublicKeyComponents<&[u8]>,
    hash: u8,
    message: &[u8],
    value: &[u8],
) -> Result<(), SignatureFailure> {
    let bits = key.n.len() * 8;
    let scheme = match (hash, bits) {
        (SHA1, 1024..=8192) => &signature::RSA_PKCS1_1024_8192_SHA1_FOR_LEGACY_USE_ONLY,
        (SHA256, 1024..=8192) => &signature::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY,
        (SHA384, 2048..=8192) => &signature::RSA_PKCS1_2048_8192_SHA384,
        (SHA512, 1024..=8192) => &signature::RSA_PKCS1_1024_8192_SHA512_FOR_LEGACY_USE_ONLY,
        _ => return Err(unsupported_error(&format!("RSA-{bits}"), hash)),
    };
    key.verify(scheme, message, &pad_to_length(value, key.n.len())?)
        .map_err(|_| SignatureFailure::Invalid)
}

fn verify_ecdsa(
    curve: &str,
    point: &[u8],
    hash: u8,
    message: &[u8],
    value: [&[u8]; 2],
) -> Result<(), SignatureFailure> {
    let scheme = match (curve, hash) {
        ("P-256", SHA256) => &signature::ECDSA_P256_SHA256_ASN1,
        ("P-256", SHA384) => &signature::ECDSA_P256_SHA384_ASN1,
        ("P-256", SHA512) => &signature::ECDSA_P256_SHA512_ASN1,
        ("P-384", SHA384) => &signature::ECDSA_P384_SHA384_ASN1,
        ("P-384", SHA512) => &signature::ECDSA_P384_SHA512_ASN1,
        ("P-521", SHA512) => &signature::ECDSA_P521_SHA512_ASN1,
        _ => return Err(unsupported_error(&format!("ECDSA on {curve}"), hash)),
    };
    // aws-lc expects a DER sequence of the two integers. The longest, on P-521, has 66 bytes.
    let mut integers = Vec::new();
    for integer_bytes in value {
        if integer_bytes.len() > 66 {
            return Err(SignatureFailure::Invalid);
        }
        // DER integers are signed, so one whose top bit is set needs a leading zero.
        let sign: &[u8] = match integer_bytes {
            [0x80..=0xff, ..] => &[0],
            _ => &[],
        };
        // 0x02 is DER's tag for an integer.
        integers.extend(
            [
                &[0x02, (sign.len() + integer_bytes.len()) as u8],
                sign,
                integer_bytes,
            ]
            .concat(),
        );
    }
    // In DER, 0x81 precedes a length from 128 to 255, and 0x30 is the tag for a sequence.
    let long_length_prefix: &[u8] = if integers.len() > 0x7f { &[0x81] } else { &[] };
    let sequence = [
        &[0x30],
        long_length_prefix,
        &[integers.len() as u8],
        &integers,
    ]
    .concat();
    UnparsedPublicKey::new(scheme, point)
        .verify(message, &sequence)
        .map_err(|_| SignatureFailure::Invalid)
}

/// Verifies an Ed25519 signature. In OpenPGP, Ed25519 signs the message's digest.
fn verify_ed25519(
    point: &[u8],
    hash: u8,
    message: &[u8],
    value: &[u8],
) -> Result<(), SignatureFailure> {
    let hash_function = match hash {
        SHA256 => &digest::SHA256,
        SHA384 => &digest::SHA384,
        SHA512 => &digest::SHA512,
        _ => return Err(unsupported_error("Ed25519", hash)),
    };
    let digest = digest::digest(hash_function, message);
    UnparsedPublicKey::new(&signature::ED25519, point)
        .verify(digest.as_ref(), value)
        .map_err(|_| SignatureFailure::Invalid)
}

/// Returns the name of the curve that has this object identifier (RFC 9580, section 9.2).
fn curve_name(identifier: &[u8]) -> String {
    match hex::encode(identifier).as_str() {
        "2a8648ce3d030107" => "P-256".into(),
        "2b81040022" => "P-384".into(),
        "2b81040023" => "P-521".into(),
        "2b8104000a" => "secp256k1".into(),
        "2b06010401da470f01" => "Ed25519".into(),
        "2b2403030208010107" | "2b240303020801010b" | "2b240303020801010d" => {
            "a Brainpool curve".into()
        }
        other => format!("the curve {other}"),
    }
}

fn integer<'a>(reader: &mut PacketReader<'a>) -> Result<&'a [u8], SignatureFailure> {
    reader.integer().ok_or(SignatureFailure::Invalid)
}

/// Pads an integer to `length` bytes, restoring the leading zeros that OpenPGP omits.
fn pad_to_length(integer_bytes: &[u8], length: usize) -> Result<Vec<u8>, SignatureFailure> {
    let padding = length
        .checked_sub(integer_bytes.len())
        .ok_or(SignatureFailure::Invalid)?;
    let mut bytes = vec![0; padding];
    bytes.extend(integer_bytes);
    Ok(bytes)
}

fn unsupported_error(algorithm: &str, hash: u8) -> SignatureFailure {
    SignatureFailure::Unsupported(match HASH_NAMES.iter().find(|(id, _)| *id == hash) {
        Some((_, name)) => format!("{algorithm} with {name}"),
        None => format!("{algorithm} with hash algorithm {hash}"),
    })
}
