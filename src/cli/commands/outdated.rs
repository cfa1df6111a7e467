//! `cudabox outdated`.

use crate::cli::outcome::Outcome;
use crate::host::Terminal;
use crate::model::{Error, Result};

#[derive(clap::Args)]
pub struct OutdatedArgs {}

pub async fn run(_: &OutdatedArgs, _: &Terminal) -> Result<Outcome<()>> {
    Err(Error::input(
        "this command is not written yet",
        "see `cudabox --help`",
    ))
}
