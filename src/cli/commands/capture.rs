//! `cudabox capture` describes this machine or an image, or prints the script that does so.
//!
//! A capture is the text report of a system's CUDA setup that cudabox's capture script prints.

use std::path::PathBuf;

use serde::Serialize;

use crate::cli::args::ForceFlag;
use crate::cli::outcome::Outcome;
use crate::doctor::capture::{Shell, script};
use crate::files::expand_home;
use crate::host::overwrite::OverwriteGuard;
use crate::host::{Context, Terminal};
use crate::model::{ImageRef, Result, strip_control_codes};
use crate::workflow::capture;

#[derive(clap::Args)]
pub struct CaptureArgs {
    /// Describe this image instead of this machine
    #[arg(long, value_name = "IMAGE")]
    image: Option<ImageRef>,
    /// Print the script that makes a capture, to send to someone who does not have cudabox
    #[arg(long, value_name = "SHELL", num_args = 0..=1, default_missing_value = "sh")]
    #[arg(ignore_case = true, conflicts_with = "image")]
    script: Option<ScriptShell>,
    /// Write to this file instead of stdout
    #[arg(long, value_name = "FILE", value_parser = expand_home)]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: ForceFlag,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ScriptShell {
    /// For Linux, WSL and macOS
    Sh,
    /// For Windows
    #[value(alias = "pwsh")]
    Powershell,
}

#[derive(Serialize)]
pub struct CaptureJson {
    #[serde(skip_serializing_if = "Option::is_none")]
    script: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    capture: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
}

pub async fn run(args: &CaptureArgs, terminal: &Terminal) -> Result<Outcome<CaptureJson>> {
    let text = match (args.script, &args.image) {
        (Some(ScriptShell::Sh), _) => script(Shell::Sh),
        (Some(ScriptShell::Powershell), _) => script(Shell::Powershell),
        (None, Some(reference)) => {
            // `false` is `offline`: the network may be used.
            capture::of_named_image(&Context::new(terminal, false)?, reference).await?
        }
        (None, None) => {
            let _spinner = terminal.spinner("examining this machine");
            capture::of_machine().await?
        }
    };
    if let Some(out) = &args.out {
        // `true` selects offline mode. Only the cache is needed, for its record of written files.
        let context = Context::new(terminal, true)?;
        OverwriteGuard {
            store: &context.store,
            force: args.force.is_set,
        }
        .write(out, &strip_control_codes(&text))?;
        terminal.status("Wrote", out.display().to_string());
    } else {
        terminal.print_result(&text);
    }

    let path = args.out.as_ref().map(|out| out.display().to_string());
    Ok(Outcome::success(if args.script.is_some() {
        CaptureJson {
            script: Some(text),
            capture: None,
            path,
        }
    } else {
        CaptureJson {
            script: None,
            capture: Some(text),
            path,
        }
    }))
}
