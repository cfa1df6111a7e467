//! Finds the locked packages that have newer versions, and what holds each back.
//!
//! Three versions are compared. The *allowed* one is what a trial of `lock --update` chooses, and
//! the *newest* one is what the package's source offers for this platform, whatever the recipe says.

use std::fmt::Display;

use serde::Serialize;

use super::base::newest_digest;
use super::python::{ExistingPackages, project_lock_name};
use super::resolver::lock_preferring;
use super::{Locker, Resolver, Upgrade};
use crate::host::Context;
use crate::model::{Cause, Error, Finding, Result, Sha256, join_words};
use crate::plan::lock::{Lock, LockEntryKind, LockedBase, PackageId, lock_inputs};
use crate::recipe::{Base, Recipe};

/// A package that is older than the newest version of its source.
#[derive(Clone, PartialEq, Serialize)]
pub struct OutdatedPackage {
    pub name: String,
    pub kind: LockEntryKind,
    pub locked: String,
    /// It is `None` if an update would remove the package, or could not be tried.
    pub allowed: Option<String>,
    pub newest: String,
    /// Whether the distribution has a security update that is newer than `locked`.
    pub security: bool,
    /// What keeps the package below `newest`.
    pub held_by: Vec<String>,
}

impl OutdatedPackage {
    /// Returns `None` if neither `allowed` nor `newest` is newer than `locked`.
    pub(super) fn of<V: Ord + Display>(
        name: impl Display,
        kind: LockEntryKind,
        locked: &V,
        allowed: Option<&V>,
        newest: Option<&V>,
    ) -> Option<Self> {
        let newest = newest.max(allowed).filter(|newest| *newest > locked)?;
        Some(Self {
            name: name.to_string(),
            kind,
            locked: locked.to_string(),
            allowed: allowed.map(ToString::to_string),
            newest: newest.to_string(),
            security: false,
            held_by: Vec::new(),
        })
    }

    /// Records `reasons`, unless an update reaches the newest version. `fallback` stands in if
    /// there are none although an update is known to stop short.
    pub(super) fn held_by(
        mut self,
        reasons: Vec<String>,
        fallback: impl FnOnce() -> String,
    ) -> Self {
        self.held_by = match &self.allowed {
            Some(allowed) if *allowed == self.newest => Vec::new(),
            Some(_) if reasons.is_empty() => vec![fallback()],
            _ => reasons,
        };
        self.held_by.dedup();
        self
    }
}

#[derive(Default)]
pub struct OutdatedReport {
    pub packages: Vec<OutdatedPackage>,
    /// Whether a security update may be missing from `packages`. A warning has said why.
    pub may_miss_security_updates: bool,
    /// Whether some other update may be missing.
    pub may_miss_others: bool,
}

/// A lock, and what a trial update made of it.
#[derive(Clone, Copy)]
pub struct UpdateTrial<'a> {
    pub lock: &'a Lock,
    pub updated: Option<&'a Lock>,
    /// What the resolver reported during the trial.
    pub findings: &'a [Finding],
}

impl UpdateTrial<'_> {
    /// Returns the reasons that the resolver gave for holding `name` back.
    pub fn reported_reasons(&self, name: &str) -> Vec<String> {
        let start = format!("{name} is held ");
        let findings = self.findings.iter();
        let held = findings.filter(|finding| finding.message.to_lowercase().starts_with(&start));
        held.filter_map(|finding| Some(finding.message.split_once(": ")?.1.to_owned()))
            .collect()
    }

    /// Describes a conflict among dependencies, of which only the parties are known.
    pub fn dependency_reason(&self, package: &PackageId) -> String {
        const MAX_SHOWN: usize = 3;
        let edges = self.updated.unwrap_or(self.lock).dependency_edges();
        let dependents = edges.iter().filter(|(_, needed)| needed.contains(package));
        let mut names = Vec::from_iter(dependents.map(|(id, _)| id.name.clone()));
        if names.len() > MAX_SHOWN + 1 {
            let others = names.split_off(MAX_SHOWN);
            names.push(format!("{} more", others.len()));
        }
        if names.is_empty() {
            return "other packages' requirements".into();
        }
        format!(
            "other packages' requirements (needed by {})",
            join_words(names, "and")
        )
    }
}

