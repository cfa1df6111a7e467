//! Defines the inputs to uv, the Python resolver, other than the recipe's requirements.
//!
//! An extension is a Python package that the recipe takes from git, from a URL or from an sdist (a
//! source archive).

use std::collections::BTreeMap;

use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};

use super::PackageRelease;
use crate::formats::wheel::ProvidedPackage;
use crate::model::pinned_requirement;

/// What uv is told in addition to the requirements and constraints.
#[derive(Clone, Default)]
pub struct UvInputs {
    /// The versions to keep wherever they still fit.
    pub preferred: Vec<(PackageName, Version)>,
    /// The packages that will be in the image without being downloaded as wheels.
    pub provided: Vec<ProvidedPackage>,
    /// Requirements that replace every other requirement on the same package.
    pub overrides: Vec<Requirement>,
}

impl UvInputs {
    /// Prefers these versions, replacing any earlier preference for the same packages.
    pub fn prefer(&mut self, versions: impl IntoIterator<Item = (PackageName, Version)>) {
        let mut by_name: BTreeMap<_, _> = self.preferred.drain(..).collect();
        by_name.extend(versions);
        self.preferred.extend(by_name);
    }

    /// Returns true if `release` is one of the provided packages.
    pub fn provides(&self, release: &PackageRelease) -> bool {
        // An index may have the same version with a local label, such as `+cu124`.
        let public_version = release.version.clone().without_local();
        self.provided.iter().any(|package| {
            package.name == release.name
                && (package.version == release.version || package.version == public_version)
        })
    }
}

/// The packages in the virtual environment that do not come from resolved wheels: those of the
/// base image, and the recipe's extensions.
#[derive(Default)]
pub struct ExistingPackages {
    pub inputs: UvInputs,
    /// The requirements that these packages add to the recipe's.
    pub requirements: Vec<Requirement>,
    /// The constraints that stop the resolver from replacing some of these packages.
    pub pinned: Vec<Requirement>,
}

impl ExistingPackages {
    /// Adds a package in place of any other of the same name. The resolver prefers the package's
    /// version. If `is_pinned` is true, no other version is allowed.
    pub fn add(&mut self, package: ProvidedPackage, is_pinned: bool) {
        self.pinned.retain(|pin| pin.name != package.name);
        self.inputs
            .provided
            .retain(|other| other.name != package.name);
        self.inputs
            .preferred
            .retain(|(name, _)| *name != package.name);

        if is_pinned {
            self.pinned
                .push(pinned_requirement(&package.name, &package.version));
        }
        self.inputs
            .preferred
            .push((package.name.clone(), package.version.clone()));
        self.inputs.provided.push(package);
    }
}
