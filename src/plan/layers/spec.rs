//! Defines [`LayerSpec`], which describes what one image layer installs, and the types of its
//! fields.
//!
//! The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. A
//! lock records the exact versions and hashes of everything that a recipe installs.

use std::collections::BTreeMap;

use pep508_rs::{PackageName, Requirement};
use serde::{Deserialize, Serialize};

use crate::check::ResolvedCudnn;
use crate::model::version::{
    CudaVersion, CudnnVersion, NcclKind, NcclVersion, PythonVersion, TensorrtKind, TensorrtVersion,
    VersionReq,
};
use crate::model::{DebVersion, Ident};
use crate::recipe::{AptPackage, EnvValue, FileLocation};

/// The packages, files, commands and variables of one layer, before versions are locked.
#[derive(Clone, Debug, Default)]
pub struct LayerSpec {
    /// The layer's name. Locks record it, so it must never change.
    pub name: String,
    /// The text shown in progress output and in the Dockerfile's comments.
    pub title: String,
    /// The component whose exact version is read from this layer's locked packages.
    pub provides: Option<Component>,
    /// The commands that run before anything is downloaded or installed.
    pub before_debs: Vec<String>,
    pub apt: Vec<AptPackage>,
    pub library: Option<AptLibrary>,
    pub uses_nvidia_repository: bool,
    pub files: Option<LayerFiles>,
    /// The commands that run after the debs are installed and before the wheels are.
    pub after_debs: Vec<String>,
    pub wheels: Option<WheelRequirements>,
    /// The commands that run last, whether or not the layer has wheels.
    pub after_wheels: Vec<String>,
    pub assets: Vec<Asset>,
    pub env: Vec<(String, EnvValue)>,
}

impl LayerSpec {
    pub(super) fn new(name: impl Into<String>, title: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            title: title.into(),
            ..Self::default()
        }
    }

    /// Returns whether the layer creates the environment with the distribution's Python.
    pub fn creates_distro_venv(&self) -> bool {
        self.after_debs.contains(&super::create_venv_command())
    }

    pub(super) fn add_apt_packages(&mut self, names: impl IntoIterator<Item = impl Into<String>>) {
        self.apt.extend(names.into_iter().map(|name| AptPackage {
            name: name.into(),
            version: None,
        }));
    }
}

/// A part of the stack that has its own layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    /// The toolkit at this position in the recipe.
    Toolkit(usize),
    Cudnn,
    Nccl,
    Tensorrt,
}

/// A library's apt packages, which must share one version and be built for the toolkit's major
/// version.
#[derive(Clone, Debug)]
pub struct AptLibrary {
    /// The package names. The runtime library comes first.
    pub names: Vec<String>,
    pub version: LibraryVersion,
    pub cuda: CudaVersion,
    /// The apt pin that is used when there is no lock: a pattern for package names, and one for
    /// versions.
    pub pin: (String, String),
}

/// The versions of a library that the recipe accepts.
#[derive(Clone, Debug)]
pub enum LibraryVersion {
    Cudnn(ResolvedCudnn),
    Nccl(VersionReq<NcclKind>),
    Tensorrt(VersionReq<TensorrtKind>),
}

impl AptLibrary {
    /// Returns the CUDA version in a package version such as `2.27.3-1+cuda12.9`.
    pub fn built_for(version: &DebVersion) -> Option<CudaVersion> {
        CudaVersion::parse_prefix(version.as_str().split_once("+cuda")?.1)
    }

    /// Returns whether a package is another part of this library, and so must have the same
    /// version. Only TensorRT's packages are matched, against the name patterns in `pin`.
    pub fn is_sibling(&self, name: &str) -> bool {
        matches!(self.version, LibraryVersion::Tensorrt(_))
            && self
                .pin
                .0
                .split(' ')
                .any(|pattern| name.starts_with(pattern.trim_end_matches('*')))
    }

    /// Returns whether a package version satisfies the recipe and suits the toolkit.
    pub fn admits(&self, version: &DebVersion) -> bool {
        let satisfies_recipe = match &self.version {
            LibraryVersion::Cudnn(cudnn) => CudnnVersion::parse_prefix(version.as_str())
                .is_some_and(|parsed| cudnn.admits(&parsed)),
            LibraryVersion::Nccl(nccl) => NcclVersion::parse_prefix(version.as_str())
                .is_some_and(|parsed| nccl.matches(&parsed)),
            LibraryVersion::Tensorrt(tensorrt) => TensorrtVersion::parse_prefix(version.as_str())
                .is_some_and(|parsed| tensorrt.matches(&parsed)),
        };
        satisfies_recipe
            && Self::built_for(version).is_none_or(|cuda| cuda.major() == self.cuda.major())
    }
}

/// The files that a layer needs besides debs and wheels.
#[derive(Clone, Debug)]
pub enum LayerFiles {
    /// One archive or runfile.
    Single(FileSource),
    /// A `.deb` that is either a package or a local repository of packages.
    Installer(FileSource),
    Redist(Redist),
    /// The standalone Python build that uv would install.
    Python(PythonVersion),
}

#[derive(Clone, Debug)]
pub enum FileSource {
    /// A path below a publisher's download URL.
    Published(Publisher, String),
    /// A URL or path that the recipe gives.
    Recipe(FileLocation),
}

impl LayerFiles {
    /// Returns the source of a single file whose location is known without a network request.
    pub fn source(&self) -> Option<&FileSource> {
        match self {
            Self::Single(source) | Self::Installer(source) => Some(source),
            Self::Redist(_) | Self::Python(_) => None,
        }
    }
}

impl FileSource {
    pub fn file_name(&self) -> String {
        match self {
            Self::Published(_, path) => path.rsplit('/').next().unwrap_or_default().to_owned(),
            Self::Recipe(location) => location.file_name(),
        }
    }
}

/// A download site. Its URL is a setting, so that a mirror can replace it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Publisher {
    Nvidia,
    Python,
    Samples,
}

/// The archives to take from one of NVIDIA's redistributable manifests.
#[derive(Clone, Debug)]
pub struct Redist {
    pub product: &'static str,
    /// The candidate releases, best first. The first that has a manifest is used.
    pub releases: Vec<String>,
    pub platform: String,
    pub cuda_major: u32,
    pub required: Vec<&'static str>,
    /// The components that only some releases have.
    pub optional: Vec<&'static str>,
}

impl Redist {
    pub fn folder(&self) -> String {
        format!("{}/redist", self.product)
    }

    pub fn manifest(&self, release: &str) -> String {
        format!("{}/redistrib_{release}.json", self.folder())
    }
}

/// Python requirements that are resolved together.
#[derive(Clone, Debug, Default)]
pub struct WheelRequirements {
    pub requirements: Vec<Requirement>,
    pub constraints: Vec<Requirement>,
    /// Requirements that replace all other requirements on the same package.
    pub overrides: Vec<Requirement>,
    /// The folder of PyTorch's index that torch and its companion packages come from.
    pub torch_index: Option<String>,
    /// The index name for each package that does not come from the default index.
    pub indexes: BTreeMap<PackageName, Ident>,
    pub without_dependencies: bool,
    /// The packages that are installed after the others, in this order.
    pub install_last: Vec<PackageName>,
    /// Whether the wheels go to `UNPACKED_WHEELS_DIR` instead of the Python environment.
    pub unpack: bool,
    /// The projects that publish no wheels and are compiled in the image.
    pub from_source: Vec<String>,
}

/// A small text file that cudabox writes into the image.
#[derive(Clone, Debug, Serialize)]
pub struct Asset {
    pub path: String,
    pub content: String,
    pub executable: bool,
}
