//! Lists the differences between the good and the bad setup.
//!
//! The test command passes in the good setup and fails in the bad one. Each setup is a recipe,
//! which requests versions, and a lock, which pins them. A key is one part that can change on its
//! own, such as the CUDA version or one package.

use std::collections::BTreeSet;

use serde::{Serialize, Serializer};

use super::side::{BisectKey, BisectSide, KeyValues};
use crate::model::{LogError, credentials};
use crate::recipe::{CopySource, Step};

/// A key whose value differs between the two setups.
#[derive(Debug, Serialize)]
pub struct SetupDifference {
    #[serde(rename = "name", serialize_with = "serialize_key")]
    pub key: BisectKey,
    /// The good setup's value, or `None` if it does not have the key.
    pub good: Option<String>,
    /// The bad setup's value, or `None` if it does not have the key.
    pub bad: Option<String>,
    /// Whether the recipes differ. If they do not, only the locked versions differ.
    #[serde(skip)]
    pub is_in_recipe: bool,
}

fn serialize_key<S: Serializer>(key: &BisectKey, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(key)
}

impl SetupDifference {
    /// Creates a difference, and hides any credential in its values.
    fn new(key: BisectKey, good: Option<String>, bad: Option<String>, is_in_recipe: bool) -> Self {
        // Only an environment variable has a name that can mark its value as secret.
        let variable_name = if let BisectKey::Variable(name) = &key {
            name.as_str()
        } else {
            ""
        };
        let redact = |value: String| {
            if credentials::is_secret_variable(variable_name, &value) {
                credentials::redacted(&value)
            } else {
                value
            }
        };
        Self {
            good: good.map(redact),
            bad: bad.map(redact),
            key,
            is_in_recipe,
        }
    }
}

/// The good and the bad setup, with the differences between them.
pub struct SetupPair {
    pub good: BisectSide,
    pub bad: BisectSide,
    pub differences: Vec<SetupDifference>,
}

impl SetupPair {
    pub fn new(good: BisectSide, bad: BisectSide) -> Self {
        let mut pair = Self {
            good,
            bad,
            differences: Vec::new(),
        };
        let mut differences = pair.key_differences();
        differences.extend(pair.step_differences());
        pair.differences = differences;
        pair
    }

    fn key_differences(&self) -> Vec<SetupDifference> {
        let good_values = self.good.values();
        let bad_values = self.bad.values();
        let keys: BTreeSet<_> = good_values.keys().chain(bad_values.keys()).collect();
        let no_values = KeyValues::default();

        let mut differences = Vec::new();
        for key in keys {
            let good = good_values.get(key).unwrap_or(&no_values);
            let bad = bad_values.get(key).unwrap_or(&no_values);
            let is_in_recipe = good.requested != bad.requested;
            if is_in_recipe || self.locked_versions_differ(key, good, bad) {
                let describe = |values| describe_values(key, values, is_in_recipe);
                differences.push(SetupDifference::new(
                    key.clone(),
                    describe(good),
                    describe(bad),
                    is_in_recipe,
                ));
            }
        }
        differences
    }

    /// Returns whether the locked versions of `key` count as a difference, although both recipes
    /// request the same.
    fn locked_versions_differ(&self, key: &BisectKey, good: &KeyValues, bad: &KeyValues) -> bool {
        // An apt package is compared only on the same OS and architecture. If both locks have the
        // same inputs, even an apt package that is in only one lock counts.
        let is_comparable = match key {
            BisectKey::Apt(_) if self.has_same_lock_inputs() => true,
            BisectKey::Apt(_) if !self.has_same_platform() => false,
            // A package that is in only one lock is added or removed with whatever depends on it.
            _ => !good.locked.is_empty() && !bad.locked.is_empty(),
        };
        is_comparable && good.locked != bad.locked
    }

    fn step_differences(&self) -> Vec<SetupDifference> {
        let mut differences = Vec::new();
        for (position, (good, bad)) in self.aligned_steps().into_iter().enumerate() {
            let is_same = good
                .zip(bad)
                .is_some_and(|(good, bad)| is_same_step(good, bad));
            if !is_same {
                let key = BisectKey::Step(position);
                differences.push(SetupDifference::new(
                    key,
                    good.map(describe_step),
                    bad.map(describe_step),
                    true,
                ));
            }
        }
        differences
    }

