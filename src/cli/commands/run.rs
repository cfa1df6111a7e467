//! `cudabox run` runs a command in an image.

use crate::cli::container::{self, ContainerFlags, ContainerJson};
use crate::cli::outcome::Outcome;
use crate::host::Terminal;
use crate::host::interactive::ContainerProgram;
use crate::model::Result;

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    container: ContainerFlags,
    /// The command to run [default: the image's own]
    #[arg(last = true)]
    command: Vec<String>,
}

pub async fn run(args: RunArgs, terminal: &Terminal) -> Result<Outcome<ContainerJson>> {
    container::run(
        &args.container,
        ContainerProgram::Command(args.command),
        terminal,
    )
    .await
}
