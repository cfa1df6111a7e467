//! Resolves `auto`, `latest` and partial versions to the newest version that fits, and explains
//! what held it back.

use std::fmt::Display;
use std::ops::Add;

use super::error_count;
use crate::model::{Cause, Finding, Severity};

/// Counts the problems with a choice. A lower score is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    error_count: usize,
    objections: usize,
}

impl Score {
    pub fn of(findings: &[Finding]) -> Self {
        Self {
            error_count: error_count(findings),
            objections: objections(findings).count(),
        }
    }
}

impl Add for Score {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            error_count: self.error_count + other.error_count,
            objections: self.objections + other.objections,
        }
    }
}

/// Returns the errors and warnings that count against a choice. Being newer than the tables does
/// not count.
fn objections(findings: &[Finding]) -> impl Iterator<Item = &Finding> {
    findings
        .iter()
        .filter(|finding| finding.severity != Severity::Note && finding.cause != Cause::NotInTables)
}

/// Checks the first of `candidates` that has the best score, and returns the result.
///
/// A note is added that says why a newer candidate was not chosen, or why no other one fits. `what`
/// names the component in that note.
pub fn newest_that_fits<C: Display, T>(
    what: &str,
    candidates: &[C],
    mut score: impl FnMut(&C) -> Score,
    check: impl Fn(&C) -> (T, Vec<Finding>),
) -> (T, Vec<Finding>) {
    if let [only] = candidates {
        return check(only);
    }
    let mut scores = Vec::new();
    for candidate in candidates {
        scores.push(score(candidate));
        if scores.last() == Some(&Score::default()) {
            break;
        }
    }

    let best = (0..scores.len())
        .min_by_key(|index| scores[*index])
        .expect("there is always a candidate");
    let (chosen, mut findings) = check(&candidates[best]);
    let reason = |index: usize| {
        let (_, other_findings) = check(&candidates[index]);
        let is_shared =
            |objection: &Finding| objections(&findings).any(|kept| kept.cause == objection.cause);
        objections(&other_findings)
            .min_by_key(|finding| (is_shared(finding), finding.severity))
            .map(|finding| (is_shared(finding), finding.clone()))
    };

    let note = if scores[best].error_count > 0 {
        // If the recipe has opposing constraints, the candidates from some point on fail for a
        // different reason. Report that one.
        let equally_bad: Vec<_> = (0..scores.len())
            .filter(|index| scores[*index].error_count == scores[best].error_count)
            .collect();
        let first_different = equally_bad.partition_point(|index| {
            reason(*index).is_none_or(|(shared, finding)| shared || !finding.is_error())
        });
        let reason = equally_bad
            .get(first_different)
            .and_then(|index| reason(*index));
        reason.map(|(_, finding)| {
            Finding::note(
                Cause::NothingFits,
                format!("no other {what} fits either: {}", finding.message),
            )
        })
    } else {
        best.checked_sub(1).and_then(reason).map(|(_, finding)| {
            Finding::note(
                Cause::HeldBack,
                format!(
                    "{what} is held back to {}: {}",
                    candidates[best], finding.message
                ),
            )
        })
    };
    findings.splice(..0, note);
    (chosen, findings)
}
