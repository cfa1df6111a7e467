//! A container in which a layer is made: root runs commands there, and their output may be gigabytes.

use std::io::{self, Read};

use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use bollard::query_parameters::{ResizeExecOptionsBuilder, UploadToContainerOptionsBuilder};
use futures::stream::BoxStream;
use futures::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::container::Input;
use super::sandbox::SHARED_MEMORY;
use super::upload::upload;
use super::{Container, Engine, ImageId, Network, Printed, Sandbox, TarWriter};
use crate::host::store::blocking;
use crate::model::{Cause, Error, Result, Tail};

pub struct BuildContainer<'a> {
    sandbox: Sandbox<'a>,
}

/// Where and how a command runs.
pub struct Setting {
    pub env: Vec<String>,
    pub folder: Option<String>,
    /// Whether a script ends at the first command that fails, as under `sh -e`.
    pub is_strict: bool,
}

impl Setting {
    fn exec(&self, words: &[&str]) -> ExecConfig {
        let cmd = Some(words.iter().map(ToString::to_string).collect());
        ExecConfig { cmd, env: Some(self.env.clone()), working_dir: self.folder.clone(), ..Default::default() }
    }
}

impl Engine {
    /// What is sent to `volume` does not pass through the layered file system, which is slower.
    pub async fn workshop(
        &self,
        image: &ImageId,
        volume: Option<&str>,
        network: Network,
    ) -> Result<BuildContainer<'_>> {
        let network_mode = self.network_mode(network).await;
        let host =
            HostConfig { network_mode: Some(network_mode.into()), shm_size: Some(SHARED_MEMORY), ..Default::default() };
        let body = ContainerCreateBody {
            // Some packages write the host's name into their files.
            hostname: (network_mode != "host").then(|| "localhost".into()),
            user: Some("0:0".into()),
            // NVIDIA's runtime, where it is the engine's default, would add the driver's files.
            env: Some(vec!["NVIDIA_VISIBLE_DEVICES=void".into()]),
            volumes: volume.map(|volume| vec![volume.into()]),
            host_config: Some(host),
            ..Default::default()
        };
        Ok(BuildContainer { sandbox: self.start_waiting(image, body).await? })
    }
}

impl<'a> BuildContainer<'a> {
    /// The engine then removes it by itself, which takes seconds. Dropping the result waits for that.
    pub fn dismiss(self) -> Container<'a> {
        self.sandbox.container
    }

    pub async fn send(
        &self,
        folder: &str,
        write: impl FnOnce(&mut TarWriter) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let container = &self.sandbox.container;
        let options = UploadToContainerOptionsBuilder::new().path(folder).build();
        let send = async |body| {
            let body = bollard::body_try_stream(body);
            let sent = container.engine.docker.upload_to_container(&container.id, Some(options), body).await;
            sent.map_err(|error| container.engine.fault("copy files into the container", &error))
        };
        upload(write, send).await
    }

    /// The exit status of a shell script. `print` gets its output, in whole lines unless they are very long.
    pub async fn run(&self, script: &str, setting: &Setting, mut print: impl FnMut(&[u8])) -> Result<i64> {
        const LONGEST_LINE: usize = 1 << 20;
        let options = if setting.is_strict { "-ec" } else { "-c" };
        // Some engines pass on their own umask.
        let words = ["/bin/sh", "-c", r#"umask 022; exec /bin/sh "$1" -- "$0" 2>&1"#, script, options];
        let (id, _open, mut output) = self.sandbox.begin(setting.exec(&words)).await?;
        let mut pending = Vec::new();
        while let Some(Printed::Stdout(bytes) | Printed::Stderr(bytes)) = output.next().await {
            pending.extend(&bytes);
            let rest = bytes.iter().rev().position(|byte| b"\r\n".contains(byte));
            if let Some(rest) = rest.or((pending.len() > LONGEST_LINE).then_some(0)) {
                print(pending.drain(..pending.len() - rest).as_slice());
            }
        }
        print(&pending);
        self.sandbox.status(&id).await
    }

    /// Starts a shell for a person, on a terminal of `size` if they have one.
    pub async fn shell(
        &self,
        setting: &Setting,
        size: Option<(u16, u16)>,
    ) -> Result<(Input, BoxStream<'static, Printed>)> {
        let shell = setting.exec(&["/bin/sh", "-c", r#"umask 022; exec "$(command -v bash || echo sh)""#]);
        let config = ExecConfig { attach_stdin: Some(true), tty: Some(size.is_some()), ..shell };
        let (id, input, output) = self.sandbox.begin(config).await?;
        if let Some((columns, rows)) = size {
            let options = ResizeExecOptionsBuilder::new().w(columns.into()).h(rows.into()).build();
            self.sandbox.container.engine.docker.resize_exec(&id, options).await.ok();
        }
        Ok((input, output))
    }

    /// Feeds `input` to a pipeline of cudabox's own, and gives its stdout to `read` as it comes.
    pub async fn pipe<T: Send + 'static>(
        &self,
        input: Vec<u8>,
        pipeline: &str,
        read: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // Counted, since not every way to an engine can close one direction alone.
        let script = format!("cd / && head -c {} | {{ {pipeline}; }}", input.len());
        let config = ExecConfig {
            cmd: Some(vec!["/bin/sh".into(), "-c".into(), script]),
            env: Some(vec!["LC_ALL=C".into(), "PATH=/usr/bin:/bin".into()]),
            attach_stdin: Some(true),
            ..Default::default()
        };
        let (id, mut stdin, mut output) = self.sandbox.begin(config).await?;
        let (mut sender, receiver) = futures::channel::mpsc::channel::<io::Result<bytes::Bytes>>(16);
        let mut reader = SyncIoBridge::new(StreamReader::new(receiver));
        let relay = async move {
            let mut complaint = Tail::default();
            while let Some(piece) = output.next().await {
                match piece {
                    // The reader may have all that it wants.
                    Printed::Stdout(bytes) => drop(sender.send(Ok(bytes)).await),
                    Printed::Stderr(bytes) => complaint.push(&bytes),
                }
            }
            complaint.text()
        };
        let feed = async { stdin.write_all(&input).await.and(stdin.flush().await) };
        let (_, complaint, result) = tokio::join!(feed, relay, blocking(move || read(&mut reader)));
        if self.sandbox.status(&id).await? != 0 {
            let fix = "the image needs the find, tar and coreutils of its distro; otherwise see the engine's log";
            return Err(
                Error::external(Cause::Docker, "cannot read the container's files", fix).with_output(&complaint)
            );
        }
        result
    }
}
