//! Packs a git commit and its submodules into a tar archive that has the same bytes on every
//! machine.

use std::io;
use std::path::Path;
use std::process::Stdio;

use tokio::process::Command;
use tracing::debug;
use walkdir::WalkDir;

use crate::files;
use crate::host::Context;
use crate::host::store::run_blocking;
use crate::model::{Blob, Cause, Error, IoContext, LogError, RedactedUrl, Result};

/// The modification time of every file. It is in September 2001, and not zero, because a wheel
/// cannot hold dates before 1980.
const MTIME: u64 = 1_000_000_000;

/// Fetches `reference` into the cache, and returns the commit's hash and the archive's size and
/// SHA-256. `None` means `HEAD`.
///
/// git uses the credentials that the user has configured for it.
pub async fn archive(
    context: &Context,
    address: &RedactedUrl,
    reference: Option<&str>,
) -> Result<(String, Blob)> {
    if context.http.is_offline() {
        let message = format!("the cache lacks {address}, and --offline forbids fetching it");
        return Err(Error::external(
            Cause::Network,
            message,
            "run once without --offline",
        ));
    }
    let reference = reference.unwrap_or("HEAD");
    context
        .terminal
        .status("Fetching", format!("{address} at {reference}"));
    let folder = context.store.temp_dir()?;
    let commit = GitCheckout {
        folder: folder.path(),
        address,
        reference,
    }
    .fetch()
    .await?;

    let mut tar = tar::Builder::new(context.store.writer()?);
    let packing = run_blocking(move || {
        pack(folder.path(), &mut tar)?;
        tar.into_inner()
    });
    let blob = packing
        .await
        .io_context("write to", &context.settings.cache)?
        .finish()?;
    Ok((commit, blob))
}

/// An empty folder, and the revision to check out in it.
struct GitCheckout<'a> {
    folder: &'a Path,
    address: &'a RedactedUrl,
    reference: &'a str,
}

impl GitCheckout<'_> {
    /// Checks out the revision and its submodules, and returns the commit's hash.
    async fn fetch(&self) -> Result<String> {
        let reference = self.reference;
        self.git(&["init", "--quiet"]).await?;
        self.git(&["remote", "add", "origin", &self.address.to_string()])
            .await?;

        // A short hash needs the whole history, and so does a server without shallow fetches.
        let is_shallow = self
            .git(&["fetch", "--depth=1", "origin", reference])
            .await
            .ok_or_log("make a shallow fetch")
            .is_some();
        let is_fetched = is_shallow
            || self
                .git(&["fetch", "origin", reference])
                .await
                .ok_or_log("fetch one reference")
                .is_some();
        let revision = if is_fetched {
            "FETCH_HEAD"
        } else {
            self.git(&["fetch", "--tags", "origin"]).await?;
            reference
        };

        let commit = self
            .git(&["rev-parse", "--verify", &format!("{revision}^{{commit}}")])
            .await?;
        self.git(&["checkout", "--quiet", "--detach", &commit])
            .await?;
        // `--quiet` only fills the argument's place when no depth limit is wanted.
        let submodule_flag = if is_shallow { "--depth=1" } else { "--quiet" };
        self.git(&[
            "submodule",
            "update",
            "--init",
            "--recursive",
            submodule_flag,
        ])
        .await?;
        Ok(commit)
    }

    /// Runs git in the folder, and returns its standard output.
    async fn git(&self, arguments: &[&str]) -> Result<String> {
        let Self {
            folder,
            address,
            reference,
        } = self;
        let mut command = Command::from(files::git::command(folder));
        // The files must have the commit's exact bytes, whatever the user's configuration says.
        command.args([
            "-c",
            "core.autocrlf=false",
            "-c",
            "core.eol=lf",
            "-c",
            "core.hooksPath=/dev/null",
        ]);
        command.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_LFS_SKIP_SMUDGE", "1"),
            ("GIT_ALLOW_PROTOCOL", "https:http:ssh"),
        ]);

        debug!("running `git {}` for {address}", arguments[0]);
        let output = command
            .args(arguments)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await;
        let output = output.map_err(|error| {
            Error::external(
                Cause::ToolUnavailable,
                format!("cannot run git for {address}: {error}"),
                "install git",
            )
        })?;
        if !output.status.success() {
            let message = format!("git cannot fetch {reference} of {address}");
            let fix = "check the URL, the revision, the network and git's credentials";
            return Err(Error::external(Cause::Network, message, fix)
                .with_output(&String::from_utf8_lossy(&output.stderr)));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

/// Appends the files below `root` as `source/...`, with fixed owners, modes and times.
fn pack(root: &Path, tar: &mut tar::Builder<impl io::Write>) -> io::Result<()> {
    let entries = WalkDir::new(root)
        .min_depth(1)
        .sort_by_file_name()
        .into_iter();
    for entry in entries.filter_entry(|entry| entry.file_name() != ".git") {
        let entry = entry?;
        let name =
            Path::new("source").join(entry.path().strip_prefix(root).unwrap_or(entry.path()));
        let mut header = tar::Header::new_gnu();
        header.set_mtime(MTIME);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        header.set_mode(0o755);
        if entry.file_type().is_symlink() {
            header.set_entry_type(tar::EntryType::Symlink);
            tar.append_link(&mut header, name, std::fs::read_link(entry.path())?)?;
        } else if entry.file_type().is_dir() {
            header.set_entry_type(tar::EntryType::Directory);
            tar.append_data(&mut header, name, io::empty())?;
        } else {
            header.set_size(entry.metadata()?.len());
            header.set_mode(if files::is_executable(entry.path()) {
                0o755
            } else {
                0o644
            });
            tar.append_data(&mut header, name, std::fs::File::open(entry.path())?)?;
        }
    }
    Ok(())
}
