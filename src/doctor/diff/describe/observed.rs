//! Describes a setup that exists: a machine or an image, as a report or Docker shows it.
//!
//! A setup is the GPUs, driver and software of one machine or image. A capture is the output of
//! cudabox's script that describes a machine or an image. A recipe is the YAML file from which
//! cudabox builds an image.
//!
//! A stage is a helper image that the main image copies files from.

use std::collections::btree_map::Entry;

use super::{DescriptionSource, SetupDescription, variable_value};
use crate::doctor::diff::{DiffProperty, DiffValue};
use crate::doctor::observe::ObservedSetup;
use crate::formats::installed::InstalledPackages;
use crate::model::Sha256;
use crate::recipe::Recipe;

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

impl ImageConfig {
    pub(super) fn layers_hash(&self) -> String {
        Sha256::of(self.layers.concat()).short()
    }
}

impl SetupDescription {
    /// Describes an image. `recipe` is the recipe that is recorded in it, if cudabox built it.
    pub fn from_image(
        observed: &ObservedSetup,
        image: &ImageConfig,
        installed: &InstalledPackages,
        recipe: Option<&Recipe>,
    ) -> Self {
        let mut description = Self {
            source: DescriptionSource::Image,
            // `true`, because `observed` comes from a capture of the image.
            ..Self::from_report(observed, true)
        };
        description.layers = Some(image.layers_hash());

        let mut from_image = Self::new(DescriptionSource::Image);
        if let Some(recipe) = recipe {
            from_image.set_recipe_settings(recipe);
        }
        from_image.set_image_settings(image, installed);

        // An image records only the names of its stages.
        from_image.values.remove(&DiffProperty::Key("stages"));
        for (name, value) in from_image.values {
            if let Entry::Vacant(entry) = description.values.entry(name.clone()) {
                entry.insert(value);
                description.absent_from_capture.insert(name);
            }
        }
        description
    }

    /// Records an image's configuration, its debs and its conda packages.
    pub(super) fn set_image_settings(
        &mut self,
        image: &ImageConfig,
        installed: &InstalledPackages,
    ) {
        for (name, value) in image.env.iter().filter_map(|line| line.split_once('=')) {
            self.set(
                DiffProperty::Variable(name.into()),
                variable_value(name, value),
            );
        }
        for (name, words) in [
            ("image.entrypoint", &image.entrypoint),
            ("image.cmd", &image.cmd),
        ] {
            self.set(
                DiffProperty::Key(name),
                DiffValue::list(words.iter().map(DiffValue::text)),
            );
        }
        for (name, text) in [
            ("image.user", &image.user),
            ("image.workdir", &image.workdir),
        ] {
            self.set(
                DiffProperty::Key(name),
                text.as_ref()
                    .filter(|text| !text.is_empty())
                    .map(DiffValue::text),
            );
        }
        for (name, version) in installed.debs() {
            self.set(DiffProperty::Deb(name.into()), DiffValue::text(version));
        }
        for package in &installed.conda {
            let build = package.build.clone().unwrap_or_default();
            self.set(
                DiffProperty::Conda(package.name.clone()),
                DiffValue::CondaBuild(package.version.clone(), build),
            );
        }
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
        for package in &observed.conda_packages {
            description.set(
                DiffProperty::Conda(package.name.clone()),
                DiffValue::CondaBuild(package.version.clone(), package.build.clone()),
            );
        }
        for (name, version) in &observed.debs {
            description.set(DiffProperty::Deb(name.clone()), DiffValue::text(version));
        }
        for (name, value) in &observed.env {
            description.set(DiffProperty::Variable(name.clone()), DiffValue::text(value));
        }
        description
    }
}
