//! `cudabox lock`, and how the other commands come by a lock.

use std::cell::RefCell;

use super::matrix::Family;
use super::{AsIsArgs, Outcome, RecipeArgs};
use crate::host::{Context, Terminal};
use crate::model::{Cause, Error, Result, counted};
use crate::plan::lock::{self, Lock, Update};
use crate::recipe::Recipe;
use crate::resolve::{Intent, RecipeLocks};
use crate::workflow::docker_hosts::DockerHosts;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    #[command(flatten)]
    leniency: AsIsArgs,
    /// Move every version to the newest that fits, and print what moved as Markdown
    #[arg(long, conflicts_with = "locked")]
    update: bool,
    #[command(flatten)]
    strictness: LockArgs,
}

#[derive(Clone, Copy, clap::Args)]
pub struct LockArgs {
    /// Fail if the lock is missing or out of date, and never change it
    #[arg(long)]
    pub locked: bool,
    /// Use no network, only the cache
    #[arg(long)]
    pub offline: bool,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let context = Context::new(terminal, args.strictness.offline)?;
    let intent = if args.update { Intent::Update } else { Intent::Lock };
    let recipes = if args.strictness.locked {
        args.recipe.load_all()?
    } else {
        args.recipe.load_afresh(&context, intent).await?
    };
    let family = args.leniency.family(recipes, terminal);
    let file = RecipeLocks::beside(&args.recipe.recipe, &args.recipe.overrides.set)?;
    let locking = Locking { file, args: &args.recipe, is_locked: args.strictness.locked };
    let updates = RefCell::new(Vec::new());
    let job = async |recipe: &Recipe| {
        let context = context.about(recipe.entry_name());
        let old = locking.file.earlier(recipe);
        let new = if args.strictness.locked {
            let lock = locking.current(&context, recipe).await?;
            super::matrix::accept(recipe, &context.terminal)?;
            lock
        } else {
            locking.relock(&context, recipe, args.update).await?
        };
        let changes = old.map(|old| lock::changes(old, &new)).unwrap_or_default();
        let outcome =
            Outcome::default().with("stack", new.versions()).with("changes", changes).in_short(new.headline());
        updates.borrow_mut().push(Update { entry: recipe.entry_name().map(String::from), old: old.cloned(), new });
        Ok(outcome)
    };
    let results = family.each(job).await;
    locking.finish(&context, &family, &results).await?;
    // With `--update`, stdout is the summary alone, to be piped into a pull request.
    let shown = if args.update { terminal.without_results() } else { terminal.clone() };
    let name = locking.file.path().display().to_string();
    let outcome = family.sum_up(results, "locked", &shown)?.with("lock", &name);
    if !family.is_matrix() {
        shown.result(format!("{name}: {}", outcome.short));
    }
    if !args.update {
        return Ok(outcome);
    }
    let mut summary = lock::summary(&name, &updates.borrow());
    let failed = family.possible().into_iter().filter_map(Recipe::entry_name);
    for name in failed.filter(|name| !updates.borrow().iter().any(|update| update.entry.as_deref() == Some(name))) {
        summary += &format!("\n**`{name}` could not be locked, and stays as it was.**\n");
    }
    terminal.result(&summary);
    Ok(outcome.with("summary", summary))
}

/// The locks of one recipe's file, for as long as a command runs.
pub struct Locking<'a> {
    file: RecipeLocks,
    args: &'a RecipeArgs,
    /// `--locked`.
    is_locked: bool,
}

impl<'a> Locking<'a> {
    pub fn open(args: &'a RecipeArgs, is_locked: bool) -> Result<Self> {
        Ok(Self { file: RecipeLocks::open(&args.recipe, &args.overrides.set)?, args, is_locked })
    }

    /// The lock of each possible entry. All are saved before anything is built, since a step may copy their file.
    pub async fn all(&self, engines: &DockerHosts, family: &Family) -> Result<Vec<Result<Lock>>> {
        let lock = async |context: &Context, recipe: &Recipe| self.current(context, recipe).await;
        let locks = engines.spread(&family.possible(), lock, |_| true).await;
        self.finish(engines.first(), family, &locks).await.map(|()| locks)
    }

    /// The same, for a command that works on one engine.
    pub async fn in_turn(&self, context: &Context, family: &Family) -> Result<Vec<Result<Lock>>> {
        let locks = family.each(async |recipe| self.current(&context.about(recipe.entry_name()), recipe).await).await;
        self.finish(context, family, &locks).await.map(|()| locks)
    }

    /// The recipe's lock if it fits; otherwise a new one, unless `--locked` forbids that.
    pub async fn current(&self, context: &Context, recipe: &Recipe) -> Result<Lock> {
        let objection = match self.file.earlier(recipe) {
            Some(lock) => match crate::resolve::check_up_to_date(lock, recipe).await {
                Ok(()) if self.is_locked || recipe.entry.is_none() => return Ok(lock.clone()),
                // It may stand under an earlier name of its entry.
                Ok(()) => return self.file.put(&context.store, recipe, lock).await.map(|_| lock.clone()),
                Err(error) => error,
            },
            None => {
                let path = self.file.path();
                let what = if path.exists() { "no lock for this recipe in" } else { "no lock at" };
                Error::refused(Cause::LockStale, format!("there is {what} {}", path.display()), "run `cudabox lock`")
            }
        };
        if !self.is_locked {
            return self.relock(context, recipe, false).await;
        }
        let mut objection = objection;
        if !self.args.overrides.set.is_empty() {
            objection.finding.fix += " with the same `--set`";
        }
        Err(objection)
    }

    async fn relock(&self, context: &Context, recipe: &Recipe, update: bool) -> Result<Lock> {
        /// More would bury the rest of the output, and the lock's diff has them all.
        const MAX_CHANGES: usize = 30;
        let earlier = self.file.earlier(recipe);
        let lock = crate::workflow::pipeline::lock(context, recipe, earlier, update).await?;
        if !self.file.put(&context.store, recipe, &lock).await? {
            context.terminal.status("Unchanged", self.file.path().display().to_string());
            return Ok(lock);
        }
        let counts = [
            (lock.debs.len(), "deb"),
            (lock.wheels.len(), "wheel"),
            (lock.extensions.len(), "extension"),
            (lock.files.len() + lock.downloads.len(), "file"),
        ];
        let counts: Vec<_> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, noun)| counted(*count, noun)).collect();
        context.terminal.status("Locked", format!("{} ({})", lock.headline(), counts.join(", ")));
        let changes = earlier.filter(|_| !update).map(|earlier| lock::changes(earlier, &lock)).unwrap_or_default();
        changes.iter().take(MAX_CHANGES).for_each(|change| context.terminal.status("", change.to_string()));
        if changes.len() > MAX_CHANGES {
            context.terminal.status("", format!("and {} more", changes.len() - MAX_CHANGES));
        }
        Ok(lock)
    }

    /// Saves the file. Once every entry has its own lock, those that have left the matrix are dropped.
    pub async fn finish<T>(&self, context: &Context, family: &Family, results: &[Result<T>]) -> Result<()> {
        let is_whole = !self.is_locked && self.args.overrides.only.is_empty() && results.iter().all(Result::is_ok);
        let entry = family.possible().pop().and_then(|recipe| recipe.entry.as_ref());
        for name in self.file.save(&context.store, entry.filter(|_| is_whole)).await? {
            context.terminal.status("Dropped", format!("{name} from {}", self.file.path().display()));
        }
        Ok(())
    }
}
