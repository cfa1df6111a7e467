//! Parses the command line, runs one command, and ends with an exit code and at most one JSON
//! object.
//!
//! A recipe is the YAML file that describes an image. An `Outcome` is the exit code and the JSON
//! keys of a finished command.

mod args;
mod commands;
mod container;
mod outcome;
mod output;
mod run_command;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use serde_json::Value;

use crate::host::{Terminal, log};
use crate::model::{Error, LogError, Result};
use commands::{
    bisect, build, cache, capture, check, completions, diff, doctor, export, images, import, init,
    list, lock, man, outdated, publish, render, run, schema, shell, task, verify, why,
};
use outcome::Outcome;

#[derive(Parser)]
#[command(version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
    /// Print the result as one JSON object on stdout, even if the command fails
    #[arg(long, global = true)]
    json: bool,
    /// Show the output of the programs that cudabox runs
    #[arg(long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Create a recipe that fits this machine, or the GPUs and versions that you name
    Init(init::InitArgs),
    /// Check that a recipe's versions work together, without downloading anything
    Check(check::CheckArgs),
    /// Pin the exact version of every package in a lock file beside the recipe
    Lock(lock::LockArgs),
    /// List the locked packages that have newer versions, and what holds each back
    Outdated(outdated::OutdatedArgs),
    /// Show what asked for a package, and how much size it adds
    Why(why::WhyArgs),
    /// Generate a Dockerfile from a recipe, with no network and no Docker
    Render(render::RenderArgs),
    /// Build a recipe's image and verify it, locking the recipe first if necessary
    Build(build::BuildArgs),
    /// Test that an image works, on the GPU if there is one
    Verify(verify::VerifyArgs),
    /// Build and verify a recipe's image, and push it with its SBOM and verification report
    Publish(publish::PublishArgs),
    /// List the images that cudabox built here, or that are published in a repository
    Images(images::ImagesArgs),
    /// Run a command in an image, with the GPU attached and the current folder mounted
    Run(run::RunArgs),
    /// Open a shell in an image, with the GPU attached and the current folder mounted
    Shell(shell::ShellArgs),
    /// Run one of the recipe's tasks, or list them
    Task(task::TaskArgs),
    /// Export a recipe or its image as an offline bundle, or for Apptainer, Lmod, Slurm and others
    #[command(
        subcommand,
        subcommand_value_name = "KIND",
        subcommand_help_heading = "Kinds"
    )]
    Export(export::ExportCommand),
    /// Describe the CUDA setup of this machine or an image, with user names and credentials removed
    Capture(capture::CaptureArgs),
    /// Create a recipe from a Dockerfile, project file, image or bug report
    Import(import::ImportArgs),
    /// Diagnose a CUDA problem on this machine, or from a capture or an error message
    Doctor(doctor::DoctorArgs),
    /// List the known CUDA versions, GPUs, frameworks and systems, and which are compatible
    List(list::ListArgs),
    /// Compare two setups: recipes, locks, captures, pasted text, images or this machine
    Diff(diff::DiffArgs),
    /// Find the differences between two setups that make a command fail
    Bisect(bisect::BisectArgs),
    /// Show, check or prune the files and images in cudabox's cache
    Cache(cache::CacheArgs),
    /// Print the tab completion script for a shell
    Completions(completions::CompletionsArgs),
    /// Print the manual page in roff format
    Man,
    /// Print the JSON Schema of recipes, for use in editors
    Schema,
}

