//! `cudabox completions` prints a shell's tab completion script.

use clap::CommandFactory;
use clap_complete::Shell;
use serde::Serialize;

use crate::cli::Cli;
use crate::cli::outcome::Outcome;
use crate::host::Terminal;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to print the script for
    shell: Shell,
}

#[derive(Serialize)]
pub struct CompletionsJson {
    completions: String,
}

pub fn run(args: &CompletionsArgs, terminal: &Terminal) -> Outcome<CompletionsJson> {
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut Cli::command(),
        env!("CARGO_PKG_NAME"),
        &mut script,
    );
    let completions = String::from_utf8_lossy(&script).into_owned();
    terminal.print_result(&completions);
    Outcome::success(CompletionsJson { completions })
}
