//! Runs a command in an image with the current folder, the calling user and this terminal.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::str::FromStr;

use futures::stream::{LocalBoxStream, StreamExt};
use tokio::io::AsyncWriteExt;

use super::docker::{
    AttachMethod, BuildContainer, CallingUser, Container, ContainerFile, ContainerStdin,
    ExecOptions, GpuAttachment, GpuSelection, ImageId, LaunchOptions, OutputChunk, Ports, Volume,
};
use super::{Context, Terminal};
use crate::model::shell::shell;
use crate::model::{Cause, Error, Finding, IoContext, LogError, Result, last_lines};

const WORKDIR: &str = "/workspace";
const CONTAINER_HOME: &str = "/home/cudabox";
const CONTAINER_USER: &str = "cudabox";
/// The exit status that a shell reports for a program killed by `SIGPIPE`.
const BROKEN_PIPE_STATUS: u8 = 141;

/// What to run in the container.
pub enum ContainerProgram {
    /// Arguments for the image's entrypoint. An empty list runs the image's default command.
    Command(Vec<String>),
    /// A command that bypasses the entrypoint, as the checks of `cudabox verify` do.
    Direct(Vec<String>),
    /// An interactive shell: bash if the image has it, and otherwise sh.
    Shell,
}

// The flags that `cudabox run` and `cudabox shell` share. This is not a doc comment, because clap
// would print one in the help of both commands.
#[derive(clap::Args)]
pub struct ContainerArgs {
    /// The GPUs to attach: all, none, a number, or device=0,1 [default: all available]
    #[arg(long, value_name = "GPUS")]
    gpus: Option<GpuSelection>,
    /// Attach the GPU with this method only
    #[arg(long, value_name = "METHOD", ignore_case = true)]
    gpu_via: Option<AttachMethod>,
    /// Set an environment variable, or pass one on from this shell
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<EnvArgument>,
    /// Mount a folder or a volume
    #[arg(short, long, value_name = "SOURCE:TARGET[:ro]")]
    volume: Vec<Volume>,
    /// Publish a port, on loopback unless an address such as 0.0.0.0 is given
    #[arg(short, long, value_name = "[ADDRESS:]HOST:CONTAINER")]
    publish: Vec<Ports>,
    /// Add a Linux capability, such as SYS_ADMIN for profilers
    #[arg(long, value_name = "NAME")]
    cap_add: Vec<String>,
    /// Run as root instead of the calling user
    #[arg(long)]
    root: bool,
}

/// An `--env` argument as `NAME=VALUE`. It is `None` for a bare `NAME` that is not set here.
#[derive(Clone)]
struct EnvArgument(Option<String>);

impl FromStr for EnvArgument {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let name = text.split('=').next().unwrap_or_default();
        if name.is_empty() || name.contains(char::is_whitespace) {
            return Err("write NAME=VALUE or NAME, with no space in the name");
        }
        if name != text {
            return Ok(Self(Some(text.into())));
        }
        Ok(Self(
            std::env::var(name)
                .ok()
                .map(|value| format!("{name}={value}")),
        ))
    }
}

/// Creates the container that [`run_attached`] then starts.
pub async fn create_container<'a>(
    context: &'a Context,
    image: &ImageId,
    program: ContainerProgram,
    options: &ContainerArgs,
) -> Result<Container<'a>> {
    let engine = context.engine().await?;
    context.store.mark_image_used(&image.to_string());
    let host_info = engine.host_info().await?;
    let gpu = find_gpu_attachment(context, image, options).await?;
    // `None` runs the container as root. Under rootless Docker, root already is the calling user.
    let user = calling_user().filter(|user| user.uid != 0 && !host_info.rootless && !options.root);

    let mut env = Vec::new();
    if user.is_some() {
        env.push(format!("HOME={CONTAINER_HOME}"));
        env.push(format!("USER={CONTAINER_USER}"));
    }
    if options.gpus == Some(GpuSelection::Count(0)) {
        // `void` turns NVIDIA's runtime off. If that runtime is Docker's default, it would
        // otherwise attach the GPUs that the image's own `NVIDIA_VISIBLE_DEVICES` asks for.
        env.push("NVIDIA_VISIBLE_DEVICES=void".into());
    }
    env.extend(options.env.iter().filter_map(|variable| variable.0.clone()));

    let tty = wants_tty() && !matches!(program, ContainerProgram::Direct(_));
    let through_entrypoint = matches!(program, ContainerProgram::Command(_));
    let command = match program {
        ContainerProgram::Command(arguments) => arguments,
        ContainerProgram::Direct(arguments) => {
            let script = shell!("interactive.sh", exec_arguments).text();
            let mut command = Vec::from(["/bin/sh", "-c", &script, "sh"].map(String::from));
            command.extend(arguments);
            command
        }
        ContainerProgram::Shell => vec![
            "/bin/sh".into(),
            "-c".into(),
            shell!("interactive.sh", exec_shell).text(),
        ],
    };

    let launch = LaunchOptions {
        image,
        command,
        through_entrypoint,
        gpu: gpu.as_ref(),
        user: user.as_ref(),
        workspace: std::env::current_dir().io_context("find", "this folder".as_ref())?,
        workdir: WORKDIR,
        env: deduplicate_env(env),
        volumes: &options.volume,
        ports: &options.publish,
        capabilities: &options.cap_add,
        tty,
        host: &host_info,
    };
    let container = engine.launch(launch).await?;
    if let Some(user) = &user {
        add_user(&container, user).await?;
    }
    Ok(container)
}

