//! Defines the lock file format.
//!
//! A lock records the kind of each source, such as `nvidia` or `ubuntu`, rather than its URL, so it
//! works behind any mirror. A lock may come from someone else, so each value that reaches a
//! Dockerfile has a type that validates it.
//!
//! A stage is a helper image that the main image copies files from. An extension is a Python
//! package that is built from source, such as a PyTorch CUDA extension. An implicit sdist is a
//! source distribution that is built only because its index has no wheel. A matrix is a recipe file
//! that expands into several recipes, called entries. A bootstrapped base is assembled from debs
//! instead of pulled as an image. A blob is the size and SHA-256 hash of a file, not its content.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{BaseStack, LockedConda, LockedDependencies, LockedFolder, LockedWork, matrix};
use crate::files;
use crate::formats::deb::Origin;
use crate::formats::wheel::Toolchain;
use crate::model::facts::{Framework, JitCompiler};
use crate::model::version::{
    CudaVersion, CudnnVersion, GccVersion, NcclVersion, PythonVersion, TensorrtVersion,
};
use crate::model::{
    Blob, DebVersion, Error, Ident, ImageRef, RelativePath, Result, SafeName, Sha256, SourceText,
    Span, pinned_requirement,
};
use crate::plan::layers::{EXTENSIONS_LAYER, Publisher};

/// The format version of a lock for one image.
pub const FORMAT: u32 = 1;
/// The format version of a lock with implicit sdists. It is otherwise format 1, but an older
/// cudabox must refuse it because it would leave those sdists out.
pub const FORMAT_WITH_SDISTS: u32 = 3;
/// The format version of a lock with conda packages, and perhaps with implicit sdists.
pub const FORMAT_WITH_CONDA: u32 = 5;
/// The format version of a lock with patches, and perhaps with all of the above.
pub const FORMAT_WITH_PATCHES: u32 = 7;
const MAX_BYTES: u64 = 16 << 20;
pub const HEADER: &str =
    "# Written by `cudabox lock`. Commit it beside its recipe, and do not edit it.\n";

/// The exact versions and files of one image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Lock {
    pub format: u32,
    /// The time when a version last changed.
    pub date: Timestamp,
    /// The time when `debs` were chosen, if only the patches have changed since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub debs_date: Option<Timestamp>,
    /// If the layer builder installs Python before CUDA, the debs of CUDA's layers that go with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python_first: Option<Vec<SafeName>>,
    /// The public key of NVIDIA's repository, for the image's own apt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nvidia_key: Option<String>,
    /// The public key of each of the recipe's `apt-sources`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub apt_keys: BTreeMap<Ident, String>,
    /// The recipe's values for the keys that affect which packages are installed. The lock is stale
    /// once they change.
    pub asked: BTreeMap<String, Vec<String>>,
    pub stack: LockedStack,
    /// The base image, or `None` if the base is bootstrapped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<LockedBase>,
    /// The debs that the base image has. Locks of earlier releases list none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub base_debs: BTreeMap<SafeName, DebVersion>,
    /// The debs of the layers below the patches. [`Self::installed_debs`] gives the final versions.
    #[serde(default, rename = "deb", skip_serializing_if = "Vec::is_empty")]
    pub debs: Vec<Deb>,
    /// The updates that are installed over the base's packages and over `debs`.
    #[serde(default, rename = "patch", skip_serializing_if = "Vec::is_empty")]
    pub patches: Vec<Deb>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conda: Option<LockedConda>,
    #[serde(default, rename = "wheel", skip_serializing_if = "Vec::is_empty")]
    pub wheels: Vec<Wheel>,
    #[serde(default, rename = "file", skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<LockedFile>,
    #[serde(default, rename = "extension", skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<LockedExtension>,
    #[serde(default, rename = "folder", skip_serializing_if = "Vec::is_empty")]
    pub folders: Vec<LockedFolder>,
    #[serde(default, rename = "download", skip_serializing_if = "Vec::is_empty")]
    pub downloads: Vec<LockedDownload>,
    /// The images that steps copy from.
    #[serde(default, rename = "image", skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<LockedBase>,
    #[serde(default, skip_serializing_if = "LockedDependencies::is_empty")]
    pub depends: LockedDependencies,
    #[serde(default, rename = "stage", skip_serializing_if = "BTreeMap::is_empty")]
    pub stages: BTreeMap<Ident, Lock>,
    /// What `run`, `shell` and `task` add. It is no part of the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub work: Option<LockedWork>,
}

