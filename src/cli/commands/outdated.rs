//! `cudabox outdated` lists the locked packages that have newer versions.

use serde::Serialize;

use crate::cli::args::LockedSubjectFlags;
use crate::cli::outcome::Outcome;
use crate::cli::output::matrix::{RecipeJson, summarize};
use crate::cli::output::table::print_table;
use crate::host::{Context, Terminal};
use crate::model::{Cause, Finding, Result, pluralize};
use crate::resolve::{OutdatedPackage, OutdatedReport};
use crate::workflow::outdated;

#[derive(clap::Args)]
pub struct OutdatedArgs {
    #[command(flatten)]
    subject: LockedSubjectFlags,
    /// Exit 1 if a package has an update of this kind, or if that could not be checked
    #[arg(long, value_name = "KIND", ignore_case = true)]
    fail_on: Option<FailOn>,
    /// Use only the cached indexes, and not the network
    #[arg(long)]
    offline: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum FailOn {
    /// A security update from the distribution
    Security,
    /// Any newer version, even one that the recipe does not allow
    Any,
}

#[derive(Serialize)]
struct OutdatedJson {
    packages: Vec<OutdatedPackage>,
    /// Whether everything could be checked.
    complete: bool,
}

impl RecipeJson for OutdatedJson {}

pub async fn run(
    args: &OutdatedArgs,
    terminal: &Terminal,
) -> Result<Outcome<impl Serialize + use<>>> {
    let context = Context::new(terminal, args.offline)?;
    let subject = outdated::outdated(&context, &args.subject.file()).await?;
    let recipes = subject.matrix.possible_recipes();
    let results = subject
        .results
        .into_iter()
        .zip(recipes)
        .map(|(report, recipe)| {
            let report = report?;
            if let Some(entry) = recipe.entry_name().filter(|_| !report.packages.is_empty()) {
                terminal.print_result(format!("{entry}:"));
            }
            print_packages(terminal, &report.packages);
            Ok(judge(
                report,
                args.fail_on,
                &terminal.with_subject(recipe.entry_name()),
            ))
        });
    let outcome = summarize(&subject.matrix, results.collect(), "checked", terminal)?;
    if !subject.matrix.has_matrix_key() {
        terminal.print_result(&outcome.summary);
    }
    Ok(outcome)
}

fn print_packages(terminal: &Terminal, packages: &[OutdatedPackage]) {
    if packages.is_empty() {
        return;
    }
    let heading = [
        "package",
        "kind",
        "locked",
        "allowed",
        "newest",
        "security",
        "held back by",
    ];
    let rows = packages.iter().map(|package| {
        vec![
            package.name.clone(),
            package.kind.to_string(),
            package.locked.clone(),
            package.allowed.clone().unwrap_or("-".into()),
            package.newest.clone(),
            if package.security { "yes" } else { "" }.into(),
            package.held_by.join("; "),
        ]
    });
    print_table(terminal, &heading.map(String::from), &Vec::from_iter(rows));
    terminal.print_result("");
}

fn judge(
    report: OutdatedReport,
    fail_on: Option<FailOn>,
    terminal: &Terminal,
) -> Outcome<OutdatedJson> {
    let packages = report.packages;
    let complete = !report.may_miss_security_updates && !report.may_miss_others;
    let security_count = packages.iter().filter(|it| it.security).count();
    let can_move = |it: &&OutdatedPackage| it.allowed.as_ref().is_some_and(|new| *new != it.locked);
    let mut summary = match packages.len() {
        0 if complete => "Everything is up to date.".to_owned(),
        0 => "Nothing that could be checked is behind.".to_owned(),
        count => format!(
            "{} behind; `cudabox lock --update` moves {}.",
            pluralize(count, "package"),
            packages.iter().filter(can_move).count()
        ),
    };
    if security_count > 0 {
        let updates = pluralize(security_count, "security update");
        summary += &format!(" {updates}: see `cudabox lock --update --security`.");
    }

    let (has_found, is_unknown) = match fail_on {
        None => (false, false),
        Some(FailOn::Security) => (security_count > 0, report.may_miss_security_updates),
        Some(FailOn::Any) => (!packages.is_empty(), !complete),
    };
    if is_unknown && !has_found {
        let message = "`--fail-on` fails, because not every package could be checked";
        terminal.emit(Finding::error(Cause::NotTested, message).with_fix("see the warnings above"));
    }
    let json = OutdatedJson { packages, complete };
    Outcome::yes_or_no(!has_found && !is_unknown, json).with_summary(summary)
}
