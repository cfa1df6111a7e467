//! Chooses the patches of an image: newer versions of debs that its base or its layers have.
//!
//! Patches are installed last, in a layer of their own. The layers below then keep their bytes when
//! a security update arrives, so nobody builds or pulls them again.

use std::collections::{BTreeMap, BTreeSet};

use super::layering::lock_entry;
use super::{AptProblem, AptSolution, DebSources, PackageIndex, solve};
use crate::formats::deb::{DebPackage, Origin, Relation};
use crate::model::{Cause, DebVersion, Error, Finding, LogError, Result, join_words};
use crate::plan::layers::{SECURITY_LAYER, layer_specs};
use crate::plan::lock::{Deb, DependencyNames, Lock};
use crate::recipe::Recipe;
use crate::resolve::Locker;

/// Which packages should be newer than they are below the patches.
#[derive(Clone, Copy, Default)]
pub struct PatchRequest<'a> {
    /// The patches of an earlier lock. No package goes back to an older version.
    pub earlier: &'a [Deb],
    pub takes_security_updates: bool,
    /// The packages to move to their newest version.
    pub newest: &'a [String],
}

impl Locker<'_> {
    /// Returns the patches for the `installed` packages, and all packages after patching.
    pub(super) fn lock_patches<'s>(
        &self,
        sources: &'s DebSources,
        installed: &AptSolution<'s>,
        request: PatchRequest,
    ) -> Result<(Vec<Deb>, AptSolution<'s>)> {
        let is_held = |package: &DebPackage| is_held(self.recipe, &sources.index, package);
        let (solution, refused) = solve_patches(&sources.index, installed, is_held, request);
        if !refused.is_empty() {
            let message = format!("cannot update to {}", join_words(refused, "or"));
            let fix = "a pinned version or a conflict prevents it: see `cudabox outdated`";
            (self.context.terminal).emit(Finding::warning(Cause::HeldBack, message).with_fix(fix));
        }
        let mut patches = Vec::new();
        for (name, package) in &solution {
            if (installed.get(name)).is_none_or(|old| old.version != package.version) {
                patches.extend(lock_entry(sources, package, SECURITY_LAYER)?);
            }
        }
        Ok((patches, solution))
    }

    /// Returns `lock` with other patches. Nothing else moves, even if the mirror has lost it.
    pub async fn repatch(&self, lock: &Lock, request: PatchRequest<'_>) -> Result<Lock> {
        let stack = lock.verdict(self.recipe).stack;
        let specs = layer_specs(self.recipe, &stack);
        let mut sources = self.read_deb_sources(&stack, &specs).await?;
        if sources.base != lock.base {
            let message = "the locked base image is no longer available, so it cannot be patched";
            let fix = "load the old image, or run `cudabox lock` to use the new one";
            return Err(Error::refused(Cause::BaseMismatch, message, fix));
        }
        if request.takes_security_updates && !sources.index.has_security_suite() {
            let message = format!("the mirror has no security updates for {}", self.recipe.os);
            let fix = "use a complete mirror";
            return Err(Error::external(Cause::NotOnMirror, message, fix));
        }

        let is_lost = |deb: &&Deb| find_locked(&sources.index, deb).is_none();
        let lost = Vec::from_iter(lock.debs.iter().filter(is_lost));
        let stand_ins = Vec::from_iter(lost.iter().map(|deb| {
            let mut versions = sources.index.versions(deb.name.as_str()).iter();
            let listed = versions.find(|package| package.origin != Origin::Base);
            let name = deb.name.as_str();
            DebPackage::stand_in(name, &deb.version, deb.source, self.recipe.arch, listed)
        }));
        sources.index.add_packages(stand_ins);

        let index = &sources.index;
        let locked = lock.debs.iter().filter_map(|deb| find_locked(index, deb));
        let installed = index.packages_from(Origin::Base).chain(locked);
        let installed = AptSolution::from_iter(installed.map(|it| (it.name.as_str(), it)));
        let (patches, solution) = self.lock_patches(&sources, &installed, request)?;
        let files = |debs: &[Deb]| Vec::from_iter(debs.iter().map(|deb| deb.blob));
        if files(&patches) == files(&lock.patches) {
            return Ok(lock.clone());
        }
        self.note_lost_debs(&lost);

        let mut patched = lock.clone();
        patched.depends.deb = dependency_names(index, &solution);
        // A stand-in does not know its dependencies.
        for name in lost.iter().map(|deb| deb.name.to_string()) {
            if patches.iter().all(|patch| patch.name.as_str() != name) {
                patched.depends.deb.remove(&name);
                let known = lock.depends.deb.get(&name).cloned();
                patched.depends.deb.extend(known.map(|known| (name, known)));
            }
        }
        patched.base_debs = sources.base_debs.clone();
        patched.patches = patches;
        patched.debs_date = Some(lock.debs_date.unwrap_or(lock.date));
        patched.date = self.context.started;
        Ok(patched)
    }

    fn note_lost_debs(&self, lost: &[&Deb]) {
        let Some(Deb { name, version, .. }) = lost.first() else {
            return;
        };
        let others = match lost.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let message = format!(
            "the unchanged layers have {name} {version}{others}, which the mirror no longer lists; \
             a build with an empty cache may need the distribution's snapshot service"
        );
        let fix = "`cudabox lock` replaces them, and their layers are then built again";
        (self.context.terminal).emit(Finding::note(Cause::NotOnMirror, message).with_fix(fix));
    }
}

