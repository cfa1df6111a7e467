//! Implements the layer builder, which writes each layer itself, caches it, and sends Docker only
//! the layers that it lacks.
//!
//! Most of an image is wheels, conda packages and the large files of a few debs. Those are unpacked
//! on this machine, in parallel and while others are still downloading. Everything else is left to
//! the real apt and dpkg, in a container whose changes become layers. Docker loads the large layers
//! while those scripts run.
//!
//! A plan lists the layers and steps of one image. A step is one of the user's own instructions,
//! such as `run` or `copy`. A task is one unit of a build, such as installing a group of packages,
//! whose layers are cached together. The stack is the layers built so far. The lock is the file
//! that pins the image's packages, and has a date. A key is a hash of inputs. A `blob` is the hash
//! and size of a file.

mod bytecode;
pub(super) mod conda;
mod config;
mod conflicts;
mod core_queue;
mod deb;
mod duplicates;
mod entry_points;
mod forecast;
mod layer_paths;
mod library_files;
mod merge;
mod mtimes;
mod order;
mod packages;
mod payload_writer;
mod preloader;
mod python_first;
mod runner;
mod snapshotter;
mod stack;
mod steps;
mod task;
mod temporary_image;
#[cfg(test)]
mod tests;
mod time_window;
mod tree;
mod unpack;
mod wheel;
mod wheel_tasks;

use std::collections::HashMap;
use std::time::Instant;

use futures::FutureExt;

use super::disk_space::{self, SpaceNeeds};
use super::fetch::filtered_downloads;
use super::secrets::Secrets;
use super::{BuildCost, BuildRequest, BuiltImage, log_lookup};
use crate::formats::tar_entries::EPOCH;
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::host::store::run_blocking;
use crate::model::{CacheKey, Result};
use crate::plan::{ImagePlan, PlannedStep};
use bytecode::Compilations;
use runner::TaskRunner;
use stack::LayerStack;
use task::Task;
use temporary_image::TemporaryImage;
use time_window::{FileOrigin, time_windows};
use unpack::Unpacker;

/// The version of the layer format, which is part of every cache key. Raise it whenever the same
/// inputs would produce different bytes.
pub const LAYER_FORMAT_VERSION: u32 = 2;

/// Builds the requested image. If `parent` is given, it replaces the plan's base. The Dockerfile
/// builder passes an image in which it has already installed the packages.
pub(super) async fn build(
    request: &BuildRequest<'_>,
    parent: Option<DockerImage>,
) -> Result<BuiltImage> {
    let BuildRequest { context, plan, .. } = *request;
    let specs = task::specs(plan, request.outputs);
    let mut tasks =
        run_blocking(move || specs.into_iter().map(Task::new).collect::<Result<Vec<_>>>()).await?;
    let key = image_key(request, &tasks, parent.as_ref()).await?;

    // The mtime order of copied files differs between clones of a project, so it is recorded in
    // the cache rather than in the image.
    let order_key = copied_file_order(plan)?
        .map(|order| CacheKey::new("image with a file order", (key, order)));
    if let Some(built) = request.find_up_to_date(key).await?
        && order_key.is_none_or(|order_key| has_file_order(context, &built.image, order_key))
    {
        return Ok(built);
    }

    let mut costs = CostRecorder::start();
    let locked_base = request.base().await?.map(|(_, image)| image);
    let base = parent.or(locked_base.clone());
    let mut stack = LayerStack::new(request, base.as_ref(), &tasks).await?;
    assign_time_windows(request, &mut tasks, locked_base.as_ref()).await?;
    if let Some(base) = &base {
        let title = format!(
            "The base, {}:{}",
            plan.base_image.repository(),
            plan.base_image.tag()
        );
        costs.record(&title, base.size, true);
    }

    let mut remaining_tasks = &tasks[..];
    // The leading tasks that are cached need no downloads, so they are applied first.
    while let [task, later_tasks @ ..] = remaining_tasks
        && let Some(output) = stack.cached_output(task)
    {
        costs.record(task.display_title(), output.size(), true);
        stack.push(task, &output).await?;
        remaining_tasks = later_tasks;
    }

    // A missing secret is reported before anything is built.
    Secrets::read(
        &request.options.secrets,
        remaining_tasks.iter().flat_map(Task::secrets),
    )?;
    let packages = remaining_tasks.iter().flat_map(Task::downloads);
    let needs = SpaceNeeds {
        layers_to_load: stack.bytes_to_load(),
        caches_layers: true,
        ..SpaceNeeds::of_packages(&context.store, packages)
    };
    disk_space::check(context, needs).await?;
    let unpacker = start_downloads(request, remaining_tasks, base.as_ref()).await?;
    let expected = forecast::start_unpacking(
        &context.store,
        &unpacker,
        remaining_tasks,
        &stack.task_layers,
    );

    let preloader = stack.preloader.clone();
    let mut preloaded = TemporaryImage::for_preloading(request).await?;
    let run_and_finish = async {
        let running = run_tasks(request, &mut stack, &unpacker, remaining_tasks, &mut costs);
        // A failed download stops the build at once, rather than when a task needs the file.
        tokio::try_join!(running, unpacker.downloads_in_progress.wait_for_all())?;
        let image = stack.finish(key).await?;
        preloader.stop();
        Result::<_>::Ok(image)
    };
    let preloading = preloader.run(context, &mut preloaded, expected).map(Ok);
    let (image, ()) = tokio::try_join!(run_and_finish, preloading)?;
    preloaded.remove().await?;
    if let Some(order_key) = order_key {
        context.store.put_record(order_key, &image.layers)?;
    }
    costs.record("Loading into Docker", 0, false);
    Ok(BuiltImage {
        image,
        was_up_to_date: false,
        costs: costs.phases,
    })
}

