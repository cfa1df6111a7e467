//! `cudabox why`.

use crate::cli::outcome::Outcome;
use crate::host::Terminal;
use crate::model::{Error, Result};

#[derive(clap::Args)]
pub struct WhyArgs {}

pub async fn run(_: &WhyArgs, _: &Terminal) -> Result<Outcome<()>> {
    Err(Error::input(
        "this command is not written yet",
        "see `cudabox --help`",
    ))
}
