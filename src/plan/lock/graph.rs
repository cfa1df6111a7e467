//! Says which locked package needs which.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Lock;

/// The family of packages within which a name is unique.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Ecosystem {
    Deb,
    Conda,
    Wheel,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PackageId {
    pub ecosystem: Ecosystem,
    pub name: String,
}

impl Ecosystem {
    pub fn id(self, name: impl ToString) -> PackageId {
        PackageId {
            ecosystem: self,
            name: name.to_string(),
        }
    }
}

/// For each package, the names of those that it needs, separated by spaces. That takes one line of
/// the lock. The dependencies of a package that has no entry are unknown.
pub type DependencyNames = BTreeMap<String, String>;

/// The dependencies of debs and of Python packages. A conda package's entry has its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LockedDependencies {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub deb: DependencyNames,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub wheel: DependencyNames,
}

impl LockedDependencies {
    pub fn is_empty(&self) -> bool {
        self.deb.is_empty() && self.wheel.is_empty()
    }
}

impl Lock {
    /// Returns the packages that each package needs. A package whose dependencies the lock does
    /// not record has no key.
    pub fn dependency_edges(&self) -> BTreeMap<PackageId, BTreeSet<PackageId>> {
        let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
        let debs = self.deb_versions();
        for (name, needed) in &self.depends.deb {
            if debs.contains_key(name.as_str()) {
                let needed = needed.split(' ').filter(|name| debs.contains_key(name));
                let needed = needed.map(|name| Ecosystem::Deb.id(name));
                edges.insert(Ecosystem::Deb.id(name), needed.collect());
            }
        }
        if let Some(conda) = &self.conda {
            for package in &conda.packages {
                // conda installs pip with Python, although Python does not list it.
                let pip = (package.name.as_str() == "python").then_some("pip");
                let needed = (package.dependency_names().chain(pip))
                    .filter(|name| conda.package(name).is_some())
                    .map(|name| Ecosystem::Conda.id(name));
                edges.insert(Ecosystem::Conda.id(&package.name), needed.collect());
            }
        }
        for (name, needed) in &self.depends.wheel {
            let needed = needed.split_whitespace();
            (edges.entry(self.python_package_id(name)).or_default())
                .extend(needed.map(|name| self.python_package_id(name)));
        }
        for (package, needed) in &mut edges {
            needed.remove(package);
        }
        edges
    }

    /// Returns the package that installs the Python distribution `name`, which may be conda's.
    pub(super) fn python_package_id(&self, name: &str) -> PackageId {
        let mut packages = self.conda.iter().flat_map(|conda| &conda.packages);
        packages
            .find(|package| package.provides.keys().any(|own| own.as_ref() == name))
            .map_or_else(
                || Ecosystem::Wheel.id(name),
                |package| Ecosystem::Conda.id(&package.name),
            )
    }
}
