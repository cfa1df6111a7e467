//! Defines [`Recipe`], the parsed form of the YAML file that describes an image.
//!
//! A framework is a GPU library for Python whose build cudabox chooses, such as torch or jax. An
//! extension is a Python package that is compiled from source or downloaded from a URL, such as
//! flash-attn. A stage is a separately built image that the main image copies files from. A matrix
//! makes one recipe describe several images, which are its entries.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use pep508_rs::{PackageName, Requirement};

use super::yaml::node::Node;
use super::yaml::{load, overrides};
use super::{
    AptPackage, AptSource, Base, Conda, Cuda, Cudnn, CustomCheck, EnvValue, EvaluationInputs,
    Extension, ExtensionSource, ImageName, ImageSettings, MatrixEntry, PackageFolder,
    PipResolution, RequestedFramework, Stage, Step, Waiver, parse,
};
use crate::formats::wheel::{Platform, Toolchain};
use crate::model::facts::{Arch, CodeArch, Distro, Framework, Gpu};
use crate::model::version::{GccVersion, NcclKind, PythonVersion, TensorrtKind, VersionReq};
use crate::model::{Account, Finding, Ident, ImageRef, Result, SourceText, Span, Target};

/// A parsed recipe, or one entry of a recipe's matrix.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub name: ImageName,
    pub os: &'static Distro,
    /// The CPU architecture.
    pub arch: Arch,
    pub base: Base,
    pub cuda: Cuda,
    pub cudnn: Option<Cudnn>,
    pub nccl: Option<VersionReq<NcclKind>>,
    pub tensorrt: Option<VersionReq<TensorrtKind>>,
    pub gcc: Option<GccVersion>,
    pub python: Option<PythonVersion>,
    /// Whether the image uses the base image's Python instead of installing one.
    pub python_from_base: bool,
    pub frameworks: BTreeMap<Framework, RequestedFramework>,
    /// Whether the image gets what its packages need to compile GPU code at run time.
    pub jit: bool,
    /// The GPUs and drivers that the image must run on.
    pub targets: Vec<Target>,
    /// The GPU architectures to compile for.
    pub archs: Vec<CodeArch>,
    pub apt: Vec<AptPackage>,
    pub apt_sources: Vec<AptSource>,
    /// The conda environment, which also gives the image its Python.
    pub conda: Option<Conda>,
    /// The Python requirements, except those that are in `frameworks` or `extensions`.
    pub pip: Vec<Requirement>,
    /// Version limits that apply to a package only if something else requires it.
    pub constraints: Vec<Requirement>,
    /// Requirements that replace every other requirement on the same package.
    pub overrides: Vec<Requirement>,
    pub resolution: PipResolution,
    /// The Python packages that are installed after the others, in this order, so that their files
    /// replace any that have the same path.
    pub install_last: Vec<PackageName>,
    /// The index name of each package that does not come from the default index.
    pub indexes: BTreeMap<PackageName, Ident>,
    pub extensions: Vec<Extension>,
    pub env: Vec<(String, EnvValue)>,
    pub steps: Vec<Step>,
    pub stages: Vec<Stage>,
    pub image: ImageSettings,
    pub checks: Vec<CustomCheck>,
    pub waivers: Vec<Waiver>,
    /// This recipe with the dependency groups that `run`, `shell` and `task` add, if there are any.
    pub work: Option<Box<Recipe>>,
    /// Warnings about the files that the recipe refers to.
    pub notes: Vec<Finding>,
    /// What was used to interpret the YAML, such as the defaults from the base image.
    pub evaluation: EvaluationInputs,
    /// Whether the recipe has an up-to-date lock file. The locked versions then take precedence
    /// over cudabox's compatibility rules.
    pub is_locked: bool,
    /// The matrix entry that this recipe was made from, if its file has a matrix.
    pub entry: Option<MatrixEntry>,
    /// Whether `--as-is` was passed, which turns compatibility errors into warnings.
    pub as_is: bool,
    /// The YAML tree, which is kept to underline keys in errors and to try out fixes.
    pub(super) tree: Node,
}

