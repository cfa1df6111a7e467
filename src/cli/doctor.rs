//! `cudabox doctor`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::Outcome;
use crate::doctor::observe::Pasted;
use crate::doctor::{self, Verdict};
use crate::host::Terminal;
use crate::host::store::blocking;
use crate::model::{Cause, Error, Finding, Result};
use crate::workflow::capture;

#[derive(clap::Args)]
pub struct Args {
    /// A capture or any pasted text; - is stdin [default: what is piped in, or else this machine]
    file: Option<PathBuf>,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Outcome> {
    let Pasted { name, text, overflowed } = subject(args.file, terminal).await?;
    if overflowed {
        let message =
            format!("{name} has too many different complaints to read them all, so its later ones are left out");
        terminal.emit(Finding::warning(Cause::BadInput, message).fix("pass only the part where the fault shows"));
    }
    let diagnosis = doctor::diagnose(&text)?;
    let facts = doctor::facts(&diagnosis.seen);
    facts.iter().for_each(|(name, value)| terminal.result(format!("{name:14}{value}")));
    diagnosis.findings.into_iter().for_each(|finding| terminal.emit(finding));
    let outcome = match diagnosis.verdict {
        Verdict::Faulty => Outcome::answer(false),
        Verdict::Healthy => {
            terminal.result(format!("the CUDA setup is healthy, as far as {name} shows"));
            Outcome::answer(true)
        }
        Verdict::NotEnough { ask, unexplained } => {
            let error = Error::input(
                format!("{name} does not say enough to name a cause"),
                format!("ask for the output of `{ask}`"),
            );
            Outcome::failure(terminal, error.with_output(&unexplained.join("\n")))
        }
        Verdict::NothingAboutCuda => {
            let fix = "ask for the error itself, or for the output of `cudabox capture`";
            Outcome::failure(terminal, Error::input(format!("{name} says nothing about CUDA"), fix))
        }
    };
    Ok(outcome.with("facts", facts.into_iter().collect::<std::collections::BTreeMap<_, _>>()))
}

async fn subject(file: Option<PathBuf>, terminal: &Terminal) -> Result<Pasted> {
    // On a thread of its own, so that Ctrl-C ends a wait for input.
    let load = async |path: PathBuf| blocking(move || Pasted::load(&path)).await;
    if let Some(file) = file {
        return load(file).await;
    }
    if !std::io::stdin().is_terminal() {
        let piped = load(Path::new("-").into()).await?;
        // Scripts and services give a command an empty stdin.
        if !piped.text.is_empty() {
            return Ok(piped);
        }
    }
    terminal.status("Examining", "this machine");
    Ok(Pasted { name: "this machine".into(), text: capture::machine().await?, overflowed: false })
}
