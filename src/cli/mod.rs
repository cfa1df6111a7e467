//! The command line: arguments in, one exit code and at most one JSON object out.

mod argument;
mod bisect;
mod build;
mod cache;
mod capture;
mod check;
mod costs;
mod diff;
mod doctor;
mod export;
mod gpu;
mod image;
mod import;
mod init;
mod list;
mod loading;
mod lock;
mod manual;
mod matrix;
mod publish;
mod render;
mod run;
mod setup;
mod subject;
mod verify;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::host::overwrite::Overwrite;
use crate::host::{Context, Terminal};
use crate::model::{Error, ExitClass, Result};
use crate::recipe::{Draft, Recipe, Trust};

/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

#[derive(Parser)]
#[command(version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on stdout, whatever happens
    #[arg(long, global = true)]
    json: bool,
    /// Show the output of the programs that cudabox runs
    #[arg(long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented recipe that fits this machine, or the flags given
    Init(init::InitArgs),
    /// Judge a recipe's stack, with no network and no Docker
    Check(RecipeArgs),
    /// Pin every package of a recipe, in a lock beside it
    Lock(lock::Args),
    /// Write a recipe's Dockerfile, with no network and no Docker
    Render(render::Args),
    /// Check, lock, fetch, build and verify a recipe's image
    Build(build::Args),
    /// Prove an image: run its checks, on the GPU if there is one
    Verify(verify::VerifyArgs),
    /// Build, verify and push a recipe's image, with its SBOM and the report of its checks
    Publish(publish::Args),
    /// Run a command in an image, with the GPU and this folder
    Run(run::RunArgs),
    /// Open a shell in an image, with the GPU and this folder
    Shell(run::ShellArgs),
    /// Write a recipe or its image for another tool: an offline bundle, Apptainer, Lmod, Slurm and more
    #[command(subcommand, subcommand_value_name = "KIND", subcommand_help_heading = "Kinds")]
    Export(export::Kind),
    /// Describe this machine or an image, in one text that is safe to share
    Capture(capture::Args),
    /// Write the recipe of a capture, pasted text or an image, with its fault or without
    Import(import::Args),
    /// Name what is wrong with this machine, a capture or pasted text, and how to fix it
    Doctor(doctor::Args),
    /// Show what exists, and what goes with what
    List(list::ListArgs),
    /// Compare two setups: recipes, locks, captures, pasted text, images or this machine
    Diff(diff::Args),
    /// Find the differences between two setups that make a command fail
    Bisect(bisect::Args),
    /// Show, check or prune the files and images that cudabox keeps
    Cache(cache::Args),
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page, as roff
    Man,
    /// Print the JSON Schema of recipes, for editors
    Schema,
}

impl Command {
    async fn run(self, terminal: &Terminal) -> Result<Outcome> {
        crate::host::log::init()?;
        match self {
            Self::Check(args) => check::run(&args, terminal).await,
            Self::Lock(args) => lock::run(&args, terminal).await,
            Self::Render(args) => render::run(&args, terminal).await,
            Self::Build(args) => build::run(&args, terminal).await,
            Self::Capture(args) => capture::run(&args, terminal).await,
            Self::Export(kind) => export::run(&kind, terminal).await,
            Self::Import(args) => import::run(&args, terminal).await,
            Self::Init(args) => init::run(&args, terminal).await,
            Self::Doctor(args) => doctor::run(args, terminal).await,
            Self::List(args) => list::run(&args, terminal),
            Self::Completions { shell } => Ok(Outcome::text(terminal, "completions", &manual::completions(shell))),
            Self::Man => Ok(Outcome::text(terminal, "man", &manual::page())),
            Self::Verify(args) => verify::run(&args, terminal).await,
            Self::Publish(args) => publish::run(&args, terminal).await,
            Self::Run(args) => Ok(run::run(args, terminal).await),
            Self::Shell(args) => Ok(run::shell(&args, terminal).await),
            Self::Diff(args) => diff::run(&args, terminal).await,
            Self::Bisect(args) => bisect::run(&args, terminal).await,
            Self::Cache(args) => cache::run(&args, terminal).await,
            Self::Schema => Ok(Outcome::text(terminal, "schema", &crate::recipe::schema())),
        }
    }
}

#[derive(Args, Clone)]
struct Overrides {
    /// Override a key of the recipe, as in --set cuda.version=12.9
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Pick entries of the recipe's matrix, by a value or by name, as in --only cuda=12.9
    #[arg(long, value_name = "KEY=VALUE")]
    only: Vec<String>,
    #[command(flatten)]
    trust: TrustArgs,
}