/// A file that a step downloads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LockedDownload {
    /// The redacted URL, which only identifies the step. The download uses the recipe's URL.
    pub url: String,
    #[serde(flatten)]
    pub blob: Blob,
}

/// The locked versions of the main components, and the decisions that were made along with them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LockedStack {
    pub cuda: Vec<CudaVersion>,
    /// The host compiler of each toolkit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gcc: Vec<GccVersion>,
    pub cudnn: Option<CudnnVersion>,
    /// Whether cuDNN is the wheel in the Python environment, rather than a separate copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cudnn_shared: bool,
    pub nccl: Option<NcclVersion>,
    pub tensorrt: Option<TensorrtVersion>,
    pub python: Option<PythonVersion>,
    /// The GPU architectures to compile for, if they were derived from the recipe's target GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub archs: Vec<SafeName>,
    /// The packages that can compile GPU code at run time, because the image has what they need.
    /// Locks from release 0.1.0 list none.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub jit: BTreeSet<JitCompiler>,
    /// Whether the lock was made with `--as-is` despite a compatibility error.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub as_is: bool,
    /// Whether the recipe's `env` was checked when the lock was made. Release 0.1.0 did not check
    /// it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub env_judged: bool,
    /// The version of the rules by which the recipe's `python.project` was read. It is `None` for
    /// the first version, and if there is no project.
    pub project_reader: Option<u32>,
    /// The software that `from: base` found in the base image.
    pub base: Option<BaseStack>,
}

/// A base image, or an image that a step copies from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LockedBase {
    /// The image's reference, with its registry digest if it has one.
    pub image: ImageRef,
    pub user: Option<SafeName>,
    /// The diff ids of the image's layers.
    pub layers: Vec<String>,
    /// A hash of the settings that derived images inherit. Locks from release 0.1.0 do not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<Sha256>,
}

impl LockedBase {
    /// Returns whether this entry locks `reference`.
    pub fn is_for(&self, reference: &ImageRef) -> bool {
        (self.image.repository(), self.image.tag()) == (reference.repository(), reference.tag())
            && reference
                .digest()
                .is_none_or(|digest| Some(digest) == self.image.digest())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deb {
    pub name: SafeName,
    pub version: DebVersion,
    pub layer: String,
    pub source: Origin,
    /// The name of the recipe's apt source that has the package, if it comes from one.
    pub repository: Option<Ident>,
    /// The path in the repository or in the layer's installer. `.` means the installer itself.
    pub path: RelativePath,
    #[serde(flatten)]
    pub blob: Blob,
}

/// A file from a Python index: a wheel, or sometimes a source distribution.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Wheel {
    pub name: PackageName,
    pub version: Version,
    pub layer: String,
    /// The folder of PyTorch's index, or `None` if the wheel does not come from there.
    pub torch_index: Option<SafeName>,
    /// The name of the wheel's index, if the recipe gives it one.
    pub index: Option<Ident>,
    pub file: SafeName,
    #[serde(flatten)]
    pub blob: Blob,
}

/// A Python package that does not come from an index as a wheel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LockedExtension {
    pub name: PackageName,
    /// The version, or `None` if it is known only after building.
    pub version: Option<Version>,
    pub commit: Option<SafeName>,
    /// The name of the sdist, the wheel, or the archive that cudabox made of the commit.
    pub file: SafeName,
    #[serde(flatten)]
    pub blob: Blob,
    /// The address of the prebuilt wheel that was chosen for an item with `wheels`. `file` and
    /// `blob` are then that wheel's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The toolchain that builds an implicit sdist. It is `None` for an extension that the recipe
    /// names.
    pub needs: Option<Toolchain>,
    /// Whether the `extensions` stage builds this implicit sdist.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_stage: bool,
    /// The build requirements that the image itself installs, such as torch. The extension is
    /// compiled against those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub against: Vec<PackageName>,
    /// The other build requirements, which do not stay in the image.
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
            url: None,
            needs: None,
            in_stage: false,
            against: Vec::new(),
            tools: Vec::new(),
        }
    }

    /// Returns the extension's source archive as a [`Wheel`] entry, so that it can be fetched like
    /// one. Returns `None` if the version is unknown.
    pub fn as_source(&self) -> Option<Wheel> {
        let Self {
            name,
            version,
            file,
            blob,
            ..
        } = self.clone();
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
    /// Whether compiled extensions link against this package, so that another version of it needs
    /// them compiled again. That is so for the frameworks and for NumPy.
    pub fn is_linked_by_extensions(&self) -> bool {
        let name = self.name.as_ref();
        Framework::of_wheel(name).is_some() || name == "numpy"
    }

    pub fn requirement(&self) -> Requirement {
        pinned_requirement(&self.name, &self.version)
    }

    /// Returns whether the file is a source distribution rather than a wheel.
    pub fn is_source(&self) -> bool {
        !self.file.as_str().ends_with(".whl")
    }
}

