//! Starts unpacking the packages of a build's tasks, and says which layers they will lower.
//!
//! A task is one unit of a build, such as installing a group of packages. Lowered layers are those
//! of large packages, which go directly above the base (see `order.rs`). A `Blob` is the hash and
//! size of a file.

use std::sync::Arc;

use futures::future::try_join_all;
use futures::{Stream, StreamExt, stream};

use super::duplicates::expected_links;
use super::layer_paths::LayerPaths;
use super::task::{Task, TaskKind};
use super::unpack::{UnpackInput, UnpackJob, Unpacker};
use super::wheel::WheelGroup;
use crate::host::store::{BackgroundTask, Store, run_blocking, spawn_background};
use crate::model::{Blob, LogError, Result};
use crate::plan::layers::DuplicateLibraries;

/// Starts all the unpacking that need not wait for its task, and yields the layers that `tasks` are
/// expected to lower. `already_lowered` are those of the tasks before them.
///
/// The stream ends at a failed job, which is reported by the task that needs it.
pub fn start_unpacking(
    store: &Store,
    unpacker: &Unpacker,
    tasks: &[Task],
    already_lowered: &[Blob],
) -> impl Stream<Item = Blob> + use<> {
    let mut lowered_jobs = Vec::new();
    for task in tasks {
        let inputs = task.packages_to_unpack_early().into_iter();
        let mut jobs = Vec::from_iter(inputs.map(|input| unpacker.start(input)));
        if task.lowered_count == 0 {
            continue;
        }
        if let TaskKind::Wheels(groups, Some(duplicates)) = &task.kind {
            let toolkit = list_layers(store, already_lowered.to_vec(), lowered_jobs.clone());
            let start = |group: &WheelGroup| {
                let (group, duplicates) = (group.clone(), duplicates.clone());
                unpack_with_expected_links(store, unpacker, group, duplicates, toolkit.clone())
            };
            jobs.extend(groups.iter().map(start));
        }
        lowered_jobs.extend(jobs.into_iter().take(task.lowered_count));
    }

    stream::iter(lowered_jobs)
        .then(async |job| job.await.ok_or_log("unpack a package ahead of its task"))
        .take_while(|output| std::future::ready(output.is_some()))
        .filter_map(async |output| Some(output?.payload.as_ref()?.layer))
}

/// Lists the paths in `layers`, and in those that `jobs` produce.
fn list_layers(
    store: &Store,
    mut layers: Vec<Blob>,
    jobs: Vec<UnpackJob>,
) -> BackgroundTask<Arc<[LayerPaths]>> {
    let store = store.clone();
    spawn_background(async move {
        for output in try_join_all(jobs).await? {
            layers.extend(output.payload.as_ref().map(|payload| payload.layer));
        }
        let list = move |layer| LayerPaths::of_cached(&store, &layer);
        run_blocking(move || layers.into_iter().map(list).collect()).await
    })
}

fn unpack_with_expected_links(
    store: &Store,
    unpacker: &Unpacker,
    mut group: WheelGroup,
    duplicates: DuplicateLibraries,
    toolkit: BackgroundTask<Arc<[LayerPaths]>>,
) -> UnpackJob {
    let (store, unpacker) = (store.clone(), unpacker.clone());
    spawn_background(async move {
        for wheel in &group.wheels {
            unpacker.downloads_in_progress.wait_for(&wheel.blob).await?;
        }
        let toolkit = toolkit.await?;
        let group = run_blocking(move || -> Result<_> {
            group.links = expected_links(group.libraries(&store)?, &duplicates, &toolkit);
            Ok(group)
        });
        unpacker.start(UnpackInput::Wheels(group.await?)).await
    })
}
