//! Compares a lock's Python packages with what their indexes have.

use std::collections::BTreeMap;

use pep440_rs::{Version, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement};

use super::UvInputs;
use crate::check::is_pin;
use crate::formats::wheel::Platform;
use crate::model::facts::{Framework, TORCH_FAMILY};
use crate::model::{
    Cause, Finding, Result, join_words, requirement_with_versions, torch_variant_of, versions_of,
};
use crate::plan::layers::{self, VENV_LAYER, WheelRequirements};
use crate::plan::lock::{Ecosystem, Lock, LockEntryKind, LockedExtension, Wheel, is_line_for};
use crate::recipe::{ExtensionSource, Recipe, SUPPORTED_LOCKS};
use crate::resolve::Locker;
use crate::resolve::outdated::{OutdatedPackage, OutdatedReport, UpdateTrial};
use crate::resolve::upgrade::python_wheels;

/// Returns the name of the lock file of the recipe's Python project, such as `uv.lock`.
pub fn project_lock_name(recipe: &Recipe) -> Option<&'static str> {
    let root = recipe.evaluation.project_root.as_ref()?;
    SUPPORTED_LOCKS
        .into_iter()
        .find(|it| root.join(it).exists())
}

impl Locker<'_> {
    pub async fn add_outdated_wheels(
        &self,
        trial: UpdateTrial<'_>,
        report: &mut OutdatedReport,
    ) -> Result<()> {
        let UpdateTrial { lock, updated, .. } = trial;
        let recipe = self.recipe.with_groups();
        let locked = self.packages_from_indexes(lock);
        let after_update = updated
            .map(|it| self.packages_from_indexes(it))
            .unwrap_or_default();
        let platform = recipe.platform(
            lock.stack
                .python
                .as_ref()
                .unwrap_or(&recipe.os.python_default),
        );
        let on_own_index = self.newest_versions(&locked, &platform).await?;
        // PyTorch stops adding releases to the index of an older CUDA.
        let of_variants = locked.iter().filter(|it| torch_variant(it).is_some());
        let without_variant = Vec::from_iter(of_variants.map(|wheel| Wheel {
            torch_index: None,
            index: None,
            ..wheel.clone()
        }));
        let on_default_index = self.newest_versions(&without_variant, &platform).await?;

        let specs = layers::layer_specs(recipe, &lock.verdict(recipe).stack).into_iter();
        let mut request = specs
            .filter(|spec| spec.name == VENV_LAYER)
            .filter_map(|spec| spec.wheels);
        let request = request.next().unwrap_or_default();
        let wheels_address = |name: &PackageName| {
            let extension = recipe.extensions.iter().find(|it| it.name == *name)?;
            extension.wheels.as_ref()
        };
        for wheel in &locked {
            let Wheel { name, version, .. } = wheel;
            let updated_wheel = after_update.iter().find(|wheel| wheel.name == *name);
            let allowed = updated_wheel.map(|wheel| &wheel.version);
            let newest = on_own_index.get(name).max(on_default_index.get(name));
            let Some(package) =
                OutdatedPackage::of(name, LockEntryKind::Wheel, version, allowed, newest)
            else {
                continue;
            };
            let mut reasons = Vec::from_iter(newest.and_then(|it| pin(recipe, lock, name, it)));
            reasons.extend(trial.reported_reasons(name.as_ref()));
            if let Some(variant) = torch_variant(wheel)
                && updated_wheel.is_none_or(|it| torch_variant(it) == Some(variant))
                && let Some(last) = on_own_index.get(name).filter(|last| Some(*last) < newest)
            {
                reasons.push(format!("PyTorch's `{variant}` builds, which end at {last}"));
            }
            report.packages.push(package.held_by(reasons, || {
                if let Some(address) = wheels_address(name) {
                    return format!("the wheels at {address} that fit the image");
                }
                let added = request.requirements.iter().chain(&request.constraints);
                match newest.and_then(|newest| find_limit(added, name, newest)) {
                    Some(_) => "what suits CUDA, the targets and the frameworks".into(),
                    None => trial.dependency_reason(&Ecosystem::Wheel.id(name)),
                }
            }));
        }
        report.packages.extend(
            updated
                .into_iter()
                .flat_map(|it| moved_with_update(lock, it)),
        );

        let unlisted = locked
            .iter()
            .filter(|it| !on_own_index.contains_key(&it.name));
        // A prebuilt wheel has been compared with the others at its own address.
        let unlisted =
            unlisted.filter(|it| updated.is_none() || wheels_address(&it.name).is_none());
        let unlisted = Vec::from_iter(unlisted.map(|wheel| &wheel.name));
        if !unlisted.is_empty() {
            report.may_miss_others = true;
            let message = format!(
                "the index has no release of {} to compare with",
                join_words(unlisted, "or")
            );
            let warning = Finding::warning(Cause::NotOnMirror, message);
            (self.context.terminal).emit(warning.with_fix("check CUDABOX_PYTHON_INDEX"));
        }
        Ok(())
    }

    /// Returns the wheels of the Python environment, and the packages that are built from an
    /// index's sdists.
    fn packages_from_indexes(&self, lock: &Lock) -> Vec<Wheel> {
        let recipe = self.recipe.with_groups();
        let is_from_index = |locked: &&LockedExtension| {
            let mut named = recipe.extensions.iter().filter(|it| it.name == locked.name);
            named.all(|extension| matches!(extension.source, ExtensionSource::Index(_)))
        };
        let sdists = extensions(lock).filter(is_from_index).filter_map(|locked| {
            Some(Wheel {
                index: recipe.indexes.get(&locked.name).cloned(),
                ..locked.as_source()?
            })
        });
        python_wheels(lock).cloned().chain(sdists).collect()
    }

    /// Asks uv for the newest release of each package that this platform can install.
    async fn newest_versions(
        &self,
        packages: &[Wheel],
        platform: &Platform,
    ) -> Result<BTreeMap<PackageName, Version>> {
        let mut newest = BTreeMap::new();
        let mut pending = vec![packages];
        while let Some(packages) = pending.pop().filter(|packages| !packages.is_empty()) {
            let any_version =
                |it: &Wheel| requirement_with_versions(&it.name, VersionSpecifiers::empty());
            let is_built = |it: &&Wheel| it.is_source() || it.layer == layers::EXTENSIONS_LAYER;
            let request = WheelRequirements {
                requirements: packages.iter().map(any_version).collect(),
                torch_index: (packages.iter())
                    .find_map(|it| Some(it.torch_index.as_ref()?.to_string())),
                from_source: (packages.iter().filter(is_built))
                    .map(|it| it.name.to_string())
                    .collect(),
                indexes: (packages.iter())
                    .filter_map(|it| Some((it.name.clone(), it.index.clone()?)))
                    .collect(),
                without_dependencies: true,
                ..WheelRequirements::default()
            };
            let uv = self.uv().await?;
            match uv.resolve(&request, platform, &UvInputs::default()).await {
                Ok(releases) => newest.extend(releases.into_iter().map(|it| (it.name, it.version))),
                // One package that the index has lost fails the whole request.
                Err(error) if error.has_cause(Cause::PackageConflict) => {
                    let (first, second) = packages.split_at(packages.len() / 2);
                    if !first.is_empty() {
                        pending.extend([first, second]);
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(newest)
    }
}

/// Returns the folder of PyTorch's index, such as `cu124`, that one of torch's own wheels is from.
fn torch_variant(wheel: &Wheel) -> Option<&str> {
    let named = wheel.index.as_ref().and_then(torch_variant_of);
    let variant = wheel.torch_index.as_ref().map(|it| it.as_str()).or(named);
    variant.filter(|_| TORCH_FAMILY.contains(&wheel.name.as_ref()))
}

fn extensions(lock: &Lock) -> impl Iterator<Item = &LockedExtension> {
    let in_groups = lock.work.iter().flat_map(|work| &work.extensions);
    lock.extensions.iter().chain(in_groups)
}

/// Returns what only an update can show to be behind: the wheels of CUDA's own layers, and the
/// packages from a git branch.
fn moved_with_update(lock: &Lock, updated: &Lock) -> Vec<OutdatedPackage> {
    let toolkit_wheels = lock.wheels.iter().filter(|wheel| wheel.layer != VENV_LAYER);
    let wheels = toolkit_wheels.filter_map(|wheel| {
        let mut others = updated.wheels.iter();
        let new = others.find(|new| (&new.name, &new.layer) == (&wheel.name, &wheel.layer))?;
        let kind = LockEntryKind::ToolkitWheel;
        OutdatedPackage::of(&wheel.name, kind, &wheel.version, Some(&new.version), None)
    });
    let commits = extensions(lock).filter_map(|old| {
        let new =
            extensions(updated).find(|new| new.name == old.name && new.commit != old.commit)?;
        let commit = new.commit.as_ref()?.to_string();
        Some(OutdatedPackage {
            name: old.name.to_string(),
            kind: LockEntryKind::Wheel,
            locked: old.commit.as_ref()?.to_string(),
            allowed: Some(commit.clone()),
            newest: commit,
            security: false,
            held_by: Vec::new(),
        })
    });
    wheels.chain(commits).collect()
}

/// Returns the first of `lines` that rules out this version of `name`.
fn find_limit<'a>(
    mut lines: impl Iterator<Item = &'a Requirement>,
    name: &PackageName,
    version: &Version,
) -> Option<&'a Requirement> {
    lines.find(|line| line.name == *name && !versions_of(line).contains(version))
}

/// Describes what the recipe, its project or its base says against the `newest` version of `name`.
fn pin(recipe: &Recipe, lock: &Lock, name: &PackageName, newest: &Version) -> Option<String> {
    // A project's lock becomes exact constraints, which unlike others are written in no file.
    let mut spans = (0..).map_while(|it| recipe.span_of(&format!("python.constraints.{it}")));
    let is_written = spans.any(|span| {
        (span.source.text.get(span.range.clone())).is_some_and(|line| is_line_for(line, name))
    });
    if let Some(file) = project_lock_name(recipe).filter(|_| !is_written)
        && let Some(constraint) = find_limit(recipe.constraints.iter(), name, newest)
        && versions_of(constraint).iter().any(is_pin)
    {
        return Some(file.into());
    }

    let framework = Framework::of_wheel(name.as_ref()).and_then(|it| recipe.frameworks.get(&it));
    let mut versions = Vec::from_iter(framework.map(|framework| &framework.version));
    for extension in recipe.extensions.iter().filter(|it| it.name == *name) {
        if let ExtensionSource::Index(requested) = &extension.source {
            versions.push(requested);
        }
    }
    let of_keys = versions
        .into_iter()
        .map(|it| requirement_with_versions(name, it.clone()));
    let of_keys = Vec::from_iter(of_keys);
    let own = [
        &recipe.overrides,
        &recipe.pip,
        &recipe.constraints,
        &of_keys,
    ];
    if let Some(line) = find_limit(own.into_iter().flatten(), name, newest) {
        return Some(format!("the pin `{line}`"));
    }
    let pins = &lock.stack.base.as_ref()?.pins;
    let of_base = [&pins.overrides, &pins.requirements, &pins.constraints];
    let of_base = Vec::from_iter(
        of_base
            .into_iter()
            .flatten()
            .filter_map(|it| it.parse().ok()),
    );
    find_limit(of_base.iter(), name, newest).map(|line| format!("the base's pin `{line}`"))
}
