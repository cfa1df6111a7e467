//! How the commands come by their recipes.

use super::matrix::Family;
use super::{AsIsArgs, RecipeArgs};
use crate::host::{Context, Terminal};
use crate::model::Result;
use crate::recipe::{Draft, Recipe};
use crate::resolve::{self, Intent, RecipeLocks};

impl RecipeArgs {
    fn drafts(&self) -> Result<Vec<Draft>> {
        self.overrides.trust.grant(&self.recipe, &self.overrides.set, &self.overrides.only);
        Draft::all(&self.recipe, &self.overrides.set, &self.overrides.only, resolve::grants(false))
    }

    /// A lock that cannot be read is reported by the command that needs it.
    fn lockfile(&self) -> Option<RecipeLocks> {
        RecipeLocks::open(&self.recipe, &self.overrides.set).ok()
    }

    /// The recipe, or the one entry of its matrix that is picked.
    pub(super) fn the_one(&self, recipes: Vec<Recipe>) -> Result<Recipe> {
        let fix = |first: &Recipe| format!("pick an entry, as in `--only {}`", first.entry_name().unwrap_or_default());
        Recipe::the_one(recipes, &self.recipe, fix)
    }

    /// For a command that never locks.
    pub(super) fn load_all(&self) -> Result<Vec<Recipe>> {
        resolve::as_locked(&self.drafts()?, self.lockfile().as_ref())
    }

    pub(super) fn load(&self) -> Result<Recipe> {
        self.the_one(self.load_all()?)
    }

    /// For a command that locks if it has to, unless `is_locked` forbids that.
    pub(super) async fn load_to_build(&self, context: &Context, is_locked: bool) -> Result<Vec<Recipe>> {
        if is_locked { self.load_all() } else { self.load_afresh(context, Intent::Build).await }
    }

    pub(super) async fn load_afresh(&self, context: &Context, intent: Intent) -> Result<Vec<Recipe>> {
        resolve::read_recipes(context, &self.drafts()?, self.lockfile().as_ref(), intent).await
    }

    /// Only a recipe that leaves its OS or its CUDA to its base needs the settings and Docker, and nothing is pulled.
    pub(super) async fn load_to_check(&self, terminal: &Terminal) -> Result<Vec<Recipe>> {
        let drafts = self.drafts()?;
        if drafts.iter().all(|draft| draft.base().is_none()) {
            return resolve::as_locked(&drafts, None);
        }
        resolve::read_recipes(&Context::new(terminal, true)?, &drafts, self.lockfile().as_ref(), Intent::Check).await
    }
}

impl AsIsArgs {
    pub(super) fn family(&self, recipes: Vec<Recipe>, terminal: &Terminal) -> Family {
        Family::sift(recipes.into_iter().map(|recipe| self.on(recipe)).collect(), terminal)
    }
}
