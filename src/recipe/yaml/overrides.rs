//! `--set KEY=VALUE`: the value is YAML, and no value removes the key.

use std::sync::Arc;

use super::load::{Lists, child, merge, normalise, take};
use super::node::{Entry, Node, Value};
use crate::model::facts::Framework;
use crate::model::{Error, Result, Source};
use crate::recipe::parse::keys;

const MAX_STEPS: usize = 5;
const SOURCE: &str = "--set";

pub fn apply(mut tree: Node, overrides: &[String]) -> Result<Node> {
    overrides.iter().try_for_each(|text| put(&mut tree, &read(text)?))?;
    Ok(tree)
}

/// Whether a value was given with `--set`.
pub fn is_overridden(node: &Node) -> bool {
    node.place.source.name == SOURCE
}

/// The keys and values that one override sets.
pub fn as_tree(text: &str) -> Result<Node> {
    patch(&read(text)?)
}

/// Sets a key that may have dots.
pub fn put(tree: &mut Node, written: &Entry) -> Result<()> {
    let patch = patch(written)?;
    if matches!(written.node.value, Value::Empty) {
        return remove(Some(tree), &patch, &[], steps(&written.key).len());
    }
    // A list replaces the old one, though that of the frameworks has become a map by now.
    if written.key.eq_ignore_ascii_case("frameworks") && !written.node.is_map() {
        take(tree, "frameworks");
    }
    merge(tree, patch, Lists::Replace);
    Ok(())
}

/// A label's name keeps its dots.
fn steps(key: &str) -> Vec<&str> {
    let is_label = key.to_lowercase().starts_with("image.labels.");
    key.splitn(if is_label { 3 } else { usize::MAX }, '.').collect()
}

fn patch(written: &Entry) -> Result<Node> {
    let under = |node, key: &str| {
        let entry = Entry { key: key.to_owned(), place: written.place.clone(), node };
        Node { value: Value::Map(vec![entry]), place: written.place.clone() }
    };
    let mut patch = steps(&written.key).into_iter().rfold(written.node.clone(), under);
    normalise(&mut patch)?;
    Ok(patch)
}

/// Refuses a matrix's value that would silently undo a `--set`.
pub fn refuse_hiding(tree: &Node, written: &Entry) -> Result<()> {
    fn hides(patch: &Node, old: &Node) -> bool {
        match &patch.value {
            Value::Map(entries) => entries.iter().any(|it| old.find(&it.key).is_some_and(|old| hides(&it.node, old))),
            _ => is_overridden(old),
        }
    }
    if !hides(&patch(written)?, tree) {
        return Ok(());
    }
    let key = &written.key;
    let fix = format!("pick entries with `--only {key}=…`, or give other values with `--set 'matrix.{key}=[…]'`");
    Err(written.key_node().error(format!("`--set` changes `{key}`, which the matrix varies"), fix))
}

fn read(text: &str) -> Result<Entry> {
    let wrong = |message| Error::input(message, "write it as in `--set cuda.version=12.9`");
    let is_name =
        |step: &str| !step.is_empty() && step.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let (key, value) = match text.split_once('=').map(|(key, value)| (key.trim(), value)) {
        Some((key, value)) if steps(key).into_iter().all(is_name) && steps(key).len() <= MAX_STEPS => (key, value),
        _ => return Err(wrong("`--set` takes a key, `=` and a value".to_owned())),
    };
    let written = Node::parse(&Arc::new(Source { name: SOURCE.into(), text: format!("{key}: {value}") }))?;
    let [entry] = written.entries()? else { return Err(wrong(format!("`--set {key}` has more than one value"))) };
    if steps(key).iter().any(|step| step.parse::<usize>().is_ok()) {
        let fix = "give the whole list, as in `--set 'targets=[L4, H100]'`";
        return Err(entry.key_node().error("`--set` cannot change one item of a list", fix));
    }
    Ok(entry.clone())
}

/// Removes the key that lies `depth` levels down `patch`. It need not be there, but must be a real key.
fn remove(tree: Option<&mut Node>, patch: &Node, above: &[&str], depth: usize) -> Result<()> {
    let Some(entry) = patch.entries()?.first() else { return Ok(()) };
    let in_recipe = if let ["stages", _, rest @ ..] = above { rest } else { above };
    match in_recipe {
        [] => patch.allow(&keys::TOP)?,
        ["cuda"] => patch.allow(&keys::CUDA)?,
        ["cudnn"] => patch.allow(&keys::SOURCED)?,
        ["python"] => patch.allow(&keys::PYTHON)?,
        ["frameworks"] => entry.key_node().choice::<Framework>("framework").map(drop)?,
        ["frameworks", _] => patch.allow(&keys::FRAMEWORK)?,
        ["image"] => patch.allow(&keys::IMAGE)?,
        ["env" | "matrix" | "stages" | "apt-sources"] | ["image", "labels"] => {}
        _ => return Err(patch.error(format!("`{}` has no keys to remove", above.join(".")), "remove it whole")),
    }
    // The keys of a matrix keep their dots.
    if depth > 1 && above != ["matrix"] {
        let below = tree.and_then(|tree| child(tree, &entry.key));
        return remove(below, &entry.node, &[above, &[&entry.key]].concat(), depth - 1);
    }
    tree.and_then(|tree| take(tree, &entry.key));
    Ok(())
}
