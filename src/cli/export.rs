//! `cudabox export`.

mod kinds;

use std::path::{Path, PathBuf};

use indicatif::DecimalBytes;

pub use kinds::Kind;

use super::lock::Locking;
use super::matrix::Family;
use super::{Outcome, RecipeArgs};
use crate::host::docker::Image;
use crate::host::{Context, Terminal};
use crate::model::{Cause, Error, Finding, IoContext, Result};
use crate::plan::lock::Lock;
use crate::publish::export::apptainer::Apptainer;
use crate::publish::export::containers::{self, Whence};
use crate::publish::export::{self, file_at, github, lmod, short_name, slurm};
use crate::publish::{self, sbom};
use crate::recipe::{self, Recipe};
use crate::resolve::RecipeLocks;
use crate::workflow::bundle;
use crate::{build, files};
use kinds::{Made, Starter, Text};

pub async fn run(kind: &Kind, terminal: &Terminal) -> Result<Outcome> {
    match kind {
        Kind::Bundle { made, no_verify } => {
            let (recipe, context) = made.begin(terminal).await?;
            export::refuse_credentials_in_bundle(&recipe)?;
            let (out, overwrite) = (made.file(&recipe, "bundle.tar")?, made.force.overwrite(&context));
            overwrite.allow(&out)?;
            bundle::write(
                &context,
                &recipe,
                &made.lock(&context, &recipe).await?,
                !no_verify,
                &out,
                &made.building.options()?.secrets,
            )
            .await?;
            overwrite.record(&out).map(|()| written(terminal, &out))
        }
        Kind::Oci(made) => {
            let (recipe, context) = made.begin(terminal).await?;
            let contents = build::contents(&context, &made.lock_and_build(&context, &recipe).await?.1).await?;
            let (digest, name) = publish::write_layout(&context, &contents, recipe.name.reference(), &made.out).await?;
            terminal.status("Added", format!("the image as oci:{}:{name}", made.out.display()));
            Ok(written(terminal, &made.out).with("digest", digest).with("name", name))
        }
        Kind::Sbom { made, from_lock } => {
            let (recipe, context) = made.begin(terminal).await?;
            let out = made.file(&recipe, "cdx.json")?;
            let text = if *from_lock {
                sbom::cyclonedx(&recipe, &made.lock(&context, &recipe).await?, None)
            } else {
                let (lock, image) = made.lock_and_build(&context, &recipe).await?;
                publish::sbom_of(&context, &recipe, &lock, &build::contents(&context, &image).await?).await?
            };
            made.force.overwrite(&context).write(&out, &text).map(|()| written(terminal, &out))
        }
        Kind::Apptainer(made) => {
            let (recipe, context) = made.begin(terminal).await?;
            let out = made.file(&recipe, "sif")?;
            made.sif(&context, &recipe, &out).await.map(|()| written(terminal, &out))
        }
        Kind::Lmod { made, suffix } => modules(made, suffix.as_ref(), terminal).await,
        Kind::Slurm { made, image, job } => batch_script(made, image.as_deref(), job, terminal).await,
        Kind::Devcontainer(Starter { text, image }) => {
            let recipe = accepted(text.recipe.load()?, terminal)?;
            // Its readers know the file only by its name.
            let is_file = |out: &Path| out.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
            let out = text.out.as_ref().map(|out| if is_file(out) { out.clone() } else { out.join("") });
            let content = containers::devcontainer(image.as_ref().unwrap_or(recipe.name.reference()));
            text.emit(terminal, out.as_deref(), "devcontainer.json", &content)
        }
        Kind::Compose(Starter { text, image }) => {
            let content = match image {
                Some(image) => {
                    let recipe = text.recipe.load()?;
                    export::refuse_credentials(&recipe)?;
                    containers::compose(&[(image, &recipe)], Whence::Published)
                }
                None => {
                    let family = text.family(terminal)?;
                    let images: Vec<_> =
                        family.possible().into_iter().map(|recipe| (recipe.name.reference(), recipe)).collect();
                    containers::compose(&images, Whence::Built)
                }
            };
            text.emit(terminal, text.out.as_deref(), "compose.yaml", &content)
        }
        Kind::Github { text, workflow } => {
            let (family, RecipeArgs { recipe: path, overrides }) = (text.family(terminal)?, &text.recipe);
            recipe::refuse_credentials_in_overrides(&overrides.set)?;
            workflow.refuse_credentials()?;
            if !is_locked(&RecipeLocks::beside(path, &overrides.set)?, &family).await {
                let message = "the workflow builds from a lock, and there is none that fits";
                let flags = if overrides.set.is_empty() { "" } else { " with the same `--set`" };
                let fix = format!("run `cudabox lock`{flags}, and commit what it writes");
                terminal.emit(Finding::warning(Cause::NotLocked, message).fix(fix));
            }
            if workflow.to.is_some() && workflow.runs_on.is_empty() && !workflow.allow_untested {
                let warning = Finding::warning(Cause::NoGpu, "GitHub's runners have no GPU, so `publish` will refuse");
                terminal.emit(warning.fix("name GPU runners with `--runs-on`, or pass `--allow-untested`"));
            }
            let path = github::path_in_checkout(path)?;
            let content = github::workflow(&family.possible(), &path, &overrides.set, workflow);
            text.emit(terminal, text.out.as_deref(), "cudabox.yml", &content)
        }
    }
}

