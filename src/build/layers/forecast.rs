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
            let (sender, parts) = mpsc::unbounded();
            let job = unpacker.start_and_report(input, unpacker.next_rank(), sender);
            jobs.push((job, parts));
        }
        if let TaskKind::Wheels(groups, Some(duplicates)) = &task.kind
            && task.lowered_count > 0
        {
            let toolkit = list_libraries(store, earlier_layers, earlier_jobs.clone());
            for group in groups {
                let (sender, parts) = mpsc::unbounded();
                let linked = with_expected_links(store, unpacker, group, duplicates, &toolkit);
                let (unpacker, rank) = (unpacker.clone(), unpacker.next_rank());
                let job = spawn_background(async move {
                    let input = UnpackInput::Wheels(linked.await?);
                    unpacker.start_and_report(input, rank, sender).await
                });
                jobs.push((job, parts));
            }
        }
        earlier_jobs.extend(jobs.iter().map(|(job, _)| job.clone()));
        lowered.extend(jobs.into_iter().take(task.lowered_count));
    }

    stream::iter(lowered).flat_map(|(job, parts)| layers_of(job, parts))
}

/// Yields the `parts` that a job reports while it runs, and then the rest of its layers.
fn layers_of(job: UnpackJob, parts: impl Stream<Item = Blob>) -> impl Stream<Item = Blob> {
    let all = job.into_stream().flat_map(|output| {
        let output = output.ok_or_log("unpack a package ahead of its task");
        stream::iter(Vec::from_iter(output.iter().flat_map(|it| it.layers())))
    });
    let mut count = 0;
    let with_positions = parts.enumerate().chain(all.enumerate());
    with_positions.filter_map(move |(position, layer)| {
        let is_new = position == count;
        count += usize::from(is_new);
        std::future::ready(is_new.then_some(layer))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::build::layers::unpack::{PackageLayer, UnpackOutput};

    #[tokio::test]
    async fn each_layer_is_expected_once_whether_or_not_its_job_reported_it() {
        let layers = [b"a", b"b", b"c"].map(|name| Blob::of(name));
        let job = spawn_background(async move {
            let payload = PackageLayer {
                layer: layers[2],
                earlier_parts: layers[..2].into(),
                folders: Default::default(),
                files: Vec::new(),
            };
            Ok(Arc::new(UnpackOutput {
                payload: Some(payload),
                ..UnpackOutput::default()
            }))
        });
        for reported in 0..=2 {
            let parts = stream::iter(layers[..reported].to_vec());
            assert_eq!(
                layers_of(job.clone(), parts).collect::<Vec<_>>().await,
                layers
            );
        }
    }
}
