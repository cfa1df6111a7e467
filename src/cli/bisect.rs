//! `cudabox bisect`.

use std::time::Duration;

use serde_json::json;

use super::diff::{one_line, table};
use super::setup::{Contents, Setup};
use super::{Outcome, TrustArgs};
use crate::doctor::capture::Capture;
use crate::doctor::observe;
use crate::host::{Context, Terminal};
use crate::import::{self, Aim, Embedded};
use crate::model::{Cause, Error, Finding, Result, counted, last_lines, listed};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;
use crate::resolve;
use crate::workflow::bisect::{self, Answer, Difference, Found, Mix, Pair, Side, Test};

#[derive(clap::Args)]
pub struct Args {
    /// Where the command passes: a recipe, a lock, a capture, pasted text, an image, or `here`
    good: Setup,
    /// Where it fails
    bad: Setup,
    /// A command that takes longer than this has failed
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
    #[command(flatten)]
    options: crate::host::interactive::Options,
    #[command(flatten)]
    trust: TrustArgs,
    /// The command, which runs in this folder and exits 0 when all is well
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    Setup::refuse_stdin_twice(&args.good, &args.bad)?;
    args.good.grant(args.trust);
    args.bad.grant(args.trust);
    let context = Context::new(terminal, false)?;
    let (good, bad) = (given(&context, &args.good).await?, given(&context, &args.bad).await?);
    context.engine().await?;
    // What the rules say of each mix would bury the search.
    let context = Context::new(&terminal.aside(), false)?;
    let pair = Pair::new(
        side(&context, terminal, ("GOOD", &args.good), &good, &bad).await?,
        side(&context, terminal, ("BAD", &args.bad), &bad, &good).await?,
    );
    let test = Test { command: &args.command, limit: Duration::from_secs(args.timeout), options: &args.options };
    let found = bisect::bisect(&context, terminal, &pair, &test).await?;
    Ok(report(terminal, args, &pair, &found))
}

struct Given {
    recipe: Option<Recipe>,
    lock: Option<Lock>,
}

async fn given(context: &Context, setup: &Setup) -> Result<Given> {
    if let Setup::Image(image) = setup {
        let (text, embedded) = super::import::of_image(image, &context.terminal).await?;
        return imported(context, setup, &text, embedded);
    }
    Ok(match setup.read(context).await? {
        Contents::Recipe(recipe, lock) => Given { recipe: Some(recipe), lock },
        Contents::Lock(lock) => {
            let beside = if let Setup::Lock(path) = setup { Some(path.with_extension("")) } else { None };
            let is_recipe = |path: &std::path::PathBuf| {
                path.is_file() && matches!(path.to_string_lossy().parse(), Ok(Setup::Recipe(_)))
            };
            Given {
                recipe: beside.filter(is_recipe).map(|path| resolve::recipe_at(&path)).transpose()?,
                lock: Some(lock),
            }
        }
        Contents::Text(text) => imported(context, setup, &text, None)?,
    })
}

fn imported(context: &Context, setup: &Setup, text: &str, embedded: Option<Embedded>) -> Result<Given> {
    let capture = Capture::find(text)?;
    let seen = capture.as_ref().map_or_else(|| observe::read(text), |capture| capture.observed(text));
    let found = import::Found { seen: &seen, capture: capture.as_ref(), embedded: embedded.as_ref() };
    let imported = import::import(&found, Aim::Faithful).map_err(|mut error| {
        error.finding.message = format!("{setup}: {}", error.finding.message);
        error
    })?;
    for note in imported.notes {
        context.terminal.emit(Finding { message: format!("{setup}: {}", note.message), ..note });
    }
    let recipe = Recipe::from_text(&setup.to_string(), &imported.text)?;
    Ok(Given { recipe: Some(recipe), lock: embedded.and_then(|embedded| embedded.lock) })
}

/// Locks in memory what has no lock that fits. A lock without a recipe borrows the other side's.
async fn side(
    context: &Context,
    terminal: &Terminal,
    (name, setup): (&str, &Setup),
    own: &Given,
    other: &Given,
) -> Result<Side> {
    let mut recipe = own.recipe.as_ref().or(other.recipe.as_ref()).cloned().ok_or_else(|| {
        Error::input(
            format!("{setup} has no recipe beside it"),
            "name the recipe as one side, and the other lock as the other",
        )
    })?;
    recipe.as_is = true;
    match &own.lock {
        Some(lock) => match crate::resolve::check_up_to_date(lock, &recipe).await {
            Ok(()) => return Ok(Side { recipe, lock: lock.clone() }),
            Err(error) if matches!(setup, Setup::Lock(_)) => {
                let message = format!("{setup} was made for another recipe ({})", error.finding.message);
                return Err(Error::input(message, "put its own recipe beside it, and name that"));
            }
            Err(_) => terminal.status("Resolving", format!("{setup}, whose lock is out of date")),
        },
        None => terminal.status("Resolving", setup.to_string()),
    }
    let lock = crate::workflow::pipeline::lock(context, &recipe, own.lock.as_ref(), false).await;
    Ok(Side { lock: lock.map_err(|error| bisect::cannot_build(name, error))?, recipe })
}

fn report(terminal: &Terminal, args: &Args, pair: &Pair, found: &Found) -> Outcome {
    /// More would bury the culprits.
    const MAX_CHANGES: usize = 20;
    let of = |mix: &Mix| mix.iter().map(|at| &pair.differences[*at]).collect::<Vec<&Difference>>();
    let names = |mix: &Mix| of(mix).iter().map(|difference| difference.key.to_string()).collect::<Vec<_>>();
    let culprits = of(&found.culprits);
    let builds = found.trials.iter().filter(|trial| trial.was_built).count();
    let skipped = found.trials.iter().filter(|trial| trial.answer == Answer::Skipped).count();

    let (verb, pronoun) = if culprits.len() == 1 { ("makes", "it") } else { ("together make", "one of them") };
    let message = format!("{} {verb} the command fail", listed(names(&found.culprits), "and"));
    let finding = Finding::error(Cause::Culprit, message).fix(format!("set {pronoun} as in {}", args.good));
    terminal.emit(Finding { output: last_lines(&found.ran.output), ..finding });

    let cell = |value: &Option<String>| value.as_deref().map_or("none".into(), one_line);
    let rows: Vec<_> = culprits.iter().map(|it| [it.key.to_string(), cell(&it.good), cell(&it.bad)]).collect();
    table(terminal, [String::new(), args.good.to_string(), args.bad.to_string()], &rows);
    if found.changes.len() > 1 {
        terminal.result("\nThe packages that change with that:");
        found.changes.iter().take(MAX_CHANGES).for_each(|line| terminal.result(format!("  {line}")));
        if found.changes.len() > MAX_CHANGES {
            terminal.result(format!("  and {} more", found.changes.len() - MAX_CHANGES));
        }
    }
    let skips = if skipped == 0 { String::new() } else { format!("; {skipped} of the mixes could not be installed") };
    let among = counted(pair.differences.len(), "difference");
    terminal.result(format!("\n{} of {among}, found in {}{skips}", culprits.len(), counted(builds, "build")));

    let tried: Vec<_> =
        found.trials.iter().map(|trial| json!({"with": names(&trial.mix), "status": trial.answer})).collect();
    let outcome = Outcome::answer(false).with("culprits", culprits).with("differences", &pair.differences);
    outcome.with("builds", builds).with("tried", tried)
}
