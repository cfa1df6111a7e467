//! Carries the base image's Python requirements, constraints and overrides into an image that is
//! built on it, unless the new recipe asks for something else.
//!
//! A pin is one such line, for example `numpy<2`. An extension is a Python package that the recipe
//! takes from git, from a URL or from an sdist (a source archive). A framework is a package such as
//! torch.

use pep440_rs::VersionSpecifiers;
use pep508_rs::{PackageName, Requirement, VersionOrUrl};

use crate::formats::wheel::ProvidedPackage;
use crate::model::LogError;
use crate::plan::lock::BasePins;
use crate::recipe::{Recipe, parse_package_requirement};
use crate::resolve::python::ExistingPackages;

/// Adds the `pins` that still apply to `existing`, and removes the others from `pins`.
///
/// `is_replaced` tells whether a package of the base belongs to a framework that the recipe
/// replaces.
pub fn inherit_pins(
    pins: &mut BasePins,
    recipe: &Recipe,
    existing: &mut ExistingPackages,
    is_replaced: impl Fn(&PackageName) -> bool,
) {
    let Some(span) = recipe.span_of("base") else {
        return;
    };
    // At this point `provided` has the Python packages that are kept from the base image.
    let packages = &existing.inputs.provided;
    // `is_requirement` is true for requirements, and false for constraints and overrides.
    let retain_applicable = |lines: &mut Vec<String>, is_requirement: bool| {
        let mut kept = Vec::new();
        for line in lines.iter() {
            // The error quotes the line, which may hold a URL with a token.
            let parsed = parse_package_requirement(line, &span)
                .map_err(|_| "it is not a supported requirement");
            let Some(mut pin) = parsed.ok_or_log("read a pin of the base image") else {
                continue;
            };
            let installed = packages.iter().find(|package| package.name == pin.name);
            if is_replaced(&pin.name) || (is_requirement && installed.is_none()) {
                continue;
            }
            if is_superseded(&pin, installed, recipe) {
                if !is_requirement {
                    continue;
                }
                // The package is still required, but in any version.
                pin.version_or_url = None;
            }
            kept.push(pin);
        }
        *lines = kept.iter().map(ToString::to_string).collect();
        lines.sort();
        lines.dedup();
        kept
    };

    let mut requirements = retain_applicable(&mut pins.requirements, true);
    requirements.retain(|pin| !is_extension(&pin.name, recipe));
    existing.requirements.extend(requirements);
    existing
        .pinned
        .extend(retain_applicable(&mut pins.constraints, false));
    existing
        .inputs
        .overrides
        .extend(retain_applicable(&mut pins.overrides, false));
}

/// Returns true if the version in the base image violates `pin`, or if the recipe asks for a
/// different version or source of the package.
fn is_superseded(pin: &Requirement, installed: Option<&ProvidedPackage>, recipe: &Recipe) -> bool {
    let excludes_installed = |range: &VersionSpecifiers| {
        installed.is_none_or(|package| !range.contains(&package.version))
    };
    let is_violated_by_base =
        installed.is_some() && version_range(pin).is_some_and(excludes_installed);

    let recipe_lines = recipe
        .pip
        .iter()
        .chain(&recipe.constraints)
        .chain(&recipe.overrides);
    let mut recipe_ranges = recipe_lines
        .filter(|line| line.name == pin.name)
        .filter_map(version_range);
    is_violated_by_base || recipe_ranges.any(excludes_installed) || is_extension(&pin.name, recipe)
}

fn is_extension(name: &PackageName, recipe: &Recipe) -> bool {
    recipe
        .extensions
        .iter()
        .any(|extension| extension.name == *name)
}

fn version_range(requirement: &Requirement) -> Option<&VersionSpecifiers> {
    match &requirement.version_or_url {
        Some(VersionOrUrl::VersionSpecifier(range)) => Some(range),
        _ => None,
    }
}