/// Lists what is behind in a lock. With `is_of_image`, no image is opened or pulled: the lock must
/// then say what its base has.
pub async fn outdated(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &Lock,
    is_of_image: bool,
) -> Result<OutdatedReport> {
    let terminal = &resolver.context.terminal;
    let mut trial_recipe = recipe.clone();
    // Steps have no versions, and locking them would pull the images that they copy from.
    trial_recipe.steps.clear();
    for stage in &mut trial_recipe.stages {
        stage.recipe.steps.clear();
    }
    if is_of_image {
        trial_recipe.base = Base::Bootstrap;
        trial_recipe.stages.clear();
    }
    let mut context = resolver.context.clone();
    context.terminal = context.terminal.for_subtask();
    let updated = if is_of_image && recipe.uses_components_of_base() {
        let message = "what an update would choose depends on the software in the base image";
        terminal.emit(Finding::note(Cause::NotTested, message).with_fix("name the recipe instead"));
        None
    } else {
        let quiet = Resolver {
            context: &context,
            ..resolver
        };
        let updated = try_update(quiet, &trial_recipe, lock).await;
        let warn = |error: Error| {
            let message = format!("`lock --update` would fail: {}", error.finding.message);
            terminal.emit(Finding {
                output: error.finding.output,
                ..Finding::warning(error.finding.cause, message).with_fix(error.finding.fix)
            });
        };
        updated.map_err(warn).ok()
    };

    let findings = context.terminal.findings();
    let trial = UpdateTrial {
        lock,
        updated: updated.as_ref(),
        findings: &findings,
    };
    let mut report = compare(resolver, &trial_recipe, trial).await?;
    add_base(resolver.context, recipe, trial, &mut report).await;
    if is_of_image {
        return Ok(report);
    }
    // A stage's packages are listed only where they differ from the image's.
    let of_image = report.packages.clone();
    for (name, stage) in lock.stage_recipes(&trial_recipe) {
        let trial = UpdateTrial {
            lock: lock.stage(&name)?,
            updated: updated.as_ref().and_then(|it| it.stages.get(&name)),
            findings: &[],
        };
        let mut of_stage = compare(resolver, &stage, trial).await?;
        add_base(resolver.context, &stage, trial, &mut of_stage).await;
        report.may_miss_security_updates |= of_stage.may_miss_security_updates;
        report.may_miss_others |= of_stage.may_miss_others;
        for mut package in of_stage.packages {
            let is_same = |other: &OutdatedPackage| {
                (&other.name, other.kind, &other.locked)
                    == (&package.name, package.kind, &package.locked)
            };
            if !of_image.iter().any(is_same) {
                package.name = format!("{name}/{}", package.name);
                report.packages.push(package);
            }
        }
    }
    Ok(report)
}

/// Locks as `lock --update` does, but does not download an installer again to learn its hash.
async fn try_update(resolver: Resolver<'_>, recipe: &Recipe, lock: &Lock) -> Result<Lock> {
    let only_files = Lock {
        asked: lock_inputs(recipe)
            .into_iter()
            .filter(|(key, _)| key != "extensions")
            .collect(),
        stack: Default::default(),
        base: None,
        debs: Vec::new(),
        patches: Vec::new(),
        conda: None,
        wheels: Vec::new(),
        extensions: Vec::new(),
        folders: Vec::new(),
        work: None,
        ..lock.clone()
    };
    Box::pin(lock_preferring(
        resolver,
        recipe,
        Some(&only_files),
        None,
        true,
    ))
    .await
}

async fn compare(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    trial: UpdateTrial<'_>,
) -> Result<OutdatedReport> {
    let _spinner = (resolver.context.terminal).spinner("looking for newer versions");
    let locker = Locker::new(
        resolver,
        recipe,
        Some(trial.lock),
        false,
        ExistingPackages::default(),
    );
    let mut report = OutdatedReport::default();
    Box::pin(locker.add_outdated_debs_and_components(trial, &mut report)).await?;
    report.packages.extend(locker.outdated_conda(trial).await?);
    Box::pin(locker.add_outdated_wheels(trial, &mut report)).await?;
    Ok(report)
}

/// Adds the base image, if its tag now names another image.
async fn add_base(
    context: &Context,
    recipe: &Recipe,
    trial: UpdateTrial<'_>,
    report: &mut OutdatedReport,
) {
    let (Some(base), Some(written)) = (&trial.lock.base, recipe.base_image()) else {
        return;
    };
    let short = |digest: &str| String::from_iter(digest.chars().take("sha256:".len() + 12));
    let version = |base: &LockedBase| match base.image.digest() {
        Some(digest) => short(digest),
        None => format!("local {}", Sha256::of(base.layers.concat()).short()),
    };
    let is_pinned = written.digest().is_some();
    let names_tag = !is_pinned || written.as_str().contains(&format!(":{}@", written.tag()));
    let mut newest = trial.updated.and_then(|it| it.base.as_ref()).map(version);
    if base.image.digest().is_some() && names_tag {
        match newest_digest(context, &written).await {
            Ok(digest) => newest = Some(short(&digest)),
            Err(error) => {
                report.may_miss_others = true;
                let warning = Finding::warning(Cause::Network, error.finding.message);
                context.terminal.emit(warning.with_fix(error.finding.fix));
            }
        }
    }
    let locked = version(base);
    if let Some(newest) = newest.filter(|newest| *newest != locked) {
        report.packages.push(OutdatedPackage {
            name: "base".into(),
            kind: LockEntryKind::Image,
            allowed: Some(if is_pinned { &locked } else { &newest }.clone()),
            held_by: Vec::from_iter(is_pinned.then(|| "the digest in `base`".to_owned())),
            locked,
            newest,
            security: false,
        });
    }
}

/// Returns what a user may have expected `upgrade` to move further than it did in `lock`: the named
/// packages, or those that the Python project's own lock holds.
pub async fn held_after_upgrade(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &Lock,
    upgrade: &Upgrade,
) -> Result<Vec<OutdatedPackage>> {
    let findings = resolver.context.terminal.findings();
    let trial = UpdateTrial {
        lock,
        updated: Some(lock),
        findings: &findings,
    };
    let mut report = OutdatedReport::default();
    match (upgrade, project_lock_name(recipe)) {
        (Upgrade::Packages(names), _) => {
            report = compare(resolver, recipe, trial).await?;
            if names.includes("base") {
                add_base(resolver.context, recipe, trial, &mut report).await;
            }
            (report.packages).retain(|package| names.includes(&package.name));
        }
        (Upgrade::Everything, Some(file)) => {
            let locker = Locker::new(resolver, recipe, None, false, ExistingPackages::default());
            Box::pin(locker.add_outdated_wheels(trial, &mut report)).await?;
            (report.packages).retain(|package| package.held_by.iter().any(|it| it == file));
        }
        _ => {}
    }
    Ok(report.packages)
}
