//! Reads `symptoms.toml`: what programs print, and the cause that it points to. `doctor` and `verify` both use it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Deserialize;

use crate::model::{Cause, Pattern, compile};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Weight {
    /// It has no other cause.
    Sure,
    /// Its usual cause, unless the facts show another.
    Likely,
    /// The best guess, unless some program is seen to work.
    Possible,
}

/// `Forms` is text as the table has it, and then a [`Pattern`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Symptom<Forms = Pattern> {
    pub cause: Cause,
    pub weight: Weight,
    pub meaning: String,
    #[serde(default)]
    pub fix: String,
    pub forms: Forms,
    with: Option<Forms>,
    unless: Option<Forms>,
}

#[derive(Deserialize)]
struct Table {
    terms: BTreeMap<String, String>,
    symptom: Vec<Symptom<String>>,
}

static SYMPTOMS: LazyLock<Vec<Symptom>> = LazyLock::new(|| {
    let Table { terms, symptom } = toml::from_str(include_str!("symptoms.toml")).expect("a test reads the table");
    let term = Regex::new(r"<([a-z][a-z ]*?)(?: (\d+))?>").expect("a literal");
    let spelt_out = |found: &Captures| terms[&found[1]].replace("NUMBER", found.get(2).map_or("", |it| it.as_str()));
    let pattern = |forms: String| {
        let source = term.replace_all(&forms.trim().replace('\n', "|"), spelt_out).replace(' ', r"\s+");
        compile(&format!("(?i){source}"))
    };
    let compiled = |Symptom { cause, weight, meaning, fix, forms, with, unless }| {
        let (forms, with, unless) = (pattern(forms), with.map(pattern), unless.map(pattern));
        Symptom { cause, weight, meaning, fix, forms, with, unless }
    };
    symptom.into_iter().map(compiled).collect()
});

/// In the table's order.
pub fn shown_in(text: &str) -> impl Iterator<Item = &'static Symptom> {
    SYMPTOMS.iter().filter(move |symptom| {
        symptom.forms.is_in(text)
            && symptom.with.as_ref().is_none_or(|with| with.is_in(text))
            && symptom.unless.as_ref().is_none_or(|unless| !unless.is_in(text))
    })
}
