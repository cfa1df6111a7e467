//! Moves some or all of a lock's versions forward.

use pep440_rs::VersionSpecifier;
use pep508_rs::PackageName;

use super::apt::PatchRequest;
use super::base::lock_image;
use super::python::ExistingPackages;
use super::{Locker, Resolver, check_up_to_date, lock};
use crate::model::{Error, LogError, Result, closest_match, requirement_with_versions};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{CondaPackage, Lock, Wheel, error_in_stage};
use crate::recipe::Recipe;

/// Which versions `cudabox lock` moves, beyond what an edit of the recipe requires.
#[derive(Clone, PartialEq)]
pub enum Upgrade {
    Nothing,
    Everything,
    /// Only the debs that have a security update from the distribution.
    Security,
    Packages(UpgradeNames),
}

/// The values of `--upgrade-package`: packages of any kind, components such as `cuda`, and `base`.
#[derive(Clone, PartialEq)]
pub struct UpgradeNames(Vec<String>);

impl UpgradeNames {
    pub fn new(names: &[String]) -> Self {
        // `outdated` lists a stage's package as `STAGE/NAME`.
        let names = names
            .iter()
            .map(|name| name.split_once('/').map_or(name.as_str(), |(_, name)| name));
        Self(names.map(|name| name.trim().to_lowercase()).collect())
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|own| own == name)
    }

    fn has_python_package(&self, name: &PackageName) -> bool {
        self.0.iter().any(|own| own.parse().as_ref() == Ok(name))
    }

    fn has_conda_package(&self, package: &CondaPackage) -> bool {
        self.has(package.name.as_str())
            || (package.provides.keys()).any(|name| self.has_python_package(name))
    }

    /// Returns whether `name` is among these in any spelling.
    pub fn includes(&self, name: &str) -> bool {
        self.has(name)
            || name
                .parse()
                .is_ok_and(|name| self.has_python_package(&name))
    }

    /// Fails if a name is in none of `locks`, as after a typing mistake.
    pub fn require_locked(&self, locks: &[&Lock]) -> Result<()> {
        let mut known = Vec::new();
        for lock in locks.iter().flat_map(|lock| lock.with_stages()) {
            known.extend(lock.packages().into_keys().map(|id| id.name));
            known.extend(lock.versions().into_keys());
            known.extend(lock.base.as_ref().map(|_| "base".to_owned()));
            known.extend(lock.depends.wheel.keys().cloned());
            let wheels = lock.wheels.iter().chain(python_wheels(lock));
            known.extend(wheels.map(|wheel| wheel.name.to_string()));
            let from_conda = conda_packages(lock).flat_map(|package| package.provides.keys());
            let in_groups = lock.work.iter().flat_map(|work| &work.extensions);
            known.extend((from_conda.chain(in_groups.map(|it| &it.name))).map(ToString::to_string));
        }
        for name in &self.0 {
            let only = Self(vec![name.clone()]);
            if known.iter().any(|known| only.includes(known)) {
                continue;
            }
            let fix = match closest_match(name, known.iter().map(String::as_str)) {
                Some(similar) => format!("did you mean `{similar}`?"),
                None => "give a name without a version, as `cudabox outdated` lists it; after an \
                         edit or an upgrade of cudabox, run `cudabox lock` first"
                    .into(),
            };
            return Err(Error::input(
                format!("the lock has no package `{name}`"),
                fix,
            ));
        }
        Ok(())
    }

    /// Returns `lock` without the named packages, so that the resolver chooses them afresh.
    fn remove_from(&self, lock: &Lock) -> Lock {
        // The packages of CUDA or cuDNN share one version, so naming one moves its whole layer.
        let nvidia_debs = (lock.debs.iter())
            .filter(|deb| deb.source.is_from_nvidia() && self.has(deb.name.as_str()));
        let wheels = (lock.wheels.iter()).filter(|wheel| self.has_python_package(&wheel.name));
        let layers = (nvidia_debs.map(|deb| &deb.layer)).chain(wheels.map(|wheel| &wheel.layer));
        let mut components = Vec::from_iter(layers.filter_map(|layer| component_of(layer)));
        components.extend(COMPONENTS.into_iter().filter(|name| self.has(name)));
        let moves = |layer: &str| component_of(layer).is_some_and(|it| components.contains(&it));

        let mut lock = lock.clone();
        if moves("cuda") {
            lock.stack.cuda.clear();
        }
        lock.stack.cudnn.take_if(|_| moves("cudnn"));
        lock.stack.python.take_if(|_| moves("python"));
        lock.base.take_if(|_| self.has("base"));
        lock.debs.retain(|deb| {
            !(self.has(deb.name.as_str()) || (deb.source.is_from_nvidia() && moves(&deb.layer)))
        });
        (lock.wheels).retain(|wheel| !self.has_python_package(&wheel.name) && !moves(&wheel.layer));
        (lock.extensions).retain(|extension| !self.has_python_package(&extension.name));
        if let Some(conda) = &mut lock.conda {
            (conda.packages).retain(|package| !self.has_conda_package(package));
        }
        if let Some(work) = &mut lock.work {
            (work.wheels).retain(|wheel| !self.has_python_package(&wheel.name));
            (work.extensions).retain(|extension| !self.has_python_package(&extension.name));
        }
        for stage in lock.stages.values_mut() {
            *stage = self.remove_from(stage);
        }
        lock
    }
}

