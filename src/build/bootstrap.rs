//! Creates a base image from its distribution's debs alone, so that no registry is needed. This is
//! called bootstrapping.
//!
//! dpkg needs a system to run in, so the packages are first extracted as plain files, and then
//! installed over those files. A `Blob` is the hash and size of a file, not its content.

use std::collections::HashSet;
use std::io::{self, Write};

use crate::formats::deb::read_member;
use crate::formats::tar_entries::{self, TarEntry};
use crate::host::docker::upload_error;
use crate::host::store::Store;
use crate::model::facts::Distro;
use crate::model::shell::shell;
use crate::model::{Blob, IoContext, Result};
use crate::plan::dockerfile::{ContextContent, ContextInput, cached};
use crate::plan::lock::Deb;

/// The top-level folders that are symlinks into `/usr`. Older packages still use these paths.
const MERGED_USR_FOLDERS: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

/// Returns the name of the base's layer in progress output and in the image's history.
pub fn title(os: &Distro) -> String {
    format!("{os} base system")
}

/// Returns the commands that install the extracted packages with dpkg.
pub fn commands() -> Vec<String> {
    let mut commands = shell!("bootstrap.sh", install_base).commands();
    commands.extend(cached::cleanup_commands());
    commands
}

/// Returns the debs as the inputs that [`commands`] reads.
pub fn inputs(debs: &[Deb]) -> Vec<ContextInput> {
    debs.iter()
        .map(|deb| ContextInput {
            path: format!("debs/{}.deb", deb.name),
            content: ContextContent::Cached(deb.blob),
        })
        .collect()
}

/// Writes the packages' files as tar entries under `prefix`. Where packages share a path, the first
/// one wins.
pub fn extract_debs(
    out: &mut dyn Write,
    prefix: &str,
    store: &Store,
    debs: impl Iterator<Item = Blob>,
) -> Result<()> {
    let output_path = |path: &[u8]| {
        let is_in_merged_folder = MERGED_USR_FOLDERS
            .iter()
            .any(|name| path.split(|byte| *byte == b'/').next() == Some(name.as_bytes()));
        [
            prefix.as_bytes(),
            if is_in_merged_folder { b"usr/" } else { b"" },
            path,
        ]
        .concat()
    };
    let mut written_paths = HashSet::from([output_path(b"")]);
    let folders = ["usr".to_owned()]
        .into_iter()
        .chain(MERGED_USR_FOLDERS.map(|name| format!("usr/{name}")));
    let folders = folders.map(|path| TarEntry::folder(format!("{prefix}{path}"), 0o755));
    let links = MERGED_USR_FOLDERS
        .map(|name| TarEntry::symlink(format!("{prefix}{name}"), format!("usr/{name}")));
    for entry in folders.chain(links) {
        entry.write(out, io::empty()).map_err(upload_error)?;
        written_paths.insert(entry.path);
    }
    for deb in debs {
        let path = store.path(&deb.sha256);
        let result = read_member(
            store.open(&deb, "a package of the base")?,
            "data.tar",
            |archive| {
                tar_entries::for_each_entry(archive, |mut entry, data| {
                    entry.path = output_path(&entry.path);
                    if entry.is_hard_link() {
                        entry.link = output_path(&entry.link);
                    }
                    if written_paths.insert(entry.path.clone()) {
                        entry.write(out, data)
                    } else {
                        Ok(())
                    }
                })
            },
        );
        match result {
            // A broken pipe means that Docker stopped reading, not that the deb is malformed.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Err(upload_error(error));
            }
            other => other.io_context("unpack", &path)?,
        }
    }
    Ok(())
}
