//! Breaks a setup down into keys, each of which a mix can take from either setup on its own.
//!
//! The test command passes in the good setup and fails in the bad one. A mix is the good setup with
//! some values taken from the bad one. A recipe is the YAML file that describes an image, and its
//! lock pins the version of every package. A stage is a separate image that steps copy files from.
//! An extension is a Python package that is compiled from source. A lock's stack has the versions
//! of CUDA and the other main components. A `blob` is a file's hash and size.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::formats::deb::Origin;
use crate::model::facts::Framework;
use crate::model::{Sha256, join_words};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{Deb, Lock, Wheel, stage_fingerprint};
use crate::recipe::{Extension, Recipe};

/// The good or the bad setup: a recipe, and a lock that matches it.
pub struct BisectSide {
    pub recipe: Recipe,
    pub lock: Lock,
}

/// A piece of a setup that can be changed on its own.
///
/// The variants are in the order of the image's layers, so that neighbouring mixes share as many
/// layers as possible.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BisectKey {
    /// The operating system, the architecture and the base image, which can only change together.
    Os,
    /// The GPUs and drivers that the image must run on.
    Targets,
    /// The GPU architectures to compile for.
    Archs,
    Gcc,
    Cuda,
    /// How much of the CUDA toolkit is installed, such as `runtime` or `devel`.
    Profile,
    /// Whether CUDA's static libraries are kept.
    Static,
    /// NVIDIA's forward compatibility package for older drivers.
    Compat,
    Tools,
    Cudnn,
    Nccl,
    Tensorrt,
    AptSources,
    Apt(String),
    Python,
    /// conda's channels, their priority and `exclude-newer`.
    CondaSettings,
    Conda(String),
    /// The value of `python.resolve`.
    Resolution,
    Pip(String),
    Variable(String),
    Stages,
    /// The image settings, such as the working directory.
    Image,
    /// A position in the aligned list of both setups' steps.
    Step(usize),
}

impl fmt::Display for BisectKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Apt(name) => write!(f, "apt.{name}"),
            Self::CondaSettings => f.write_str("conda"),
            Self::Conda(name) => write!(f, "conda.{name}"),
            Self::Pip(name) => write!(f, "pip.{name}"),
            Self::Variable(name) => write!(f, "env.{name}"),
            Self::AptSources => f.write_str("apt-sources"),
            Self::Step(_) => f.write_str("step"),
            Self::Os => f.write_str("os"),
            Self::Targets => f.write_str("targets"),
            Self::Archs => f.write_str("archs"),
            Self::Gcc => f.write_str("gcc"),
            Self::Cuda => f.write_str("cuda"),
            Self::Profile => f.write_str("cuda.profile"),
            Self::Static => f.write_str("cuda.static"),
            Self::Compat => f.write_str("cuda.compat"),
            Self::Tools => f.write_str("cuda.tools"),
            Self::Cudnn => f.write_str("cudnn"),
            Self::Nccl => f.write_str("nccl"),
            Self::Tensorrt => f.write_str("tensorrt"),
            Self::Python => f.write_str("python"),
            Self::Resolution => f.write_str("python.resolve"),
            Self::Stages => f.write_str("stages"),
            Self::Image => f.write_str("image"),
        }
    }
}

impl BisectKey {
    /// Returns the key of a Python package. All the packages of one framework share a key.
    pub fn for_project(name: &str) -> Self {
        Self::Pip(
            Framework::of_project(name)
                .map_or_else(|| name.to_owned(), |framework| framework.to_string()),
        )
    }

    /// Returns the key that decides the versions in a layer, if a single key does.
    pub fn for_layer(layer: &str) -> Option<Self> {
        match layer {
            "cudnn" => Some(Self::Cudnn),
            "nccl" => Some(Self::Nccl),
            "tensorrt" => Some(Self::Tensorrt),
            "python" => Some(Self::Python),
            "samples" => Some(Self::Cuda),
            _ if layer.starts_with("cuda-") => Some(Self::Cuda),
            _ => None,
        }
    }

    /// Returns the key of a conda package. Python has one key, wherever it comes from.
    pub fn for_conda(name: &str) -> Self {
        match name {
            "python" | "python_abi" | "libpython" => Self::Python,
            _ => Self::Conda(name.into()),
        }
    }

