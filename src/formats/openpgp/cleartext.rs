//! Parses clear-signed files, such as apt's `InRelease` (RFC 9580, section 7).
//!
//! A clear-signed file is readable text followed by its OpenPGP signatures in Base64.

use super::packet::{self, Packet, PacketReader};
use super::signature::{BINARY, TEXT};
use super::{PgpPublicKey, Signature, SignatureFailure, algorithm, armour};

/// A clear-signed message and its signatures, which have not been verified yet.
pub struct Cleartext {
    /// The text in the form that is signed: without dash escapes or trailing white space, and with
    /// CRLF between lines.
    canonical: String,
    signatures: Vec<Signature>,
}

impl Cleartext {
    /// Parses a clear-signed file. Returns `None` if it is malformed, or if anything precedes the
    /// message or follows its signatures.
    pub fn parse(file: &[u8]) -> Option<Self> {
        let file = str::from_utf8(file).ok()?;
        // The signature block starts at the next line that begins with five dashes. Such a line in
        // the text itself is escaped with `- `.
        let (message, signature_block) = file.split_at_checked(file.find("\n-----")? + 1)?;
        let mut lines = message.lines();
        if lines.next()?.trim_ascii_end() != armour::begin_line("SIGNED MESSAGE") {
            return None;
        }
        // Only `Hash:` headers may precede the empty line that starts the text.
        loop {
            let header = lines.next()?.trim_ascii_end();
            if header.is_empty() {
                break;
            }
            if !header
                .strip_prefix("Hash: ")?
                .split(',')
                .all(|name| algorithm::is_hash_name(name.trim()))
            {
                return None;
            }
        }
        let unescaped = lines.map(|line| line.strip_prefix("- ").unwrap_or(line));
        let text: Vec<_> = unescaped
            .map(|line| line.trim_end_matches([' ', '\t']))
            .collect();

        let packets = armour::decode(signature_block, armour::SIGNATURE)?;
        let mut reader = PacketReader(&packets);
        let mut signatures = Vec::new();
        while !reader.0.is_empty() {
            let packet =
                Packet::read(&mut reader).filter(|packet| packet.tag == packet::SIGNATURE)?;
            // A signature that cannot be parsed is skipped, so that the others still count.
            signatures.extend(Signature::parse(&packet.body));
        }
        Some(Self {
            canonical: text.join("\r\n"),
            signatures,
        })
    }

    /// Returns exactly the text that the signatures cover, with LF between lines.
    pub fn text(&self) -> String {
        self.canonical.replace("\r\n", "\n")
    }

    pub fn signatures(&self) -> &[Signature] {
        &self.signatures
    }

    /// Verifies that `signer` made `signature` over this message.
    pub fn verify(
        &self,
        signature: &Signature,
        signer: &PgpPublicKey,
    ) -> Result<(), SignatureFailure> {
        signature.verify(&[BINARY, TEXT], signer, self.canonical.as_bytes())
    }
}
