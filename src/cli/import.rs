//! `cudabox import`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Outcome;
use super::argument::image_named;
use super::subject::obtain;
use crate::doctor::capture::Capture;
use crate::doctor::observe::{self, Pasted};
use crate::host::{Context, Terminal};
use crate::import::dockerfile::{self, Request};
use crate::import::{self, Aim, Embedded, Found, Imported, Input, requirements};
use crate::model::{Cause, Error, Finding, ImageRef, Result, Severity, Source};
use crate::plan::Dockerignore;
use crate::plan::lock::Lock;
use crate::recipe::Recipe;
use crate::workflow::capture;
use crate::{check, files};

/// The limit of a requirements file and of a `.dockerignore`.
const MAX_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A Dockerfile, a requirements file, a pyproject.toml, a capture, any pasted text, `-` for stdin, or an image
    #[arg(value_name = "FILE|IMAGE")]
    source: PathBuf,
    /// The recipe to write
    #[arg(long, value_name = "RECIPE", default_value = "cudabox.yaml", value_parser = crate::files::typed_path)]
    out: PathBuf,
    /// Write the nearest recipe that works, in place of one with the same fault
    #[arg(long)]
    fixed: bool,
    /// Replace the recipe, and the files written beside it, if they exist
    #[arg(long)]
    force: bool,
    /// Give a Dockerfile's ARG a value
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    build_arg: Vec<(String, String)>,
    /// The Dockerfile's stage to import [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let name = args.out.display().to_string();
    files::refuse_to_overwrite(&args.out, args.force)?;
    let is_named_dockerfile = dockerfile::has_its_name(&args.source);
    if is_named_dockerfile {
        dockerfile::refuse_too_large(args.source.metadata().map_or(0, |file| file.len()))?;
    }
    let mut embedded = None;
    let pasted = match image_named(&args.source).filter(|_| !is_named_dockerfile) {
        Some(reference) => {
            let (text, records) = of_image(&reference, terminal).await?;
            embedded = records;
            Pasted { name: reference.to_string(), text, overflowed: false }
        }
        None => Pasted::load(&args.source)?,
    };
    let aim = if args.fixed { Aim::Fixed } else { Aim::Faithful };
    let input = Input::of(&args.source, &pasted.text)?;
    if input != Input::Dockerfile && (args.target.is_some() || !args.build_arg.is_empty()) {
        let message = format!("{} is not a Dockerfile", args.source.display());
        return Err(Error::input(message, "leave out --build-arg and --target"));
    }
    let own_ignore = if input == Input::Dockerfile { own_dockerignore(args, terminal)? } else { None };
    let imported = match input {
        Input::Dockerfile => {
            let ignored = &Dockerignore::of_recipe(if own_ignore.is_some() { &args.source } else { &args.out })?;
            let text = &pasted.text.replace('\r', "\n");
            let target = args.target.as_deref();
            dockerfile::import(&Request { text, out: &args.out, build_args: &args.build_arg, target, ignored }, aim)?
        }
        Input::Requirements => of_requirements(args, pasted, aim)?,
        Input::Project => requirements::import_project(&args.source, &args.out, aim)?,
        Input::Report => of_report(&pasted, embedded.as_ref(), aim, terminal)?,
    };

    // It comes first, so that no recipe ever exists that would copy what the Dockerfile leaves out.
    if let Some(patterns) = own_ignore {
        let path = dockerignore_of(&args.out);
        files::write_atomically(&path, patterns.text.as_bytes())?;
        terminal.status("Wrote", format!("{}, a copy of {} that `copy` steps follow", path.display(), patterns.name));
    }
    files::write_atomically(&args.out, imported.text.as_bytes())?;
    let verdict = check::check(&crate::workflow::load_without_lock(&args.out)?);
    let as_is = if args.fixed || (input != Input::Report && verdict.is_possible()) { "" } else { " --as-is" };
    // What `check` finds of a Dockerfile's packages and variables has been told with its own line.
    let mut told = vec![Cause::DriverInImage, Cause::GpuHidden, Cause::CudaHomeUnset];
    told.retain(|cause| imported.notes.iter().any(|note| note.cause == *cause));
    imported.notes.into_iter().for_each(|note| terminal.emit(note));
    // The image's lock keeps every package that the recipe still allows.
    let lock_path = Lock::path_for(&args.out);
    let may_write = files::refuse_to_overwrite(&lock_path, args.force).is_ok();
    if let Some(lock) = embedded.and_then(|embedded| embedded.lock).filter(|_| may_write) {
        files::write_atomically(&lock_path, lock.to_text().as_bytes())?;
        terminal.status("Wrote", lock_path.display().to_string());
    }
    let is_news = |it: &Finding| it.severity <= Severity::Warning && !told.contains(&it.cause);
    for finding in verdict.findings.into_iter().filter(is_news) {
        terminal.emit(Finding { severity: Severity::Warning, ..finding });
    }
    terminal.status("Wrote", &name);
    super::check::show(&verdict.stack, terminal);
    terminal.status("Next", format!("cudabox build {name}{as_is}"));
    Ok(Outcome::default().with("recipe", name).with("stack", verdict.stack.as_map()))
}