    pub fn for_wheel(wheel: &Wheel) -> Self {
        Self::for_layer(&wheel.layer).unwrap_or_else(|| Self::for_project(wheel.name.as_ref()))
    }

    /// Returns the key of a deb. The debs of one source package depend on each other's exact
    /// versions, so they share a key, which is the name of their directory in the archive.
    pub fn for_deb(deb: &Deb) -> Self {
        // For example, `pool/main/g/glibc/libc6_2.39_amd64.deb` has the key `apt.glibc`.
        let key = if is_from_distro(deb) {
            deb.path
                .as_str()
                .rsplit('/')
                .nth(1)
                .map(|source| Self::Apt(source.into()))
        } else {
            Self::for_layer(&deb.layer)
        };
        key.unwrap_or_else(|| Self::Apt(deb.name.to_string()))
    }
}

pub fn is_from_distro(deb: &Deb) -> bool {
    matches!(
        deb.source,
        Origin::Ubuntu | Origin::Debian | Origin::DebianSecurity
    )
}

/// Describes how an extension is compiled.
fn describe_extension(extension: &Extension) -> String {
    let mut text = format!("{extension} compiled");
    if !extension.uses_build_isolation {
        text += " without isolation";
    }
    for (name, value) in &extension.env {
        text += &format!(" {name}={value}");
    }
    text
}

/// The values that one setup has for a key.
#[derive(Clone, Debug, Default)]
pub struct KeyValues {
    /// The values in the recipe.
    pub requested: BTreeSet<String>,
    /// The versions or hashes in the lock.
    pub locked: BTreeSet<String>,
}

impl BisectSide {
    /// Returns the values of every key except the steps.
    pub fn values(&self) -> BTreeMap<BisectKey, KeyValues> {
        let mut values = BTreeMap::<_, KeyValues>::new();
        for (key, text) in self
            .requested_settings()
            .into_iter()
            .chain(self.requested_items())
        {
            values.entry(key).or_default().requested.insert(text);
        }
        for (key, text) in self.locked_values() {
            values.entry(key).or_default().locked.insert(text);
        }
        values
    }

    /// Lists the recipe's keys that have a single value, as written in the lock's `[asked]` table,
    /// which records what the recipe requested.
    fn requested_settings(&self) -> Vec<(BisectKey, String)> {
        let lock_input = |names: &[&str]| {
            let words: Vec<_> = names
                .iter()
                .filter_map(|name| self.lock.asked.get(*name))
                .flatten()
                .cloned()
                .collect();
            (!words.is_empty()).then(|| words.join(", "))
        };
        let settings = [
            (BisectKey::Os, lock_input(&["os", "arch", "base"])),
            (BisectKey::Targets, lock_input(&["targets"])),
            (BisectKey::Archs, lock_input(&["archs"])),
            (BisectKey::Gcc, lock_input(&["gcc"])),
            (BisectKey::Cuda, lock_input(&["cuda"])),
            (BisectKey::Profile, lock_input(&["profile"])),
            (
                BisectKey::Static,
                self.recipe.cuda.keep_static.then(|| "true".into()),
            ),
            (BisectKey::Compat, lock_input(&["compat"])),
            (BisectKey::Tools, lock_input(&["tools"])),
            (BisectKey::Cudnn, lock_input(&["cudnn"])),
            (BisectKey::Nccl, lock_input(&["nccl"])),
            (BisectKey::Tensorrt, lock_input(&["tensorrt"])),
            (BisectKey::AptSources, lock_input(&["apt-sources"])),
            (BisectKey::Python, lock_input(&["python"])),
        ];
        settings
            .into_iter()
            .filter_map(|(key, text)| Some((key, text?)))
            .collect()
    }

