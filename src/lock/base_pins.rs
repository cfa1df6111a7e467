//! What a base asked of its Python packages still holds in an image on top of it, unless that recipe asks otherwise.

use pep440_rs::{Version, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement, VersionOrUrl};
use serde::{Deserialize, Serialize};

use super::Lock;
use super::wheels::Present;
use crate::facts::Framework;
use crate::python::Provided;
use crate::recipe::{Recipe, foreign_requirement};
use crate::report::{Cause, Finding, listed};

/// A lock keeps them, so that they reach an image that is built on this one in turn.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BasePins {
    /// Packages that the base is there to have. Nothing that they need may move out of their reach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    requirements: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    constraints: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    overrides: Vec<String>,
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

    /// Gives the resolution those that still hold, and drops the others. `is_replaced` says which of the base's
    /// packages go with a framework that the recipe replaces.
    pub fn hold(&mut self, recipe: &Recipe, present: &mut Present, is_replaced: impl Fn(&PackageName) -> bool) {
        let Some(place) = recipe.place("base") else { return };
        let packages = &present.given.provided;
        let still_holding = |lines: &mut Vec<String>, needs_package: bool| {
            let mut kept = Vec::new();
            for mut pin in lines.iter().filter_map(|line| foreign_requirement(line, &place).ok()) {
                let installed = packages.iter().find(|package| package.name == pin.name);
                if is_replaced(&pin.name) || (needs_package && installed.is_none()) {
                    continue;
                }
                if gives_way(&pin, installed, recipe) {
                    pin.version_or_url = None;
                    if !needs_package {
                        continue;
                    }
                }
                kept.push(pin);
            }
            *lines = kept.iter().map(ToString::to_string).collect();
            lines.sort();
            lines.dedup();
            kept
        };
        let is_extension = |pin: &Requirement| recipe.extensions.iter().any(|it| it.name == pin.name);
        present
            .requirements
            .extend(still_holding(&mut self.requirements, true).into_iter().filter(|it| !is_extension(it)));
        present.held.extend(still_holding(&mut self.constraints, false));
        present.given.overrides.extend(still_holding(&mut self.overrides, false));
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

fn range(requirement: &Requirement) -> Option<&VersionSpecifiers> {
    match &requirement.version_or_url {
        Some(VersionOrUrl::VersionSpecifier(range)) => Some(range),
        _ => None,
    }
}

/// Whether the base itself has left this pin behind, or the recipe asks for a version other than the base's.
fn gives_way(pin: &Requirement, installed: Option<&Provided>, recipe: &Recipe) -> bool {
    let rules_out = |range: &VersionSpecifiers| installed.is_none_or(|package| !range.contains(&package.version));
    let own = recipe.pip.iter().chain(&recipe.constraints).chain(&recipe.overrides).filter(|it| it.name == pin.name);
    (installed.is_some() && range(pin).is_some_and(rules_out))
        || own.filter_map(range).any(rules_out)
        || recipe.extensions.iter().any(|extension| extension.name == pin.name)
}
