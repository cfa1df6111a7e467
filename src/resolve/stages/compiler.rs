//! Locks the stage that compiles sdists for an image that has no compiler.
//!
//! An implicit sdist is a source archive that the resolver chose because a package has no suitable
//! wheel. A stage is a separate image that is built first, as in a multi-stage Dockerfile. The
//! compiler stage is named `extensions`. If the recipe does not define that stage, it exists only
//! in the lock. A blob is the size and SHA-256 of a file, not its content.

use super::preferred_versions;
use crate::check;
use crate::formats::wheel::Toolchain;
use crate::host::Context;
use crate::model::{CacheKey, Cause, Finding, Ident, Result};
use crate::plan::lock::{Lock, compiler_stage_recipe, error_in_stage};
use crate::recipe::{EXTENSIONS_STAGE, Recipe};
use crate::resolve::resolver::{Resolver, resolve_stage};

/// Adds the compiler stage to `lock` if an image needs it and the recipe does not define it.
pub async fn add_compiler_stage(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &mut Lock,
    previous: Option<&Lock>,
    update: bool,
) -> Result<()> {
    let name = Ident::new_unchecked(EXTENSIONS_STAGE);
    if lock.stages.contains_key(&name) {
        return Ok(());
    }
    let Some((runtime_recipe, runtime_lock)) = lock.first_without_compiler(recipe) else {
        return Ok(());
    };

    // The stage gets nvcc only if an sdist needs it and a stage with nvcc passes the checks.
    let has_nvcc = runtime_lock.toolchain() == Toolchain::Nvcc
        && !runtime_recipe.has_cuda_from_base()
        && check::check(&compiler_stage_recipe(&runtime_recipe, runtime_lock, true)).is_possible();
    let stage = compiler_stage_recipe(&runtime_recipe, runtime_lock, has_nvcc);
    let previous_stage = previous.and_then(|previous| previous.stages.get(&name));
    let preferred = preferred_versions(
        runtime_lock,
        &stage,
        if update { None } else { previous_stage },
    );
    // `update` is false here, so that the stage keeps the base image that was just locked.
    let stage_lock = resolve_stage(resolver, &stage, Some(&preferred), false)
        .await
        .map_err(|error| error_in_stage(&name, error.into()))?;
    lock.stages
        .insert(name, stage_lock.keeping_date_if_unchanged(previous_stage));
    Ok(())
}

/// Decides, for the image and each other stage, which implicit sdists the compiler stage builds.
pub fn assign_sdists(context: &Context, recipe: &Recipe, lock: &mut Lock, previous: Option<&Lock>) {
    let compiler_name = Ident::new_unchecked(EXTENSIONS_STAGE);
    let Some(compiler) = lock.stages.get(&compiler_name).cloned() else {
        return;
    };
    delegate_sdists(lock, &compiler);
    warn_of_missing_compilers(context, recipe, lock, &compiler);

    for (name, stage) in recipe
        .stage_recipes()
        .filter(|(name, _)| **name != compiler_name)
    {
        if let Some(stage_lock) = lock.stages.get_mut(name) {
            delegate_sdists(stage_lock, &compiler);
            warn_of_missing_compilers(context, &stage, stage_lock, &compiler);
            *stage_lock = stage_lock
                .clone()
                .keeping_date_if_unchanged(previous.and_then(|previous| previous.stages.get(name)));
        }
    }
}

/// Marks the sdists of `lock` that the `compiler` stage can build for it.
fn delegate_sdists(lock: &mut Lock, compiler: &Lock) {
    let is_compatible = binary_interface_hash(lock) == binary_interface_hash(compiler);
    // `needs`, the toolchain that builds the source, is set only for an implicit sdist.
    for sdist in lock
        .extensions
        .iter_mut()
        .filter(|extension| extension.needs.is_some())
    {
        // `in_stage` means that the compiler stage builds the sdist.
        sdist.in_stage = is_compatible
            && compiler
                .implicit_sdists()
                .any(|other| other.blob == sdist.blob);
    }
}

fn warn_of_missing_compilers(context: &Context, recipe: &Recipe, lock: &Lock, compiler: &Lock) {
    // The profile says how much of the CUDA toolkit is installed, such as `runtime` or `devel`.
    if recipe.cuda.profile.has_nvcc() {
        return;
    }
    for sdist in lock.implicit_sdists() {
        // `needs` is the toolchain for the build, and `in_stage` means that the compiler stage does
        // it. A lock lists a gcc only for a toolkit with nvcc, so an empty list means no nvcc.
        let missing_tool = match sdist.needs {
            Some(Toolchain::Nvcc) if !sdist.in_stage || compiler.stack.gcc.is_empty() => "nvcc",
            Some(Toolchain::Gcc) if !sdist.in_stage => "compiler",
            _ => continue,
        };
        let message = format!(
            "{} is compiled in an image that has no {missing_tool}",
            sdist.name
        );
        let fix = "add a stage `extensions` with the same Python and frameworks, and with nvcc";
        context
            .terminal
            .emit(Finding::warning(Cause::ToolUnavailable, message).with_fix(fix));
    }
}

/// Hashes what a compiled wheel depends on: the OS, Python, CUDA, the frameworks and numpy.
fn binary_interface_hash(lock: &Lock) -> CacheKey {
    let linked: Vec<_> = lock
        .wheels
        .iter()
        .filter(|wheel| wheel.is_linked_by_extensions())
        .map(|wheel| wheel.blob)
        .collect();
    let cuda_major = lock.stack.cuda.first().map(|version| version.major());
    // `asked` has the recipe's values from the time of locking.
    CacheKey::new(
        "binary interface",
        (lock.asked.get("os"), &lock.stack.python, cuda_major, linked),
    )
}
