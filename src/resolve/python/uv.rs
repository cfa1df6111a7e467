//! Finds or installs uv, runs it, and explains its failures.
//!
//! uv is the Python package manager that resolves the requirements.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::OnceCell;
use tracing::debug;
use walkdir::WalkDir;

use crate::host::Context;
use crate::host::store::MAX_PLAIN_HTTP_REQUESTS;
use crate::model::version::leading_numbers;
use crate::model::{Blob, CacheKey, Cause, Error, IoContext, LogError, RedactedUrl, Result};

/// The version that is installed when `PATH` has no suitable uv.
const PINNED_VERSION: &str = "0.13.15";
/// The first version that reads preferences from `pylock.toml` and supports every
/// `--python-platform` that cudabox passes.
const MIN_VERSION: [u32; 2] = [0, 8];

/// The variable that limits uv's requests at a time.
const CONCURRENCY_VARIABLE: &str = "UV_CONCURRENT_DOWNLOADS";
/// That limit for an index of plain HTTP. It leaves room for cudabox's own requests to the server.
const PLAIN_HTTP_CONCURRENCY: usize = MAX_PLAIN_HTTP_REQUESTS - 2;

/// The text that the Python of [`Uv::non_building_python`] prints before it exits.
pub(super) const BUILD_BLOCKED: &str = "cudabox-runs-no-build-backend";

/// A uv executable that is ready to run.
pub struct Uv<'a> {
    pub(super) context: &'a Context,
    program: PathBuf,
    non_building_python: OnceCell<TempDir>,
}

impl<'a> Uv<'a> {
    /// Returns the uv on `PATH` if it is recent enough, or else a pinned version in the cache.
    pub async fn find(context: &'a Context) -> Result<Self> {
        let program = if is_recent_uv_on_path().await {
            "uv".into()
        } else {
            cached_uv(context).await?
        };
        Ok(Self {
            context,
            program,
            non_building_python: OnceCell::new(),
        })
    }

    /// Returns the index configured in cudabox's settings or else in uv's environment variables.
    /// The URL includes its credentials.
    pub(super) fn default_index(&self) -> Option<RedactedUrl> {
        let indexes_from_environment = ["UV_DEFAULT_INDEX", "UV_INDEX_URL"]
            .iter()
            .filter_map(|name| std::env::var(name).ok()?.parse().ok());
        self.context
            .settings
            .python_index
            .clone()
            .into_iter()
            .chain(indexes_from_environment)
            .next()
    }

    /// Prepares a uv command that runs in `folder`, so that uv does not read the settings of the
    /// user's current project.
    pub(super) fn command(&self, folder: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command
            .current_dir(folder)
            .stdin(Stdio::null())
            .kill_on_drop(true);
        // UV_NATIVE_TLS is the older name of UV_SYSTEM_CERTS.
        command.envs([
            ("UV_SYSTEM_CERTS", "1"),
            ("UV_NATIVE_TLS", "1"),
            ("NO_COLOR", "1"),
            ("UV_NO_WRAP", "1"),
        ]);
        if let Some(index) = &self.context.settings.python_index {
            command.env("UV_DEFAULT_INDEX", index.expose_secret().as_str());
        }
        let is_plain = |index: RedactedUrl| index.expose_secret().scheme() == "http";
        if self.default_index().is_some_and(is_plain)
            && std::env::var_os(CONCURRENCY_VARIABLE).is_none()
        {
            command.env(CONCURRENCY_VARIABLE, PLAIN_HTTP_CONCURRENCY.to_string());
        }
        if self.context.http.is_offline() {
            command.env("UV_OFFLINE", "1");
        }
        command
    }

    /// Returns a virtual environment whose Python exits at start-up, before it can import a build
    /// backend.
    ///
    /// uv has no option to consider sdists without building them. It inspects an interpreter with
    /// `-I` but builds without that flag, so this Python passes inspection and fails every build.
    pub(super) async fn non_building_python(&self) -> Result<&Path> {
        let create = async || {
            let folder = tempfile::tempdir().io_context("write to", &std::env::temp_dir())?;
            let mut command = self.command(folder.path());
            command.args(["venv", "--quiet", "--no-project", "--allow-existing", "."]);
            let output = self.output(command).await?;
            let site_packages = if output.status.success() {
                find_site_packages(folder.path())
            } else {
                None
            };
            let Some(site_packages) = site_packages else {
                let error = Error::external(
                    Cause::Uv,
                    "uv finds no Python on this machine",
                    "install python3",
                );
                return Err(error.with_output(&String::from_utf8_lossy(&output.stderr)));
            };
            // Python runs the `import` lines of a .pth file at start-up.
            // `sys.flags.isolated` is set by `-I`. Without it, the hook prints to stderr and exits.
            let hook = format!(
                "import os, sys; sys.flags.isolated or \
                 (os.write(2, b'{BUILD_BLOCKED}'), os._exit(1))\n"
            );
            fs::write(site_packages.join("0-cudabox.pth"), hook)
                .io_context("write to", &site_packages)?;
            Ok(folder)
        };
        Ok(self
            .non_building_python
            .get_or_try_init(create)
            .await?
            .path())
    }

