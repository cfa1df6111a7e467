//! Writes a rendered Dockerfile and its inputs into a folder.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use walkdir::WalkDir;

use super::{ContextContent, RenderedDockerfile, SIGNATURE};
use crate::files;
use crate::model::{Blob, IoContext, LogError, Result, Sha256};
use crate::plan::LocalFileKind;

/// The name of the folder beside a Dockerfile that holds the files that it reads.
pub const INPUTS_DIR: &str = "Dockerfile.d";

/// The name of the file that records each written file's hash, so that edits can be detected.
const CHECKSUMS_FILE: &str = "checksums";

/// Writes the Dockerfile and its inputs. Unless `force` is set, it refuses to overwrite edited
/// files.
pub fn write_folder(rendered: &RenderedDockerfile, folder: &Path, force: bool) -> Result<()> {
    let dockerfile = folder.join("Dockerfile");
    let inputs = folder.join(INPUTS_DIR);
    let staging = fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempdir_in(folder))
        .io_context("write to", folder)?;
    for input in &rendered.inputs {
        let to = staging.path().join(&input.path);
        match &input.content {
            ContextContent::Text { text, executable } => {
                write(&to, files::world_readable_mode(*executable), |to| {
                    fs::write(to, text)
                })
                .io_context("write", &to)?
            }
            ContextContent::Local(from, _) => {
                write(&to, 0o644, |to| fs::copy(from, to).map(drop)).io_context("copy", from)?
            }
            ContextContent::Cached(_) => {
                unreachable!("a Dockerfile that stands alone downloads its packages")
            }
            ContextContent::LocalFiles(copied) => {
                for (path, kind) in &copied.entries {
                    let from = copied.source(path);
                    let to = to.join(path);
                    let written = match kind {
                        LocalFileKind::Folder => fs::create_dir_all(&to),
                        LocalFileKind::File { mode } => {
                            write(&to, *mode, |to| copy_with_time(&from, to))
                        }
                        LocalFileKind::Link(target) => fs::create_dir_all(files::folder_of(&to))
                            .and_then(|()| files::symlink(target, &to)),
                    };
                    written.io_context("copy", &from)?;
                }
            }
        }
    }

    let new_dockerfile = staging.path().join("Dockerfile");
    fs::write(&new_dockerfile, &rendered.dockerfile).io_context("write", &dockerfile)?;
    let new_checksums: String = checksums(staging.path())?
        .into_iter()
        .map(|(line, _)| line + "\n")
        .collect();
    if !force {
        check_not_edited(folder, &new_checksums)?;
    }
    files::write_atomically(
        &staging.path().join(INPUTS_DIR).join(CHECKSUMS_FILE),
        new_checksums.as_bytes(),
    )?;
    files::write_atomically(&dockerfile, rendered.dockerfile.as_bytes())?;
    // The old inputs go into the staging folder, and are removed with it.
    fs::rename(&inputs, staging.path().join("old")).log_error("move the old Dockerfile.d aside");
    fs::rename(staging.path().join(INPUTS_DIR), &inputs).io_context("write", &inputs)
}

/// Fails if an existing file was edited: its hash is neither the recorded one nor the one in
/// `new_checksums`.
fn check_not_edited(folder: &Path, new_checksums: &str) -> Result<()> {
    let recorded_checksums = fs::read_to_string(folder.join(INPUTS_DIR).join(CHECKSUMS_FILE))
        .ok_or_log("read the earlier checksums")
        .unwrap_or_default();
    let known_lines: HashSet<_> = recorded_checksums
        .lines()
        .chain(new_checksums.lines())
        .collect();
    let Some((_, path)) = checksums(folder)?
        .into_iter()
        .find(|(line, _)| !known_lines.contains(line.as_str()))
    else {
        return Ok(());
    };
    let was_generated = fs::read(folder.join("Dockerfile"))
        .ok_or_log("read the existing Dockerfile")
        // `SIGNATURE` is the comment with which every generated Dockerfile starts.
        .is_some_and(|bytes| bytes.starts_with(SIGNATURE.as_bytes()));
    Err(files::overwrite_error(&path, was_generated))
}

/// Returns the [`CHECKSUMS_FILE`] line and the path of each file that rendering into `folder` would
/// replace.
fn checksums(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut lines = Vec::new();
    let roots = [folder.join("Dockerfile"), folder.join(INPUTS_DIR)];
    for entry in roots
        .iter()
        .filter(|root| root.exists())
        .flat_map(|root| WalkDir::new(root).sort_by_file_name())
    {
        let entry = entry.map_err(io::Error::from).io_context("read", folder)?;
        if !entry.file_type().is_file()
            || entry.path() == folder.join(INPUTS_DIR).join(CHECKSUMS_FILE)
        {
            continue;
        }
        // Text is hashed with normalised line endings, because git may have converted them.
        let hash = match files::read_text(entry.path(), 1 << 20) {
            Ok(source) => Sha256::of(&source.text),
            // The file is too large or is not text, so its bytes are hashed.
            Err(_) => {
                Blob::of_file(entry.path())
                    .io_context("read", entry.path())?
                    .sha256
            }
        };
        let names: Vec<_> = entry
            .path()
            .strip_prefix(folder)
            .unwrap_or(entry.path())
            .iter()
            .map(OsStr::to_string_lossy)
            .collect();
        lines.push((
            format!("{hash}  {}", names.join("/").escape_debug()),
            entry.into_path(),
        ));
    }
    Ok(lines)
}

/// Creates a file with a fixed mode, so that the image does not depend on the user's umask.
fn write(path: &Path, mode: u32, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    fs::create_dir_all(files::folder_of(path))?;
    fill(path)?;
    files::set_mode(path, mode)
}

/// Copies a file with its modification time, which `COPY` preserves and `make` relies on.
fn copy_with_time(from: &Path, to: &Path) -> io::Result<()> {
    let mut original = fs::File::open(from)?;
    let mut copy = fs::File::create(to)?;
    io::copy(&mut original, &mut copy)?;
    copy.set_modified(original.metadata()?.modified()?)
}