const COMPONENTS: [&str; 5] = ["cuda", "cudnn", "nccl", "tensorrt", "python"];

/// Returns the component that a layer installs. A toolkit's layer is named like `cuda-12.9`.
fn component_of(layer: &str) -> Option<&'static str> {
    let first_word = layer.split('-').next();
    COMPONENTS.into_iter().find(|it| Some(*it) == first_word)
}

/// Returns the wheels of the Python environment, with those of the groups for `run`.
pub(super) fn python_wheels(lock: &Lock) -> impl Iterator<Item = &Wheel> {
    let own = lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER);
    own.chain(lock.work.iter().flat_map(|work| &work.wheels))
}

pub(super) fn conda_packages(lock: &Lock) -> impl Iterator<Item = &CondaPackage> {
    lock.conda.iter().flat_map(|conda| &conda.packages)
}

/// Locks `recipe`, and moves the versions of `previous` that `upgrade` names.
pub async fn upgrade(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    previous: Option<&Lock>,
    upgrade: &Upgrade,
) -> Result<Lock> {
    let relock = |previous, update| Box::pin(lock(resolver, recipe, previous, update));
    let Some(previous) = previous else {
        return relock(None, *upgrade == Upgrade::Everything).await;
    };
    let mut request = PatchRequest::default();
    let relocked = match upgrade {
        Upgrade::Nothing => return relock(Some(previous), false).await,
        Upgrade::Everything => relock(Some(previous), true).await?,
        Upgrade::Security => {
            request.takes_security_updates = true;
            let matches = check_up_to_date(previous, recipe).await;
            match matches.ok_or_log("keep the lock as it is") {
                Some(()) => previous.clone(),
                None => relock(Some(previous), false).await?,
            }
        }
        Upgrade::Packages(names) => {
            request.newest = &names.0;
            Box::pin(upgrade_packages(resolver, recipe, previous, names)).await?
        }
    };

    let mut lock = patch(resolver, recipe, &relocked, Some(previous), request).await?;
    for (name, stage) in relocked.stage_recipes(recipe) {
        let earlier = previous.stages.get(&name);
        let patched = patch(resolver, &stage, relocked.stage(&name)?, earlier, request).await;
        let patched = patched.map_err(|error| error_in_stage(&name, error))?;
        lock.stages.insert(name, patched);
    }
    lock.format = lock.required_format();
    Ok(lock.keeping_date_if_unchanged(Some(previous)))
}

