//! Runs the tasks that install wheels.
//!
//! The wheels are unpacked into layers on this machine, and pip installs them only if those layers
//! would conflict with the image.
//!
//! A task is one unit of a build, such as installing a group of packages, whose layers are cached
//! together. The stack is the layers built so far. `below` is the file listing of the image before
//! the task. A `payload` is a layer of unpacked files.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::bytecode::{self, BytecodeJob, SharedContainer};
use super::conflicts::{self, owned_by_root, payloads};
use super::runner::TaskRunner;
use super::snapshotter::TaskOutput;
use super::task::{Task, TaskKind};
use super::tree::FileTree;
use super::unpack::{UnpackInput, UnpackOutput};
use super::wheel::WheelGroup;
use crate::formats::tar_entries;
use crate::host::docker::NetworkAccess;
use crate::model::{Blob, CacheKey, Result};
use crate::plan::layers::DuplicateLibraries;

impl<'a> TaskRunner<'a, '_> {
    /// Unpacks wheels into layers and compiles their modules, or else installs them with pip.
    pub(super) async fn install_wheels(
        &mut self,
        mut groups: Vec<WheelGroup>,
        duplicates: Option<&DuplicateLibraries>,
    ) -> Result<TaskOutput> {
        if self.task.is_local() {
            return self.install_local_wheels(groups).await;
        }
        let mut below = self.take_file_tree().await?;
        if !is_any_installed(&below, &groups) {
            let tasks = [self.task].into_iter().chain(self.later_tasks);
            self.start_compiling_ahead(tasks, None).await?;
            if let Some(duplicates) = duplicates {
                self.link_duplicates(&mut groups, duplicates).await?;
            }
            let inputs = groups.iter().cloned().map(UnpackInput::Wheels).collect();
            let (mut unpacked, _) = self.unpack_and_load(inputs).await?;
            unpacked.extend(self.bytecode(&groups, &unpacked).await?);
            if conflicts::wheels_fit(&unpacked, &below) {
                let mut layers = Vec::from_iter(payloads(&unpacked).map(|payload| payload.layer));
                layers.extend(self.restoring_layer(&unpacked, &below)?);
                add_payloads(&mut below, &unpacked);
                self.stack.tree = Some(below);
                return Ok(TaskOutput::default().with_layers_below(layers));
            }
        }
        tracing::debug!("installing with pip, because the wheels conflict with the image");
        // With no debs, this only runs the task's script, which calls pip.
        self.install_packages(Vec::new()).await
    }

    /// Starts compiling the modules of those `tasks` that install locked wheels, up to the first that
    /// may change the Python. Without a `container`, one is started from the layers built so far.
    pub(super) async fn start_compiling_ahead(
        &mut self,
        tasks: impl IntoIterator<Item = &Task>,
        container: Option<&SharedContainer<'a>>,
    ) -> Result<()> {
        for task in tasks.into_iter().take_while(|it| !it.may_change_python()) {
            // With duplicate libraries, the wheels' layers are not known yet.
            if let TaskKind::Wheels(groups, None) = &task.kind
                && !task.is_local()
                && !self.compilations.has(task.key)
            {
                let container = match container {
                    Some(container) => container.clone(),
                    None => self.stack.shared_container().await?,
                };
                let job = self.bytecode_job(task, groups, container);
                self.compilations.start(&self.request.context.store, job);
            }
        }
        Ok(())
    }

    fn bytecode_job(
        &self,
        task: &Task,
        groups: &[WheelGroup],
        container: SharedContainer<'a>,
    ) -> BytecodeJob<'a> {
        let unpack = |group: &WheelGroup| self.unpacker.start(UnpackInput::Wheels(group.clone()));
        BytecodeJob {
            wheels: groups.iter().map(unpack).collect(),
            env: self.environment(&task.script, NetworkAccess::None),
            python_dir: self.request.plan.python_dir,
            site_packages: site_packages(groups),
            task: task.key,
            container,
        }
    }

    /// Returns the bytecode of the task's unpacked wheels, unless they have no modules.
    async fn bytecode(
        &mut self,
        groups: &[WheelGroup],
        unpacked: &[Arc<UnpackOutput>],
    ) -> Result<Option<Arc<UnpackOutput>>> {
        let folder = site_packages(groups);
        let has_modules = |payload| bytecode::modules(payload, &folder).next().is_some();
        let (bytecode, container) = match self.compilations.finish(self.task.key).await {
            Some(compiled) => compiled?,
            None if payloads(unpacked).any(has_modules) => {
                let container = self.stack.shared_container().await?;
                let job = self.bytecode_job(self.task, groups, container);
                job.run(&self.request.context.store).await?
            }
            None => return Ok(None),
        };
        self.stack.release(container);
        Ok(Some(Arc::new(bytecode)))
    }

    /// Returns a layer that restores the folders whose owner or mode the payloads overwrite.
    fn restoring_layer(
        &self,
        unpacked: &[Arc<UnpackOutput>],
        below: &FileTree,
    ) -> Result<Option<Blob>> {
        let mut folders = BTreeSet::new();
        for (folder, _) in conflicts::overwritten_folders(unpacked, below) {
            folders.extend(tar_entries::ancestors(folder.as_bytes()));
            folders.insert(folder.as_bytes());
        }
        if folders.is_empty() {
            return Ok(None);
        }
        let folders = folders.into_iter().map(|path| (path, below.folder(path)));
        self.write_layer(folders, &[]).map(Some)
    }

    /// Unpacks the wheels of local folders. Their modules are not compiled to bytecode, so an edit
    /// of their code starts no container.
    async fn install_local_wheels(&mut self, groups: Vec<WheelGroup>) -> Result<TaskOutput> {
        let inputs = groups.iter().cloned().map(UnpackInput::Wheels).collect();
        let (unpacked, layers) = self.unpack_and_load(inputs).await?;
        let paths = payloads(&unpacked).map(|payload| (&payload.folders, &payload.files));
        let inputs = (self.stack.diff_ids(), Vec::from_iter(paths));
        let key = CacheKey::new("whether local wheels fit", inputs);
        let store = &self.request.context.store;
        let fit = match store.get_record(key) {
            Some(fit) => fit,
            None => {
                let below = self.take_file_tree().await?;
                let fit = conflicts::overwritten_folders(&unpacked, &below).is_empty()
                    && conflicts::wheels_fit(&unpacked, &below)
                    && !is_any_installed(&below, &groups);
                store.put_record(key, &fit)?;
                // Only cudabox's own files follow, and they are outside the virtual environment.
                self.stack.tree = Some(below);
                fit
            }
        };
        if fit {
            return Ok(TaskOutput::default().with_layers_below(layers));
        }
        tracing::debug!("installing with pip, because the local wheels conflict with the image");
        self.install_packages(Vec::new()).await
    }
}

fn is_any_installed(below: &FileTree, groups: &[WheelGroup]) -> bool {
    let is_installed = |group| conflicts::is_any_installed(below, group);
    groups.iter().any(is_installed)
}

fn site_packages(groups: &[WheelGroup]) -> String {
    let first = groups.first();
    first.map(WheelGroup::site_packages).unwrap_or_default()
}

/// Adds the payloads' paths to a listing. Existing folders keep their owner and mode.
fn add_payloads(tree: &mut FileTree, unpacked: &[Arc<UnpackOutput>]) {
    for payload in payloads(unpacked) {
        for (folder, mode) in &payload.folders {
            if tree.folder(folder.as_bytes()).is_none() {
                tree.insert(folder.as_bytes(), Some(owned_by_root(*mode)));
            }
        }
        for file in &payload.files {
            tree.insert(file.as_bytes(), None);
        }
    }
}
