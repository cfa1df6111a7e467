//! A recipe together with a lock that matches it.

use std::path::Path;
use std::sync::OnceLock;

use super::ImagePlan;
use super::lock::Lock;
use crate::check::{Stack, Verdict};
use crate::model::{Ident, Result};
use crate::recipe::Recipe;

/// The input of every stage after locking.
pub struct LockedRecipe {
    pub recipe: Recipe,
    pub lock: Lock,
    /// Computed on first use, because `run` needs no stack to find that its image is up to date.
    verdict: OnceLock<Verdict>,
}

impl LockedRecipe {
    pub fn new(recipe: Recipe, lock: Lock) -> Self {
        Self { recipe, lock, verdict: OnceLock::new() }
    }

    /// The locked stack, and what the compatibility rules say about it.
    pub fn verdict(&self) -> &Verdict {
        self.verdict.get_or_init(|| self.lock.verdict(&self.recipe))
    }

    pub fn stack(&self) -> &Stack {
        &self.verdict().stack
    }

    /// Plans this recipe's own image. No `copy` step takes `skip`, which is the output being written.
    pub fn plan(&self, skip: Option<&Path>) -> Result<ImagePlan> {
        super::plan(&self.recipe, self.stack(), Some(&self.lock), skip)
    }

    /// Pairs the recipe of one of this recipe's stages with that stage's lock.
    pub fn stage(&self, name: &Ident, recipe: Recipe) -> Result<Self> {
        Ok(Self::new(recipe, self.lock.stage(name)?.clone()))
    }
}
