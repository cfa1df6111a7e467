//! Chooses a set of debs that is complete and free of conflicts.
//!
//! The `resolvo` crate does the search, and this module tells it what Debian's fields mean. A
//! package of the base image is never removed, and is upgraded only when the problem needs that. No
//! NVIDIA driver is ever chosen.
//!
//! A relation is a package name with an optional version bound, such as `libc6 (>= 2.34)`. A
//! solvable is resolvo's term for one version of a package. A solvable's `record` is its position
//! in [`PackageIndex::versions`], where the best comes first.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;

use resolvo::utils::{Pool, VersionSet};
use resolvo::{
    Candidates, Condition, ConditionId, ConditionalRequirement, Dependencies, DependencyProvider,
    Interner, KnownDependencies, NameId, Requirement, SolvableId, Solver, SolverCache, StringId,
    UnsolvableOrCancelled, VersionSetId, VersionSetUnionId,
};

use super::PackageIndex;
use crate::formats::deb::{DebPackage, Origin, Relation};
use crate::model::{DebVersion, is_driver};

/// The packages to install, and the limits on their versions.
#[derive(Default)]
pub struct AptProblem {
    pub requested: Vec<Relation>,
    /// The version that each of these packages must have if it is installed at all.
    pub pinned: BTreeMap<String, DebVersion>,
    /// The versions of a previous solution, which are kept wherever possible.
    pub preferred: BTreeMap<String, DebVersion>,
}

/// The image's packages by name, including those that the base has.
pub type AptSolution<'a> = BTreeMap<&'a str, &'a DebPackage>;

/// Solves `problem`. The error is the solver's explanation of the conflict.
pub fn solve<'a>(index: &'a PackageIndex, problem: &AptProblem) -> Result<AptSolution<'a>, String> {
    let requested_names = problem
        .requested
        .iter()
        .map(|requested| requested.name.as_str())
        .collect();
    let provider = AptProvider {
        index,
        problem,
        requested_names,
        pool: Pool::new(),
        solvables: RefCell::default(),
    };
    let installed = index.packages_from(Origin::Base);
    let mut requirements: Vec<_> = installed
        .map(|package| {
            provider
                .version_set(&package.name, "(in the base image)", |_| true)
                .into()
        })
        .collect();
    for requested in &problem.requested {
        // A real package that is asked for by name is not replaced by one that provides the name.
        requirements.push(match index.versions(&requested.name) {
            [] => provider.requirement(std::slice::from_ref(requested)),
            _ => provider
                .version_set(&requested.name, &bound_text(requested), |package| {
                    package.satisfies(requested)
                })
                .into(),
        });
    }
    let mut solver = Solver::new(provider);
    match solver.solve(resolvo::Problem::new().requirements(requirements)) {
        Ok(chosen) => Ok(chosen
            .into_iter()
            .map(|id| solver.provider().package(id))
            .map(|package| (package.name.as_str(), package))
            .collect()),
        Err(UnsolvableOrCancelled::Unsolvable(conflict)) => {
            Err(conflict.display_user_friendly(&solver).to_string())
        }
        Err(UnsolvableOrCancelled::Cancelled(_)) => Err("the search was cancelled".into()),
    }
}

/// Some of the versions of one package, as positions in [`PackageIndex::versions`].
#[derive(Clone, PartialEq, Eq, Hash)]
struct VersionSubset {
    label: String,
    positions: Vec<usize>,
}

impl VersionSet for VersionSubset {
    type V = usize;
}

/// Presents an index and a problem to resolvo.
struct AptProvider<'a, 'p> {
    index: &'a PackageIndex,
    problem: &'p AptProblem,
    /// The names in `problem.requested`.
    requested_names: HashSet<&'p str>,
    pool: Pool<VersionSubset>,
    solvables: RefCell<HashMap<NameId, Vec<SolvableId>>>,
}

/// Returns a relation without its name, such as `(>= 2)`.
fn bound_text(relation: &Relation) -> String {
    relation.to_string()[relation.name.len()..]
        .trim()
        .to_owned()
}

