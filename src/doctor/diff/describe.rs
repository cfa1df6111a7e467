//! Converts a report, an image, a lock or a recipe into a common map of properties and values.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use pep440_rs::VersionSpecifiers;
use pep508_rs::VersionOrUrl;

use super::{DiffProperty, DiffValue};
use crate::doctor::observe::ObservedSetup;
use crate::formats::installed::InstalledPackages;
use crate::model::version::{VersionKind, VersionReq};
use crate::model::{CacheKey, Sha256, credentials};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{self, Lock, LockInputs};
use crate::recipe::{EnvSegment, Recipe};

/// Where a description comes from. This decides whether a missing property is absent or merely not
/// stated.
#[derive(Clone, Copy, Debug, PartialEq)]
enum DescriptionSource {
    PastedText,
    Capture,
    /// A capture of an image, together with all of the image's debs and variables.
    Image,
    Recipe,
    Lock,
    /// A recipe together with its up-to-date lock.
    LockedRecipe,
}

/// One side of a comparison.
#[derive(Debug)]
pub struct SetupDescription {
    pub(super) values: BTreeMap<DiffProperty, DiffValue>,
    source: DescriptionSource,
    /// The properties that are known from the image itself and do not appear in its capture.
    image_only: BTreeSet<DiffProperty>,
    /// A hash of the image's layers, if this describes an image.
    pub(super) layers: Option<String>,
}

/// Returns the value of a variable. A credential is replaced by its hash, so that it is never
/// printed.
fn variable_value(name: &str, value: &str) -> DiffValue {
    DiffValue::Text(if credentials::is_secret_variable(name, value) {
        credentials::redacted(value)
    } else {
        value.into()
    })
}

impl SetupDescription {
    fn new(source: DescriptionSource) -> Self {
        Self {
            values: BTreeMap::new(),
            source,
            image_only: BTreeSet::new(),
            layers: None,
        }
    }

    fn set(&mut self, name: DiffProperty, value: impl Into<Option<DiffValue>>) {
        if let Some(value) = value.into() {
            self.values.insert(name, value);
        }
    }

