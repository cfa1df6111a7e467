//! Turns a setup that was found into a recipe: one with the same fault, or the nearest without it.
//!
//! What was found is data. A value reaches the recipe only as a parsed version or after matching a strict pattern.

mod credentials;
pub mod dockerfile;
mod embedded;
mod input;
mod paths;
mod python;
pub mod requirements;
mod stack;
#[cfg(test)]
mod tests;
mod text;

use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value};

pub use embedded::Embedded;
pub use input::Input;

use crate::doctor::capture::Capture;
use crate::doctor::observe::Observed;
use crate::model::{Cause, Error, Finding, IoContext, Result};
use crate::recipe::Recipe;
use crate::{check, files};

pub struct Found<'a> {
    pub seen: &'a Observed,
    /// It knows more than pasted text does, and what it leaves out is known to be absent.
    pub capture: Option<&'a Capture<'a>>,
    pub embedded: Option<&'a Embedded>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Aim {
    Faithful,
    Fixed,
}

pub struct Imported {
    pub text: String,
    /// What was guessed, left out or changed. They are in the text too.
    pub notes: Vec<Finding>,
}

/// The recipe's keys so far.
#[derive(Clone)]
struct Draft {
    aim: Aim,
    keys: Map<String, Value>,
    notes: Vec<Finding>,
}

pub fn import(found: &Found, aim: Aim) -> Result<Imported> {
    let mut draft = Draft::new(aim);
    match found.embedded {
        Some(embedded) => embedded.describe(found, &mut draft)?,
        None => {
            stack::describe(found, &mut draft)?;
            python::describe(found, &mut draft);
        }
    }
    draft.leave_out_credentials();
    stack::make_room_for_frameworks(found, &mut draft)?;
    paths::describe(found, &mut draft)?;
    if aim == Aim::Fixed {
        draft.repair(&draft.recipe()?)?;
        if draft.notes.iter().all(|note| note.cause != Cause::Repaired) {
            draft.changed("nothing, since no rule finds fault with what a recipe can hold");
        }
    }
    let text = text::commented(&draft);
    // What is written can be read.
    Recipe::from_text("the imported recipe", &text)?;
    Ok(Imported { text, notes: draft.notes })
}

/// Reads a recipe as if it were at `out`, where it finds its requirements files and its project.
fn beside(out: &Path, text: &str) -> Result<Recipe> {
    let mut file = files::unfinished(out).or_cannot("write beside", out)?;
    file.write_all(text.as_bytes()).or_cannot("write beside", out)?;
    Recipe::load(file.path(), &[]).map_err(|error| {
        // The user never sees this file, so no message may point into it.
        let is_inside = error.finding.place.as_ref().is_some_and(|place| Path::new(&place.source.name) == file.path());
        if is_inside { error.at(None) } else { error }
    })
}

impl Draft {
    fn new(aim: Aim) -> Self {
        Self { aim, keys: Map::new(), notes: Vec::new() }
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(key.into(), value.into());
    }

    /// Adds to a list, once.
    fn push(&mut self, key: &str, item: Value) {
        let mut items = match self.keys.remove(key) {
            Some(Value::Array(items)) => items,
            lone => lone.into_iter().filter(|value| !value.is_null()).collect(),
        };
        if !items.contains(&item) {
            items.push(item);
        }
        self.set(key, items);
    }

    fn guessed(&mut self, what: impl AsRef<str>) {
        self.notes.push(Finding::note(Cause::Guessed, format!("guessed: {}", what.as_ref())));
    }

    fn not_carried(&mut self, what: impl AsRef<str>) {
        self.notes.push(Finding::note(Cause::NotCarried, format!("not carried: {}", what.as_ref())));
    }

    /// What is not carried, and will be missed.
    fn warn(&mut self, what: impl AsRef<str>, fix: &str) {
        self.lacks(format!("not carried: {}", what.as_ref()), fix);
    }

    fn lacks(&mut self, what: String, fix: &str) {
        self.notes.push(Finding::warning(Cause::NotCarried, what).fix(fix));
    }

    fn changed(&mut self, what: impl AsRef<str>) {
        self.notes.push(Finding::note(Cause::Repaired, format!("changed: {}", what.as_ref())));
    }

    fn recipe(&self) -> Result<Recipe> {
        Recipe::from_text("the imported recipe", &text::keys(&self.keys))
    }

    fn take_keys_of(&mut self, recipe: &Recipe) -> Result<()> {
        self.keys = serde_saphyr::from_str(&recipe.to_yaml())
            .map_err(|error| Error::input(format!("cannot copy the recipe: {error}"), "import a capture instead"))?;
        Ok(())
    }

    /// Makes the smallest change that `check` accepts.
    fn repair(&mut self, recipe: &Recipe) -> Result<()> {
        let mut errors = check::check(recipe).findings;
        errors.retain(Finding::is_error);
        let Some(first) = errors.first() else { return Ok(()) };
        self.take_keys_of(&recipe.with(&first.set)?)?;
        let reasons: Vec<_> = errors.iter().map(|error| error.message.as_str()).collect();
        self.changed(format!("{}, because {}", first.set.join(" "), reasons.join("; and ")));
        if first.set.iter().any(|set| set.starts_with("targets")) {
            self.notes.push(
                Finding::warning(Cause::Repaired, "no image can repair this alone: the machine must change")
                    .fix(&first.fix),
            );
        }
        if first.set.iter().any(|set| ["frameworks", "python", "os"].iter().any(|key| set.starts_with(key))) {
            python::unpin(self);
        }
        Ok(())
    }
}
