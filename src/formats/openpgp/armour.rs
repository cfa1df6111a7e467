//! Encodes and decodes OpenPGP's ASCII armour, which is Base64 between a `BEGIN` line and an `END`
//! line (RFC 9580, section 6).

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

pub const PUBLIC_KEY: &str = "PUBLIC KEY BLOCK";
pub const SIGNATURE: &str = "SIGNATURE";

pub fn begin_line(label: &str) -> String {
    format!("-----BEGIN PGP {label}-----")
}

pub fn end_line(label: &str) -> String {
    format!("-----END PGP {label}-----")
}

/// Decodes a text that consists of one armoured block and optional white space.
///
/// The checksum is ignored, as the RFC requires.
pub fn decode(block: &str, label: &str) -> Option<Vec<u8>> {
    let inside = block
        .trim_ascii()
        .strip_prefix(&begin_line(label))?
        .strip_suffix(&end_line(label))?;
    let lines = inside
        .lines()
        .map(str::trim_ascii)
        .filter(|line| !line.is_empty());
    // Headers such as `Version: 1` come first. The checksum is `=` and four Base64 characters.
    let mut lines: Vec<_> = lines.skip_while(|header| header.contains(':')).collect();
    lines.pop_if(|checksum| checksum.len() == 5 && checksum.starts_with('='));
    BASE64_STANDARD.decode(lines.concat()).ok()
}

/// Encodes `bytes` as an armoured block. Lock files and images store the result, so its layout must
/// not change.
pub fn encode(bytes: &[u8], label: &str) -> String {
    // 48 bytes make one line of 64 Base64 characters.
    let lines: String = bytes
        .chunks(48)
        .map(|line| BASE64_STANDARD.encode(line) + "\n")
        .collect();
    let [_, checksum @ ..] = crc24(bytes).to_be_bytes();
    format!(
        "{}\n\n{lines}={}\n{}\n",
        begin_line(label),
        BASE64_STANDARD.encode(checksum),
        end_line(label)
    )
}

/// Returns the armour's CRC-24 checksum (RFC 9580, section 6.1).
fn crc24(bytes: &[u8]) -> u32 {
    // The RFC prescribes this initial value and the generator polynomial 0x1864cfb.
    let mut crc = 0xb7_04ce;
    for byte in bytes {
        crc ^= u32::from(*byte) << 16;
        for _ in 0..8 {
            crc <<= 1;
            if crc & 0x100_0000 != 0 {
                crc ^= 0x186_4cfb;
            }
        }
    }
    crc
}
