//! Where a recipe's locks are read and written.
//!
//! A recipe with `--set` is another recipe. It starts from the versions in the recipe's own lock, and never writes there.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::host::settings::Settings;
use crate::host::store::{OVERRIDES_FOLDER, Store};
use crate::model::{CacheKey, IoContext, Result, Sha256};
use crate::plan::lock::{Lock, Lockfile, name_of};
use crate::recipe::{Entry, Recipe};

pub struct RecipeLocks {
    /// The file that is written.
    path: PathBuf,
    locks: Lockfile,
    /// With `--set`, the recipe's own file and what it holds.
    inherited: Option<(PathBuf, Lockfile)>,
    changes: RefCell<Changes>,
}

#[derive(Default)]
struct Changes {
    locks: BTreeMap<String, Lock>,
    is_saved: bool,
}

impl RecipeLocks {
    /// The file beside the recipe: `RECIPE.lock`, or with overrides `RECIPE.set-HASH.lock`.
    pub fn beside(recipe: &Path, overrides: &[String]) -> Result<Self> {
        if overrides.is_empty() {
            return Self::at(Lock::path_for(recipe), None);
        }
        Self::at(path_with(recipe, overrides), Some(Lock::path_for(recipe)))
    }

    /// The same, but overrides that `cudabox lock` has not been given leave no file in the project.
    pub fn open(recipe: &Path, overrides: &[String]) -> Result<Self> {
        if overrides.is_empty() || path_with(recipe, overrides).exists() {
            return Self::beside(recipe, overrides);
        }
        // The recipe's own lock is part of the name, so that the versions follow it when it moves.
        let own = Lock::path_for(recipe);
        let versions = Sha256::of(fs::read(&own).unwrap_or_default());
        let recipe = recipe.canonicalize().or_cannot("find", recipe)?;
        let name = Sha256::of(format!("{}\0{versions}\0{}", recipe.display(), overrides.join("\0")));
        Self::at(Settings::load()?.cache.join(OVERRIDES_FOLDER).join(format!("{name}.lock")), Some(own))
    }

    fn at(path: PathBuf, inherited: Option<PathBuf>) -> Result<Self> {
        let inherited = inherited.map(|path| Lockfile::read(&path).map(|locks| (path, locks))).transpose()?;
        Ok(Self { locks: Lockfile::read(&path)?, path, inherited, changes: RefCell::default() })
    }

    /// The file that holds the locks, which is the recipe's own for as long as overrides need no other.
    pub fn path(&self) -> &Path {
        match &self.inherited {
            Some((own, _)) if !self.path.exists() => own,
            _ => &self.path,
        }
    }

    /// The recipe's lock as it was read. It may be out of date.
    pub fn earlier(&self, recipe: &Recipe) -> Option<&Lock> {
        self.locks.of(recipe).or_else(|| self.inherited.as_ref()?.1.of(recipe))
    }

    /// The same by an entry's name, which is empty without a matrix.
    pub(super) fn of_entry(&self, name: &str) -> Option<&Lock> {
        self.locks.0.get(name).or_else(|| self.inherited.as_ref()?.1.0.get(name))
    }

    /// Stores a recipe's lock, and tells whether that changes anything. [`Self::save`] must follow the last call.
    pub async fn put(&self, store: &Store, recipe: &Recipe, lock: &Lock) -> Result<bool> {
        let inherited = || self.inherited.as_ref()?.1.of(recipe);
        if self.locks.0.get(name_of(recipe)).or_else(inherited) == Some(lock) {
            return Ok(false);
        }
        let count = {
            let mut changes = self.changes.borrow_mut();
            changes.locks.insert(name_of(recipe).into(), lock.clone());
            changes.is_saved = false;
            changes.locks.len()
        };
        // Saving ever more rarely keeps the cost linear, and most of the work of a run that is interrupted.
        if count.is_power_of_two() {
            self.save(store, None).await?;
        }
        Ok(true)
    }

    /// Writes what has changed. With `keep`, it drops the entries that have left that matrix, and gives their names.
    ///
    /// Until then they stay, since a renamed entry starts from one of them.
    pub async fn save(&self, store: &Store, keep: Option<&Entry>) -> Result<Vec<String>> {
        let is_gone = |name: &String| keep.is_some_and(|entry| !entry.family.contains(name));
        let has_changes = {
            let changes = self.changes.borrow();
            !changes.is_saved && !changes.locks.is_empty()
        };
        if !has_changes && !self.locks.0.keys().any(is_gone) {
            return Ok(Vec::new());
        }
        // Another command may be locking other entries of the same file.
        let path = std::path::absolute(&self.path).or_cannot("find", &self.path)?;
        let _turn = store.lock_key(CacheKey::of_text(format!("lock file {}", path.display()))).await?;
        let mut changes = self.changes.borrow_mut();
        let mut locks = if changes.locks.contains_key("") { Lockfile::default() } else { Lockfile::read(&self.path)? };
        locks.0.extend(changes.locks.clone());
        let mut gone = Vec::new();
        if !locks.0.keys().all(is_gone) {
            gone.extend(locks.0.extract_if(.., |name, _| is_gone(name)).map(|(name, _)| name));
        }
        locks.write(&self.path)?;
        changes.is_saved = true;
        gone.retain(|name| !name.is_empty());
        Ok(gone)
    }
}

fn path_with(recipe: &Path, overrides: &[String]) -> PathBuf {
    recipe.with_added_extension(format!("set-{}.lock", &Sha256::of(overrides.join("\0")).short()[..8]))
}
