//! Reads Debian's formats: `.deb` archives, package stanzas, `Release` files and their signatures.

mod archive;
mod keyring;
#[cfg(test)]
mod keyring_tests;
mod package;
mod relation;
mod release;
#[cfg(test)]
mod syntax_tests;

pub use archive::{read_member, scan_local_deb};
pub use keyring::{Keyring, distro_fingerprints, unverified_text};
pub use package::{DebPackage, Origin, is_package_name};
pub use relation::Relation;
pub use release::ReleaseFile;
