//! Explains why a recipe or an image has a package.

use std::collections::BTreeSet;

use super::locking::{LockedSubject, read_locked};
use super::recipe_file::RecipeFile;
use crate::host::Context;
use crate::model::{Cause, Finding, Result, closest_match, join_words};
use crate::plan::LockedRecipe;
use crate::plan::lock::{Lock, PackageExplanation};
use crate::recipe::PipResolution;

/// Explains the packages called `name` in each lock of the recipe file, or in the image's lock. No
/// index is read. A finding says what the lock cannot tell.
pub async fn why(
    context: &Context,
    file: &RecipeFile,
    name: &str,
) -> Result<LockedSubject<Vec<PackageExplanation>>> {
    let LockedSubject {
        matrix,
        results,
        is_image,
    } = read_locked(context, file).await?;
    let explain = |LockedRecipe { recipe, lock, .. }: LockedRecipe| {
        let terminal = context.terminal.with_subject(recipe.entry_name());
        let explanations = lock.explain(&recipe, name);
        if explanations.is_empty() {
            terminal.emit(absence(&lock, name, recipe.runs_commands()));
        }
        if explanations.iter().any(|it| !it.is_complete) {
            let message = format!("the lock does not record which packages need {name}");
            let fix = match recipe.resolution {
                PipResolution::None => "`python.resolve: none` ignores dependencies",
                _ => "locks of earlier releases lack that; `cudabox lock` adds it",
            };
            terminal.emit(Finding::note(Cause::NotLocked, message).with_fix(fix));
        }
        explanations
    };
    Ok(LockedSubject {
        matrix,
        results: results.into_iter().map(|it| it.map(explain)).collect(),
        is_image,
    })
}

/// Says that the lock has no such package, and where it might be all the same.
fn absence(lock: &Lock, name: &str, has_run_steps: bool) -> Finding {
    const MAX_SHOWN: usize = 5;
    let lowercase = name.trim().to_lowercase();
    let mut names = BTreeSet::from_iter(lock.packages().into_keys().map(|id| id.name));
    names.extend(lock.wheels.iter().map(|wheel| wheel.name.to_string()));
    let containing = names.iter().filter(|it| it.contains(&lowercase));
    let mut similar = Vec::from_iter(containing.map(String::as_str).take(MAX_SHOWN));
    if similar.is_empty() {
        similar.extend(closest_match(name, names.iter().map(String::as_str)));
    }

    let mut hints = Vec::new();
    let mut in_groups = lock.work.iter().flat_map(|work| &work.wheels);
    if in_groups.any(|wheel| lowercase.parse().as_ref() == Ok(&wheel.name)) {
        hints.push("the dependency groups for `run` have it".to_owned());
    }
    let stages = (lock.stages.iter()).filter(|(_, stage)| !stage.packages_named(name).is_empty());
    hints.extend(stages.map(|(stage, _)| format!("the stage `{stage}` has it")));
    if hints.is_empty() && !similar.is_empty() {
        let quoted = similar.iter().map(|name| format!("`{name}`"));
        hints.push(format!("did you mean {}?", join_words(quoted, "or")));
    }
    let unlisted = [
        (!lock.knows_base_debs(), "the base image's debs"),
        (
            lock.stack.base.is_some(),
            "all of the base image's Python packages",
        ),
        (has_run_steps, "what `run` steps install"),
    ];
    let unlisted = Vec::from_iter(unlisted.iter().filter(|(is, _)| *is).map(|(_, what)| what));
    let mut message = format!("the image's lock has no package `{name}`");
    if !unlisted.is_empty() {
        message += &format!(", but it does not list {}", join_words(unlisted, "or"));
    }
    Finding::error(Cause::PackageNotFound, message).with_fix(hints.join("; "))
}