fn dockerignore_of(file: &Path) -> PathBuf {
    file.with_added_extension("dockerignore")
}

/// The Dockerfile's own `NAME.dockerignore`, which Docker reads in place of the folder's `.dockerignore`.
fn own_dockerignore(args: &Args, terminal: &Terminal) -> Result<Option<Arc<Source>>> {
    let from = dockerignore_of(&args.source);
    let to = dockerignore_of(&args.out);
    if !from.exists() {
        if to.exists() {
            let message = format!("`copy` steps follow {}, where the Dockerfile follows .dockerignore", to.display());
            terminal.emit(Finding::warning(Cause::NotCarried, message).fix("remove it, unless that is what you want"));
        }
        return Ok(None);
    }
    let patterns = files::read_source(&from, MAX_BYTES)?;
    if !files::read_source(&to, MAX_BYTES).is_ok_and(|present| present.text == patterns.text) {
        files::refuse_to_overwrite(&to, args.force)?;
    }
    Ok(Some(patterns))
}

fn of_requirements(args: &Args, pasted: Pasted, aim: Aim) -> Result<Imported> {
    if args.source.is_file() {
        let source = files::read_source(&args.source, MAX_BYTES)?;
        return requirements::import(&source, Some(&args.source), &args.out, aim);
    }
    if !pasted.is_whole() {
        return Err(Error::input("these requirements are too long for a pipe", "save them in a file, and import that"));
    }
    let source = Source { name: pasted.name, text: pasted.text.replace('\r', "\n") };
    requirements::import(&Arc::new(source), None, &args.out, aim)
}

fn of_report(pasted: &Pasted, embedded: Option<&Embedded>, aim: Aim, terminal: &Terminal) -> Result<Imported> {
    let text = &pasted.text;
    if !pasted.is_whole() {
        let message = format!("{} is so long that its middle was only searched for CUDA's messages", pasted.name);
        terminal.emit(Finding::warning(Cause::NotCarried, message).fix("pass only the part about the setup"));
    }
    let capture = Capture::find(text)?;
    if capture.as_ref().is_some_and(|capture| !capture.is_whole()) {
        let warning =
            Finding::warning(Cause::NotCarried, "the capture is cut short, so the recipe may lack part of it");
        terminal.emit(warning.fix("ask for it as a file"));
    }
    let seen = capture.as_ref().map_or_else(|| observe::read(text), |capture| capture.observed(text));
    import::import(&Found { seen: &seen, capture: capture.as_ref(), embedded }, aim)
}

pub async fn of_image(reference: &ImageRef, terminal: &Terminal) -> Result<(String, Option<Embedded>)> {
    let context = Context::new(terminal, false)?;
    let id = obtain(&context, reference).await?;
    let engine = context.engine().await?;
    let (text, records) = tokio::try_join!(capture::image(&context, &id), engine.read_files(&id, &Embedded::PATHS))?;
    let embedded = |recipe: &String| -> Result<_> {
        records[1].iter().try_for_each(|lock| files::refuse_dense_toml(Embedded::PATHS[1], lock))?;
        let lock = records[1].as_ref().map(|lock| Lock::from_text(Embedded::PATHS[1], lock)).transpose()?;
        Ok(Embedded { recipe: Recipe::from_text(Embedded::PATHS[0], recipe)?, lock })
    };
    Ok((text, records[0].as_ref().map(embedded).transpose()?))
}
