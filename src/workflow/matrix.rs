//! Decides which entries of a matrix a command works on, and which it skips as impossible.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries. An entry is impossible if it breaks a compatibility rule, for
//! example if its CUDA version does not support its GPU.

use crate::check;
use crate::host::Terminal;
use crate::model::{Cause, Error, Finding, Result, Severity};
use crate::recipe::Recipe;

/// The recipes of one file. A file without a `matrix` key has exactly one.
pub struct Matrix {
    pub members: Vec<MatrixMember>,
}

/// One recipe of a [`Matrix`].
pub struct MatrixMember {
    pub recipe: Recipe,
    /// Why the entry is impossible, if it is.
    pub skip_reason: Option<String>,
}

impl Matrix {
    /// Marks the impossible entries, with a warning for each. A recipe without a matrix is never
    /// skipped: if it is impossible, the command fails instead.
    pub fn new(recipes: Vec<Recipe>, terminal: &Terminal) -> Self {
        let mut members = Vec::new();
        for recipe in recipes {
            let mut skip_reason = None;
            // An entry with an up-to-date lock (`is_locked`) is never skipped, because its locked
            // versions take precedence over the rules.
            if recipe.entry.is_some()
                && !recipe.is_locked
                && let Some(error) = check::check(&recipe)
                    .findings
                    .into_iter()
                    .find(Finding::is_error)
            {
                let warning =
                    Finding::warning(error.cause, format!("skipped, since {}", error.message));
                terminal
                    .with_subject(recipe.entry_name())
                    .emit(warning.with_fix("list it under `matrix.exclude`"));
                skip_reason = Some(error.message);
            }
            members.push(MatrixMember {
                recipe,
                skip_reason,
            });
        }
        Self { members }
    }

    /// Applies `--as-is`, which turns compatibility errors into warnings, to every recipe, and then
    /// marks the impossible entries.
    pub fn with_as_is(mut recipes: Vec<Recipe>, as_is: bool, terminal: &Terminal) -> Self {
        for recipe in &mut recipes {
            recipe.as_is = as_is;
        }
        Self::new(recipes, terminal)
    }

    /// Returns the recipes that are not skipped.
    pub fn possible_recipes(&self) -> Vec<&Recipe> {
        self.members
            .iter()
            .filter(|member| member.skip_reason.is_none())
            .map(|member| &member.recipe)
            .collect()
    }

    pub fn has_matrix_key(&self) -> bool {
        self.members[0].recipe.entry.is_some()
    }

    /// Refuses an impossible recipe that has no matrix. Commands call this before they use Docker.
    pub(super) fn refuse_impossible_unless_matrix(&self, terminal: &Terminal) -> Result<()> {
        if self.has_matrix_key() {
            Ok(())
        } else {
            refuse_impossible(&self.members[0].recipe, terminal)
        }
    }
}

/// Refuses a recipe that breaks a compatibility rule, unless it has an up-to-date lock.
pub(super) fn refuse_impossible(recipe: &Recipe, terminal: &Terminal) -> Result<()> {
    if recipe.is_locked {
        Ok(())
    } else {
        terminal.emit_or_fail(&check::check(recipe).findings, Severity::Error)
    }
}

pub fn no_possible_entry() -> Error {
    Error::refused(
        Cause::NothingFits,
        "every entry is impossible",
        "change the values of `matrix`",
    )
}
