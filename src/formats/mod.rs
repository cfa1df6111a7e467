//! Readers and writers of package and archive formats. They work on bytes and local files only.

mod compression;
pub mod deb;
pub mod installed;
mod openpgp;
pub mod tar_entries;
pub mod wheel;

pub use compression::decompress;
