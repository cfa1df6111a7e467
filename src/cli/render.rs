//! `cudabox render`.

use std::path::{Path, PathBuf};

use super::{AsIsArgs, ForceArgs, Outcome, RecipeArgs};
use crate::host::Terminal;
use crate::model::{Cause, Error, Finding, Result, Severity};
use crate::plan::{self, ImagePlan, dockerfile};
use crate::recipe::{InstallMethod, Recipe};
use crate::resolve::RecipeLocks;
use crate::{build, check};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    #[command(flatten)]
    leniency: AsIsArgs,
    /// The folder for the Dockerfile and what it copies. A matrix gets a folder in it for each entry.
    /// Without it, the Dockerfile alone is printed
    #[arg(long, value_name = "DIR", value_parser = crate::files::typed_path)]
    out: Option<PathBuf>,
    /// Leave the versions open, even if there is a lock
    #[arg(long)]
    no_lock: bool,
    #[command(flatten)]
    force: ForceArgs,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let RecipeArgs { recipe: path, overrides } = &args.recipe;
    let open = || (!args.no_lock).then(|| RecipeLocks::open(path, &overrides.set)).transpose();
    let Some(out) = &args.out else {
        let recipe = args.leniency.on(args.recipe.load()?);
        return render(args, &recipe, open()?.as_ref(), None, terminal).await;
    };
    let family = args.leniency.family(args.recipe.load_all()?, terminal);
    let file = open()?;
    let job = async |recipe: &Recipe| match recipe.entry_name() {
        Some(name) => {
            let terminal = terminal.about(Some(name)).without_results();
            render(args, recipe, file.as_ref(), Some(&out.join(name)), &terminal).await
        }
        None => render(args, recipe, file.as_ref(), Some(out), terminal).await,
    };
    family.sum_up(family.each(job).await, "rendered", terminal)
}

async fn render(
    args: &Args,
    recipe: &Recipe,
    file: Option<&RecipeLocks>,
    out: Option<&Path>,
    terminal: &Terminal,
) -> Result<Outcome> {
    // A Dockerfile without the versions that are locked, or that the recipe states, must be asked for.
    let fix = "run `cudabox lock` with the same recipe and `--set`, or leave the versions open with `--no-lock`";
    let lock = file.and_then(|file| file.earlier(recipe)).cloned();
    if let Some(lock) = &lock {
        crate::resolve::check_up_to_date(lock, recipe)
            .await
            .map_err(|stale| Error::refused(Cause::LockStale, stale.finding.message, fix))?;
    } else if let Some(path) = file.map(RecipeLocks::path).filter(|path| path.exists()) {
        return Err(Error::refused(
            Cause::LockStale,
            format!("there is no lock for this recipe in {}", path.display()),
            fix,
        ));
    }
    let check::Verdict { stack, findings } =
        lock.as_ref().map_or_else(|| check::check(recipe), |lock| lock.verdict(recipe));
    terminal.emit_or_fail(&findings, Severity::Note)?;
    let mut exact =
        recipe.cuda.toolkits.iter().filter(|it| it.from == InstallMethod::Nvidia).filter_map(|it| it.version.version());
    if let Some(exact) = exact.find(|version| version.parts().len() > 2).filter(|_| lock.is_none()) {
        let message = format!(
            "without a lock, apt installs the newest update of CUDA {}, which may not be {exact}",
            exact.series()
        );
        if !args.no_lock {
            return Err(Error::refused(Cause::NotLocked, message, fix));
        }
        terminal.emit(Finding::warning(Cause::NotLocked, message).fix("drop `--no-lock`"));
    }
    // The entries of a matrix must not copy each other's folders.
    let written = if recipe.entry.is_some() { args.out.clone() } else { out.map(|out| out.join(dockerfile::INPUTS)) };
    let (lock, written) = (lock.as_ref(), written.as_deref());
    let (plan, stages) = (plan::plan(recipe, &stack, lock, written)?, plan::stages(recipe, lock, written)?);
    let plans = || stages.iter().map(|(_, plan)| plan).chain([&plan]);
    let rendered = dockerfile::standalone(&plan, &stages).buildable()?;
    let Some(out) = out else { return Ok(Outcome::text(terminal, "dockerfile", &rendered.dockerfile)) };
    plans().flat_map(ImagePlan::notes).for_each(|note| terminal.emit(note));
    build::refuse_copying(&Default::default(), plans())?;
    dockerfile::write_folder(&rendered, out, args.force.force)?;
    let path = out.join("Dockerfile").display().to_string();
    Ok(Outcome::text(terminal, "path", &path).with("dockerfile", rendered.dockerfile).in_short(path))
}
