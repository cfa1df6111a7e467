//! Tracks the stack, which is the layers built so far, and the unfinished image that contains those
//! layers in Docker.
//!
//! A task is one unit of a build, such as installing a group of packages, whose layers are cached
//! together. A step is one of the user's own instructions, such as `run` or `copy`. A plan lists
//! the layers and steps of one image. A diff id is the hash of an uncompressed layer. A `Blob` is
//! the hash and size of a file, not its content.

use std::collections::HashSet;
use std::rc::{Rc, Weak};

use bollard::models::ImageConfig;
use serde::{Deserialize, Serialize};

use super::bytecode::SharedContainer;
use super::mtimes::MtimeOverrides;
use super::order::{LayerOrder, blobs};
use super::preloader::{KnownLayers, Preloader};
use super::snapshotter::TaskOutput;
use super::task::{self, Task, TaskKind};
use super::temporary_image::TemporaryImage;
use super::tree::FileTree;
use super::{config, merge};
use crate::build::contents::diff_ids;
use crate::build::loader::ImageLoader;
use crate::build::{BuildRequest, KEY_LABEL, log_lookup};
use crate::host::Context;
use crate::host::docker::{BuildContainer, Container, DockerImage, ImageId, NetworkAccess};
use crate::host::store::run_blocking;
use crate::model::{Blob, CacheKey, Cause, Error, ImageRef, MAX_LAYERS, Result, Sha256};
use crate::plan::ImagePlan;
use crate::plan::dockerfile::cached::MOUNT_DIR;

/// The layer count above which layers are merged. It leaves a few for images built on this one.
pub const MAX_LAYERS_BEFORE_MERGING: usize = MAX_LAYERS - 5;
/// The number of layers that are merged at a time. It is large enough to make room for the next
/// steps, so that a merged layer is rarely merged again.
const MERGED_AT_ONCE: usize = 16;

/// A layer and its line in the image's history.
#[derive(Clone)]
pub struct TitledLayer {
    pub diff_id: Sha256,
    pub title: String,
}

/// A task's record in the cache.
#[derive(Serialize, Deserialize)]
struct TaskRecord<Output> {
    #[serde(flatten)]
    output: Output,
    /// The output's layers that may be lowered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lowerable: Vec<Blob>,
}

/// The base's layers, and the layers of the tasks that have finished.
pub struct LayerStack<'a> {
    context: &'a Context,
    plan: &'a ImagePlan,
    tag: &'a ImageRef,
    /// The base image's configuration. The conda task replaces its variables.
    pub image_config: ImageConfig,
    base: Vec<TitledLayer>,
    /// The tasks' layers in the order of the tasks, on which cache keys depend.
    pub task_layers: Vec<Blob>,
    /// The same layers in the order of the image, before any are merged.
    order: LayerOrder,
    /// The layers of large packages that may be lowered (see `order.rs`).
    pub lowerable: HashSet<Blob>,
    /// The number of unfinished tasks that may lower layers.
    lowering_tasks_left: usize,
    /// The number of layers below those of the packages in local folders, once those are added.
    local_start: Option<usize>,
    /// The files that `run` steps see with a different mtime from the one in their layer.
    pub mtimes: MtimeOverrides,
    loader: ImageLoader<'a>,
    pub preloader: Rc<Preloader<'a>>,
    /// The image that tasks run in.
    unfinished: TemporaryImage<'a>,
    /// The listing of the files in these layers, if the last task produced one.
    pub tree: Option<FileTree>,
    /// A running container that has exactly the stack's files.
    container: Option<SharedContainer<'a>>,
    /// The container in which the running task has made its layers. It becomes `container`.
    pub next_container: Option<SharedContainer<'a>>,
    /// The containers that have been released, and that a job may still use.
    outdated_in_use: Vec<Weak<BuildContainer<'a>>>,
    /// The containers that tasks have finished with. Docker removes them while it starts the next.
    pub pending_removals: Vec<Container<'a>>,
}

