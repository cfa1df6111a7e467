//! Compares a lock's conda packages with what their channels have.

use futures::{StreamExt, TryStreamExt, stream};
use rattler_conda_types::Version;

use super::candidates::CondaCatalog;
use crate::model::Result;
use crate::model::conda::CondaSpec;
use crate::plan::lock::{CondaPackage, Ecosystem, LockEntryKind, dependency_name};
use crate::recipe::Conda;
use crate::resolve::Locker;
use crate::resolve::outdated::{OutdatedPackage, UpdateTrial};
use crate::resolve::upgrade::conda_packages;

const CONCURRENT_SHARDS: usize = 16;

/// A version with its build. Two builds of one number are variants, and neither is newer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct CondaRelease {
    version: Version,
    build_number: u64,
    build: String,
}

impl CondaRelease {
    fn of(package: &CondaPackage) -> Option<Self> {
        Some(Self {
            version: package.version.as_str().parse().ok()?,
            build_number: package.build_number,
            build: package.build.to_string(),
        })
    }
}

impl std::fmt::Display for CondaRelease {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.build.as_str() {
            "" => write!(f, "{}", self.version),
            build => write!(f, "{}={build}", self.version),
        }
    }
}

impl Locker<'_> {
    pub async fn outdated_conda(&self, trial: UpdateTrial<'_>) -> Result<Vec<OutdatedPackage>> {
        let Some(conda) = &self.recipe.conda else {
            return Ok(Vec::new());
        };
        let catalog = CondaCatalog::open(self.context, conda, self.recipe.arch, true).await?;
        let compare = async |package: &CondaPackage| -> Result<_> {
            let listed = catalog.named(package.name.as_str(), Some(&package.channel));
            let listed = listed.await?.into_iter();
            let versions = listed.filter_map(|it| it.entry.version.parse::<Version>().ok());
            Ok(compare(conda, package, versions.max(), trial))
        };
        let comparing = stream::iter(conda_packages(trial.lock).map(compare));
        let packages: Vec<_> = comparing.buffered(CONCURRENT_SHARDS).try_collect().await?;
        Ok(packages.into_iter().flatten().collect())
    }
}

fn compare(
    conda: &Conda,
    package: &CondaPackage,
    newest: Option<Version>,
    trial: UpdateTrial,
) -> Option<OutdatedPackage> {
    let name = package.name.as_str();
    let locked = CondaRelease::of(package)?;
    let updated = trial
        .updated
        .and_then(|it| it.conda.as_ref()?.package(name));
    let allowed = updated.and_then(CondaRelease::of).map(|allowed| {
        let is_variant =
            (&allowed.version, allowed.build_number) == (&locked.version, locked.build_number);
        if is_variant { locked.clone() } else { allowed }
    });
    // Which of its builds would fit is unknown, so only a newer version counts.
    let newest = newest.map(|version| CondaRelease {
        version,
        build_number: 0,
        build: String::new(),
    });
    let kind = LockEntryKind::Conda;
    let outdated = OutdatedPackage::of(name, kind, &locked, allowed.as_ref(), newest.as_ref())?;

    let newest = outdated.newest.split('=').next().unwrap_or_default();
    let pins = conda
        .specs_for(name)
        .filter(|it| !it.allows_version(newest));
    let mut reasons = Vec::from_iter(pins.map(|spec| format!("the pin `{spec}`")));
    if reasons.is_empty() {
        let limits = conda_packages(trial.updated.unwrap_or(trial.lock)).filter_map(|other| {
            let line = other.depends.iter().find(|line| {
                let excludes = |spec: CondaSpec| !spec.allows_version(newest);
                dependency_name(line) == name && line.parse().is_ok_and(excludes)
            })?;
            Some(format!("{}, which needs `{line}`", other.name))
        });
        reasons.extend(limits.take(1));
    }
    Some(outdated.held_by(reasons, || match conda.exclude_newer {
        Some(_) => "`exclude-newer`, or other packages' requirements".into(),
        None => trial.dependency_reason(&Ecosystem::Conda.id(name)),
    }))
}
