//! Falls back to an older CUDA major version when a Python dependency needs one.
//!
//! Such a dependency is indirect, so its CUDA version becomes known only during or after a
//! resolution. If the recipe leaves the CUDA version open, the image is then locked again.
//!
//! A lock records the exact version and hash of everything that a recipe (the description of an
//! image) installs. A stage is a separate image in a multi-stage build. The stack is the chosen
//! versions of CUDA, cuDNN, Python and the frameworks.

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
                let set_arguments = vec![format!("cuda.version={major}")];
                Finding {
                    suggested_overrides: set_arguments,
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
        && let Some(pinned_recipe) = with_cuda_major(recipe, *major)
    {
        terminal.emit(Finding::note(Cause::HeldBack, message.clone()));
        // `asked` must record the user's recipe, not the pinned copy, or the lock would be stale.
        Lock {
            asked: lock_inputs(recipe),
            ..resolve_stage(resolver, &pinned_recipe, previous, update).await?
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
        // `--as-is` turns compatibility errors into warnings.
        if missing.is_known_to_fail && !recipe.as_is {
            return Err(Error::refused(Cause::CudaLibraryMissing, message, fix)
                .with_span(recipe.span_of("cuda")));
        }
        terminal.emit(Finding::warning(Cause::CudaLibraryMissing, message).with_fix(fix));
    }
    Ok(lock)
}

/// Returns true if `major` is older than the chosen toolkit and the recipe can work with it.
pub fn can_use_older_cuda(recipe: &Recipe, stack: &Stack, major: u32) -> bool {
    major < stack.toolkit().version.major() && with_cuda_major(recipe, major).is_some()
}

/// Ends the current attempt with [`AttemptError::NeedsOlderCuda`] if the recipe allows `major`.
pub fn request_retry_if_allowed(
    recipe: &Recipe,
    stack: &Stack,
    major: u32,
    reason: &str,
) -> Result<(), AttemptError> {
    if can_use_older_cuda(recipe, stack, major) {
        let message = format!("CUDA is held back to {major}: {reason}");
        return Err(AttemptError::NeedsOlderCuda { major, message });
    }
    Ok(())
}

/// Returns the recipe pinned to a CUDA major version, if the recipe states no CUDA version and
/// passes the checks with `major`.
fn with_cuda_major(recipe: &Recipe, major: u32) -> Option<Recipe> {
    if recipe.cuda.toolkits[0].version != VersionReq::Newest || recipe.has_cuda_from_base() {
        return None;
    }
    let mut pinned_recipe = recipe.clone();
    pinned_recipe.cuda.toolkits[0].version = VersionReq::Prefix(CudaVersion::new(&[major]));
    check::check(&pinned_recipe)
        .is_possible()
        .then_some(pinned_recipe)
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
    let venv_wheels = || lock.wheels.iter().filter(|wheel| wheel.layer == VENV_LAYER);
    let mut missing = Vec::new();
    for wheel in venv_wheels() {
        let name = wheel.name.as_ref();
        // `CudaDependent` lists the packages that load CUDA's libraries without installing them.
        let loaded_major = CudaDependent::of(name, &wheel.version).map(|dependent| dependent.cuda);
        // A package's name can show its CUDA version, as in `cupy-cuda12x`. The `check` module has
        // already examined the names in the recipe. Wheels that bundle CUDA need no toolkit.
        let should_ignore_name =
            bundles_cuda(name) || recipe.pip.iter().any(|line| line.name == wheel.name);
        let major_in_name = if should_ignore_name {
            None
        } else {
            cuda_in_name(name)
        };
        let Some(major) = loaded_major.or(major_in_name) else {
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
        // A cuBLAS wheel shows that this CUDA version's libraries are installed as wheels.
        let has_cublas = venv_wheels().any(|other| {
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
    let missing_older = find_missing_cuda(recipe, lock)
        .into_iter()
        .filter(|missing| missing.major < lock.stack.cuda[0].major());
    let Some(missing) =
        missing_older.max_by_key(|missing| (missing.is_known_to_fail, missing.major))
    else {
        return Ok(None);
    };
    let Some(pinned_recipe) = with_cuda_major(recipe, missing.major) else {
        return Ok(None);
    };

    let relocked = match resolve_stage(resolver, &pinned_recipe, previous, update)
        .await
        .map_err(Error::from)
    {
        Err(error) if error.exit_class == ExitClass::Refused => {
            debug!("cannot lock with CUDA {}: {error}", missing.major);
            return Ok(None);
        }
        result => result?,
    };
    if !missing.is_known_to_fail && downgrades_requested_package(recipe, lock, &relocked) {
        return Ok(None);
    }
    let message = format!(
        "CUDA is held back to {}: {}",
        relocked.stack.cuda[0],
        missing.message(lock)
    );
    resolver
        .context
        .terminal
        .emit(Finding::note(Cause::HeldBack, message));
    // `asked` must record the user's recipe, not the pinned copy, or the lock would be stale.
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
