//! `cudabox capture`.

use std::path::PathBuf;

use super::subject::obtain;
use super::{ForceArgs, Outcome};
use crate::doctor::capture::{Shell, script};
use crate::host::{Context, Terminal};
use crate::model::{ImageRef, Result, plain};
use crate::workflow::capture;

#[derive(clap::Args)]
pub struct Args {
    /// Describe this image, in place of this machine
    #[arg(long, value_name = "IMAGE")]
    image: Option<ImageRef>,
    /// Print the script that makes a capture, for someone without cudabox
    #[arg(long, value_name = "SHELL", num_args = 0..=1, default_missing_value = "sh", ignore_case = true)]
    #[arg(conflicts_with = "image")]
    script: Option<ShellArg>,
    /// Write to this file, in place of stdout
    #[arg(long, value_name = "FILE", value_parser = crate::files::typed_path)]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: ForceArgs,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let (key, text) = match (args.script, &args.image) {
        (Some(shell), _) => ("script", script(shell.into())),
        (None, Some(reference)) => {
            let context = Context::new(terminal, false)?;
            ("capture", capture::image(&context, &obtain(&context, reference).await?).await?)
        }
        (None, None) => {
            let _spinner = terminal.spinner("asking this machine's tools");
            ("capture", capture::machine().await?)
        }
    };
    let Some(out) = &args.out else { return Ok(Outcome::text(terminal, key, &text)) };
    args.force.overwrite(&Context::new(terminal, true)?).write(out, &plain(&text))?;
    terminal.status("Wrote", out.display().to_string());
    Ok(Outcome::default().with(key, text).with("path", out.display().to_string()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum ShellArg {
    /// For Linux, WSL and macOS
    Sh,
    /// For Windows
    #[value(alias = "pwsh")]
    Powershell,
}

impl From<ShellArg> for Shell {
    fn from(shell: ShellArg) -> Self {
        match shell {
            ShellArg::Sh => Self::Sh,
            ShellArg::Powershell => Self::Powershell,
        }
    }
}