/// An installer or archive that a layer needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LockedFile {
    pub name: SafeName,
    pub layer: String,
    /// The download site. This and `path` are `None` for a file that the recipe names.
    #[serde(rename = "source")]
    pub publisher: Option<Publisher>,
    pub path: Option<RelativePath>,
    #[serde(flatten)]
    pub blob: Blob,
}

impl Lock {
    /// Returns the path of a recipe's lock: `a.yaml.lock` for `a.yaml`.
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
        // A valid lock is parsed only once. Otherwise, the format version decides which error to
        // report.
        if let Ok(
            lock @ Self {
                format: FORMAT | FORMAT_WITH_SDISTS | FORMAT_WITH_CONDA | FORMAT_WITH_PATCHES,
                ..
            },
        ) = toml::from_str(text)
        {
            return Ok(lock);
        }
        let source = Arc::new(SourceText {
            name: name.into(),
            text: text.into(),
        });
        match format_of(&source)? {
            FORMAT | FORMAT_WITH_SDISTS | FORMAT_WITH_CONDA | FORMAT_WITH_PATCHES => parse(&source),
            format if matrix::FORMATS.contains(&format) => Err(Error::input(
                format!(
                    "{name} is the lock of a whole matrix, but the lock of one image is needed"
                ),
                "build the matrix, and then name the image of one entry",
            )),
            format => Err(Error::input(
                format!(
                    "{name} has format {format}, and this cudabox reads up to {}",
                    matrix::FORMAT_WITH_PATCHES
                ),
                "upgrade cudabox",
            )),
        }
    }

    /// Returns the oldest format that can hold this lock. A release that would leave some of its
    /// packages out of the image must refuse it.
    pub fn required_format(&self) -> u32 {
        let any = |has: fn(&Self) -> bool| self.with_stages().any(has);
        if any(|lock| !lock.patches.is_empty()) {
            FORMAT_WITH_PATCHES
        } else if any(|lock| lock.conda.is_some()) {
            FORMAT_WITH_CONDA
        } else if any(|lock| lock.implicit_sdists().next().is_some()) {
            FORMAT_WITH_SDISTS
        } else {
            FORMAT
        }
    }

    /// Returns this lock with the date of `earlier` if no version has changed since.
    pub fn keeping_date_if_unchanged(self, earlier: Option<&Self>) -> Self {
        match earlier.filter(|earlier| earlier.has_versions_of(&self)) {
            Some(earlier) => Self {
                date: earlier.date,
                debs_date: earlier.debs_date,
                ..self
            },
            None => self,
        }
    }

    pub fn to_text(&self) -> String {
        HEADER.to_owned()
            + &toml::to_string_pretty(self).expect("text, numbers, lists and maps are always TOML")
    }
}

/// Reads only the format version of a lock file.
pub fn format_of(source: &Arc<SourceText>) -> Result<u32> {
    #[derive(Deserialize)]
    struct FormatField {
        format: u32,
    }
    parse(source).map(|FormatField { format }| format)
}

/// Parses a lock file, and points any error at its position.
pub fn parse<T: DeserializeOwned>(source: &Arc<SourceText>) -> Result<T> {
    toml::from_str(&source.text).map_err(|error| {
        // git starts a merge conflict with this marker.
        let has_conflict = source.text.lines().any(|line| line.starts_with("<<<<<<<"));
        let reason = if has_conflict {
            "it holds an unfinished merge"
        } else {
            error.message().trim()
        };
        let span = error.span().map(|range| Span {
            source: source.clone(),
            range,
        });
        Error::input(
            format!("cannot read {}: {reason}", source.name),
            "restore it, or remove it and run `cudabox lock`",
        )
        .with_span(span)
    })
}
