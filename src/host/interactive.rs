//! Runs a command in an image as if it ran here: in this folder, as this user, on this terminal.

use std::io::IsTerminal;
use std::str::FromStr;

use futures::stream::{LocalBoxStream, StreamExt};
use tokio::io::AsyncWriteExt;

use super::docker::{
    Account, Attachment, BuildContainer, Container, Entry, Gpus, ImageId, Launch, Ports, Printed, Setting, Via, Volume,
};
use super::{Context, Terminal};
use crate::model::{Cause, Error, Finding, IoContext, Result, last_lines};

const WORKDIR: &str = "/workspace";
const HOME: &str = "/home/cudabox";
const USER: &str = "cudabox";
/// What a shell reports for a program whose reader has gone.
const BROKEN_PIPE: u8 = 141;

pub enum Program {
    /// Given to the image's entrypoint. Empty for the image's own command.
    Command(Vec<String>),
    /// Run as a check is, without the entrypoint.
    Direct(Vec<String>),
    Shell,
}

#[derive(clap::Args)]
pub struct Options {
    /// Which GPUs: all, none, a number, or device=0,1 [default: all that there are]
    #[arg(long, value_name = "GPUS")]
    gpus: Option<Gpus>,
    /// Attach the GPU in this way only
    #[arg(long, value_name = "WAY", ignore_case = true)]
    gpu_via: Option<Via>,
    /// Set a variable, or pass on this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<Variable>,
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

/// `NAME=VALUE`, or nothing for a `NAME` that is not set here.
#[derive(Clone)]
struct Variable(Option<String>);

impl FromStr for Variable {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let name = text.split('=').next().unwrap_or_default();
        if name.is_empty() || name.contains(char::is_whitespace) {
            return Err("write NAME=VALUE or NAME, with no space in the name");
        }
        let inherited = || std::env::var(name).ok().map(|value| format!("{name}={value}"));
        Ok(Self(if name == text { inherited() } else { Some(text.into()) }))
    }
}