impl CliCommand {
    async fn run(self, terminal: &Terminal) -> Result<Outcome<Value>> {
        log::init()?;
        Ok(match self {
            Self::Init(args) => init::run(&args, terminal).await?.into_json(),
            Self::Check(args) => check::run(&args, terminal).await?.into_json(),
            Self::Lock(args) => lock::run(&args, terminal).await?.into_json(),
            Self::Outdated(args) => outdated::run(&args, terminal).await?.into_json(),
            Self::Why(args) => why::run(&args, terminal).await?.into_json(),
            Self::Render(args) => render::run(&args, terminal).await?.into_json(),
            Self::Build(args) => build::run(&args, terminal).await?.into_json(),
            Self::Verify(args) => verify::run(&args, terminal).await?.into_json(),
            Self::Publish(args) => publish::run(&args, terminal).await?.into_json(),
            Self::Images(args) => images::run(&args, terminal).await?.into_json(),
            Self::Run(args) => run::run(args, terminal).await?.into_json(),
            Self::Shell(args) => shell::run(&args, terminal).await?.into_json(),
            Self::Task(args) => task::run(args, terminal).await?.into_json(),
            Self::Export(command) => export::run(&command, terminal).await?.into_json(),
            Self::Capture(args) => capture::run(&args, terminal).await?.into_json(),
            Self::Import(args) => import::run(&args, terminal).await?.into_json(),
            Self::Doctor(args) => doctor::run(&args, terminal).await?.into_json(),
            Self::List(args) => list::run(&args, terminal)?.into_json(),
            Self::Diff(args) => diff::run(&args, terminal).await?.into_json(),
            Self::Bisect(args) => bisect::run(&args, terminal).await?.into_json(),
            Self::Cache(args) => cache::run(&args, terminal).await?.into_json(),
            Self::Completions(args) => completions::run(&args, terminal).into_json(),
            Self::Man => man::run(terminal).into_json(),
            Self::Schema => schema::run(terminal).into_json(),
        })
    }
}

pub fn main() -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    crate::host::allocator::limit_arenas();

    // Several dependencies use rustls, and rustls refuses to choose between the crypto providers
    // that they enable.
    let provider_installation = rustls::crypto::aws_lc_rs::default_provider().install_default();
    provider_installation
        .map_err(|_| "one is already installed")
        .log_error("install the TLS provider");

    let runtime = tokio::runtime::Runtime::new().expect("the system can start threads");
    let arguments = std::env::args_os().collect();
    let arguments = runtime.block_on(run_command::with_separator(arguments, Cli::command));
    // These commands handle Ctrl-C themselves, and have their own exit code for failures.
    let runs_container = runs_container(&arguments);
    let cli = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error) => {
            let exit_code = report_parse_error(&error, &arguments);
            return if error.use_stderr() && runs_container {
                container::CUDABOX_FAILED_EXIT_CODE.into()
            } else {
                exit_code
            };
        }
    };

    let terminal = Terminal::new(cli.json, cli.verbose);
    let result = runtime.block_on(async {
        tokio::select! {
            result = cli.command.run(&terminal) => result,
            _ = tokio::signal::ctrl_c(), if !runs_container => Ok(Outcome::interrupted()),
        }
    });
    let outcome = match result {
        Ok(outcome) => outcome,
        Err(error) if runs_container => container::failure(&terminal, error),
        Err(error) => Outcome::failure(&terminal, error),
    };
    // A thread that waits on a lock or on stdin must not keep the process alive.
    runtime.shutdown_background();
    outcome.finish(&terminal)
}

/// Prints the help, the version or a usage error. Under `--json`, an error is also printed as JSON.
fn report_parse_error(error: &clap::Error, arguments: &[OsString]) -> ExitCode {
    let wants_json = arguments
        .iter()
        .take_while(|argument| *argument != "--")
        .any(|argument| argument == "--json");
    // `use_stderr` is true for a usage error, and false for `--help` and `--version`.
    if !error.use_stderr() || !wants_json {
        error.print().log_error("print the usage");
        return ExitCode::from(error.exit_code() as u8);
    }
    let text = error.to_string();
    let message = text
        .split("\n\n")
        .next()
        .unwrap_or_default()
        .trim_start_matches("error: ");
    // The arguments are `json` and `verbose`.
    let terminal = Terminal::new(true, false);
    Outcome::<()>::failure(&terminal, Error::input(message, "see `cudabox --help`"))
        .finish(&terminal)
}

/// Whether the command is `run`, `shell` or `task`. This reads the raw arguments, because clap may
/// fail to parse them.
fn runs_container(arguments: &[OsString]) -> bool {
    // The options that may come before a command take no value.
    let command = arguments
        .iter()
        .skip(1)
        .find(|argument| !argument.as_encoded_bytes().starts_with(b"-"));
    command.is_some_and(|command| command == "run" || command == "shell" || command == "task")
}
