//! Pairs a recipe with a lock that matches it.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. The stack is
//! the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. A stage is a
//! helper image that the main image copies files from.

use std::path::Path;
use std::sync::OnceLock;

use super::ImagePlan;
use super::lock::Lock;
use crate::check::{Stack, Verdict};
use crate::model::{Ident, Result};
use crate::recipe::Recipe;

/// A recipe and its lock, which together are the input of everything after locking.
pub struct LockedRecipe {
    pub recipe: Recipe,
    pub lock: Lock,
    /// The result of the compatibility checks. It is computed on first use, because `cudabox run`
    /// can find an up-to-date image without it.
    verdict: OnceLock<Verdict>,
}

impl LockedRecipe {
    pub fn new(recipe: Recipe, lock: Lock) -> Self {
        Self {
            recipe,
            lock,
            verdict: OnceLock::new(),
        }
    }

    /// Returns the locked stack, and what the compatibility rules say about it.
    pub fn verdict(&self) -> &Verdict {
        self.verdict.get_or_init(|| self.lock.verdict(&self.recipe))
    }

    pub fn stack(&self) -> &Stack {
        &self.verdict().stack
    }

    /// Plans this recipe's own image. `copy` steps leave out `output_folder`, which the command is
    /// writing to.
    pub fn plan(&self, output_folder: Option<&Path>) -> Result<ImagePlan> {
        super::plan_image(&self.recipe, self.stack(), Some(&self.lock), output_folder)
    }

    /// Pairs the recipe of one of this recipe's stages with that stage's lock.
    pub fn stage(&self, name: &Ident, recipe: Recipe) -> Result<Self> {
        Ok(Self::new(recipe, self.lock.stage(name)?.clone()))
    }
}
