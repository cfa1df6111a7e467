//! Starts an idle container and runs commands in it, as `docker exec` does.

use std::time::Duration;

use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use futures::StreamExt;
use futures::stream::BoxStream;
use tracing::debug;

use super::container::{Container, ContainerStdin, OutputChunk, output_chunks};
use super::{Engine, GpuAttachment, HANDSHAKE_TIMEOUT, ImageId};
use crate::model::shell::shell;
use crate::model::{Error, Result};

/// The number of bytes to keep from the end of a command's output.
const MAX_OUTPUT_BYTES: usize = 2 << 20;
/// The size of `/dev/shm`. NCCL and torch's data loaders need more than Docker's 64 MiB, and only
/// the part in use takes memory.
pub(super) const SHARED_MEMORY_BYTES: i64 = 8 << 30;

/// An idle container in which commands can run, several at once if needed.
pub struct Sandbox<'a> {
    pub container: Container<'a>,
    /// Keeps the container's stdin open. The container ends when its stdin closes, so it does not
    /// outlive cudabox even after `kill -9`.
    _stdin: ContainerStdin,
}

/// A command to run in a [`Sandbox`].
#[derive(Clone)]
pub struct Exec {
    command: Vec<String>,
    env: Vec<String>,
    timeout: Duration,
    as_root: bool,
}

impl Exec {
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let command = command.into_iter().map(Into::into).collect();
        Self {
            command,
            env: Vec::new(),
            timeout: Duration::from_secs(300),
            as_root: false,
        }
    }

    /// Creates a command that runs a shell script. `arguments` become `$1`, `$2` and so on, so they
    /// need no quoting.
    pub fn script(text: &str, arguments: &[&str]) -> Self {
        // The second `sh` becomes `$0`.
        Self::new(["sh", "-c", text, "sh"]).args(arguments.iter().copied())
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.command.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push(format!("{name}={value}"));
        self
    }

    /// Sets how long the command may run.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(super) fn run_as_root(self) -> Self {
        Self {
            as_root: true,
            ..self
        }
    }
}

/// How a command in a sandbox ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecStatus {
    Exited(i64),
    TimedOut(Duration),
}

/// The result of a command in a sandbox.
#[derive(Clone, Debug)]
pub struct ExecOutput {
    pub status: ExecStatus,
    /// The command's stdout and stderr, interleaved.
    pub output: String,
}

impl ExecOutput {
    pub fn succeeded(&self) -> bool {
        self.status == ExecStatus::Exited(0)
    }
}

impl Engine {
    /// Starts the image without its entrypoint and without a network.
    pub async fn sandbox(
        &self,
        image: &ImageId,
        gpu: Option<&GpuAttachment>,
    ) -> Result<Sandbox<'_>> {
        let host = HostConfig {
            network_mode: Some("none".into()),
            shm_size: Some(SHARED_MEMORY_BYTES),
            ..Default::default()
        };
        let mut body = ContainerCreateBody {
            host_config: Some(host),
            ..Default::default()
        };
        if let Some(gpu) = gpu {
            gpu.apply(&mut body);
        }
        self.start_idle(image, body).await
    }

    /// Starts a container whose only process is a shell that waits for its stdin to close.
    pub(super) async fn start_idle(
        &self,
        image: &ImageId,
        config: ContainerCreateBody,
    ) -> Result<Sandbox<'_>> {
        let body = ContainerCreateBody {
            image: Some(image.to_string()),
            entrypoint: Some(vec!["/bin/sh".into()]),
            cmd: Some(vec![
                "-c".into(),
                shell!("commands.sh", wait_for_stdin).text(),
            ]),
            ..config
        };
        let container = Container::create(self, body).await?;
        let (input, mut output) = container.start().await?;
        // The shell prints one line on stdout as soon as it has started.
        let mut stderr = Vec::new();
        loop {
            match tokio::time::timeout(HANDSHAKE_TIMEOUT, output.next()).await {
                Ok(Some(OutputChunk::Stdout(_))) => {
                    return Ok(Sandbox {
                        container,
                        _stdin: input,
                    });
                }
                Err(_) => {
                    // A busy daemon can lose the first line. If the shell had not started, the
                    // stream would have ended.
                    debug!("the container printed nothing, and is assumed to have started");
                    return Ok(Sandbox {
                        container,
                        _stdin: input,
                    });
                }
                Ok(Some(OutputChunk::Stderr(bytes))) => stderr.extend(bytes),
                Ok(None) => break,
            }
        }
        let fix = "the image needs a working /bin/sh, built for this machine's processor";
        Err(Error::input("the image's shell does not start", fix)
            .with_output(&String::from_utf8_lossy(&stderr)))
    }
}

