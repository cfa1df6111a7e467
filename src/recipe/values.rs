//! Values that end up in a Dockerfile, a shell line or a URL, checked once when they are read.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::apt::{self, DebVersion};
use crate::store::{Address, Sha256};

/// `[registry/]name[:tag][@digest]`, as Docker reads it.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct ImageRef(String);

impl ImageRef {
    /// For references that cudabox puts together from parts that it has checked.
    pub fn known(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn split(&self) -> (&str, Option<&str>) {
        let name = self.0.split('@').next().unwrap_or_default();
        match name.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
            _ => (name, None),
        }
    }

    pub fn repository(&self) -> &str {
        self.split().0
    }

    pub fn tag(&self) -> &str {
        self.split().1.unwrap_or("latest")
    }

    pub fn digest(&self) -> Option<&str> {
        self.0.split_once('@').map(|(_, digest)| digest)
    }

    /// The registry's host, unless it is Docker Hub.
    pub fn registry(&self) -> Option<&str> {
        let (first, _) = self.0.split_once('/')?;
        ((first.contains(['.', ':']) || first == "localhost") && first != "docker.io").then_some(first)
    }
}

impl FromStr for ImageRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| {
            let part = "[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*";
            let tag = "[A-Za-z0-9_][A-Za-z0-9_.-]*";
            let pattern =
                format!("^([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?/)?{part}(/{part})*(:{tag})?(@sha256:[0-9a-f]{{64}})?$");
            Regex::new(&pattern).expect("a literal pattern")
        });
        match text.len() <= 255 && GRAMMAR.is_match(text) {
            true => Ok(Self(text.to_owned())),
            false => Err(format!("`{text}` is not an image reference")),
        }
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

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
        if !apt::is_package_name(&name) {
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
    Url(Address),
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

/// The name of a stage, a secret, an index or a repository. It is safe in a path, a tag and a shell line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Ident(String);

impl Ident {
    pub const FIX: &str = "use up to 40 letters, digits, `.`, `-` and `_`";

    pub fn known(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// As part of a variable's name.
    pub fn shouted(&self) -> String {
        self.0.to_uppercase().replace(['-', '.'], "_")
    }
}

impl FromStr for Ident {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        match is_plain && text.len() <= 40 && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_') {
            true => Ok(Self(text.into())),
            false => Err(format!("`{text}` is not a plain name")),
        }
    }
}

impl fmt::Display for Ident {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `USER` or `USER:GROUP`, each a name or a number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub user: Ident,
    pub group: Option<Ident>,
}

impl Account {
    pub const FIX: &str = "write `app`, `app:staff` or `1000:1000`";

    /// The user, if an image would have to have an account of that name.
    pub fn named_user(&self) -> Option<&Ident> {
        Some(&self.user).filter(|user| user.as_str() != "root" && user.as_str().parse::<u32>().is_err())
    }
}

impl FromStr for Account {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        Ok(Self { user: user.parse()?, group: group.map(str::parse).transpose()? })
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.user.fmt(f)?;
        self.group.iter().try_for_each(|group| write!(f, ":{group}"))
    }
}
