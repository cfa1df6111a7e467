//! The stage that compiles the sdists which a lock has added unasked, for an image that has no compiler.
//!
//! It is the recipe's stage `extensions` if there is one. Otherwise only the lock has it, under that name.

use super::steps::preferences_for_stage;
use super::{Resolver, one};
use crate::check;
use crate::formats::wheel::Toolchain;
use crate::model::facts::Framework;
use crate::model::{CacheKey, Cause, Finding, Ident, Result};
use crate::plan::lock::{Lock, in_stage, stage_for};
use crate::recipe::{EXTENSIONS_STAGE, Recipe};

/// Adds the stage to `lock` if it takes one, and settles where each unasked sdist is built.
pub async fn settle(
    resolver: Resolver<'_>,
    recipe: &Recipe,
    lock: &mut Lock,
    earlier: Option<&Lock>,
    update: bool,
) -> Result<()> {
    let name = Ident::known(EXTENSIONS_STAGE);
    if !lock.stages.contains_key(&name)
        && let Some((user, its_lock)) = lock.first_without_compiler(recipe)
    {
        let has_nvcc = its_lock.toolchain() == Toolchain::Nvcc
            && !user.has_cuda_from_base()
            && check::check(&stage_for(&user, its_lock, true)).is_possible();
        let stage = stage_for(&user, its_lock, has_nvcc);
        let own = earlier.and_then(|earlier| earlier.stages.get(&name));
        let preferred = preferences_for_stage(its_lock, &stage, own.filter(|_| !update));
        let locked = one(resolver, &stage, Some(&preferred), false).await.map_err(|error| in_stage(&name, error))?;
        lock.stages.insert(name.clone(), locked.dated(own));
    }
    let Some(compiler) = lock.stages.get(&name).cloned() else { return Ok(()) };
    let settle = |recipe: &Recipe, lock: &mut Lock| {
        hand_to(lock, &compiler);
        for sdist in lock.unasked().filter(|_| !recipe.cuda.profile.has_nvcc()) {
            let lacking = match sdist.needs {
                Some(Toolchain::Nvcc) if !sdist.in_stage || compiler.stack.gcc.is_empty() => "nvcc",
                Some(Toolchain::Gcc) if !sdist.in_stage => "compiler",
                _ => continue,
            };
            let message = format!("{} is compiled in an image that has no {lacking}", sdist.name);
            let fix = "add a stage `extensions` with the same Python and frameworks, and with nvcc";
            resolver.context.terminal.emit(Finding::warning(Cause::ToolUnavailable, message).fix(fix));
        }
    };
    settle(recipe, lock);
    for (own, stage) in recipe.each_stage().filter(|(own, _)| **own != name) {
        if let Some(locked) = lock.stages.get_mut(own) {
            settle(&stage, locked);
            *locked = locked.clone().dated(earlier.and_then(|earlier| earlier.stages.get(own)));
        }
    }
    Ok(())
}

/// What a compiled wheel is tied to.
fn binary_interface(lock: &Lock) -> CacheKey {
    let is_linked = |name: &str| Framework::of_wheel(name).is_some() || name == "numpy";
    let linked = lock.wheels.iter().filter(|wheel| is_linked(wheel.name.as_ref()));
    let cuda = lock.stack.cuda.first().map(|version| version.major());
    CacheKey::new(
        "binary interface",
        (lock.asked.get("os"), &lock.stack.python, cuda, Vec::from_iter(linked.map(|it| it.blob))),
    )
}

/// Hands the sdists that `compiler` can build in its place to that stage.
fn hand_to(lock: &mut Lock, compiler: &Lock) {
    let fits = binary_interface(lock) == binary_interface(compiler);
    for sdist in lock.extensions.iter_mut().filter(|extension| extension.needs.is_some()) {
        sdist.in_stage = fits && compiler.unasked().any(|own| own.blob == sdist.blob);
    }
}
