//! Unpacks packages into image layers in the background. Each package is unpacked once, as
//! soon as it has been downloaded and a core is free.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file. A task is one
//! unit of a build, such as installing a group of packages, whose layers are cached together.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use futures::channel::mpsc::{self, UnboundedSender};
use serde::{Deserialize, Serialize};

use super::LAYER_FORMAT_VERSION;
use super::conda::{CondaGroup, LinkedPackage};
use super::core_queue::CoreQueue;
use super::deb::DebInput;
use super::wheel::WheelGroup;
use crate::build::log_lookup;
use crate::host::store::{self, BackgroundTask, PendingDownloads, Store, run_blocking};
use crate::model::{Blob, CacheKey, Cause, Error, IoContext, Result, core_count};

/// The limit on parallel unpacking, which bounds memory use. A package may need 64 MB for xz's
/// dictionary, though few need more than 8 MB.
const MAX_PARALLEL_UNPACKS: usize = 8;

/// The packages that one background job unpacks.
#[derive(Clone, Debug, serde::Serialize)]
pub enum UnpackInput {
    Deb(DebInput),
    Wheels(WheelGroup),
    Conda(CondaGroup),
}

/// The result of unpacking. It is stored in the cache as JSON.
#[derive(Default, Serialize, Deserialize)]
pub struct UnpackOutput {
    /// The layer of the unpacked files. A deb that is left entirely to dpkg has none.
    pub payload: Option<PackageLayer>,
    /// For a deb, the copy that dpkg installs. The files that are in `payload` are empty in it.
    #[serde(rename = "rest")]
    pub stripped_deb: Option<Blob>,
    /// The deb's paths that are neither folders nor in the payload.
    #[serde(rename = "others")]
    pub other_paths: Vec<String>,
    /// What each conda package installs. The payload's `files` are then left empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conda_packages: Vec<LinkedPackage>,
}

/// A layer that depends only on its packages, and the paths in it.
#[derive(Serialize, Deserialize)]
pub struct PackageLayer {
    pub layer: Blob,
    /// The layers below `layer` that have the first files of a deb too large for one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_parts: Vec<Blob>,
    /// The layer's folders and their modes. All are owned by root.
    pub folders: BTreeMap<String, u32>,
    pub files: Vec<String>,
}

impl PackageLayer {
    /// Returns all of its parts, lowest first.
    pub fn layers(&self) -> impl Iterator<Item = Blob> {
        self.earlier_parts.iter().copied().chain([self.layer])
    }
}

pub type UnpackJob = BackgroundTask<Arc<UnpackOutput>>;

/// The unpacking jobs of one build. Clones share them.
#[derive(Clone)]
pub struct Unpacker {
    store: Store,
    pub downloads_in_progress: PendingDownloads,
    cores: CoreQueue,
    rank_count: Arc<AtomicUsize>,
    jobs: Arc<Mutex<HashMap<CacheKey, UnpackJob>>>,
}

impl Unpacker {
    pub fn new(store: Store, downloads_in_progress: PendingDownloads) -> Self {
        let cores = core_count();
        Self {
            store,
            downloads_in_progress,
            cores: CoreQueue::new(cores.min(MAX_PARALLEL_UNPACKS)),
            rank_count: Arc::default(),
            jobs: Arc::default(),
        }
    }

    /// Returns the job that unpacks `input`, and starts it if it is new.
    pub fn start(&self, input: UnpackInput) -> UnpackJob {
        self.start_and_report(input, self.next_rank(), mpsc::unbounded().0)
    }

    /// Returns a place in the queue for cores, behind all the earlier ones.
    pub fn next_rank(&self) -> usize {
        self.rank_count.fetch_add(1, Ordering::Relaxed)
    }

