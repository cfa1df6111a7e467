//! Decides where a recipe's locks are stored, and reads and writes them.
//!
//! A recipe with `--set` overrides counts as another recipe. It starts from the versions in the
//! recipe's own lock file, but never writes to that file.
//!
//! A lock records the exact version and hash of everything that a recipe (the description of an
//! image) installs. A matrix expands one recipe file into several recipes, called entries.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::host::settings::Settings;
use crate::host::store::{OVERRIDES_FOLDER, Store};
use crate::model::{CacheKey, IoContext, LogError, Result, Sha256};
use crate::plan::lock::{Lock, Lockfile, lock_entry_name};
use crate::recipe::{MatrixEntry, Recipe};

/// The locks of one recipe file: one for each entry of its matrix.
pub struct RecipeLocks {
    /// The lock file to which changes are written.
    path: PathBuf,
    locks: Lockfile,
    /// With `--set`, the path and contents of the recipe's own lock file.
    inherited: Option<(PathBuf, Lockfile)>,
    pending: RefCell<PendingLocks>,
}

/// The locks that have changed since the file was read, by entry name.
#[derive(Default)]
struct PendingLocks {
    locks: BTreeMap<String, Lock>,
    is_saved: bool,
}

impl RecipeLocks {
    /// Opens the lock file beside the recipe: `RECIPE.lock`, or `RECIPE.set-HASH.lock` with
    /// overrides.
    pub fn beside(recipe: &Path, overrides: &[String]) -> Result<Self> {
        if overrides.is_empty() {
            return Self::read(Lock::path_for(recipe), None);
        }
        Self::read(
            overrides_lock_path(recipe, overrides),
            Some(Lock::path_for(recipe)),
        )
    }

    /// Opens the lock file for a command other than `cudabox lock`.
    ///
    /// The lock for overrides is kept in the cache, so that it leaves no file in the project,
    /// unless `cudabox lock` has already written one for the same overrides.
    pub fn open(recipe: &Path, overrides: &[String]) -> Result<Self> {
        if overrides.is_empty() || overrides_lock_path(recipe, overrides).exists() {
            return Self::beside(recipe, overrides);
        }
        // The hash of the recipe's own lock is part of the name, so that the overrides start afresh
        // from that lock whenever it changes.
        let main_lock_path = Lock::path_for(recipe);
        let main_lock_bytes = if main_lock_path.exists() {
            fs::read(&main_lock_path).ok_or_log("read the lock")
        } else {
            None
        };
        let main_lock_hash = Sha256::of(main_lock_bytes.unwrap_or_default());
        let absolute_recipe = recipe.canonicalize().io_context("find", recipe)?;
        let name = Sha256::of(format!(
            "{}\0{main_lock_hash}\0{}",
            absolute_recipe.display(),
            overrides.join("\0")
        ));
        Self::read(
            Settings::load()?
                .cache
                .join(OVERRIDES_FOLDER)
                .join(format!("{name}.lock")),
            Some(main_lock_path),
        )
    }

    fn read(path: PathBuf, inherited: Option<PathBuf>) -> Result<Self> {
        let inherited = inherited
            .map(|path| Lockfile::read(&path).map(|locks| (path, locks)))
            .transpose()?;
        Ok(Self {
            locks: Lockfile::read(&path)?,
            path,
            inherited,
            pending: RefCell::default(),
        })
    }

    /// Returns the file that holds the locks. That is the recipe's own lock file until the
    /// overrides need a different lock.
    pub fn path(&self) -> &Path {
        match &self.inherited {
            Some((main_lock_path, _)) if !self.path.exists() => main_lock_path,
            _ => &self.path,
        }
    }

    /// Returns the recipe's lock as it was read from disk. It may be out of date.
    pub fn previous(&self, recipe: &Recipe) -> Option<&Lock> {
        self.locks
            .of(recipe)
            .or_else(|| self.inherited_locks()?.of(recipe))
    }

    fn inherited_locks(&self) -> Option<&Lockfile> {
        self.inherited.as_ref().map(|(_, locks)| locks)
    }

    /// Returns the lock of a matrix entry as it was read from disk. Without a matrix, `name` is
    /// empty.
    pub(super) fn for_entry(&self, name: &str) -> Option<&Lock> {
        self.locks
            .0
            .get(name)
            .or_else(|| self.inherited_locks()?.0.get(name))
    }

    /// Records a recipe's lock, and returns true if it differs from the one that was read.
    ///
    /// [`Self::save`] must be called after the last lock has been recorded.
    pub async fn put(&self, store: &Store, recipe: &Recipe, lock: &Lock) -> Result<bool> {
        let inherited = || self.inherited_locks()?.of(recipe);
        if self.locks.0.get(lock_entry_name(recipe)).or_else(inherited) == Some(lock) {
            return Ok(false);
        }
        let pending_count = {
            let mut pending = self.pending.borrow_mut();
            pending
                .locks
                .insert(lock_entry_name(recipe).into(), lock.clone());
            pending.is_saved = false;
            pending.locks.len()
        };
        // Saving at each power of two keeps the total cost linear, and an interrupted run still
        // keeps at least half of its work.
        if pending_count.is_power_of_two() {
            self.save(store, None).await?;
        }
        Ok(true)
    }

    /// Writes the changed locks. If `matrix_entry` is given, this also removes the locks of the
    /// entries that its matrix no longer has, and returns their names.
    ///
    /// Pass `matrix_entry` only in the last call, because a renamed entry starts from the lock of
    /// an obsolete one.
    pub async fn save(
        &self,
        store: &Store,
        matrix_entry: Option<&MatrixEntry>,
    ) -> Result<Vec<String>> {
        // `all_names` has every entry of the matrix, including those that `--only` left out.
        let is_obsolete =
            |name: &String| matrix_entry.is_some_and(|entry| !entry.all_names.contains(name));
        let has_unsaved_locks = {
            let pending = self.pending.borrow();
            !pending.is_saved && !pending.locks.is_empty()
        };
        if !has_unsaved_locks && !self.locks.0.keys().any(is_obsolete) {
            return Ok(Vec::new());
        }

        // Another command may be locking other entries of the same file.
        let path = std::path::absolute(&self.path).io_context("find", &self.path)?;
        let _guard = store
            .lock_key(CacheKey::of_text(format!("lock file {}", path.display())))
            .await?;
        let mut pending = self.pending.borrow_mut();
        // A recipe without a matrix has one lock, under the empty name, which replaces the file.
        let mut locks = if pending.locks.contains_key("") {
            Lockfile::default()
        } else {
            Lockfile::read(&self.path)?
        };
        locks.0.extend(pending.locks.clone());
        let mut removed = Vec::new();
        // Nothing is removed if that would leave the file without any lock.
        if !locks.0.keys().all(is_obsolete) {
            removed.extend(
                locks
                    .0
                    .extract_if(.., |name, _| is_obsolete(name))
                    .map(|(name, _)| name),
            );
        }
        locks.write(&self.path)?;
        pending.is_saved = true;
        removed.retain(|name| !name.is_empty());
        Ok(removed)
    }
}

fn overrides_lock_path(recipe: &Path, overrides: &[String]) -> PathBuf {
    recipe.with_added_extension(format!(
        "set-{}.lock",
        &Sha256::of(overrides.join("\0")).short()[..8]
    ))
}
