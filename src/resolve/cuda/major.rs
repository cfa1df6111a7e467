//! Falls back to an older CUDA major version when a Python dependency needs one.
//!
//! The recipe does not name such a dependency, so the need only shows during or after a resolution.
//! If the recipe leaves the CUDA version open, the image is then locked again.

use tracing::debug;

use crate::check::{self, Stack};
use crate::model::facts::{CudaDependent, TORCH_FAMILY, bundles_cuda, cuda_in_name};
use crate::model::version::{CudaVersion, VersionReq};
use crate::model::{Cause, Error, ExitClass, Finding, Result};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{Lock, Wheel, lock_inputs};
use crate::recipe::Recipe;
use crate::resolve::resolver::{Resolver, resolve_stage};

/// The reason why an attempt to lock an image ended without a lock.
pub enum AttemptError {
    /// The Python packages need this older CUDA major version, so the caller should try again.
    NeedsOlderCuda {
        major: u32,
        message: String,
    },
    Failed(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A caller that cannot try again reports the CUDA version to the user.
impl From<AttemptError> for Error {
    fn from(error: AttemptError) -> Self {
        match error {
            AttemptError::NeedsOlderCuda { major, message } => {
                let set = vec![format!("cuda.version={major}")];
                Finding {
                    set,
                    ..Finding::error(Cause::HeldBack, message)
                }
                .into()
            }
            AttemptError::Failed(error) => error,
        }
    }
}

/// Locks a recipe or a stage, with an older CUDA if a dependency needs it and the recipe allows it.
pub async fn resolve_with_cuda_fallback(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    previous: Option<&Lock>,
    update: bool,
) -> Result<Lock> {
    let terminal = &resolver.context.terminal;
    let attempt = resolve_stage(resolver, recipe, previous, update).await;
    let mut lock = if let Err(AttemptError::NeedsOlderCuda { major, message }) = &attempt
        && let Some(pinned) = with_cuda_major(recipe, *major)
    {
        terminal.emit(Finding::note(Cause::HeldBack, message.clone()));
        Lock {
            asked: lock_inputs(recipe),
            ..resolve_stage(resolver, &pinned, previous, update).await?
        }
    } else {
        attempt?
    };
    if let Some(relocked) =
        relock_with_older_cuda(resolver, recipe, &lock, previous, update).await?
    {
        lock = relocked;
    }

    for missing in find_missing_cuda(recipe, &lock) {
        let message = missing.message(&lock);
        let fix = format!("set `cuda: {}`", missing.major);
        if missing.is_known_to_fail && !recipe.as_is {
            return Err(Error::refused(Cause::CudaLibraryMissing, message, fix)
                .with_span(recipe.span_of("cuda")));
        }
        terminal.emit(Finding::warning(Cause::CudaLibraryMissing, message).with_fix(fix));
    }
    Ok(lock)
}

/// Returns true if `major` is older than the chosen toolkit and the recipe can work with it.
pub fn can_hold_back(recipe: &Recipe, stack: &Stack, major: u32) -> bool {
    major < stack.toolkit().version.major() && with_cuda_major(recipe, major).is_some()
}

/// Ends the current attempt with [`AttemptError::NeedsOlderCuda`] if the recipe allows `major`.
pub fn retry_if_allowed(
    recipe: &Recipe,
    stack: &Stack,
    major: u32,
    reason: &str,
) -> Result<(), AttemptError> {
    if can_hold_back(recipe, stack, major) {
        let message = format!("CUDA is held back to {major}: {reason}");
        return Err(AttemptError::NeedsOlderCuda { major, message });
    }
    Ok(())
}

/// Returns the recipe pinned to a CUDA major version, if it leaves CUDA open and that version
/// works.
fn with_cuda_major(recipe: &Recipe, major: u32) -> Option<Recipe> {
    if recipe.cuda.toolkits[0].version != VersionReq::Newest || recipe.has_cuda_from_base() {
        return None;
    }
    let mut pinned = recipe.clone();
    pinned.cuda.toolkits[0].version = VersionReq::Prefix(CudaVersion::new(&[major]));
    check::check(&pinned).is_possible().then_some(pinned)
}

/// A locked wheel that is built for a CUDA major version which the image lacks.
struct MissingCuda<'a> {
    wheel: &'a Wheel,
    major: u32,
    /// Whether the wheel is known to load libraries that the image lacks. If not, it may work, or
    /// may be a dependency that nothing imports.
    is_known_to_fail: bool,
}

impl MissingCuda<'_> {
    fn message(&self, lock: &Lock) -> String {
        let Wheel { name, version, .. } = self.wheel;
        format!(
            "{name} {version} is for CUDA {}, not {}",
            self.major,
            lock.stack.cuda[0].major()
        )
    }
}