/// Runs the tasks that are not cached, and adds the layers of all to the stack.
async fn run_tasks<'a>(
    request: &BuildRequest<'a>,
    stack: &mut LayerStack<'a>,
    unpacker: &Unpacker,
    mut tasks: &[Task],
    costs: &mut CostRecorder,
) -> Result<()> {
    let (mut compilations, compiling) = Compilations::new();
    let running = async {
        while let [task, later_tasks @ ..] = tasks {
            stack.preload(&[]).await?;
            let cached = stack.cached_output(task);
            let was_cached = cached.is_some();
            let output = match cached {
                Some(output) => output,
                None => {
                    let runner = TaskRunner {
                        request,
                        stack,
                        unpacker,
                        task,
                        later_tasks,
                        compilations: &mut compilations,
                        spinner: request.context.terminal.spinner(task.display_title()),
                    };
                    runner.run().await?
                }
            };
            // A task that was cached, or left to pip, has not collected its bytecode.
            if let Some(Ok((_, container))) = compilations.finish(task.key).await {
                stack.release(container);
            }
            costs.record(task.display_title(), output.size(), was_cached);
            stack.push(task, &output).await?;
            tasks = later_tasks;
        }
        Ok(())
    };
    tokio::select! {
        result = running => result,
        never = compiling.then(|()| std::future::pending()) => never,
    }
}

/// Times the consecutive phases of a build.
struct CostRecorder {
    phase_started: Instant,
    phases: Vec<BuildCost>,
}

impl CostRecorder {
    fn start() -> Self {
        Self {
            phase_started: Instant::now(),
            phases: Vec::new(),
        }
    }

    /// Records the phase that has just ended, and starts timing the next.
    fn record(&mut self, title: &str, bytes: u64, was_cached: bool) {
        let seconds = self.phase_started.elapsed().as_secs_f64();
        self.phase_started = Instant::now();
        self.phases.push(BuildCost {
            title: title.into(),
            bytes,
            seconds,
            was_cached,
        });
    }
}