impl<'a> LayerStack<'a> {
    pub async fn new(
        request: &BuildRequest<'a>,
        base: Option<&DockerImage>,
        tasks: &[Task],
    ) -> Result<Self> {
        let BuildRequest {
            context, plan, tag, ..
        } = *request;
        let config_without_base = || ImageConfig {
            cmd: Some(vec!["bash".into()]),
            ..ImageConfig::default()
        };
        let base_layers: Vec<_> = base
            .into_iter()
            .flat_map(diff_ids)
            .map(|diff_id| TitledLayer {
                diff_id,
                title: "The base".into(),
            })
            .collect();
        if base_layers.len() >= MAX_LAYERS {
            let message = format!(
                "the base has {} layers, and Docker allows at most {MAX_LAYERS}",
                base_layers.len()
            );
            return Err(Error::refused(
                Cause::BaseMismatch,
                message,
                "use a base with fewer layers, or flatten this one",
            ));
        }
        let loader = ImageLoader::new(context, base).await?;
        Ok(Self {
            context,
            plan,
            tag,
            image_config: base.map_or_else(config_without_base, |base| base.config.clone()),
            base: base_layers,
            task_layers: Vec::new(),
            local_start: None,
            mtimes: MtimeOverrides::default(),
            order: LayerOrder::default(),
            lowerable: HashSet::new(),
            lowering_tasks_left: tasks.iter().filter(|task| task.lowered_count > 0).count(),
            preloader: Rc::new(Preloader::new(loader.clone())),
            loader,
            unfinished: TemporaryImage::for_scripts(request).await?,
            tree: None,
            container: None,
            next_container: None,
            outdated_in_use: Vec::new(),
            pending_removals: Vec::new(),
        })
    }

    pub fn diff_ids(&self) -> Vec<Sha256> {
        self.base
            .iter()
            .map(|layer| layer.diff_id)
            .chain(self.task_layers.iter().map(|layer| layer.sha256))
            .collect()
    }

    /// Returns the size of the stack's layers that Docker does not have.
    pub fn bytes_to_load(&self) -> u64 {
        let layers = [blobs(&self.order.lowered), blobs(&self.order.others)].concat();
        let mut diff_ids = ids_of(&self.base);
        diff_ids.extend(layers.iter().map(|layer| layer.sha256));
        // The layers of a larger image are merged, so Docker may have them in that form.
        if diff_ids.len() > MAX_LAYERS_BEFORE_MERGING {
            return 0;
        }
        let loaded = self.loader.shared_layer_count(&diff_ids);
        let missing = layers.iter().skip(loaded.saturating_sub(self.base.len()));
        missing.map(|layer| layer.size).sum()
    }

    /// Returns the diff ids below the packages in local folders. Those packages write only into the
    /// virtual environment, so what is known of other folders holds after an edit of their code.
    pub fn diff_ids_below_local_packages(&self) -> Vec<Sha256> {
        let mut ids = self.diff_ids();
        ids.truncate(self.local_start.unwrap_or(ids.len()));
        ids
    }

    /// Returns the key of a task's output on top of the current layers.
    ///
    /// It covers the diff ids below, because a `run` step may produce different layers each time.
    /// The key of a `run` step also covers the mtimes that the step sees.
    fn key(&self, task: &Task) -> CacheKey {
        let folder = self.image_config.working_dir.as_deref().unwrap_or_default();
        let environment = config::environment(&self.image_config, &[]);
        // `window` is the range of mtimes that a step's files may have.
        let mtimes = (task.window, task.is_run().then(|| self.mtimes.key()));
        let key = CacheKey::new(
            "layers of a task",
            (task.key, self.diff_ids(), environment, folder, mtimes),
        );
        // These tasks have keys of their own, because earlier releases gave them other layers, or
        // did not record which may be lowered.
        if task.lowered_count > 0
            || matches!(task.kind, TaskKind::Wheels(..) | TaskKind::Bootstrap(_))
        {
            return CacheKey::new("layers of a package task", (key, task.lowered_count));
        }
        key
    }

