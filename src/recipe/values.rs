//! Values that end up in a Dockerfile, a shell line or a URL, checked once when they are read.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::formats::deb;
use crate::model::{DebVersion, ImageRef, RedactedUrl, Sha256};

/// What a built image is tagged as: a reference that has a tag and no digest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageName(ImageRef);

impl ImageName {
    /// The file's stem, or for `cudabox.yaml` the name of its folder, made fit for Docker.
    pub fn of_file(path: &Path) -> Self {
        let mut stem = path.file_stem().unwrap_or_default().to_owned();
        if stem.eq_ignore_ascii_case("cudabox") {
            let folder = crate::files::folder_of(path).canonicalize().unwrap_or_default();
            stem = folder.file_name().unwrap_or_default().to_owned();
        }
        let stem = stem.to_string_lossy();
        let words: Vec<_> = stem.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let plain = || words.join("-").parse().ok();
        let as_it_is = stem.parse().ok().filter(|_| !stem.contains(':'));
        as_it_is.or_else(plain).unwrap_or_else(|| {
            Self(ImageRef::known(format!("cudabox-{}:latest", &Sha256::of(stem.as_bytes()).short()[..8])))
        })
    }

    pub fn reference(&self) -> &ImageRef {
        &self.0
    }
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let written = ImageRef::known(text);
        let full = format!("{}:{}", written.repository().to_lowercase(), written.tag());
        match full.parse() {
            Ok(reference) if written.digest().is_none() => Ok(Self(reference)),
            _ => Err(format!("`{text}` is not an image name")),
        }
    }
}

/// `git`, or `git=1:2.43.0-1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AptPackage {
    pub name: String,
    pub version: Option<DebVersion>,
}

impl FromStr for AptPackage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, version) = text.split_once('=').map_or((text, None), |(name, version)| (name, Some(version)));
        let name = name.trim().to_lowercase();
        if !deb::is_package_name(&name) {
            return Err(format!("`{text}` is not a package name"));
        }
        Ok(Self { name, version: version.map(|text| text.trim_start_matches('=').trim().parse()).transpose()? })
    }
}

impl fmt::Display for AptPackage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)?;
        self.version.iter().try_for_each(|version| write!(f, "={version}"))
    }
}

/// An installer or an archive of the user's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileLocation {
    Url(RedactedUrl),
    Path(PathBuf),
}

impl FileLocation {
    pub fn file_name(&self) -> String {
        match self {
            Self::Url(address) => address.file_name(),
            Self::Path(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        }
    }

    pub fn is_deb(&self) -> bool {
        self.file_name().to_lowercase().ends_with(".deb")
    }
}
