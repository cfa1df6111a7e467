//! Compares two setups. Each may come from pasted text, a capture, an image, a recipe or a lock.
//!
//! A setup is the GPUs, driver and software of one machine or image. A capture is the output of
//! cudabox's script that describes a machine or an image. A recipe is the YAML file from which
//! cudabox builds an image. A lock is the file that pins the exact versions for a recipe.

mod describe;
mod property;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeSet;

use serde::Serialize;

pub use describe::{ImageConfig, SetupDescription};
pub use property::DiffProperty;

use value::DiffValue;

/// One property, with its value on each side.
#[derive(Debug, Serialize)]
pub struct DiffRow {
    pub name: DiffProperty,
    pub a: Option<DiffValue>,
    pub b: Option<DiffValue>,
    /// Whether the property affects CUDA.
    pub important: bool,
}

/// The result of a comparison. Each list starts with the properties that affect CUDA.
#[derive(Debug, Default)]
pub struct Comparison {
    /// The properties that differ. A side without a value is known not to have the property.
    pub differences: Vec<DiffRow>,
    /// The properties that cannot be compared, because one side does not state enough.
    pub not_stated: Vec<DiffRow>,
    /// The number of properties on which both sides agree.
    pub agreed: usize,
}

/// Compares every property that either side states.
pub fn compare(a: &SetupDescription, b: &SetupDescription) -> Comparison {
    let mut properties: Vec<_> = a
        .values
        .keys()
        .chain(b.values.keys())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    properties.sort_by_key(|name| name.importance());
    let are_recipes = a.has_recipe() && b.has_recipe();
    let mut comparison = Comparison::default();
    for name in properties {
        let left = a.values.get(name);
        let right = b.values.get(name);
        let row = DiffRow {
            name: name.clone(),
            a: left.cloned(),
            b: right.cloned(),
            important: name.is_important(),
        };
        // `None` means that the sides do not state enough to be compared.
        let agreement = match (left, right) {
            (Some(left), Some(right)) => left.agrees_with(right, are_recipes),
            (None, _) if a.would_list(name, b) => Some(false),
            (_, None) if b.would_list(name, a) => Some(false),
            _ => None,
        };
        match agreement {
            Some(true) => comparison.agreed += 1,
            Some(false) => comparison.differences.push(row),
            None => comparison.not_stated.push(row),
        }
    }

    // Two images can differ in files that no package list covers, such as those that a step copied.
    if let Some((left, right)) = a.layers.as_ref().zip(b.layers.as_ref())
        && left != right
        && comparison.differences.is_empty()
    {
        comparison.differences.push(DiffRow {
            name: DiffProperty::Key("files"),
            a: Some(DiffValue::text(left)),
            b: Some(DiffValue::text(right)),
            important: false,
        });
    }
    comparison
}
