//! Runs the commands that build an image layer, in a container that stays alive between them. The
//! commands run as root, and their output is streamed because it may be gigabytes.

use std::io::{self, Read};

use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use bollard::query_parameters::{ResizeExecOptionsBuilder, UploadToContainerOptionsBuilder};
use futures::stream::BoxStream;
use futures::{SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::container::ContainerStdin;
use super::sandbox::SHARED_MEMORY_BYTES;
use super::upload::upload;
use super::{Container, Engine, ImageId, NetworkAccess, OutputChunk, Sandbox, TarWriter};
use crate::host::machine;
use crate::host::store::run_blocking;
use crate::model::certificates::TRUST_SCRIPT;
use crate::model::shell::shell;
use crate::model::{Cause, Error, ImageRef, LogError, OutputTail, Result};

/// The capabilities that Docker gives a container, and that Podman may not. `su` needs the first.
const DOCKER_ONLY_CAPABILITIES: [&str; 4] = ["AUDIT_WRITE", "MKNOD", "NET_RAW", "SYS_CHROOT"];
/// The variables that Podman sets in a container, and that Docker does not.
const PODMAN_VARIABLES: [&str; 2] = ["container", "TERM"];

/// A running container in which a layer is built.
pub struct BuildContainer<'a> {
    sandbox: Sandbox<'a>,
}

/// The environment in which a command runs in a [`BuildContainer`].
pub struct ExecOptions {
    /// The variables, each as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The working directory. `None` uses the image's.
    pub folder: Option<String>,
    /// Whether a script ends at the first command that fails, as under `sh -e`.
    pub is_strict: bool,
    /// Whether a script's requests to sync files to disk are ignored (see `skip_syncs.pl`). Its
    /// setuid programs then gain no rights, so this does not suit the user's own commands.
    pub skips_syncs: bool,
}

impl ExecOptions {
    fn exec_config(&self, command: &[&str]) -> ExecConfig {
        let cmd = Some(command.iter().map(ToString::to_string).collect());
        ExecConfig {
            cmd,
            env: Some(self.env.clone()),
            working_dir: self.folder.clone(),
            ..Default::default()
        }
    }
}

impl Engine {
    /// Starts a build container. `volume` is a path at which to mount an anonymous volume, which is
    /// faster to write to than the overlay file system.
    pub async fn start_build_container(
        &self,
        image: &ImageId,
        volume: Option<&str>,
        network: NetworkAccess,
    ) -> Result<BuildContainer<'_>> {
        let network_mode = self.network_mode(network).await;
        let mut host = HostConfig {
            network_mode: Some(network_mode.into()),
            shm_size: Some(SHARED_MEMORY_BYTES),
            ..Default::default()
        };
        let mut user = Some("0:0".into());
        if self.is_podman() {
            host.cap_add = Some(DOCKER_ONLY_CAPABILITIES.map(String::from).into());
            // Podman adds a user that it is asked for to `/etc/passwd` and `/etc/group`, which a
            // base that is being bootstrapped must create itself. Root is the default anyway.
            let name = ImageRef::new_unchecked(image.to_string());
            let image_user = self.require_image(&name).await?.config.user;
            if image_user.is_none_or(|name| name.is_empty()) {
                user = None;
            }
        }
        let body = ContainerCreateBody {
            // Some packages write the hostname into their files, so the container gets a fixed one.
            hostname: (network_mode != "host").then(|| "localhost".into()),
            user,
            // `void` turns NVIDIA's runtime off. If that runtime is Docker's default, it would
            // otherwise add the driver's files to the layer.
            env: Some(vec!["NVIDIA_VISIBLE_DEVICES=void".into()]),
            volumes: volume.map(|volume| vec![volume.into()]),
            host_config: Some(host),
            ..Default::default()
        };
        Ok(BuildContainer {
            sandbox: self.start_idle(image, body).await?,
        })
    }
}

