//! Loads an image's layers into Docker in the background, while the build's scripts run.
//!
//! Docker applies layers one at a time, each on top of those below it, and that is the longest part
//! of a large build. The preloader therefore starts on the finished image as soon as its lowest
//! layers are known. Its work only saves time: every later load still names all of its layers, and
//! sends those that Docker lacks.
//!
//! Lowered layers are those of large packages, which go directly above the base (see `order.rs`).
//! A diff id is the hash of an uncompressed layer. A `Blob` is the hash and size of a file.

use std::collections::VecDeque;

use futures::channel::mpsc;
use futures::{Stream, StreamExt, stream};
use tokio::sync::watch;

use super::stack::MAX_LAYERS_BEFORE_MERGING;
use super::task::LARGE_PACKAGE_BYTES;
use super::temporary_image::TemporaryImage;
use crate::build::loader::{ImageLoader, PendingLoad};
use crate::host::Context;
use crate::model::{Blob, LogError, Sha256};

/// The least that is worth a load of its own.
const MIN_BATCH_BYTES: u64 = LARGE_PACKAGE_BYTES;
/// The size at which a batch is complete. Docker stores a whole batch before it applies any of it.
const FULL_BATCH_BYTES: u64 = 250_000_000;
/// Docker receives one batch while it applies the one before.
const MAX_BATCHES_AT_ONCE: usize = 2;

/// The layers that the build has so far.
#[derive(Clone, Default)]
pub struct KnownLayers {
    pub base: Vec<Sha256>,
    pub lowered: Vec<Blob>,
    pub others: Vec<Blob>,
    /// Whether a task that is still to finish may add to `lowered`.
    pub expects_more_lowered: bool,
}

/// Some layers to load.
#[derive(Clone, Debug, PartialEq)]
struct LoadBatch {
    /// The diff ids of these layers and of all those below them.
    diff_ids: Vec<Sha256>,
    /// The position of the first layer to load.
    start: usize,
}

#[derive(Default)]
struct PreloadState {
    /// This is `None` until the base exists.
    known: Option<KnownLayers>,
    /// The number of layers that were already lowered when `known` was first set.
    lowered_at_start: usize,
    /// The layers that the remaining tasks are expected to lower, as far as they are unpacked.
    expected: Vec<Blob>,
    has_all_expected: bool,
    loading: VecDeque<LoadBatch>,
    is_stopped: bool,
}

pub struct Preloader<'a> {
    loader: ImageLoader<'a>,
    state: watch::Sender<PreloadState>,
}

impl<'a> Preloader<'a> {
    pub fn new(loader: ImageLoader<'a>) -> Self {
        Self {
            loader,
            state: watch::Sender::default(),
        }
    }

    /// Loads layers into `image` until [`Self::stop`] is called or a load fails. `expected` yields
    /// the layers that the remaining tasks will probably lower.
    pub async fn run(
        &self,
        context: &Context,
        image: &mut TemporaryImage<'_>,
        expected: impl Stream<Item = Blob>,
    ) {
        let follow_expected = async {
            let add = async |layer| self.state.send_modify(|state| state.expected.push(layer));
            expected.for_each(add).await;
            self.state
                .send_modify(|state| state.has_all_expected = true);
            std::future::pending().await
        };

        let (begun_loads, mut loads_to_finish) = mpsc::unbounded();
        let begin_loads = async move {
            while let Some(batch) = self.wait_for_batch().await {
                let layers = stream::iter(batch.diff_ids[batch.start..].to_vec());
                begun_loads
                    .unbounded_send((batch, PendingLoad::begin(context, layers)))
                    .log_error("queue a load");
            }
        };
        let finish_loads = async move {
            let mut loader = self.loader.clone();
            while let Some((batch, load)) = loads_to_finish.next().await {
                loader.pending_load = Some(load);
                let loaded = image.load(&mut loader, &batch.diff_ids, None).await;
                // The load that needs these layers will meet the same failure, and report it.
                if loaded.ok_or_log("load layers ahead of time").is_none() {
                    self.state.send_modify(|state| {
                        state.is_stopped = true;
                        state.loading.clear();
                    });
                    return;
                }
                self.state.send_modify(|state| {
                    state.loading.pop_front();
                });
                image.begin_removing_replaced();
            }
        };
        tokio::select! {
            _ = async { tokio::join!(begin_loads, finish_loads) } => {}
            () = follow_expected => {}
        }
    }

    /// Waits until a batch may begin, and marks it as loading. Returns `None` once stopped.
    async fn wait_for_batch(&self) -> Option<LoadBatch> {
        let mut next = None;
        self.wait_until(|state| {
            next = self.next_batch(state);
            state.is_stopped || (next.is_some() && state.loading.len() < MAX_BATCHES_AT_ONCE)
        })
        .await;
        self.state
            .send_modify(|state| state.loading.extend(next.clone()));
        next
    }

    fn next_batch(&self, state: &PreloadState) -> Option<LoadBatch> {
        state.next_batch(|diff_ids| self.loader.shared_layer_count(diff_ids))
    }