impl<'a> AptProvider<'a, '_> {
    fn package(&self, id: SolvableId) -> &'a DebPackage {
        let solvable = self.pool.resolve_solvable(id);
        &self
            .index
            .versions(self.pool.resolve_package_name(solvable.name))[solvable.record]
    }

    /// Registers the versions of `name` for which `is_included` returns true. `label` describes
    /// them in explanations.
    fn version_set(
        &self,
        name: &str,
        label: &str,
        is_included: impl Fn(&DebPackage) -> bool,
    ) -> VersionSetId {
        let positions = self
            .index
            .versions(name)
            .iter()
            .enumerate()
            .filter(|(_, package)| is_included(package))
            .map(|(position, _)| position);
        let versions = VersionSubset {
            label: label.to_owned(),
            positions: positions.collect(),
        };
        self.pool
            .intern_version_set(self.pool.intern_package_name(name.to_owned()), versions)
    }

    /// Requires any one of `alternatives`. The solver first tries what is installed, then what was
    /// chosen last time, and then what is requested anyway.
    fn requirement(&self, alternatives: &[Relation]) -> ConditionalRequirement {
        let mut options = Vec::new();
        for relation in alternatives {
            for name in self.index.names_for(relation) {
                let label = if name == relation.name {
                    bound_text(relation)
                } else {
                    format!("(for {relation})")
                };
                let is_preferred = |package: &DebPackage| {
                    self.problem.preferred.get(name) == Some(&package.version)
                };
                // The conditions are negated because `false` sorts before `true`.
                let rank = (
                    !self
                        .index
                        .installed(name)
                        .is_some_and(|package| package.satisfies(relation)),
                    !self
                        .index
                        .versions(name)
                        .iter()
                        .any(|package| is_preferred(package) && package.satisfies(relation)),
                    !self.requested_names.contains(name),
                    !self.problem.preferred.contains_key(name),
                );
                options.push((
                    rank,
                    self.version_set(name, &label, |package| package.satisfies(relation)),
                ));
            }
        }
        options.sort_by_key(|(rank, _)| *rank);
        // With no option, an empty version set lets the solver report the missing package.
        match options.as_slice() {
            [] => self
                .version_set(&alternatives[0].name, &bound_text(&alternatives[0]), |_| {
                    false
                })
                .into(),
            [(_, only)] => (*only).into(),
            [(_, first), rest @ ..] => Requirement::Union(
                self.pool
                    .intern_version_set_union(*first, rest.iter().map(|(_, set)| *set)),
            )
            .into(),
        }
    }

    fn dependencies(&self, package: &DebPackage) -> Result<KnownDependencies, String> {
        let requirements = package
            .depends()?
            .iter()
            .map(|group| self.requirement(group))
            .collect();
        // resolvo's `constrains` limit the versions of other packages without requiring them.
        let mut constrains = Vec::new();
        for relation in package.conflicts()? {
            // A package may conflict with a virtual name that it also provides. That conflict
            // applies only to the other providers.
            for name in self
                .index
                .names_for(&relation)
                .filter(|name| *name != package.name)
            {
                constrains.push(self.version_set(
                    name,
                    &format!("(other than {relation})"),
                    |other| !other.satisfies(&relation),
                ));
            }
        }
        Ok(KnownDependencies {
            requirements,
            constrains,
        })
    }

    /// Returns the reason why `package` must not be chosen, if there is one.
    fn exclusion_reason(&self, package: &DebPackage) -> Option<String> {
        let pin = self.problem.pinned.get(&package.name);
        if let Some(pin) = pin
            && *pin != package.version
        {
            return Some(format!("the recipe needs version {pin}"));
        }
        if package.origin == Origin::Base {
            return None;
        }
        let installed = self.index.installed(&package.name);
        if pin.is_none() && installed.is_some_and(|installed| installed.version >= package.version)
        {
            return Some("the base image has that version or a newer one".into());
        }
        is_driver(&package.name).then(|| "it is part of the driver".into())
    }
}

impl Interner for AptProvider<'_, '_> {
    type NameId = NameId;
    type SolvableId = SolvableId;

    fn display_solvable(&self, id: SolvableId) -> impl Display + '_ {
        self.package(id).to_string()
    }

    fn display_merged_solvables(&self, ids: &[SolvableId]) -> impl Display + '_ {
        let count_suffix = if ids.len() > 1 {
            format!(" (and {} more)", ids.len() - 1)
        } else {
            String::new()
        };
        ids.first()
            .map(|id| format!("{}{count_suffix}", self.package(*id)))
            .unwrap_or_default()
    }

    fn display_name(&self, name: NameId) -> impl Display + '_ {
        self.pool.resolve_package_name(name)
    }

    fn display_version_set(&self, set: VersionSetId) -> impl Display + '_ {
        &self.pool.resolve_version_set(set).label
    }

    fn display_string(&self, id: StringId) -> impl Display + '_ {
        self.pool.resolve_string(id)
    }

    fn version_set_name(&self, set: VersionSetId) -> NameId {
        self.pool.resolve_version_set_package_name(set)
    }

    fn solvable_name(&self, id: SolvableId) -> NameId {
        self.pool.resolve_solvable(id).name
    }

    fn version_sets_in_union(
        &self,
        union: VersionSetUnionId,
    ) -> impl Iterator<Item = VersionSetId> {
        self.pool.resolve_version_set_union(union)
    }

    fn resolve_condition(&self, condition: ConditionId) -> Condition {
        self.pool.resolve_condition(condition).clone()
    }
}

impl DependencyProvider for AptProvider<'_, '_> {
    async fn filter_candidates(
        &self,
        candidates: &[SolvableId],
        set: VersionSetId,
        inverse: bool,
    ) -> Vec<SolvableId> {
        let positions = &self.pool.resolve_version_set(set).positions;
        candidates
            .iter()
            .copied()
            .filter(|id| positions.contains(&self.pool.resolve_solvable(*id).record) != inverse)
            .collect()
    }

    async fn get_candidates(&self, name: NameId) -> Option<Candidates> {
        let count = self
            .index
            .versions(self.pool.resolve_package_name(name))
            .len();
        let intern = || {
            (0..count)
                .map(|position| self.pool.intern_solvable(name, position))
                .collect()
        };
        let candidates = self
            .solvables
            .borrow_mut()
            .entry(name)
            .or_insert_with(intern)
            .clone();
        let excluded = candidates.iter().filter_map(|id| {
            Some((
                *id,
                self.pool
                    .intern_string(self.exclusion_reason(self.package(*id))?),
            ))
        });
        Some(Candidates {
            excluded: excluded.collect(),
            candidates,
            ..Candidates::default()
        })
    }

    async fn sort_candidates(&self, _: &SolverCache<Self>, ids: &mut [SolvableId]) {
        ids.sort_by_key(|id| {
            let package = self.package(*id);
            let is_preferred = self.problem.preferred.get(&package.name) == Some(&package.version);
            (
                package.origin != Origin::Base,
                !is_preferred,
                self.pool.resolve_solvable(*id).record,
            )
        });
    }

    async fn get_dependencies(&self, id: SolvableId) -> Dependencies {
        match self.dependencies(self.package(id)) {
            Ok(known) => Dependencies::Known(known),
            Err(why) => Dependencies::Unknown(self.pool.intern_string(why)),
        }
    }
}
