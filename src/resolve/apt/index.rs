//! Every package on offer, and those that the base already has, found by name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use super::Catalog;
use crate::formats::deb::{Origin, Package, Relation};

#[derive(Default)]
pub struct Index {
    catalogs: Vec<Catalog>,
    /// Each name's versions, best first. A solution reaches few names, so each is parsed when it is first asked for.
    by_name: OnceLock<BTreeMap<Box<str>, OnceLock<Vec<Package>>>>,
}

impl Index {
    pub fn offer(&mut self, catalogs: impl IntoIterator<Item = Catalog>) {
        self.catalogs.extend(catalogs);
        self.by_name.take();
    }

    pub fn add(&mut self, packages: impl AsRef<[Package]>) {
        let runs = packages.as_ref().chunk_by(|a, b| a.origin == b.origin);
        self.offer(runs.map(|run| Catalog::of(run, run[0].origin, run[0].arch)));
    }

    fn by_name(&self) -> &BTreeMap<Box<str>, OnceLock<Vec<Package>>> {
        let names = self.catalogs.iter().flat_map(Catalog::names);
        self.by_name.get_or_init(|| names.map(|name| (name.into(), OnceLock::new())).collect())
    }

    pub fn versions(&self, name: &str) -> &[Package] {
        let parse = || {
            let mut versions: Vec<_> = self.catalogs.iter().flat_map(|catalog| catalog.versions(name)).collect();
            // Of two that rank the same, the later one wins.
            versions.reverse();
            versions.sort_by(|a, b| rank(a).cmp(&rank(b)));
            versions
        };
        self.by_name().get(name).map_or(&[], |versions| versions.get_or_init(parse))
    }

    /// The versions of `name` that NVIDIA publishes, newest first.
    pub fn nvidias(&self, name: &str) -> impl Iterator<Item = &Package> + use<'_> {
        self.versions(name).iter().filter(|package| package.origin.is_nvidias())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name().keys().map(|name| &**name)
    }

    /// The names whose best version is essential, sorted.
    pub fn essentials(&self) -> impl Iterator<Item = &str> {
        let names: BTreeSet<_> = self.catalogs.iter().flat_map(Catalog::essentials).collect();
        names.into_iter().filter(|name| self.versions(name).first().is_some_and(|best| best.essential))
    }

    /// Sorted by name.
    pub fn packages_from(&self, origin: Origin) -> impl Iterator<Item = &Package> {
        let names: BTreeSet<_> =
            self.catalogs.iter().filter(|it| it.origin == origin).flat_map(Catalog::names).collect();
        names.into_iter().flat_map(|name| self.versions(name)).filter(move |package| package.origin == origin)
    }

    pub fn installed(&self, name: &str) -> Option<&Package> {
        self.versions(name).iter().find(|package| package.origin == Origin::Base)
    }

    /// The real packages that might satisfy `relation`: its own name, then those that provide it.
    pub fn names_for(&self, relation: &Relation) -> impl Iterator<Item = &str> + use<'_> {
        let own = self.by_name().get_key_value(relation.name.as_str()).map(|(name, _)| &**name);
        let providers: BTreeSet<_> = self.catalogs.iter().flat_map(|it| it.providers(&relation.name)).collect();
        own.into_iter().chain(providers.into_iter().filter(move |name| Some(*name) != own))
    }
}

/// What is installed, then NVIDIA's (as its apt pin has it), then the newest.
fn rank(package: &Package) -> impl Ord + use<'_> {
    (package.origin.min(Origin::Ubuntu), Reverse(&package.version), package.origin)
}
