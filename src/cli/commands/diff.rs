//! `cudabox diff` prints the differences between two setups.
//!
//! A setup is a recipe (the YAML file that describes an image), a lock file, a report about a
//! machine, an image, or this machine. A setup may say nothing about a value. Such a value is "not
//! stated", and does not count as a difference.

use serde::Serialize;

use crate::cli::args::TrustFlag;
use crate::cli::outcome::Outcome;
use crate::cli::output::table::{print_side_by_side, single_line_cell};
use crate::doctor::diff::{Comparison, DiffRow};
use crate::host::Terminal;
use crate::model::{Result, pluralize};
use crate::workflow::diff;
use crate::workflow::setup::Setup;

/// How many minor differences are shown without `--all` when there is no important one.
const MAX_MINOR_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct DiffArgs {
    /// The first setup: a recipe, a lock file, a capture, pasted text (- for stdin), an image, or
    /// `here` for this machine
    #[arg(value_name = "A")]
    a: Setup,
    /// The second setup, in any of the same forms
    #[arg(value_name = "B", default_value = "here")]
    b: Setup,
    /// Also show minor differences, and items that are known for only one setup
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    trust: TrustFlag,
}

#[derive(Serialize)]
pub struct DiffJson {
    differences: Vec<DiffRow>,
    /// The values that only one of the two setups reports.
    unstated: Vec<DiffRow>,
}

pub async fn run(args: &DiffArgs, terminal: &Terminal) -> Result<Outcome<DiffJson>> {
    let comparison = diff::compare(&args.a, &args.b, args.trust.is_set, terminal).await?;
    print_comparison(terminal, args, &comparison);
    let is_same = comparison.differences.is_empty();
    Ok(Outcome::yes_or_no(
        is_same,
        DiffJson {
            differences: comparison.differences,
            unstated: comparison.not_stated,
        },
    ))
}

fn print_comparison(terminal: &Terminal, args: &DiffArgs, comparison: &Comparison) {
    let Comparison {
        differences,
        not_stated,
        agreed,
    } = comparison;
    let max_minor_rows = if differences.iter().any(|row| row.important) {
        0
    } else {
        MAX_MINOR_SHOWN
    };
    let mut rows = Vec::new();
    for (position, row) in differences.iter().enumerate() {
        if args.all || row.important || position < max_minor_rows {
            rows.push(row_cells(row, "none"));
        }
    }
    let hidden_differences = differences.len() - rows.len();

    // A headline value, such as a framework's version, is shown even if only one setup states it.
    let shown_one_sided: Vec<_> = not_stated
        .iter()
        .filter(|row| args.all || row.name.is_headline())
        .collect();
    let hidden_one_sided = not_stated.len() - shown_one_sided.len();
    rows.extend(
        shown_one_sided
            .iter()
            .map(|row| row_cells(row, "not stated")),
    );
    if !rows.is_empty() {
        print_side_by_side(terminal, &args.a, &args.b, &rows);
        terminal.print_result("");
    }

    let mut summary = match differences.len() {
        0 => format!(
            "No difference in the {} that both state",
            pluralize(*agreed, "thing")
        ),
        count => pluralize(count, "difference"),
    };
    if hidden_differences > 0 {
        summary += &format!(", {hidden_differences} not shown");
    }
    if hidden_one_sided > 0 {
        summary += &format!("; one side states {hidden_one_sided} more");
    }
    if hidden_differences + hidden_one_sided > 0 {
        summary += " (--all shows everything)";
    }
    terminal.print_result(summary);
}

/// Returns a row's name and its two values, with `missing` for a value that a setup lacks.
fn row_cells(row: &DiffRow, missing: &str) -> [String; 3] {
    let [a, b] = [&row.a, &row.b].map(|value| match value {
        Some(value) => single_line_cell(&value.to_string()),
        None => missing.to_owned(),
    });
    [single_line_cell(&row.name.to_string()), a, b]
}
