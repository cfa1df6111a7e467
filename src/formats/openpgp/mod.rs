//! Parses OpenPGP public keys and clear-signed files (RFC 9580), and verifies their signatures.
//!
//! aws-lc does the cryptography. The caller decides which keys and hash algorithms to trust.

mod algorithm;
mod armour;
mod certificate;
mod cleartext;
mod key;
mod packet;
mod signature;
#[cfg(test)]
mod tests;

pub use certificate::Certificate;
pub use cleartext::Cleartext;
pub use key::PgpPublicKey;
pub use signature::Signature;

/// The reason why a signature does not verify.
#[derive(Debug, PartialEq, Eq)]
pub enum SignatureFailure {
    /// The signature is damaged, or was made by another key or over other data.
    Invalid,
    /// The signature may be valid, but it uses the named algorithm, which is not supported.
    Unsupported(String),
}
