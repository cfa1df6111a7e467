//! Checks that a lock still matches its recipe and the local installer files that the recipe names.

use super::files;
use crate::model::Result;
use crate::plan::layers::{self, FileSource, Files};
use crate::plan::lock::{Lock, in_stage, stale};
use crate::recipe::{FileLocation, Recipe};

/// Refuses a recipe that has moved since this lock was made. It needs no network.
pub async fn check_up_to_date(lock: &Lock, recipe: &Recipe) -> Result<()> {
    lock.fits_keys(recipe)?;
    for (name, stage) in recipe.each_stage() {
        fits_files(lock.stage(name)?, &stage).await.map_err(|error| in_stage(name, error))?;
    }
    fits_files(lock, recipe).await
}

async fn fits_files(lock: &Lock, recipe: &Recipe) -> Result<()> {
    // Judging the stack is the costly part, and most recipes name no file.
    let named = recipe.cuda.toolkits.iter().map(|it| &it.file).chain(recipe.cudnn.iter().map(|it| &it.file));
    if named.flatten().next().is_none() {
        return Ok(());
    }
    for part in layers::parts(recipe, &lock.verdict(recipe).stack) {
        if let Some(FileSource::Own(FileLocation::Path(path))) = part.files.as_ref().and_then(Files::source) {
            let blob = files::hash_local(path).await?;
            if !lock.files.iter().any(|file| file.layer == part.layer && file.blob == blob) {
                return Err(stale(path.display().to_string()));
            }
        }
    }
    Ok(())
}
