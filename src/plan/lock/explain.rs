//! Explains why a lock has a package, and what the package costs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use pep508_rs::PackageName;

use super::reasons::{Requester, direct_requests};
use super::{ArtifactKind, Ecosystem, Lock, PackageId, Wheel};
use crate::plan::layers::{self, VENV_LAYER};
use crate::recipe::Recipe;

type Edges = BTreeMap<PackageId, BTreeSet<PackageId>>;

/// A package of the image.
#[derive(Clone, Default)]
pub struct ImagePackage {
    /// It is `None` for a local package, and for most Python packages of the base image.
    pub version: Option<String>,
    /// The size of its files as they are downloaded, or `None` if the lock has no file for it.
    pub size: Option<u64>,
    layer: Option<String>,
}

/// One way in which the recipe leads to a package.
pub struct DependencyChain {
    pub requester: Requester,
    /// The requested package comes first, and the explained one last.
    pub names: Vec<String>,
}

pub struct PackageExplanation {
    pub id: PackageId,
    pub package: ImagePackage,
    /// The shortest chain from each request, the shortest first.
    pub chains: Vec<DependencyChain>,
    /// The other packages that only this one needs, and their size.
    pub sole_dependencies: Vec<(String, u64)>,
    /// Whether the lock records the dependencies that may lead to this package.
    pub is_complete: bool,
}

impl Lock {
    /// Returns the packages of the image, as far as the lock knows them. The wheels of CUDA's own
    /// layers are left out, because the Python environment may have others of the same names.
    pub fn packages(&self) -> BTreeMap<PackageId, ImagePackage> {
        let without_file = |version: Option<String>| ImagePackage {
            version,
            ..ImagePackage::default()
        };
        let mut packages = BTreeMap::new();
        let folders = self.folders.iter().map(|folder| folder.name.to_string());
        for name in self.depends.wheel.keys().cloned().chain(folders) {
            packages.insert(self.python_package_id(&name), without_file(None));
        }
        for (name, version) in self.stack.base.iter().flat_map(|base| &base.frameworks) {
            let package = without_file(Some(version.to_string()));
            packages.insert(Ecosystem::Wheel.id(name), package);
        }
        for (name, version) in &self.base_debs {
            let package = without_file(Some(version.to_string()));
            packages.insert(Ecosystem::Deb.id(name), package);
        }
        for artifact in self.artifacts() {
            let ecosystem = match artifact.kind {
                ArtifactKind::Deb(_) => Ecosystem::Deb,
                ArtifactKind::Conda => Ecosystem::Conda,
                ArtifactKind::Wheel if artifact.layer != Some(VENV_LAYER) => continue,
                ArtifactKind::Wheel | ArtifactKind::Extension => Ecosystem::Wheel,
                ArtifactKind::File | ArtifactKind::BuildTool | ArtifactKind::Download => continue,
            };
            // If a patch replaces a deb, the image's layers have both files.
            let package = packages.entry(ecosystem.id(artifact.name)).or_default();
            let size = package.size.unwrap_or_default();
            package.size = Some(size.saturating_add(artifact.blob.size));
            package.version = artifact.version;
            package.layer = package.layer.take().or(artifact.layer.map(String::from));
        }
        packages
    }

    /// Returns the packages that a user may mean by `name`. A Python name has many spellings, and
    /// may be that of a distribution in a conda package.
    pub fn packages_named(&self, name: &str) -> Vec<PackageId> {
        let name = name.trim().to_lowercase();
        let mut ids = BTreeSet::from([Ecosystem::Deb.id(&name), Ecosystem::Conda.id(&name)]);
        if let Ok(name) = name.parse::<PackageName>() {
            ids.insert(self.python_package_id(name.as_ref()));
        }
        let packages = self.packages();
        Vec::from_iter(ids.into_iter().filter(|id| packages.contains_key(id)))
    }

