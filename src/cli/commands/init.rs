//! `cudabox init` creates a recipe.
//!
//! A recipe is the YAML file that describes an image. A stack is the set of OS, CUDA, cuDNN, Python
//! and framework versions that a recipe resolves to. A finding is an error, warning or note for the
//! user.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::cli::outcome::Outcome;
use crate::cli::output::table::print_pairs;
use crate::host::Terminal;
use crate::model::Result;
use crate::workflow::init::{InitChoices, create_recipe};

#[derive(clap::Args)]
pub struct InitArgs {
    /// The recipe file to write
    #[arg(default_value = "cudabox.yaml")]
    recipe: PathBuf,
    /// Overwrite the file if it exists
    #[arg(long)]
    force: bool,
    /// The GPUs that the image must run on, as in --gpu L4,B200 [default: this machine's]
    #[arg(long, value_name = "GPU", value_delimiter = ',')]
    gpu: Vec<String>,
    /// The NVIDIA driver that the image must run on, instead of this machine's
    #[arg(long, value_name = "VERSION")]
    driver: Option<String>,
    /// The image's operating system [default: this machine's if it fits, else the nearest that
    /// does]
    #[arg(long)]
    os: Option<String>,
    /// The CUDA version [default: the driver's own version, or else the newest compatible one]
    #[arg(long, value_name = "VERSION")]
    cuda: Option<String>,
    /// Install this version of cuDNN, or `latest`
    #[arg(long, value_name = "VERSION")]
    cudnn: Option<String>,
    /// The Python version [default: the operating system's own]
    #[arg(long, value_name = "VERSION")]
    python: Option<String>,
    /// The frameworks to install, as in --frameworks torch==2.9,jax
    #[arg(long, value_name = "NAME", value_delimiter = ',', alias = "framework")]
    frameworks: Vec<String>,
}

#[derive(Serialize)]
pub struct InitJson {
    stack: BTreeMap<String, String>,
    /// The recipe's path, if it was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    recipe: Option<String>,
}

pub async fn run(args: &InitArgs, terminal: &Terminal) -> Result<Outcome<InitJson>> {
    let choices = InitChoices {
        gpus: &args.gpu,
        driver: args.driver.as_deref(),
        os: args.os.as_deref(),
        cuda: args.cuda.as_deref(),
        cudnn: args.cudnn.as_deref(),
        python: args.python.as_deref(),
        frameworks: &args.frameworks,
    };
    let verdict = create_recipe(&args.recipe, &choices, args.force, terminal).await?;
    let stack = verdict.stack.as_map();
    if !verdict.is_possible() {
        // No file was written, so the findings cannot point at line numbers.
        for finding in verdict.findings {
            terminal.emit(finding.with_span(None));
        }
        return Ok(Outcome::yes_or_no(
            false,
            InitJson {
                stack,
                recipe: None,
            },
        ));
    }

    for finding in verdict.findings {
        terminal.emit(finding);
    }
    let path = args.recipe.display().to_string();
    terminal.status("Wrote", &path);
    print_pairs(terminal, &verdict.stack.summary());
    Ok(Outcome::success(InitJson {
        stack,
        recipe: Some(path),
    }))
}
