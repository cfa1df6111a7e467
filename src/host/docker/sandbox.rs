//! A container that only waits, in which commands are run one by one or side by side.

use std::time::Duration;

use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use futures::StreamExt;
use futures::stream::BoxStream;

use super::container::{Container, Input, Printed, printed};
use super::{Attachment, Engine, GREETING_PATIENCE, ImageId};
use crate::model::{Error, Result};

/// Of a command that prints more, the end is kept.
const MAX_OUTPUT: usize = 2 << 20;
/// NCCL and torch's data loaders overrun Docker's 64 MiB. Only what is used takes memory.
pub(super) const SHARED_MEMORY: i64 = 8 << 30;

pub struct Sandbox<'a> {
    pub container: Container<'a>,
    /// The container ends when this closes, so not even `kill -9` leaves it behind.
    _lifeline: Input,
}

#[derive(Clone)]
pub struct Exec {
    words: Vec<String>,
    env: Vec<String>,
    limit: Duration,
    as_root: bool,
}

impl Exec {
    pub fn new(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let words = words.into_iter().map(Into::into).collect();
        Self { words, env: Vec::new(), limit: Duration::from_secs(300), as_root: false }
    }

    /// `arguments` are the script's `$1`, `$2` and so on, so they need no quoting.
    pub fn script(text: &str, arguments: &[&str]) -> Self {
        Self::new(["sh", "-c", text, "sh"]).args(arguments.iter().copied())
    }

    pub fn args(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.words.extend(words.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push(format!("{name}={value}"));
        self
    }

    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub(super) fn by_root(self) -> Self {
        Self { as_root: true, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(i64),
    TimedOut(Duration),
}

#[derive(Clone, Debug)]
pub struct Ran {
    pub ending: Ending,
    /// stdout and stderr together.
    pub output: String,
}

impl Ran {
    pub fn succeeded(&self) -> bool {
        self.ending == Ending::Exited(0)
    }
}

impl Engine {
    /// Starts the image without its entrypoint and without a network.
    pub async fn sandbox(&self, image: &ImageId, gpu: Option<&Attachment>) -> Result<Sandbox<'_>> {
        let mut host =
            HostConfig { network_mode: Some("none".into()), shm_size: Some(SHARED_MEMORY), ..Default::default() };
        gpu.inspect(|gpu| gpu.apply(&mut host));
        self.start_waiting(image, ContainerCreateBody { host_config: Some(host), ..Default::default() }).await
    }

    pub(super) async fn start_waiting(&self, image: &ImageId, rest: ContainerCreateBody) -> Result<Sandbox<'_>> {
        let body = ContainerCreateBody {
            image: Some(image.to_string()),
            entrypoint: Some(vec!["/bin/sh".into()]),
            cmd: Some(vec!["-c".into(), "echo started; read -r _".into()]),
            ..rest
        };
        let container = Container::create(self, body).await?;
        let (input, mut output) = container.start().await?;
        let mut complaint = Vec::new();
        loop {
            // A busy engine can lose the greeting. A shell that did not start would have ended the stream.
            match tokio::time::timeout(GREETING_PATIENCE, output.next()).await {
                Ok(Some(Printed::Stdout(_))) | Err(_) => return Ok(Sandbox { container, _lifeline: input }),
                Ok(Some(Printed::Stderr(bytes))) => complaint.extend(bytes),
                Ok(None) => break,
            }
        }
        let fix = "the image needs a working /bin/sh, built for this machine's processor";
        Err(Error::input("the image's shell does not start", fix).with_output(&String::from_utf8_lossy(&complaint)))
    }
}

impl Sandbox<'_> {
    /// A command that overruns its limit is killed, with everything that it started.
    pub async fn run(&self, exec: Exec) -> Result<Ran> {
        let (ran, process) = self.run_until_limit(exec).await?;
        if matches!(ran.ending, Ending::TimedOut(_)) {
            // The runtime makes each command the leader of a process group.
            let kill = Exec::script(r#"kill -9 "-$1""#, &[process.trim()]).limit(Duration::from_secs(10));
            self.run_until_limit(kill).await?;
        }
        Ok(ran)
    }

    /// Starts a command, and gives its id, its stdin and what it prints.
    pub(super) async fn begin(&self, mut config: ExecConfig) -> Result<(String, Input, BoxStream<'static, Printed>)> {
        let docker = &self.container.engine.docker;
        (config.attach_stdout, config.attach_stderr) = (Some(true), Some(true));
        let tty = config.tty == Some(true);
        let id = docker.create_exec(&self.container.id, config).await.map_err(|error| self.fault(&error))?.id;
        let options = StartExecOptions { output_capacity: Some(1 << 18), tty, ..Default::default() };
        match docker.start_exec(&id, Some(options)).await.map_err(|error| self.fault(&error))? {
            StartExecResults::Attached { output, input } => Ok((id, input, printed(output).boxed())),
            StartExecResults::Detached => unreachable!("it was not asked to detach"),
        }
    }

    /// A command can close its output and carry on.
    pub(super) async fn status(&self, id: &str) -> Result<i64> {
        loop {
            let state = self.container.engine.docker.inspect_exec(id).await.map_err(|error| self.fault(&error))?;
            match state.exit_code {
                Some(code) if state.running != Some(true) => return Ok(code),
                _ => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    fn fault(&self, error: &bollard::errors::Error) -> Error {
        self.container.engine.fault("run a command in the container", error)
    }

    async fn run_until_limit(&self, exec: Exec) -> Result<(Ran, String)> {
        // stderr carries only the process id.
        let wrapper = ["/bin/sh", "-c", r#"echo $$ >&2; exec "$@" 2>&1"#, "sh"].map(String::from);
        let config = ExecConfig {
            cmd: Some(wrapper.into_iter().chain(exec.words).collect()),
            env: Some(exec.env),
            user: exec.as_root.then(|| "0".into()),
            ..Default::default()
        };
        let (id, _open, mut output) = self.begin(config).await?;
        let (mut text, mut process) = (Vec::new(), Vec::new());
        let finish = async {
            while let Some(piece) = output.next().await {
                match piece {
                    Printed::Stderr(bytes) => process.extend(bytes),
                    Printed::Stdout(bytes) => text.extend(bytes),
                }
                if text.len() > 2 * MAX_OUTPUT {
                    text.drain(..text.len() - MAX_OUTPUT);
                }
            }
            self.status(&id).await
        };
        let ending = match tokio::time::timeout(exec.limit, finish).await {
            Ok(code) => Ending::Exited(code?),
            Err(_) => Ending::TimedOut(exec.limit),
        };
        let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok((Ran { ending, output: lossy(&text) }, lossy(&process)))
    }
}
