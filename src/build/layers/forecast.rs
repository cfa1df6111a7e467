//! Starts unpacking the packages of a build's tasks, and says which layers they will lower.
//!
//! A task is one unit of a build, such as installing a group of packages. Lowered layers are those
//! of large packages, which go directly above the base (see `order.rs`). A `Blob` is the hash and
//! size of a file.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use futures::channel::mpsc;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};

use super::duplicates::expected_links;
use super::library_files::LibraryFiles;
use super::task::{Task, TaskKind};
use super::unpack::{UnpackInput, UnpackJob, Unpacker};
use super::wheel::WheelGroup;
use crate::host::store::{BackgroundTask, Store, run_blocking, spawn_background};
use crate::model::{Blob, LogError, Result};
use crate::plan::layers::DuplicateLibraries;

/// Each listing hashes libraries on a thread of its own.
const MAX_PARALLEL_LISTINGS: usize = 4;

/// Starts all the unpacking that need not wait for its task, and yields the layers that `tasks` are
/// expected to lower. `earlier_layers` are those of the tasks before them.
///
/// A failed job is reported by the task that needs it.
pub fn start_unpacking(
    store: &Store,
    unpacker: &Unpacker,
    tasks: &[Task],
    earlier_layers: &[Blob],
) -> impl Stream<Item = Blob> + use<> {
    let mut lowered = Vec::new();
    let mut earlier_jobs = Vec::new();
    for task in tasks {
        let mut jobs = Vec::new();
        for input in task.packages_to_unpack_early() {
            let (ready, layers) = mpsc::unbounded();
            jobs.push((unpacker.start_and_report(input, ready), layers));
        }
        if let TaskKind::Wheels(groups, Some(duplicates)) = &task.kind
            && task.lowered_count > 0
        {
            let toolkit = list_libraries(store, earlier_layers, earlier_jobs.clone());
            for group in groups {
                let (ready, layers) = mpsc::unbounded();
                let linked = with_expected_links(store, unpacker, group, duplicates, &toolkit);
                let unpacker = unpacker.clone();
                let job = spawn_background(async move {
                    let input = UnpackInput::Wheels(linked.await?);
                    unpacker.start_and_report(input, ready).await
                });
                jobs.push((job, layers));
            }
        }
        earlier_jobs.extend(jobs.iter().map(|(job, _)| job.clone()));
        lowered.extend(jobs.into_iter().take(task.lowered_count));
    }

    stream::iter(lowered).flat_map(|(job, layers)| {
        // The stream holds the job, which would be cancelled if it were dropped.
        let end = job.map(|result| result.log_error("unpack a package ahead of its task"));
        layers.chain(end.into_stream().flat_map(|()| stream::empty()))
    })
}

/// Lists the libraries in `layers`, and in the packages that `jobs` unpack.
fn list_libraries(
    store: &Store,
    layers: &[Blob],
    jobs: Vec<UnpackJob>,
) -> BackgroundTask<Arc<LibraryFiles>> {
    // The files' hashes are not checked, because a wrong listing only gives a wrong guess.
    let list = |store: Store, layers: Vec<Blob>, deb: Option<Blob>| {
        run_blocking(move || {
            let open = |blob: Blob| File::open(store.path(&blob.sha256)).map(BufReader::new);
            let mut files = LibraryFiles::default();
            (layers
                .into_iter()
                .try_for_each(|layer| files.add_layer(open(layer)?)))
            .and_then(|()| deb.map_or(Ok(()), |deb| files.add_deb(open(deb)?)))
            .log_error("list a package's libraries");
            Result::<_>::Ok(files)
        })
    };
    let of_layers = layers
        .iter()
        .map(|layer| list(store.clone(), vec![*layer], None).boxed());
    let of_jobs = jobs.into_iter().map(|job| {
        let store = store.clone();
        let listing = async move {
            let output = job.await?;
            list(store, output.layers().collect(), output.stripped_deb).await
        };
        listing.boxed()
    });
    let listings = stream::iter(Vec::from_iter(of_layers.chain(of_jobs)));
    let listings = listings
        .buffered(MAX_PARALLEL_LISTINGS)
        .try_collect::<Vec<_>>();
    spawn_background(async move {
        let mut all = LibraryFiles::default();
        for files in listings.await? {
            all.extend(files);
        }
        Ok(Arc::new(all))
    })
}

/// Returns the group with the links that its task is expected to give it.
fn with_expected_links(
    store: &Store,
    unpacker: &Unpacker,
    group: &WheelGroup,
    duplicates: &DuplicateLibraries,
    toolkit: &BackgroundTask<Arc<LibraryFiles>>,
) -> impl Future<Output = Result<WheelGroup>> + use<> {
    let (store, downloads) = (store.clone(), unpacker.downloads_in_progress.clone());
    let (mut group, duplicates, toolkit) = (group.clone(), duplicates.clone(), toolkit.clone());
    async move {
        for wheel in &group.wheels {
            downloads.wait_for(&wheel.blob).await?;
        }
        let toolkit = toolkit.await?;
        run_blocking(move || {
            group.links = expected_links(group.libraries(&store)?, &duplicates, &toolkit);
            Ok(group)
        })
        .await
    }
}
