//! Reads OpenPGP public keys and clear-signed files (RFC 9580), and checks their signatures.
//!
//! The cryptography is aws-lc's. Which keys and hashes deserve trust is for the caller to decide.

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
pub use key::Key;
pub use signature::Signature;

/// Why a signature does not verify.
#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// It is damaged, or belongs to another key or other data.
    Invalid,
    /// It may be good, but needs the algorithm that is named here.
    Unsupported(String),
}
