//! Shares compiled wheels through a registry.

use super::session::BuildSession;
use crate::host::Context;
use crate::model::Result;
use crate::plan::LockedRecipe;

/// Puts the wheels that were compiled for an image into the shared cache.
pub async fn put(_: &BuildSession, _: &Context, _: &LockedRecipe) -> Result<()> {
    Ok(())
}