    /// Returns whether both locks were resolved from the same requests and the same base image.
    pub(super) fn has_same_lock_inputs(&self) -> bool {
        // `asked` is the lock's record of what its recipe requested.
        self.good.lock.asked == self.bad.lock.asked && self.good.lock.base == self.bad.lock.base
    }

    pub(super) fn has_same_platform(&self) -> bool {
        self.good.recipe.os == self.bad.recipe.os && self.good.recipe.arch == self.bad.recipe.arch
    }

    /// Aligns the steps of the two recipes. Different steps in the same place count as one edit.
    pub(super) fn aligned_steps(&self) -> Vec<(Option<&Step>, Option<&Step>)> {
        align(
            &self.good.recipe.steps,
            &self.bad.recipe.steps,
            is_same_step,
            true,
        )
    }
}

/// Describes one side of a difference by the requested value, the locked value, or both, as in
/// `12.9 (12.9.1)`.
fn describe_values(key: &BisectKey, values: &KeyValues, is_in_recipe: bool) -> Option<String> {
    let join = |texts: &BTreeSet<String>| texts.iter().cloned().collect::<Vec<_>>().join(", ");
    let requested = join(&values.requested);
    let locked = join(&values.locked);
    if !is_in_recipe || values.requested.is_empty() {
        (!locked.is_empty()).then_some(locked)
    } else if requested.contains(&locked) || *key == BisectKey::Os {
        Some(requested)
    } else {
        Some(format!("{requested} ({locked})"))
    }
}

/// Describes a step. A `copy` shows its full path, because the recipes may be in different folders.
fn describe_step(step: &Step) -> String {
    match step {
        Step::Copy { from, to, span } => {
            let from = CopySource {
                path: from.folder.join(&from.path),
                ..from.clone()
            };
            Step::Copy {
                from,
                to: to.clone(),
                span: span.clone(),
            }
            .to_string()
        }
        other => other.to_string(),
    }
}

fn is_same_step(left: &Step, right: &Step) -> bool {
    let identity = |step: &Step| match step {
        Step::Copy { from, to, .. } => {
            let path = from.folder.join(&from.path);
            let path = path
                .canonicalize()
                .ok_or_log("resolve a copied path")
                .unwrap_or(path);
            (Some(path), to.to_string(), from.mode)
        }
        other => (None, other.to_string(), None),
    };
    identity(left) == identity(right)
}

/// Aligns two lists into rows, as a diff does. Matching items share a row, and both lists keep
/// their order.
///
/// With `pair_unmatched`, the items between two matches also share rows, until the shorter run of
/// items ends.
pub(super) fn align<'a, T>(
    mut good: &'a [T],
    mut bad: &'a [T],
    is_match: impl Fn(&T, &T) -> bool,
    pair_unmatched: bool,
) -> Vec<(Option<&'a T>, Option<&'a T>)> {
    let mut rows = Vec::new();
    while !good.is_empty() || !bad.is_empty() {
        let next_match = good.iter().enumerate().find_map(|(good_index, item)| {
            let bad_index = bad.iter().position(|other| is_match(item, other))?;
            Some((good_index, bad_index))
        });
        let (good_index, bad_index) = next_match.unwrap_or((good.len(), bad.len()));

        let paired_count = if pair_unmatched {
            good_index.min(bad_index)
        } else {
            0
        };
        rows.extend((0..paired_count).map(|index| (good.get(index), bad.get(index))));
        rows.extend(
            good[paired_count..good_index]
                .iter()
                .map(|item| (Some(item), None)),
        );
        rows.extend(
            bad[paired_count..bad_index]
                .iter()
                .map(|item| (None, Some(item))),
        );
        if next_match.is_none() {
            break;
        }

        rows.push((good.get(good_index), bad.get(bad_index)));
        good = &good[good_index + 1..];
        bad = &bad[bad_index + 1..];
    }
    rows
}