    /// Like [`Self::start`], but a new job has this rank. If it writes several layers, it sends each
    /// but the last to `parts` as soon as that is complete.
    pub fn start_and_report(
        &self,
        input: UnpackInput,
        rank: usize,
        parts: UnboundedSender<Blob>,
    ) -> UnpackJob {
        let key = CacheKey::new("unpacked packages", (LAYER_FORMAT_VERSION, &input));
        let store = self.store.clone();
        let downloads_in_progress = self.downloads_in_progress.clone();
        let cores = self.cores.clone();
        let report = move |layer: Blob| {
            if parts.unbounded_send(layer).is_err() {
                tracing::trace!("nothing loads {} ahead of its task", layer.sha256);
            }
        };
        let work = async move {
            let has_all_blobs = |output: &UnpackOutput| {
                let mut blobs = output.layers().chain(output.stripped_deb);
                blobs.all(|blob| store.has(&blob))
            };
            let cached = store.get_record(key).filter(has_all_blobs);
            log_lookup(
                format_args!("the unpacked files of {}", input.names()),
                key,
                cached.is_some(),
            );
            if let Some(output) = cached {
                return Ok(Arc::new(output));
            }

            for blob in input.blobs() {
                downloads_in_progress.wait_for(&blob).await?;
            }
            let _core = cores.claim(rank).await;
            run_blocking(move || {
                let output = match &input {
                    UnpackInput::Deb(deb) => deb.unpack(&store, &report)?,
                    UnpackInput::Conda(group) => group.link(&store)?,
                    UnpackInput::Wheels(group) => UnpackOutput {
                        payload: Some(group.install(&store)?),
                        ..UnpackOutput::default()
                    },
                };
                store.put_record(key, &output)?;
                tracing::debug!("unpacked {}", input.names());
                Ok(Arc::new(output))
            })
            .await
        };
        let mut jobs = self.jobs.lock().unwrap_or_else(PoisonError::into_inner);
        let job = jobs.entry(key);
        job.or_insert_with(|| store::spawn_background(work)).clone()
    }
}

impl UnpackOutput {
    pub fn layers(&self) -> impl Iterator<Item = Blob> {
        self.payload.iter().flat_map(PackageLayer::layers)
    }
}

impl UnpackInput {
    fn blobs(&self) -> Vec<Blob> {
        match self {
            Self::Deb(deb) => vec![deb.blob],
            Self::Conda(group) => group.packages.iter().map(|package| package.blob).collect(),
            Self::Wheels(group) => group.wheels.iter().map(|wheel| wheel.blob).collect(),
        }
    }

    /// Returns the packages' names, for the log.
    fn names(&self) -> String {
        match self {
            Self::Deb(deb) => deb.name.to_string(),
            Self::Conda(group) => {
                Vec::from_iter(group.packages.iter().map(|package| package.name.as_str()))
                    .join(", ")
            }
            Self::Wheels(group) => {
                let names: Vec<_> = group
                    .wheels
                    .iter()
                    .map(|wheel| wheel.project.to_string())
                    .collect();
                names.join(", ")
            }
        }
    }
}

/// Turns an I/O error from unpacking into a user-facing one. The package matches its locked hash,
/// so an error that does not come from the disk means that the package was published malformed.
pub fn map_unpack_error<T>(result: io::Result<T>, store: &Store, package: &str) -> Result<T> {
    // Some libraries wrap the system's error, and keep only its kind.
    let is_disk_error = |error: &io::Error| {
        error.raw_os_error().is_some()
            || matches!(
                error.kind(),
                StorageFull | QuotaExceeded | PermissionDenied | ReadOnlyFilesystem
            )
    };
    match result.map_err(io::Error::downcast::<Error>) {
        Ok(value) => Ok(value),
        Err(Ok(own_error)) => Err(own_error),
        Err(Err(error)) if is_disk_error(&error) => {
            Err(error).io_context(&format!("unpack {package} into"), store.root())
        }
        Err(Err(error)) => Err(Error::refused(
            Cause::StepFailed,
            format!("cannot unpack {package}: {error}"),
            "lock another version of it",
        )),
    }
}
