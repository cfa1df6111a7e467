//! Checks whether package layers conflict with the image below them, and adds the commands that
//! complete their installation.
//!
//! A package layer, or payload, contains files that were unpacked from debs or wheels without dpkg
//! or pip. It is made without knowing the image that it will be put on, so that images can share
//! it. `below` is always the file listing of that image. A deb's `other_paths` are its files and
//! links that are not in its layer.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read};
use std::sync::Arc;

use pep508_rs::PackageName;

use super::snapshotter::container_read_error;
use super::task::TaskScript;
use super::tree::{FileAccess, FileTree};
use super::unpack::{PackageLayer, UnpackOutput};
use super::wheel::WheelGroup;
use crate::host::docker::BuildContainer;
use crate::model::Result;
use crate::model::shell::shell;
use crate::plan::dockerfile::cached::MOUNT_DIR;
use crate::plan::dockerfile::syntax::shell_quote;
use crate::plan::dockerfile::{ContextContent, ContextInput};

/// The temporary dpkg configuration. Its name sorts last, because the last matching rule wins.
const DPKG_CONFIG_FILE: &str = "/etc/dpkg/dpkg.cfg.d/zzz-cudabox";

pub fn payloads(unpacked: &[Arc<UnpackOutput>]) -> impl Iterator<Item = &PackageLayer> {
    unpacked.iter().filter_map(|output| output.payload.as_ref())
}

/// Returns the positions of the packages whose layer satisfies `predicate`.
fn positions_where(
    unpacked: &[Arc<UnpackOutput>],
    predicate: impl Fn(&PackageLayer) -> bool,
) -> Vec<usize> {
    (0..unpacked.len())
        .filter(|index| unpacked[*index].payload.as_ref().is_some_and(&predicate))
        .collect()
}

/// Returns whether the layer has a folder where the image has a file or a symlink. The layer would
/// replace that symlink, whereas dpkg or pip would have followed it.
fn hides_non_folder(payload: &PackageLayer, below: &FileTree) -> bool {
    payload
        .folders
        .keys()
        .any(|folder| below.has(folder) && below.folder(folder.as_bytes()).is_none())
}

/// Returns the positions of the debs whose layer has a path that the image or another deb also has.
pub fn conflicting_debs(debs: &[Arc<UnpackOutput>], below: &FileTree) -> Vec<usize> {
    let mut path_counts: HashMap<&str, usize> = HashMap::new();
    for path in debs
        .iter()
        .flat_map(|deb| &deb.other_paths)
        .chain(payloads(debs).flat_map(|payload| &payload.files))
    {
        *path_counts.entry(path).or_default() += 1;
    }
    positions_where(debs, |payload| {
        hides_non_folder(payload, below)
            || payload
                .folders
                .keys()
                .any(|folder| path_counts.contains_key(folder.as_str()))
            || payload
                .files
                .iter()
                .any(|file| below.has(file) || path_counts[file.as_str()] > 1)
    })
}

/// The paths for which dpkg has a diversion or a stat override. They have no leading `/`, like the
/// paths in a layer.
pub struct DpkgOverrides(HashSet<String>);

impl DpkgOverrides {
    pub async fn read(container: &BuildContainer<'_>) -> Result<Self> {
        let read = |output: &mut dyn Read| io::read_to_string(output).map_err(container_read_error);
        let command = shell!("packages.sh", print_dpkg_overrides).text();
        let text = container.pipe(Vec::new(), &command, read).await?;
        // A path starts at the first `/` of its line, as in `root crontab 2755 /usr/bin/crontab`.
        Ok(Self(
            text.lines()
                .filter_map(|line| Some(line.split_once('/')?.1.to_owned()))
                .collect(),
        ))
    }

    /// Returns the positions of the debs whose layer has one of these paths.
    pub fn affected_debs(&self, debs: &[Arc<UnpackOutput>]) -> Vec<usize> {
        positions_where(debs, |payload| {
            payload.files.iter().any(|file| self.0.contains(file))
        })
    }
}

/// Configures dpkg, for this script only, to skip the files that are already in the debs' layers.
pub fn exclude_unpacked_files(script: &mut TaskScript, debs: &[Arc<UnpackOutput>]) {
    let exclude_rules = payloads(debs)
        .flat_map(|payload| &payload.files)
        .map(|file| format!("path-exclude=/{file}\n"));
    // `force-unsafe-io` stops dpkg from syncing each file to disk.
    let text = ["force-unsafe-io\n".to_owned()]
        .into_iter()
        .chain(exclude_rules)
        .collect();
    // The configuration is sent as the input file `orders`, and is then copied into place.
    script.inputs.push(ContextInput {
        path: "orders".into(),
        content: ContextContent::Text {
            text,
            executable: false,
        },
    });
    script.commands.insert(
        0,
        format!("install -D -m 644 {MOUNT_DIR}/orders {DPKG_CONFIG_FILE}"),
    );
    script.commands.push(format!("rm {DPKG_CONFIG_FILE}"));
}

/// Returns the existing folders whose owner or mode the layers overwrite, with the original ones.
/// dpkg and pip would have kept that metadata.
pub fn overwritten_folders<'a>(
    unpacked: &'a [Arc<UnpackOutput>],
    below: &FileTree,
) -> Vec<(&'a str, FileAccess)> {
    let modes: BTreeMap<_, _> = payloads(unpacked)
        .flat_map(|payload| &payload.folders)
        .collect();
    let overwritten = modes.into_iter().filter_map(|(folder, mode)| {
        let original = below.folder(folder.as_bytes())?;
        (original != owned_by_root(*mode)).then_some((folder.as_str(), original))
    });
    overwritten.collect()
}

pub fn owned_by_root(mode: u32) -> FileAccess {
    FileAccess {
        mode,
        owner: 0,
        group: 0,
    }
}

/// Prepends commands that restore the [`overwritten_folders`].
pub fn restore_folder_access(
    script: &mut TaskScript,
    unpacked: &[Arc<UnpackOutput>],
    below: &FileTree,
) {
    let restore = |(folder, original): (&str, FileAccess)| {
        let command = shell!(
            "packages.sh",
            restore_access,
            owner = original.owner,
            group = original.group,
            // With five digits, chmod also clears a folder's setuid and setgid bits.
            mode = format!("{:05o}", original.mode),
            folder = shell_quote(&format!("/{folder}")),
        );
        command.text()
    };
    let folders = overwritten_folders(unpacked, below).into_iter();
    script.commands.splice(..0, folders.map(restore));
}

/// Returns whether the image's virtual environment already has one of the group's projects. Only
/// pip knows how to remove the old files.
pub fn is_any_installed(below: &FileTree, group: &WheelGroup) -> bool {
    // An installed project has a `NAME-VERSION.dist-info` or `.egg-info` entry in site-packages.
    let project_of_metadata = |path: &[u8]| {
        let name = str::from_utf8(path)
            .ok()
            .filter(|name| !name.contains('/') && name.ends_with("-info"))?;
        name.split('-').next()?.parse::<PackageName>().ok()
    };
    below
        .descendants(&group.site_packages())
        .filter_map(project_of_metadata)
        .any(|name| group.wheels.iter().any(|wheel| wheel.project == name))
}

/// Returns whether the wheels' layers can be put on the image as they are.
pub fn wheels_fit(wheels: &[Arc<UnpackOutput>], below: &FileTree) -> bool {
    !payloads(wheels).any(|payload| hides_non_folder(payload, below))
}
