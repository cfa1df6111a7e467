//! How each piece of a stack gets into an image: the packages that it needs, and the commands that finish it.
//!
//! Every install route ends here as a plain [`LayerSpec`], so locking, rendering and building know none of them.

mod host_secrets;
mod libraries;
mod packages;
mod python;
mod routes;
mod system;
mod toolkit;
mod twins;

use std::collections::BTreeMap;

use pep508_rs::{PackageName, Requirement};
use serde::{Deserialize, Serialize};

pub use host_secrets::BUILD_VARIABLE;
pub use libraries::cudnn_wheel;
pub use python::{EXTENSIONS_LAYER, VENV_LAYER};
pub use system::{BASE_LAYER, SYSTEM_LAYER, is_static_library, runtime_variables};
pub use twins::DuplicateLibraries;

use crate::check::{ResolvedCudnn, Stack};
use crate::model::version::{
    CudaVersion, CudnnVersion, NcclVersion, OfNccl, OfTensorrt, PythonVersion, TensorrtVersion, VersionReq,
};
use crate::model::{DebVersion, Ident};
use crate::recipe::{AptPackage, EnvValue, FileLocation, Recipe};

/// Where a part's files are while its commands run.
pub const FILES: &str = "/mnt/files";
/// Where wheels that are not for Python are unpacked.
pub const UNPACKED: &str = "/tmp/wheels";

/// One layer's worth of an image.
#[derive(Clone, Debug, Default)]
pub struct LayerSpec {
    /// Names it in the lock, so it never changes.
    pub layer: String,
    pub title: String,
    pub provides: Option<Component>,
    pub before: Vec<String>,
    pub apt: Vec<AptPackage>,
    pub library: Option<AptLibrary>,
    pub uses_nvidia_repository: bool,
    pub files: Option<Files>,
    /// Runs once the debs are installed, and before the wheels are.
    pub between: Vec<String>,
    pub wheels: Option<Wheels>,
    pub after: Vec<String>,
    pub assets: Vec<Asset>,
    pub env: Vec<(String, EnvValue)>,
}

/// The piece of the stack whose exact version a part's packages settle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Toolkit(usize),
    Cudnn,
    Nccl,
    Tensorrt,
}

/// Packages that must all have one version, built for the toolkit's major.
#[derive(Clone, Debug)]
pub struct AptLibrary {
    /// The library itself comes first.
    pub names: Vec<String>,
    pub version: LibraryVersion,
    pub cuda: CudaVersion,
    /// For an image without a lock: the names and versions, as patterns of apt's.
    pub pin: (String, String),
}

#[derive(Clone, Debug)]
pub enum LibraryVersion {
    Cudnn(ResolvedCudnn),
    Nccl(VersionReq<OfNccl>),
    Tensorrt(VersionReq<OfTensorrt>),
}

impl AptLibrary {
    /// The CUDA in a version such as `2.27.3-1+cuda12.9`.
    pub fn built_for(version: &DebVersion) -> Option<CudaVersion> {
        CudaVersion::leading(version.as_str().split_once("+cuda")?.1)
    }

    /// Whether a package is of its family, and so must have its version if it is installed at all.
    pub fn is_sibling(&self, name: &str) -> bool {
        matches!(self.version, LibraryVersion::Tensorrt(_))
            && self.pin.0.split(' ').any(|pattern| name.starts_with(pattern.trim_end_matches('*')))
    }

    pub fn admits(&self, version: &DebVersion) -> bool {
        let is_wanted = match &self.version {
            LibraryVersion::Cudnn(cudnn) => CudnnVersion::leading(version.as_str()).is_some_and(|it| cudnn.admits(&it)),
            LibraryVersion::Nccl(nccl) => NcclVersion::leading(version.as_str()).is_some_and(|it| nccl.admits(&it)),
            LibraryVersion::Tensorrt(wanted) => {
                TensorrtVersion::leading(version.as_str()).is_some_and(|it| wanted.admits(&it))
            }
        };
        is_wanted && Self::built_for(version).is_none_or(|cuda| cuda.major() == self.cuda.major())
    }
}

#[derive(Clone, Debug)]
pub enum Files {
    One(FileSource),
    /// A `.deb` that is a package, or holds a repository of them.
    Installer(FileSource),
    Redist(Redist),
    /// The standalone build that uv would install.
    Python(PythonVersion),
}

#[derive(Clone, Debug)]
pub enum FileSource {
    Published(Publisher, String),
    Own(FileLocation),
}

impl Files {
    /// Where it comes from, if it is one file whose place is known without asking anyone.
    pub fn source(&self) -> Option<&FileSource> {
        match self {
            Self::One(source) | Self::Installer(source) => Some(source),
            Self::Redist(_) | Self::Python(_) => None,
        }
    }
}

