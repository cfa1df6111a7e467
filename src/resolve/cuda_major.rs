//! Packages for one CUDA major that the recipe does not name, and that only a resolution shows.

use super::{Resolver, one};
use crate::check::{self, Stack};
use crate::model::facts::{CudaUser, TORCH_FAMILY, brings_its_cuda, cuda_in_name};
use crate::model::version::{CudaVersion, VersionReq};
use crate::model::{Cause, Error, ExitClass, Finding, Result};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{Lock, Wheel, asked};
use crate::recipe::Recipe;

const SETTING: &str = "cuda.version=";

/// A locked wheel that is for a CUDA which the image lacks.
struct Unmet<'a> {
    wheel: &'a Wheel,
    major: u32,
    /// Otherwise only its name says so, and it may be a dependency that nothing imports.
    is_known_to_fail: bool,
}

impl Unmet<'_> {
    fn message(&self, lock: &Lock) -> String {
        let Wheel { name, version, .. } = self.wheel;
        format!("{name} {version} is for CUDA {}, not {}", self.major, lock.stack.cuda[0].major())
    }
}

fn unmet<'a>(recipe: &Recipe, lock: &'a Lock) -> Vec<Unmet<'a>> {
    let environment = || lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER);
    let of_wheel = |wheel: &'a Wheel| {
        let name = wheel.name.as_ref();
        let loaded = CudaUser::of(name, &wheel.version).map(|row| row.cuda);
        // `check` has judged the names that the recipe lists.
        let is_judged = brings_its_cuda(name) || recipe.pip.iter().any(|line| line.name == wheel.name);
        let major = loaded.or(cuda_in_name(name).filter(|_| !is_judged))?;
        if lock.stack.cuda.iter().any(|toolkit| toolkit.major() == major) {
            return None;
        }
        let has_cublas = environment()
            .any(|it| it.name.as_ref().starts_with("nvidia-cublas") && it.version.release()[0] == u64::from(major));
        Some(Unmet { wheel, major, is_known_to_fail: loaded.is_some() && !has_cublas })
    };
    environment().filter_map(of_wheel).collect()
}

/// The recipe with this CUDA major, if it leaves CUDA open and that one can work.
fn held_to(recipe: &Recipe, major: u32) -> Option<Recipe> {
    if recipe.cuda.toolkits[0].version != VersionReq::Newest || recipe.has_cuda_from_base() {
        return None;
    }
    let mut held = recipe.clone();
    held.cuda.toolkits[0].version = VersionReq::Like(CudaVersion::new(&[major]));
    check::check(&held).is_possible().then_some(held)
}

pub fn can_hold_back(recipe: &Recipe, stack: &Stack, major: u32) -> bool {
    major < stack.toolkit().version.major() && held_to(recipe, major).is_some()
}

/// Where the recipe allows that older major, this ends the attempt with an error at which [`lock`] starts again.
pub fn hold_back(recipe: &Recipe, stack: &Stack, major: u32, reason: String) -> Result<()> {
    if !can_hold_back(recipe, stack, major) {
        return Ok(());
    }
    let finding = Finding::error(Cause::HeldBack, format!("CUDA is held back to {major}: {reason}"));
    Err(Finding { set: vec![format!("{SETTING}{major}")], ..finding }.into())
}

/// Locks a recipe or a stage, with an older CUDA if the recipe leaves that open and a dependency needs it.
pub async fn lock(resolver: Resolver<'_>, recipe: &Recipe, previous: Option<&Lock>, update: bool) -> Result<Lock> {
    let mut lock = match one(resolver, recipe, previous, update).await {
        Err(error) if error.is(Cause::HeldBack) => {
            let major = error.finding.set.iter().find_map(|it| it.strip_prefix(SETTING)?.parse().ok());
            let Some(held) = major.and_then(|major| held_to(recipe, major)) else { return Err(error) };
            resolver.context.terminal.emit(Finding::note(Cause::HeldBack, error.finding.message));
            Lock { asked: asked(recipe), ..one(resolver, &held, previous, update).await? }
        }
        result => result?,
    };
    if let Some(older) = with_older_cuda(resolver, recipe, &lock, previous, update).await? {
        lock = older;
    }
    for need in unmet(recipe, &lock) {
        let fix = format!("set `cuda: {}`", need.major);
        if need.is_known_to_fail && !recipe.as_is {
            return Err(Error::refused(Cause::CudaLibraryMissing, need.message(&lock), fix).at(recipe.place("cuda")));
        }
        resolver.context.terminal.emit(Finding::warning(Cause::CudaLibraryMissing, need.message(&lock)).fix(fix));
    }
    Ok(lock)
}

async fn with_older_cuda(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &Lock,
    previous: Option<&Lock>,
    update: bool,
) -> Result<Option<Lock>> {
    let older = unmet(recipe, lock).into_iter().filter(|need| need.major < lock.stack.cuda[0].major());
    let Some(need) = older.max_by_key(|need| (need.is_known_to_fail, need.major)) else { return Ok(None) };
    let Some(held) = held_to(recipe, need.major) else { return Ok(None) };
    let relocked = match one(resolver, &held, previous, update).await {
        Err(error) if error.fault == ExitClass::Refused => return Ok(None),
        result => result?,
    };
    if !need.is_known_to_fail && moves_named_back(recipe, lock, &relocked) {
        return Ok(None);
    }
    let message = format!("CUDA is held back to {}: {}", relocked.stack.cuda[0], need.message(lock));
    resolver.context.terminal.emit(Finding::note(Cause::HeldBack, message));
    Ok(Some(Lock { asked: asked(recipe), ..relocked }))
}

fn moves_named_back(recipe: &Recipe, before: &Lock, after: &Lock) -> bool {
    let mut named = recipe.pip.iter().filter(|line| !TORCH_FAMILY.contains(&line.name.as_ref()));
    named.any(|line| {
        let version = |lock: &Lock| lock.wheels.iter().find(|it| it.name == line.name).map(|it| it.version.clone());
        version(after) < version(before)
    })
}
