//! What a lock records about the software in its base image.

use std::collections::BTreeMap;

use pep440_rs::{Version, VersionSpecifier};
use serde::{Deserialize, Serialize};

use super::Lock;
use crate::model::facts::Framework;
use crate::model::version::{CudaVersion, CudnnVersion, PythonVersion, VersionReq};
use crate::model::{Cause, Finding, listed};
use crate::recipe::{BaseAnswers, Recipe};

/// The versions that a recipe takes from its base.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct BaseStack {
    pub cuda: Option<CudaVersion>,
    pub cudnn: Option<CudnnVersion>,
    pub python: Option<PythonVersion>,
    pub torch_cuda: Option<CudaVersion>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub frameworks: BTreeMap<String, Version>,
    /// What it said for the keys that the recipe leaves out.
    pub answers: Option<BaseAnswers>,
    #[serde(default, skip_serializing_if = "BasePins::is_empty")]
    pub pins: BasePins,
}

impl BaseStack {
    pub fn settle(&self, recipe: &Recipe) -> Recipe {
        let mut recipe = recipe.clone();
        if let Some(cuda) = &self.cuda {
            recipe.cuda.toolkits[0].version = VersionReq::Like(cuda.clone());
        }
        if let Some((wanted, found)) = recipe.cudnn.as_mut().zip(self.cudnn.clone()) {
            wanted.version = VersionReq::Like(found);
        }
        recipe.python = self.python.clone().or(recipe.python);
        for (framework, wanted) in &mut recipe.frameworks {
            let Some(version) = self.frameworks.get(&framework.to_string()) else { continue };
            // NVIDIA's own builds are numbered as prereleases, and the tables do not describe them.
            let release = (!version.any_prerelease()).then(|| version.clone().without_local());
            (wanted.from_base, wanted.version) =
                (true, release.map(VersionSpecifier::equals_version).into_iter().collect());
            if *framework == Framework::Torch && !wanted.version.is_empty() {
                wanted.variant = self.torch_cuda.as_ref().map(|cuda| format!("cu{}{}", cuda.major(), cuda.minor()));
            }
        }
        recipe
    }
}

/// A lock keeps them, so that they reach an image that is built on this one in turn.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BasePins {
    /// Packages that the base is there to have. Nothing that they need may move out of their reach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requirements: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub constraints: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<String>,
}

impl BasePins {
    /// `constraints` are the lines of the files that the base gives its own pip.
    pub fn of<'a>(record: Option<&Lock>, constraints: impl Iterator<Item = &'a str>) -> Self {
        let mut pins = record.and_then(|lock| Some(lock.stack.base.as_ref()?.pins.clone())).unwrap_or_default();
        pins.constraints.extend(constraints.map(String::from));
        let Some(lock) = record else { return pins };
        let asked = |key: &str| lock.asked.get(key).into_iter().flatten().cloned();
        pins.requirements.extend(asked("pip"));
        pins.constraints.extend(asked("constraints"));
        pins.overrides.extend(asked("overrides"));
        pins.requirements.extend(lock.extensions.iter().map(|extension| extension.name.to_string()));
        for wheel in lock.wheels.iter().filter(|wheel| Framework::of_wheel(wheel.name.as_ref()).is_some()) {
            pins.requirements.push(wheel.name.to_string());
            // torch was compiled against NumPy 1 up to 2.2, and does not say so.
            if wheel.name.as_ref() == "torch" && wheel.version < Version::new([2, 3]) {
                pins.constraints.push("numpy<2".into());
            }
        }
        pins
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Says where a limit comes from that the recipe does not have.
    pub fn note(&self) -> Option<Finding> {
        const SHOWN: usize = 5;
        let limits = self.requirements.iter().chain(&self.constraints).filter(|line| line.contains(['<', '=', '>']));
        let limits = Vec::from_iter(std::collections::BTreeSet::from_iter(limits));
        let mut shown = Vec::from_iter(limits.iter().take(SHOWN).map(|line| format!("`{line}`")));
        if limits.len() > SHOWN {
            shown.push(format!("{} more", limits.len() - SHOWN));
        }
        let note = Finding::note(Cause::HeldBack, format!("the base pins {}", listed(shown, "and")));
        (!limits.is_empty()).then(|| note.fix("to move one, name the version that you want under `pip`"))
    }
}
