//! Looks up debs by name, among all repositories and the packages that the base image has.
//!
//! A catalog is the package list of one apt index, in a form that is quick to search. A relation is
//! a package name with an optional version bound, such as `libc6 (>= 2.34)`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use super::Catalog;
use crate::formats::deb::{DebPackage, Origin, Relation};
use crate::model::DebVersion;

/// The union of several catalogs.
#[derive(Default)]
pub struct PackageIndex {
    catalogs: Vec<Catalog>,
    /// The versions of each name, best first. The solver needs only a few names, so a name's
    /// versions are parsed on first use.
    by_name: OnceLock<BTreeMap<Box<str>, OnceLock<Vec<DebPackage>>>>,
}

impl PackageIndex {
    pub fn add_catalogs(&mut self, catalogs: impl IntoIterator<Item = Catalog>) {
        self.catalogs.extend(catalogs);
        // Clear the lookup table, so that its next use rebuilds it with the new catalogs.
        self.by_name.take();
    }

    pub fn add_packages(&mut self, packages: impl AsRef<[DebPackage]>) {
        let same_origin_groups = packages
            .as_ref()
            .chunk_by(|left, right| left.origin == right.origin);
        self.add_catalogs(
            same_origin_groups.map(|group| Catalog::of(group, group[0].origin, group[0].arch)),
        );
    }

    fn by_name(&self) -> &BTreeMap<Box<str>, OnceLock<Vec<DebPackage>>> {
        let names = self.catalogs.iter().flat_map(Catalog::names);
        self.by_name
            .get_or_init(|| names.map(|name| (name.into(), OnceLock::new())).collect())
    }

    /// Returns every version of `name`, best first in the order of [`rank`].
    pub fn versions(&self, name: &str) -> &[DebPackage] {
        let parse = || {
            let mut versions: Vec<_> = self
                .catalogs
                .iter()
                .flat_map(|catalog| catalog.versions(name))
                .collect();
            // Of two versions with the same rank, the one that was added later wins.
            versions.reverse();
            versions.sort_by(|left, right| rank(left).cmp(&rank(right)));
            versions
        };
        self.by_name()
            .get(name)
            .map_or(&[], |versions| versions.get_or_init(parse))
    }

    /// Returns the versions of `name` that come from NVIDIA, newest first.
    pub fn nvidia_versions(&self, name: &str) -> impl Iterator<Item = &DebPackage> + use<'_> {
        self.versions(name)
            .iter()
            .filter(|package| package.origin.is_from_nvidia())
    }

    pub fn has_security_suite(&self) -> bool {
        self.catalogs.iter().any(|catalog| catalog.is_security)
    }

    /// Returns the newest version of `name` among the distro's security updates.
    pub fn security_version(&self, name: &str) -> Option<DebVersion> {
        let catalogs = self.catalogs.iter().filter(|catalog| catalog.is_security);
        let packages = catalogs.flat_map(|catalog| catalog.versions(name));
        packages.map(|package| package.version).max()
    }

    /// Returns the newest version of `name` in the distro's archive or the recipe's `apt-sources`.
    pub fn newest_version(&self, name: &str) -> Option<&DebVersion> {
        let packages = self.versions(name).iter();
        let offered =
            packages.filter(|it| it.origin.is_from_distro() || it.origin == Origin::Recipe);
        offered.map(|package| &package.version).max()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name().keys().map(|name| &**name)
    }

    /// Returns the sorted names of the packages whose best version is marked `Essential: yes`.
    pub fn essentials(&self) -> impl Iterator<Item = &str> {
        let names: BTreeSet<_> = self.catalogs.iter().flat_map(Catalog::essentials).collect();
        names.into_iter().filter(|name| {
            self.versions(name)
                .first()
                .is_some_and(|best| best.essential)
        })
    }

    /// Returns the packages that have this origin, sorted by name.
    pub fn packages_from(&self, origin: Origin) -> impl Iterator<Item = &DebPackage> {
        let names: BTreeSet<_> = self
            .catalogs
            .iter()
            .filter(|catalog| catalog.origin == origin)
            .flat_map(Catalog::names)
            .collect();
        names
            .into_iter()
            .flat_map(|name| self.versions(name))
            .filter(move |package| package.origin == origin)
    }

    /// Returns the version of `name` that the base image has.
    pub fn installed(&self, name: &str) -> Option<&DebPackage> {
        self.versions(name)
            .iter()
            .find(|package| package.origin == Origin::Base)
    }

    /// Returns the real packages that might satisfy `relation`: the one of that name, and then
    /// those that provide it.
    pub fn names_for(&self, relation: &Relation) -> impl Iterator<Item = &str> + use<'_> {
        let real_package = self
            .by_name()
            .get_key_value(relation.name.as_str())
            .map(|(name, _)| &**name);
        let providers: BTreeSet<_> = self
            .catalogs
            .iter()
            .flat_map(|catalog| catalog.providers(&relation.name))
            .collect();
        real_package.into_iter().chain(
            providers
                .into_iter()
                .filter(move |name| Some(*name) != real_package),
        )
    }
}

/// Orders the versions of a package: the installed one, then NVIDIA's (as NVIDIA's apt pin file
/// orders them), then the rest. Within each group the newest comes first.
fn rank(package: &DebPackage) -> impl Ord + use<'_> {
    (
        // `Ubuntu` and all later origins form one group, in which the version decides.
        package.origin.min(Origin::Ubuntu),
        Reverse(&package.version),
        package.origin,
    )
}
