//! `cudabox shell` opens an interactive shell in an image.

use crate::cli::container::{self, ContainerFlags, ContainerJson};
use crate::cli::outcome::Outcome;
use crate::host::Terminal;
use crate::host::interactive::ContainerProgram;
use crate::model::Result;

#[derive(clap::Args)]
pub struct ShellArgs {
    #[command(flatten)]
    container: ContainerFlags,
}

pub async fn run(args: &ShellArgs, terminal: &Terminal) -> Result<Outcome<ContainerJson>> {
    container::run(&args.container, ContainerProgram::Shell, terminal).await
}
