//! Locks the dependency groups that `run`, `shell` and `task` add to an image.
//!
//! A lock records the exact version and hash of everything that a recipe (the description of an
//! image) installs. The groups are resolved after the image's own packages and cannot move them, so
//! the image is the same whichever groups there are.

use super::Locker;
use super::base::inspect_base_stack;
use super::conda::provided_packages;
use super::python::ExistingPackages;
use super::resolver::Resolver;
use crate::model::{Cause, Error, Result};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{Lock, LockedFolder, LockedWork, work_inputs};
use crate::recipe::Recipe;

/// Locks what `recipe.work` has beyond `lock`, keeping the `previous` versions where they fit.
pub async fn lock_work(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &Lock,
    previous: Option<&LockedWork>,
) -> Result<Option<LockedWork>> {
    let Some(work) = recipe.work.as_deref() else {
        return Ok(None);
    };
    let mut work = work.clone();
    work.as_is = recipe.as_is;
    let stack = lock.verdict(&work).stack;
    let mut existing = ExistingPackages::default();
    if work.uses_components_of_base() {
        let base_stack;
        (base_stack, existing) =
            inspect_base_stack(resolver.context, &work, lock.base.as_ref(), false).await?;
        work = base_stack.apply_to(&work);
    }
    if let Some(conda) = &lock.conda {
        work = conda.apply_to(&work);
        for package in provided_packages(resolver.context, conda, &work).await? {
            existing.add(package, true);
        }
    }
    let image_wheels = Vec::from_iter(
        lock.wheels
            .iter()
            .filter(|wheel| wheel.layer == VENV_LAYER)
            .cloned(),
    );
    existing
        .pinned
        .extend(image_wheels.iter().map(|wheel| wheel.requirement()));

    let mut preferred = lock.clone();
    if let Some(previous) = previous {
        preferred
            .wheels
            .splice(..0, previous.wheels.iter().cloned());
        preferred
            .extensions
            .extend(previous.extensions.iter().cloned());
        preferred.folders.extend(previous.folders.iter().cloned());
        let lines = previous.asked.get("extensions").into_iter().flatten();
        preferred
            .asked
            .entry("extensions".into())
            .or_default()
            .extend(lines.cloned());
    }

    let _spinner = resolver
        .context
        .terminal
        .spinner("resolving the dependency groups");
    let platform = work.platform(
        lock.stack
            .python
            .as_ref()
            .unwrap_or(&work.os.python_default),
    );
    let mut locker = Locker::new(resolver, &work, Some(&preferred), false, existing);
    let mut sources = locker.fetch_extensions(&stack, &platform).await?;
    let environment = locker.lock_environment(&stack, &platform).await;
    let mut environment = environment.map_err(|error| blame_groups(error.into()))?;
    sources.extend(environment.sdists);
    sources.retain(|source| lock.source_package(&source.locked.name).is_none());
    environment
        .wheels
        .retain(|wheel| image_wheels.iter().all(|other| other.name != wheel.name));
    let mut extensions = locker
        .lock_extensions(sources, &image_wheels, &platform)
        .await?;
    Ok(Some(LockedWork {
        asked: work_inputs(recipe),
        wheels: environment.wheels,
        folders: LockedFolder::take_from(&mut extensions, &work),
        extensions,
    }))
}

fn blame_groups(mut error: Error) -> Error {
    error
        .finding
        .message
        .insert_str(0, "with the dependency groups for `run`, ");
    if error.has_cause(Cause::PackageConflict) {
        error.finding.fix = "the groups cannot change the image's versions: limit those under \
                             `python.constraints`, or choose other groups with `run.groups`"
            .into();
    }
    error
}
