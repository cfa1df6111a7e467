//! Runs one task and produces its layers. The tasks that install packages are in `packages.rs`
//! and `wheel_tasks.rs`.
//!
//! A task is one unit of a build, such as installing a group of packages, whose layers are cached
//! together. A step is one of the user's own instructions, such as `run` or `copy`. The stack is
//! the layers built so far. The recipe is the user's YAML description of the image. A `volume` is
//! the folder in the container that receives a script's input files, and is left out of the layers.
//! A `Blob` is the hash and size of a file, not its content.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;

use super::bytecode::Compilations;
use super::config;
use super::conflicts::owned_by_root;
use super::snapshotter::{LayerSplit, Snapshotter, StepTiming, TaskOutput};
use super::stack::LayerStack;
use super::task::{STEP_MOUNT, Task, TaskKind, TaskScript};
use super::tree::{FileAccess, FileTree};
use super::unpack::{Unpacker, map_unpack_error};
use crate::build::script_run::ScriptRun;
use crate::build::secrets::{Secrets, proxy_passwords};
use crate::build::{BuildRequest, log_lookup, proxy_variables, title_in_sentence};
use crate::formats::tar_entries::{self, EPOCH, TarEntry};
use crate::host::docker::{ExecOptions, NetworkAccess};
use crate::host::store::run_blocking;
use crate::model::{Blob, CacheKey, Result};
use crate::plan::dockerfile::ContextContent;
use crate::plan::dockerfile::syntax::is_plain_script;
use crate::plan::layers::{Asset, BUILD_VARIABLE};

/// A task that is about to run on top of the stack.
pub struct TaskRunner<'a, 'b> {
    pub request: &'b BuildRequest<'a>,
    pub stack: &'b mut LayerStack<'a>,
    pub unpacker: &'b Unpacker,
    pub task: &'b Task,
    pub later_tasks: &'b [Task],
    pub compilations: &'b mut Compilations<'a>,
    pub spinner: ProgressBar,
}

