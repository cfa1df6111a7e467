//! `cudabox bisect` finds the differences between two setups that make a command fail.
//!
//! A setup is a recipe (the YAML file that describes an image), a lock file, a report about a
//! machine, an image, or this machine. A trial runs the command in the good setup with some values
//! from the bad one. The culprits are a minimal set of differences that makes the command fail.

use std::time::Duration;

use serde::Serialize;

use crate::cli::args::TrustFlag;
use crate::cli::outcome::Outcome;
use crate::cli::output::table::{print_side_by_side, single_line_cell};
use crate::host::{Terminal, interactive};
use crate::model::{Cause, Finding, Result, join_words, last_lines, pluralize};
use crate::workflow::bisect::{
    BisectResult, DifferenceSet, SetupDifference, SetupPair, TestCommand, TrialOutcome,
};
use crate::workflow::bisect_setups::find_culprits;
use crate::workflow::setup::Setup;

/// The number of changed packages that are printed. A longer list would hide the result.
const MAX_CHANGES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct BisectArgs {
    /// The setup in which the command passes: a recipe, a lock file, a capture, pasted text, an
    /// image, or `here` for this machine
    good: Setup,
    /// The setup in which the command fails, in any of the same forms
    bad: Setup,
    /// Count the command as failed if it runs for longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
    #[command(flatten)]
    options: interactive::ContainerArgs,
    #[command(flatten)]
    trust: TrustFlag,
    /// The command to test. It runs in the current folder, and must exit 0 when it passes
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Serialize)]
struct BisectJson<'a> {
    culprits: Vec<&'a SetupDifference>,
    differences: &'a [SetupDifference],
    builds: usize,
    tried: Vec<TrialJson>,
}

#[derive(Serialize)]
struct TrialJson {
    /// The differences that were taken from the bad setup.
    with: Vec<String>,
    status: TrialOutcome,
}

pub async fn run(
    args: &BisectArgs,
    terminal: &Terminal,
) -> Result<Outcome<impl Serialize + use<>>> {
    let test = TestCommand {
        command: &args.command,
        timeout: Duration::from_secs(args.timeout),
        options: &args.options,
    };
    let (pair, result) =
        find_culprits(&args.good, &args.bad, &test, args.trust.is_set, terminal).await?;

    let trials = result.trials.iter().map(|trial| TrialJson {
        with: difference_names(&pair, &trial.mix),
        status: trial.outcome,
    });
    let json = BisectJson {
        culprits: result
            .culprits
            .iter()
            .map(|index| &pair.differences[*index])
            .collect(),
        differences: &pair.differences,
        builds: result.trials.iter().filter(|trial| trial.was_built).count(),
        tried: trials.collect(),
    };
    print_culprits(terminal, args, &result, &json);
    // The JSON borrows from `pair`, so it is converted here.
    // Finding a culprit exits with code 1, as `diff` does when it finds a difference.
    Ok(Outcome::yes_or_no(false, json).into_json())
}

fn difference_names(pair: &SetupPair, mix: &DifferenceSet) -> Vec<String> {
    mix.iter()
        .map(|index| pair.differences[*index].key.to_string())
        .collect()
}

fn print_culprits(
    terminal: &Terminal,
    args: &BisectArgs,
    result: &BisectResult,
    json: &BisectJson,
) {
    let culprits = &json.culprits;
    let (verb, pronoun) = if culprits.len() == 1 {
        ("makes", "it")
    } else {
        ("together make", "one of them")
    };
    let names = join_words(
        culprits.iter().map(|culprit| culprit.key.to_string()),
        "and",
    );
    let finding = Finding::error(Cause::Culprit, format!("{names} {verb} the command fail"))
        .with_fix(format!("set {pronoun} as in {}", args.good));
    terminal.emit(Finding {
        output: last_lines(&result.failing_run.output),
        ..finding
    });

    let cell = |value: &Option<String>| value.as_deref().map_or("none".into(), single_line_cell);
    let cells_of = |culprit: &&SetupDifference| {
        [
            culprit.key.to_string(),
            cell(&culprit.good),
            cell(&culprit.bad),
        ]
    };
    let rows: Vec<_> = culprits.iter().map(cells_of).collect();
    print_side_by_side(terminal, &args.good, &args.bad, &rows);
    if result.changes.len() > 1 {
        terminal.print_result("\nThe packages that change with that:");
        for change in result.changes.iter().take(MAX_CHANGES_SHOWN) {
            terminal.print_result(format!("  {change}"));
        }
        if result.changes.len() > MAX_CHANGES_SHOWN {
            terminal.print_result(format!(
                "  and {} more",
                result.changes.len() - MAX_CHANGES_SHOWN
            ));
        }
    }

    let differences = pluralize(json.differences.len(), "difference");
    let mut summary = format!(
        "\n{} of {differences}, found in {}",
        culprits.len(),
        pluralize(json.builds, "build")
    );
    let skipped_count = result
        .trials
        .iter()
        .filter(|trial| trial.outcome == TrialOutcome::Skipped)
        .count();
    if skipped_count > 0 {
        summary += &format!("; {skipped_count} of the combinations could not be installed");
    }
    terminal.print_result(summary);
}