/// Adds the patches of `request` to one image, and those of `previous` that it has lost.
async fn patch(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &Lock,
    previous: Option<&Lock>,
    request: PatchRequest<'_>,
) -> Result<Lock> {
    let versions = lock.deb_versions();
    let on_same_os = previous.filter(|previous| previous.asked.get("os") == lock.asked.get("os"));
    let mut lost = Vec::from_iter(on_same_os.iter().flat_map(|it| &it.patches).cloned());
    lost.retain(|patch| (versions.get(patch.name.as_str())).is_some_and(|it| **it < patch.version));
    let names_deb = (request.newest.iter()).any(|name| versions.contains_key(name.as_str()));
    if !request.takes_security_updates && !names_deb && lost.is_empty() {
        return Ok(lock.clone());
    }
    let earlier = [lock.patches.clone(), lost].concat();
    let request = PatchRequest {
        earlier: &earlier,
        ..request
    };
    let locker = Locker::new(
        resolver,
        recipe,
        Some(lock),
        false,
        ExistingPackages::default(),
    );
    let patched = Box::pin(locker.repatch(lock, request)).await?;
    Ok(patched.keeping_date_if_unchanged(previous))
}

/// Moves the named packages to the newest versions that the recipe allows, and others only as far
/// as that requires.
async fn upgrade_packages(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    previous: &Lock,
    names: &UpgradeNames,
) -> Result<Lock> {
    if let Some(base) = recipe.base_image().filter(|_| names.has("base")) {
        lock_image(resolver.context, recipe.arch, &base, None, true).await?;
    }
    let relock = async |resolver: Resolver<'_>, recipe: &Recipe, preferred: &Lock| {
        Box::pin(lock(resolver, recipe, Some(preferred), false)).await
    };
    let mut preferred = names.remove_from(previous);
    let has_wheel = python_wheels(previous).any(|wheel| names.has_python_package(&wheel.name));
    let has_conda = conda_packages(previous).any(|package| names.has_conda_package(package));
    if !has_wheel && !has_conda {
        return relock(resolver, recipe, &preferred).await;
    }

    // A solver may keep an old version because it prefers the locked versions of its neighbours. So
    // one trial finds the newest version that fits at all, and a second makes room for it.
    let mut context = resolver.context.clone();
    context.terminal = context.terminal.for_subtask();
    let quiet = Resolver {
        context: &context,
        ..resolver
    };
    let mut unrestricted = preferred.clone();
    if has_wheel {
        unrestricted
            .wheels
            .retain(|wheel| wheel.layer != VENV_LAYER);
        unrestricted.work = None;
    }
    unrestricted.conda.take_if(|_| has_conda);
    let newest = relock(quiet, recipe, &unrestricted).await?;
    let forced = relock(
        quiet,
        &with_lower_bounds(recipe, &newest, names),
        &preferred,
    )
    .await;
    if let Some(forced) = forced.ok_or_log("require the newest versions") {
        preferred = forced;
    }
    relock(resolver, recipe, &preferred).await
}

/// Returns a recipe that needs at least the versions that the named packages have in `newest`.
fn with_lower_bounds(recipe: &Recipe, newest: &Lock, names: &UpgradeNames) -> Recipe {
    let mut recipe = recipe.clone();
    for wheel in python_wheels(newest).filter(|wheel| names.has_python_package(&wheel.name)) {
        let version = wheel.version.clone().without_local();
        let at_least = VersionSpecifier::greater_than_equal_version(version);
        let constraint = requirement_with_versions(&wheel.name, at_least.into());
        if let Some(work) = &mut recipe.work {
            work.constraints.push(constraint.clone());
        }
        recipe.constraints.push(constraint);
    }
    if let Some(conda) = &mut recipe.conda {
        let named = conda_packages(newest).filter(|package| names.has_conda_package(package));
        let specs = named.map(|package| format!("{}>={}", package.name, package.version));
        conda
            .packages
            .extend(specs.filter_map(|it| it.parse().ok()));
    }
    recipe
}
