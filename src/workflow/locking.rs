//! Makes sure that each recipe has an up-to-date lock, and writes the lock file.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. An entry is
//! possible if it breaks no compatibility rule. One lock file stores the locks of all entries. An
//! extension is a Python package that is compiled from source.

use std::cell::Cell;

use super::docker_hosts::DockerHosts;
use super::matrix::{self, Matrix};
use super::pipeline;
use super::recipe_file::RecipeFile;
use super::stored_recipe::{self, StoredRecipe};
use super::subject::named_image;
use crate::host::Context;
use crate::model::{Cause, Error, Finding, Result, pluralize};
use crate::plan::LockedRecipe;
use crate::plan::lock::{self, Lock, LockUpdate};
use crate::recipe::Recipe;
use crate::resolve::{self, LockIntent, OutdatedPackage, RecipeLocks, Upgrade};

/// The number of changed packages that are printed. The lock file's diff shows them all.
const MAX_CHANGES_SHOWN: usize = 30;

/// What `cudabox lock` is asked to do.
pub struct LockRequest {
    pub upgrade: Upgrade,
    /// Whether to only check that the lock is up to date (`--locked`).
    pub is_check: bool,
    /// Whether to leave the lock file as it is (`--dry-run`).
    pub is_dry_run: bool,
    pub as_is: bool,
}

/// The result of `cudabox lock`.
pub struct LockfileUpdate {
    pub matrix: Matrix,
    /// The old and the new lock of each possible entry, and what the upgrade could not move.
    pub updates: Vec<Result<(LockUpdate, Vec<OutdatedPackage>)>>,
    /// The lock file's path, for display.
    pub path: String,
}

/// Locks every possible entry of a recipe file, as `cudabox lock` does.
pub async fn lock_file(
    context: &Context,
    file: &RecipeFile,
    request: &LockRequest,
) -> Result<LockfileUpdate> {
    let intent = match &request.upgrade {
        Upgrade::Everything => LockIntent::Update,
        Upgrade::Packages(names) if names.includes("base") => LockIntent::Update,
        Upgrade::Nothing | Upgrade::Packages(_) => LockIntent::Lock,
        // A lock that is up to date stays under the rules by which it was made.
        Upgrade::Security => LockIntent::Build,
    };
    let recipes = if request.is_check {
        file.load_all()?
    } else {
        file.load_for_locking(context, intent).await?
    };
    let matrix = Matrix::with_as_is(recipes, request.as_is, &context.terminal);

    // With `--set` overrides, only `cudabox lock` writes the lock beside the recipe. Other commands
    // keep that lock in the cache.
    let locks = if file.overrides.is_empty() {
        file.locks()?
    } else {
        &RecipeLocks::beside(&file.path, &file.overrides)?
    };
    let recipes = matrix.possible_recipes();
    let previous = Vec::from_iter(recipes.iter().filter_map(|recipe| locks.previous(recipe)));
    if let Upgrade::Packages(names) = &request.upgrade
        && !previous.is_empty()
    {
        names.require_locked(&previous)?;
    }

    let locker = RecipeLocker::new(file, locks, request.is_check || request.is_dry_run);
    let lock_entry = async |recipe: &Recipe| {
        let context = context.for_matrix_entry(recipe.entry_name());
        let new = if request.is_check {
            let lock = locker.up_to_date_lock(&context, recipe).await?;
            matrix::refuse_impossible(recipe, &context.terminal)?;
            lock
        } else {
            locker.relock(&context, recipe, &request.upgrade).await?
        };
        let resolver = pipeline::resolver(&context);
        let held = resolve::held_after_upgrade(resolver, recipe, &new, &request.upgrade);
        let held = Box::pin(held).await.unwrap_or_else(|error| {
            let message = format!("cannot tell what is held back: {}", error.finding.message);
            let warning = Finding::warning(Cause::HeldBack, message);
            context
                .terminal
                .emit(warning.with_fix("try `cudabox outdated`"));
            Vec::new()
        });
        let update = LockUpdate {
            entry: recipe.entry_name().map(String::from),
            old: locks.previous(recipe).cloned(),
            new,
        };
        Ok((update, held))
    };

    let mut updates = Vec::new();
    for recipe in recipes {
        updates.push(lock_entry(recipe).await);
    }
    locker
        .save(context, &matrix, updates.iter().all(Result::is_ok))
        .await?;
    Ok(LockfileUpdate {
        matrix,
        updates,
        path: locks.path().display().to_string(),
    })
}