fn find_missing_cuda<'a>(recipe: &Recipe, lock: &'a Lock) -> Vec<MissingCuda<'a>> {
    let environment = || lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER);
    let mut missing = Vec::new();
    for wheel in environment() {
        let name = wheel.name.as_ref();
        let loaded_major = CudaDependent::of(name, &wheel.version).map(|row| row.cuda);
        // `check` has already looked at the names that the recipe lists.
        let is_name_checked =
            bundles_cuda(name) || recipe.pip.iter().any(|line| line.name == wheel.name);
        let named_major = if is_name_checked {
            None
        } else {
            cuda_in_name(name)
        };
        let Some(major) = loaded_major.or(named_major) else {
            continue;
        };
        if lock
            .stack
            .cuda
            .iter()
            .any(|toolkit| toolkit.major() == major)
        {
            continue;
        }
        let has_cublas = environment().any(|other| {
            other.name.as_ref().starts_with("nvidia-cublas")
                && other.version.release()[0] == u64::from(major)
        });
        missing.push(MissingCuda {
            wheel,
            major,
            is_known_to_fail: loaded_major.is_some() && !has_cublas,
        });
    }
    missing
}

/// Locks the image again if a wheel in `lock` needs an older CUDA. Returns `None` to keep `lock`.
async fn relock_with_older_cuda(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &Lock,
    previous: Option<&Lock>,
    update: bool,
) -> Result<Option<Lock>> {
    let older = find_missing_cuda(recipe, lock)
        .into_iter()
        .filter(|need| need.major < lock.stack.cuda[0].major());
    let Some(need) = older.max_by_key(|need| (need.is_known_to_fail, need.major)) else {
        return Ok(None);
    };
    let Some(pinned) = with_cuda_major(recipe, need.major) else {
        return Ok(None);
    };

    let relocked = match resolve_stage(resolver, &pinned, previous, update)
        .await
        .map_err(Error::from)
    {
        Err(error) if error.exit_class == ExitClass::Refused => {
            debug!("cannot lock with CUDA {}: {error}", need.major);
            return Ok(None);
        }
        result => result?,
    };
    if !need.is_known_to_fail && downgrades_requested_package(recipe, lock, &relocked) {
        return Ok(None);
    }
    let message = format!(
        "CUDA is held back to {}: {}",
        relocked.stack.cuda[0],
        need.message(lock)
    );
    resolver
        .context
        .terminal
        .emit(Finding::note(Cause::HeldBack, message));
    Ok(Some(Lock {
        asked: lock_inputs(recipe),
        ..relocked
    }))
}

/// Returns true if a package under `pip`, other than torch's own, is older in `after`.
fn downgrades_requested_package(recipe: &Recipe, before: &Lock, after: &Lock) -> bool {
    let mut requested = recipe
        .pip
        .iter()
        .filter(|line| !TORCH_FAMILY.contains(&line.name.as_ref()));
    requested.any(|line| {
        let version_in = |lock: &Lock| {
            lock.wheels
                .iter()
                .find(|wheel| wheel.name == line.name)
                .map(|wheel| wheel.version.clone())
        };
        version_in(after) < version_in(before)
    })
}
