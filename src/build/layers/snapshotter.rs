//! Starts a container of the layers so far, and turns what a script changed in it into layers.
//!
//! A task is one unit of a build, such as installing a group of packages, whose layers are cached
//! together. A step is one of the user's own instructions, such as `run` or `copy`. A listing
//! (`FileTree`) is the metadata of every file in a container. A `Blob` is a file's hash and size.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::rc::Rc;

use futures::future::OptionFuture;
use serde::{Deserialize, Serialize};

use super::bytecode::SharedContainer;
use super::mtimes::{BYTECODE_HEADER_BYTES, LayerMtimes, MtimeChanges, MtimeOverrides};
use super::task::TaskScript;
use super::time_window::{FileOrigin, TimeWindow};
use super::tree::{FileTree, TreeChanges, mount_point_access};
use crate::build::inputs::{self, CopyTimes};
use crate::formats::tar_entries::{self, EPOCH, TarEntry, TarPath};
use crate::host::Context;
use crate::host::docker::{BuildContainer, Container, ImageId, NetworkAccess};
use crate::model::shell::shell;
use crate::model::{Blob, Cause, Error, HashingReader, IoContext, Result};

/// The result of a task. It is stored in the cache as JSON.
#[derive(Default, Serialize, Deserialize)]
pub struct TaskOutput {
    pub layers: Vec<Blob>,
    #[serde(rename = "effect")]
    pub mtime_changes: MtimeChanges,
    /// The image's variables as `NAME=value` lines, if the task has activated a conda environment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<Vec<String>>,
}

impl TaskOutput {
    /// Inserts other layers of the same task below this output's layers.
    pub fn with_layers_below(self, layers: Vec<Blob>) -> Self {
        Self {
            layers: [layers, self.layers].concat(),
            ..self
        }
    }

    /// Returns the total size of the layers in bytes.
    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.size).sum()
    }
}

/// What determines the mtimes of a step's files. The files of other tasks all get [`EPOCH`].
pub struct StepTiming<'a> {
    pub mtimes: &'a MtimeOverrides,
    pub origin: &'a FileOrigin,
    pub window: TimeWindow,
}

/// A build container, and the listing of its files from before the script ran.
pub struct Snapshotter<'a> {
    context: &'a Context,
    image: ImageId,
    /// The folder that receives the script's input files. It is left out of listings and layers.
    volume: Option<&'static str>,
    pub container: SharedContainer<'a>,
    pub before: FileTree,
    /// A second container of the image, in which nothing runs that changes a file.
    original: Option<BuildContainer<'a>>,
}

/// How a container's changes are divided into layers.
#[derive(Clone, Copy)]
pub enum LayerSplit {
    Single,
    /// `/etc` and `/var` get a layer of their own. They hold dpkg's records of all the layers
    /// below, so they change whenever any of those does.
    SeparateEtcAndVar,
}

impl<'a> Snapshotter<'a> {
    /// Starts a container, sends the script's inputs to `volume`, and lists the files. If `mtimes`
    /// is given, the files in it are first touched to have those mtimes.
    ///
    /// `expects_comparison` starts the container for [`Self::confirm_changes`] at the same time.
    /// Docker syncs its disk whenever it creates one, which takes seconds while layers are written.
    pub async fn start(
        context: &'a Context,
        image: ImageId,
        volume: Option<&'static str>,
        script: &TaskScript,
        network: NetworkAccess,
        mtimes: Option<&MtimeOverrides>,
        expects_comparison: bool,
    ) -> Result<Self> {
        let engine = context.engine().await?;
        let original = expects_comparison
            .then(|| engine.start_build_container(&image, None, NetworkAccess::None));
        let (container, original) = tokio::join!(
            engine.start_build_container(&image, volume, network),
            OptionFuture::from(original)
        );
        let (container, original) = (container?, original.transpose()?);
        tracing::debug!("started a build container");
        if let Some(touch_script) = mtimes
            .map(MtimeOverrides::touch_script)
            .filter(|script| !script.is_empty())
        {
            container.pipe(touch_script, "sh -e", |_| Ok(())).await?;
        }
        let store = context.store.clone();
        let TaskScript { inputs, hashes, .. } = script.clone();
        let send = async {
            match volume {
                Some(volume) if !inputs.is_empty() => {
                    container
                        .upload_tar(volume, move |tar| {
                            inputs::write_verified(
                                tar,
                                &store,
                                &inputs,
                                &hashes,
                                CopyTimes::ByPosition,
                            )
                        })
                        .await
                }
                _ => Ok(()),
            }
        };
        let before = match tokio::join!(list_files(&container, volume), send) {
            (_, Err(error)) => return Err(error),
            (Ok(before), _) => before,
            // A temporary folder of Docker's may have vanished while `find` was running.
            (Err(error), _) => {
                tracing::debug!("listing the container's files again after: {error}");
                list_files(&container, volume).await?
            }
        };
        tracing::debug!("sent the script's inputs, and listed the container's files");
        Ok(Self {
            context,
            image,
            volume,
            container: Rc::new(container),
            before,
            original,
        })
    }

