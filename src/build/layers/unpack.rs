//! Unpacks packages in the background, each as soon as it has arrived and a core is free, and never twice.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
use std::num::NonZero;
use std::sync::Arc;

use futures::{FutureExt, Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::LAYOUT;
use super::deb::DebInput;
use super::wheel::WheelGroup;
use crate::host::store::{self, Fetching, Job, Store, blocking};
use crate::model::{Blob, CacheKey, Cause, Error, IoContext, Result, Sha256};

/// Each takes up to 64 MB for xz's dictionary, though few packages ask for more than 8.
const MAX_AT_ONCE: usize = 8;

#[derive(Clone, Debug, serde::Serialize)]
pub enum Unpack {
    Deb(DebInput),
    Wheels(WheelGroup),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Unpacked {
    pub payload: Option<Payload>,
    /// The deb that dpkg is given.
    pub rest: Option<Blob>,
    /// What that has besides folders and the payload's files.
    pub others: Vec<String>,
}

/// A layer that depends on its packages alone.
#[derive(Serialize, Deserialize)]
pub struct Payload {
    pub layer: Blob,
    /// With their modes. All are root's.
    pub folders: BTreeMap<String, u32>,
    pub files: Vec<String>,
}

pub struct Unpacker {
    store: Store,
    pub fetching: Fetching,
    turns: Arc<Semaphore>,
    jobs: HashMap<CacheKey, Job<Arc<Unpacked>>>,
}

impl Unpacker {
    pub fn new(store: Store, fetching: Fetching) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { store, fetching, turns: Arc::new(Semaphore::new(cores.min(MAX_AT_ONCE))), jobs: HashMap::new() }
    }

    /// Starts on all of these, and gives their layers in order. A failure is for whoever needs the package to tell.
    pub fn layers(&mut self, unpacks: Vec<Unpack>) -> impl Stream<Item = Sha256> + use<> {
        let jobs: Vec<_> = unpacks.into_iter().map(|unpack| self.start(unpack)).collect();
        stream::iter(jobs).filter_map(|job| job.map(|done| Some(done.ok()?.payload.as_ref()?.layer.sha256)))
    }

    pub fn start(&mut self, unpack: Unpack) -> Job<Arc<Unpacked>> {
        let key = CacheKey::new("unpacked packages", (LAYOUT, &unpack));
        let (store, fetching, turns) = (self.store.clone(), self.fetching.clone(), self.turns.clone());
        let work = async move {
            let is_whole =
                |kept: &Unpacked| kept.payload.iter().map(|it| &it.layer).chain(&kept.rest).all(|blob| store.has(blob));
            if let Some(kept) = store.get_record(key).filter(is_whole) {
                return Ok(Arc::new(kept));
            }
            for blob in unpack.blobs() {
                fetching.one(&blob).await?;
            }
            let _turn = turns.acquire().await;
            blocking(move || {
                let unpacked = match &unpack {
                    Unpack::Deb(order) => order.split(&store)?,
                    Unpack::Wheels(order) => Unpacked { payload: Some(order.install(&store)?), ..Unpacked::default() },
                };
                store.put_record(key, &unpacked).map(|()| Arc::new(unpacked))
            })
            .await
        };
        self.jobs.entry(key).or_insert_with(|| store::start(work)).clone()
    }
}

impl Unpack {
    fn blobs(&self) -> Vec<Blob> {
        match self {
            Self::Deb(order) => vec![order.blob],
            Self::Wheels(order) => order.wheels.iter().map(|wheel| wheel.blob).collect(),
        }
    }
}

/// The package has its locked hash, so a fault that is not the disk's is its maker's.
pub fn blame<T>(result: io::Result<T>, store: &Store, package: &str) -> Result<T> {
    // Some libraries wrap the system's error, and keep only its kind.
    let is_disks = |error: &io::Error| {
        error.raw_os_error().is_some()
            || matches!(error.kind(), StorageFull | QuotaExceeded | PermissionDenied | ReadOnlyFilesystem)
    };
    match result {
        Err(error) if !is_disks(&error) => Err(Error::refused(
            Cause::StepFailed,
            format!("cannot unpack {package}: {error}"),
            "lock another version of it",
        )),
        other => other.or_cannot(&format!("unpack {package} into"), store.root()),
    }
}