fn find_locked<'a>(index: &'a PackageIndex, deb: &Deb) -> Option<&'a DebPackage> {
    let mut versions = index.versions(deb.name.as_str()).iter();
    versions.find(|package| package.version == deb.version && package.origin != Origin::Base)
}

/// Returns whether no patch may replace the package: it is pinned, or is a part of CUDA.
fn is_held(recipe: &Recipe, index: &PackageIndex, package: &DebPackage) -> bool {
    let mut files = index.versions(&package.name).iter().flat_map(|it| &it.file);
    let is_in_distro_toolkit = files.any(|(path, _)| path.contains("/nvidia-cuda-toolkit/"));
    package.origin.is_from_nvidia()
        || is_in_distro_toolkit
        || (recipe.apt.iter()).any(|pin| pin.name == package.name && pin.version.is_some())
}

/// Returns the packages after patching, and the updates that could not be made.
pub(super) fn solve_patches<'a>(
    index: &'a PackageIndex,
    installed: &AptSolution<'a>,
    is_held: impl Fn(&DebPackage) -> bool,
    request: PatchRequest,
) -> (AptSolution<'a>, Vec<String>) {
    let earlier = request.earlier.iter();
    let earlier = BTreeMap::from_iter(earlier.map(|deb| (deb.name.as_str(), &deb.version)));
    let mut problem = AptProblem::default();
    let mut wanted = Vec::new();
    for name in BTreeSet::from_iter(installed.keys().copied().chain(earlier.keys().copied())) {
        let current = installed.get(name);
        let security = index.security_version(name);
        let is_named = request.newest.iter().any(|named| named == name);
        let floors = BTreeSet::from_iter(
            [
                earlier.get(name).map(|version| (*version).clone()),
                security.clone().filter(|_| request.takes_security_updates),
                (index.newest_version(name).cloned()).filter(|_| is_named),
            ]
            .into_iter()
            .flatten()
            .filter(|floor| current.is_none_or(|current| *floor > current.version)),
        );
        // If the mirror has lost a patch, the next security update is the smallest step.
        let is_listed = |version: &DebVersion| {
            (index.versions(name).iter()).any(|package| package.version == *version)
        };
        let preferred = match floors.last() {
            Some(floor) if is_listed(floor) => Some(floor.clone()),
            Some(floor) => security.filter(|security| security > floor),
            None => current.map(|current| current.version.clone()),
        };
        (problem.preferred).extend(preferred.map(|version| (name.to_owned(), version)));

        let Some(current) = current else { continue };
        (problem.requested).push(Relation::at_least(name, &current.version));
        if is_held(current) {
            (problem.pinned).insert(name.to_owned(), current.version.clone());
        }
        wanted.extend(floors.into_iter().map(|floor| (name, floor)));
    }
    if wanted.is_empty() {
        return (installed.clone(), Vec::new());
    }

    let required = problem.requested.clone();
    let mut solve_with = |floors: &[(&str, DebVersion)]| {
        let floors = floors.iter();
        let floors = floors.map(|(name, floor)| Relation::at_least(name, floor));
        problem.requested = floors.chain(required.iter().cloned()).collect();
        solve(index, &problem).ok_or_log("take these updates together")
    };
    if let Some(solution) = solve_with(&wanted) {
        return (solution, Vec::new());
    }
    // One update that cannot be made must not keep the others out.
    let mut solution = installed.clone();
    let mut accepted = Vec::new();
    let mut refused = Vec::new();
    for (name, floor) in wanted {
        accepted.push((name, floor.clone()));
        if let Some(better) = solve_with(&accepted) {
            solution = better;
        } else {
            accepted.pop();
            refused.push(format!("{name} {floor}"));
        }
    }
    (solution, refused)
}

/// Returns what each package of `solution` needs. Of several alternatives, the first counts.
pub(super) fn dependency_names(index: &PackageIndex, solution: &AptSolution) -> DependencyNames {
    let provider = |relation: &Relation| {
        let mut chosen = index.names_for(relation).filter_map(|it| solution.get(it));
        Some(chosen.find(|it| it.satisfies(relation))?.name.as_str())
    };
    let entry = |package: &&DebPackage| {
        let groups = package.depends().ok_or_log("read a deb's dependencies")?;
        let needed = groups.iter().filter_map(|it| it.iter().find_map(provider));
        let needed = Vec::from_iter(BTreeSet::from_iter(needed));
        Some((package.name.clone(), needed.join(" ")))
    };
    solution.values().filter_map(entry).collect()
}