    /// Returns the script's container, and the container for comparison, whose removal has begun.
    pub fn into_containers(self) -> (SharedContainer<'a>, Option<Container<'a>>) {
        let original = self.original.map(BuildContainer::begin_removal);
        (self.container, original)
    }

    /// Returns the layers of the container's changes, and the new listing of its files.
    pub async fn commit(
        &mut self,
        split: LayerSplit,
        timing: Option<StepTiming<'_>>,
    ) -> Result<(TaskOutput, FileTree)> {
        let after = list_files(&self.container, self.volume).await?;
        let mut changes = after.changes_since(&self.before);
        tracing::debug!(
            written = changes.written.len(),
            unconfirmed = changes.unconfirmed.len(),
            "listed the script's changes"
        );
        self.confirm_changes(&mut changes).await?;
        let is_in_etc_var_layer = |path: &[u8]| {
            matches!(split, LayerSplit::SeparateEtcAndVar)
                && matches!(
                    path.split(|byte| *byte == b'/').next(),
                    Some(b"etc" | b"var")
                )
        };
        let (layer_mtimes, mtime_changes) = match &timing {
            Some(StepTiming {
                mtimes,
                origin,
                window,
            }) => mtimes.assign(&changes, &self.before, &after, origin, *window),
            None => Default::default(),
        };
        let default_mtime = timing.map_or(EPOCH, |timing| timing.window.time);
        let (main_layer, etc_var_layer) = tokio::try_join!(
            self.write_layer(
                &changes,
                |path| !is_in_etc_var_layer(path),
                &layer_mtimes,
                default_mtime
            ),
            self.write_layer(&changes, is_in_etc_var_layer, &layer_mtimes, default_mtime)
        )?;
        Ok((
            TaskOutput {
                layers: main_layer.into_iter().chain(etc_var_layer).collect(),
                mtime_changes,
                environment: None,
            },
            after,
        ))
    }

    /// Decides whether the unconfirmed files, of which only the ctime changed, really differ. They
    /// are compared with the same files in a fresh container.
    ///
    /// The listing cannot tell: `find` shows no extended attributes, some storage drivers update
    /// the ctime of a file that was only opened, and `mv` may replace a file with another of the
    /// same size and mtime.
    async fn confirm_changes(&mut self, changes: &mut TreeChanges) -> Result<()> {
        if changes.unconfirmed.is_empty() {
            return Ok(());
        }
        let original = match self.original.take() {
            Some(original) => original,
            None => {
                let engine = self.context.engine().await?;
                let starting = engine.start_build_container(&self.image, None, NetworkAccess::None);
                starting.await?
            }
        };
        let original = self.original.insert(original);
        let unconfirmed = std::mem::take(&mut changes.unconfirmed);
        let (old, new) = tokio::try_join!(
            fingerprint(original, &unconfirmed),
            fingerprint(&self.container, &unconfirmed)
        )?;
        for path in unconfirmed {
            match (old.get(&path), new.get(&path)) {
                (old, new) if old == new => {}
                (Some(old), Some(new)) if old.bytes == new.bytes => {
                    changes.add_metadata_change(path)
                }
                _ => {
                    changes.written.insert(path);
                }
            }
        }
        Ok(())
    }

    /// Writes a layer of the changes that `include` selects, or returns `None` if there are none.
    /// A file that is not in `mtimes` gets `default_mtime`.
    async fn write_layer(
        &self,
        changes: &TreeChanges,
        include: impl Fn(&[u8]) -> bool,
        mtimes: &LayerMtimes,
        default_mtime: u64,
    ) -> Result<Option<Blob>> {
        let (paths, removed) = changes.select(include);
        if paths.is_empty() && removed.is_empty() {
            return Ok(None);
        }
        let store = self.context.store.clone();
        let mtimes = mtimes.clone();
        let write = move |archive: &mut dyn Read| {
            let mut layer = store.writer()?;
            archive_to_layer(archive, &mut layer, &removed, &mtimes, default_mtime)
                .io_context("write a layer in", store.root())?;
            Ok(layer)
        };
        let layer = self
            .container
            .pipe(nul_terminated(paths), &archive_command(), write)
            .await?;
        layer.finish().map(Some)
    }
}

