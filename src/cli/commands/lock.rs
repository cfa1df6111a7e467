//! `cudabox lock` pins a recipe's packages in its lock file.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries. A stack is the set of OS, CUDA, cuDNN, Python and framework
//! versions that a recipe resolves to.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::cli::args::{AsIsFlag, LockFlags, RecipeFlags};
use crate::cli::outcome::Outcome;
use crate::cli::output::matrix::{MatrixJson, RecipeJson, summarize};
use crate::host::{Context, Terminal};
use crate::model::Result;
use crate::plan::lock::{self, LockChange, LockUpdate};
use crate::workflow::locking::{self, LockMode, LockfileUpdate};
use crate::workflow::matrix::Matrix;

#[derive(clap::Args)]
pub struct LockArgs {
    #[command(flatten)]
    recipe: RecipeFlags,
    #[command(flatten)]
    as_is: AsIsFlag,
    /// Update every package to the newest version that fits, and print the changes as Markdown
    #[arg(long, conflicts_with = "locked")]
    update: bool,
    #[command(flatten)]
    lock: LockFlags,
}

#[derive(Serialize)]
struct LockJson {
    #[serde(flatten)]
    recipes: MatrixJson<LockedRecipeJson>,
    /// The lock file's path.
    lock: String,
    /// The Markdown that `--update` prints.
    #[serde(skip_serializing_if = "Option::is_none")]
    summary: Option<String>,
}

#[derive(Serialize)]
struct LockedRecipeJson {
    stack: BTreeMap<String, String>,
    changes: Vec<LockChange>,
}

impl RecipeJson for LockedRecipeJson {}

pub async fn run(args: &LockArgs, terminal: &Terminal) -> Result<Outcome<impl Serialize + use<>>> {
    let mode = if args.lock.locked {
        LockMode::CheckOnly
    } else if args.update {
        LockMode::Update
    } else {
        LockMode::KeepVersions
    };
    let context = Context::new(terminal, args.lock.offline)?;
    let LockfileUpdate {
        matrix,
        updates,
        path,
    } = locking::lock_file(&context, &args.recipe.file(), mode, args.as_is.is_set).await?;

    let mut results = Vec::new();
    let mut successful_updates = Vec::new();
    for update in updates {
        results.push(update.map(|update| {
            let changes = update
                .old
                .as_ref()
                .map(|old| lock::changes(old, &update.new))
                .unwrap_or_default();
            let json = LockedRecipeJson {
                stack: update.new.versions(),
                changes,
            };
            let outcome = Outcome::success(json).with_summary(update.new.headline());
            successful_updates.push(update);
            outcome
        }));
    }

    // With `--update`, stdout holds only the Markdown, so that it can be piped into a pull request.
    let table_terminal = if args.update {
        terminal.without_results()
    } else {
        terminal.clone()
    };
    let outcome = summarize(&matrix, results, "locked", &table_terminal)?;
    if !matrix.has_matrix_key() {
        table_terminal.print_result(format!("{path}: {}", outcome.summary));
    }
    let summary = args
        .update
        .then(|| update_markdown(&path, &matrix, &successful_updates));
    if let Some(summary) = &summary {
        terminal.print_result(summary);
    }
    Ok(outcome.map(|recipes| LockJson {
        recipes,
        lock: path,
        summary,
    }))
}

/// Returns Markdown that describes the updates and lists the entries that could not be locked.
fn update_markdown(path: &str, matrix: &Matrix, updates: &[LockUpdate]) -> String {
    let mut markdown = lock::update_summary(path, updates);
    for name in matrix
        .possible_recipes()
        .into_iter()
        .filter_map(|recipe| recipe.entry_name())
    {
        if !updates
            .iter()
            .any(|update| update.entry.as_deref() == Some(name))
        {
            markdown += &format!("\n**`{name}` could not be locked, and stays as it was.**\n");
        }
    }
    markdown
}
