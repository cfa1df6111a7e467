//! `cudabox import`.

use std::path::PathBuf;

use super::Outcome;
use super::argument::image_named;
use super::subject::obtain;
use crate::capture::{self, Capture};
use crate::context::Context;
use crate::import::dockerfile::{self, Request};
use crate::import::{self, Aim, Embedded, Found, Imported};
use crate::lock::Lock;
use crate::observe::{self, Pasted};
use crate::recipe::{ImageRef, Recipe};
use crate::report::{Cause, Error, Finding, Result, Severity, Terminal};
use crate::{check, files};

#[derive(clap::Args)]
pub struct Args {
    /// A Dockerfile, a capture, any pasted text, `-` for stdin, or an image
    #[arg(value_name = "FILE|IMAGE")]
    source: PathBuf,
    /// The recipe to write
    #[arg(long, value_name = "RECIPE", default_value = "cudabox.yaml", value_parser = crate::files::typed_path)]
    out: PathBuf,
    /// Write the nearest recipe that works, in place of one with the same fault
    #[arg(long)]
    fixed: bool,
    /// Replace the recipe if it exists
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
    let (text, embedded) = match image_named(&args.source).filter(|_| !is_named_dockerfile) {
        Some(reference) => of_image(&reference, terminal).await?,
        None => (Pasted::load(&args.source)?.text, None),
    };
    let aim = if args.fixed { Aim::Fixed } else { Aim::Faithful };
    let is_dockerfile = dockerfile::is_one(&args.source, &text);
    let imported = if is_dockerfile {
        let (text, target) = (&text.replace('\r', "\n"), args.target.as_deref());
        dockerfile::import(&Request { text, out: &args.out, build_args: &args.build_arg, target }, aim)?
    } else if args.target.is_some() || !args.build_arg.is_empty() {
        let message = format!("{} is not a Dockerfile", args.source.display());
        return Err(Error::input(message, "leave out --build-arg and --target"));
    } else {
        of_report(&text, embedded.as_ref(), aim, terminal)?
    };

    files::write_atomically(&args.out, imported.text.as_bytes())?;
    let verdict = check::check(&Recipe::load(&args.out, &[])?);
    let as_is = if args.fixed || (is_dockerfile && verdict.is_possible()) { "" } else { " --as-is" };
    // What `check` finds of a Dockerfile's packages has been told with its own line.
    let has_driver = imported.notes.iter().any(|note| note.cause == Cause::DriverInImage);
    imported.notes.into_iter().for_each(|note| terminal.tell(note));
    // The image's lock keeps every package that the recipe still allows.
    let lock_path = Lock::path_for(&args.out);
    let may_write = files::refuse_to_overwrite(&lock_path, args.force).is_ok();
    if let Some(lock) = embedded.and_then(|embedded| embedded.lock).filter(|_| may_write) {
        files::write_atomically(&lock_path, lock.to_text().as_bytes())?;
        terminal.status("Wrote", lock_path.display().to_string());
    }
    let is_news = |it: &Finding| it.severity <= Severity::Warning && !(has_driver && it.cause == Cause::DriverInImage);
    for finding in verdict.findings.into_iter().filter(is_news) {
        terminal.tell(Finding { severity: Severity::Warning, ..finding });
    }
    terminal.status("Wrote", &name);
    super::check::show(&verdict.stack, terminal);
    terminal.status("Next", format!("cudabox build {name}{as_is}"));
    Ok(Outcome::default().with("recipe", name).with("stack", verdict.stack.as_map()))
}

fn of_report(text: &str, embedded: Option<&Embedded>, aim: Aim, terminal: &Terminal) -> Result<Imported> {
    let capture = Capture::find(text)?;
    if capture.as_ref().is_some_and(|capture| !capture.is_whole()) {
        let warning =
            Finding::warning(Cause::NotCarried, "the capture is cut short, so the recipe may lack part of it");
        terminal.tell(warning.fix("ask for it as a file"));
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