impl FileSource {
    pub fn file_name(&self) -> String {
        match self {
            Self::Published(_, path) => path.rsplit('/').next().unwrap_or_default().to_owned(),
            Self::Own(location) => location.file_name(),
        }
    }
}

/// Whose downloads a file is among. The address is a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Publisher {
    Nvidia,
    Python,
    Samples,
}

/// Archives that one of NVIDIA's manifests lists.
#[derive(Clone, Debug)]
pub struct Redist {
    pub product: &'static str,
    /// Best first: the first that has a manifest is taken.
    pub releases: Vec<String>,
    pub platform: String,
    pub cuda_major: u32,
    pub required: Vec<&'static str>,
    /// Those that only some releases have.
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

/// Requirements that are resolved together.
#[derive(Clone, Debug, Default)]
pub struct Wheels {
    pub requirements: Vec<Requirement>,
    pub constraints: Vec<Requirement>,
    /// These replace whatever others ask of the same package.
    pub overrides: Vec<Requirement>,
    /// The folder of PyTorch's index that the torch family comes from.
    pub torch_index: Option<String>,
    /// The role of the index of each package that has one of its own.
    pub indexes: BTreeMap<PackageName, Ident>,
    pub without_dependencies: bool,
    /// Whether they go to [`UNPACKED`], not into the environment.
    pub unpack: bool,
    /// Projects that have no wheels, and are compiled in the image.
    pub from_source: Vec<String>,
}

/// A small file of cudabox's own.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Asset {
    pub path: String,
    pub content: String,
    pub executable: bool,
}

/// From what changes least to what changes most.
pub fn parts(recipe: &Recipe, stack: &Stack) -> Vec<LayerSpec> {
    let mut cuda: Vec<_> =
        (0..stack.toolkits.len()).map(|position| toolkit::toolkit(recipe, stack, position)).collect();
    cuda.extend(toolkit::switch(stack));
    cuda.extend(toolkit::samples(recipe, stack));
    cuda.extend(libraries::cudnn(recipe, stack));
    cuda.extend(libraries::nccl(recipe, stack));
    cuda.extend(libraries::tensorrt(recipe, stack));

    let mut parts = vec![system::system(recipe, stack)];
    // pip fetches CUDA's wheels too, and then has to come first.
    let pip_first = cuda.iter().any(|part| part.wheels.is_some());
    let interpreter = (pip_first || stack.python.is_some()).then(|| python::interpreter(recipe, stack));
    let (early, late) = if pip_first { (interpreter, None) } else { (None, interpreter) };
    parts.extend(early.into_iter().chain(cuda).chain(late));
    parts.extend(packages::packages(recipe, stack));
    parts.extend(packages::cusolver_link(recipe));
    parts.extend(libraries::shared_cudnn(recipe, stack));
    parts.extend(system::own_packages(recipe));
    if recipe.has_cuda_from_base() && parts.iter().any(|part| part.uses_nvidia_repository) {
        // apt refuses a repository that is listed twice with different keys.
        parts[0].before.push("rm -f /etc/apt/sources.list.d/cuda*.list".into());
    }
    parts
}

impl LayerSpec {
    fn new(layer: impl Into<String>, title: impl Into<String>) -> Self {
        Self { layer: layer.into(), title: title.into(), ..Self::default() }
    }

    fn needs(&mut self, names: impl IntoIterator<Item = impl Into<String>>) {
        self.apt.extend(names.into_iter().map(|name| AptPackage { name: name.into(), version: None }));
    }
}

/// For requirements that cudabox puts together from parts that it has checked.
fn requirement(text: &str) -> Requirement {
    text.parse().expect("a name and versions make a requirement")
}

/// `==9.14.*`, or nothing for any version.
fn starting_with(version: Option<impl std::fmt::Display>) -> String {
    version.map(|version| format!("=={version}.*")).unwrap_or_default()
}

/// Wheels have `libx.so.1` alone, and a linker looks for `libx.so`. `start` is how their paths begin.
fn link_libraries(start: &str) -> String {
    format!(r#"for file in {start}*.so.*; do ln -sf "${{file##*/}}" "${{file%%.so.*}}.so"; done"#)
}

/// Removes the maths libraries' `.a` files, unless the recipe keeps them.
fn drop_static(recipe: &Recipe, folder: &str) -> Option<String> {
    let kept = system::STATIC_KEPT.map(|name| format!("! -name {name}")).join(" ");
    (!recipe.cuda.keep_static).then(|| format!("find {folder}/ -name '*_static*.a' {kept} -delete"))
}
