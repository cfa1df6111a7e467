//! Checks that a lock still matches its recipe and the local installer files that the recipe names.
//!
//! A lock records the exact version and hash of everything that a recipe (the description of an
//! image) installs. A stage is a separate image that is built first, as in a multi-stage
//! Dockerfile.

use tracing::debug;

use crate::model::Result;
use crate::plan::layers::{self, FileSource, LayerFiles};
use crate::plan::lock::{Lock, error_in_stage, stale_lock_error};
use crate::recipe::{FileLocation, Recipe};
use crate::resolve::hash_local;

/// Fails if the recipe or its local files have changed since `lock` was made. No network is used.
pub async fn check_up_to_date(lock: &Lock, recipe: &Recipe) -> Result<()> {
    lock.check_inputs_match(recipe)?;
    for (name, stage) in recipe.stage_recipes() {
        check_local_files(lock.stage(name)?, &stage)
            .await
            .map_err(|error| error_in_stage(name, error))?;
    }
    check_local_files(lock, recipe).await
}

async fn check_local_files(lock: &Lock, recipe: &Recipe) -> Result<()> {
    // `lock.verdict` below is slow because it reruns the compatibility checks. Most recipes have no
    // local file, so they return early.
    let installer_files = recipe
        .cuda
        .toolkits
        .iter()
        .map(|toolkit| &toolkit.file)
        .chain(recipe.cudnn.iter().map(|cudnn| &cudnn.file));
    if installer_files.flatten().next().is_none() {
        return Ok(());
    }
    for spec in layers::layer_specs(recipe, &lock.verdict(recipe).stack) {
        if let Some(FileSource::Recipe(FileLocation::Path(path))) =
            spec.files.as_ref().and_then(LayerFiles::source)
        {
            let size_and_hash = hash_local(path).await?;
            if !lock
                .files
                .iter()
                .any(|file| file.layer == spec.name && file.blob == size_and_hash)
            {
                debug!("{} has changed since it was locked", path.display());
                return Err(stale_lock_error(path.display().to_string()));
            }
        }
    }
    Ok(())
}
