//! Describes the Python packages that the resolver chose, and their wheels and sdists (source
//! archives).

use pep440_rs::Version;
use pep508_rs::PackageName;

use crate::formats::wheel::Platform;
use crate::model::{Cause, Error, RedactedUrl, Result, Sha256};

/// A wheel or an sdist on an index.
#[derive(Clone, Debug)]
pub struct Distribution {
    pub name: PackageName,
    pub version: Version,
    pub address: RedactedUrl,
    /// The size in bytes. Some indexes publish neither the size nor the hash.
    pub size: Option<u64>,
    pub sha256: Option<Sha256>,
}

impl Distribution {
    pub fn is_wheel(&self) -> bool {
        self.address.file_name().ends_with(".whl")
    }
}

/// One version of a package, with the files that its index has.
#[derive(Clone)]
pub struct PackageRelease {
    pub name: PackageName,
    pub version: Version,
    pub files: Vec<Distribution>,
}

impl PackageRelease {
    /// Returns the wheel that pip would choose, or else the sdist.
    pub fn best_file(&self, platform: &Platform) -> Result<&Distribution> {
        // `rank` is higher for a more specific wheel, and `None` for one that cannot be installed.
        let ranked = self
            .files
            .iter()
            .filter_map(|file| Some((platform.rank(&file.address.file_name())?, file)));
        ranked
            .max_by_key(|(rank, _)| *rank)
            .map(|(_, file)| file)
            .ok_or_else(|| {
                let message = format!("{} has no wheel on an index for {platform}", self.name);
                let fix = format!(
                    "choose another version, or compile it: `{{name: {}, from: source}}`",
                    self.name
                );
                Error::refused(Cause::PackageNotFound, message, fix)
            })
    }
}

pub fn find_release<'a>(releases: &'a [PackageRelease], name: &str) -> Option<&'a PackageRelease> {
    releases
        .iter()
        .find(|release| release.name.as_ref() == name)
}
