//! Writes a rendered Dockerfile and its inputs into a folder.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use walkdir::WalkDir;

use super::{Content, Rendered, SIGNATURE};
use crate::files;
use crate::model::{Blob, IoContext, Result, Sha256};
use crate::plan::LocalFileKind;

/// The folder beside a Dockerfile that holds all that it reads.
pub const INPUTS: &str = "Dockerfile.d";

/// The hash of each file as it was written, by which an edit is noticed.
const CHECKSUMS: &str = "checksums";

pub fn write_folder(rendered: &Rendered, folder: &Path, force: bool) -> Result<()> {
    let (dockerfile, inputs) = (folder.join("Dockerfile"), folder.join(INPUTS));
    let staging =
        fs::create_dir_all(folder).and_then(|()| tempfile::tempdir_in(folder)).or_cannot("write to", folder)?;
    for input in &rendered.inputs {
        let to = staging.path().join(&input.path);
        match &input.content {
            Content::Text { text, executable } => {
                write(&to, files::usual_mode(*executable), |to| fs::write(to, text)).or_cannot("write", &to)?
            }
            Content::Local(from, _) => write(&to, 0o644, |to| fs::copy(from, to).map(drop)).or_cannot("copy", from)?,
            Content::Stored(_) => unreachable!("a Dockerfile that stands alone downloads its packages"),
            Content::LocalFiles(copied) => {
                for (path, kind) in &copied.entries {
                    let (from, to) = (copied.source(path), to.join(path));
                    let written = match kind {
                        LocalFileKind::Folder => fs::create_dir_all(&to),
                        LocalFileKind::File { mode } => write(&to, *mode, |to| copy_with_time(&from, to)),
                        LocalFileKind::Link(target) => {
                            fs::create_dir_all(files::folder_of(&to)).and_then(|()| files::link(target, &to))
                        }
                    };
                    written.or_cannot("copy", &from)?;
                }
            }
        }
    }
    let new_dockerfile = staging.path().join("Dockerfile");
    fs::write(&new_dockerfile, &rendered.dockerfile).or_cannot("write", &dockerfile)?;
    let listing: String = checksums(staging.path())?.into_iter().map(|(line, _)| line + "\n").collect();
    if !force {
        refuse_edits(folder, &listing)?;
    }
    files::write_atomically(&staging.path().join(INPUTS).join(CHECKSUMS), listing.as_bytes())?;
    files::write_atomically(&dockerfile, rendered.dockerfile.as_bytes())?;
    // The old inputs go into the staging folder, and are removed with it.
    fs::rename(&inputs, staging.path().join("old")).ok();
    fs::rename(staging.path().join(INPUTS), &inputs).or_cannot("write", &inputs)
}

/// Refuses to replace a file that is neither as it was last written nor as `listing` says that it will be.
fn refuse_edits(folder: &Path, listing: &str) -> Result<()> {
    let earlier = fs::read_to_string(folder.join(INPUTS).join(CHECKSUMS)).unwrap_or_default();
    let known: HashSet<_> = earlier.lines().chain(listing.lines()).collect();
    let Some((_, path)) = checksums(folder)?.into_iter().find(|(line, _)| !known.contains(line.as_str())) else {
        return Ok(());
    };
    let was_ours = fs::read(folder.join("Dockerfile")).is_ok_and(|bytes| bytes.starts_with(SIGNATURE.as_bytes()));
    Err(files::refusal(&path, was_ours))
}

/// The line of [`CHECKSUMS`] for each file that rendering into `folder` would replace.
fn checksums(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut lines = Vec::new();
    let roots = [folder.join("Dockerfile"), folder.join(INPUTS)];
    for entry in roots.iter().filter(|root| root.exists()).flat_map(|root| WalkDir::new(root).sort_by_file_name()) {
        let entry = entry.map_err(io::Error::from).or_cannot("read", folder)?;
        if !entry.file_type().is_file() || entry.path() == folder.join(INPUTS).join(CHECKSUMS) {
            continue;
        }
        // git may have changed the line ends of a text, which is no edit.
        let hash = match files::read_text(entry.path(), 1 << 20) {
            Ok(source) => Sha256::of(&source.text),
            Err(_) => Blob::of_file(entry.path()).or_cannot("read", entry.path())?.sha256,
        };
        let names: Vec<_> =
            entry.path().strip_prefix(folder).unwrap_or(entry.path()).iter().map(OsStr::to_string_lossy).collect();
        lines.push((format!("{hash}  {}", names.join("/").escape_debug()), entry.into_path()));
    }
    Ok(lines)
}

/// The mode is fixed, since the image would otherwise inherit this user's umask.
fn write(path: &Path, mode: u32, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    fs::create_dir_all(files::folder_of(path))?;
    fill(path)?;
    files::set_mode(path, mode)
}

/// `COPY` keeps the time, by which a step's `make` tells an old program from its newer source.
fn copy_with_time(from: &Path, to: &Path) -> io::Result<()> {
    let mut original = fs::File::open(from)?;
    let mut copy = fs::File::create(to)?;
    io::copy(&mut original, &mut copy)?;
    copy.set_modified(original.metadata()?.modified()?)
}