    /// Records the hash of the files that the recipe copies into the image.
    pub fn set_copied_files(&mut self, hash: CacheKey) {
        self.set(
            DiffProperty::Key("copied-files"),
            DiffValue::Text(hash.short()),
        );
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub(super) fn has_recipe(&self) -> bool {
        matches!(
            self.source,
            DescriptionSource::Recipe | DescriptionSource::LockedRecipe
        )
    }

    /// Returns whether this side would list the property if it had it. If so, its absence here is a
    /// difference from `other`.
    pub(super) fn would_list(&self, name: &DiffProperty, other: &Self) -> bool {
        use DescriptionSource::{Capture, Image, Lock, LockedRecipe, Recipe};
        if let Some(answer) = self.would_list_for_image(name, other) {
            return answer;
        }
        let [own_source, other_source] = [self.source, other.source]
            .map(|source| if source == Image { Capture } else { source });
        let both =
            |any: &[DescriptionSource]| any.contains(&own_source) && any.contains(&other_source);
        match name {
            DiffProperty::Driver
            | DiffProperty::Gpu
            | DiffProperty::Kernel
            | DiffProperty::Glibc
            | DiffProperty::Os
            | DiffProperty::Arch
            | DiffProperty::TorchCuda => false,
            // Every virtual environment starts with these, and no lock lists them.
            DiffProperty::Pip(name) if ["pip", "setuptools"].contains(&name.as_str()) => {
                own_source == other_source && both(&[Capture, Recipe])
            }
            DiffProperty::Pip(_) => both(&[Capture, Lock, LockedRecipe]) || both(&[Recipe]),
            DiffProperty::Deb(_) | DiffProperty::Gcc | DiffProperty::Python => {
                both(&[Capture]) || both(&[Lock, LockedRecipe]) || both(&[Recipe])
            }
            DiffProperty::Variable(_)
            | DiffProperty::Step(_)
            | DiffProperty::Key("cuda.static" | "image" | "stages" | "secrets") => {
                both(&[Capture]) || both(&[Recipe, LockedRecipe])
            }
            DiffProperty::Key(
                "base-layers" | "copied-files" | "tensorrt.locked" | "extensions.locked"
                | "downloads.locked",
            ) => false,
            _ => both(&[Capture]) || both(&[Recipe, Lock, LockedRecipe]),
        }
    }

    /// Answers [`Self::would_list`] for the cases that are special because an image lists more than
    /// a capture does. Returns `None` in all other cases.
    fn would_list_for_image(&self, name: &DiffProperty, other: &Self) -> Option<bool> {
        match (self.source, other.source, name) {
            (
                DescriptionSource::Image,
                DescriptionSource::Image,
                DiffProperty::Deb(_)
                | DiffProperty::Variable(_)
                | DiffProperty::Step(_)
                | DiffProperty::Key(_),
            ) => Some(true),
            (
                DescriptionSource::Image,
                DescriptionSource::Lock | DescriptionSource::LockedRecipe,
                DiffProperty::Deb(_),
            ) => Some(true),
            (_, DescriptionSource::Image, _) if other.image_only.contains(name) => Some(false),
            _ => None,
        }
    }

    /// Describes an image. `recipe` is the recipe that is recorded in it, if cudabox built it.
    pub fn from_image(
        observed: &ObservedSetup,
        image: &ImageConfig,
        installed: &InstalledPackages,
        recipe: Option<&Recipe>,
    ) -> Self {
        let mut description = Self {
            source: DescriptionSource::Image,
            ..Self::from_report(observed, true)
        };
        description.layers = Some(Sha256::of(image.layers.concat()).short());

        let mut from_image = Self::new(DescriptionSource::Image);
        if let Some(recipe) = recipe {
            from_image.set_recipe_settings(recipe);
        }
        for (name, value) in image.env.iter().filter_map(|line| line.split_once('=')) {
            from_image.set(
                DiffProperty::Variable(name.into()),
                variable_value(name, value),
            );
        }
        for (name, words) in [
            ("image.entrypoint", &image.entrypoint),
            ("image.cmd", &image.cmd),
        ] {
            from_image.set(
                DiffProperty::Key(name),
                DiffValue::list(words.iter().map(DiffValue::text)),
            );
        }
        for (name, text) in [
            ("image.user", &image.user),
            ("image.workdir", &image.workdir),
        ] {
            from_image.set(
                DiffProperty::Key(name),
                text.as_ref()
                    .filter(|text| !text.is_empty())
                    .map(DiffValue::text),
            );
        }
        for (name, version) in installed.debs() {
            from_image.set(DiffProperty::Deb(name.into()), DiffValue::text(version));
        }

        // An image records only the names of its stages.
        from_image.values.remove(&DiffProperty::Key("stages"));
        for (name, value) in from_image.values {
            if let Entry::Vacant(entry) = description.values.entry(name.clone()) {
                entry.insert(value);
                description.image_only.insert(name);
            }
        }
        description
    }

    /// Describes a report. A complete capture lists everything that it finds, while pasted text has
    /// only what its author chose to include.
    pub fn from_report(observed: &ObservedSetup, is_capture: bool) -> Self {
        let mut description = Self::new(if is_capture {
            DescriptionSource::Capture
        } else {
            DescriptionSource::PastedText
        });
        description.set(
            DiffProperty::Driver,
            observed.driver.as_ref().map(DiffValue::partial),
        );
        let mut gpus: Vec<_> = observed.gpus.iter().map(|gpu| &gpu.name).collect();
        if gpus.is_empty() {
            gpus.extend(&observed.gpu_names);
        }
        gpus.sort();
        description.set(
            DiffProperty::Gpu,
            DiffValue::list(gpus.into_iter().map(DiffValue::text)),
        );
        description.set_toolkits(
            observed
                .toolkits
                .iter()
                .map(|toolkit| DiffValue::partial(&toolkit.version)),
        );
        description.set(
            DiffProperty::Gcc,
            observed.gcc.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Cudnn,
            observed.cudnn.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Nccl,
            observed.nccl.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Python,
            observed.python.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Os,
            observed.os.as_ref().map(|os| DiffValue::Text(os.id())),
        );
        description.set(DiffProperty::Arch, observed.arch.map(DiffValue::text));
        description.set(
            DiffProperty::TorchCuda,
            observed.torch_cuda.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Kernel,
            observed.kernel.as_ref().map(DiffValue::text),
        );
        description.set(
            DiffProperty::Glibc,
            observed.glibc.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::LoaderFolders,
            DiffValue::list(observed.loader_folders.iter().map(DiffValue::text)),
        );

        for (name, package) in &observed.python_packages {
            let version = package
                .version
                .parse()
                .map_or_else(|_| DiffValue::text(&package.version), DiffValue::Release);
            description.set(DiffProperty::Pip(name.clone()), version);
        }
        for (name, version) in &observed.debs {
            description.set(DiffProperty::Deb(name.clone()), DiffValue::text(version));
        }
        for (name, value) in &observed.env {
            description.set(DiffProperty::Variable(name.clone()), DiffValue::text(value));
        }
        description
    }

    /// Describes a lock. Variables and steps are not in a lock, so they come from `recipe`.
    pub fn from_lock(lock: &Lock, recipe: Option<&Recipe>) -> Self {
        let mut description = Self::from_inputs(
            &lock.asked,
            if recipe.is_some() {
                DescriptionSource::LockedRecipe
            } else {
                DescriptionSource::Lock
            },
        );
        let stack = &lock.stack;
        description.set_toolkits(stack.cuda.iter().map(DiffValue::partial));
        description.set(DiffProperty::Gcc, stack.gcc.first().map(DiffValue::partial));
        description.set(
            DiffProperty::Cudnn,
            stack.cudnn.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Nccl,
            stack.nccl.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Python,
            stack.python.as_ref().map(DiffValue::partial),
        );

        let layers = lock
            .base
            .as_ref()
            .map(|base| Sha256::of(base.layers.concat()).short());
        description.set(
            DiffProperty::Key("base-layers"),
            layers.map(DiffValue::Text),
        );
        description.set(
            DiffProperty::Key("tensorrt.locked"),
            stack.tensorrt.as_ref().map(DiffValue::partial),
        );
        let sources = lock.extensions.iter().map(|extension| {
            DiffValue::Text(format!(
                "{} ({})",
                extension.file,
                extension.blob.sha256.short()
            ))
        });
        description.set(
            DiffProperty::Key("extensions.locked"),
            DiffValue::list(sources),
        );
        let downloads = lock.downloads.iter().map(|download| {
            DiffValue::Text(format!(
                "{} ({})",
                download.url,
                download.blob.sha256.short()
            ))
        });
        description.set(
            DiffProperty::Key("downloads.locked"),
            DiffValue::list(downloads),
        );

        for wheel in lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER) {
            description.set(
                DiffProperty::Pip(wheel.name.to_string()),
                DiffValue::Release(wheel.version.clone()),
            );
        }
        for deb in &lock.debs {
            description.set(
                DiffProperty::Deb(deb.name.to_string()),
                DiffValue::text(&deb.version),
            );
        }
        if let Some(recipe) = recipe {
            description.set_recipe_settings(recipe);
        }
        description
    }

