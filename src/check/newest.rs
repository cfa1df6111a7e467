//! Resolves `auto`, `latest` and partial versions to the newest version that fits the recipe.
//!
//! The tables are the compatibility data built into cudabox. A version is held back if a newer one
//! exists but does not fit the recipe.

use std::fmt::Display;
use std::ops::Add;

use super::error_count;
use crate::model::{Cause, Finding, Severity};

/// Counts the problems with a choice. A lower score is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    error_count: usize,
    objection_count: usize,
}

impl Score {
    pub fn of(findings: &[Finding]) -> Self {
        Self {
            error_count: error_count(findings),
            objection_count: objections(findings).count(),
        }
    }
}

impl Add for Score {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            error_count: self.error_count + other.error_count,
            objection_count: self.objection_count + other.objection_count,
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

/// Picks the first candidate with the best score, and returns the result of `check` for it.
/// `candidates` must be sorted newest first.
///
/// Adds a note that says why a newer candidate was not chosen, or why no other one fits.
/// `component` is the name used in that note, such as "CUDA".
pub fn newest_that_fits<C: Display, T>(
    component: &str,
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

    let best_index = (0..scores.len())
        .min_by_key(|index| scores[*index])
        .expect("there is always a candidate");
    let (chosen, mut findings) = check(&candidates[best_index]);
    // Returns the main objection to a candidate, and whether the chosen candidate has one with the
    // same cause. Objections that only this candidate has are preferred.
    let main_objection = |index: usize| {
        let (_, other_findings) = check(&candidates[index]);
        let also_affects_chosen =
            |objection: &Finding| objections(&findings).any(|kept| kept.cause == objection.cause);
        objections(&other_findings)
            .min_by_key(|finding| (also_affects_chosen(finding), finding.severity))
            .map(|finding| (also_affects_chosen(finding), finding.clone()))
    };

    let note = if scores[best_index].error_count > 0 {
        // If the recipe has opposing constraints, the candidates from some point on fail for a
        // different reason. Report that one.
        let equally_bad: Vec<_> = (0..scores.len())
            .filter(|index| scores[*index].error_count == scores[best_index].error_count)
            .collect();
        // The first of these whose main objection is an error that the chosen candidate lacks.
        let first_different = equally_bad.partition_point(|index| {
            main_objection(*index)
                .is_none_or(|(affects_chosen, finding)| affects_chosen || !finding.is_error())
        });
        let reason = equally_bad
            .get(first_different)
            .and_then(|index| main_objection(*index));
        reason.map(|(_, finding)| {
            Finding::note(
                Cause::NothingFits,
                format!("no other {component} fits either: {}", finding.message),
            )
        })
    } else {
        best_index
            .checked_sub(1)
            .and_then(main_objection)
            .map(|(_, finding)| {
                Finding::note(
                    Cause::HeldBack,
                    format!(
                        "{component} is held back to {}: {}",
                        candidates[best_index], finding.message
                    ),
                )
            })
    };
    findings.splice(..0, note);
    (chosen, findings)
}