    /// Runs a command, and returns its output whether or not it succeeded.
    pub(super) async fn output(&self, mut command: Command) -> Result<Output> {
        // No argument holds a URL: indexes reach uv through its environment and through files.
        debug!(
            "running {} with {:?}",
            self.program.display(),
            command.as_std().get_args().collect::<Vec<_>>()
        );
        let output = command.output().await.io_context("run", &self.program)?;
        debug!("uv ended with {}", output.status);
        Ok(output)
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub(super) async fn run(&self, command: Command) -> Result<Vec<u8>> {
        let output = self.output(command).await?;
        if output.status.success() {
            Ok(output.stdout)
        } else {
            Err(self.explain_failure(&output))
        }
    }

    pub(super) fn explain_failure(&self, output: &Output) -> Error {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let error_lines: Vec<_> = stderr
            .lines()
            .filter(|line| !line.starts_with("warning:"))
            .collect();
        let error = if self.context.http.is_offline() {
            let message =
                "the Python packages are not in the cache, and --offline forbids fetching them";
            Error::external(Cause::Network, message, "run once without --offline")
        } else if stderr.contains("No solution found") && !stderr.contains("could not be queried") {
            let message = "no set of wheels meets the recipe's requirements";
            Error::refused(
                Cause::PackageConflict,
                message,
                "loosen one of the versions that it names",
            )
        } else {
            let fix = "check the network, the proxy and CUDABOX_PYTHON_INDEX";
            Error::external(Cause::Network, "uv cannot read the Python index", fix)
        };
        error.with_output(&error_lines.join("\n"))
    }
}

pub(super) fn unreadable_output_error(why: &str) -> Error {
    Error::external(
        Cause::Uv,
        format!("cannot read what uv wrote: {why}"),
        "upgrade uv, or take it off PATH so that cudabox uses its own",
    )
}

fn find_site_packages(venv: &Path) -> Option<PathBuf> {
    let mut entries = WalkDir::new(venv)
        .into_iter()
        .filter_map(|entry| entry.ok_or_log("list a virtual environment"));
    entries
        .find(|entry| entry.file_name() == "site-packages")
        .map(|entry| entry.into_path())
}

async fn is_recent_uv_on_path() -> bool {
    let output = Command::new("uv")
        .arg("--version")
        .stdin(Stdio::null())
        .output()
        .await;
    let Some(output) = output.ok_or_log("run `uv --version`") else {
        return false;
    };
    let version =
        leading_numbers(String::from_utf8_lossy(&output.stdout).trim_start_matches("uv "));
    debug!("the uv on PATH has version {version:?}");
    version.as_slice() >= MIN_VERSION.as_slice()
}

/// Returns the path of the pinned uv in the cache, after installing it if it is missing or damaged.
async fn cached_uv(context: &Context) -> Result<PathBuf> {
    let folder = context.settings.cache.join(format!("uv-{PINNED_VERSION}"));
    let program = folder.join("bin/uv");
    let key = CacheKey::of_text(format!("the program uv {PINNED_VERSION}"));
    let _guard = context.store.lock_key(key).await?;

    let recorded_hash: Option<Blob> = context.store.get_record(key);
    let actual_hash = Blob::of_file(&program).ok_or_log("read the cached uv");
    // A uv that has no recorded hash yet is accepted, and its hash is recorded below.
    let is_intact = actual_hash.is_some_and(|actual_hash| {
        recorded_hash.is_none_or(|recorded_hash| recorded_hash == actual_hash)
    });
    debug!(%key, hit = is_intact, "looked for uv {PINNED_VERSION} in the cache");
    if !is_intact {
        install_with_pip(context, &folder).await?;
    }
    if !is_intact || recorded_hash.is_none() {
        context
            .store
            .put_record(key, &Blob::of_file(&program).io_context("read", &program)?)?;
    }
    Ok(program)
}

/// Installs the pinned uv into `folder` with pip.
async fn install_with_pip(context: &Context, folder: &Path) -> Result<()> {
    let fix =
        "install uv (https://docs.astral.sh/uv/), or check that python3 has pip and a network";
    let failed = |why: &str| {
        Error::external(
            Cause::Uv,
            format!(
                "uv {}.{} or newer is not on PATH, and {why}",
                MIN_VERSION[0], MIN_VERSION[1]
            ),
            fix,
        )
    };
    if context.http.is_offline() {
        return Err(failed("--offline forbids fetching it"));
    }
    context
        .terminal
        .status("Installing", format!("uv {PINNED_VERSION} into the cache"));
    let staging = context.store.temp_dir()?;
    let mut pip = Command::new("python3");
    pip.args([
        "-m",
        "pip",
        "install",
        "--quiet",
        "--retries=2",
        "--only-binary=:all:",
    ]);
    pip.arg(format!("uv=={PINNED_VERSION}"))
        .arg("--target")
        .arg(staging.path());
    if let Some(index) = &context.settings.python_index {
        pip.env("PIP_INDEX_URL", index.expose_secret().as_str());
    }

    debug!("running pip to install uv {PINNED_VERSION}");
    let output = pip
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
        .ok_or_log("run python3")
        .ok_or_else(|| failed("there is no python3 to install it"))?;
    if !output.status.success() {
        return Err(
            failed("pip cannot install it").with_output(&String::from_utf8_lossy(&output.stderr))
        );
    }
    if folder.exists() {
        fs::remove_dir_all(folder).io_context("remove", folder)?;
    }
    fs::rename(staging.path(), folder).io_context("write", folder)
}
