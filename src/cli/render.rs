//! `cudabox render`.

use std::path::{Path, PathBuf};

use super::{Leniency, Outcome, RecipeArgs};
use crate::lock::{self, Lock, Locks};
use crate::recipe::{Recipe, Route};
use crate::report::{Cause, Finding, Result, Severity, Terminal};
use crate::{check, plan, render};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    #[command(flatten)]
    leniency: Leniency,
    /// The folder for the Dockerfile and what it copies. A matrix gets a folder in it for each entry.
    /// Without it, the Dockerfile alone is printed
    #[arg(long, value_name = "DIR", value_parser = crate::files::typed_path)]
    out: Option<PathBuf>,
    /// Leave the versions open, even if there is a lock
    #[arg(long)]
    no_lock: bool,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let Some(out) = &args.out else {
        let recipe = args.leniency.on(args.recipe.load()?);
        return render(args, &recipe, None, terminal).await;
    };
    let family = args.recipe.family(&args.leniency, terminal)?;
    let job = async |recipe: &Recipe| match recipe.entry_name() {
        Some(name) => render(args, recipe, Some(&out.join(name)), &terminal.about(Some(name)).without_results()).await,
        None => render(args, recipe, Some(out), terminal).await,
    };
    family.sum_up(family.each(job).await, "rendered", terminal)
}

async fn render(args: &Args, recipe: &Recipe, out: Option<&Path>, terminal: &Terminal) -> Result<Outcome> {
    let locks = if args.no_lock { Locks::default() } else { Locks::read(&Lock::path_for(&args.recipe.recipe))? };
    let mut lock = locks.of(recipe).cloned();
    if let Some(earlier) = &lock
        && let Err(stale) = earlier.fits(recipe).await
    {
        terminal.tell(
            Finding::warning(Cause::LockStale, format!("{}, so it is not used", stale.finding.message))
                .fix(stale.finding.fix),
        );
        lock = None;
    }
    let stack = lock::accept(
        lock.as_ref().map_or_else(|| check::check(recipe), |lock| lock.verdict(recipe)),
        terminal,
        Severity::Note,
    )?;
    let mut exact =
        recipe.cuda.toolkits.iter().filter(|it| it.from == Route::Nvidia).filter_map(|it| it.version.version());
    if let Some(exact) = exact.find(|version| version.parts().len() > 2).filter(|_| lock.is_none()) {
        let message = format!(
            "without a lock, apt installs the newest update of CUDA {}, which may not be {exact}",
            exact.series()
        );
        terminal.tell(Finding::warning(Cause::NotLocked, message).fix("run `cudabox lock` first"));
    }
    // The entries of a matrix must not copy each other's folders.
    let written = if recipe.entry.is_some() { args.out.clone() } else { out.map(|out| out.join(render::INPUTS)) };
    let (lock, written) = (lock.as_ref(), written.as_deref());
    let rendered =
        render::standalone(&plan::plan(recipe, &stack, lock, written)?, &plan::stages(recipe, lock, written)?);
    let Some(out) = out else { return Ok(Outcome::text(terminal, "dockerfile", &rendered.dockerfile)) };
    render::write_folder(&rendered, out)?;
    let path = out.join("Dockerfile").display().to_string();
    Ok(Outcome::text(terminal, "path", &path).with("dockerfile", rendered.dockerfile).in_short(path))
}
