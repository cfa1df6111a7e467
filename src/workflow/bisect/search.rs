//! Searches for a minimal set of differences that fails, using only the outcome of each trial.
//!
//! The test command passes in the good setup and fails in the bad one. A mix is the good setup with
//! some values taken from the bad one. A trial runs the command in one mix. A culprit is a
//! difference that the failure needs.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

/// The indexes of the differences that a mix takes from the bad setup.
pub type DifferenceSet = BTreeSet<usize>;

/// The outcome of running the command in one mix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TrialOutcome {
    Passed,
    Failed,
    /// The mix cannot be installed, so the command did not run.
    Skipped,
}

/// Finds a minimal failing set among `count` differences.
///
/// The empty set is assumed to pass and the full set to fail. `try_mix` is never called for those
/// two, and never twice for the same set.
///
/// The result is known to fail. Removing any one difference from the result leaves a mix that
/// passes or cannot be installed. Each culprit costs `log2(count)` trials, rounded up, and one more
/// to confirm it.
pub async fn search<E>(
    count: usize,
    try_mix: impl AsyncFnMut(&DifferenceSet) -> Result<TrialOutcome, E>,
) -> Result<DifferenceSet, E> {
    let outcomes = BTreeMap::from([
        (DifferenceSet::new(), TrialOutcome::Passed),
        ((0..count).collect(), TrialOutcome::Failed),
    ]);
    let mut search = CulpritSearch { try_mix, outcomes };
    let mut culprits = search.find_failing_set(count).await?;
    while let Some(smaller) = search.shrink(&culprits).await? {
        culprits = smaller;
    }
    Ok(culprits)
}

struct CulpritSearch<F> {
    try_mix: F,
    outcomes: BTreeMap<DifferenceSet, TrialOutcome>,
}

impl<E, F: AsyncFnMut(&DifferenceSet) -> Result<TrialOutcome, E>> CulpritSearch<F> {
    /// Tries a mix, unless its outcome is already known.
    async fn outcome(&mut self, mix: &DifferenceSet) -> Result<TrialOutcome, E> {
        if let Some(outcome) = self.outcomes.get(mix) {
            return Ok(*outcome);
        }
        let outcome = (self.try_mix)(mix).await?;
        self.outcomes.insert(mix.clone(), outcome);
        Ok(outcome)
    }

    /// Collects culprits by repeated binary search.
    ///
    /// The shortest failing prefix of the differences ends in a culprit, and any other culprits
    /// come before that one.
    async fn find_failing_set(&mut self, count: usize) -> Result<DifferenceSet, E> {
        // Invariant: `culprits` fails together with the first `failing_length` differences.
        let mut culprits = DifferenceSet::new();
        let mut failing_length = count;
        while failing_length > 0 && self.outcome(&culprits).await? != TrialOutcome::Failed {
            let mut passing_length = 0;
            while failing_length - passing_length > 1 {
                let middle = passing_length.midpoint(failing_length);
                let mix = culprits.iter().copied().chain(0..middle).collect();
                match self.outcome(&mix).await? {
                    TrialOutcome::Failed => failing_length = middle,
                    TrialOutcome::Passed | TrialOutcome::Skipped => passing_length = middle,
                }
            }
            failing_length -= 1;
            culprits.insert(failing_length);
        }
        Ok(culprits)
    }

