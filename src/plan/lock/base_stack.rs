//! Defines what a lock records about the software in its base image.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. A recipe can
//! use the base image's CUDA, cuDNN, Python or frameworks instead of installing them.

use std::collections::{BTreeMap, BTreeSet};

use pep440_rs::{Version, VersionSpecifier};
use serde::{Deserialize, Serialize};

use super::Lock;
use crate::model::facts::Framework;
use crate::model::version::{CudaVersion, CudnnVersion, PythonVersion, VersionReq};
use crate::model::{Cause, Finding, join_words};
use crate::recipe::{BaseDefaults, Recipe};

/// The versions that a recipe takes from its base.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct BaseStack {
    pub cuda: Option<CudaVersion>,
    pub cudnn: Option<CudnnVersion>,
    pub python: Option<PythonVersion>,
    /// The CUDA version that the base image's torch was built with.
    pub torch_cuda: Option<CudaVersion>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub frameworks: BTreeMap<String, Version>,
    /// The base image's values for the keys that the recipe leaves out.
    pub answers: Option<BaseDefaults>,
    #[serde(default, skip_serializing_if = "BasePins::is_empty")]
    pub pins: BasePins,
}

impl BaseStack {
    /// Returns the recipe with the base image's versions filled in.
    pub fn apply_to(&self, recipe: &Recipe) -> Recipe {
        let mut recipe = recipe.clone();
        if let Some(cuda) = &self.cuda {
            recipe.cuda.toolkits[0].version = VersionReq::Prefix(cuda.clone());
        }
        if let Some((request, version)) = recipe.cudnn.as_mut().zip(self.cudnn.clone()) {
            request.version = VersionReq::Prefix(version);
        }
        recipe.python = self.python.clone().or(recipe.python);
        for (framework, request) in &mut recipe.frameworks {
            let Some(version) = self.frameworks.get(&framework.to_string()) else {
                continue;
            };
            // NVIDIA's own builds have prerelease versions, which cudabox's compatibility tables do
            // not describe.
            let release = (!version.any_prerelease()).then(|| version.clone().without_local());
            request.from_base = true;
            request.version = release
                .map(VersionSpecifier::equals_version)
                .into_iter()
                .collect();
            if *framework == Framework::Torch && !request.version.is_empty() {
                // A variant names torch's CUDA build, such as `cu128` for CUDA 12.8.
                request.variant = self
                    .torch_cuda
                    .as_ref()
                    .map(|cuda| format!("cu{}{}", cuda.major(), cuda.minor()));
            }
        }
        recipe
    }
}

/// The limits that a base image puts on Python packages. The lock records them, so that they also
/// apply to images that are built on this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BasePins {
    /// The packages that were explicitly installed in the base image. Their dependencies must stay
    /// satisfied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requirements: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<String>,
}

impl BasePins {
    /// Collects the pins of a base image. `stored_lock` is the lock inside that image, if cudabox
    /// built it. `constraints` are the lines of its pip constraint files.
    pub fn of<'a>(stored_lock: Option<&Lock>, constraints: impl Iterator<Item = &'a str>) -> Self {
        let mut pins = stored_lock
            .and_then(|lock| Some(lock.stack.base.as_ref()?.pins.clone()))
            .unwrap_or_default();
        pins.constraints.extend(constraints.map(String::from));
        let Some(lock) = stored_lock else { return pins };
        // `asked` has the values from the recipe that the lock was made for, by recipe key.
        let inputs = |key: &str| lock.asked.get(key).into_iter().flatten().cloned();
        pins.requirements.extend(inputs("pip"));
        pins.constraints.extend(inputs("constraints"));
        pins.overrides.extend(inputs("overrides"));
        pins.requirements.extend(
            lock.extensions
                .iter()
                .map(|extension| extension.name.to_string()),
        );
        for wheel in lock
            .wheels
            .iter()
            .filter(|wheel| Framework::of_wheel(wheel.name.as_ref()).is_some())
        {
            pins.requirements.push(wheel.name.to_string());
            // Up to 2.2, torch was compiled against NumPy 1 but does not declare it.
            if wheel.name.as_ref() == "torch" && wheel.version < Version::new([2, 3]) {
                pins.constraints.push("numpy<2".into());
            }
        }
        pins
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns a note that lists the base's version limits, since the recipe does not show them.
    pub fn note(&self) -> Option<Finding> {
        const MAX_SHOWN: usize = 5;
        let limits = self
            .requirements
            .iter()
            .chain(&self.constraints)
            .filter(|line| line.contains(['<', '=', '>']));
        let limits = Vec::from_iter(BTreeSet::from_iter(limits));
        let mut shown = Vec::from_iter(
            limits
                .iter()
                .take(MAX_SHOWN)
                .map(|line| format!("`{line}`")),
        );
        if limits.len() > MAX_SHOWN {
            shown.push(format!("{} more", limits.len() - MAX_SHOWN));
        }
        let note = Finding::note(
            Cause::HeldBack,
            format!("the base pins {}", join_words(shown, "and")),
        );
        (!limits.is_empty())
            .then(|| note.with_fix("to override a pin, name the version that you want under `pip`"))
    }
}
