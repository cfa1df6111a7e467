//! Runs the tasks that install debs.
//!
//! Each task first tries layers that were unpacked on this machine, and leaves a deb to dpkg where
//! its layer would conflict with the image.
//!
//! A task is one unit of a build, such as installing a group of packages, whose layers are cached
//! together. The stack is the layers built so far. A stripped deb is a copy of a deb in which the
//! large files are empty, because they are in a layer of their own. `below` is the file listing of
//! the image before the task. A package's `payload` is the layer of its unpacked files. A `Blob` is
//! the hash and size of a file, not its content.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::try_join_all;

use super::conflicts::{self, DpkgOverrides};
use super::deb::DebInput;
use super::runner::TaskRunner;
use super::snapshotter::{LayerSplit, TaskOutput};
use super::task::TaskScript;
use super::tree::FileTree;
use super::unpack::{UnpackInput, UnpackOutput, map_unpack_error};
use crate::build::bootstrap;
use crate::formats::tar_entries;
use crate::host::docker::NetworkAccess;
use crate::host::store::run_blocking;
use crate::model::{Blob, LogError, Result};
use crate::plan::dockerfile::ContextContent;
use crate::plan::dockerfile::cached::MOUNT_DIR;
use crate::plan::layers::create_venv_command;

impl TaskRunner<'_, '_> {
    /// Creates the base: extracts its debs into a temporary layer, and runs dpkg on top of that.
    pub(super) async fn bootstrap(&mut self, debs: &[DebInput]) -> Result<TaskOutput> {
        let jobs = debs
            .iter()
            .map(|deb| self.unpacker.start(UnpackInput::Deb(deb.clone())));
        let unpacked = try_join_all(jobs).await?;
        let script = with_stripped_debs(&self.task.script, debs, &unpacked);

        let store = self.request.context.store.clone();
        let temporary_layer = run_blocking(move || {
            let mut layer = store.writer()?;
            bootstrap::extract_debs(
                &mut layer,
                "",
                &store,
                unpacked.iter().filter_map(|deb| deb.stripped_deb),
            )?;
            map_unpack_error(tar_entries::write_end(&mut layer), &store, "the base")?;
            layer.finish()
        })
        .await?;

        let mut snapshotter = self
            .start_container(
                &[temporary_layer],
                &script,
                Some(MOUNT_DIR),
                NetworkAccess::None,
            )
            .await?;
        self.run_script(&snapshotter, &script, NetworkAccess::None)
            .await?;
        // The temporary layer is discarded, so every file counts as new.
        snapshotter.before = FileTree::default();
        self.commit(snapshotter, LayerSplit::Single).await
    }

    /// Runs the task's install script on top of the layers of the debs' large files.
    pub(super) async fn install_packages(&mut self, mut debs: Vec<DebInput>) -> Result<TaskOutput> {
        // `split` is set for a deb whose large files get a layer of their own.
        let has_large_debs = debs.iter().any(|deb| deb.split.is_some());
        let below = if has_large_debs {
            self.take_file_tree().await?
        } else {
            FileTree::default()
        };
        self.wait_for_downloads().await?;

        // Each pass either succeeds, or stops splitting the debs that conflict and tries again.
        loop {
            let inputs = debs.iter().cloned().map(UnpackInput::Deb).collect();
            let (unpacked, layers) = self.unpack_and_load(inputs).await?;
            let mut conflicting = conflicts::conflicting_debs(&unpacked, &below);
            if conflicting.is_empty() {
                let mut script = with_stripped_debs(&self.task.script, &debs, &unpacked);
                conflicts::exclude_unpacked_files(&mut script, &unpacked);
                conflicts::restore_folder_access(&mut script, &unpacked, &below);
                let snapshotter = self
                    .start_container(&layers, &script, Some(MOUNT_DIR), NetworkAccess::None)
                    .await?;

                // A conflict may be what made the script fail, so conflicts are checked first.
                let result = self
                    .run_script(&snapshotter, &script, NetworkAccess::None)
                    .await;
                if !layers.is_empty() {
                    conflicting = DpkgOverrides::read(&snapshotter.container)
                        .await?
                        .affected_debs(&unpacked);
                }
                if conflicting.is_empty() {
                    result?;
                    let creates_venv = script.commands.contains(&create_venv_command());
                    let with_python = creates_venv.then(|| snapshotter.container.clone());
                    let output = self
                        .commit(snapshotter, LayerSplit::SeparateEtcAndVar)
                        .await?;
                    // This container now has Python, so it can compile the wheels' modules. That
                    // waits for the commit, whose `find` can fail while Docker receives an upload.
                    if let Some(container) = with_python {
                        self.start_compiling_ahead(self.later_tasks, Some(&container))
                            .await?;
                        self.stack.release(container);
                    }
                    return Ok(output.with_layers_below(layers));
                }
                result.log_error("install packages whose layers conflict with dpkg's overrides");
            }

            // dpkg would have treated these debs' files differently, so it must install them
            // unsplit.
            for position in conflicting {
                let deb = &mut debs[position];
                tracing::debug!(
                    "leaving all of {} to dpkg, because its layer conflicts",
                    deb.name
                );
                deb.split = None;
            }
        }
    }

    /// Waits for packages to be unpacked, and returns the results and their layers. Docker loads
    /// each layer in the background as soon as it is ready.
    pub(super) async fn unpack_and_load(
        &mut self,
        inputs: Vec<UnpackInput>,
    ) -> Result<(Vec<Arc<UnpackOutput>>, Vec<Blob>)> {
        let jobs: Vec<_> = inputs
            .into_iter()
            .map(|input| self.unpacker.start(input))
            .collect();
        let mut unpacked = Vec::new();
        let mut layers = Vec::new();
        for (position, job) in jobs.into_iter().enumerate() {
            let output = job.await?;
            for layer in output.layers() {
                if position < self.task.lowered_count {
                    self.stack.lowerable.insert(layer);
                }
                layers.push(layer);
                self.stack.preload(&layers).await?;
            }
            unpacked.push(output);
        }
        Ok((unpacked, layers))
    }
}

/// Returns a copy of `script` that reads the stripped debs in place of the original ones.
fn with_stripped_debs(
    script: &TaskScript,
    debs: &[DebInput],
    unpacked: &[Arc<UnpackOutput>],
) -> TaskScript {
    let stripped: HashMap<_, _> = debs
        .iter()
        .zip(unpacked)
        .filter_map(|(deb, output)| Some((deb.blob, output.stripped_deb?)))
        .collect();
    let mut script = script.clone();
    for input in &mut script.inputs {
        if let ContextContent::Cached(blob) = &mut input.content {
            *blob = *stripped.get(blob).unwrap_or(blob);
        }
    }
    script
}