    /// Returns a smaller subset of `culprits` that still fails, if it finds one.
    ///
    /// After a skipped mix, the binary search may keep a difference that is needed only to make
    /// another one installable.
    async fn shrink(&mut self, culprits: &DifferenceSet) -> Result<Option<DifferenceSet>, E> {
        let without = |removed: &[usize]| {
            culprits
                .iter()
                .copied()
                .filter(|index| !removed.contains(index))
                .collect::<DifferenceSet>()
        };

        let mut needed_to_install = Vec::new();
        for &index in culprits {
            let smaller = without(&[index]);
            match self.outcome(&smaller).await? {
                TrialOutcome::Failed => return Ok(Some(smaller)),
                TrialOutcome::Skipped => needed_to_install.push(index),
                TrialOutcome::Passed => {}
            }
        }
        if needed_to_install.is_empty() {
            return Ok(None);
        }

        // Differences that cannot be removed singly may be removable all at once, or in pairs.
        let mut candidates = vec![without(&needed_to_install)];
        for (position, &first) in needed_to_install.iter().enumerate() {
            for &second in &needed_to_install[position + 1..] {
                candidates.push(without(&[first, second]));
            }
        }
        for smaller in candidates {
            if self.outcome(&smaller).await? == TrialOutcome::Failed {
                return Ok(Some(smaller));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    /// Runs a search, and returns its result and the number of mixes that were tried.
    fn run(
        count: usize,
        outcome_of: impl Fn(&DifferenceSet) -> TrialOutcome,
    ) -> (DifferenceSet, usize) {
        let mut tried = BTreeSet::from([DifferenceSet::new(), (0..count).collect()]);
        let found = futures::executor::block_on(search(count, async |mix: &DifferenceSet| {
            assert!(tried.insert(mix.clone()), "{mix:?} was tried twice");
            Ok::<_, ()>(outcome_of(mix))
        }));
        (found.unwrap(), tried.len())
    }

    fn fails_if(fails: bool) -> TrialOutcome {
        if fails {
            TrialOutcome::Failed
        } else {
            TrialOutcome::Passed
        }
    }

    #[test]
    fn one_culprit_among_30_is_found_in_at_most_8_trials() {
        for culprit in 0..30 {
            let (found, tries) = run(30, |mix| fails_if(mix.contains(&culprit)));
            assert!(
                found == DifferenceSet::from([culprit]) && tries <= 8,
                "{culprit}: {found:?} in {tries}"
            );
        }
    }

    #[test]
    fn an_error_ends_the_search() {
        assert_eq!(
            futures::executor::block_on(search(4, async |_: &DifferenceSet| Err("no Docker"))),
            Err("no Docker")
        );
    }

    fn culprits() -> impl Strategy<Value = (usize, DifferenceSet)> {
        (4..500_usize).prop_flat_map(|count| (Just(count), btree_set(0..count, 1..=4)))
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(300))]

        #[test]
        fn culprits_are_found_in_logarithmic_tries((count, culprits) in culprits()) {
            let (found, tries) = run(count, |mix| fails_if(mix.is_superset(&culprits)));
            let trials_per_culprit = count.next_power_of_two().ilog2() as usize + 2;
            prop_assert!(tries <= 1 + culprits.len() * trials_per_culprit, "{tries}");
            prop_assert_eq!(found, culprits);
        }

        #[test]
        fn uninstallable_mixes_do_not_add_false_culprits(
            order in Just((0..40).collect::<Vec<usize>>()).prop_shuffle(),
            pairs in 1..5_usize,
            culprit in 0..40_usize,
        ) {
            let partners: Vec<DifferenceSet> =
                order.chunks(2).take(pairs).map(|pair| pair.iter().copied().collect()).collect();
            let (found, _) = run(40, |mix| {
                let splits_a_pair = partners.iter().any(|pair| pair.intersection(mix).count() == 1);
                if splits_a_pair { TrialOutcome::Skipped } else { fails_if(mix.contains(&culprit)) }
            });
            let expected = partners.into_iter().find(|pair| pair.contains(&culprit));
            prop_assert_eq!(found, expected.unwrap_or(DifferenceSet::from([culprit])));
        }

        #[test]
        fn the_result_always_fails_and_is_minimal(outcome_indexes in vec(0..3_usize, 256)) {
            let outcomes = [TrialOutcome::Passed, TrialOutcome::Failed, TrialOutcome::Skipped];
            let bits_of = |mix: &DifferenceSet| mix.iter().map(|index| 1_usize << index).sum();
            let outcome_of = |mix: &DifferenceSet| match bits_of(mix) {
                0_usize => TrialOutcome::Passed,
                255 => TrialOutcome::Failed,
                bits => outcomes[outcome_indexes[bits]],
            };
            let (found, _) = run(8, outcome_of);
            prop_assert_eq!(outcome_of(&found), TrialOutcome::Failed);
            for index in &found {
                let smaller = &found - &DifferenceSet::from([*index]);
                prop_assert_ne!(outcome_of(&smaller), TrialOutcome::Failed);
            }
        }
    }
}
