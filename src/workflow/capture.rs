//! Runs the capture script on this machine or in an image.
//!
//! A capture is the text report of a system's CUDA setup that cudabox's capture script prints.

use std::process::Stdio;

use tokio::process::Command;

use super::pull::pull_if_missing;
use crate::doctor::capture::{Capture, Shell, script};
use crate::host::Context;
use crate::host::docker::{Exec, ImageId};
use crate::model::{Cause, Error, ImageRef, Result};

/// Returns the capture of this machine.
pub async fn of_machine() -> Result<String> {
    let (program, flags, shell) = if cfg!(windows) {
        (
            "powershell",
            &["-NoProfile", "-Command"][..],
            Shell::Powershell,
        )
    } else {
        ("/bin/sh", &["-c"][..], Shell::Sh)
    };
    tracing::debug!(program, "running the capture script");
    let mut command = Command::new(program);
    command
        .args(flags)
        .arg(script(shell))
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = command.output().await.map_err(|error| {
        Error::external(
            Cause::ToolUnavailable,
            format!("cannot run {program}: {error}"),
            "install it",
        )
    })?;
    require_complete(
        String::from_utf8_lossy(&output.stdout).into_owned(),
        "this machine",
    )
}

/// Returns the capture of a named image, which is pulled if Docker does not have it.
pub async fn of_named_image(context: &Context, reference: &ImageRef) -> Result<String> {
    of_image(context, &pull_if_missing(context, reference).await?).await
}

/// Returns the capture of an image, which is started without its entrypoint, a network or a GPU.
pub(super) async fn of_image(context: &Context, image: &ImageId) -> Result<String> {
    tracing::debug!(%image, "running the capture script");
    let sandbox = context.engine().await?.sandbox(image, None).await?;
    let output = sandbox
        .run(Exec::script(&script(Shell::Sh), &["image"]))
        .await?
        .output;
    require_complete(output, "the image")
}

/// Returns `text`, or an error if the script stopped before its end. `subject` is what was
/// captured, for the error message.
fn require_complete(text: String, subject: &str) -> Result<String> {
    if Capture::find(&text)?.is_some_and(|capture| capture.is_complete()) {
        return Ok(text);
    }
    let message = format!("the capture of {subject} stopped short");
    let error = Error::external(
        Cause::ToolUnavailable,
        message,
        "check that `sed` and `cat` are on its PATH",
    );
    Err(error.with_output(&text))
}