impl<'a> TaskRunner<'a, '_> {
    /// Runs the task and caches its output.
    pub async fn run(mut self) -> Result<TaskOutput> {
        let Task {
            title,
            kind,
            script,
            ..
        } = self.task;
        // A `Files` task only writes cudabox's own small files, and gets no status line.
        if !matches!(kind, TaskKind::Files(_)) {
            self.request
                .context
                .terminal
                .status("Building", title_in_sentence(title));
        }
        let output = match kind {
            TaskKind::Bootstrap(debs) => self.bootstrap(debs).await?,
            TaskKind::Packages(debs) => self.install_packages(debs.clone()).await?,
            TaskKind::Wheels(groups, duplicates) => {
                self.install_wheels(groups.clone(), duplicates.as_ref())
                    .await?
            }
            TaskKind::Conda(conda) => self.install_conda(conda).await?,
            TaskKind::Files(assets) => self.write_assets(assets).await?,
            TaskKind::Copy | TaskKind::CopyFrom => {
                self.wait_for_downloads().await?;
                self.run_and_commit(&[], script, Some(STEP_MOUNT), NetworkAccess::None)
                    .await?
            }
            TaskKind::Run { .. } => {
                self.wait_for_time_window().await;
                let output = self
                    .run_and_commit(&[], script, None, self.request.network())
                    .await?;
                self.check_for_secrets(&output.layers).await?;
                output
            }
        };
        self.stack.cache_output(self.task, &output)?;
        Ok(output)
    }

    /// Waits until the clock reaches the mtime that was assigned to this step's files. On a base
    /// image that is only seconds old, the earlier steps' files may still be dated in the future.
    async fn wait_for_time_window(&self) {
        /// A longer wait would mean that the clock is wrong.
        const MAX_WAIT: Duration = Duration::from_secs(120);

        let Some(window) = self.task.window else {
            return;
        };
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(window.time);
        if let Ok(wait) = start.duration_since(SystemTime::now())
            && wait <= MAX_WAIT
        {
            tokio::time::sleep(wait).await;
        }
    }

    /// Fails if one of the layers contains a secret that the step could read.
    async fn check_for_secrets(&self, layers: &[Blob]) -> Result<()> {
        let secrets = self.secrets()?;
        if secrets.is_empty() {
            return Ok(());
        }
        let store = self.request.context.store.clone();
        let layers = layers.to_vec();
        let title = self.task.title.clone();
        run_blocking(move || {
            layers
                .iter()
                .try_for_each(|layer| secrets.check_layer(&store, layer, &title))
        })
        .await
    }

    /// Writes a layer of cudabox's own files and their parent folders.
    async fn write_assets(&mut self, assets: &[Asset]) -> Result<TaskOutput> {
        let folders: BTreeSet<_> = assets
            .iter()
            .flat_map(|asset| tar_entries::ancestors(path_in_layer(asset)))
            .collect();
        let folders = Vec::from_iter(folders);
        let access = self.folder_access(&folders).await?;
        let layer = self.write_layer(folders.into_iter().zip(access), assets)?;
        // The new layer makes the file listing outdated.
        self.stack.tree = None;
        Ok(TaskOutput::default().with_layers_below(vec![layer]))
    }

    /// Writes a layer of folders and files. Each folder comes with its mode and owner, unless it is
    /// new.
    pub(super) fn write_layer<'path>(
        &self,
        folders: impl Iterator<Item = (&'path [u8], Option<FileAccess>)>,
        assets: &'path [Asset],
    ) -> Result<Blob> {
        let mut entries = BTreeMap::new();
        for asset in assets {
            let path = path_in_layer(asset);
            let file = TarEntry::file(path, asset.content.len() as u64, asset.executable);
            entries.insert(path, (file, asset.content.as_str()));
        }
        for (path, access) in folders {
            let FileAccess { mode, owner, group } = access.unwrap_or(owned_by_root(0o755));
            let mut folder = TarEntry::folder(path, mode);
            folder.header.set_uid(owner.into());
            folder.header.set_gid(group.into());
            entries.insert(path, (folder, ""));
        }

        let store = &self.request.context.store;
        let mut layer = store.writer()?;
        let result = entries
            .values()
            .try_for_each(|(entry, text)| entry.write(&mut layer, text.as_bytes()))
            .and_then(|()| tar_entries::write_end(&mut layer));
        map_unpack_error(result, store, "cudabox's own files")?;
        layer.finish()
    }

    /// Returns the mode and owner of each folder, or `None` for one that does not exist. A layer
    /// that writes into a folder must repeat that metadata.
    ///
    /// The result is cached, so that rewriting only the image's copy of the recipe starts no
    /// container.
    async fn folder_access(&mut self, folders: &[&[u8]]) -> Result<Vec<Option<FileAccess>>> {
        let store = &self.request.context.store;
        let key = CacheKey::new(
            "access to folders",
            (&folders, self.stack.diff_ids_below_local_packages()),
        );
        let cached = store.get_record(key);
        log_lookup("the modes and owners of folders", key, cached.is_some());
        if let Some(access) = cached {
            return Ok(access);
        }
        let tree = self.take_file_tree().await?;
        let access: Vec<_> = folders.iter().map(|folder| tree.folder(folder)).collect();
        store.put_record(key, &access)?;
        Ok(access)
    }

    /// Waits for the script's input files to be downloaded. Debs are skipped, because the unpacker
    /// waits for those.
    pub(super) async fn wait_for_downloads(&self) -> Result<()> {
        for input in &self.task.script.inputs {
            if let ContextContent::Cached(blob) = &input.content
                && !input.path.starts_with("debs/")
            {
                self.unpacker.downloads_in_progress.wait_for(blob).await?;
            }
        }
        Ok(())
    }

    /// Returns the listing of the stack's files, from the last task or else from a new container.
    pub(super) async fn take_file_tree(&mut self) -> Result<FileTree> {
        if let Some(tree) = self.stack.tree.take() {
            return Ok(tree);
        }
        let mut snapshotter = self
            .start_container(&[], &TaskScript::default(), None, NetworkAccess::None)
            .await?;
        let before = std::mem::take(&mut snapshotter.before);
        let (container, _) = snapshotter.into_containers();
        self.stack.release(container);
        Ok(before)
    }

    /// Runs a script in a new container, and turns its changes into one layer.
    pub(super) async fn run_and_commit(
        &mut self,
        extra_layers: &[Blob],
        script: &TaskScript,
        volume: Option<&'static str>,
        network: NetworkAccess,
    ) -> Result<TaskOutput> {
        let snapshotter = self
            .start_container(extra_layers, script, volume, network)
            .await?;
        self.run_script(&snapshotter, script, network).await?;
        self.commit(snapshotter, LayerSplit::Single).await
    }

    /// Starts a container of the stack plus `extra_layers`, with the script's inputs in `volume`.
    pub(super) async fn start_container(
        &mut self,
        extra_layers: &[Blob],
        script: &TaskScript,
        volume: Option<&'static str>,
        network: NetworkAccess,
    ) -> Result<Snapshotter<'a>> {
        let image = self.stack.load_unfinished(extra_layers).await?;
        // Only a `run` step sees mtimes that differ from those in the layers.
        let mtimes = self.task.is_run().then_some(&self.stack.mtimes);
        // dpkg and ldconfig leave files of which only the ctime has changed.
        let expects_comparison =
            matches!(self.task.kind, TaskKind::Packages(_)) && !script.commands.is_empty();
        let context = self.request.context;
        let snapshotter = Snapshotter::start(
            context,
            image,
            volume,
            script,
            network,
            mtimes,
            expects_comparison,
        )
        .await;
        self.stack.remove_unused().await;
        snapshotter
    }

    pub(super) async fn run_script(
        &self,
        snapshotter: &Snapshotter<'_>,
        script: &TaskScript,
        network: NetworkAccess,
    ) -> Result<()> {
        let text = match self.task.kind {
            TaskKind::Run { .. } | TaskKind::Copy | TaskKind::CopyFrom => {
                script.commands.join("\n")
            }
            _ => script.commands.join(" && ").replace('\n', " "),
        };
        // A `run` step uses `sh -e` only where the generated Dockerfile would.
        let (folder, is_strict) = match &self.task.kind {
            TaskKind::Run { folder, .. } => (folder.clone(), !is_plain_script(&text)),
            _ => (None, true),
        };
        if matches!(self.task.kind, TaskKind::Run { .. }) {
            snapshotter.container.trust_machine_certificates().await?;
        }
        let script_run = ScriptRun {
            title: &self.task.title,
            script: &text,
            exec_options: ExecOptions {
                env: self.environment(script, network),
                folder,
                is_strict,
                skips_syncs: !self.task.debs().is_empty(),
            },
            secrets: &self.secrets()?,
            spinner: &self.spinner,
            shell_on_failure: self.request.options.shell_on_failure,
        };
        script_run
            .run(self.request.context, &snapshotter.container)
            .await
    }

    /// Returns the script's environment as `NAME=value` lines.
    pub(super) fn environment(&self, script: &TaskScript, network: NetworkAccess) -> Vec<String> {
        let mut env = vec![
            // Python then validates bytecode by hash, not by an mtime that the layer will not keep.
            format!("SOURCE_DATE_EPOCH={EPOCH}"),
            // Python then orders sets the same way in every build.
            "PYTHONHASHSEED=0".into(),
            "DEBIAN_FRONTEND=noninteractive".into(),
            format!("{BUILD_VARIABLE}=1"),
        ];
        env.extend(
            proxy_variables(network)
                .into_iter()
                .map(|(name, value)| format!("{name}={value}")),
        );
        env.extend(config::environment(
            &self.stack.image_config,
            &script.variables,
        ));
        env
    }

    fn secrets(&self) -> Result<Secrets> {
        Ok(
            Secrets::read(&self.request.options.secrets, self.task.secrets())?
                .with(proxy_passwords()),
        )
    }

    /// Returns whether the next task installs wheels, for which it only reads files and runs Python,
    /// and would get the same result in this task's container as in a new one.
    fn next_task_can_use_container(&self) -> bool {
        // The files of a deb have the mtimes that the layer gives them, but those of an archive do
        // not. A standalone Python's own bytecode would then be valid in only one of the containers.
        let mut inputs = self.task.script.inputs.iter();
        let next_kind = self.later_tasks.first().map(|task| &task.kind);
        matches!(self.task.kind, TaskKind::Packages(_))
            && matches!(next_kind, Some(TaskKind::Wheels(..)))
            && !inputs.any(|input| input.path.starts_with("files/"))
    }

    /// Turns the container's changes into layers, and hands the container on or starts removing it.
    pub(super) async fn commit(
        &mut self,
        mut snapshotter: Snapshotter<'a>,
        split: LayerSplit,
    ) -> Result<TaskOutput> {
        // Only a step has an origin and a time window, which together decide its files' mtimes.
        let timing = match (&self.task.origin, self.task.window) {
            (Some(origin), Some(window)) => Some(StepTiming {
                mtimes: &self.stack.mtimes,
                origin,
                window,
            }),
            _ => None,
        };
        let (output, tree) = snapshotter.commit(split, timing).await?;
        let (container, original) = snapshotter.into_containers();
        self.stack.pending_removals.extend(original);
        if self.next_task_can_use_container() {
            self.stack.next_container = Some(container);
        } else {
            self.stack.release(container);
        }
        self.stack.tree = Some(tree);
        Ok(output)
    }
}

fn path_in_layer(asset: &Asset) -> &[u8] {
    asset.path.trim_start_matches('/').as_bytes()
}
