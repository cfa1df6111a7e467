//! Finds a smallest set of differences that fails, knowing only how each mix of them turns out.

use std::collections::{BTreeMap, BTreeSet};

/// The positions of the differences that are taken from the bad side.
pub type Mix = BTreeSet<usize>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    Passed,
    Failed,
    /// It cannot be installed, so it says nothing of the command.
    Skipped,
}

/// The empty mix must pass and the full one fail. No mix is asked about twice, and those two never.
///
/// The result was seen to fail, and without any one of its differences it passes or cannot be installed.
/// Each culprit costs `log2(count)` questions, rounded up, and one to confirm it.
pub async fn search<E>(count: usize, ask: impl AsyncFnMut(&Mix) -> Result<Answer, E>) -> Result<Mix, E> {
    let known = BTreeMap::from([(Mix::new(), Answer::Passed), ((0..count).collect(), Answer::Failed)]);
    let mut search = Search { ask, known };
    let mut found = search.gather(count).await?;
    while let Some(smaller) = search.shrink(&found).await? {
        found = smaller;
    }
    Ok(found)
}

struct Search<Ask> {
    ask: Ask,
    known: BTreeMap<Mix, Answer>,
}

impl<E, Ask: AsyncFnMut(&Mix) -> Result<Answer, E>> Search<Ask> {
    async fn answer(&mut self, mix: &Mix) -> Result<Answer, E> {
        if let Some(answer) = self.known.get(mix) {
            return Ok(*answer);
        }
        let answer = (self.ask)(mix).await?;
        self.known.insert(mix.clone(), answer);
        Ok(answer)
    }

    /// The shortest prefix that fails ends in a difference that is needed. The others lie before it.
    async fn gather(&mut self, count: usize) -> Result<Mix, E> {
        // `found` fails together with the first `enough` differences.
        let (mut found, mut enough) = (Mix::new(), count);
        while enough > 0 && self.answer(&found).await? != Answer::Failed {
            let mut too_few = 0;
            while enough - too_few > 1 {
                let middle = too_few.midpoint(enough);
                match self.answer(&found.iter().copied().chain(0..middle).collect()).await? {
                    Answer::Failed => enough = middle,
                    Answer::Passed | Answer::Skipped => too_few = middle,
                }
            }
            enough -= 1;
            found.insert(enough);
        }
        Ok(found)
    }

    /// A part of `found` that still fails. Skipped mixes make `gather` keep what only helps others to install.
    async fn shrink(&mut self, found: &Mix) -> Result<Option<Mix>, E> {
        let without = |left_out: &[usize]| found.iter().copied().filter(|at| !left_out.contains(at)).collect::<Mix>();
        let mut tied = Vec::new();
        for &at in found {
            match self.answer(&without(&[at])).await? {
                Answer::Failed => return Ok(Some(without(&[at]))),
                Answer::Skipped => tied.push(at),
                Answer::Passed => {}
            }
        }
        // What cannot leave alone may leave with all the others, or with a partner.
        let pairs = tied.iter().enumerate().flat_map(|(at, a)| tied[at + 1..].iter().map(|b| without(&[*a, *b])));
        for smaller in (!tied.is_empty()).then(|| without(&tied)).into_iter().chain(pairs) {
            if self.answer(&smaller).await? == Answer::Failed {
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

    /// The result, and how many mixes were tried.
    fn run(count: usize, truth: impl Fn(&Mix) -> Answer) -> (Mix, usize) {
        let mut asked = BTreeSet::from([Mix::new(), (0..count).collect()]);
        let found = futures::executor::block_on(search(count, async |mix: &Mix| {
            assert!(asked.insert(mix.clone()), "{mix:?} was tried twice");
            Ok::<_, ()>(truth(mix))
        }));
        (found.unwrap(), asked.len())
    }

    fn fails_if(fails: bool) -> Answer {
        if fails { Answer::Failed } else { Answer::Passed }
    }

    #[test]
    fn one_of_30_takes_8_tries_wherever_it_is() {
        for culprit in 0..30 {
            let (found, tries) = run(30, |mix| fails_if(mix.contains(&culprit)));
            assert!(found == Mix::from([culprit]) && tries <= 8, "{culprit}: {found:?} in {tries}");
        }
    }

    #[test]
    fn an_error_ends_the_search() {
        assert_eq!(futures::executor::block_on(search(4, async |_: &Mix| Err("no Docker"))), Err("no Docker"));
    }

    fn culprits() -> impl Strategy<Value = (usize, Mix)> {
        (4..500_usize).prop_flat_map(|count| (Just(count), btree_set(0..count, 1..=4)))
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(300))]

        #[test]
        fn culprits_are_found_in_logarithmic_tries((count, culprits) in culprits()) {
            let (found, tries) = run(count, |mix| fails_if(mix.is_superset(&culprits)));
            let each = count.next_power_of_two().ilog2() as usize + 2;
            prop_assert!(tries <= 1 + culprits.len() * each, "{tries}");
            prop_assert_eq!(found, culprits);
        }

        #[test]
        fn what_cannot_be_installed_is_not_blamed(
            order in Just((0..40).collect::<Vec<usize>>()).prop_shuffle(),
            pairs in 1..5_usize,
            culprit in 0..40_usize,
        ) {
            let partners: Vec<Mix> = order.chunks(2).take(pairs).map(|pair| pair.iter().copied().collect()).collect();
            let (found, _) = run(40, |mix| match partners.iter().any(|pair| pair.intersection(mix).count() == 1) {
                true => Answer::Skipped,
                false => fails_if(mix.contains(&culprit)),
            });
            let expected = partners.into_iter().find(|pair| pair.contains(&culprit));
            prop_assert_eq!(found, expected.unwrap_or(Mix::from([culprit])));
        }

        #[test]
        fn whatever_the_answers_the_result_fails_and_has_nothing_to_spare(answers in vec(0..3_usize, 256)) {
            let truth = |mix: &Mix| match mix.iter().map(|at| 1_usize << at).sum() {
                0 => Answer::Passed,
                255 => Answer::Failed,
                bits => [Answer::Passed, Answer::Failed, Answer::Skipped][answers[bits]],
            };
            let (found, _) = run(8, truth);
            prop_assert_eq!(truth(&found), Answer::Failed);
            for at in &found {
                prop_assert_ne!(truth(&(&found - &Mix::from([*at]))), Answer::Failed);
            }
        }
    }
}
