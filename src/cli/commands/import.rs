//! `cudabox import` creates a recipe from a Dockerfile, a project file, an image or a bug report.
//!
//! A recipe is the YAML file that describes an image. A stack is the set of OS, CUDA, cuDNN, Python
//! and framework versions that a recipe resolves to.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::cli::outcome::Outcome;
use crate::cli::output::table::print_pairs;
use crate::files::expand_home;
use crate::host::Terminal;
use crate::model::Result;
use crate::workflow::import::{ImportJob, ImportSummary};

#[derive(clap::Args)]
pub struct ImportArgs {
    /// A Dockerfile, a requirements file, a pyproject.toml, a capture, any pasted text, `-` for
    /// stdin, or an image
    #[arg(value_name = "FILE|IMAGE")]
    source: PathBuf,
    /// The recipe file to write
    #[arg(long, value_name = "RECIPE", default_value = "cudabox.yaml", value_parser = expand_home)]
    out: PathBuf,
    /// Write the nearest recipe that works, instead of one that reproduces the source's problems
    #[arg(long)]
    fixed: bool,
    /// Overwrite the recipe, and the files that are written beside it, if they exist
    #[arg(long)]
    force: bool,
    /// Set an ARG of the Dockerfile
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_build_arg)]
    build_arg: Vec<(String, String)>,
    /// The Dockerfile stage to import [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
}

fn parse_build_arg(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

#[derive(Serialize)]
pub struct ImportJson {
    recipe: String,
    stack: BTreeMap<String, String>,
}

pub async fn run(args: &ImportArgs, terminal: &Terminal) -> Result<Outcome<ImportJson>> {
    let job = ImportJob {
        source: &args.source,
        out: &args.out,
        fixed: args.fixed,
        force: args.force,
        build_args: &args.build_arg,
        target: args.target.as_deref(),
    };
    let ImportSummary { stack, needs_as_is } = job.run(terminal).await?;

    let recipe = args.out.display().to_string();
    terminal.status("Wrote", &recipe);
    print_pairs(terminal, &stack.summary());
    let as_is_flag = if needs_as_is { " --as-is" } else { "" };
    terminal.status("Next", format!("cudabox build {recipe}{as_is_flag}"));
    Ok(Outcome::success(ImportJson {
        recipe,
        stack: stack.as_map(),
    }))
}
