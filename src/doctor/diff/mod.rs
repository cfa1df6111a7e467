//! Compares two setups, however each came to be known.

mod describe;
mod name;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeSet;

use serde::Serialize;

pub use describe::{Description, ImageConfig};
pub use name::Name;

use value::Value;

#[derive(Debug, Serialize)]
pub struct Row {
    pub name: Name,
    pub a: Option<Value>,
    pub b: Option<Value>,
    /// Whether it matters to CUDA.
    pub important: bool,
}

/// Each list starts with what matters to CUDA.
#[derive(Debug, Default)]
pub struct Comparison {
    /// A side without a value is known not to have the thing.
    pub differences: Vec<Row>,
    /// A side without a value does not say.
    pub not_stated: Vec<Row>,
    pub agreed: usize,
}

pub fn compare(a: &Description, b: &Description) -> Comparison {
    let mut names: Vec<_> = a.values.keys().chain(b.values.keys()).collect::<BTreeSet<_>>().into_iter().collect();
    names.sort_by_key(|name| name.rank());
    let are_recipes = a.has_recipe() && b.has_recipe();
    let mut comparison = Comparison::default();
    for name in names {
        let (left, right) = (a.values.get(name), b.values.get(name));
        let row = Row { name: name.clone(), a: left.cloned(), b: right.cloned(), important: name.is_important() };
        match left.zip(right).map(|(left, right)| left.agrees_with(right, are_recipes)) {
            Some(Some(true)) => comparison.agreed += 1,
            Some(Some(false)) => comparison.differences.push(row),
            None if left.is_none() && a.would_list(name, b) => comparison.differences.push(row),
            None if right.is_none() && b.would_list(name, a) => comparison.differences.push(row),
            Some(None) | None => comparison.not_stated.push(row),
        }
    }
    // Two images can differ in files that no list names, such as those that a step copied.
    if let Some((left, right)) = a.layers.as_ref().zip(b.layers.as_ref())
        && left != right
        && comparison.differences.is_empty()
    {
        let (a, b) = (Some(Value::text(left)), Some(Value::text(right)));
        comparison.differences.push(Row { name: Name::Key("files"), a, b, important: false });
    }
    comparison
}