    /// Lists the recipe's packages, stages, image settings and variables.
    fn requested_items(&self) -> Vec<(BisectKey, String)> {
        let recipe = &self.recipe;
        let mut items = Vec::new();
        for package in &recipe.apt {
            items.push((BisectKey::Apt(package.name.clone()), package.to_string()));
        }

        if let Some(conda) = &recipe.conda {
            for spec in conda.specs() {
                items.push((BisectKey::for_conda(spec.name()), spec.to_string()));
            }
            let channels = join_words(&conda.channels, "and");
            let mut settings = format!("{channels}, {}", conda.priority);
            settings.extend(conda.exclude_newer.map(|time| format!(", before {time}")));
            items.push((BisectKey::CondaSettings, settings));
        }

        for name in recipe.frameworks.keys().map(Framework::to_string) {
            // In the lock, each framework's line starts with its name.
            let mut lines = self.lock.asked.get("frameworks").into_iter().flatten();
            if let Some(line) = lines.find(|line| line.starts_with(&name)) {
                items.push((BisectKey::Pip(name), line.clone()));
            }
        }
        for line in recipe.pip.iter().chain(&recipe.constraints) {
            items.push((BisectKey::for_project(line.name.as_ref()), line.to_string()));
        }
        for line in &recipe.overrides {
            items.push((
                BisectKey::for_project(line.name.as_ref()),
                format!("override {line}"),
            ));
        }
        if recipe.resolution != Default::default() {
            items.push((BisectKey::Resolution, recipe.resolution.to_string()));
        }
        for name in &recipe.install_last {
            let key = BisectKey::for_project(name.as_ref());
            items.push((key, "installed last".into()));
        }
        for (name, index) in &recipe.indexes {
            items.push((
                BisectKey::for_project(name.as_ref()),
                format!("from {index}"),
            ));
        }
        for extension in &recipe.extensions {
            items.push((
                BisectKey::for_project(extension.name.as_ref()),
                describe_extension(extension),
            ));
        }

        for stage in &recipe.stages {
            items.push((BisectKey::Stages, stage_fingerprint(stage)));
        }
        for line in recipe.image.description_lines() {
            items.push((BisectKey::Image, line));
        }
        for (name, value) in &recipe.env {
            items.push((BisectKey::Variable(name.clone()), value.to_string()));
        }
        items
    }

    /// Lists the lock's versions, and a short hash for whatever has no version.
    fn locked_values(&self) -> Vec<(BisectKey, String)> {
        let lock = &self.lock;
        let stack = &lock.stack;
        let mut values = Vec::new();
        if let Some(base) = &lock.base {
            values.push((BisectKey::Os, Sha256::of(base.layers.concat()).short()));
        }

        for version in &stack.cuda {
            values.push((BisectKey::Cuda, version.to_string()));
        }
        if let Some(version) = &stack.nccl {
            values.push((BisectKey::Nccl, version.to_string()));
        }
        if let Some(version) = &stack.tensorrt {
            values.push((BisectKey::Tensorrt, version.to_string()));
        }
        if let Some(version) = &stack.python {
            values.push((BisectKey::Python, version.to_string()));
        }
        if let Some(version) = &stack.cudnn {
            // A shared cuDNN comes from a Python wheel. That wheel has its own key, so its version
            // is not repeated here.
            let text = if stack.cudnn_shared {
                "its wheel".into()
            } else {
                version.to_string()
            };
            values.push((BisectKey::Cudnn, text));
        }

        for extension in &lock.extensions {
            values.push((
                BisectKey::for_project(extension.name.as_ref()),
                extension.blob.sha256.short(),
            ));
        }
        for package in lock.conda.iter().flat_map(|conda| &conda.packages) {
            let version = format!("{}={}", package.version, package.build);
            match BisectKey::for_conda(package.name.as_str()) {
                BisectKey::Python if package.name.as_str() != "python" => {}
                key => values.push((key, version)),
            }
        }
        for deb in lock.installed_debs() {
            if let key @ BisectKey::Apt(_) = BisectKey::for_deb(deb) {
                values.push((key, deb.version.to_string()));
            }
        }
        for wheel in lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER) {
            values.push((BisectKey::for_wheel(wheel), wheel.version.to_string()));
        }
        // A file without a source is one that the user supplied.
        for file in lock.files.iter().filter(|file| file.publisher.is_none()) {
            if let Some(key) = BisectKey::for_layer(&file.layer) {
                values.push((key, file.blob.sha256.short()));
            }
        }
        values
    }
}
