//! Shares the machine's cores among the jobs that unpack packages.
//!
//! Docker loads layers in the image's order, and cannot begin one before those below it. Of the jobs
//! that are ready, the one whose layer is lowest therefore runs first, whenever its download ended.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;

/// A number of cores, and the jobs that wait for them. Clones share both.
#[derive(Clone)]
pub struct CoreQueue {
    total: usize,
    state: Arc<watch::Sender<QueueState>>,
}

struct QueueState {
    free: usize,
    /// The ranks of the waiting jobs.
    waiting: BTreeSet<usize>,
}

/// A job's place in the queue, and then its cores. Dropping it gives up either.
pub struct CoreClaim {
    state: Arc<watch::Sender<QueueState>>,
    rank: usize,
    held: usize,
}

impl CoreQueue {
    pub fn new(total: usize) -> Self {
        let state = QueueState {
            free: total,
            waiting: BTreeSet::new(),
        };
        Self {
            total,
            state: Arc::new(watch::Sender::new(state)),
        }
    }

    /// Waits until no job of a lower rank is waiting, and `wanted` cores or else all are free. Each
    /// job must have a rank of its own.
    pub async fn claim(&self, rank: usize, wanted: usize) -> CoreClaim {
        let needed = wanted.min(self.total);
        let mut claim = CoreClaim {
            state: self.state.clone(),
            rank,
            held: 0,
        };
        let mut changes = self.state.subscribe();
        let take_cores = |state: &mut QueueState| {
            state.waiting.insert(rank);
            let is_next = state.waiting.first() == Some(&rank) && state.free >= needed;
            if is_next {
                state.waiting.remove(&rank);
                state.free -= needed;
            }
            is_next
        };
        while !self.state.send_if_modified(take_cores) {
            let changed = changes.changed().await;
            changed.expect("the sender lives as long as the queue");
        }
        claim.held = needed;
        claim
    }
}

impl Drop for CoreClaim {
    fn drop(&mut self) {
        self.state.send_modify(|state| {
            state.waiting.remove(&self.rank);
            state.free += self.held;
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn the_lowest_waiting_job_runs_first_and_gets_all_the_cores_that_it_wants() {
        let queue = CoreQueue::new(2);
        let first = queue.claim(9, 1).now_or_never().unwrap();
        let mut wide = Box::pin(queue.claim(5, 4));
        let mut last = pin!(queue.claim(7, 1));
        assert!((&mut wide).now_or_never().is_none());
        // A core is free, but `wide` would never get two if later jobs took them.
        assert!((&mut last).now_or_never().is_none());
        let lowest = queue.claim(1, 1).now_or_never().unwrap();

        drop(first);
        assert!((&mut wide).now_or_never().is_none());
        drop(lowest);
        assert!((&mut last).now_or_never().is_none());
        let wide = wide.now_or_never().unwrap();
        assert!((&mut last).now_or_never().is_none());
        drop(wide);
        assert!(last.now_or_never().is_some());
    }

    #[test]
    fn a_cancelled_job_leaves_the_queue() {
        let queue = CoreQueue::new(1);
        let running = queue.claim(0, 1).now_or_never().unwrap();
        assert!(queue.claim(1, 1).now_or_never().is_none());
        drop(running);
        assert!(queue.claim(2, 1).now_or_never().is_some());
    }
}