impl<'a> BuildContainer<'a> {
    /// Stops the container by closing its stdin. Docker then takes seconds to remove the container,
    /// and dropping the returned value waits for the removal.
    pub fn begin_removal(self) -> Container<'a> {
        self.sandbox.container
    }

    /// Unpacks the tar that `write` produces into `folder`.
    pub async fn upload_tar(
        &self,
        folder: &str,
        write: impl FnOnce(&mut TarWriter) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let container = &self.sandbox.container;
        let options = UploadToContainerOptionsBuilder::new().path(folder).build();
        let send = async |body| {
            let body = bollard::body_try_stream(body);
            let sent = container
                .engine
                .docker
                .upload_to_container(&container.id, Some(options), body)
                .await;
            sent.map_err(|error| {
                container
                    .engine
                    .api_error("copy files into the container", &error)
            })
        };
        upload(write, send).await
    }

    /// Makes later scripts and shells trust this machine's certificate authorities.
    pub async fn trust_machine_certificates(&self) -> Result<()> {
        let save = shell!(
            "commands.sh",
            save_trust_script,
            trust_script = TRUST_SCRIPT
        );
        self.pipe(machine::trust_script().into(), &save.text(), |_| Ok(()))
            .await
    }

    /// Runs a shell script and returns its exit status. `print` receives the output in whole lines,
    /// unless a line is very long.
    pub async fn run(
        &self,
        script: &str,
        exec_options: &ExecOptions,
        mut print: impl FnMut(&[u8]),
    ) -> Result<i64> {
        const MAX_LINE_BYTES: usize = 1 << 20;
        let shell_flags = if exec_options.is_strict { "-ec" } else { "-c" };
        let is_unset = |name: &&str| {
            let mut lines = exec_options.env.iter();
            !lines.any(|line| line.split('=').next() == Some(name))
        };
        let unset = Vec::from_iter(PODMAN_VARIABLES.into_iter().filter(is_unset)).join(" ");
        let wrapper = shell!(
            "commands.sh",
            run_build_command,
            unset = unset,
            trust_script = TRUST_SCRIPT
        )
        .text();
        let without_syncs = shell!("commands.sh", run_without_syncs).text();
        // The word after each script becomes its `$0`.
        let mut command = vec!["/bin/sh", "-c", &wrapper, "sh"];
        if exec_options.skips_syncs {
            let program = include_str!("skip_syncs.pl");
            command.extend(["/bin/sh", "-c", &without_syncs, program]);
        }
        command.extend(["/bin/sh", shell_flags, "--", script]);
        let (exec_id, _stdin, mut output) = self
            .sandbox
            .start_exec(exec_options.exec_config(&command))
            .await?;
        let mut pending = Vec::new();
        while let Some(OutputChunk::Stdout(bytes) | OutputChunk::Stderr(bytes)) =
            output.next().await
        {
            pending.extend(&bytes);
            // Print up to the last line ending, and keep the rest for the next chunk.
            let unfinished_line_length = bytes.iter().rev().position(|byte| b"\r\n".contains(byte));
            if let Some(unfinished_line_length) =
                unfinished_line_length.or((pending.len() > MAX_LINE_BYTES).then_some(0))
            {
                print(
                    pending
                        .drain(..pending.len() - unfinished_line_length)
                        .as_slice(),
                );
            }
        }
        print(&pending);
        self.sandbox.status(&exec_id).await
    }

    /// Starts an interactive shell. `size` is the columns and rows of its TTY, or `None` for no
    /// TTY.
    pub async fn shell(
        &self,
        exec_options: &ExecOptions,
        size: Option<(u16, u16)>,
    ) -> Result<(ContainerStdin, BoxStream<'static, OutputChunk>)> {
        let shell = exec_options.exec_config(&[
            "/bin/sh",
            "-c",
            &shell!("commands.sh", exec_build_shell, trust_script = TRUST_SCRIPT).text(),
        ]);
        let config = ExecConfig {
            attach_stdin: Some(true),
            tty: Some(size.is_some()),
            ..shell
        };
        let (exec_id, input, output) = self.sandbox.start_exec(config).await?;
        if let Some((columns, rows)) = size {
            let options = ResizeExecOptionsBuilder::new()
                .w(columns.into())
                .h(rows.into())
                .build();
            self.sandbox
                .container
                .engine
                .docker
                .resize_exec(&exec_id, options)
                .await
                .log_error("resize the shell's TTY");
        }
        Ok((input, output))
    }

    /// Feeds `input` to one of cudabox's own shell pipelines, and streams its stdout to `read`.
    pub async fn pipe<T: Send + 'static>(
        &self,
        input: Vec<u8>,
        pipeline: &str,
        read: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let script = shell!(
            "commands.sh",
            feed_pipeline,
            length = input.len(),
            pipeline = pipeline
        )
        .text();
        let config = ExecConfig {
            cmd: Some(vec!["/bin/sh".into(), "-c".into(), script]),
            env: Some(vec!["LC_ALL=C".into(), "PATH=/usr/bin:/bin".into()]),
            attach_stdin: Some(true),
            ..Default::default()
        };
        let (exec_id, mut stdin, mut output) = self.sandbox.start_exec(config).await?;
        let (mut sender, receiver) =
            futures::channel::mpsc::channel::<io::Result<bytes::Bytes>>(16);
        let mut reader = SyncIoBridge::new(StreamReader::new(receiver));
        let relay = async move {
            let mut stderr = OutputTail::default();
            let mut is_reader_open = true;
            while let Some(chunk) = output.next().await {
                match chunk {
                    // The reader may stop early. The rest of the output must still be drained.
                    OutputChunk::Stdout(bytes) => {
                        if is_reader_open {
                            is_reader_open = sender.send(Ok(bytes)).await.is_ok();
                        }
                    }
                    OutputChunk::Stderr(bytes) => stderr.push(&bytes),
                }
            }
            stderr.text()
        };
        let feed = async { stdin.write_all(&input).await.and(stdin.flush().await) };
        let (write_result, stderr, result) =
            tokio::join!(feed, relay, run_blocking(move || read(&mut reader)));
        write_result.log_error("write the pipeline's input");
        if self.sandbox.status(&exec_id).await? != 0 {
            let fix = "the image needs the find, tar and coreutils of its distro; otherwise see \
                 the Docker daemon's log";
            return Err(
                Error::external(Cause::Docker, "cannot read the container's files", fix)
                    .with_output(&stderr),
            );
        }
        result
    }
}
