//! Copies files out of an image by running a script in it that prints tar archives.

use std::io;
use std::path::Path;

use bollard::models::{ContainerCreateBody, HostConfig};
use futures::{SinkExt, StreamExt};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Container, Engine, ImageId, OutputChunk};
use crate::host::store::run_blocking;
use crate::model::{Cause, Error, IoContext, Result};

impl Engine {
    /// Runs a script as root and without a network, and unpacks into `folder` the tars that it
    /// prints.
    pub async fn unpack_output(
        &self,
        image: &ImageId,
        script: &str,
        arguments: &[String],
        folder: &Path,
    ) -> Result<()> {
        let body = ContainerCreateBody {
            image: Some(image.to_string()),
            entrypoint: Some(["/bin/sh", "-c", script, "sh"].map(String::from).into()),
            cmd: Some(arguments.to_vec()),
            user: Some("0".into()),
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let container = Container::create(self, body).await?;
        let status = container.status();
        let (_input, mut output) = container.start().await?;

        let (mut sender, receiver) =
            futures::channel::mpsc::channel::<io::Result<bytes::Bytes>>(16);
        let reader = SyncIoBridge::new(StreamReader::new(receiver));
        let destination = folder.to_owned();
        let unpack = run_blocking(move || {
            let mut archive = tar::Archive::new(reader);
            // Read on past the zeros that end each tar, because the script may print several.
            archive.set_ignore_zeros(true);
            archive.unpack(destination)
        });
        let relay = async move {
            let mut stderr = Vec::new();
            while let Some(chunk) = output.next().await {
                match chunk {
                    OutputChunk::Stderr(bytes) => stderr.extend(bytes),
                    OutputChunk::Stdout(bytes) => {
                        // Sending fails only after unpacking has ended, which is checked below.
                        if sender.send(Ok(bytes)).await.is_err() {
                            break;
                        }
                    }
                }
            }
            stderr
        };
        let (unpacked, stderr) = tokio::join!(unpack, relay);
        unpacked.io_context("write", folder)?;
        if status.await? != 0 {
            let fix = "look for a step that removes the toolkit, tar or the shell's basic programs";
            let error = Error::refused(
                Cause::StepFailed,
                "the files cannot be copied out of the image",
                fix,
            );
            return Err(error.with_output(&String::from_utf8_lossy(&stderr)));
        }
        Ok(())
    }
}
