//! The recipe as its author wrote it: what is wanted, before anything is chosen.

mod apt_source;
mod base;
mod draft;
mod env;
mod extension;
mod image;
mod markers;
mod parse;
mod project;
mod record;
mod requirements;
mod schema;
mod stages;
mod steps;
#[cfg(test)]
mod tests;
mod torch_index;
mod trust;
mod values;
mod yaml;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pep440_rs::VersionSpecifiers;
use pep508_rs::{PackageName, Requirement};
use strum::{Display, EnumString, VariantArray};

pub use apt_source::AptSource;
pub use base::BaseAnswers;
pub use draft::{Draft, Reading};
pub use env::{EnvValue, Piece};
pub use extension::{Extension, ExtensionSource, foreign_requirement};
pub use image::{Healthcheck, ImageSettings};
pub use markers::Environment;
pub use parse::keys::NO_CONDA;
pub use project::Reader as ProjectReader;
pub use record::refuse_credentials_in_overrides;
pub use requirements::requirement_lines;
pub use schema::schema;
pub use stages::{EXTENSIONS_STAGE, Stage};
pub use steps::{CopyOrigin, CopySource, Destination, Step};
pub use torch_index::{IndexLine, role_beside_torch};
pub use trust::{Grants, Trust};
pub use values::{AptPackage, FileLocation, ImageName};
pub use yaml::matrix::Entry;

use crate::formats::wheel::Platform;
use crate::model::facts::{Arch, CodeArch, Distro, Framework, Gpu};
use crate::model::version::{GccVersion, OfCuda, OfCudnn, OfNccl, OfTensorrt, PythonVersion, VersionReq};
use crate::model::{Account, Finding, Ident, ImageRef, Result, Source, Span, Target};
use yaml::node::Node;
use yaml::{load, overrides};

