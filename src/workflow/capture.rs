//! Runs the capture script on this machine or in an image.

use std::process::Stdio;

use tokio::process::Command;

use crate::doctor::capture::{Capture, Shell, script};
use crate::host::Context;
use crate::host::docker::{Exec, ImageId};
use crate::model::{Cause, Error, Result};

/// The capture of this machine.
pub async fn machine() -> Result<String> {
    let (program, flags, shell) = match cfg!(windows) {
        true => ("powershell", &["-NoProfile", "-Command"][..], Shell::Powershell),
        false => ("/bin/sh", &["-c"][..], Shell::Sh),
    };
    let mut command = Command::new(program);
    let output = command.args(flags).arg(script(shell)).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|error| {
        Error::external(Cause::ToolUnavailable, format!("cannot run {program}: {error}"), "install it")
    })?;
    whole(String::from_utf8_lossy(&output.stdout).into_owned(), "this machine")
}

/// The capture of an image, which is started without its entrypoint, a network or a GPU.
pub async fn image(context: &Context, image: &ImageId) -> Result<String> {
    let sandbox = context.engine().await?.sandbox(image, None).await?;
    whole(sandbox.run(Exec::script(&script(Shell::Sh), &["image"])).await?.output, "the image")
}

fn whole(text: String, subject: &str) -> Result<String> {
    if Capture::find(&text)?.is_some_and(|capture| capture.is_whole()) {
        return Ok(text);
    }
    let message = format!("the capture of {subject} stopped short");
    Err(Error::external(Cause::ToolUnavailable, message, "check that `sed` and `cat` are on its PATH")
        .with_output(&text))
}