/// A result for each possible entry of a recipe file, or for one image.
pub struct LockedSubject<T> {
    pub matrix: Matrix,
    pub results: Vec<Result<T>>,
    pub is_image: bool,
}

/// Reads the locks of a recipe file, which must be up to date, or the lock in the image that `file`
/// names instead.
pub(super) async fn read_locked(
    context: &Context,
    file: &RecipeFile,
) -> Result<LockedSubject<LockedRecipe>> {
    if let Some(reference) = named_image(file)? {
        let StoredRecipe { recipe, lock } = stored_recipe::read(context, &reference).await?;
        return Ok(LockedSubject {
            matrix: Matrix::new(vec![recipe.clone()], &context.terminal),
            results: vec![Ok(LockedRecipe::new(recipe, lock))],
            is_image: true,
        });
    }
    let mut recipes = file.load_all()?;
    for recipe in &mut recipes {
        recipe.as_is = (file.locks()?.previous(recipe)).is_some_and(|lock| lock.stack.as_is);
    }
    let matrix = Matrix::new(recipes, &context.terminal);
    let locker = RecipeLocker::open(file, true)?;
    let mut results = Vec::new();
    for recipe in matrix.possible_recipes() {
        results.push(locker.ensure_lock(context, recipe).await);
    }
    Ok(LockedSubject {
        matrix,
        results,
        is_image: false,
    })
}

/// Refuses a lock from `locks` that no longer matches its recipe. The error includes the lock
/// file's path.
pub(super) async fn refuse_stale(locks: &RecipeLocks, lock: &Lock, recipe: &Recipe) -> Result<()> {
    resolve::check_up_to_date(lock, recipe)
        .await
        .map_err(|mut error| {
            if error.has_cause(Cause::LockStale) {
                error.finding.message =
                    format!("{}: {}", locks.path().display(), error.finding.message);
            }
            error
        })
}

/// Keeps the locks of one recipe file up to date while a command runs.
pub(super) struct RecipeLocker<'a> {
    file: &'a RecipeFile,
    locks: &'a RecipeLocks,
    /// Whether `--locked` or `--dry-run` forbids changing the lock file.
    is_read_only: bool,
    has_changed_file: Cell<bool>,
}

impl<'a> RecipeLocker<'a> {
    fn new(file: &'a RecipeFile, locks: &'a RecipeLocks, is_read_only: bool) -> Self {
        Self {
            file,
            locks,
            is_read_only,
            has_changed_file: Cell::new(false),
        }
    }

    pub fn open(file: &'a RecipeFile, is_read_only: bool) -> Result<Self> {
        Ok(Self::new(file, file.locks()?, is_read_only))
    }

    /// Whether the lock file now differs from what [`RecipeFile::locks`] returns.
    pub fn has_changed_file(&self) -> bool {
        self.has_changed_file.get()
    }

    /// Locks each possible entry. All locks are saved before anything is built, because a `copy`
    /// step may copy the lock file.
    pub async fn lock_all(
        &self,
        hosts: &DockerHosts,
        matrix: &Matrix,
    ) -> Result<Vec<Result<LockedRecipe>>> {
        let recipes = matrix.possible_recipes();
        let job =
            async |context: &Context, index: usize| self.ensure_lock(context, recipes[index]).await;
        let locked = hosts.schedule(&recipes, job, |_| true).await;
        self.save(hosts.first(), matrix, locked.iter().all(Result::is_ok))
            .await?;
        Ok(locked)
    }

    /// Pairs a recipe with its lock, which is made first if it is missing or out of date.
    pub async fn ensure_lock(&self, context: &Context, recipe: &Recipe) -> Result<LockedRecipe> {
        let lock = self.up_to_date_lock(context, recipe).await?;
        Ok(LockedRecipe::new(recipe.clone(), lock))
    }

