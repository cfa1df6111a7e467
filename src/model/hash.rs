//! Hashes content with SHA-256, which is how the cache and the lock file identify files.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::Digest;

use crate::model::serde_as_text;

/// A SHA-256 hash, written as 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sha256([u8; 32]);

serde_as_text!(Sha256);

impl Sha256 {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(sha2::Sha256::digest(bytes).into())
    }

    /// Returns the first 16 digits, which are enough to be unique on one machine.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..8])
    }
}

impl FromStr for Sha256 {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| format!("`{text}` is not a SHA-256"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// The size and hash that identify a file's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    pub size: u64,
    pub sha256: Sha256,
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self {
            size: bytes.len() as u64,
            sha256: Sha256::of(bytes),
        }
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        Ok(Hasher::of(File::open(path)?)?.blob())
    }
}

/// Computes a [`Blob`] from content that arrives in pieces.
#[derive(Clone, Default)]
pub struct Hasher {
    state: sha2::Sha256,
    size: u64,
}

impl Hasher {
    /// Hashes everything that `reader` yields.
    pub fn of(reader: impl Read) -> io::Result<Self> {
        let mut hashing = HashingReader::new(reader);
        io::copy(
            &mut BufReader::with_capacity(1 << 18, &mut hashing),
            &mut io::sink(),
        )?;
        Ok(hashing.hasher)
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.state.update(bytes);
        self.size += bytes.len() as u64;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the size and hash of the content so far.
    pub fn blob(self) -> Blob {
        Blob {
            size: self.size,
            sha256: Sha256(self.state.finalize().into()),
        }
    }
}

/// A reader that hashes what passes through it.
pub struct HashingReader<R> {
    reader: R,
    pub hasher: Hasher,
}

impl<R> HashingReader<R> {
    pub fn new(reader: R) -> Self {
        Self {
            reader,
            hasher: Hasher::default(),
        }
    }
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
