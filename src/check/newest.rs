//! What `auto`, `latest` and a partial version mean: the newest that fits, and what held it back.

use std::fmt::Display;
use std::ops::Add;

use super::errors;
use crate::model::{Cause, Finding, Severity};

/// What counts against a choice: less is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    errors: usize,
    objections: usize,
}

impl Score {
    pub fn of(findings: &[Finding]) -> Self {
        Self { errors: errors(findings), objections: objections(findings).count() }
    }
}

impl Add for Score {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { errors: self.errors + other.errors, objections: self.objections + other.objections }
    }
}

/// Being newer than the tables is no objection.
fn objections(findings: &[Finding]) -> impl Iterator<Item = &Finding> {
    findings.iter().filter(|finding| finding.severity != Severity::Note && finding.cause != Cause::NotInTables)
}

/// The first of `candidates` with the best score, and a note on why it is not another.
pub fn newest_that_fits<C: Display, T>(
    what: &str,
    candidates: &[C],
    mut score: impl FnMut(&C) -> Score,
    judge: impl Fn(&C) -> (T, Vec<Finding>),
) -> (T, Vec<Finding>) {
    if let [only] = candidates {
        return judge(only);
    }
    let mut scores = Vec::new();
    for candidate in candidates {
        scores.push(score(candidate));
        if scores.last() == Some(&Score::default()) {
            break;
        }
    }
    let best = (0..scores.len()).min_by_key(|at| scores[*at]).expect("there is always a candidate");
    let (chosen, mut findings) = judge(&candidates[best]);
    let reason = |at: usize| {
        let (_, theirs) = judge(&candidates[at]);
        let is_shared = |objection: &Finding| objections(&findings).any(|kept| kept.cause == objection.cause);
        objections(&theirs).min_by_key(|it| (is_shared(it), it.severity)).map(|it| (is_shared(it), it.clone()))
    };
    let note = if scores[best].errors > 0 {
        // If the recipe pulls two ways, those from some point on fail for another reason.
        let rivals: Vec<_> = (0..scores.len()).filter(|at| scores[*at].errors == scores[best].errors).collect();
        let turn = rivals.partition_point(|at| reason(*at).is_none_or(|(shared, it)| shared || !it.is_error()));
        let reason = rivals.get(turn).and_then(|at| reason(*at));
        reason.map(|(_, it)| Finding::note(Cause::NothingFits, format!("no other {what} fits either: {}", it.message)))
    } else {
        best.checked_sub(1).and_then(reason).map(|(_, it)| {
            Finding::note(Cause::HeldBack, format!("{what} is held back to {}: {}", candidates[best], it.message))
        })
    };
    findings.splice(..0, note);
    (chosen, findings)
}
