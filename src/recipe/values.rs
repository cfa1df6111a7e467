//! Defines image names, apt packages and installer locations, as written in a recipe (an image's
//! YAML description). They end up in Dockerfiles, shell commands and URLs, so parsing validates
//! them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::files;
use crate::formats::deb;
use crate::model::{DebVersion, ImageRef, LogError, RedactedUrl, Sha256};

/// The name of a built image, which is a reference with a tag and no digest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageName(ImageRef);

impl ImageName {
    /// Derives a valid image name from the stem of a recipe's file, or from the name of its folder
    /// if the file is `cudabox.yaml`.
    pub fn from_recipe_path(path: &Path) -> Self {
        let mut stem = path.file_stem().unwrap_or_default().to_owned();
        if stem.eq_ignore_ascii_case("cudabox") {
            let folder = files::folder_of(path)
                .canonicalize()
                .ok_or_log("resolve the recipe's folder");
            stem = folder
                .unwrap_or_default()
                .file_name()
                .unwrap_or_default()
                .to_owned();
        }
        let stem = stem.to_string_lossy();
        // A `:` in the file name would be read as the start of a tag.
        if !stem.contains(':')
            && let Ok(name) = stem.parse()
        {
            return name;
        }

        // `My App` becomes `my-app`. If no valid name remains, a hash of the stem is used.
        let words: Vec<_> = stem
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        words.join("-").parse().unwrap_or_else(|_| {
            let hash = Sha256::of(stem.as_bytes()).short();
            Self(ImageRef::new_unchecked(format!(
                "cudabox-{}:latest",
                &hash[..8]
            )))
        })
    }

    pub fn reference(&self) -> &ImageRef {
        &self.0
    }
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unchecked = ImageRef::new_unchecked(text);
        let name_with_tag = format!(
            "{}:{}",
            unchecked.repository().to_lowercase(),
            unchecked.tag()
        );
        match name_with_tag.parse() {
            Ok(reference) if unchecked.digest().is_none() => Ok(Self(reference)),
            _ => Err(format!("`{text}` is not an image name")),
        }
    }
}

/// An apt package with an optional version, such as `git` or `git=1:2.43.0-1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AptPackage {
    pub name: String,
    pub version: Option<DebVersion>,
}

impl FromStr for AptPackage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, version) = text
            .split_once('=')
            .map_or((text, None), |(name, version)| (name, Some(version)));
        let name = name.trim().to_lowercase();
        if !deb::is_package_name(&name) {
            return Err(format!("`{text}` is not a package name"));
        }
        let version = version
            .map(|text| text.trim_start_matches('=').trim().parse())
            .transpose()?;
        Ok(Self { name, version })
    }
}

impl fmt::Display for AptPackage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(version) = &self.version {
            write!(f, "={version}")?;
        }
        Ok(())
    }
}

/// The value of `cuda.file` or `cudnn.file`, which locates an installer or an archive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileLocation {
    Url(RedactedUrl),
    Path(PathBuf),
}

impl FileLocation {
    pub fn file_name(&self) -> String {
        match self {
            Self::Url(url) => url.file_name(),
            Self::Path(path) => path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
        }
    }

    pub fn is_deb(&self) -> bool {
        self.file_name().to_lowercase().ends_with(".deb")
    }
}
