//! What a base asked of its Python packages still holds in an image on top of it, unless that recipe asks otherwise.

use pep440_rs::VersionSpecifiers;
use pep508_rs::{PackageName, Requirement, VersionOrUrl};

use super::wheels::Present;
use crate::formats::wheel::Provided;
use crate::plan::lock::BasePins;
use crate::recipe::{Recipe, foreign_requirement};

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

/// Gives the resolution those that still hold, and drops the others. `is_replaced` says which of the base's
/// packages go with a framework that the recipe replaces.
pub fn apply(pins: &mut BasePins, recipe: &Recipe, present: &mut Present, is_replaced: impl Fn(&PackageName) -> bool) {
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
    present.requirements.extend(still_holding(&mut pins.requirements, true).into_iter().filter(|it| !is_extension(it)));
    present.held.extend(still_holding(&mut pins.constraints, false));
    present.given.overrides.extend(still_holding(&mut pins.overrides, false));
}