    /// Returns the task's output if it is cached. The caller must then pass the output to
    /// [`Self::push`]. That makes the file listing outdated, so a cache hit discards the listing.
    pub fn cached_output(&mut self, task: &Task) -> Option<TaskOutput> {
        let store = &self.context.store;
        let key = self.key(task);
        let cached = store
            .get_record::<TaskRecord<TaskOutput>>(key)
            .filter(|record| record.output.layers.iter().all(|layer| store.has(layer)));
        log_lookup(
            format_args!("the layers of `{}`", task.display_title()),
            key,
            cached.is_some(),
        );
        let record = cached?;
        self.tree = None;
        self.lowerable.extend(record.lowerable);
        Some(record.output)
    }

    pub fn cache_output(&self, task: &Task, output: &TaskOutput) -> Result<()> {
        let layers = output.layers.iter().copied();
        let lowerable = Vec::from_iter(layers.filter(|layer| self.lowerable.contains(layer)));
        let record = TaskRecord { output, lowerable };
        self.context.store.put_record(self.key(task), &record)
    }

    /// Adds a task's layers to the stack.
    pub async fn push(&mut self, task: &Task, output: &TaskOutput) -> Result<()> {
        if let Some(outdated) = std::mem::replace(&mut self.container, self.next_container.take()) {
            self.release(outdated);
        }
        if task.is_local() {
            self.local_start = Some(self.diff_ids().len());
        }
        if matches!(task.kind, TaskKind::Bootstrap(_)) {
            // These layers are the base, and nothing may go below them.
            self.lowerable.extend(&output.layers);
        }
        self.order = self.order_with(&output.layers, &task.title).await?;
        self.lowerable.clear();
        self.task_layers.extend(&output.layers);
        if task.lowered_count > 0 {
            self.lowering_tasks_left -= 1;
        }
        if output.environment.is_some() {
            self.image_config.env = output.environment.clone();
        }
        // Only a step has an origin and a time window, which together decide its files' mtimes.
        if let Some((origin, window)) = task.origin.as_ref().zip(task.window) {
            self.mtimes.apply(&output.mtime_changes, origin, window);
        }
        Ok(())
    }

    async fn order_with(&self, layers: &[Blob], title: &str) -> Result<LayerOrder> {
        let mut order = self.order.clone();
        for layer in layers {
            let may_lower = self.lowerable.contains(layer);
            let titled = (*layer, title.to_owned());
            order.add(&self.context.store, titled, may_lower).await?;
        }
        Ok(order)
    }

    /// Lets Docker load the stack in the background, with `extra_layers` added. Returns their order.
    pub async fn preload(&self, extra_layers: &[Blob]) -> Result<LayerOrder> {
        let order = self.order_with(extra_layers, "").await?;
        // A base that is being bootstrapped starts from a layer that the image will not have.
        if !self.base.is_empty() || !self.task_layers.is_empty() {
            self.preloader.update(KnownLayers {
                base: self.base.iter().map(|layer| layer.diff_id).collect(),
                lowered: blobs(&order.lowered),
                others: blobs(&order.others),
                expects_more_lowered: self.lowering_tasks_left > 0,
            });
        }
        Ok(order)
    }

    /// Returns the layers of an image of the stack with `extra_layers` added, once the preloader has
    /// loaded all that it will of them.
    async fn preloaded_layers(&self, extra_layers: &[Blob]) -> Result<Vec<TitledLayer>> {
        let order = self.preload(extra_layers).await?;
        let layers = self.titled_layers(order).await?;
        self.preloader.wait_for(&ids_of(&layers)).await;
        Ok(layers)
    }

