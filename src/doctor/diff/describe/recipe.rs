//! Describes the setup that a recipe or a lock specifies.
//!
//! A setup is the GPUs, driver and software of one machine or image. A recipe is the YAML file from
//! which cudabox builds an image. A lock is the file that pins the exact versions for a recipe.
//!
//! An extension is a Python package that is built from source. A stage is a helper image that the
//! main image copies files from.

use pep440_rs::VersionSpecifiers;
use pep508_rs::VersionOrUrl;

use super::{DescriptionSource, SetupDescription, variable_value};
use crate::doctor::diff::{DiffProperty, DiffValue};
use crate::model::version::{VersionKind, VersionReq};
use crate::model::{Sha256, credentials};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{self, Lock, LockInputs};
use crate::recipe::{Conda, EnvSegment, Recipe};

impl SetupDescription {
    /// Describes a lock. Environment variables and build steps are not in a lock, so they come from
    /// `recipe`.
    pub fn from_lock(lock: &Lock, recipe: Option<&Recipe>) -> Self {
        let mut description = Self::from_inputs(
            // The recipe's values at the time of locking.
            &lock.asked,
            if recipe.is_some() {
                DescriptionSource::LockedRecipe
            } else {
                DescriptionSource::Lock
            },
        );
        // The stack is the set of versions that were chosen for the recipe.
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
        let sources = lock
            .extensions
            .iter()
            .map(|extension| name_with_hash(extension.file.as_str(), extension.blob.sha256));
        description.set(
            DiffProperty::Key("extensions.locked"),
            DiffValue::list(sources),
        );
        let downloads = lock
            .downloads
            .iter()
            .map(|download| name_with_hash(&download.url, download.blob.sha256));
        description.set(
            DiffProperty::Key("downloads.locked"),
            DiffValue::list(downloads),
        );

        // `VENV_LAYER` has the frameworks and the recipe's `pip` packages.
        for wheel in lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER) {
            description.set(
                DiffProperty::Pip(wheel.name.to_string()),
                DiffValue::Release(wheel.version.clone()),
            );
        }
        for package in lock.conda.iter().flat_map(|conda| &conda.packages) {
            description.set(
                DiffProperty::Conda(package.name.to_string()),
                DiffValue::CondaBuild(package.version.to_string(), package.build.to_string()),
            );
            // A report lists these among Python's packages, wherever they came from.
            for (name, version) in &package.provides {
                description.set(
                    DiffProperty::Pip(name.to_string()),
                    DiffValue::Release(version.clone()),
                );
            }
        }
        for deb in lock.installed_debs() {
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
        fn requested_version<K: VersionKind>(request: &VersionReq<K>) -> DiffValue {
            request.version().map_or(DiffValue::Any, DiffValue::partial)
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
                .map(|toolkit| requested_version(&toolkit.version)),
        );
        description.set(
            DiffProperty::Gcc,
            recipe.gcc.as_ref().map(DiffValue::partial),
        );
        description.set(
            DiffProperty::Cudnn,
            recipe
                .cudnn
                .as_ref()
                .map(|cudnn| requested_version(&cudnn.version)),
        );
        description.set(
            DiffProperty::Nccl,
            recipe.nccl.as_ref().map(requested_version),
        );
        description.set(
            DiffProperty::Python,
            recipe.python.as_ref().map(DiffValue::partial),
        );

        for (framework, request) in &recipe.frameworks {
            description.set(
                DiffProperty::Pip(framework.to_string()),
                range(&request.version),
            );
        }
        for requirement in &recipe.pip {
            let value = match &requirement.version_or_url {
                Some(VersionOrUrl::VersionSpecifier(specifiers)) => range(specifiers),
                _ => DiffValue::Any,
            };
            description.set(DiffProperty::Pip(requirement.name.to_string()), value);
        }
        for spec in recipe.conda.iter().flat_map(Conda::specs) {
            description.set(
                DiffProperty::Conda(spec.name().into()),
                DiffValue::CondaRange(spec.clone().into()),
            );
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
        let keys = [
            "base",
            "cuda.profile",
            "cuda.compat",
            "cuda.tools",
            "targets",
            "archs",
            "tensorrt",
            "apt-sources",
            "constraints",
            "overrides",
            "resolve",
            "install-last",
            "indexes",
            "extensions",
        ];
        for name in keys {
            description.set(
                DiffProperty::Key(name),
                DiffValue::list(lines(name.trim_start_matches("cuda.")).map(DiffValue::text)),
            );
        }
        for (name, key) in [("cuda.from", "cuda"), ("cudnn.from", "cudnn")] {
            // In an input line, the source of the packages follows ` from `.
            let install_methods =
                lines(key).filter_map(|line| Some(DiffValue::text(line.split_once(" from ")?.1)));
            description.set(DiffProperty::Key(name), DiffValue::list(install_methods));
        }
        // A line looks like `torch==2.9.1 cu128`. Everything after the first word is kept.
        let variants =
            lines("frameworks").filter_map(|line| Some(DiffValue::text(line.split_once(' ')?.1)));
        description.set(
            DiffProperty::Key("cuda-variants"),
            DiffValue::list(variants),
        );
        description
    }

    /// Records the parts of a recipe that a lock does not cover, such as variables and steps.
    pub(super) fn set_recipe_settings(&mut self, recipe: &Recipe) {
        self.set(
            DiffProperty::Key("cuda.static"),
            recipe.cuda.keep_static.then(|| DiffValue::text(true)),
        );
        self.set(
            DiffProperty::Key("image"),
            DiffValue::list(
                recipe
                    .image
                    .description_lines()
                    .into_iter()
                    .map(DiffValue::Text),
            ),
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
            let text = |segment: &EnvSegment| {
                if let EnvSegment::Text(text) = segment {
                    Some(text.clone())
                } else {
                    None
                }
            };
            // This is `None` if the value refers to another variable.
            let literal: Option<String> = value.0.iter().map(text).collect();
            self.set(
                DiffProperty::Variable(name.clone()),
                literal.map_or(DiffValue::Template(value.to_string()), |text| {
                    variable_value(name, &text)
                }),
            );
        }
        for (index, step) in recipe.steps.iter().enumerate() {
            let text = step.to_string();
            let shown = if credentials::find_in_text(&text).is_some() {
                credentials::redacted(&text)
            } else {
                text
            };
            self.set(DiffProperty::Step(index + 1), DiffValue::Text(shown));
        }
    }
}

/// Describes a locked file by its name and the first digits of its hash.
fn name_with_hash(name: &str, hash: Sha256) -> DiffValue {
    DiffValue::Text(format!("{name} ({})", hash.short()))
}