/// Returns whether the container should get a TTY. Output for a file or a pipe must not pass
/// through one, which would change its line endings.
fn wants_tty() -> bool {
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal()
}

/// Keeps the last value of each variable, because programs disagree on which duplicate counts.
fn deduplicate_env(env: Vec<String>) -> Vec<String> {
    let mut by_name = BTreeMap::new();
    for entry in env {
        by_name.insert(entry.split('=').next().map(String::from), entry);
    }
    by_name.into_values().collect()
}

/// Finds a way to attach the GPUs. Finding none is an error only if the user asked for a GPU.
async fn find_gpu_attachment(
    context: &Context,
    image: &ImageId,
    options: &ContainerArgs,
) -> Result<Option<GpuAttachment>> {
    let gpus = options.gpus.clone().unwrap_or(GpuSelection::All);
    if gpus == GpuSelection::Count(0) {
        return Ok(None);
    }
    match context
        .engine()
        .await?
        .attach_gpus(image, options.gpu_via, &gpus)
        .await?
    {
        Ok((_, attachment)) => Ok(Some(attachment)),
        Err(no_gpu) if options.gpus.is_some() || options.gpu_via.is_some() => {
            let fix = "check `nvidia-smi` on the Docker host, or pass `--gpus none`";
            Err(
                Error::external(Cause::NoGpu, "the GPU cannot be attached", fix)
                    .with_output(&no_gpu.reasons()),
            )
        }
        Err(no_gpu) => {
            let note = Finding::note(Cause::NoGpu, "running without a GPU")
                .with_fix("`--gpus none` skips the search");
            context.terminal.emit(Finding {
                output: last_lines(&no_gpu.reasons()),
                ..note
            });
            Ok(None)
        }
    }
}

#[cfg(unix)]
fn calling_user() -> Option<CallingUser> {
    use rustix::process::{getgid, getgroups, getuid};
    let groups = getgroups()
        .ok_or_log("list the user's groups")
        .unwrap_or_default();
    let groups = groups.iter().map(|group| group.as_raw()).collect();
    Some(CallingUser {
        uid: getuid().as_raw(),
        gid: getgid().as_raw(),
        groups,
    })
}

#[cfg(not(unix))]
fn calling_user() -> Option<CallingUser> {
    None
}

/// Gives the user a name and a home folder in the container. Without them ssh, git and torch's
/// compiler fail.
async fn add_user(container: &Container<'_>, user: &CallingUser) -> Result<()> {
    // The fields of `/etc/passwd` are name, password, uid, gid, comment, home and shell.
    let account = format!(
        "{CONTAINER_USER}:x:{}:{}::{CONTAINER_HOME}:/bin/sh\n",
        user.uid, user.gid
    );
    let groups: BTreeSet<_> = user.groups.iter().chain([&user.gid]).collect();
    let group_lines: String = groups
        .iter()
        .map(|gid| format!("host{gid}:x:{gid}:\n"))
        .collect();
    // The first line for an id wins. The new account goes first so that it overrides the image's,
    // and the new groups go last so that the image's names stay.
    let passwd = [
        account.into_bytes(),
        container
            .read_file("/etc/passwd")
            .await?
            .unwrap_or_default(),
    ]
    .concat();
    let image_groups = container.read_file("/etc/group").await?.unwrap_or_default();
    let group_file = [image_groups.trim_ascii_end(), b"\n", group_lines.as_bytes()].concat();
    container
        .copy_in(&[
            ContainerFile::Folder(CONTAINER_HOME),
            ContainerFile::File("/etc/passwd", &passwd),
            ContainerFile::File("/etc/group", &group_file),
        ])
        .await
}

