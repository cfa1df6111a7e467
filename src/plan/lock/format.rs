//! The lock file. It names every source by role and never by address, so it works behind any mirror.
//!
//! A lock may come from a colleague, so each value that reaches a Dockerfile has a type that checks it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{BaseStack, matrix};
use crate::files;
use crate::formats::deb::Origin;
use crate::formats::wheel::Toolchain;
use crate::model::version::{CudaVersion, CudnnVersion, GccVersion, NcclVersion, PythonVersion, TensorrtVersion};
use crate::model::{Blob, DebVersion, Error, Ident, ImageRef, RelativePath, Result, SafeName, Source, Span, exactly};
use crate::plan::layers::{EXTENSIONS_LAYER, Publisher};

pub const FORMAT: u32 = 1;
/// Format 1 with sdists that the recipe does not name. A cudabox that knew no others would leave them out.
pub const FORMAT_WITH_SDISTS: u32 = 3;
const MAX_BYTES: u64 = 16 << 20;
pub const HEADER: &str = "# Written by `cudabox lock`. Commit it beside its recipe, and do not edit it.\n";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Lock {
    pub format: u32,
    /// When a version last moved.
    pub date: Timestamp,
    /// The key of NVIDIA's repository, for the image's own apt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nvidia_key: Option<String>,
    /// The same for each of the recipe's `apt-sources`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub apt_keys: BTreeMap<Ident, String>,
    /// The keys of the recipe that decide packages.
    pub asked: BTreeMap<String, Vec<String>>,
    pub stack: LockedStack,
    /// Absent when it is bootstrapped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<LockedBase>,
    #[serde(default, rename = "deb", skip_serializing_if = "Vec::is_empty")]
    pub debs: Vec<Deb>,
    #[serde(default, rename = "wheel", skip_serializing_if = "Vec::is_empty")]
    pub wheels: Vec<Wheel>,
    #[serde(default, rename = "file", skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<File>,
    #[serde(default, rename = "extension", skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<LockedExtension>,
    #[serde(default, rename = "download", skip_serializing_if = "Vec::is_empty")]
    pub downloads: Vec<Downloaded>,
    /// Those that steps copy from.
    #[serde(default, rename = "image", skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<LockedBase>,
    #[serde(default, rename = "stage", skip_serializing_if = "BTreeMap::is_empty")]
    pub stages: BTreeMap<Ident, Lock>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Downloaded {
    /// It only names the step: what is fetched is the recipe's own URL.
    pub url: String,
    #[serde(flatten)]
    pub blob: Blob,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LockedStack {
    pub cuda: Vec<CudaVersion>,
    /// Each toolkit's host compiler.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gcc: Vec<GccVersion>,
    pub cudnn: Option<CudnnVersion>,
    /// Whether that is the wheel among the Python packages, and no copy of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cudnn_shared: bool,
    pub nccl: Option<NcclVersion>,
    pub tensorrt: Option<TensorrtVersion>,
    pub python: Option<PythonVersion>,
    /// What code is compiled for, where the tables chose that for the recipe's cards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub archs: Vec<SafeName>,
    /// Whether `--as-is` let it past an error of the rules.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub as_is: bool,
    /// Whether the rules that made it refused variables in `env`. The first release's did not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub env_judged: bool,
    /// The version of the rules by which the recipe's `python.project` was read. Absent for the first, and without a project.
    pub project_reader: Option<u32>,
    /// What `from: base` found.
    pub base: Option<BaseStack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LockedBase {
    /// With its registry digest, where it has one.
    pub image: ImageRef,
    pub user: Option<SafeName>,
    /// Diff ids.
    pub layers: Vec<String>,
    /// A hash of the settings that an image on top of it inherits. The first release's locks have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<crate::model::Sha256>,
}

impl LockedBase {
    pub fn is_for(&self, reference: &ImageRef) -> bool {
        (self.image.repository(), self.image.tag()) == (reference.repository(), reference.tag())
            && reference.digest().is_none_or(|digest| Some(digest) == self.image.digest())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deb {
    pub name: SafeName,
    pub version: DebVersion,
    pub layer: String,
    pub source: Origin,
    /// Which of the recipe's `apt-sources`.
    pub repository: Option<Ident>,
    /// In its repository, or in its layer's installer, where `.` is the installer itself.
    pub path: RelativePath,
    #[serde(flatten)]
    pub blob: Blob,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Wheel {
    pub name: PackageName,
    pub version: Version,
    pub layer: String,
    /// The folder of PyTorch's index. Absent for the default index.
    pub torch_index: Option<SafeName>,
    /// The role of a further index.
    pub index: Option<Ident>,
    pub file: SafeName,
    #[serde(flatten)]
    pub blob: Blob,
}

/// A package that does not come as a wheel from an index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LockedExtension {
    pub name: PackageName,
    /// Absent if only building it would tell.
    pub version: Option<Version>,
    pub commit: Option<SafeName>,
    /// An sdist, a wheel, or cudabox's own archive of the commit.
    pub file: SafeName,
    #[serde(flatten)]
    pub blob: Blob,
    /// What it is built with, if it is here only because the index has no wheel. Absent if the recipe names it.
    pub needs: Option<Toolchain>,
    /// Whether the stage `extensions` builds such an sdist.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_stage: bool,
    /// The image's own packages that it says it is built with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub against: Vec<PackageName>,
    /// The others, which do not stay in the image.
    #[serde(default, rename = "tool", skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<Wheel>,
}

impl LockedExtension {
    pub fn new(name: &PackageName, file: SafeName, blob: Blob) -> Self {
        Self {
            name: name.clone(),
            version: None,
            commit: None,
            file,
            blob,
            needs: None,
            in_stage: false,
            against: Vec::new(),
            tools: Vec::new(),
        }
    }

    /// Its source, as a file of an index is described.
    pub fn as_source(&self) -> Option<Wheel> {
        let Self { name, version, file, blob, .. } = self.clone();
        Some(Wheel {
            name,
            version: version?,
            layer: EXTENSIONS_LAYER.into(),
            torch_index: None,
            index: None,
            file,
            blob,
        })
    }
}

impl Wheel {
    pub fn requirement(&self) -> Requirement {
        exactly(&self.name, &self.version)
    }

    pub fn is_source(&self) -> bool {
        !self.file.as_str().ends_with(".whl")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub name: SafeName,
    pub layer: String,
    /// Absent, with `path`, for a file that the recipe names.
    pub source: Option<Publisher>,
    pub path: Option<RelativePath>,
    #[serde(flatten)]
    pub blob: Blob,
}

impl Lock {
    /// `a.yaml` gives `a.yaml.lock`.
    pub fn path_for(recipe: &Path) -> PathBuf {
        recipe.with_added_extension("lock")
    }

    pub fn read(path: &Path) -> Result<Option<Self>> {
        if !path.exists() {
            return Ok(None);
        }
        let source = files::read_source(path, MAX_BYTES)?;
        Self::from_text(&source.name, &source.text).map(Some)
    }

    pub fn from_text(name: &str, text: &str) -> Result<Self> {
        // The usual lock is parsed once.
        if let Ok(lock @ Self { format: FORMAT | FORMAT_WITH_SDISTS, .. }) = toml::from_str(text) {
            return Ok(lock);
        }
        let source = Arc::new(Source { name: name.into(), text: text.into() });
        match format_of(&source)? {
            FORMAT | FORMAT_WITH_SDISTS => parse(&source),
            matrix::FORMAT | matrix::FORMAT_WITH_SDISTS => Err(Error::input(
                format!("{name} is the lock of a whole matrix, and this needs that of one image"),
                "build it, and name an entry's image",
            )),
            format => Err(Error::input(
                format!("{name} has format {format}, and this cudabox reads up to {}", matrix::FORMAT_WITH_SDISTS),
                "upgrade cudabox",
            )),
        }
    }

    /// With the date of `earlier`, if no version has moved since.
    pub fn dated(self, earlier: Option<&Self>) -> Self {
        let date = earlier.filter(|earlier| earlier.has_versions_of(&self)).map_or(self.date, |earlier| earlier.date);
        Self { date, ..self }
    }

    pub fn to_text(&self) -> String {
        HEADER.to_owned() + &toml::to_string_pretty(self).expect("text, numbers, lists and maps are always TOML")
    }
}

pub fn format_of(source: &Arc<Source>) -> Result<u32> {
    #[derive(Deserialize)]
    struct Head {
        format: u32,
    }
    parse(source).map(|Head { format }| format)
}

pub fn parse<T: DeserializeOwned>(source: &Arc<Source>) -> Result<T> {
    toml::from_str(&source.text).map_err(|error| {
        let merging = source.text.lines().any(|line| line.starts_with("<<<<<<<"));
        let why = if merging { "it holds an unfinished merge" } else { error.message().trim() };
        let place = error.span().map(|range| Span { source: source.clone(), range });
        Error::input(format!("cannot read {}: {why}", source.name), "restore it, or remove it and run `cudabox lock`")
            .at(place)
    })
}