    /// Describes a recipe as it is written. Without a lock, a version such as `latest` is unknown.
    pub fn from_recipe(recipe: &Recipe) -> Self {
        fn wanted<K: VersionKind>(wanted: &VersionReq<K>) -> DiffValue {
            wanted.version().map_or(DiffValue::Any, DiffValue::partial)
        }
        let range = |range: &VersionSpecifiers| {
            if range.is_empty() {
                DiffValue::Any
            } else {
                DiffValue::Range(range.clone())
            }
        };
        let mut description =
            Self::from_inputs(&lock::lock_inputs(recipe), DescriptionSource::Recipe);
        description.set_toolkits(
            recipe
                .cuda
                .toolkits
                .iter()
                .map(|toolkit| wanted(&toolkit.version)),
        );
        description.set(
            DiffProperty::Gcc,
            recipe.gcc.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Cudnn,
            recipe.cudnn.as_ref().map(|cudnn| wanted(&cudnn.version)),
        );
        description.set(DiffProperty::Nccl, recipe.nccl.as_ref().map(wanted));
        description.set(
            DiffProperty::Python,
            recipe.python.as_ref().map(DiffValue::partial),
        );

        for (framework, wanted) in &recipe.frameworks {
            description.set(
                DiffProperty::Pip(framework.to_string()),
                range(&wanted.version),
            );
        }
        for line in &recipe.pip {
            let value = match &line.version_or_url {
                Some(VersionOrUrl::VersionSpecifier(specifiers)) => range(specifiers),
                _ => DiffValue::Any,
            };
            description.set(DiffProperty::Pip(line.name.to_string()), value);
        }
        for package in &recipe.apt {
            description.set(
                DiffProperty::Deb(package.name.clone()),
                package
                    .version
                    .as_ref()
                    .map_or(DiffValue::Any, DiffValue::text),
            );
        }
        description.set_recipe_settings(recipe);
        description
    }

