//! `cudabox run` and `cudabox shell`.

use std::process::ExitCode;

use clap::Args;

use super::Outcome;
use super::subject::Subject;
use crate::host::Terminal;
use crate::host::interactive::{self, Options, Program};
use crate::model::Result;

/// Every other status belongs to the user's command.
const OWN_FAILURE: u8 = 125;

#[derive(Args)]
pub struct ShellArgs {
    #[command(flatten)]
    subject: Subject,
    /// Take the recipe's last image, however stale
    #[arg(long)]
    no_build: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    place: ShellArgs,
    /// The command [default: the image's own]
    #[arg(last = true)]
    command: Vec<String>,
}

pub async fn run(args: RunArgs, terminal: &Terminal) -> Outcome {
    finish(enter(&args.place, Program::Command(args.command), terminal).await, terminal)
}

pub async fn shell(args: &ShellArgs, terminal: &Terminal) -> Outcome {
    finish(enter(args, Program::Shell, terminal).await, terminal)
}

async fn enter(args: &ShellArgs, program: Program, terminal: &Terminal) -> Result<Outcome> {
    let context = args.subject.building.context(terminal)?;
    let prepare = async {
        let image = args.subject.image_to_run(&context, args.no_build).await?;
        interactive::prepare(&context, &image, program, &args.options).await
    };
    // Once the command has started, Ctrl-C is for it.
    let container = tokio::select! {
        container = prepare => container?,
        _ = tokio::signal::ctrl_c() => return Ok(Outcome::interrupted()),
    };
    context.store.release();
    let exit = interactive::converse(&container, terminal).await?;
    Ok(Outcome { exit, ..Outcome::default() }.with("status", exit))
}

fn finish(result: Result<Outcome>, terminal: &Terminal) -> Outcome {
    result.unwrap_or_else(|error| {
        let message = error.finding.message.clone();
        Outcome { exit: OWN_FAILURE, ..Outcome::failure(terminal, error) }.with("error", message)
    })
}

/// For these two commands, bad usage is also a failure of their own.
pub fn usage_status(error: &clap::Error, otherwise: ExitCode) -> ExitCode {
    // The options that may come before a command take no value.
    let command = std::env::args_os().skip(1).find(|word| !word.as_encoded_bytes().starts_with(b"-"));
    match error.use_stderr() && command.is_some_and(|word| word == "run" || word == "shell") {
        true => OWN_FAILURE.into(),
        false => otherwise,
    }
}