fn archive_command() -> String {
    shell!("snapshot.sh", archive_files).text()
}

/// Copies a container's archive into a layer with reproducible mtimes, and appends a whiteout for
/// each removed path. A whiteout is a `.wh.NAME` entry, which deletes `NAME` from the layers below.
fn archive_to_layer(
    archive: &mut dyn Read,
    layer: &mut dyn Write,
    removed: &[TarPath],
    mtimes: &LayerMtimes,
    default_mtime: u64,
) -> io::Result<()> {
    tar_entries::for_each_entry(archive, |mut entry, data| {
        entry.header.set_mtime(
            mtimes
                .files
                .get(&entry.path)
                .copied()
                .unwrap_or(default_mtime),
        );
        if let Some(access) = mount_point_access(&entry.path) {
            entry.header.set_mode(access.mode);
            entry.header.set_uid(access.owner.into());
            entry.header.set_gid(access.group.into());
        }
        let mut bytecode_header = Vec::new();
        if let Some(source_mtime) = mtimes.bytecode_sources.get(&entry.path) {
            data.take(BYTECODE_HEADER_BYTES)
                .read_to_end(&mut bytecode_header)?;
            source_mtime.patch_bytecode(&mut bytecode_header);
        }
        entry.write(layer, bytecode_header.chain(data))
    })?;
    for path in removed {
        TarEntry::whiteout(path).write(layer, io::empty())?;
    }
    tar_entries::write_end(layer)
}

/// The parts of a file that a layer stores and that a listing does not show.
#[derive(Clone, PartialEq)]
struct FileFingerprint {
    /// The hash and size of the file's content.
    bytes: Blob,
    /// The extended attributes.
    attributes: Vec<(String, Vec<u8>)>,
    /// The major and minor numbers of a device file.
    device: [Option<u32>; 2],
}

/// Returns the fingerprint of each path in the container. A hard link gets its target's.
async fn fingerprint(
    container: &BuildContainer<'_>,
    paths: &[TarPath],
) -> Result<HashMap<TarPath, FileFingerprint>> {
    let read = |archive: &mut dyn Read| {
        let mut fingerprints: HashMap<TarPath, FileFingerprint> = HashMap::new();
        tar_entries::for_each_entry(archive, |entry, data| {
            let mut hashing = HashingReader::new(data);
            io::copy(&mut hashing, &mut io::sink())?;
            let link_target = if entry.is_hard_link() {
                fingerprints.get(&entry.link).cloned()
            } else {
                None
            };
            // Only a device has these numbers, and the fields of other entries do not parse.
            let device = [entry.header.device_major(), entry.header.device_minor()]
                .map(|number| number.ok().flatten());
            let fingerprint = FileFingerprint {
                bytes: hashing.hasher.blob(),
                attributes: Vec::from_iter(entry.attributes),
                device,
            };
            fingerprints.insert(entry.path, link_target.unwrap_or(fingerprint));
            Ok(())
        })
        .map_err(container_read_error)?;
        Ok(fingerprints)
    };
    container
        .pipe(nul_terminated(paths), &archive_command(), read)
        .await
}

/// Returns the newest mtime among an image's files, ignoring any that is later than `latest`.
pub async fn newest_mtime(context: &Context, image: &ImageId, latest: u64) -> Result<u64> {
    let container = context
        .engine()
        .await?
        .start_build_container(image, None, NetworkAccess::None)
        .await?;
    let tree = list_files(&container, None).await?;
    Ok(tree
        .files()
        .map(|file| file.modified.as_secs())
        .filter(|time| *time <= latest)
        .max()
        .unwrap_or_default())
}

async fn list_files(container: &BuildContainer<'_>, volume: Option<&str>) -> Result<FileTree> {
    container
        .pipe(Vec::new(), &FileTree::list_command(volume), |listing| {
            FileTree::read(BufReader::new(listing)).map_err(container_read_error)
        })
        .await
}

pub fn nul_terminated(paths: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    paths
        .into_iter()
        .flat_map(|path| [path.as_ref(), b"\0"].concat())
        .collect()
}

pub fn container_read_error(error: io::Error) -> Error {
    Error::external(
        Cause::Docker,
        format!("cannot read the container's files: {error}"),
        "see the Docker daemon's log",
    )
}
