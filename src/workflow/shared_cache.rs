//! Shares compiled wheels through the registry that the setting `shared-cache` names.

use crate::build;
use crate::host::Context;
use crate::model::Result;
use crate::plan::{BuildPlan, LockedRecipe};
use crate::publish::SharedWheels;

/// Returns the shared cache, unless there is none or no request may be made.
fn open(context: &Context, will_push: bool) -> Result<Option<SharedWheels>> {
    let cache = SharedWheels::from_settings(context, will_push)?;
    Ok(cache.filter(|_| !context.http.is_offline()))
}

/// Makes the next build of an image use the team's wheels, even if this machine has compiled its own.
pub async fn prefer_shared(context: &Context, locked: &LockedRecipe) -> Result<()> {
    if let Some(cache) = open(context, false)? {
        build::prefer_shared_wheels(context, &cache, &BuildPlan::new(locked)?).await;
    }
    Ok(())
}

/// Puts the wheels that were compiled for an image into the shared cache.
pub async fn put(context: &Context, locked: &LockedRecipe) -> Result<()> {
    if let Some(cache) = open(context, true)? {
        build::share_wheels(context, &cache, &BuildPlan::new(locked)?).await;
    }
    Ok(())
}