#[derive(Args, Clone, Copy)]
struct TrustArgs {
    /// Let the recipe use the files outside its project that it names, or take another image's name. This is remembered
    #[arg(long)]
    trust: bool,
}

impl TrustArgs {
    fn grant(self, recipe: &Path, set: &[String], only: &[String]) {
        if self.trust {
            // Any mistake is reported when the recipe is read for the command itself.
            for draft in Draft::all(recipe, set, only, crate::resolve::grants(true)).unwrap_or_default() {
                draft.read(Default::default(), &Default::default()).ok();
            }
        }
    }

    fn of(self, recipe: &Path) -> Result<Trust> {
        Trust::new(recipe, crate::resolve::grants(self.trust))
    }
}

#[derive(Args)]
struct RecipeArgs {
    /// The recipe's file
    #[arg(default_value = "cudabox.yaml")]
    recipe: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
}

/// For the commands that write files.
#[derive(Args)]
struct ForceArgs {
    /// Replace a file that cudabox did not write, or that has been edited since
    #[arg(long)]
    force: bool,
}

impl ForceArgs {
    fn overwrite<'a>(&self, context: &'a Context) -> Overwrite<'a> {
        Overwrite { store: &context.store, force: self.force }
    }
}

/// For the commands that act on a recipe.
#[derive(Args)]
struct AsIsArgs {
    /// Only warn of what `check` refuses, and carry on: for reproducing a fault
    #[arg(long)]
    as_is: bool,
}

impl AsIsArgs {
    fn on(&self, mut recipe: Recipe) -> Recipe {
        recipe.as_is = self.as_is;
        recipe
    }
}

/// How a command that ran to its end went.
#[derive(Default)]
struct Outcome {
    exit: u8,
    /// The command's own keys of the JSON object.
    fields: Map<String, Value>,
    /// Its line in the table of a matrix.
    short: String,
}

impl Outcome {
    fn answer(yes: bool) -> Self {
        Self { exit: if yes { 0 } else { ExitClass::Refused as u8 }, ..Self::default() }
    }

    /// Prints a result that is one piece of text.
    fn text(terminal: &Terminal, key: &str, text: &str) -> Self {
        terminal.result(text);
        Self::default().with(key, text)
    }

    fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.fields.insert(key.into(), json!(value));
        self
    }

    fn in_short(self, short: impl Into<String>) -> Self {
        Self { short: short.into(), ..self }
    }

    fn failure(terminal: &Terminal, error: Error) -> Self {
        let outcome = Self { exit: error.fault as u8, ..Self::default() };
        let message = error.finding.message.clone();
        terminal.emit(*error.finding);
        if error.fault == ExitClass::Refused { outcome } else { outcome.with("error", message) }
    }

    fn interrupted() -> Self {
        Self { exit: INTERRUPTED, ..Self::default() }.with("error", "interrupted")
    }

    fn finish(self, terminal: &Terminal) -> ExitCode {
        let (exit, ok) = (self.exit, self.exit == 0);
        terminal.json(&self.with("ok", ok).with("findings", terminal.findings()).fields.into());
        exit.into()
    }
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return run::usage_status(&error, usage(&error)),
    };
    // Several dependencies use rustls, and it refuses to choose between their providers.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let terminal = Terminal::new(cli.json, cli.verbose);
    let runtime = tokio::runtime::Runtime::new().expect("the system can start threads");
    let hears_ctrl_c = matches!(cli.command, Command::Run(_) | Command::Shell(_));
    let outcome = runtime.block_on(async {
        tokio::select! {
            result = cli.command.run(&terminal) => result.unwrap_or_else(|error| Outcome::failure(&terminal, error)),
            _ = tokio::signal::ctrl_c(), if !hears_ctrl_c => Outcome::interrupted(),
        }
    });
    // A thread that waits on a lock or on stdin must not keep the process alive.
    runtime.shutdown_background();
    outcome.finish(&terminal)
}

fn usage(error: &clap::Error) -> ExitCode {
    let wants_json = std::env::args_os().take_while(|argument| argument != "--").any(|argument| argument == "--json");
    if !error.use_stderr() || !wants_json {
        error.print().ok();
        return ExitCode::from(error.exit_code() as u8);
    }
    let text = error.to_string();
    let message = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    let terminal = Terminal::new(true, false);
    Outcome::failure(&terminal, Error::input(message, "see `cudabox --help`")).finish(&terminal)
}