/// Starts the container, forwards this process's streams and signals to it, and returns its exit
/// status.
pub async fn run_attached(container: &Container<'_>, terminal: &Terminal) -> Result<u8> {
    let status = container.status();
    let tty = wants_tty();
    let mut events = events();
    let (input, mut output) = container.start().await?;
    let _raw_mode = tty.then(RawMode::enter);
    let resize = async || {
        if tty && let Some(size) = terminal_size() {
            container.resize(size).await;
        }
    };
    resize().await;
    tokio::spawn(forward_stdin(input));

    let finish = async {
        while let Some(chunk) = output.next().await {
            let written = match chunk {
                OutputChunk::Stdout(bytes) => terminal.relay_stdout(&bytes),
                OutputChunk::Stderr(bytes) => terminal.relay_stderr(&bytes),
            };
            match written {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
                    return Ok(BROKEN_PIPE_STATUS);
                }
                written => written.io_context("write", "the command's output".as_ref())?,
            }
        }
        status.await
    };
    let forward = async {
        let mut was_signalled = false;
        while let Some(event) = events.next().await {
            match event {
                ForwardedEvent::Resized => resize().await,
                // The first signal lets the command clean up. A second one kills it.
                ForwardedEvent::Signal(_) if was_signalled => container.signal("SIGKILL").await,
                ForwardedEvent::Signal(name) => {
                    was_signalled = true;
                    container.signal(name).await;
                }
            }
        }
        // Never finish, so that only the other branch of `select!` ends the wait.
        std::future::pending().await
    };
    tokio::select! {
        status = finish => status,
        never = forward => never,
    }
}

/// Runs an interactive shell in a build container. Its output goes to stderr, because stdout is
/// reserved for results.
pub async fn attach_debug_shell(
    container: &BuildContainer<'_>,
    exec_options: &ExecOptions,
    terminal: &Terminal,
) -> Result<()> {
    let tty = std::io::stdin().is_terminal() && std::io::stderr().is_terminal();
    let size = if tty { terminal_size() } else { None };
    let (input, mut output) = container.shell(exec_options, size).await?;
    let _raw_mode = tty.then(RawMode::enter);
    let forward_input = async {
        forward_stdin(input).await;
        std::future::pending().await
    };
    let relay_output = async {
        while let Some(OutputChunk::Stdout(bytes) | OutputChunk::Stderr(bytes)) =
            output.next().await
        {
            terminal
                .relay_stderr(&bytes)
                .io_context("write", "the shell's output".as_ref())?;
        }
        Ok(())
    };
    tokio::select! {
        ended = relay_output => ended,
        never = forward_input => never,
    }
}

/// Copies this process's stdin to the container, and then closes the container's.
async fn forward_stdin(mut input: ContainerStdin) {
    tokio::io::copy(&mut tokio::io::stdin(), &mut input)
        .await
        .log_error("forward stdin to the container");
    input
        .shutdown()
        .await
        .log_error("close the container's stdin");
}

/// Returns the terminal's columns and rows.
fn terminal_size() -> Option<(u16, u16)> {
    crossterm::terminal::size().ok_or_log("read the terminal's size")
}

/// Something that happened to this process and must be passed on to the container.
#[derive(Clone, Copy)]
enum ForwardedEvent {
    Resized,
    Signal(&'static str),
}

#[cfg(unix)]
fn events() -> LocalBoxStream<'static, ForwardedEvent> {
    use tokio::signal::unix::{SignalKind, signal};
    let kinds = [
        (SignalKind::window_change(), ForwardedEvent::Resized),
        (SignalKind::interrupt(), ForwardedEvent::Signal("SIGINT")),
        (SignalKind::terminate(), ForwardedEvent::Signal("SIGTERM")),
        (SignalKind::hangup(), ForwardedEvent::Signal("SIGHUP")),
    ];
    let streams = kinds.into_iter().filter_map(|(kind, event)| {
        let mut signals = signal(kind).ok_or_log("listen for a signal")?;
        Some(futures::stream::poll_fn(move |task| signals.poll_recv(task)).map(move |()| event))
    });
    futures::stream::select_all(streams).boxed_local()
}

#[cfg(not(unix))]
fn events() -> LocalBoxStream<'static, ForwardedEvent> {
    futures::stream::repeat(())
        .then(|()| tokio::signal::ctrl_c())
        .map(|_| ForwardedEvent::Signal("SIGINT"))
        .boxed_local()
}

/// Keeps the terminal in raw mode until it is dropped, so that every key reaches the container,
/// including Ctrl-C.
struct RawMode;

impl RawMode {
    fn enter() -> Self {
        crossterm::terminal::enable_raw_mode().log_error("put the terminal in raw mode");
        Self
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        crossterm::terminal::disable_raw_mode().log_error("take the terminal out of raw mode");
    }
}