/// Creates the container that `converse` then starts.
pub async fn prepare<'a>(
    context: &'a Context,
    image: &ImageId,
    program: Program,
    options: &Options,
) -> Result<Container<'a>> {
    let engine = context.engine().await?;
    context.store.renew_claims(&image.to_string());
    let host = engine.describe().await?;
    let gpu = attachment(context, image, options).await?;
    let user = calling_user().filter(|user| user.uid != 0 && !host.rootless && !options.root);

    let mut env = Vec::new();
    env.extend(user.iter().flat_map(|_| [format!("HOME={HOME}"), format!("USER={USER}")]));
    // NVIDIA's runtime, where it is the engine's default, would act on the image's own value.
    env.extend((options.gpus == Some(Gpus::Count(0))).then(|| "NVIDIA_VISIBLE_DEVICES=void".into()));
    env.extend(options.env.iter().filter_map(|variable| variable.0.clone()));
    let tty = on_terminal() && !matches!(program, Program::Direct(_));
    let (command, through_entrypoint) = match program {
        Program::Command(words) => (words, true),
        // Through a shell, a missing program is the command's failure and not the engine's.
        Program::Direct(words) => {
            (["/bin/sh", "-c", r#"exec "$@""#, "sh"].map(String::from).into_iter().chain(words).collect(), false)
        }
        Program::Shell => {
            (["/bin/sh", "-c", r#"exec "$(command -v bash || echo sh)""#].map(String::from).into(), false)
        }
    };
    let launch = Launch {
        image,
        command,
        through_entrypoint,
        gpu: gpu.as_ref(),
        user: user.as_ref(),
        workspace: (std::env::current_dir().or_cannot("find", "this folder".as_ref())?, WORKDIR),
        env: last_of_each(env),
        volumes: &options.volume,
        ports: &options.publish,
        capabilities: &options.cap_add,
        tty,
        host: &host,
    };
    let container = engine.launch(launch).await?;
    if let Some(user) = &user {
        introduce(&container, user).await?;
    }
    Ok(container)
}

/// Output that goes to a file or a pipe must not pass through a terminal, which would change its line ends.
fn on_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal()
}

/// Programs disagree on which of two values counts.
fn last_of_each(env: Vec<String>) -> Vec<String> {
    let named = env.into_iter().map(|entry| (entry.split('=').next().map(String::from), entry));
    named.collect::<std::collections::BTreeMap<_, _>>().into_values().collect()
}

/// A missing GPU is a note, unless it was asked for.
async fn attachment(context: &Context, image: &ImageId, options: &Options) -> Result<Option<Attachment>> {
    let gpus = options.gpus.clone().unwrap_or(Gpus::All);
    if gpus == Gpus::Count(0) {
        return Ok(None);
    }
    match context.engine().await?.attach(image, options.gpu_via, &gpus).await? {
        Ok((_, attachment)) => Ok(Some(attachment)),
        Err(none) if options.gpus.is_some() || options.gpu_via.is_some() => {
            let fix = "check `nvidia-smi` on the engine's machine, or pass `--gpus none`";
            Err(Error::external(Cause::NoGpu, "the GPU cannot be attached", fix).with_output(&none.reasons()))
        }
        Err(none) => {
            let note = Finding::note(Cause::NoGpu, "running without a GPU").fix("`--gpus none` skips the search");
            context.terminal.emit(Finding { output: last_lines(&none.reasons()), ..note });
            Ok(None)
        }
    }
}

#[cfg(unix)]
fn calling_user() -> Option<Account> {
    use rustix::process::{getgid, getgroups, getuid};
    let groups = getgroups().unwrap_or_default().iter().map(|group| group.as_raw()).collect();
    Some(Account { uid: getuid().as_raw(), gid: getgid().as_raw(), groups })
}

#[cfg(not(unix))]
fn calling_user() -> Option<Account> {
    None
}

/// Gives the user a home and a name: ssh, git and torch's compiler fail for a user who has none.
async fn introduce(container: &Container<'_>, user: &Account) -> Result<()> {
    let account = format!("{USER}:x:{}:{}::{HOME}:/bin/sh\n", user.uid, user.gid);
    let groups: std::collections::BTreeSet<_> = user.groups.iter().chain([&user.gid]).collect();
    let groups: String = groups.iter().map(|gid| format!("host{gid}:x:{gid}:\n")).collect();
    // The first line for an id counts: the account is to be this one, and groups keep the image's names.
    let passwd = [account.into_bytes(), container.get("/etc/passwd").await?.unwrap_or_default()].concat();
    let known = container.get("/etc/group").await?.unwrap_or_default();
    let group = [known.trim_ascii_end(), b"\n", groups.as_bytes()].concat();
    container.put(&[Entry::Folder(HOME), Entry::File("/etc/passwd", &passwd), Entry::File("/etc/group", &group)]).await
}

/// Starts the container and joins it to this process's streams and signals until it ends. Gives its exit status.
pub async fn converse(container: &Container<'_>, terminal: &Terminal) -> Result<u8> {
    let (status, tty) = (container.status(), on_terminal());
    let mut events = events();
    let (mut input, mut output) = container.start().await?;
    let _raw = tty.then(RawMode::enter);
    let resize = async || {
        if let Some(size) = crossterm::terminal::size().ok().filter(|_| tty) {
            container.resize(size).await;
        }
    };
    resize().await;
    tokio::spawn(async move {
        tokio::io::copy(&mut tokio::io::stdin(), &mut input).await.ok();
        input.shutdown().await.ok();
    });

    let finish = async {
        while let Some(piece) = output.next().await {
            let written = match piece {
                Printed::Stdout(bytes) => terminal.relay_stdout(&bytes),
                Printed::Stderr(bytes) => terminal.relay_stderr(&bytes),
            };
            match written {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(BROKEN_PIPE),
                written => written.or_cannot("write", "the command's output".as_ref())?,
            }
        }
        status.await
    };
    let forward = async {
        let mut asked_to_end = false;
        while let Some(event) = events.next().await {
            match event {
                Event::Resized => resize().await,
                // The first lets the command tidy up.
                Event::Signal(_) if asked_to_end => container.signal("SIGKILL").await,
                Event::Signal(name) => {
                    asked_to_end = true;
                    container.signal(name).await;
                }
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        status = finish => status,
        never = forward => never,
    }
}

/// Joins a shell in a build's container to this process's streams until it ends. Stdout stays for results.
pub async fn visit(shop: &BuildContainer<'_>, setting: &Setting, terminal: &Terminal) -> Result<()> {
    let tty = std::io::stdin().is_terminal() && std::io::stderr().is_terminal();
    let (mut input, mut output) = shop.shell(setting, crossterm::terminal::size().ok().filter(|_| tty)).await?;
    let _raw = tty.then(RawMode::enter);
    let typing = async {
        tokio::io::copy(&mut tokio::io::stdin(), &mut input).await.ok();
        input.shutdown().await.ok();
        std::future::pending().await
    };
    let showing = async {
        while let Some(Printed::Stdout(bytes) | Printed::Stderr(bytes)) = output.next().await {
            terminal.relay_stderr(&bytes).or_cannot("write", "the shell's output".as_ref())?;
        }
        Ok(())
    };
    tokio::select! {
        ended = showing => ended,
        never = typing => never,
    }
}

#[derive(Clone, Copy)]
enum Event {
    Resized,
    Signal(&'static str),
}

#[cfg(unix)]
fn events() -> LocalBoxStream<'static, Event> {
    use tokio::signal::unix::{SignalKind, signal};
    let kinds = [
        (SignalKind::window_change(), Event::Resized),
        (SignalKind::interrupt(), Event::Signal("SIGINT")),
        (SignalKind::terminate(), Event::Signal("SIGTERM")),
        (SignalKind::hangup(), Event::Signal("SIGHUP")),
    ];
    let streams = kinds.into_iter().filter_map(|(kind, event)| {
        let mut signals = signal(kind).ok()?;
        Some(futures::stream::poll_fn(move |task| signals.poll_recv(task)).map(move |()| event))
    });
    futures::stream::select_all(streams).boxed_local()
}

#[cfg(not(unix))]
fn events() -> LocalBoxStream<'static, Event> {
    futures::stream::repeat(()).then(|()| tokio::signal::ctrl_c()).map(|_| Event::Signal("SIGINT")).boxed_local()
}

/// While it lives, keys go to the container untouched, Ctrl-C among them.
struct RawMode;

impl RawMode {
    fn enter() -> Self {
        crossterm::terminal::enable_raw_mode().ok();
        Self
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        crossterm::terminal::disable_raw_mode().ok();
    }
}
