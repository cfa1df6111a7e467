//! Reads the files that a recipe copies from another image, by the rules of Docker's `COPY --from`.
//!
//! A recipe is the user's YAML description of an image. `Store` is cudabox's cache on disk, and a
//! `Blob` is the hash and size of a file.

use std::collections::HashSet;
use std::io::{self, Read};

use globset::{Glob, GlobMatcher};

use super::log_lookup;
use crate::formats::tar_entries::{self, TarPath};
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::host::store::BlobWriter;
use crate::model::{CacheKey, Cause, Error, Result};
use crate::plan::ImageFiles;
use crate::recipe::CopyOrigin;

const MAX_SYMLINK_DEPTH: usize = 8;

/// What an image has at the path to copy.
enum CopyLookup {
    /// The path is a symlink with this target, which must be followed.
    Symlink(String),
    Missing,
    /// The path is a file or a folder, or a glob that has matches.
    Files {
        /// The file's name, if the path is a single file.
        file: Option<String>,
        /// The paths of the ELF executables and shared libraries.
        programs: Vec<String>,
    },
}

/// Returns the files at `path` in `image`, as a cached tar. The last component may be a glob.
/// `origin` is how the recipe refers to `image`, and is used only in messages.
pub async fn read_files(
    context: &Context,
    origin: &CopyOrigin,
    image: &DockerImage,
    path: &str,
) -> Result<ImageFiles> {
    let store = &context.store;
    let key = CacheKey::new("files of an image", (path, &image.layers));
    let cached = store
        .get_record::<ImageFiles>(key)
        .filter(|files| store.has(&files.archive));
    log_lookup(format_args!("{path} of {origin}"), key, cached.is_some());
    if let Some(files) = cached {
        return Ok(files);
    }

    let (folder, file_name) = path.rsplit_once('/').unwrap_or_default();
    let pattern = file_name
        .contains(['*', '?', '['])
        .then(|| Glob::new(file_name))
        .transpose();
    let pattern = pattern
        .map_err(|error| Error::input(error.to_string(), "correct the path of that `copy`"))?;
    let mut path_to_archive = if pattern.is_some() { folder } else { path }.to_owned();
    let copy_error = |error: io::Error| {
        let message = format!("cannot copy {path} from {origin}: {error}");
        Error::external(
            Cause::Docker,
            message,
            "check the disk's free space, or copy the whole folder",
        )
    };

    let container = context.engine().await?.create_unstarted(&image.id).await?;
    // Docker archives a symlink itself rather than its target, so each pass follows one link.
    for _ in 0..MAX_SYMLINK_DEPTH {
        let mut out = store.writer()?;
        let is_root = path_to_archive.trim_matches('/').is_empty();
        let selector = EntrySelector {
            is_root,
            pattern: pattern.as_ref().map(Glob::compile_matcher),
        };
        let select_entries = move |tar: &mut dyn Read| (selector.copy_entries(tar, &mut out), out);
        let Some((lookup, out)) = container
            .read_archive(if is_root { "/" } else { &path_to_archive }, select_entries)
            .await?
        else {
            break;
        };
        match lookup.map_err(copy_error)? {
            CopyLookup::Missing => break,
            CopyLookup::Symlink(target) if target.starts_with('/') => path_to_archive = target,
            CopyLookup::Symlink(target) => {
                let (parent, _) = path_to_archive.rsplit_once('/').unwrap_or_default();
                path_to_archive = format!("{parent}/{target}");
            }
            CopyLookup::Files { file, programs } => {
                // The two names can differ if a symlink was followed.
                let file = file.map(|archived_name| (archived_name, file_name.to_owned()));
                let files = ImageFiles {
                    archive: out.finish()?,
                    file,
                    programs,
                };
                store.put_record(key, &files)?;
                return Ok(files);
            }
        }
    }
    let fix = format!(
        "write the path from the image's root; `cudabox shell {}` shows its files",
        image.id
    );
    Err(Error::refused(
        Cause::StepFailed,
        format!("{origin} has no {path} to copy"),
        fix,
    ))
}

/// Selects the entries to copy from Docker's tar of a path.
struct EntrySelector {
    /// Whether the archived path is `/`. If not, every entry starts with that path's last
    /// component: the tar of `/usr/lib` has entries such as `lib/libc.so`.
    is_root: bool,
    /// The glob in the last component of the path to copy, if there is one.
    pattern: Option<GlobMatcher>,
}

impl EntrySelector {
    /// Returns an entry's path in the copy, or `None` if the pattern excludes the entry.
    ///
    /// As with `COPY`, a folder contributes only its contents. For both `/opt/app` and `/opt/a*`,
    /// the file `/opt/app/bin/run` becomes `bin/run`.
    fn destination(&self, path: &[u8], is_folder: bool) -> Option<TarPath> {
        let relative = if self.is_root {
            path
        } else {
            split_first_component(path).1
        };
        let Some(pattern) = &self.pattern else {
            return Some(relative.to_vec());
        };
        let (name, rest) = split_first_component(relative);
        if name.is_empty() || !pattern.is_match(to_text(name)) {
            return None;
        }
        Some(
            if rest.is_empty() && !is_folder {
                name
            } else {
                rest
            }
            .to_vec(),
        )
    }

    /// Writes the selected entries of `tar` to `out`.
    fn copy_entries(&self, tar: &mut dyn Read, out: &mut BlobWriter) -> io::Result<CopyLookup> {
        let mut symlink_target = None;
        let mut file = None;
        let mut programs = Vec::new();
        let mut written_paths = HashSet::new();
        let mut has_match = false;

        tar_entries::for_each_entry(tar, |mut entry, data| {
            let kind = entry.kind();
            let is_requested_path = !self.is_root && !entry.path.contains(&b'/');
            let path = if is_requested_path && kind.is_symlink() {
                symlink_target = Some(to_text(&entry.link));
                None
            } else if is_requested_path && kind.is_file() && self.pattern.is_none() {
                file = Some(to_text(&entry.path));
                Some(entry.path.clone())
            } else {
                self.destination(&entry.path, kind.is_dir())
            };
            has_match |= path.is_some();
            let Some(path) = path.filter(|path| !path.is_empty()) else {
                return Ok(());
            };

            if entry.is_hard_link() {
                let target = self
                    .destination(&entry.link, false)
                    .filter(|target| written_paths.contains(target));
                entry.link = target.ok_or_else(|| {
                    io::Error::other(format!(
                        "{} is a hard link to a file that is not copied",
                        to_text(&path)
                    ))
                })?;
            }

            // Bytes 16 and 17 of an ELF file are its type: 2 is an executable, and 3 a shared
            // object.
            let mut first_bytes = Vec::new();
            data.take(18).read_to_end(&mut first_bytes)?;
            if matches!(first_bytes[..], [0x7f, b'E', b'L', b'F', .., 2 | 3, 0]) {
                programs.push(to_text(&path));
            }

            written_paths.insert(path.clone());
            entry.path = path;
            entry.header.set_mtime(entry.modified);
            entry.write(out, first_bytes.chain(data))
        })?;
        tar_entries::write_end(out)?;

        Ok(match symlink_target {
            Some(target) => CopyLookup::Symlink(target),
            None if has_match => CopyLookup::Files { file, programs },
            None => CopyLookup::Missing,
        })
    }
}

fn split_first_component(path: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = path.splitn(2, |byte| *byte == b'/');
    (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    )
}

fn to_text(path: &[u8]) -> String {
    String::from_utf8_lossy(path).into_owned()
}
