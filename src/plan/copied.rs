//! The files that a `copy` step takes.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;
use walkdir::WalkDir;

use super::{Decision, Dockerignore, git_version};
use crate::files::{self, is_credential_file, is_private_folder};
use crate::model::{Cause, Error, Finding, IoContext, Result, listed};
use crate::recipe::CopySource;

const PRIVATE_MODE: u32 = 0o600;

#[derive(Clone, Debug)]
pub struct LocalFiles {
    pub is_folder: bool,
    /// The folder that the entries' paths are relative to. [`Self::source`] says where each is read.
    pub root: PathBuf,
    /// Sorted, so that a folder comes before what is in it.
    pub entries: Vec<(PathBuf, LocalFileKind)>,
    /// The mode of every file, if the step gives one or names a credential.
    pub mode: Option<u32>,
    /// The credentials in the folder, which are not among the entries.
    left_out: Vec<PathBuf>,
    /// The folder that holds the stand-in for `.git`.
    generated: Option<Arc<TempDir>>,
}

#[derive(Clone, Debug)]
pub enum LocalFileKind {
    Folder,
    File { mode: u32 },
    Link(PathBuf),
}

impl LocalFiles {
    /// A recipe may come from someone else, so it can take nothing from outside its own folder.
    pub fn gather(source: &CopySource, skip: Option<&Path>) -> Result<Self> {
        let CopySource { folder, path, .. } = source;
        let folder = folder.canonicalize().or_cannot("read", folder)?;
        let start = folder.join(path).canonicalize().map_err(|error| {
            Error::input(
                format!("cannot copy {}: {error}", path.display()),
                "name one file or folder, relative to the recipe",
            )
        })?;
        let Ok(below) = start.strip_prefix(&folder) else {
            return Err(Error::input(
                format!("{} is outside the recipe's folder", path.display()),
                "move it there, or move the recipe up",
            ));
        };
        let is_folder = start.is_dir();
        let names_credential = below.ancestors().any(is_private_folder) || (start.is_file() && is_credential(&start)?);
        // A link is followed, and a link with a harmless name must not bring in a credential.
        if names_credential && !path.iter().any(|name| below.iter().any(|real| real.eq_ignore_ascii_case(name))) {
            let message = format!("{} is a link to {}, which holds credentials", path.display(), below.display());
            return Err(Error::input(message, "to copy that, give its own path"));
        }
        let mut copied = Self {
            is_folder,
            root: if is_folder { start.clone() } else { files::folder_of(&start).to_owned() },
            entries: Vec::new(),
            mode: source.mode.or(names_credential.then_some(PRIVATE_MODE)),
            left_out: Vec::new(),
            generated: None,
        };
        // What a bundle holds was chosen when it was exported.
        let is_bundled = source.recipes.is_empty();
        let ignore = if is_bundled { Dockerignore::default() } else { Dockerignore::of(&folder, &source.recipes)? };
        let leaves_out_credentials = !is_bundled && !names_credential;
        let skip = skip.and_then(|skip| skip.canonicalize().ok());

        let mut above: Vec<_> = below.ancestors().skip(1).filter(|path| !path.as_os_str().is_empty()).collect();
        above.reverse();
        // The decision on each folder above the current entry, outermost first.
        let mut decisions = vec![above.iter().fold(Decision::default(), |parent, path| ignore.decide(path, &parent))];
        let mut walk = WalkDir::new(&start).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            let entry = entry.map_err(std::io::Error::from).or_cannot("read", &start)?;
            let (path, kind) = (entry.path(), entry.file_type());
            let in_folder = path.strip_prefix(&folder).unwrap_or(path);
            decisions.truncate(entry.depth() + 1);
            let mut decision = Decision::default();
            if path != folder {
                decision = ignore.decide(in_folder, &decisions[entry.depth()]);
            }
            let is_excluded = decision.is_excluded;
            decisions.push(decision);

            let is_private = leaves_out_credentials
                && entry.depth() > 0
                && (is_private_folder(path) || (kind.is_file() && !is_excluded && is_credential(path)?));
            let is_skipped = is_private || Some(path) == skip.as_deref();
            if kind.is_dir() && (is_skipped || (is_excluded && !ignore.may_include_below(in_folder))) {
                walk.skip_current_dir();
            }
            if is_private && !is_excluded {
                copied.left_out.push(path.to_owned());
            }
            if !is_skipped && !is_excluded {
                copied.add(path, kind)?;
            }
        }
        if copied.entries.is_empty() {
            return Err(Error::input(format!("there is nothing to copy in {}", path.display()), "check .dockerignore"));
        }
        Ok(copied)
    }

    fn add(&mut self, path: &Path, kind: fs::FileType) -> Result<()> {
        let kind = if kind.is_dir() {
            LocalFileKind::Folder
        } else if kind.is_symlink() {
            LocalFileKind::Link(fs::read_link(path).or_cannot("read", path)?)
        } else if kind.is_file() {
            LocalFileKind::File { mode: self.mode.unwrap_or_else(|| files::usual_mode(files::is_executable(path))) }
        } else {
            // An image has no use for this machine's sockets and pipes.
            return Ok(());
        };
        self.entries.push((path.strip_prefix(&self.root).unwrap_or(path).to_owned(), kind));
        Ok(())
    }

    /// Where an entry is on this machine.
    pub fn source(&self, entry: &Path) -> PathBuf {
        match &self.generated {
            Some(folder) if entry == Path::new(git_version::ARCHIVE) => folder.path().join(entry),
            _ => self.root.join(entry),
        }
    }

    /// The paths on this machine of the regular files.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let files = self.entries.iter().filter(|(_, kind)| matches!(kind, LocalFileKind::File { .. }));
        files.map(|(entry, _)| self.source(entry))
    }

    /// Adds a stand-in for the `.git` that was left out, if the project or the later steps' `scripts` need one.
    pub(super) fn add_git_version(&mut self, scripts: &str) -> Result<()> {
        if !self.left_out.contains(&self.root.join(".git")) {
            return Ok(());
        }
        let scratch = tempfile::tempdir().or_cannot("write to", &std::env::temp_dir())?;
        let paths = self.entries.iter().map(|(path, _)| path.as_path()).collect();
        let written = git_version::write_stand_in(&self.root, &paths, scripts, scratch.path());
        if written.or_cannot("take the version from git in", &self.root)? {
            let position = self.entries.partition_point(|(path, _)| path.as_path() < Path::new(git_version::ARCHIVE));
            let mode = self.mode.unwrap_or(files::usual_mode(false));
            self.entries.insert(position, (git_version::ARCHIVE.into(), LocalFileKind::File { mode }));
            self.generated = Some(Arc::new(scratch));
        }
        Ok(())
    }

    pub(super) fn has_git_version(&self) -> bool {
        self.is_folder && self.entries.iter().any(|(path, _)| path == Path::new(git_version::ARCHIVE))
    }

    /// Says which credentials were left out, if any were.
    pub(super) fn note(&self) -> Option<Finding> {
        if self.left_out.is_empty() {
            return None;
        }
        let names =
            listed(self.left_out.iter().map(|path| path.strip_prefix(&self.root).unwrap_or(path).display()), "and");
        let note = Finding::note(Cause::Credential, format!("`copy` leaves out {names}, which may hold credentials"));
        Some(note.fix("to copy one, name it in a step of its own"))
    }
}

fn is_credential(file: &Path) -> Result<bool> {
    is_credential_file(file).or_cannot("read", file)
}
