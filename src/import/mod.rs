//! Creates a recipe from an existing setup, a Dockerfile or a Python project's files. The recipe
//! either reproduces the original's problems, or is the nearest one without them.
//!
//! What was observed of a setup is untrusted. A value reaches the recipe only as a parsed version
//! or after matching a strict pattern.
//!
//! A setup is the GPUs, driver and software of one machine or image. A recipe is the YAML file from
//! which cudabox builds an image. A capture is the output of cudabox's script that describes a
//! machine or an image.

mod credentials;
pub mod dockerfile;
mod embedded;
mod environment;
mod input;
mod python;
pub mod requirements;
mod stack;
#[cfg(test)]
mod tests;
mod text;

use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value};

pub use embedded::EmbeddedRecipe;
pub use input::ImportFormat;

use crate::doctor::capture::Capture;
use crate::doctor::observe::ObservedSetup;
use crate::model::{Cause, Error, Finding, IoContext, Result};
use crate::recipe::Recipe;
use crate::{check, files};

/// Everything that is known about the setup to import.
pub struct ExistingSetup<'a> {
    /// The versions, packages and variables that were read from the input.
    pub observed: &'a ObservedSetup,
    /// The capture, if the input is one. Unlike pasted text it is complete, so what it omits is
    /// known to be absent.
    pub capture: Option<&'a Capture<'a>>,
    /// The recipe stored in the image, if the input is an image that cudabox built.
    pub embedded: Option<&'a EmbeddedRecipe>,
}

/// Whether the recipe keeps or fixes the problems of the original.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImportMode {
    /// Reproduces the original, including its problems.
    Faithful,
    /// Makes the smallest change with which the recipe passes `cudabox check`.
    Fixed,
}

/// The result of an import.
pub struct ImportedRecipe {
    /// The recipe, as YAML.
    pub text: String,
    /// What was guessed, left out or changed. The text repeats these as comments.
    pub notes: Vec<Finding>,
}

/// A recipe under construction, with the notes about it.
#[derive(Clone)]
struct ImportDraft {
    mode: ImportMode,
    keys: Map<String, Value>,
    notes: Vec<Finding>,
}

/// Creates a recipe from an existing setup.
pub fn import(setup: &ExistingSetup, mode: ImportMode) -> Result<ImportedRecipe> {
    let mut draft = ImportDraft::new(mode);
    match setup.embedded {
        Some(embedded) => embedded.describe(setup, &mut draft)?,
        None => {
            stack::describe(setup, &mut draft)?;
            python::describe(setup, &mut draft);
        }
    }
    draft.remove_credentials();
    stack::raise_profile_for_frameworks(setup, &mut draft)?;
    environment::describe(setup, &mut draft)?;
    if mode == ImportMode::Fixed {
        draft.repair(&draft.recipe()?)?;
        if draft.notes.iter().all(|note| note.cause != Cause::Repaired) {
            draft.note_change("nothing, since no rule finds a problem that a recipe can fix");
        }
    }
    let text = text::render_setup(&draft);
    // Make sure that the text parses as a recipe.
    Recipe::from_text("the imported recipe", &text)?;
    Ok(ImportedRecipe {
        text,
        notes: draft.notes,
    })
}

/// Loads `text` as if it were the recipe at `out`, so that relative paths to requirements files and
/// projects resolve.
fn load_as_if_at(out: &Path, text: &str) -> Result<Recipe> {
    let mut file = files::temp_file_beside(out).io_context("write beside", out)?;
    file.write_all(text.as_bytes())
        .io_context("write beside", out)?;
    Recipe::load(file.path(), &[]).map_err(|error| {
        // The user never sees the temporary file, so no message may point into it.
        let points_into_temp_file = error
            .finding
            .span
            .as_ref()
            .is_some_and(|span| Path::new(&span.source.name) == file.path());
        if points_into_temp_file {
            error.with_span(None)
        } else {
            error
        }
    })
}

impl ImportDraft {
    fn new(mode: ImportMode) -> Self {
        Self {
            mode,
            keys: Map::new(),
            notes: Vec::new(),
        }
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(key.into(), value.into());
    }

    /// Appends `item` to the list under `key`, unless it is already there.
    fn push(&mut self, key: &str, item: Value) {
        let mut items = match self.keys.remove(key) {
            Some(Value::Array(items)) => items,
            single_value => single_value
                .into_iter()
                .filter(|value| !value.is_null())
                .collect(),
        };
        if !items.contains(&item) {
            items.push(item);
        }
        self.set(key, items);
    }

    /// Notes a value that the input does not state.
    fn note_guess(&mut self, what: impl AsRef<str>) {
        self.notes.push(Finding::note(
            Cause::Guessed,
            format!("guessed: {}", what.as_ref()),
        ));
    }

    /// Notes something in the input that the recipe leaves out.
    fn note_omission(&mut self, what: impl AsRef<str>) {
        self.notes.push(Finding::note(
            Cause::NotCarried,
            format!("not carried: {}", what.as_ref()),
        ));
    }

    /// Warns of something that the recipe leaves out and that the user will probably miss.
    fn warn_omission(&mut self, what: impl AsRef<str>, fix: &str) {
        self.warn_missing(format!("not carried: {}", what.as_ref()), fix);
    }

    /// Warns that the image will lack something. `what` is the whole message.
    fn warn_missing(&mut self, what: String, fix: &str) {
        self.notes
            .push(Finding::warning(Cause::NotCarried, what).with_fix(fix));
    }

    fn note_change(&mut self, what: impl AsRef<str>) {
        self.notes.push(Finding::note(
            Cause::Repaired,
            format!("changed: {}", what.as_ref()),
        ));
    }

    /// Parses the current keys as a recipe.
    fn recipe(&self) -> Result<Recipe> {
        Recipe::from_text("the imported recipe", &text::render_keys(&self.keys))
    }

    /// Replaces all the keys with those of `recipe`.
    fn replace_keys(&mut self, recipe: &Recipe) -> Result<()> {
        self.keys = serde_saphyr::from_str(&recipe.to_yaml()).map_err(|error| {
            Error::input(
                format!("cannot copy the recipe: {error}"),
                "import a capture instead",
            )
        })?;
        Ok(())
    }

    /// Applies the smallest change to `recipe` that `check` accepts, and notes it.
    fn repair(&mut self, recipe: &Recipe) -> Result<()> {
        let mut errors = check::check(recipe).findings;
        errors.retain(Finding::is_error);
        let Some(first_error) = errors.first() else {
            return Ok(());
        };
        // Each suggested override is a `KEY=VALUE` assignment, as `--set` takes it.
        self.replace_keys(&recipe.with_overrides(&first_error.suggested_overrides)?)?;
        let reasons: Vec<_> = errors.iter().map(|error| error.message.as_str()).collect();
        self.note_change(format!(
            "{}, because {}",
            first_error.suggested_overrides.join(" "),
            reasons.join("; and ")
        ));
        if first_error
            .suggested_overrides
            .iter()
            .any(|assignment| assignment.starts_with("targets"))
        {
            self.notes.push(
                Finding::warning(
                    Cause::Repaired,
                    "no image can repair this alone: the machine must change",
                )
                .with_fix(&first_error.fix),
            );
        }
        if first_error.suggested_overrides.iter().any(|assignment| {
            ["frameworks", "python", "os"]
                .iter()
                .any(|key| assignment.starts_with(key))
        }) {
            python::unpin(self);
        }
        Ok(())
    }
}