async fn is_locked(file: &RecipeLocks, family: &Family) -> bool {
    for recipe in family.possible() {
        let Some(lock) = file.earlier(recipe) else { return false };
        if crate::resolve::check_up_to_date(lock, recipe).await.is_err() {
            return false;
        }
    }
    true
}

async fn modules(made: &Made, suffix: Option<&lmod::Suffix>, terminal: &Terminal) -> Result<Outcome> {
    let context = made.building.context(terminal)?;
    let family =
        made.leniency.family(made.recipe.load_to_build(&context, made.building.strictness.locked).await?, terminal);
    family.accept(terminal)?;
    family.possible().into_iter().try_for_each(export::refuse_credentials)?;
    let tree = lmod::Tree::at(&made.out)?;
    let apptainer = Apptainer::find().await?;
    let locks = Locking::open(&made.recipe, made.building.strictness.locked)?.in_turn(&context, &family).await?;
    let overwrite = made.force.overwrite(&context);
    let job = async |recipe: &Recipe, lock: &Lock| {
        let context = context.about(recipe.entry_name());
        let modules = lmod::modules(recipe, lock, suffix);
        modules.iter().try_for_each(|module| tree.allow(&overwrite, recipe, module))?;
        let image = made.build(&context, recipe, lock).await?;
        tree.add(&context, &apptainer, &overwrite, (recipe, lock, &image), &modules).await?;
        let names: Vec<_> = modules.into_iter().map(|module| module.name).collect();
        context.terminal.status("Added", names.join(", "));
        Ok(Outcome::default().in_short(names.join(", ")).with("modules", names))
    };
    let outcome = family.sum_up(family.each_locked(locks, job).await, "exported", terminal)?;
    let modulefiles = tree.modulefiles().display().to_string();
    if tree.modulefiles().exists() {
        terminal.result(format!("module use {}", export::quoted([&*modulefiles])));
    }
    Ok(outcome.with("path", made.out.display().to_string()).with("modulepath", modulefiles))
}

async fn batch_script(made: &Made, image: Option<&str>, job: &slurm::Job, terminal: &Terminal) -> Result<Outcome> {
    let (recipe, context) = made.begin(terminal).await?;
    let out = made.file(&recipe, "sbatch")?;
    let sif = files::folder_of(&out).join(format!("{}.sif", short_name(recipe.name.reference())));
    let name = match image {
        Some(image) => image.to_owned(),
        None => std::path::absolute(&sif).or_cannot("find", &sif)?.display().to_string(),
    };
    let (script, overwrite) = (slurm::script(&recipe, &name, job), made.force.overwrite(&context));
    overwrite.allow_text(&out, &script)?;
    if image.is_none() {
        made.sif(&context, &recipe, &sif).await?;
    }
    overwrite.write_signed(&out, &script)?;
    files::set_mode(&out, files::usual_mode(true)).or_cannot("write", &out)?;
    Ok(written(terminal, &out).with("image", name))
}

