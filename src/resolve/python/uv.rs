//! Finds or installs uv, runs it, and says why it failed.

use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::host::Context;
use crate::model::version::leading_numbers;
use crate::model::{Blob, CacheKey, Cause, Error, IoContext, RedactedUrl, Result};

const PINNED: &str = "0.13.15";
/// The first that reads its preferences from a `pylock.toml` and knows every platform that we name.
const OLDEST: [u32; 2] = [0, 8];

/// What the Python of [`Uv::barred_python`] prints before it exits.
pub(super) const BUILD_BARRED: &str = "cudabox-runs-no-build-backend";

pub struct Uv<'a> {
    pub(super) context: &'a Context,
    program: PathBuf,
    barred_python: OnceCell<TempDir>,
}

impl<'a> Uv<'a> {
    /// The one on PATH, else a pinned one in the cache.
    pub async fn find(context: &'a Context) -> Result<Self> {
        let on_path = Command::new("uv").arg("--version").stdin(Stdio::null()).output().await;
        let is_recent = |stdout: &[u8]| {
            leading_numbers(String::from_utf8_lossy(stdout).trim_start_matches("uv ")).as_slice() >= OLDEST.as_slice()
        };
        if on_path.is_ok_and(|output| is_recent(&output.stdout)) {
            return Ok(Self { context, program: "uv".into(), barred_python: OnceCell::new() });
        }
        let folder = context.settings.cache.join(format!("uv-{PINNED}"));
        let program = folder.join("bin/uv");
        let key = CacheKey::of_text(format!("the program uv {PINNED}"));
        let _turn = context.store.lock_key(key).await?;
        let recorded: Option<Blob> = context.store.get_record(key);
        let is_intact = Blob::of_file(&program).is_ok_and(|found| recorded.is_none_or(|recorded| recorded == found));
        if !is_intact {
            install(context, &folder).await?;
        }
        if !is_intact || recorded.is_none() {
            context.store.put_record(key, &Blob::of_file(&program).or_cannot("read", &program)?)?;
        }
        Ok(Self { context, program, barred_python: OnceCell::new() })
    }

    /// The index that cudabox or the environment names, for its credentials.
    pub(super) fn default_index(&self) -> Option<RedactedUrl> {
        let variables =
            ["UV_DEFAULT_INDEX", "UV_INDEX_URL"].iter().filter_map(|name| std::env::var(name).ok()?.parse().ok());
        self.context.settings.python_index.clone().into_iter().chain(variables).next()
    }

    /// `folder` keeps uv away from the settings of whatever project the user stands in.
    pub(super) fn command(&self, folder: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
        // The same setting, under its newer and its older name.
        command.envs([("UV_SYSTEM_CERTS", "1"), ("UV_NATIVE_TLS", "1"), ("NO_COLOR", "1"), ("UV_NO_WRAP", "1")]);
        command.envs(
            self.context.settings.python_index.iter().map(|index| ("UV_DEFAULT_INDEX", index.exposed().as_str())),
        );
        command.envs(self.context.http.is_offline().then_some(("UV_OFFLINE", "1")));
        command
    }

    /// A virtual environment whose Python exits as it starts, before it can import a build backend.
    ///
    /// uv has no option to consider sdists without building them. It inspects an interpreter with `-I` and builds
    /// without, so this one answers its questions and fails every build.
    pub(super) async fn barred_python(&self) -> Result<&Path> {
        let create = async || {
            let folder = tempfile::tempdir().or_cannot("write to", &std::env::temp_dir())?;
            let mut command = self.command(folder.path());
            command.args(["venv", "--quiet", "--no-project", "--allow-existing", "."]);
            let output = self.output(command).await?;
            let mut folders = walkdir::WalkDir::new(folder.path()).into_iter().flatten();
            let packages = folders.find(|entry| entry.file_name() == "site-packages");
            let Some(packages) = packages.filter(|_| output.status.success()) else {
                let error = Error::external(Cause::Uv, "uv finds no Python on this machine", "install python3");
                return Err(error.with_output(&String::from_utf8_lossy(&output.stderr)));
            };
            // Python runs the `import` lines of a .pth file at start-up.
            let hook = format!("import os, sys; sys.flags.isolated or (os.write(2, b'{BUILD_BARRED}'), os._exit(1))\n");
            std::fs::write(packages.path().join("0-cudabox.pth"), hook).or_cannot("write to", packages.path())?;
            Ok(folder)
        };
        Ok(self.barred_python.get_or_try_init(create).await?.path())
    }

    pub(super) async fn output(&self, mut command: Command) -> Result<Output> {
        command.output().await.or_cannot("run", &self.program)
    }

    pub(super) async fn run(&self, command: Command) -> Result<Vec<u8>> {
        let output = self.output(command).await?;
        if output.status.success() { Ok(output.stdout) } else { Err(self.failure(&output)) }
    }

    pub(super) fn failure(&self, output: &Output) -> Error {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let said: Vec<_> = stderr.lines().filter(|line| !line.starts_with("warning:")).collect();
        let error = if self.context.http.is_offline() {
            let message = "the Python packages are not in the cache, and --offline forbids fetching them";
            Error::external(Cause::Network, message, "run once without --offline")
        } else if stderr.contains("No solution found") && !stderr.contains("could not be queried") {
            let message = "no set of wheels meets the recipe's requirements";
            Error::refused(Cause::PackageConflict, message, "loosen one of the versions that it names")
        } else {
            let fix = "check the network, the proxy and CUDABOX_PYTHON_INDEX";
            Error::external(Cause::Network, "uv cannot read the Python index", fix)
        };
        error.with_output(&said.join("\n"))
    }
}

pub(super) fn unreadable(why: &str) -> Error {
    Error::external(
        Cause::Uv,
        format!("cannot read what uv wrote: {why}"),
        "upgrade uv, or take it off PATH so that cudabox uses its own",
    )
}

async fn install(context: &Context, folder: &Path) -> Result<()> {
    let fix = "install uv (https://docs.astral.sh/uv/), or check that python3 has pip and a network";
    let failed = |why: &str| {
        Error::external(Cause::Uv, format!("uv {}.{} or newer is not on PATH, and {why}", OLDEST[0], OLDEST[1]), fix)
    };
    if context.http.is_offline() {
        return Err(failed("--offline forbids fetching it"));
    }
    context.terminal.status("Installing", format!("uv {PINNED} into the cache"));
    let staging = context.store.scratch()?;
    let mut pip = Command::new("python3");
    pip.args([
        "-m",
        "pip",
        "install",
        "--quiet",
        "--retries=2",
        "--only-binary=:all:",
        &format!("uv=={PINNED}"),
        "--target",
    ])
    .arg(staging.path());
    pip.envs(context.settings.python_index.iter().map(|index| ("PIP_INDEX_URL", index.exposed().as_str())));
    let output = pip
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
        .map_err(|_| failed("there is no python3 to install it"))?;
    if !output.status.success() {
        return Err(failed("pip cannot install it").with_output(&String::from_utf8_lossy(&output.stderr)));
    }
    if folder.exists() {
        std::fs::remove_dir_all(folder).or_cannot("remove", folder)?;
    }
    std::fs::rename(staging.path(), folder).or_cannot("write", folder)
}