#[derive(Clone, Debug)]
pub struct Recipe {
    pub name: ImageName,
    pub os: &'static Distro,
    pub arch: Arch,
    pub base: Base,
    pub cuda: Cuda,
    pub cudnn: Option<Cudnn>,
    pub nccl: Option<VersionReq<OfNccl>>,
    pub tensorrt: Option<VersionReq<OfTensorrt>>,
    pub gcc: Option<GccVersion>,
    pub python: Option<PythonVersion>,
    pub python_from_base: bool,
    pub frameworks: BTreeMap<Framework, RequestedFramework>,
    pub targets: Vec<Target>,
    pub archs: Vec<CodeArch>,
    pub apt: Vec<AptPackage>,
    pub apt_sources: Vec<AptSource>,
    /// Without the frameworks and the extensions, which have moved to their own fields.
    pub pip: Vec<Requirement>,
    /// The versions that a package must have if it is installed.
    pub constraints: Vec<Requirement>,
    /// These replace whatever others ask of the same package.
    pub overrides: Vec<Requirement>,
    /// The role of the index of each package that does not come from the default one.
    pub indexes: BTreeMap<PackageName, Ident>,
    pub extensions: Vec<Extension>,
    pub env: Vec<(String, EnvValue)>,
    pub steps: Vec<Step>,
    pub stages: Vec<Stage>,
    pub image: ImageSettings,
    pub checks: Vec<OwnCheck>,
    /// What is worth telling about the files that it names.
    pub notes: Vec<Finding>,
    pub reading: Reading,
    /// Whether its lock fits it, so that the rules are left to that lock's verdict.
    pub is_locked: bool,
    /// Which entry of its file's matrix this is.
    pub entry: Option<Entry>,
    /// `--as-is`: what the rules refuse is only warned of.
    pub as_is: bool,
    /// Kept to underline keys, and to try changes on.
    tree: Node,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Base {
    Official,
    Bootstrap,
    Image(ImageRef),
}

#[derive(Clone, Debug)]
pub struct Cuda {
    /// The first is the default.
    pub toolkits: Vec<RequestedToolkit>,
    pub profile: Profile,
    pub keep_static: bool,
    pub compat: bool,
    pub tools: Vec<Tool>,
}

#[derive(Clone, Debug)]
pub struct RequestedToolkit {
    pub version: VersionReq<OfCuda>,
    pub from: InstallMethod,
    pub file: Option<FileLocation>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum InstallMethod {
    #[default]
    Nvidia,
    Wheels,
    Distro,
    Redist,
    Runfile,
    LocalDeb,
    Base,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Profile {
    Runtime,
    Compiler,
    #[default]
    Devel,
    Full,
}

impl Profile {
    pub fn has_nvcc(self) -> bool {
        self != Self::Runtime
    }

    pub fn has_libraries(self) -> bool {
        self != Self::Compiler
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Tool {
    Nsys,
    Ncu,
    CudaGdb,
    CudaGdbSrc,
    ComputeSanitizer,
    Nvprof,
    Samples,
}

#[derive(Clone, Debug)]
pub struct Cudnn {
    pub version: VersionReq<OfCudnn>,
    /// Unsaid, it follows the toolkit's route.
    pub from: Option<CudnnInstallMethod>,
    pub file: Option<FileLocation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum CudnnInstallMethod {
    #[strum(to_string = "nvidia", serialize = "apt")]
    Nvidia,
    #[strum(to_string = "wheels", serialize = "wheel")]
    Wheels,
    Redist,
    LocalDeb,
    Base,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestedFramework {
    pub version: VersionSpecifiers,
    /// torch's `cu126`, or `local` for a jax that uses the image's own CUDA.
    pub variant: Option<String>,
    pub extras: Vec<String>,
    pub from_base: bool,
}

#[derive(Clone, Debug)]
pub struct OwnCheck {
    pub name: String,
    pub run: String,
    pub gpus: usize,
    pub timeout: Duration,
}

impl Recipe {
    /// Reads a recipe with what it extends and includes, then applies `--set` overrides.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::the_one(Self::load_all(path, overrides, &[])?, path, |_| "remove its `matrix`".into())
    }

    /// Reads a recipe that stands alone, such as the one in an image. It opens no file.
    pub fn from_text(name: &str, text: &str) -> Result<Self> {
        let source = Arc::new(Source { name: name.into(), text: text.into() });
        parse::recipe(load::standalone(&source)?, ImageName::of_file(Path::new(name)))
    }

    /// This recipe with `KEY=VALUE` overrides.
    pub fn with(&self, overrides: &[String]) -> Result<Self> {
        parse::recipe(overrides::apply(self.tree.clone(), overrides)?, self.name.clone())
    }

    /// The whole recipe as one file. Paths stay as they were written, so it tells nothing of this machine.
    pub fn to_yaml(&self) -> String {
        serde_saphyr::to_string(&self.tree).expect("text, lists and maps are always YAML")
    }

    /// Where a key such as `cuda.from` or `targets.0` is written, if it is.
    pub fn place(&self, key: &str) -> Option<Span> {
        self.tree.find(key).map(|node| node.place.clone())
    }

    pub fn entry_name(&self) -> Option<&str> {
        self.entry.as_ref().map(|entry| entry.name.as_str())
    }

    /// The wheel platform of this recipe's image with the given Python.
    pub fn platform(&self, python: &PythonVersion) -> Platform {
        Platform { python: python.clone(), arch: self.arch, glibc: self.os.glibc.clone() }
    }

    pub fn wants_python(&self) -> bool {
        self.python.is_some() || !self.frameworks.is_empty() || !self.pip.is_empty() || !self.extensions.is_empty()
    }

    /// Only a bootstrapped base can lack `useradd`.
    pub fn needs_useradd(&self) -> bool {
        self.base == Base::Bootstrap && self.image.user.as_ref().and_then(Account::named_user).is_some()
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Ident> {
        self.steps.iter().flat_map(|step| if let Step::Run { secrets, .. } = step { &secrets[..] } else { &[] })
    }

    pub fn compiles(&self) -> bool {
        self.extensions.iter().any(Extension::needs_compiling)
    }

    pub fn cards(&self) -> impl Iterator<Item = &Gpu> {
        self.targets.iter().filter_map(|target| target.gpu.as_ref())
    }

    pub fn wants_compat(&self) -> bool {
        self.cuda.compat || self.apt.iter().any(|package| package.name.starts_with("cuda-compat"))
    }

    /// The lines of `pip` as they are written, frameworks included.
    pub fn pip_lines(&self) -> Vec<&str> {
        self.tree.items_of("pip").iter().filter_map(|item| item.get("name").unwrap_or(item).text().ok()).collect()
    }

    /// One of [`Self::pip_lines`] with its keys, if it has any.
    pub fn pip_item(&self, line: &str) -> serde_json::Value {
        let is_it = |item: &&Node| item.get("name").is_some_and(|name| name.text().ok() == Some(line));
        self.tree.items_of("pip").iter().find(is_it).map_or(line.into(), |item| serde_json::json!(item))
    }

    /// The image to start from, unless it is bootstrapped.
    pub fn base_image(&self) -> Option<ImageRef> {
        match &self.base {
            Base::Official => Some(ImageRef::known(self.os.official_image())),
            Base::Bootstrap => None,
            Base::Image(image) => Some(image.clone()),
        }
    }
}
