//! `cudabox diff`.

use anstyle::Style;

use super::setup::{Contents, Setup};
use super::subject::obtain;
use super::{Outcome, TrustArgs};
use crate::build;
use crate::doctor::capture::Capture;
use crate::doctor::diff::{self, Comparison, Description, Row};
use crate::formats::installed::{DPKG_STATUS, Installed};
use crate::host::{Context, Terminal};
use crate::import::Embedded;
use crate::model::{Cause, Error, Finding, ImageRef, Result, counted, plain};
use crate::recipe::Recipe;
use crate::workflow::capture;

#[derive(clap::Args)]
pub struct Args {
    /// A recipe, a lock, a capture, pasted text (- for stdin), an image, or `here` for this machine
    #[arg(value_name = "A")]
    a: Setup,
    /// The same
    #[arg(value_name = "B", default_value = "here")]
    b: Setup,
    /// Also show what has no bearing on CUDA
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    trust: TrustArgs,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    Setup::refuse_stdin_twice(&args.a, &args.b)?;
    args.a.grant(args.trust);
    args.b.grant(args.trust);
    let context = Context::new(terminal, false)?;
    let comparison = diff::compare(&describe(&context, &args.a).await?, &describe(&context, &args.b).await?);
    if comparison.agreed == 0 && comparison.differences.is_empty() {
        let message = format!("{} and {} speak of different things, so nothing can be compared", args.a, args.b);
        return Err(Error::input(message, "ask for the output of `cudabox capture`"));
    }
    print(terminal, args, &comparison);
    let outcome = Outcome::answer(comparison.differences.is_empty());
    Ok(outcome.with("differences", &comparison.differences).with("unstated", &comparison.not_stated))
}

async fn describe(context: &Context, setup: &Setup) -> Result<Description> {
    if let Setup::Image(reference) = setup {
        return describe_image(context, reference).await;
    }
    let contents = setup.read(context).await?;
    // A recipe that came without its files can still be compared in all else.
    let copies = if let Contents::Recipe(recipe, _) = &contents {
        crate::plan::copies(recipe).and_then(build::hash_of_copies).ok().flatten()
    } else {
        None
    };
    let mut description = match contents {
        Contents::Recipe(recipe, Some(lock)) if crate::resolve::check_up_to_date(&lock, &recipe).await.is_ok() => {
            Description::locked(&lock, Some(&recipe))
        }
        Contents::Recipe(recipe, lock) => {
            if lock.is_some() {
                let note = format!("the lock of {setup} is out of date, so only the recipe is compared");
                context.terminal.emit(Finding::note(Cause::LockStale, note).fix("run `cudabox lock`"));
            }
            Description::unlocked(&recipe)
        }
        Contents::Lock(lock) => Description::locked(&lock, None),
        Contents::Text(text) => match Capture::find(&text)? {
            Some(capture) => Description::observed(&capture.observed(&text), capture.is_whole()),
            None => Description::observed(&crate::doctor::observe::read(&text), false),
        },
    };
    if let Some(hash) = copies {
        description.set_copied_files(hash);
    }
    match description.is_empty() {
        true => Err(Error::input(
            format!("{setup} states no version, package or variable"),
            "ask for the output of `cudabox capture`, or of `nvidia-smi`, `nvcc -V` and `pip list`",
        )),
        false => Ok(description),
    }
}

async fn describe_image(context: &Context, reference: &ImageRef) -> Result<Description> {
    let id = obtain(context, reference).await?;
    let engine = context.engine().await?;
    let paths = [&format!("/{DPKG_STATUS}"), Embedded::PATHS[0]];
    let (image, text, files) =
        tokio::try_join!(engine.fresh_image(reference), capture::image(context, &id), engine.read_files(&id, &paths),)?;
    let mut installed = Installed::default();
    installed.read(DPKG_STATUS, files[0].as_deref().unwrap_or_default());
    // A recipe that this version cannot read leaves the rest to compare.
    let recipe = files[1].as_ref().and_then(|text| Recipe::from_text(Embedded::PATHS[0], text).ok());
    let seen = Capture::find(&text)?.map(|capture| capture.observed(&text)).unwrap_or_default();
    let settings = image.settings;
    let config = diff::ImageConfig {
        layers: image.layers,
        env: settings.env.unwrap_or_default(),
        entrypoint: settings.entrypoint.unwrap_or_default(),
        cmd: settings.cmd.unwrap_or_default(),
        user: settings.user,
        workdir: settings.working_dir,
    };
    Ok(Description::image(&seen, &config, &installed, recipe.as_ref()))
}

fn print(terminal: &Terminal, args: &Args, comparison: &Comparison) {
    let Comparison { differences, not_stated, agreed } = comparison;
    let cells = |row: &Row, missing: &str| {
        let cell = |value: Option<String>| value.map_or(missing.to_owned(), |text| one_line(&text));
        [
            one_line(&row.name.to_string()),
            cell(row.a.as_ref().map(ToString::to_string)),
            cell(row.b.as_ref().map(ToString::to_string)),
        ]
    };
    // With nothing ahead of them, the others are what the reader came for.
    let unfolded = if differences.iter().any(|row| row.important) { 0 } else { MAX_UNFOLDED };
    let shown = differences.iter().enumerate().filter(|(at, row)| args.all || row.important || *at < unfolded);
    let mut rows: Vec<_> = shown.map(|(_, row)| cells(row, "none")).collect();
    let folded = differences.len() - rows.len();
    let one_sided: Vec<_> = not_stated.iter().filter(|row| args.all || row.name.is_headline()).collect();
    rows.extend(one_sided.iter().map(|row| cells(row, "not stated")));
    if !rows.is_empty() {
        table(terminal, [String::new(), args.a.to_string(), args.b.to_string()], &rows);
        terminal.result("");
    }

    let hidden = not_stated.len() - one_sided.len();
    let mut summary = match differences.len() {
        0 => format!("No difference in the {} that both state", counted(*agreed, "thing")),
        count => counted(count, "difference"),
    };
    if folded > 0 {
        summary += &format!(", {folded} not shown");
    }
    if hidden > 0 {
        summary += &format!("; one side states {hidden} more");
    }
    if folded + hidden > 0 {
        summary += " (--all shows everything)";
    }
    terminal.result(summary);
}

const MAX_UNFOLDED: usize = 10;

pub fn one_line(text: &str) -> String {
    if text.is_empty() { "(empty)".into() } else { plain(text).replace(['\n', '\t'], " ") }
}

/// A row with a long value takes two lines, so that one PATH does not widen them all.
pub fn table(terminal: &Terminal, head: [String; 3], rows: &[[String; 3]]) {
    const WIDEST: usize = 40;
    let width = |column: usize| {
        let lengths = rows.iter().chain([&head]).map(|row| row[column].chars().count());
        lengths.filter(|length| *length <= WIDEST).max().unwrap_or_default()
    };
    let (first, second) = (width(0), width(1));
    let line = |[name, a, b]: &[String; 3]| match a.chars().count() > WIDEST {
        true => format!("{name:first$}  {a}\n{:first$}  {:second$}  {b}", "", ""),
        false => format!("{name:first$}  {a:second$}  {b}"),
    };
    terminal.styled_result(Style::new().bold(), &plain(&line(&head)), "");
    rows.iter().for_each(|row| terminal.result(line(row)));
}
