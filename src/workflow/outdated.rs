//! Lists the packages of a recipe or an image that have newer versions.

use super::locking::{LockedSubject, read_locked};
use super::pipeline;
use super::recipe_file::RecipeFile;
use crate::host::Context;
use crate::model::Result;
use crate::plan::LockedRecipe;
use crate::resolve::{self, OutdatedReport};

/// Compares each lock of the recipe file, or the lock of the image, with the package indexes.
pub async fn outdated(
    context: &Context,
    file: &RecipeFile,
) -> Result<LockedSubject<OutdatedReport>> {
    let LockedSubject {
        matrix,
        results,
        is_image,
    } = read_locked(context, file).await?;
    let compare = async |locked: Result<LockedRecipe>| {
        let LockedRecipe { recipe, lock, .. } = &locked?;
        let context = context.for_matrix_entry(recipe.entry_name());
        let resolver = pipeline::resolver(&context);
        let mut report = Box::pin(resolve::outdated(resolver, recipe, lock, is_image)).await?;
        report.packages.sort_by_key(|package| !package.security);
        Ok(report)
    };
    let mut reports = Vec::new();
    for locked in results {
        reports.push(compare(locked).await);
    }
    Ok(LockedSubject {
        matrix,
        results: reports,
        is_image,
    })
}
