//! Starts unpacking the packages of a build's tasks, and says which layers they will lower.
//!
//! A task is one unit of a build, such as installing a group of packages. Lowered layers are those
//! of large packages, which go directly above the base (see `order.rs`). A `Blob` is the hash and
//! size of a file.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::{FutureExt, Stream, StreamExt, stream};

use super::duplicates::expected_links;
use super::library_files::LibraryFiles;
use super::task::{Task, TaskKind};
use super::unpack::{UnpackInput, UnpackJob, Unpacker};
use super::wheel::WheelGroup;
use crate::host::store::{BackgroundTask, Store, run_blocking, spawn_background};
use crate::model::{Blob, LogError, Result};
use crate::plan::layers::DuplicateLibraries;

/// Starts all the unpacking that need not wait for its task, and yields the layers that `tasks` are
/// expected to lower. `earlier_layers` are those of the tasks before them.
///
/// The stream ends at a failed job, which is reported by the task that needs it.
pub fn start_unpacking(
    store: &Store,
    unpacker: &Unpacker,
    tasks: &[Task],
    earlier_layers: &[Blob],
) -> impl Stream<Item = Blob> + use<> {
    let mut lowered_jobs = Vec::new();
    let mut earlier_jobs = Vec::new();
    for task in tasks {
        let inputs = task.packages_to_unpack_early().into_iter();
        let mut jobs = Vec::from_iter(inputs.map(|input| unpacker.start(input)));
        if let TaskKind::Wheels(groups, Some(duplicates)) = &task.kind
            && task.lowered_count > 0
        {
            let toolkit = list_libraries(store, earlier_layers, earlier_jobs.clone());
            let start = |group: &WheelGroup| {
                let (group, duplicates) = (group.clone(), duplicates.clone());
                unpack_with_expected_links(store, unpacker, group, duplicates, toolkit.clone())
            };
            jobs.extend(groups.iter().map(start));
        }
        earlier_jobs.extend(jobs.iter().cloned());
        lowered_jobs.extend(jobs.into_iter().take(task.lowered_count));
    }

    stream::iter(lowered_jobs)
        .then(async |job| job.await.ok_or_log("unpack a package ahead of its task"))
        .take_while(|output| std::future::ready(output.is_some()))
        .filter_map(async |output| Some(output?.payload.as_ref()?.layer))
}

/// Lists the libraries in `layers`, and in the packages that `jobs` unpack.
fn list_libraries(
    store: &Store,
    layers: &[Blob],
    jobs: Vec<UnpackJob>,
) -> BackgroundTask<Arc<LibraryFiles>> {
    // The files' hashes are not checked, because a wrong listing only gives a wrong guess.
    let list = |store: Store, layer: Option<Blob>, deb: Option<Blob>| {
        run_blocking(move || {
            let open = |blob: Blob| File::open(store.path(&blob.sha256)).map(BufReader::new);
            let mut files = LibraryFiles::default();
            (layer.map_or(Ok(()), |layer| files.add_layer(open(layer)?)))
                .and_then(|()| deb.map_or(Ok(()), |deb| files.add_deb(open(deb)?)))
                .log_error("list a package's libraries");
            Result::<_>::Ok(files)
        })
    };
    let of_layers = layers
        .iter()
        .map(|layer| list(store.clone(), Some(*layer), None).boxed());
    let of_jobs = jobs.into_iter().map(|job| {
        let store = store.clone();
        let listing = async move {
            let output = job.await?;
            let layer = output.payload.as_ref().map(|payload| payload.layer);
            list(store, layer, output.stripped_deb).await
        };
        listing.boxed()
    });
    let listings = try_join_all(Vec::from_iter(of_layers.chain(of_jobs)));
    spawn_background(async move {
        let mut all = LibraryFiles::default();
        for files in listings.await? {
            all.extend(files);
        }
        Ok(Arc::new(all))
    })
}

fn unpack_with_expected_links(
    store: &Store,
    unpacker: &Unpacker,
    mut group: WheelGroup,
    duplicates: DuplicateLibraries,
    toolkit: BackgroundTask<Arc<LibraryFiles>>,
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
