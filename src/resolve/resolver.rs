//! Locks a whole recipe: first the final image, then each of its stages.
//!
//! A lock records the exact version and hash of everything that a recipe (the description of an
//! image) installs. A stage is a separate image that is built first, as in a multi-stage
//! Dockerfile.

use super::base::{drop_wheels_in_base, inspect_base_stack};
use super::cuda::{AttemptError, resolve_with_cuda_fallback};
use super::python::{ExistingPackages, SdistSandbox};
use super::{Locker, stages, work};
use crate::host::Context;
use crate::model::Result;
use crate::plan::lock::{Lock, error_in_stage, lock_inputs};
use crate::recipe::Recipe;

/// The services that locking needs from its caller.
#[derive(Clone, Copy)]
pub struct Resolver<'a> {
    pub context: &'a Context,
    pub sandbox: &'a dyn SdistSandbox,
}

/// Locks `recipe` and its stages, keeping the versions in `previous` wherever they still fit.
///
/// With `update`, those versions are ignored. `previous` is then used only to keep the old date if
/// the new lock turns out the same.
pub async fn lock(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    previous: Option<&Lock>,
    update: bool,
) -> Result<Lock> {
    let preferred = if update { None } else { previous };
    lock_preferring(resolver, recipe, preferred, previous, update).await
}

/// Locks as [`lock`] does, and starts from the versions in `preferred` even with `update`.
pub async fn lock_preferring(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    preferred: Option<&Lock>,
    previous: Option<&Lock>,
    update: bool,
) -> Result<Lock> {
    let mut lock = resolve_with_cuda_fallback(resolver, recipe, preferred, update).await?;

    for (name, stage) in recipe.stage_recipes() {
        let previous_stage = previous.and_then(|previous| previous.stages.get(name));
        let stage_preferred =
            stages::preferred_versions(&lock, &stage, if update { None } else { previous_stage });
        let stage_lock =
            resolve_with_cuda_fallback(resolver, &stage, Some(&stage_preferred), update)
                .await
                .map_err(|error| error_in_stage(name, error))?;
        lock.stages.insert(
            name.clone(),
            stage_lock.keeping_date_if_unchanged(previous_stage),
        );
    }
    stages::add_compiler_stage(resolver, recipe, &mut lock, previous, update).await?;
    stages::assign_sdists(resolver.context, recipe, &mut lock, previous);

    let previous_work = preferred.and_then(|previous| previous.work.as_ref());
    lock.work = work::lock_work(resolver, recipe, &lock, previous_work).await?;

    // Record that the recipe's `env` has been checked. A stage runs without a GPU, so only the
    // final image needs that check.
    lock.stack.env_judged = true;
    lock.format = lock.required_format();
    Ok(lock.keeping_date_if_unchanged(previous))
}

/// Locks one image: either a recipe without its stages, or one of those stages.
pub async fn resolve_stage(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    previous: Option<&Lock>,
    update: bool,
) -> Result<Lock, AttemptError> {
    let inputs = lock_inputs(recipe);
    // `asked` has the recipe's values from the time of locking.
    let has_same_os_and_arch = |lock: &&Lock| {
        ["os", "arch"]
            .iter()
            .all(|key| lock.asked.get(*key) == inputs.get(*key))
    };
    let previous = previous.filter(has_same_os_and_arch);
    // Only a recipe that reuses the base image's CUDA, cuDNN or Python has to inspect that image.
    if !recipe.uses_components_of_base() {
        let locker = Locker::new(
            resolver,
            recipe,
            previous,
            update,
            ExistingPackages::default(),
        );
        return locker.lock_image(inputs, None).await;
    }

    let previous_base = previous.and_then(|lock| lock.base.as_ref());
    let (base_stack, existing) =
        inspect_base_stack(resolver.context, recipe, previous_base, update).await?;
    let previous_without_base_wheels = previous.map(|lock| drop_wheels_in_base(lock, &existing));
    let recipe = base_stack.apply_to(recipe);
    let locker = Locker::new(
        resolver,
        &recipe,
        previous_without_base_wheels.as_deref(),
        update,
        existing,
    );
    locker.lock_image(inputs, Some(base_stack)).await
}