    /// Describes the recipe keys that are inputs of a lock.
    fn from_inputs(inputs: &LockInputs, source: DescriptionSource) -> Self {
        let mut description = Self::new(source);
        let lines = |key: &str| inputs.get(key).into_iter().flatten();
        description.set(DiffProperty::Os, lines("os").next().map(DiffValue::text));
        description.set(
            DiffProperty::Arch,
            lines("arch").next().map(DiffValue::text),
        );
        let stack_keys = [
            "base",
            "cuda.profile",
            "cuda.compat",
            "cuda.tools",
            "targets",
            "archs",
            "tensorrt",
        ];
        for name in stack_keys.into_iter().chain([
            "apt-sources",
            "constraints",
            "overrides",
            "indexes",
            "extensions",
        ]) {
            description.set(
                DiffProperty::Key(name),
                DiffValue::list(lines(name.trim_start_matches("cuda.")).map(DiffValue::text)),
            );
        }
        for (name, key) in [("cuda.from", "cuda"), ("cudnn.from", "cudnn")] {
            let install_methods =
                lines(key).filter_map(|line| Some(DiffValue::text(line.split_once(" from ")?.1)));
            description.set(DiffProperty::Key(name), DiffValue::list(install_methods));
        }
        let variants =
            lines("frameworks").filter_map(|line| Some(DiffValue::text(line.split_once(' ')?.1)));
        description.set(
            DiffProperty::Key("cuda-variants"),
            DiffValue::list(variants),
        );
        description
    }

    /// Records the first version as the default CUDA toolkit, and the rest as other toolkits.
    fn set_toolkits(&mut self, versions: impl IntoIterator<Item = DiffValue>) {
        let mut versions = versions.into_iter();
        self.set(DiffProperty::Cuda, versions.next());
        let mut other_values: Vec<_> = versions.collect();
        other_values.sort_by_key(DiffValue::to_string);
        self.set(DiffProperty::OtherCuda, DiffValue::list(other_values));
    }

    /// Records the parts of a recipe that a lock does not cover, such as variables and steps.
    fn set_recipe_settings(&mut self, recipe: &Recipe) {
        self.set(
            DiffProperty::Key("cuda.static"),
            recipe.cuda.keep_static.then(|| DiffValue::text(true)),
        );
        self.set(
            DiffProperty::Key("image"),
            DiffValue::list(recipe.image.lines().into_iter().map(DiffValue::Text)),
        );
        self.set(
            DiffProperty::Key("stages"),
            DiffValue::list(
                recipe
                    .stages
                    .iter()
                    .map(lock::stage_fingerprint)
                    .map(DiffValue::Text),
            ),
        );
        self.set(
            DiffProperty::Key("secrets"),
            DiffValue::list(recipe.secrets().map(DiffValue::text)),
        );
        for (name, value) in &recipe.env {
            let text = |piece: &EnvSegment| {
                if let EnvSegment::Text(text) = piece {
                    Some(text.clone())
                } else {
                    None
                }
            };
            let literal: Option<String> = value.0.iter().map(text).collect();
            self.set(
                DiffProperty::Variable(name.clone()),
                literal.map_or(DiffValue::Template(value.to_string()), |text| {
                    variable_value(name, &text)
                }),
            );
        }
        for (at, step) in recipe.steps.iter().enumerate() {
            let text = step.to_string();
            let shown = if credentials::find_in_text(&text).is_some() {
                credentials::redacted(&text)
            } else {
                text
            };
            self.set(DiffProperty::Step(at + 1), DiffValue::Text(shown));
        }
    }
}

/// The parts of a Docker image's configuration that `diff` compares.
pub struct ImageConfig {
    /// The diff ID of each layer.
    pub layers: Vec<String>,
    /// The variables, each as `NAME=VALUE`.
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}
