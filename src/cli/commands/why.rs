//! `cudabox why` shows what asked for a package, and how much size it adds.

use indicatif::DecimalBytes;
use serde::Serialize;

use crate::cli::args::LockedSubjectFlags;
use crate::cli::outcome::Outcome;
use crate::cli::output::matrix::{RecipeJson, summarize};
use crate::host::{Context, Terminal};
use crate::model::{Result, Span, pluralize};
use crate::plan::lock::{DependencyChain, Ecosystem, PackageExplanation};
use crate::workflow::why;

/// The number of chains that are printed for a package. The JSON has them all.
const MAX_CHAINS_SHOWN: usize = 12;

#[derive(clap::Args)]
pub struct WhyArgs {
    /// The name of an apt, conda or Python package
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    #[command(flatten)]
    subject: LockedSubjectFlags,
}

#[derive(Serialize)]
struct WhyJson {
    chains: Vec<Vec<String>>,
    packages: Vec<ExplainedPackageJson>,
}

impl RecipeJson for WhyJson {}

#[derive(Serialize)]
struct ExplainedPackageJson {
    name: String,
    kind: Ecosystem,
    version: Option<String>,
    size: Option<u64>,
    /// The size of the package and of `sole_dependencies`.
    total_size: Option<u64>,
    sole_dependencies: Vec<String>,
    /// Whether the lock records dependencies. If not, chains may be missing.
    complete: bool,
    reasons: Vec<ChainJson>,
}

#[derive(Serialize)]
struct ChainJson {
    asked_by: String,
    at: Option<Span>,
    chain: Vec<String>,
}

pub async fn run(args: &WhyArgs, terminal: &Terminal) -> Result<Outcome<impl Serialize + use<>>> {
    let context = Context::new(terminal, false)?;
    let subject = why::why(&context, &args.subject.file(), &args.name).await?;
    let recipes = subject.matrix.possible_recipes();
    let results = subject
        .results
        .into_iter()
        .zip(recipes)
        .map(|(explanations, recipe)| {
            let packages = Vec::from_iter(explanations?.into_iter().map(to_json));
            for package in &packages {
                let entry = recipe.entry_name().map(|name| format!("[{name}] "));
                terminal.print_result(entry.unwrap_or_default() + &headline(package));
                print_chains(terminal, &package.reasons);
            }
            let summary = packages.first().map_or("absent".into(), headline);
            let reasons = packages.iter().flat_map(|package| &package.reasons);
            let mut chains = Vec::from_iter(reasons.map(|reason| reason.chain.clone()));
            chains.dedup();
            Ok(
                Outcome::yes_or_no(!packages.is_empty(), WhyJson { chains, packages })
                    .with_summary(summary),
            )
        });
    summarize(&subject.matrix, results.collect(), "found", terminal)
}

fn to_json(explanation: PackageExplanation) -> ExplainedPackageJson {
    let PackageExplanation {
        id,
        package,
        chains,
        sole_dependencies,
        is_complete,
    } = explanation;
    let (names, sizes): (_, Vec<_>) = sole_dependencies.into_iter().unzip();
    let reason = |DependencyChain { requester, names }| ChainJson {
        asked_by: requester.text,
        at: requester.span,
        chain: names,
    };
    let own_size = package.size.unwrap_or_default();
    ExplainedPackageJson {
        name: id.name,
        kind: id.ecosystem,
        version: package.version,
        size: package.size,
        total_size: is_complete.then(|| sizes.into_iter().fold(own_size, u64::saturating_add)),
        sole_dependencies: names,
        complete: is_complete,
        reasons: chains.into_iter().map(reason).collect(),
    }
}

/// Returns a line such as `git 2.39 (deb): 7.26 MB to download, 19 MB with the 9 packages ...`.
fn headline(package: &ExplainedPackageJson) -> String {
    let version = package.version.as_ref().map(|it| format!(" {it}"));
    let mut line = format!(
        "{}{} ({})",
        package.name,
        version.unwrap_or_default(),
        package.kind
    );
    if let Some(size) = package.size {
        line += &format!(": {} to download", DecimalBytes(size));
    }
    if let Some(total) = package
        .total_size
        .filter(|_| !package.sole_dependencies.is_empty())
    {
        let others = pluralize(package.sole_dependencies.len(), "package");
        line += &format!(
            ", {} with the {others} that only it needs",
            DecimalBytes(total)
        );
    }
    line
}

fn print_chains(terminal: &Terminal, reasons: &[ChainJson]) {
    for ChainJson {
        asked_by,
        at,
        chain,
    } in reasons.iter().take(MAX_CHAINS_SHOWN)
    {
        let place = at
            .as_ref()
            .map(|at| format!(" ({}:{})", at.source.name, at.line()));
        let chain = chain.join(" -> ");
        terminal.print_result(format!(
            "  {asked_by}{} -> {chain}",
            place.unwrap_or_default()
        ));
    }
    if reasons.len() > MAX_CHAINS_SHOWN {
        let others = reasons.len() - MAX_CHAINS_SHOWN;
        terminal.print_result(format!("  and {others} more, which `--json` lists"));
    }
}
