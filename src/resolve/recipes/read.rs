//! Turns the drafts in a recipe file into recipes, taking their locks into account.
//!
//! The meaning of a recipe also depends on its base image and on the rules for reading its Python
//! project. While its lock is up to date, it is read as it was when that lock was made. Only a
//! recipe that will be locked again is read with the current base and rules.

use tracing::debug;

use super::RecipeLocks;
use crate::host::Context;
use crate::model::{Cause, Finding, LogError, Result};
use crate::plan::lock::Lock;
use crate::recipe::{BaseDefaults, ProjectReader, Recipe, UnevaluatedRecipe};
use crate::resolve::base::BaseQuery;

/// What a command is going to do with the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockIntent {
    /// The command only checks the recipe. It inspects the base image only if the recipe depends on
    /// it and the lock does not describe it.
    Check,
    /// The command locks the recipe unless the lock is up to date.
    Build,
    /// The command locks the recipe, keeping the previous versions.
    Lock,
    /// The command locks the recipe with the newest versions.
    Update,
}

/// Reads the recipes for a command that never locks. No image is inspected.
pub fn read_recipes_as_locked(
    drafts: &[UnevaluatedRecipe],
    locks: Option<&RecipeLocks>,
) -> Result<Vec<Recipe>> {
    let read = |draft| {
        let lock = lock_of(draft, locks);
        match lock.and_then(|lock| read_if_up_to_date(draft, lock)) {
            Some(recipe) => Ok(recipe),
            None => read_without_inspecting_base(draft, lock),
        }
    };
    drafts.iter().map(read).collect()
}

/// Reads the recipes for a command that may lock them, inspecting their base images as necessary.
pub async fn read_recipes(
    context: &Context,
    drafts: &[UnevaluatedRecipe],
    locks: Option<&RecipeLocks>,
    intent: LockIntent,
) -> Result<Vec<Recipe>> {
    // The entries of a matrix often share one base, which is then inspected only once.
    let mut answered: Vec<(BaseQuery, Option<BaseDefaults>)> = Vec::new();
    let mut recipes = Vec::new();
    for draft in drafts {
        let lock = lock_of(draft, locks);
        if intent == LockIntent::Build
            && let Some(recipe) = lock.and_then(|lock| read_if_up_to_date(draft, lock))
        {
            recipes.push(recipe);
            continue;
        }

        let mut answers = None;
        if let Some(query) = base_query(draft, lock, intent) {
            if let Some((_, known)) = answered.iter().find(|(other, _)| *other == query) {
                answers = known.clone();
            } else {
                let is_required = draft.needs_base_inspection() && intent != LockIntent::Check;
                answers = inspect_base(context, &query, is_required).await?;
                answered.push((query, answers.clone()));
            }
        }
        recipes.push(match answers {
            Some(answers) => draft.evaluate(ProjectReader::Current, &answers)?,
            None => read_without_inspecting_base(draft, lock)?,
        });
    }
    Ok(recipes)
}

/// Returns what to ask of the draft's base image, or `None` if it need not be inspected.
fn base_query(
    draft: &UnevaluatedRecipe,
    lock: Option<&Lock>,
    intent: LockIntent,
) -> Option<BaseQuery> {
    let (image, arch) = draft.base()?;
    if intent == LockIntent::Check
        && (!draft.needs_base_inspection() || recorded_answers(draft, lock).is_some())
    {
        return None;
    }
    let update = intent == LockIntent::Update;
    let previous = if update {
        None
    } else {
        lock.and_then(|lock| lock.base.clone())
    };
    Some(BaseQuery {
        image,
        arch,
        previous,
        update,
        needs_python: draft.mentions_python(),
    })
}

/// Answers `query`. An image that cannot be obtained is an error only if it `is_required`.
async fn inspect_base(
    context: &Context,
    query: &BaseQuery,
    is_required: bool,
) -> Result<Option<BaseDefaults>> {
    let image = query.obtain_image(context).await;
    // Otherwise locking runs into the same error later, and reports it for this entry alone.
    let image = if is_required {
        image?
    } else {
        image.ok_or_log("obtain the base image").flatten()
    };
    match image {
        Some(image) => Ok(Some(query.answer(context, &image).await?)),
        None => Ok(None),
    }
}

fn lock_of<'a>(draft: &UnevaluatedRecipe, locks: Option<&'a RecipeLocks>) -> Option<&'a Lock> {
    locks?.of_entry(draft.entry.as_ref().map_or("", |entry| &entry.name))
}

/// Returns what the lock records about the base image, if the draft still names that image.
fn recorded_answers<'a>(
    draft: &UnevaluatedRecipe,
    lock: Option<&'a Lock>,
) -> Option<&'a BaseDefaults> {
    let (image, _) = draft.base()?;
    let lock = lock.filter(|lock| lock.base.as_ref().is_some_and(|base| base.is_for(&image)))?;
    lock.stack.base.as_ref()?.answers.as_ref()
}

fn read_without_inspecting_base(draft: &UnevaluatedRecipe, lock: Option<&Lock>) -> Result<Recipe> {
    draft.evaluate(
        ProjectReader::Current,
        recorded_answers(draft, lock).unwrap_or(&BaseDefaults::default()),
    )
}

/// Reads the draft as it was read when `lock` was made. Returns `None` if the lock is out of date.
fn read_if_up_to_date(draft: &UnevaluatedRecipe, lock: &Lock) -> Option<Recipe> {
    let answers = recorded_answers(draft, Some(lock))
        .cloned()
        .unwrap_or_default();
    let read_with = |reader| {
        // Only the cause is logged, because the message may quote a value from the recipe.
        let recipe = draft.evaluate(reader, &answers).and_then(|recipe| {
            lock.check_inputs_match(&recipe)?;
            Ok(recipe)
        });
        recipe
            .inspect_err(
                |error| debug!(cause = ?error.finding.cause, "the lock does not match the recipe"),
            )
            .ok()
    };

    let used_current_reader = lock.stack.project_reader.is_some_and(|version| version > 1);
    let mut recipe = read_with(if used_current_reader {
        ProjectReader::Current
    } else {
        ProjectReader::First
    })?;
    if recipe.evaluation.project == Some(ProjectReader::First) {
        if let Some(current) = read_with(ProjectReader::Current) {
            recipe = current;
        } else {
            let message = "the lock is used as it is, but was made without following all of the project's files";
            let warning =
                Finding::warning(Cause::LockStale, message).with_fix("`cudabox lock` follows them");
            recipe.notes = vec![warning.with_span(recipe.span_of("python"))];
        }
    }
    debug!("the lock matches the recipe's keys");
    Some(lock.mark_locked(recipe))
}