impl Made {
    async fn begin(&self, terminal: &Terminal) -> Result<(Recipe, Context)> {
        let context = self.building.context(terminal)?;
        let recipe =
            self.recipe.the_one(self.recipe.load_to_build(&context, self.building.strictness.locked).await?)?;
        Ok((accepted(self.leniency.on(recipe), terminal)?, context))
    }

    fn file(&self, recipe: &Recipe, ending: &str) -> Result<PathBuf> {
        let out = file_at(&self.out, &format!("{}.{ending}", short_name(recipe.name.reference())));
        let inputs = [self.recipe.recipe.clone(), Lock::path_for(&self.recipe.recipe)];
        match out.canonicalize().is_ok_and(|out| inputs.iter().flat_map(|it| it.canonicalize()).any(|it| it == out)) {
            true => Err(Error::input(format!("{} is the recipe or its lock", out.display()), "choose another --out")),
            false => Ok(out),
        }
    }

    async fn lock(&self, context: &Context, recipe: &Recipe) -> Result<Lock> {
        Locking::open(&self.recipe, self.building.strictness.locked)?.current(context, recipe).await
    }

    async fn build(&self, context: &Context, recipe: &Recipe, lock: &Lock) -> Result<Image> {
        let image = self.recipe.request(recipe, lock, self.building.options()?)?.build(context).await?.image;
        export::refuse_credentials_in(&image).map(|()| image)
    }

    async fn lock_and_build(&self, context: &Context, recipe: &Recipe) -> Result<(Lock, Image)> {
        // Without Docker, locking and fetching would be for nothing.
        context.engine().await?;
        let lock = self.lock(context, recipe).await?;
        let image = self.build(context, recipe, &lock).await?;
        Ok((lock, image))
    }

    async fn sif(&self, context: &Context, recipe: &Recipe, out: &Path) -> Result<()> {
        let overwrite = self.force.overwrite(context);
        overwrite.allow(out)?;
        Apptainer::find().await?.convert(context, &self.lock_and_build(context, recipe).await?.1, out).await?;
        overwrite.record(out)
    }
}

impl Text {
    fn family(&self, terminal: &Terminal) -> Result<Family> {
        let family = Family::sift(self.recipe.load_all()?, terminal);
        family.accept(terminal)?;
        family.possible().into_iter().try_for_each(export::refuse_credentials)?;
        if family.possible().is_empty() { Err(super::matrix::nothing_fits()) } else { Ok(family) }
    }

    /// Prints a text, or writes it to `out`, or as `name` in that folder.
    fn emit(&self, terminal: &Terminal, out: Option<&Path>, name: &str, text: &str) -> Result<Outcome> {
        let Some(out) = out else { return Ok(Outcome::text(terminal, "text", text)) };
        let out = file_at(out, name);
        self.force.overwrite(&Context::new(terminal, true)?).write_signed(&out, text).map(|()| written(terminal, &out))
    }
}

fn accepted(recipe: Recipe, terminal: &Terminal) -> Result<Recipe> {
    super::matrix::accept(&recipe, terminal)?;
    export::refuse_credentials(&recipe).map(|()| recipe)
}

fn written(terminal: &Terminal, path: &Path) -> Outcome {
    let size = path.metadata().ok().filter(|it| it.is_file()).map(|it| format!(" ({})", DecimalBytes(it.len())));
    terminal.status("Exported", format!("{}{}", path.display(), size.unwrap_or_default()));
    Outcome::text(terminal, "path", &path.display().to_string())
}
