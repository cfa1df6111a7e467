//! Looks up the stages of a lock, and derives the recipe of the compiler stage.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. A stage is a
//! helper image that the main image copies files from. The compiler stage builds Python packages
//! from source. Locking adds one if the image needs a compiler and the recipe declares no such
//! stage. An implicit sdist is a source distribution that is built only because its index has no
//! wheel. An extension is any Python package that is built from source.

use super::{Lock, LockedExtension};
use crate::formats::wheel::Toolchain;
use crate::model::version::VersionReq;
use crate::model::{Error, Ident, Result};
use crate::recipe::{EXTENSIONS_STAGE, Profile, Recipe};

impl Lock {
    pub fn stage(&self, name: &Ident) -> Result<&Self> {
        self.stages
            .get(name)
            .ok_or_else(|| Self::missing_entry_error(&format!("the stage `{name}`")))
    }

    /// Returns this lock, followed by the locks of its stages.
    pub fn with_stages(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.stages.values())
    }

    /// Returns the sdists that the recipe does not name, which are compiled because their index has
    /// no wheel.
    pub fn implicit_sdists(&self) -> impl Iterator<Item = &LockedExtension> {
        self.extensions
            .iter()
            // `needs` is the toolchain for the build, and only implicit sdists record one.
            .filter(|extension| extension.needs.is_some())
    }

    /// Returns the most demanding toolchain that any implicit sdist needs.
    pub fn toolchain(&self) -> Toolchain {
        self.implicit_sdists()
            .filter_map(|sdist| sdist.needs)
            .max()
            .unwrap_or_default()
    }

    /// Returns the recipe of the stage that compiles extensions, if the recipe or this lock has
    /// one.
    pub fn compiler_stage(&self, recipe: &Recipe) -> Option<Recipe> {
        if let Some(declared) = recipe.stage(EXTENSIONS_STAGE) {
            return Some(declared);
        }
        let stage = self.stages.get(&Ident::new_unchecked(EXTENSIONS_STAGE))?;
        let (recipe_without_compiler, lock) = self.first_without_compiler(recipe)?;
        // A lock records a gcc only for toolkits that have nvcc.
        Some(compiler_stage_recipe(
            &recipe_without_compiler,
            lock,
            !stage.stack.gcc.is_empty(),
        ))
    }

    /// Returns each stage with its recipe, including a compiler stage that only the lock has.
    pub fn stage_recipes(&self, recipe: &Recipe) -> Vec<(Ident, Recipe)> {
        let name = Ident::new_unchecked(EXTENSIONS_STAGE);
        let others = recipe
            .stage_recipes()
            .filter(|(declared, _)| **declared != name)
            .map(|(declared, stage)| (declared.clone(), stage));
        let compiler = self
            .compiler_stage(recipe)
            .map(|stage| (name.clone(), stage));
        compiler.into_iter().chain(others).collect()
    }

    /// Finds an image that has no nvcc but needs a compiler for its implicit sdists. The main image
    /// is tried first, then each stage.
    pub fn first_without_compiler(&self, recipe: &Recipe) -> Option<(Recipe, &Self)> {
        let stages = recipe
            .stage_recipes()
            .filter_map(|(name, stage)| Some((stage, self.stages.get(name)?)));
        let mut all = [(recipe.clone(), self)].into_iter().chain(stages);
        all.find(|(recipe, lock)| {
            !recipe.cuda.profile.has_nvcc() && lock.toolchain() > Toolchain::Python
        })
    }
}

/// Returns the recipe of a compiler stage for `recipe`, with the same toolkit versions as `lock`.
pub fn compiler_stage_recipe(recipe: &Recipe, lock: &Lock, has_nvcc: bool) -> Recipe {
    let mut stage = recipe.without_steps();
    for (toolkit, locked) in stage.cuda.toolkits.iter_mut().zip(&lock.stack.cuda) {
        toolkit.version = VersionReq::Prefix(locked.clone());
    }
    if has_nvcc {
        stage.cuda.profile = Profile::Devel;
    } else {
        stage.add_compiler_packages();
    }
    stage
}

/// Prefixes an error's message with the stage in which it occurred.
pub fn error_in_stage(name: &Ident, mut error: Error) -> Error {
    error
        .finding
        .message
        .insert_str(0, &format!("in the stage `{name}`, "));
    error
}
