//! Finds the text that `cudabox doctor` diagnoses.
//!
//! A capture is the text report of a system's CUDA setup that cudabox's capture script prints.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::capture;
use crate::doctor::observe::ReportText;
use crate::host::Terminal;
use crate::host::store::run_blocking;
use crate::model::Result;

/// Reads `file`. Without a file, it reads what is piped in, or else captures this machine.
pub async fn read_input(file: Option<&Path>, terminal: &Terminal) -> Result<ReportText> {
    if let Some(file) = file {
        return read_text(file.to_owned()).await;
    }
    if !std::io::stdin().is_terminal() {
        let piped = read_text("-".into()).await?;
        // Scripts and services often run a command with an empty stdin, which does not count as
        // input.
        if !piped.text.is_empty() {
            return Ok(piped);
        }
    }
    terminal.status("Examining", "this machine");
    Ok(ReportText {
        name: "this machine".into(),
        text: capture::of_machine().await?,
        overflowed: false,
    })
}

/// Reads a file or stdin on another thread, so that Ctrl-C can end a wait for input.
pub(super) async fn read_text(path: PathBuf) -> Result<ReportText> {
    run_blocking(move || ReportText::load(&path)).await
}
