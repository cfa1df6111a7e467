//! Assigns each deb of a solution to the first layer that needs it.
//!
//! A solution is the full set of debs that the solver chose, and a layer is a layer of the Docker
//! image. An installer is a `.deb` file that the recipe specifies, usually one from NVIDIA with a
//! whole repository inside. A blob is the size and SHA-256 of a file, not its content.

use std::collections::HashSet;

use super::{AptSolution, DebSources, PackageIndex};
use crate::formats::deb::{DebPackage, Origin, Relation};
use crate::model::{Cause, Error, LogError, Result, SafeName};
use crate::plan::layers::SYSTEM_LAYER;
use crate::plan::lock::Deb;

/// The packages that one layer asks for directly.
pub struct LayerRequirements<'a> {
    pub layer: &'a str,
    pub requested: Vec<Relation>,
}

/// Returns the lock entries for the packages of `solution` that the base lacks, sorted by name.
pub fn assign_to_layers(
    sources: &DebSources,
    solution: &AptSolution,
    mut layers: Vec<LayerRequirements>,
) -> Result<Vec<Deb>> {
    add_indirect_requirements(sources, solution, &mut layers);

    let in_base = solution
        .values()
        .filter(|package| package.origin == Origin::Base);
    let mut installed: HashSet<&str> = in_base.map(|package| package.name.as_str()).collect();
    let mut debs = Vec::new();
    for LayerRequirements { layer, requested } in layers {
        for package in
            collect_with_dependencies(&sources.index, solution, requested, &mut installed)
        {
            debs.extend(lock_entry(sources, package, layer)?);
        }
    }
    debs.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(debs)
}

/// Adds the packages that belong in a particular layer although that layer does not ask for them.
fn add_indirect_requirements(
    sources: &DebSources,
    solution: &AptSolution,
    layers: &mut [LayerRequirements],
) {
    let new_packages = || {
        solution
            .values()
            .copied()
            .filter(|package| package.origin != Origin::Base)
    };
    let exactly = |package: &DebPackage| Relation::exactly(&package.name, &package.version);
    let last_layer_with_debs = layers.iter().rposition(|layer| !layer.requested.is_empty());

    for (position, LayerRequirements { layer, requested }) in layers.iter_mut().enumerate() {
        // The base's packages constrain each other's versions, so they are all upgraded together in
        // the system layer.
        if *layer == SYSTEM_LAYER {
            let upgrades =
                new_packages().filter(|package| sources.index.installed(&package.name).is_some());
            requested.extend(upgrades.map(exactly));
        }
        // An installer is unpacked only in its own layer.
        if let Some(contents) = sources.installers.get(*layer) {
            let is_in_installer = |package: &&DebPackage| {
                package.origin == Origin::Installer
                    && contents.iter().any(|other| other.file == package.file)
            };
            requested.extend(new_packages().filter(is_in_installer).map(exactly));
        }
        // The last layer that has debs installs every package that is still unassigned.
        if Some(position) == last_layer_with_debs {
            requested.extend(new_packages().map(exactly));
        }
    }
}

/// Returns the `requested` packages and their dependencies, except those in `installed`. Also adds
/// their names to `installed`.
fn collect_with_dependencies<'a>(
    index: &PackageIndex,
    solution: &AptSolution<'a>,
    requested: Vec<Relation>,
    installed: &mut HashSet<&'a str>,
) -> Vec<&'a DebPackage> {
    let mut added = Vec::new();
    // Each item is a group of alternatives, and whether the layer requests it directly.
    let mut pending: Vec<_> = requested
        .into_iter()
        .rev()
        .map(|relation| (vec![relation], true))
        .collect();
    while let Some((alternatives, is_direct)) = pending.pop() {
        let mut candidates = Vec::new();
        for relation in &alternatives {
            let chosen = index
                .names_for(relation)
                .filter_map(|name| solution.get(name).copied());
            candidates.extend(chosen.filter(|package| package.satisfies(relation)));
        }
        let Some(&package) = candidates.first() else {
            continue;
        };
        // A package that is asked for by name is installed even if another one provides that name.
        if is_direct && package.name == alternatives[0].name {
            candidates.truncate(1);
        }
        if candidates
            .iter()
            .any(|candidate| installed.contains(candidate.name.as_str()))
        {
            continue;
        }

        installed.insert(&package.name);
        added.push(package);
        let dependencies = package
            .depends()
            .ok_or_log("read a deb's dependencies")
            .unwrap_or_default();
        pending.extend(
            dependencies
                .into_iter()
                .map(|alternatives| (alternatives, false)),
        );
    }
    added
}

/// Returns a package's entry in the lock, or `None` if it has no file to download.
pub(super) fn lock_entry(
    sources: &DebSources,
    package: &DebPackage,
    layer: &str,
) -> Result<Option<Deb>> {
    let Some((path, blob)) = &package.file else {
        return Ok(None);
    };
    let path = path.parse().map_err(|why| {
        let message = format!("the index gives an invalid path for {package}: {why}");
        Error::external(Cause::UntrustedIndex, message, "use another mirror")
    })?;
    // `Origin::Recipe` means one of the recipe's `apt-sources`. The lock records which one.
    let repository = if package.origin == Origin::Recipe {
        sources.repositories.get(blob).cloned()
    } else {
        None
    };
    Ok(Some(Deb {
        name: SafeName::sanitize(&package.name),
        version: package.version.clone(),
        layer: layer.into(),
        source: package.origin,
        repository,
        path,
        blob: *blob,
    }))
}
