//! Loads `symptoms.toml`, which maps known error messages (symptoms) to their causes. The commands
//! `doctor` and `verify` both use the table.
//!
//! A cause is the id of a kind of problem. A finding is an error, warning or note for the user.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Deserialize;

use crate::model::{Cause, Pattern, compile_pattern};

/// How strongly a symptom points to its cause.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Weight {
    /// The symptom has no other cause.
    Sure,
    /// This is the symptom's usual cause, unless the rest of the report shows another.
    Likely,
    /// The cause is only a guess, which is dropped if the report shows that CUDA works.
    Possible,
}

/// A known error message and its cause. `Forms` is `String` while the table is parsed, and
/// [`Pattern`] once it is compiled.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Symptom<Forms = Pattern> {
    pub cause: Cause,
    pub weight: Weight,
    /// The message of the finding.
    pub meaning: String,
    /// A fix that replaces the cause's usual one, unless it is empty.
    #[serde(default)]
    pub fix: String,
    /// The pattern that matches every known wording of the error.
    pub forms: Forms,
    /// A pattern that must also match the text.
    with: Option<Forms>,
    /// A pattern that must not match the text.
    unless: Option<Forms>,
}

/// The contents of `symptoms.toml`.
#[derive(Deserialize)]
struct SymptomTable {
    /// Named pattern fragments, which patterns insert as `<name>`. In `<name 35>`, the number
    /// replaces `NUMBER` in the fragment.
    terms: BTreeMap<String, String>,
    symptom: Vec<Symptom<String>>,
}

static SYMPTOMS: LazyLock<Vec<Symptom>> = LazyLock::new(load_symptoms);

/// Parses the table, expands each `<term>` and compiles the patterns.
fn load_symptoms() -> Vec<Symptom> {
    let table: SymptomTable = toml::from_str(include_str!("symptoms.toml"))
        .expect("a test checks that symptoms.toml parses");
    // Matches `<name>` or `<name 35>`, and captures the name and the number.
    let term_reference =
        Regex::new(r"<([a-z][a-z ]*?)(?: (\d+))?>").expect("the regex is a valid literal");
    let expand_term = |captures: &Captures| {
        let number = captures.get(2).map_or("", |number| number.as_str());
        table.terms[&captures[1]].replace("NUMBER", number)
    };
    // Each line is one alternative. A space matches any white space, and case is ignored.
    let compile_lines = |lines: String| {
        let alternatives = lines.trim().replace('\n', "|");
        let source = term_reference
            .replace_all(&alternatives, expand_term)
            .replace(' ', r"\s+");
        compile_pattern(&format!("(?i){source}"))
    };
    let compile_symptom = |symptom: Symptom<String>| Symptom {
        cause: symptom.cause,
        weight: symptom.weight,
        meaning: symptom.meaning,
        fix: symptom.fix,
        forms: compile_lines(symptom.forms),
        with: symptom.with.map(compile_lines),
        unless: symptom.unless.map(compile_lines),
    };
    table.symptom.into_iter().map(compile_symptom).collect()
}

/// Returns the symptoms that occur in `text`, in the table's order.
pub fn find_in(text: &str) -> impl Iterator<Item = &'static Symptom> {
    SYMPTOMS.iter().filter(move |symptom| {
        symptom.forms.is_match(text)
            && symptom.with.as_ref().is_none_or(|with| with.is_match(text))
            && symptom
                .unless
                .as_ref()
                .is_none_or(|unless| !unless.is_match(text))
    })
}
