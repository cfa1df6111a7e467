//! Compares a lock's debs and its main components, such as CUDA, with what the repositories have.

use std::collections::BTreeMap;

use super::{DebSources, PackageIndex, pins};
use crate::check::{self, Stack};
use crate::formats::deb::Origin;
use crate::model::facts::{CudnnRelease, ToolkitRelease};
use crate::model::version::{CudaVersion, VersionReq, leading_numbers};
use crate::model::{Cause, DebVersion, Finding, Result, Severity};
use crate::plan::layers::{self, AptLibrary, Component, LayerFiles, LayerSpec};
use crate::plan::lock::{Ecosystem, Lock, LockEntryKind};
use crate::recipe::InstallMethod;
use crate::resolve::Locker;
use crate::resolve::outdated::{OutdatedPackage, OutdatedReport, UpdateTrial};

impl Locker<'_> {
    pub async fn add_outdated_debs_and_components(
        &self,
        trial: UpdateTrial<'_>,
        report: &mut OutdatedReport,
    ) -> Result<()> {
        let stack = trial.lock.verdict(self.recipe).stack;
        let mut specs = layers::layer_specs(self.recipe, &stack);
        // An installer is large, and has no newer versions.
        specs.retain(|spec| !matches!(spec.files, Some(LayerFiles::Installer(_))));
        let sources = self.read_deb_sources(&stack, &specs).await?;

        let packages = &mut report.packages;
        let toolkits = 0..trial
            .lock
            .stack
            .cuda
            .len()
            .min(self.recipe.cuda.toolkits.len());
        packages.extend(toolkits.filter_map(|it| self.outdated_toolkit(it, &sources.index, trial)));
        packages.extend(self.outdated_libraries(&sources.index, &stack, &specs, trial));

        let mut lock = trial.lock.clone();
        if lock.base == sources.base {
            lock.base_debs = sources.base_debs.clone();
        }
        packages.extend(self.outdated_debs(
            &sources,
            UpdateTrial {
                lock: &lock,
                ..trial
            },
        ));
        if !lock.knows_base_debs() {
            let message =
                "the lock does not list the base image's packages, so they are not checked";
            let fix = "run `cudabox lock` on the recipe, which records them";
            (self.context.terminal).emit(Finding::warning(Cause::NotTested, message).with_fix(fix));
        }
        report.may_miss_security_updates =
            !lock.knows_base_debs() || !sources.index.has_security_suite();
        Ok(())
    }

    fn outdated_debs(&self, sources: &DebSources, trial: UpdateTrial) -> Vec<OutdatedPackage> {
        let UpdateTrial { lock, updated, .. } = trial;
        let index = &sources.index;
        let after_update = updated.map(Lock::deb_versions).unwrap_or_default();
        let is_base_tried = updated.is_some_and(|it| it.base.is_some() == lock.base.is_some());
        let origins = lock
            .installed_debs()
            .map(|deb| (deb.name.as_str(), deb.source));
        let origins = BTreeMap::from_iter(origins);

        let compare = |(name, locked): (&str, &DebVersion)| {
            let mut pins = self.recipe.apt.iter();
            let pin = pins.find(|pin| pin.name == name && pin.version.is_some());
            let is_in_base = lock.base_debs.keys().any(|own| own.as_str() == name);
            // NVIDIA's versions belong to a release of CUDA or of a library, which has its own row.
            let is_nvidias = origins.get(name).is_some_and(|it| it.is_from_nvidia());
            let security = (index.security_version(name)).filter(|it| !is_nvidias && it > locked);
            let newest = index.newest_version(name).filter(|_| !is_nvidias);
            let mut allowed = after_update.get(name).copied();
            if is_in_base && !is_base_tried {
                allowed = security.as_ref().filter(|_| pin.is_none()).or(Some(locked));
            } else if is_in_base {
                // An update keeps the patches that the trial does not start from.
                allowed = allowed.map(|allowed| allowed.max(locked));
            }

            let package = OutdatedPackage::of(name, LockEntryKind::Deb, locked, allowed, newest)?;
            let is_patchable = allowed >= security.as_ref();
            let reasons = Vec::from_iter(pin.map(|pin| format!("the pin `{pin}`")));
            let package = package.held_by(reasons, || {
                if is_in_base && is_patchable {
                    "the base image".into()
                } else {
                    trial.dependency_reason(&Ecosystem::Deb.id(name))
                }
            });
            Some(OutdatedPackage {
                security: security.is_some(),
                ..package
            })
        };
        lock.deb_versions()
            .into_iter()
            .filter_map(compare)
            .collect()
    }

    fn outdated_toolkit(
        &self,
        position: usize,
        index: &PackageIndex,
        trial: UpdateTrial,
    ) -> Option<OutdatedPackage> {
        let requested = &self.recipe.cuda.toolkits[position];
        let known = ToolkitRelease::all().iter().map(|it| it.cuda.clone());
        let newest = match requested.from {
            InstallMethod::Base => return None,
            InstallMethod::Nvidia => {
                pins::toolkit_releases(index.packages_from(Origin::Nvidia)).pop()
            }
            InstallMethod::Conda => known.max().map(|newest| newest.series()),
            _ => known.max(),
        };
        let locked = &trial.lock.stack.cuda[position];
        let allowed = trial.updated.and_then(|it| it.stack.cuda.get(position));
        let kind = LockEntryKind::Component;
        let package = OutdatedPackage::of("cuda", kind, locked, allowed, newest.as_ref())?;

        let mut reasons = Vec::new();
        if let Some(newest) = &newest {
            if !requested.version.matches(newest) {
                reasons.push(format!("the pin `cuda: {}`", requested.version));
            }
            reasons.extend(self.objection_to(position, newest, trial.lock));
        }
        if reasons.is_empty() {
            reasons = trial.reported_reasons("cuda");
        }
        Some(package.held_by(reasons, || {
            format!("what `from: {}` offers", requested.from)
        }))
    }

    /// Returns what the compatibility rules would say against this toolkit, such as that a target's
    /// driver is too old for it.
    fn objection_to(&self, position: usize, version: &CudaVersion, lock: &Lock) -> Option<String> {
        let mut recipe = self.recipe.clone();
        recipe.cuda.toolkits[position].version = VersionReq::Prefix(version.clone());
        let mut offered = vec![None; recipe.cuda.toolkits.len()];
        if recipe.cuda.toolkits[position].from == InstallMethod::Nvidia {
            offered[position] = Some(vec![version.clone()]);
        }
        let current = lock.verdict(self.recipe).findings;
        let is_objection = |finding: &Finding| {
            finding.severity != Severity::Note
                && finding.cause != Cause::NotInTables
                && current.iter().all(|other| other.message != finding.message)
        };
        let mut findings = check::check_among(&recipe, &offered).findings.into_iter();
        Some(findings.find(is_objection)?.message)
    }

    /// Compares cuDNN, NCCL, TensorRT and a standalone Python. conda's are among its packages.
    fn outdated_libraries(
        &self,
        index: &PackageIndex,
        stack: &Stack,
        specs: &[LayerSpec],
        trial: UpdateTrial,
    ) -> Vec<OutdatedPackage> {
        let locked = trial.lock.versions();
        let allowed = trial.updated.map(Lock::versions).unwrap_or_default();
        let compare = |spec: &LayerSpec| {
            let mut newest = None;
            match (spec.provides, &spec.files) {
                (Some(Component::Cudnn), _) if trial.lock.stack.cudnn_shared => return None,
                (Some(Component::Cudnn), _) if spec.library.is_none() => {
                    let known = CudnnRelease::all().iter().map(|it| it.cudnn.to_string());
                    newest = known.filter_map(|version| numbers_of(&version)).max();
                }
                (Some(Component::Cudnn | Component::Nccl | Component::Tensorrt), _)
                | (None, Some(LayerFiles::Python(_))) => {}
                _ => return None,
            }
            if let Some(library) = &spec.library {
                let for_toolkit = index.nvidia_versions(&library.names[0]).filter(|package| {
                    AptLibrary::built_for(&package.version)
                        .is_none_or(|cuda| cuda.major() == library.cuda.major())
                });
                newest = for_toolkit
                    .filter_map(|it| numbers_of(it.version.as_str()))
                    .max();
            }

            let name = spec.name.as_str();
            let locked = numbers_of(locked.get(name)?)?;
            let allowed = allowed.get(name).and_then(|version| numbers_of(version));
            let kind = LockEntryKind::Component;
            let package =
                OutdatedPackage::of(name, kind, &locked, allowed.as_ref(), newest.as_ref())?;

            let requested = trial.lock.asked.get(name).and_then(|values| values.first());
            let pin = requested
                .map(|line| leading_numbers(line))
                .unwrap_or_default();
            let mut reasons = trial.reported_reasons(name);
            if !leading_numbers(&package.newest).starts_with(&pin) {
                reasons.splice(..0, requested.map(|pin| format!("the pin `{name}: {pin}`")));
            }
            let cuda = stack.toolkit().version.series();
            Some(package.held_by(reasons, || {
                format!("what suits CUDA {cuda}, the targets and the frameworks")
            }))
        };
        specs.iter().filter_map(compare).collect()
    }
}

/// Returns the leading numbers of a version. Debian's order compares any such numbers correctly.
fn numbers_of(version: &str) -> Option<DebVersion> {
    let numbers = Vec::from_iter(leading_numbers(version).iter().map(u32::to_string));
    numbers.join(".").parse().ok()
}
