//! The stage that compiles the sdists which a lock has added unasked, for an image that has no compiler.
//!
//! It is the recipe's stage `extensions` if there is one. Otherwise only the lock has it, under that name.

use super::{Lock, LockedExtension, in_stage, one};
use crate::check;
use crate::context::Context;
use crate::facts::Framework;
use crate::python::Toolchain;
use crate::recipe::{EXTENSIONS_STAGE, Ident, Profile, Recipe};
use crate::report::{Cause, Finding, Result};
use crate::version::Wanted;

impl Lock {
    /// The sdists that stand among its extensions because the index has no wheel.
    pub fn unasked(&self) -> impl Iterator<Item = &LockedExtension> {
        self.extensions.iter().filter(|extension| extension.needs.is_some())
    }

    fn toolchain(&self) -> Toolchain {
        self.unasked().filter_map(|sdist| sdist.needs).max().unwrap_or_default()
    }

    /// The recipe of the stage that compiles, if this lock has one.
    pub fn compiler_stage(&self, recipe: &Recipe) -> Option<Recipe> {
        if let Some(own) = recipe.stage(EXTENSIONS_STAGE) {
            return Some(own);
        }
        let stage = self.stages.get(&Ident::known(EXTENSIONS_STAGE))?;
        let (user, lock) = self.first_without_compiler(recipe)?;
        Some(stage_for(&user, lock, !stage.stack.gcc.is_empty()))
    }

    /// Each stage with its recipe, and among them the one that only the lock has.
    pub fn stage_recipes(&self, recipe: &Recipe) -> Vec<(Ident, Recipe)> {
        let name = Ident::known(EXTENSIONS_STAGE);
        let others = recipe.each_stage().filter(|(own, _)| **own != name).map(|(own, stage)| (own.clone(), stage));
        let compiler = self.compiler_stage(recipe).map(|stage| (name.clone(), stage));
        compiler.into_iter().chain(others).collect()
    }

    fn first_without_compiler(&self, recipe: &Recipe) -> Option<(Recipe, &Self)> {
        let stages = recipe.each_stage().filter_map(|(name, stage)| Some((stage, self.stages.get(name)?)));
        let mut all = [(recipe.clone(), self)].into_iter().chain(stages);
        all.find(|(recipe, lock)| !recipe.cuda.profile.has_nvcc() && lock.toolchain() > Toolchain::Python)
    }

    /// What a compiled wheel is tied to.
    fn binary_interface(&self) -> String {
        let is_linked = |name: &str| Framework::of_wheel(name).is_some() || name == "numpy";
        let linked = self.wheels.iter().filter(|wheel| is_linked(wheel.name.as_ref()));
        let cuda = self.stack.cuda.first().map(|version| version.major());
        format!("{:?}", (self.asked.get("os"), &self.stack.python, cuda, Vec::from_iter(linked.map(|it| it.blob))))
    }

    /// Hands the sdists that `compiler` can build in its place to that stage.
    fn hand_to(&mut self, compiler: &Self) {
        let fits = self.binary_interface() == compiler.binary_interface();
        for sdist in self.extensions.iter_mut().filter(|extension| extension.needs.is_some()) {
            sdist.in_stage = fits && compiler.unasked().any(|own| own.blob == sdist.blob);
        }
    }
}

fn stage_for(recipe: &Recipe, lock: &Lock, has_nvcc: bool) -> Recipe {
    let mut stage = recipe.without_steps();
    for (wanted, locked) in stage.cuda.toolkits.iter_mut().zip(&lock.stack.cuda) {
        wanted.version = Wanted::Like(locked.clone());
    }
    if has_nvcc {
        stage.cuda.profile = Profile::Devel;
    } else {
        stage.add_gcc();
    }
    stage
}

/// Adds the stage to `lock` if it takes one, and settles where each unasked sdist is built.
pub async fn settle(
    context: &Context,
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
        let preferred = its_lock.lent_to(&stage, own.filter(|_| !update));
        let locked = one(context, &stage, Some(&preferred), false).await.map_err(|error| in_stage(&name, error))?;
        lock.stages.insert(name.clone(), locked.dated(own));
    }
    let Some(compiler) = lock.stages.get(&name).cloned() else { return Ok(()) };
    let settle = |recipe: &Recipe, lock: &mut Lock| {
        lock.hand_to(&compiler);
        for sdist in lock.unasked().filter(|_| !recipe.cuda.profile.has_nvcc()) {
            let lacking = match sdist.needs {
                Some(Toolchain::Nvcc) if !sdist.in_stage || compiler.stack.gcc.is_empty() => "nvcc",
                Some(Toolchain::Gcc) if !sdist.in_stage => "compiler",
                _ => continue,
            };
            let message = format!("{} is compiled in an image that has no {lacking}", sdist.name);
            let fix = "add a stage `extensions` with the same Python and frameworks, and with nvcc";
            context.terminal.tell(Finding::warning(Cause::ToolUnavailable, message).fix(fix));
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
