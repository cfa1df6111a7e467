//! Combines the outcomes of a matrix's entries into one table, one exit code and one JSON object.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries. An entry is possible if it breaks no compatibility rule. The
//! other entries are skipped.

use std::collections::BTreeMap;
use std::rc::Rc;

use anstyle::AnsiColor;
use serde::Serialize;

use super::checks::{ImageJson, SharedImages};
use crate::cli::outcome::Outcome;
use crate::host::Terminal;
use crate::model::{ExitClass, Result, join_words};
use crate::workflow::matrix::{Matrix, no_possible_entry};

/// The JSON keys that a command has for one recipe.
pub trait RecipeJson {
    /// Returns the images that are also listed at the top level of a matrix's JSON.
    fn images(&self) -> &[Rc<ImageJson>] {
        &[]
    }
}

/// The JSON of a command that takes a recipe with or without a matrix.
#[derive(Serialize)]
#[serde(untagged)]
pub enum MatrixJson<T> {
    Single(T),
    Matrix {
        entries: Vec<EntryJson<T>>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        images: SharedImages,
    },
}

#[derive(Serialize)]
pub struct EntryJson<T> {
    name: String,
    values: BTreeMap<String, String>,
    status: EntryStatus,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(flatten)]
    body: Option<T>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum EntryStatus {
    Ok,
    Failed,
    Skipped,
}

/// Combines `results`, which has one result for each possible entry. `success_label` is the table's
/// word for an entry that succeeded, such as `built`. The exit code is the highest of any entry.
pub fn summarize<T: RecipeJson>(
    matrix: &Matrix,
    results: Vec<Result<Outcome<T>>>,
    success_label: &str,
    terminal: &Terminal,
) -> Result<Outcome<MatrixJson<T>>> {
    let mut results = results.into_iter();
    let mut next_result = || results.next().expect("each possible entry has a result");
    if !matrix.has_matrix_key() {
        return Ok(next_result()?.map(MatrixJson::Single));
    }

    let mut exit_code = 0;
    let mut error = None;
    let mut entries = Vec::new();
    for member in &matrix.members {
        let entry = member
            .recipe
            .entry
            .as_ref()
            .expect("every recipe of a matrix is an entry");
        let outcome = match &member.skip_reason {
            Some(reason) => Outcome {
                exit_code: 0,
                summary: reason.clone(),
                error: None,
                body: None,
            },
            None => next_result().unwrap_or_else(|error| {
                let message = error.finding.message.clone();
                Outcome::failure(&terminal.with_subject(Some(&entry.name)), error)
                    .with_summary(message)
            }),
        };
        let status = if member.skip_reason.is_some() {
            EntryStatus::Skipped
        } else if outcome.is_success() {
            EntryStatus::Ok
        } else {
            EntryStatus::Failed
        };
        if outcome.exit_code > exit_code {
            exit_code = outcome.exit_code;
            error = outcome.error.clone().or(error);
        }
        entries.push(EntryJson {
            name: entry.name.clone(),
            values: entry.values.clone(),
            status,
            detail: outcome.summary,
            error: outcome.error,
            body: outcome.body,
        });
    }

    print_entries(terminal, &entries, success_label);
    if matrix.possible_recipes().is_empty() {
        terminal.emit(*no_possible_entry().finding);
        exit_code = ExitClass::Refused as u8;
    }
    let bodies = entries.iter().filter_map(|entry| entry.body.as_ref());
    let images = bodies.flat_map(RecipeJson::images).cloned().collect();
    Ok(Outcome {
        exit_code,
        summary: String::new(),
        error,
        body: Some(MatrixJson::Matrix { entries, images }),
    })
}

fn print_entries<T>(terminal: &Terminal, entries: &[EntryJson<T>], success_label: &str) {
    let label_and_colour = |status| match status {
        EntryStatus::Ok => (success_label, AnsiColor::Green),
        EntryStatus::Failed => ("failed", AnsiColor::Red),
        EntryStatus::Skipped => ("skipped", AnsiColor::Yellow),
    };
    let name_width = entries
        .iter()
        .map(|entry| entry.name.len())
        .max()
        .unwrap_or_default();
    for entry in entries {
        let (label, colour) = label_and_colour(entry.status);
        let line = format!(" {:name_width$}  {}", entry.name, entry.detail);
        terminal.print_styled_result(colour.on_default().bold(), &format!("{label:>11}"), line);
    }

    let mut counts = Vec::new();
    for status in [EntryStatus::Ok, EntryStatus::Failed, EntryStatus::Skipped] {
        let count = entries
            .iter()
            .filter(|entry| entry.status == status)
            .count();
        if count > 0 {
            let (label, _) = label_and_colour(status);
            counts.push(format!("{count} {label}"));
        }
    }
    terminal.print_result(join_words(counts, "and"));
}