    /// Returns the base's layers and those in `order`.
    ///
    /// Whenever there are too many, the [`MERGED_AT_ONCE`] neighbouring layers with the smallest
    /// total size are merged. The merged layer keeps the title of the topmost of them.
    async fn titled_layers(&self, order: LayerOrder) -> Result<Vec<TitledLayer>> {
        let capacity = MAX_LAYERS_BEFORE_MERGING
            .saturating_sub(self.base.len())
            .max(1);

        let mut layers = Vec::new();
        for layer in order.lowered.into_iter().chain(order.others) {
            layers.push(layer);
            if layers.len() > capacity {
                let count = MERGED_AT_ONCE.min(layers.len());
                let size_of_range = |start: &usize| {
                    layers[*start..][..count]
                        .iter()
                        .map(|(blob, _)| blob.size)
                        .sum::<u64>()
                };
                let start = (0..=layers.len() - count)
                    .min_by_key(size_of_range)
                    .unwrap_or_default();
                let blobs: Vec<_> = layers[start..][..count]
                    .iter()
                    .map(|(blob, _)| *blob)
                    .collect();
                let store = self.context.store.clone();
                layers.drain(start..start + count - 1);
                layers[start].0 = run_blocking(move || merge::merge_layers(&store, &blobs)).await?;
            }
        }

        let layers = layers.into_iter().map(|(blob, title)| TitledLayer {
            diff_id: blob.sha256,
            title,
        });
        Ok(self.base.iter().cloned().chain(layers).collect())
    }

    /// Loads the stack's layers into Docker as the unfinished image, with `extra_layers` added.
    /// Returns the image's id.
    pub async fn load_unfinished(&mut self, extra_layers: &[Blob]) -> Result<ImageId> {
        let layers = ids_of(&self.preloaded_layers(extra_layers).await?);
        let working_dir = self.image_config.working_dir.clone();
        let loaded = self.unfinished.load(&mut self.loader, &layers, working_dir);
        loaded.await
    }

    /// Returns a container of the stack's files, in which nothing may change them.
    pub async fn shared_container(&mut self) -> Result<SharedContainer<'a>> {
        if let Some(container) = &self.container {
            return Ok(container.clone());
        }
        let image = self.load_unfinished(&[]).await?;
        let engine = self.context.engine().await?;
        let starting = engine.start_build_container(&image, Some(MOUNT_DIR), NetworkAccess::None);
        let container = Rc::new(starting.await?);
        self.remove_unused().await;
        Ok(self.container.insert(container).clone())
    }

    /// Starts removing a container, unless another job still uses it.
    pub fn release(&mut self, container: SharedContainer<'a>) {
        match Rc::try_unwrap(container) {
            Ok(unused) => self.pending_removals.push(unused.begin_removal()),
            Err(in_use) => self.outdated_in_use.push(Rc::downgrade(&in_use)),
        }
    }

    /// Waits until the finished containers are gone, and starts removing their images. That takes
    /// no time once another container has started, because both wait for one sync of Docker's disk.
    pub async fn remove_unused(&mut self) {
        for container in std::mem::take(&mut self.pending_removals) {
            container.remove().await;
        }
        // Docker refuses to remove the image of a container.
        self.outdated_in_use.retain(|it| it.strong_count() > 0);
        if self.outdated_in_use.is_empty() {
            self.unfinished.begin_removing_replaced();
        }
    }

    /// Loads the final image into Docker, labelled with `key`.
    pub async fn finish(mut self, key: CacheKey) -> Result<DockerImage> {
        if let Some(container) = self.container.take() {
            self.release(container);
        }
        let mut image_config = self.image_config.clone();
        image_config.env = Some(config::environment(
            &image_config,
            &task::variables(self.plan),
        ));
        config::apply_image_settings(&self.plan.image, &mut image_config);
        let labels = self
            .plan
            .labels
            .clone()
            .into_iter()
            .chain([(KEY_LABEL.to_owned(), key.to_string())]);
        image_config.labels.get_or_insert_default().extend(labels);
        let _spinner = self.context.terminal.spinner("loading into Docker");
        // Docker loads the last layers meanwhile.
        self.preload(&[]).await?;
        self.remove_unused().await;
        let layers = self.preloaded_layers(&[]).await?;
        let config = config::json(&image_config, self.plan.arch, self.plan.created, &layers);
        let image = self
            .loader
            .load(&config, &ids_of(&layers), self.tag)
            .await?;
        self.unfinished.remove().await?;
        Ok(image)
    }
}

fn ids_of(layers: &[TitledLayer]) -> Vec<Sha256> {
    layers.iter().map(|layer| layer.diff_id).collect()
}
