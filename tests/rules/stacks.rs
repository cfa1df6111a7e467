//! Compares `check` with `stacks.csv`, which lists stacks that are possible, doubtful (a warning)
//! or impossible, each with its source.
//!
//! The table is model-labelled, from what the sources say. None of its stacks was run on a GPU for
//! it.

use serde::Deserialize;

use crate::Folder;

#[derive(Deserialize)]
struct Row {
    recipe: String,
    verdict: String,
    cause: String,
    /// The versions that `check` must choose, as `key=prefix` pairs separated by `; `.
    chosen: String,
    why: String,
    source: String,
}

/// Describes how `check` disagrees with a row, if it does.
fn disagreement(row: &Row) -> Option<String> {
    let folder = Folder::with_recipe(&row.recipe);
    let answer = folder.json(&["check"]);
    let findings = answer["findings"].as_array().unwrap();
    let (verdict, severity) = match findings
        .first()
        .and_then(|worst| worst["severity"].as_str())
    {
        Some("error") => ("impossible", "error"),
        Some("warning") => ("doubtful", "warning"),
        _ => ("possible", "note"),
    };
    let has_cause = findings
        .iter()
        .any(|it| it["cause"] == row.cause.as_str() && it["severity"] == severity);
    let is_chosen = |(key, start): (&str, &str)| {
        answer["stack"][key]
            .as_str()
            .is_some_and(|value| format!("{value}.").starts_with(&format!("{start}.")))
    };
    let is_repaired = || {
        let set = findings[0]["set"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|it| ["--set", it.as_str().unwrap()]);
        folder
            .run(&["check"].into_iter().chain(set).collect::<Vec<_>>())
            .status
            .success()
    };
    let agrees = verdict == row.verdict
        && answer["ok"] == (verdict != "impossible")
        && (has_cause || row.cause.is_empty())
        && row
            .chosen
            .split("; ")
            .filter_map(|pair| pair.split_once('='))
            .all(is_chosen)
        && (verdict != "impossible" || is_repaired());
    if agrees {
        return None;
    }
    Some(format!(
        "{}\n  is {} ({}), but got {answer}",
        row.recipe, row.verdict, row.why
    ))
}

#[test]
fn check_agrees_with_the_sources() {
    let table = csv::Reader::from_reader(include_str!("stacks.csv").as_bytes());
    let rows: Vec<Row> = table.into_deserialize().map(Result::unwrap).collect();
    assert!(rows.len() >= 60);
    assert!(
        rows.iter()
            .all(|row| !row.source.is_empty()
                && (row.verdict == "possible" || !row.cause.is_empty()))
    );
    let wrong: Vec<_> = rows.iter().filter_map(disagreement).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
