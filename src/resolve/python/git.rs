//! A commit of a repository, with its submodules, as an archive that has the same bytes on any machine.

use std::io;
use std::path::Path;
use std::process::Stdio;

use tokio::process::Command;
use walkdir::WalkDir;

use crate::files;
use crate::host::Context;
use crate::host::store::blocking;
use crate::model::{Blob, Cause, Error, IoContext, RedactedUrl, Result};

/// Not zero, which a wheel cannot hold.
const TIME: u64 = 1_000_000_000;

/// Gives the commit that `reference` names, and its archive in the store. Logins are git's own.
pub async fn archive(context: &Context, address: &RedactedUrl, reference: Option<&str>) -> Result<(String, Blob)> {
    if context.http.is_offline() {
        let message = format!("the cache lacks {address}, and --offline forbids fetching it");
        return Err(Error::external(Cause::Network, message, "run once without --offline"));
    }
    let (cache, reference) = (&context.settings.cache, reference.unwrap_or("HEAD"));
    context.terminal.status("Fetching", format!("{address} at {reference}"));
    let folder = context.store.scratch()?;
    let git = async |arguments: &[&str]| {
        let mut command = Command::from(crate::files::git::command(folder.path()));
        // Whatever this user has set, the files must be the commit's own bytes.
        command.args(["-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", "core.hooksPath=/dev/null"]);
        command.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_LFS_SKIP_SMUDGE", "1"),
            ("GIT_ALLOW_PROTOCOL", "https:http:ssh"),
        ]);
        let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.map_err(|error| {
            Error::external(Cause::ToolUnavailable, format!("cannot run git for {address}: {error}"), "install git")
        })?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
        }
        let message = format!("git cannot fetch {reference} of {address}");
        let error = Error::external(Cause::Network, message, "check both, the network and git's login");
        Err(error.with_output(&String::from_utf8_lossy(&output.stderr)))
    };
    git(&["init", "--quiet"]).await?;
    git(&["remote", "add", "origin", &address.to_string()]).await?;
    // A short hash, or a server that cannot cut history, needs the whole of it.
    let is_shallow = git(&["fetch", "--depth=1", "origin", reference]).await.is_ok();
    let wanted = match is_shallow || git(&["fetch", "origin", reference]).await.is_ok() {
        true => "FETCH_HEAD",
        false => git(&["fetch", "--tags", "origin"]).await.map(|_| reference)?,
    };
    let commit = git(&["rev-parse", "--verify", &format!("{wanted}^{{commit}}")]).await?;
    git(&["checkout", "--quiet", "--detach", &commit]).await?;
    git(&["submodule", "update", "--init", "--recursive", if is_shallow { "--depth=1" } else { "--quiet" }]).await?;

    let mut tar = tar::Builder::new(context.store.writer()?);
    let written = blocking(move || pack(folder.path(), &mut tar).and_then(|()| tar.into_inner()));
    Ok((commit, written.await.or_cannot("write to", cache)?.finish()?))
}

fn pack(root: &Path, tar: &mut tar::Builder<impl io::Write>) -> io::Result<()> {
    for entry in
        WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter().filter_entry(|it| it.file_name() != ".git")
    {
        let entry = entry?;
        let name = Path::new("source").join(entry.path().strip_prefix(root).unwrap_or(entry.path()));
        let mut header = tar::Header::new_gnu();
        header.set_mtime(TIME);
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
            header.set_mode(if files::is_executable(entry.path()) { 0o755 } else { 0o644 });
            tar.append_data(&mut header, name, std::fs::File::open(entry.path())?)?;
        }
    }
    Ok(())
}