    /// Explains each package called `name`.
    pub fn explain(&self, recipe: &Recipe, name: &str) -> Vec<PackageExplanation> {
        let stack = self.verdict(recipe).stack;
        let specs = layers::layer_specs(recipe, &stack);
        let requests = direct_requests(recipe, self, &stack);
        let packages = self.packages();
        let edges = self.dependency_edges();

        // No line names the top of such a chain, so its layer is the best that can be said.
        let indirect_requester = |id: &PackageId| {
            let package = &packages[id];
            let layer = package.layer.as_deref().unwrap_or(VENV_LAYER);
            match specs.iter().find(|spec| spec.name == layer) {
                Some(spec) if package.size.is_some() => Requester::of_layer(recipe, spec),
                _ => Requester::of_base(recipe),
            }
        };
        let explain = |id: PackageId| {
            let paths = shortest_paths_to(&edges, &id);
            let chain = |start: &PackageId, requester: Requester| {
                let names = paths.get(start)?.clone();
                Some(DependencyChain { requester, names })
            };
            let requested = requests.iter();
            let mut chains = Vec::from_iter(
                requested.filter_map(|(start, requester)| chain(start, requester.clone())),
            );
            // Most of the base's packages need each other, which says nothing about the recipe.
            let base = Requester::of_base(recipe).text;
            chains.retain(|chain| chain.names.len() == 1 || chain.requester.text != base);
            if chains.is_empty() {
                let known = paths.iter().filter(|(id, _)| packages.contains_key(id));
                let top = known.max_by_key(|(_, names)| names.len());
                chains.extend(top.and_then(|(top, _)| chain(top, indirect_requester(top))));
            }
            chains.sort_by_key(|chain| chain.names.len());
            chains.dedup_by(|a, b| a.names == b.names && a.requester.text == b.requester.text);

            let roots = requests.iter().map(|(id, _)| id);
            let sole = sole_dependencies(&edges, roots, &id).into_iter();
            let sole = sole.filter_map(|id| Some((id.name.clone(), packages.get(id)?.size?)));
            PackageExplanation {
                package: packages[&id].clone(),
                chains,
                sole_dependencies: sole.collect(),
                is_complete: edges.contains_key(&id),
                id,
            }
        };
        let named = self.packages_named(name).into_iter();
        let mut explanations = Vec::from_iter(named.map(explain));

        let python_name = name.trim().parse::<PackageName>();
        for spec in specs.iter().filter(|spec| spec.name != VENV_LAYER) {
            let is_meant =
                |it: &&Wheel| it.layer == spec.name && python_name.as_ref() == Ok(&it.name);
            explanations.extend(self.wheels.iter().find(is_meant).map(|wheel| {
                PackageExplanation {
                    id: Ecosystem::Wheel.id(&wheel.name),
                    package: ImagePackage {
                        version: Some(wheel.version.to_string()),
                        size: Some(wheel.blob.size),
                        layer: None,
                    },
                    chains: vec![DependencyChain {
                        requester: Requester::of_layer(recipe, spec),
                        names: vec![wheel.name.to_string()],
                    }],
                    sole_dependencies: Vec::new(),
                    is_complete: true,
                }
            }));
        }
        explanations
    }
}

/// Returns the shortest path to `target` from each package that leads to it.
fn shortest_paths_to(edges: &Edges, target: &PackageId) -> BTreeMap<PackageId, Vec<String>> {
    let mut dependents = BTreeMap::<_, Vec<_>>::new();
    for (package, needed) in edges {
        for needed in needed {
            dependents.entry(needed).or_default().push(package);
        }
    }
    let mut paths = BTreeMap::from([(target.clone(), vec![target.name.clone()])]);
    let mut pending = VecDeque::from([target]);
    while let Some(next) = pending.pop_front() {
        for dependent in dependents.get(next).into_iter().flatten() {
            if !paths.contains_key(*dependent) {
                let mut path = vec![dependent.name.clone()];
                path.extend_from_slice(&paths[next]);
                paths.insert((*dependent).clone(), path);
                pending.push_back(dependent);
            }
        }
    }
    paths
}

/// Returns the packages that nothing would need without `target`.
fn sole_dependencies<'a>(
    edges: &'a Edges,
    roots: impl Iterator<Item = &'a PackageId>,
    target: &'a PackageId,
) -> BTreeSet<&'a PackageId> {
    let reachable = |mut pending: Vec<&'a PackageId>| {
        let mut seen = BTreeSet::from([target]);
        while let Some(next) = pending.pop() {
            if seen.insert(next) {
                pending.extend(edges.get(next).into_iter().flatten());
            }
        }
        seen
    };
    let below = reachable(edges.get(target).into_iter().flatten().collect());
    let others = edges.keys().filter(|id| !below.contains(id));
    &below - &reachable(others.chain(roots).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::seeded;

    fn id(number: u8) -> PackageId {
        Ecosystem::Deb.id(number)
    }

    /// Returns what `start` leads to without passing through `removed`, by brute force.
    fn closure(pairs: &[(u8, u8)], start: &[u8], removed: Option<u8>) -> BTreeSet<u8> {
        let mut seen = BTreeSet::from_iter(start.iter().copied().filter(|it| Some(*it) != removed));
        for _ in pairs {
            for (from, to) in pairs {
                if seen.contains(from) && Some(*to) != removed {
                    seen.insert(*to);
                }
            }
        }
        seen
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn chains_and_costs_agree_with_brute_force(
            pairs in prop::collection::vec((0..8u8, 0..8u8), 0..16),
            target in 0..8u8,
        ) {
            let roots = [0, 1];
            let installed = closure(&pairs, &roots, None);
            let mut edges = Edges::from_iter(installed.iter().map(|it| (id(*it), BTreeSet::new())));
            for (from, to) in pairs.iter().filter(|(from, _)| installed.contains(from)) {
                edges.entry(id(*from)).or_default().insert(id(*to));
            }

            let paths = shortest_paths_to(&edges, &id(target));
            for start in &installed {
                let leads_there = closure(&pairs, &[*start], None).contains(&target);
                prop_assert_eq!(paths.contains_key(&id(*start)), leads_there);
            }
            for step in paths.values().flat_map(|path| path.windows(2)) {
                let pair = (step[0].parse().unwrap(), step[1].parse().unwrap());
                prop_assert!(pairs.contains(&pair));
            }

            let freed = &installed - &closure(&pairs, &roots, Some(target));
            let expected = Vec::from_iter(freed.into_iter().filter(|it| *it != target).map(id));
            let (roots, target) = (roots.map(id), id(target));
            let found = sole_dependencies(&edges, roots.iter(), &target);
            prop_assert_eq!(Vec::from_iter(found.into_iter().cloned()), expected);
        }
    }
}