    /// Returns the stored lock if it matches the recipe. Otherwise it locks again, or fails under
    /// `--locked`.
    async fn up_to_date_lock(&self, context: &Context, recipe: &Recipe) -> Result<Lock> {
        let path = self.locks.path();
        // `previous` returns the recipe's stored lock, which may be out of date.
        let mut error = match self.locks.previous(recipe) {
            Some(lock) => match refuse_stale(self.locks, lock, recipe).await {
                Ok(()) => {
                    let entry = recipe.entry_name();
                    tracing::debug!(path = %path.display(), entry, "the lock is up to date");
                    if !self.is_read_only && recipe.entry.is_some() {
                        // The lock may be stored under an earlier name of its entry.
                        self.store_lock(context, recipe, lock).await?;
                    }
                    return Ok(lock.clone());
                }
                Err(error) => error,
            },
            None => {
                let what = if path.exists() {
                    "no lock for this recipe in"
                } else {
                    "no lock at"
                };
                Error::refused(
                    Cause::LockStale,
                    format!("there is {what} {}", path.display()),
                    "run `cudabox lock`",
                )
            }
        };
        tracing::debug!(
            entry = recipe.entry_name(),
            "the lock cannot be used: {error}"
        );

        if !self.is_read_only {
            return self.relock(context, recipe, &Upgrade::Nothing).await;
        }
        if !self.file.overrides.is_empty() {
            error.finding.fix += " with the same `--set`";
        }
        Err(error)
    }

    /// Stores a lock, and returns whether it differs from the stored one.
    async fn store_lock(&self, context: &Context, recipe: &Recipe, lock: &Lock) -> Result<bool> {
        let has_changed = self.locks.put(&context.store, recipe, lock).await?;
        if has_changed {
            self.has_changed_file.set(true);
        }
        Ok(has_changed)
    }

    /// Resolves a recipe, stores its new lock, and reports what changed.
    async fn relock(&self, context: &Context, recipe: &Recipe, upgrade: &Upgrade) -> Result<Lock> {
        let terminal = &context.terminal;
        let previous = self.locks.previous(recipe);
        let resolver = pipeline::resolver(context);
        let lock = Box::pin(resolve::upgrade(resolver, recipe, previous, upgrade)).await?;
        if self.is_read_only {
            let outcome = if previous == Some(&lock) {
                "stay as it is"
            } else {
                "change"
            };
            let path = self.locks.path().display();
            terminal.status("Dry run", format!("{path} would {outcome}"));
            return Ok(lock);
        }
        if !self.store_lock(context, recipe, &lock).await? {
            terminal.status("Unchanged", self.locks.path().display().to_string());
            return Ok(lock);
        }

        terminal.status(
            "Locked",
            format!("{} ({})", lock.headline(), package_counts(&lock)),
        );
        // An upgrade prints its own summary of the changes.
        if *upgrade == Upgrade::Nothing
            && let Some(previous) = previous
        {
            let changes = lock::changes(previous, &lock);
            for change in changes.iter().take(MAX_CHANGES_SHOWN) {
                terminal.status("", change.to_string());
            }
            if changes.len() > MAX_CHANGES_SHOWN {
                terminal.status(
                    "",
                    format!("and {} more", changes.len() - MAX_CHANGES_SHOWN),
                );
            }
        }
        Ok(lock)
    }

    /// Saves the lock file. Once every entry has its own lock, the locks of entries that have left
    /// the matrix are dropped.
    async fn save(&self, context: &Context, matrix: &Matrix, all_succeeded: bool) -> Result<()> {
        let is_complete = all_succeeded && !self.is_read_only && self.file.entry_filters.is_empty();
        // Passing any one entry makes `locks.save` drop the obsolete locks and return their names.
        let entry_of_complete_matrix = if is_complete {
            matrix
                .possible_recipes()
                .pop()
                .and_then(|recipe| recipe.entry.as_ref())
        } else {
            None
        };
        for name in self
            .locks
            .save(&context.store, entry_of_complete_matrix)
            .await?
        {
            self.has_changed_file.set(true);
            context.terminal.status(
                "Dropped",
                format!("{name} from {}", self.locks.path().display()),
            );
        }
        Ok(())
    }
}

/// Returns a text such as `120 debs, 3 wheels`.
fn package_counts(lock: &Lock) -> String {
    let counts = [
        (lock.debs.len(), "deb"),
        (lock.patches.len(), "update"),
        (
            lock.conda.as_ref().map_or(0, |conda| conda.packages.len()),
            "conda package",
        ),
        (lock.wheels.len(), "wheel"),
        (lock.extensions.len(), "extension"),
        (lock.folders.len(), "local package"),
        (lock.files.len() + lock.downloads.len(), "file"),
    ];
    let nonzero = counts.iter().filter(|(count, _)| *count > 0);
    nonzero
        .map(|(count, noun)| pluralize(*count, noun))
        .collect::<Vec<_>>()
        .join(", ")
}