impl Recipe {
    /// Reads a recipe with what it extends and includes, then applies `--set` overrides.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::require_single(Self::load_all(path, overrides, &[])?, path, |_| {
            "remove its `matrix`".into()
        })
    }

    /// Parses a self-contained recipe, such as the one recorded in an image, without opening any
    /// file. `name` is the file name that errors show.
    pub fn from_text(name: &str, text: &str) -> Result<Self> {
        let source = Arc::new(SourceText {
            name: name.into(),
            text: text.into(),
        });
        let mut recipe = parse::parse_recipe(
            load::parse_standalone(&source)?,
            ImageName::from_recipe_path(Path::new(name)),
        )?;
        // The text may come from an image, whose paths must not be read on this machine.
        let stages = recipe.stages.iter_mut().map(|stage| &mut stage.recipe);
        stages
            .flat_map(Self::package_folders_mut)
            .for_each(|folder| folder.source = None);
        recipe
            .package_folders_mut()
            .for_each(|folder| folder.source = None);
        Ok(recipe)
    }

    /// Returns the packages that are built from local folders.
    pub fn local_packages(&self) -> impl Iterator<Item = &Extension> {
        self.extensions
            .iter()
            .filter(|extension| extension.folder().is_some())
    }

    /// Returns the folders of [`Self::local_packages`], for editing.
    pub fn package_folders_mut(&mut self) -> impl Iterator<Item = &mut PackageFolder> {
        self.extensions
            .iter_mut()
            .filter_map(|extension| match &mut extension.source {
                ExtensionSource::Folder(folder) => Some(folder),
                _ => None,
            })
    }

    /// Returns the recipe whose Python packages `run`, `shell` and `task` get.
    pub fn with_groups(&self) -> &Self {
        self.work.as_deref().unwrap_or(self)
    }

    /// Returns this recipe with `KEY=VALUE` overrides applied.
    pub fn with_overrides(&self, overrides: &[String]) -> Result<Self> {
        parse::parse_recipe(
            overrides::apply(self.tree.clone(), overrides)?,
            self.name.clone(),
        )
    }

    /// Returns the whole recipe as one YAML file. Paths stay as they were written, so the text
    /// reveals nothing about this machine.
    pub fn to_yaml(&self) -> String {
        serde_saphyr::to_string(&self.tree).expect("text, lists and maps are always YAML")
    }

    /// Returns the span of a key such as `cuda.from` or `targets.0`, if the recipe has that key.
    pub fn span_of(&self, key: &str) -> Option<Span> {
        self.tree.find(key).map(|node| node.span.clone())
    }

    pub fn entry_name(&self) -> Option<&str> {
        self.entry.as_ref().map(|entry| entry.name.as_str())
    }

    /// Returns the wheel platform of this recipe's image with the given Python.
    pub fn platform(&self, python: &PythonVersion) -> Platform {
        Platform {
            python: python.clone(),
            arch: self.arch,
            glibc: self.os.glibc.clone(),
        }
    }

    pub fn wants_python(&self) -> bool {
        let has_conda_framework = |conda: &Conda| !conda.frameworks().is_empty();
        self.python.is_some()
            || self.has_python_packages()
            || self.conda.as_ref().is_some_and(has_conda_framework)
    }

    /// Returns whether anything is installed from a Python index or built from source.
    pub fn has_python_packages(&self) -> bool {
        !self.frameworks.is_empty() || !self.pip.is_empty() || !self.extensions.is_empty()
    }

    /// Returns whether `useradd` must be installed to create the image's user. Only a bootstrapped
    /// base can lack it.
    pub fn needs_useradd(&self) -> bool {
        self.base == Base::Bootstrap
            && self
                .image
                .user
                .as_ref()
                .and_then(Account::named_user)
                .is_some()
    }

    /// Returns the names of the secrets that the `run` steps use.
    pub fn secrets(&self) -> impl Iterator<Item = &Ident> {
        self.steps.iter().flat_map(|step| match step {
            Step::Run { secrets, .. } => secrets.as_slice(),
            _ => &[],
        })
    }

    /// Returns the most demanding toolchain that any extension needs.
    pub fn toolchain(&self) -> Toolchain {
        self.extensions
            .iter()
            // Only locking shows whether an item with `wheels` has to be compiled.
            .filter(|extension| extension.wheels.is_none())
            .map(Extension::toolchain)
            .max()
            .unwrap_or_default()
    }

    /// Returns the GPUs that are listed under `targets`.
    pub fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.targets.iter().filter_map(|target| target.gpu.as_ref())
    }

    /// Returns whether the recipe asks for NVIDIA's forward-compatibility libraries.
    pub fn wants_cuda_compat(&self) -> bool {
        self.cuda.compat
            || self
                .apt
                .iter()
                .any(|package| package.name.starts_with("cuda-compat"))
    }

    /// Returns the requirements under `pip` as they are written, frameworks included.
    pub fn pip_lines(&self) -> Vec<&str> {
        self.tree
            .items_of("pip")
            .iter()
            .filter_map(|item| item.get("name").unwrap_or(item).text().ok())
            .collect()
    }

    /// Returns the item of `pip` whose requirement is `line`. The result is a JSON object if the
    /// item has options, such as `index`, and otherwise the string `line`.
    pub fn pip_item(&self, line: &str) -> serde_json::Value {
        let has_name = |item: &&Node| {
            item.get("name")
                .is_some_and(|name| name.text().ok() == Some(line))
        };
        self.tree
            .items_of("pip")
            .iter()
            .find(has_name)
            .map_or(line.into(), |item| serde_json::json!(item))
    }

    /// Returns the image to start from. Returns `None` for `base: bootstrap`, which assembles the
    /// root filesystem from packages.
    pub fn base_image(&self) -> Option<ImageRef> {
        match &self.base {
            Base::Official => Some(ImageRef::new_unchecked(self.os.official_image())),
            Base::Bootstrap => None,
            Base::Image(image) => Some(image.clone()),
        }
    }
}
