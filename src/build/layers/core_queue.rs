//! Shares the machine's cores among the jobs that unpack packages.
//!
//! Docker loads layers in the image's order, and cannot begin one before those below it. Of the jobs
//! whose packages are downloaded, the one with the lowest layer therefore runs first. A job's rank
//! is its position in that order.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;

/// A number of cores, and the jobs that wait for them. Clones share both.
#[derive(Clone)]
pub struct CoreQueue {
    state: Arc<watch::Sender<QueueState>>,
}

struct QueueState {
    free: usize,
    /// The ranks of the waiting jobs.
    waiting: BTreeSet<usize>,
}

/// A job's place in the queue, and then its core. Dropping it gives up either.
pub struct CoreClaim {
    state: Arc<watch::Sender<QueueState>>,
    rank: usize,
    has_core: bool,
}

impl CoreQueue {
    pub fn new(total: usize) -> Self {
        let state = QueueState {
            free: total,
            waiting: BTreeSet::new(),
        };
        Self {
            state: Arc::new(watch::Sender::new(state)),
        }
    }

    /// Waits until a core is free and no job of a lower rank is waiting. Each job must have a rank
    /// of its own.
    pub async fn claim(&self, rank: usize) -> CoreClaim {
        let mut claim = CoreClaim {
            state: self.state.clone(),
            rank,
            has_core: false,
        };
        let mut changes = self.state.subscribe();
        let take_core = |state: &mut QueueState| {
            state.waiting.insert(rank);
            let is_next = state.waiting.first() == Some(&rank) && state.free > 0;
            if is_next {
                state.waiting.remove(&rank);
                state.free -= 1;
            }
            is_next
        };
        while !self.state.send_if_modified(take_core) {
            let changed = changes.changed().await;
            changed.expect("the sender lives as long as the queue");
        }
        claim.has_core = true;
        claim
    }
}

impl Drop for CoreClaim {
    fn drop(&mut self) {
        self.state.send_modify(|state| {
            state.waiting.remove(&self.rank);
            state.free += usize::from(self.has_core);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn the_lowest_waiting_job_runs_first() {
        let queue = CoreQueue::new(1);
        let running = queue.claim(9).now_or_never().unwrap();
        let mut early = pin!(queue.claim(7));
        let mut lowest = pin!(queue.claim(5));
        assert!((&mut early).now_or_never().is_none());
        assert!((&mut lowest).now_or_never().is_none());

        drop(running);
        assert!((&mut early).now_or_never().is_none());
        let running = lowest.now_or_never().unwrap();
        assert!((&mut early).now_or_never().is_none());
        drop(running);
        assert!(early.now_or_never().is_some());
    }

    #[test]
    fn a_cancelled_job_leaves_the_queue() {
        let queue = CoreQueue::new(1);
        let running = queue.claim(0).now_or_never().unwrap();
        assert!(queue.claim(1).now_or_never().is_none());
        drop(running);
        assert!(queue.claim(2).now_or_never().is_some());
    }
}