impl Sandbox<'_> {
    /// Runs a command. If it times out, it is killed with everything that it started.
    pub async fn run(&self, exec: Exec) -> Result<ExecOutput> {
        let (result, pid) = self.run_until_timeout(exec).await?;
        if matches!(result.status, ExecStatus::TimedOut(_)) {
            let script = shell!("commands.sh", kill_process_group).text();
            let kill = Exec::script(&script, &[pid.trim()]).timeout(Duration::from_secs(10));
            self.run_until_timeout(kill).await?;
        }
        Ok(result)
    }

    /// Starts a command, and returns its exec id, its stdin and its output.
    pub(super) async fn start_exec(
        &self,
        mut config: ExecConfig,
    ) -> Result<(String, ContainerStdin, BoxStream<'static, OutputChunk>)> {
        let docker = &self.container.engine.docker;
        config.attach_stdout = Some(true);
        config.attach_stderr = Some(true);
        let tty = config.tty == Some(true);
        let id = docker
            .create_exec(&self.container.id, config)
            .await
            .map_err(|error| self.api_error(&error))?
            .id;
        let options = StartExecOptions {
            output_capacity: Some(1 << 18),
            tty,
            ..Default::default()
        };
        match docker
            .start_exec(&id, Some(options))
            .await
            .map_err(|error| self.api_error(&error))?
        {
            StartExecResults::Attached { output, input } => {
                Ok((id, input, output_chunks(output).boxed()))
            }
            StartExecResults::Detached => unreachable!("it was not asked to detach"),
        }
    }

    /// Waits for a command's exit status. It polls, because a command can close its output and keep
    /// running.
    pub(super) async fn status(&self, id: &str) -> Result<i64> {
        loop {
            let state = self
                .container
                .engine
                .docker
                .inspect_exec(id)
                .await
                .map_err(|error| self.api_error(&error))?;
            match state.exit_code {
                Some(code) if state.running != Some(true) => {
                    debug!(id, code, "a command in the container exited");
                    return Ok(code);
                }
                _ => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    fn api_error(&self, error: &bollard::errors::Error) -> Error {
        self.container
            .engine
            .api_error("run a command in the container", error)
    }

    /// Runs a command until it ends or times out, and returns its result and its process id.
    async fn run_until_timeout(&self, exec: Exec) -> Result<(ExecOutput, String)> {
        let script = shell!("commands.sh", exec_and_report_pid).text();
        let wrapper = ["/bin/sh", "-c", &script, "sh"].map(String::from);
        let config = ExecConfig {
            cmd: Some(wrapper.into_iter().chain(exec.command).collect()),
            env: Some(exec.env),
            user: exec.as_root.then(|| "0".into()),
            ..Default::default()
        };
        let (id, _stdin, mut output) = self.start_exec(config).await?;
        // The wrapper prints the process id on stderr, and sends all of the command's output to
        // stdout.
        let mut text = Vec::new();
        let mut pid = Vec::new();
        let finish = async {
            while let Some(chunk) = output.next().await {
                match chunk {
                    OutputChunk::Stderr(bytes) => pid.extend(bytes),
                    OutputChunk::Stdout(bytes) => text.extend(bytes),
                }
                if text.len() > 2 * MAX_OUTPUT_BYTES {
                    text.drain(..text.len() - MAX_OUTPUT_BYTES);
                }
            }
            self.status(&id).await
        };
        let status = match tokio::time::timeout(exec.timeout, finish).await {
            Ok(code) => ExecStatus::Exited(code?),
            Err(_) => {
                debug!(
                    id,
                    "a command in the container timed out after {:?}", exec.timeout
                );
                ExecStatus::TimedOut(exec.timeout)
            }
        };
        let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok((
            ExecOutput {
                status,
                output: lossy(&text),
            },
            lossy(&pid),
        ))
    }
}