    async fn wait_until(&self, condition: impl FnMut(&PreloadState) -> bool) {
        let mut receiver = self.state.subscribe();
        let waited = receiver.wait_for(condition).await;
        waited.expect("the sender lives as long as the preloader");
    }

    /// Tells the preloader which layers the build has now.
    pub fn update(&self, known: KnownLayers) {
        self.state.send_modify(|state| {
            if state.known.is_none() {
                state.lowered_at_start = known.lowered.len();
            }
            state.known = Some(known);
        });
    }

    /// Waits until the preloader has nothing left to load that an image with these layers needs.
    pub async fn wait_for(&self, diff_ids: &[Sha256]) {
        let is_needed = |batch: &LoadBatch| diff_ids.starts_with(&batch.diff_ids[..=batch.start]);
        self.wait_until(|state| {
            let next = self.next_batch(state);
            !state.loading.iter().chain(&next).any(is_needed)
        })
        .await;
    }

    /// Lets [`Self::run`] return once the loads that have begun are finished.
    pub fn stop(&self) {
        self.state.send_modify(|state| state.is_stopped = true);
    }
}

impl PreloadState {
    /// Returns the layers above the base that the finished image is expected to start with.
    fn target(&self, known: &KnownLayers) -> Vec<Blob> {
        if !known.expects_more_lowered {
            return [&known.lowered[..], &known.others].concat();
        }
        let expected = known.lowered.iter().take(self.lowered_at_start);
        let mut expected = Vec::from_iter(expected.chain(&self.expected).copied());
        // A package may turn out to conflict with the image, and then has other layers.
        if !expected.starts_with(&known.lowered) {
            return known.lowered.clone();
        }
        if self.has_all_expected {
            expected.extend(&known.others);
        }
        expected
    }

    /// Returns the batch that follows those that are loading. `loaded_count` returns how many of
    /// the lowest layers of an image Docker has.
    fn next_batch(&self, loaded_count: impl Fn(&[Sha256]) -> usize) -> Option<LoadBatch> {
        let known = self.known.as_ref().filter(|_| !self.is_stopped)?;
        let target = self.target(known);
        let mut diff_ids = known.base.clone();
        diff_ids.extend(target.iter().map(|layer| layer.sha256));
        // An image with more layers has some of them merged, so it does not start with these.
        if diff_ids.len() > MAX_LAYERS_BEFORE_MERGING {
            return None;
        }

        let shared_count = |batch: &LoadBatch| {
            let pairs = batch.diff_ids.iter().zip(&diff_ids);
            pairs.take_while(|(left, right)| left == right).count()
        };
        let start = (self.loading.iter().map(shared_count))
            .fold(loaded_count(&diff_ids), usize::max)
            .max(known.base.len());
        let mut end = start;
        let mut size = 0;
        while end < diff_ids.len() && size < FULL_BATCH_BYTES {
            size += target[end - known.base.len()].size;
            end += 1;
        }
        diff_ids.truncate(end);
        (size >= MIN_BATCH_BYTES).then_some(LoadBatch { diff_ids, start })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layer(name: &str, megabytes: u64) -> Blob {
        Blob {
            sha256: Sha256::of(name),
            size: megabytes * 1_000_000,
        }
    }

    /// Returns the layers of each batch, if the engine has only the base.
    fn batches(mut state: PreloadState) -> Vec<Vec<Sha256>> {
        while let Some(batch) = state.next_batch(|_| 1) {
            state.loading.push_back(batch);
        }
        let batches = state.loading.into_iter();
        batches
            .map(|batch| batch.diff_ids[batch.start..].to_vec())
            .collect()
    }

    #[test]
    fn only_layers_that_the_finished_image_will_start_with_are_loaded() {
        let [gcc, cublas, torch] = [layer("gcc", 40), layer("cublas", 600), layer("torch", 900)];
        let [script, tiny] = [layer("script", 150), layer("tiny", 1)];
        let state = |lowered: &[Blob], has_all_expected, expects_more_lowered| PreloadState {
            known: Some(KnownLayers {
                base: vec![Sha256::of("base")],
                lowered: lowered.to_vec(),
                others: vec![script, tiny],
                expects_more_lowered,
            }),
            expected: vec![gcc, cublas, torch],
            has_all_expected,
            ..PreloadState::default()
        };
        let ids = |layers: &[Blob]| Vec::from_iter(layers.iter().map(|layer| layer.sha256));

        let large = [ids(&[gcc, cublas]), ids(&[torch])];
        assert_eq!(batches(state(&[gcc], false, true)), large);
        assert_eq!(
            batches(state(&[gcc], true, true)),
            [&large[..], &[ids(&[script, tiny])]].concat()
        );
        // cuBLAS was left to dpkg, so the expected layers are wrong.
        assert_eq!(
            batches(state(&[gcc, torch], true, true)),
            [ids(&[gcc, torch])]
        );
        assert_eq!(
            batches(state(&[gcc], true, false)),
            [ids(&[gcc, script, tiny])]
        );
    }
}
