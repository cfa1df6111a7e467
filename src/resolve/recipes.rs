//! Reads a file's recipes together with their locks.
//!
//! What a recipe means also depends on its base and on the rules for reading its project. While its lock fits, it
//! means what it did when that lock was made. Only a recipe that will be locked again is read afresh.

use std::path::Path;

use super::{RecipeLocks, base_answers};
use crate::host::Context;
use crate::host::settings::Settings;
use crate::model::facts::Arch;
use crate::model::{Cause, Finding, ImageRef, Result};
use crate::plan::lock::{Lock, LockedBase};
use crate::recipe::{BaseAnswers, Draft, Grants, ProjectReader, Recipe};

/// What a command will do about the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    /// It judges the recipe alone, and opens its base only if nothing else says what that is.
    Check,
    /// It locks unless the lock fits.
    Build,
    Lock,
    Update,
}

/// For a command that never locks. It opens no image.
pub fn as_locked(drafts: &[Draft], file: Option<&RecipeLocks>) -> Result<Vec<Recipe>> {
    let read = |draft| {
        let lock = lock_of(draft, file);
        lock.and_then(|lock| fitting(draft, lock)).map_or_else(|| without_base(draft, lock), Ok)
    };
    drafts.iter().map(read).collect()
}

/// The same, for a file that must stand for one image.
pub fn recipe_at(path: &Path) -> Result<Recipe> {
    let recipes = as_locked(&Draft::all(path, &[], &[], grants(false))?, RecipeLocks::beside(path, &[]).ok().as_ref())?;
    Recipe::the_one(recipes, path, |first| {
        format!("build it, and name an entry's image, such as {}", first.name.reference())
    })
}

pub async fn read(
    context: &Context,
    drafts: &[Draft],
    file: Option<&RecipeLocks>,
    intent: Intent,
) -> Result<Vec<Recipe>> {
    // The entries of a matrix often share one base.
    let mut asked: Vec<(Question, Option<BaseAnswers>)> = Vec::new();
    let mut recipes = Vec::new();
    for draft in drafts {
        let lock = lock_of(draft, file);
        if let Some(recipe) = lock.filter(|_| intent == Intent::Build).and_then(|lock| fitting(draft, lock)) {
            recipes.push(recipe);
            continue;
        }
        let is_answered = || !draft.needs_its_base() || recorded_answers(draft, lock).is_some();
        let Some((image, arch)) = draft.base().filter(|_| intent != Intent::Check || !is_answered()) else {
            recipes.push(without_base(draft, lock)?);
            continue;
        };
        let previous = lock.and_then(|lock| lock.base.clone()).filter(|_| intent != Intent::Update);
        let question =
            Question { image, arch, previous, update: intent == Intent::Update, about_python: draft.mentions_python() };
        let answers = match asked.iter().find(|(earlier, _)| *earlier == question) {
            Some((_, answers)) => answers.clone(),
            None => {
                let answers = match base_answers::open(context, &question).await {
                    Ok(Some(image)) => Some(base_answers::of(context, &question, &image).await?),
                    Err(error) if draft.needs_its_base() && intent != Intent::Check => return Err(error),
                    // Locking meets the same fault, and reports it for this entry alone.
                    Ok(None) | Err(_) => None,
                };
                asked.push((question, answers.clone()));
                answers
            }
        };
        recipes.push(answers.map_or_else(|| without_base(draft, lock), |it| draft.read(ProjectReader::Current, &it))?);
    }
    Ok(recipes)
}

/// Which base a recipe will be locked on, and what it wants to know of it.
#[derive(PartialEq)]
pub struct Question {
    pub image: ImageRef,
    pub arch: Arch,
    pub previous: Option<LockedBase>,
    pub update: bool,
    pub about_python: bool,
}

fn lock_of<'a>(draft: &Draft, file: Option<&'a RecipeLocks>) -> Option<&'a Lock> {
    file?.of_entry(draft.entry.as_ref().map_or("", |entry| &entry.name))
}

fn recorded_answers<'a>(draft: &Draft, lock: Option<&'a Lock>) -> Option<&'a BaseAnswers> {
    let (image, _) = draft.base()?;
    let lock = lock.filter(|lock| lock.base.as_ref().is_some_and(|base| base.is_for(&image)))?;
    lock.stack.base.as_ref()?.answers.as_ref()
}

fn without_base(draft: &Draft, lock: Option<&Lock>) -> Result<Recipe> {
    draft.read(ProjectReader::Current, recorded_answers(draft, lock).unwrap_or(&BaseAnswers::default()))
}

/// The recipe as it was read for this lock, if the lock still fits that.
fn fitting(draft: &Draft, lock: &Lock) -> Option<Recipe> {
    let reader =
        if lock.stack.project_reader.is_some_and(|it| it > 1) { ProjectReader::Current } else { ProjectReader::First };
    let answers = recorded_answers(draft, Some(lock)).cloned().unwrap_or_default();
    let mut recipe = draft.read(reader, &answers).ok().filter(|recipe| lock.fits_keys(recipe).is_ok())?;
    if recipe.reading.project == Some(ProjectReader::First) {
        match draft.read(ProjectReader::Current, &answers) {
            Ok(current) if lock.fits_keys(&current).is_ok() => recipe = current,
            _ => {
                let message = "the lock is used as it is, but was made without following all of the project's files";
                let warning = Finding::warning(Cause::LockStale, message).fix("`cudabox lock` follows them");
                recipe.notes = vec![warning.at(recipe.place("python"))];
            }
        }
    }
    Some(lock.vouch_for(recipe))
}

/// What the user has allowed recipes to use outside their projects. `allows_new` is `--trust`.
pub fn grants(allows_new: bool) -> Option<Grants> {
    Some(Grants { folder: Settings::load().map(|settings| settings.grants_folder()), allows_new })
}
