//! `cudabox lock` pins a recipe's packages in its lock file.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries. A stack is the set of OS, CUDA, cuDNN, Python and framework
//! versions that a recipe resolves to.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::cli::args::{AsIsFlag, LockFlags, RecipeFlags};
use crate::cli::outcome::Outcome;
use crate::cli::output::matrix::{MatrixJson, RecipeJson, summarize};
use crate::host::{Context, Terminal};
use crate::model::facts::Framework;
use crate::model::{Result, pluralize};
use crate::plan::lock::{self, LockChange, LockUpdate, inline_code};
use crate::recipe::SUPPORTED_LOCKS;
use crate::resolve::{OutdatedPackage, Upgrade, UpgradeNames};
use crate::workflow::locking::{self, LockRequest, LockfileUpdate};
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
    /// With --update, take only the distribution's security updates, and hold everything else
    #[arg(long, requires = "update")]
    security: bool,
    /// Update this package, and whatever that requires. NAME may also be cuda, cudnn, nccl,
    /// tensorrt, python or base
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with_all = ["locked", "update"])]
    upgrade_package: Vec<String>,
    /// Print what would change as Markdown, and leave the lock file as it is
    #[arg(long, conflicts_with = "locked")]
    dry_run: bool,
    #[command(flatten)]
    lock: LockFlags,
}

#[derive(Serialize)]
struct LockJson {
    #[serde(flatten)]
    recipes: MatrixJson<LockedRecipeJson>,
    /// The lock file's path.
    lock: String,
    /// The Markdown that an upgrade or a dry run prints.
    #[serde(skip_serializing_if = "Option::is_none")]
    summary: Option<String>,
}

#[derive(Serialize)]
struct LockedRecipeJson {
    stack: BTreeMap<String, String>,
    changes: Vec<LockChange>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    held_back: Vec<OutdatedPackage>,
}

impl RecipeJson for LockedRecipeJson {}

pub async fn run(args: &LockArgs, terminal: &Terminal) -> Result<Outcome<impl Serialize + use<>>> {
    let upgrade = if args.security {
        Upgrade::Security
    } else if args.update {
        Upgrade::Everything
    } else if args.upgrade_package.is_empty() {
        Upgrade::Nothing
    } else {
        Upgrade::Packages(UpgradeNames::new(&args.upgrade_package))
    };
    let prints_markdown = upgrade != Upgrade::Nothing || args.dry_run;
    let request = LockRequest {
        upgrade,
        is_check: args.lock.locked,
        is_dry_run: args.dry_run,
        as_is: args.as_is.is_set,
    };
    let context = Context::new(terminal, args.lock.offline)?;
    let LockfileUpdate {
        matrix,
        updates,
        path,
    } = locking::lock_file(&context, &args.recipe.file(), &request).await?;

    let mut results = Vec::new();
    let mut successful_updates = Vec::new();
    let mut all_held_back = Vec::new();
    for update in updates {
        results.push(update.map(|(update, held_back)| {
            all_held_back.extend(held_back.iter().cloned());
            let changes = update
                .old
                .as_ref()
                .map(|old| lock::changes(old, &update.new))
                .unwrap_or_default();
            let json = LockedRecipeJson {
                stack: update.new.versions(),
                changes,
                held_back,
            };
            let outcome = Outcome::success(json).with_summary(update.new.headline());
            successful_updates.push(update);
            outcome
        }));
    }

    // stdout then holds only the Markdown, so that it can be piped into a pull request.
    let table_terminal = if prints_markdown {
        terminal.without_results()
    } else {
        terminal.clone()
    };
    let outcome = summarize(&matrix, results, "locked", &table_terminal)?;
    if !matrix.has_matrix_key() {
        table_terminal.print_result(format!("{path}: {}", outcome.summary));
    }
    let summary = prints_markdown.then(|| {
        let markdown = update_markdown(&path, &matrix, &successful_updates);
        format!(
            "{}\n{}",
            markdown.trim_end(),
            held_back_markdown(&all_held_back)
        )
    });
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

/// Returns Markdown that lists the packages which are still behind, and what holds each back.
fn held_back_markdown(packages: &[OutdatedPackage]) -> String {
    // With the changes, this stays within GitHub's limit for a description.
    const MAX_ROWS: usize = 40;
    if packages.is_empty() {
        return String::new();
    }
    let rows = BTreeSet::from_iter(packages.iter().map(|package| {
        let [name, locked, newest] =
            [&package.name, &package.locked, &package.newest].map(|it| inline_code(it));
        let reasons = package.held_by.join("; ").replace(['|', '\n'], " ");
        // The frameworks are what people look for, so they are never cut off.
        let is_minor = Framework::of_wheel(&package.name).is_none();
        (
            is_minor,
            format!("| {name} | {locked} | {newest} | {reasons} |\n"),
        )
    }));
    let mut markdown = format!(
        "\nHeld back: {}.\n\n| package | locked | newest | held back by |\n| --- | --- | --- | --- |\n",
        pluralize(rows.len(), "package")
    );
    markdown.extend(rows.iter().take(MAX_ROWS).map(|(_, row)| row.as_str()));
    if rows.len() > MAX_ROWS {
        markdown += &format!(
            "\n`cudabox outdated` lists {} more.\n",
            rows.len() - MAX_ROWS
        );
    }
    let is_held_by =
        |file: &str| (packages.iter()).any(|it| it.held_by.iter().any(|by| by == file));
    let commands = [
        "uv lock --upgrade",
        "poetry update --lock",
        "pdm update --no-sync",
    ];
    for (file, command) in SUPPORTED_LOCKS.into_iter().zip(commands) {
        if is_held_by(file) {
            markdown += &format!(
                "\ncudabox follows the project's `{file}`. To move those packages, run `{command}` and then `cudabox lock`.\n"
            );
        }
    }
    markdown
}
