//! The stages of a lock, including the compiler stage that a lock can add to its recipe's.

use super::{Lock, LockedExtension};
use crate::formats::wheel::Toolchain;
use crate::model::version::VersionReq;
use crate::model::{Error, Ident, Result};
use crate::recipe::{EXTENSIONS_STAGE, Profile, Recipe};

impl Lock {
    pub fn stage(&self, name: &Ident) -> Result<&Self> {
        self.stages.get(name).ok_or_else(|| Self::lacks(&format!("the stage `{name}`")))
    }

    pub fn with_stages(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.stages.values())
    }

    /// The sdists that stand among its extensions because the index has no wheel.
    pub fn unasked(&self) -> impl Iterator<Item = &LockedExtension> {
        self.extensions.iter().filter(|extension| extension.needs.is_some())
    }

    pub fn toolchain(&self) -> Toolchain {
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

    pub fn first_without_compiler(&self, recipe: &Recipe) -> Option<(Recipe, &Self)> {
        let stages = recipe.each_stage().filter_map(|(name, stage)| Some((stage, self.stages.get(name)?)));
        let mut all = [(recipe.clone(), self)].into_iter().chain(stages);
        all.find(|(recipe, lock)| !recipe.cuda.profile.has_nvcc() && lock.toolchain() > Toolchain::Python)
    }
}

pub fn stage_for(recipe: &Recipe, lock: &Lock, has_nvcc: bool) -> Recipe {
    let mut stage = recipe.without_steps();
    for (wanted, locked) in stage.cuda.toolkits.iter_mut().zip(&lock.stack.cuda) {
        wanted.version = VersionReq::Like(locked.clone());
    }
    if has_nvcc {
        stage.cuda.profile = Profile::Devel;
    } else {
        stage.add_gcc();
    }
    stage
}

pub fn in_stage(name: &Ident, mut error: Error) -> Error {
    error.finding.message.insert_str(0, &format!("in the stage `{name}`, "));
    error
}
