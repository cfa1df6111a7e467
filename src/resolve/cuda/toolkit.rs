//! Keeps each CUDA toolkit at its previously locked release for as long as possible.
//!
//! A release is a full CUDA version, such as 12.9.1. A recipe may list several toolkits. The stack
//! is the chosen versions of CUDA, cuDNN, Python and the frameworks. A verdict is a stack together
//! with the findings of the compatibility checks.

use crate::check::{self, AvailableToolkits, Verdict};
use crate::model::version::CudaVersion;
use crate::recipe::RequestedToolkit;
use crate::resolve::Locker;

impl Locker<'_> {
    /// Checks the recipe and chooses its stack among the `available` toolkits.
    ///
    /// A toolkit keeps its previous release while the recipe allows it and its source still has it.
    pub fn choose_stack(&self, available: &AvailableToolkits) -> Verdict {
        let verdict_ignoring_lock = check::check_among(self.recipe, available);
        let locked_releases = self.previous.map_or(&[][..], |lock| &lock.stack.cuda);
        if locked_releases.is_empty() || !verdict_ignoring_lock.is_possible() {
            return verdict_ignoring_lock;
        }

        let mut candidates = Vec::new();
        for (position, requested) in self.recipe.cuda.toolkits.iter().enumerate() {
            let releases = available.get(position).cloned().flatten();
            candidates.push(
                match previous_release(locked_releases, position, requested, releases.as_deref()) {
                    Some(release) => Some(vec![release.clone()]),
                    None => releases,
                },
            );
        }
        let verdict_keeping_lock = check::check_among(self.recipe, &candidates);
        if verdict_keeping_lock.is_possible() {
            verdict_keeping_lock
        } else {
            verdict_ignoring_lock
        }
    }
}

/// Returns the previously locked release that the toolkit at `position` can keep.
///
/// `available` is `None` if the releases of the toolkit's source are not known.
fn previous_release<'a>(
    previous: &'a [CudaVersion],
    position: usize,
    requested: &RequestedToolkit,
    available: Option<&[CudaVersion]>,
) -> Option<&'a CudaVersion> {
    // A toolkit whose version the recipe states is recognised even if it has moved in the list.
    let at_any_position = if requested.version.version().is_some() {
        previous
    } else {
        &[]
    };
    let mut candidates = previous.get(position).into_iter().chain(at_any_position);
    candidates.find(|release| {
        available.is_none_or(|all| all.contains(release)) && requested.version.matches(release)
    })
}