async fn image_key(
    request: &BuildRequest<'_>,
    tasks: &[Task],
    parent: Option<&DockerImage>,
) -> Result<CacheKey> {
    let plan = request.plan;
    let task_keys = Vec::from_iter(tasks.iter().map(|task| (task.key, task.lowered_count)));
    let bases = (
        &plan.base,
        request.base_configuration().await?,
        parent.map(|image| &image.layers),
    );
    Ok(CacheKey::new(
        "image",
        (
            task_keys,
            bases,
            task::variables(plan),
            &plan.labels,
            // Settings such as the user and the entrypoint.
            &plan.image,
        ),
    ))
}

/// Returns a hash of the order that the files in copied folders have when sorted by mtime. Tools
/// such as make depend on that order. Returns `None` if no `run` step follows such a copy.
fn copied_file_order(plan: &ImagePlan) -> Result<Option<CacheKey>> {
    let last_run = plan
        .steps
        .iter()
        .rposition(|step| matches!(step, PlannedStep::Run { .. }))
        .unwrap_or_default();
    let mut ranks = Vec::new();
    for step in &plan.steps[..last_run] {
        if let PlannedStep::Copy { from, .. } = step
            && from.is_folder
        {
            ranks.push(from.modification_ranks()?);
        }
    }
    Ok((!ranks.is_empty()).then(|| CacheKey::new("file order", &ranks)))
}

/// Returns whether `image` was built with its copied files in the order that `key` stands for.
fn has_file_order(context: &Context, image: &DockerImage, key: CacheKey) -> bool {
    let is_same = context.store.get_record(key).as_ref() == Some(&image.layers);
    log_lookup("the order of the copied files", key, is_same);
    is_same
}

/// Assigns each step a time window, which is the range of mtimes that its files may have. Every
/// window is later than the base's files, because the base may contain an earlier build's output
/// from the same sources.
async fn assign_time_windows(
    request: &BuildRequest<'_>,
    tasks: &mut [Task],
    base: Option<&DockerImage>,
) -> Result<()> {
    let BuildRequest { context, plan, .. } = *request;
    let lock_time = plan.created.as_second().unsigned_abs();
    let base_time = match base {
        Some(base) if !plan.steps.is_empty() => {
            EPOCH.max(newest_base_mtime(context, base, lock_time).await?)
        }
        _ => EPOCH,
    };

    // Only the tasks that are steps have an `origin`, which says where their files come from.
    let mtime_counts: Vec<_> = tasks
        .iter()
        .flat_map(|task| &task.origin)
        .map(FileOrigin::distinct_times)
        .collect();
    let steps = tasks.iter_mut().filter(|task| task.origin.is_some());
    for (task, window) in steps.zip(time_windows(base_time, lock_time, &mtime_counts)) {
        task.window = Some(window);
    }
    Ok(())
}

/// Returns the mtime of the base's newest file, ignoring files dated well after the lock.
async fn newest_base_mtime(context: &Context, base: &DockerImage, lock_time: u64) -> Result<u64> {
    /// An image that cudabox has just built may have files that are slightly newer than a lock
    /// made on top of it.
    const LEEWAY_SECONDS: u64 = 60;

    let key = CacheKey::new("newest file", (&base.layers, lock_time));
    let cached = context.store.get_record(key);
    log_lookup("the base's newest mtime", key, cached.is_some());
    if let Some(newest) = cached {
        return Ok(newest);
    }
    let newest = snapshotter::newest_mtime(context, &base.id, lock_time + LEEWAY_SECONDS).await?;
    context.store.put_record(key, &newest)?;
    Ok(newest)
}

/// Starts downloading the files that `tasks` need, in the order in which they are needed.
async fn start_downloads(
    request: &BuildRequest<'_>,
    tasks: &[Task],
    base: Option<&DockerImage>,
) -> Result<Unpacker> {
    let BuildRequest { context, plan, .. } = *request;
    context.store.remove_abandoned_files();
    let positions: HashMap<_, _> = tasks.iter().flat_map(Task::downloads).zip(0..).collect();
    let mut downloads =
        filtered_downloads(context, plan, base, &|blob| positions.contains_key(blob)).await?;
    downloads.sort_by_key(|download| positions[&download.blob]);
    Ok(Unpacker::new(
        context.store.clone(),
        context.store.start_fetching(downloads),
    ))
}
