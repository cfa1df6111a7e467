//! Edits and merges YAML trees.

use super::node::{Node, NodeValue};
use crate::recipe::parse::keys;

/// Returns the value of `key` in a map, for editing.
pub fn child_mut<'a>(node: &'a mut Node, key: &str) -> Option<&'a mut Node> {
    let NodeValue::Map(entries) = &mut node.value else {
        return None;
    };
    entries
        .iter_mut()
        .find(|entry| entry.key == key)
        .map(|entry| &mut entry.node)
}

/// Removes `key` from a map, and returns its value.
pub fn take_key(node: &mut Node, key: &str) -> Option<Node> {
    let NodeValue::Map(entries) = &mut node.value else {
        return None;
    };
    Some(
        entries
            .remove(entries.iter().position(|entry| entry.key == key)?)
            .node,
    )
}

/// Whether a merge appends to the lists of the base tree or replaces them.
#[derive(Clone, Copy, PartialEq)]
pub enum ListMerge {
    Append,
    Replace,
}

/// Merges `overlay` into `base`. Maps are merged key by key, and `overlay` wins for other values.
pub fn merge(base: &mut Node, overlay: Node, lists: ListMerge) {
    merge_keys(base, overlay, lists, false);
}

/// Merges one level of two trees. `keys_are_names` is set for a map whose keys the user chooses, so
/// that a stage named `tools` is not treated as the list `tools`.
fn merge_keys(base: &mut Node, overlay: Node, lists: ListMerge, keys_are_names: bool) {
    match (&mut base.value, overlay.value) {
        (NodeValue::Map(entries), NodeValue::Map(newer)) => {
            let inherited = entries.len();
            for entry in newer {
                match entries[..inherited]
                    .iter_mut()
                    .find(|old| old.key == entry.key)
                {
                    Some(old) if keys_are_names => merge(&mut old.node, entry.node, lists),
                    Some(old) if ["stages", "apt-sources"].contains(&entry.key.as_str()) => {
                        merge_keys(&mut old.node, entry.node, lists, true)
                    }
                    Some(old)
                        if lists == ListMerge::Append
                            && keys::LISTS.contains(&entry.key.as_str()) =>
                    {
                        old.node.value =
                            NodeValue::List([old.node.items(), entry.node.items()].concat());
                    }
                    // A variable, or a key that a matrix varies, may have the name of a list.
                    Some(old) if ["env", "labels", "matrix"].contains(&entry.key.as_str()) => {
                        merge(&mut old.node, entry.node, ListMerge::Replace)
                    }
                    Some(old) => merge(&mut old.node, entry.node, lists),
                    None => entries.push(entry),
                }
            }
        }
        (_, value) => {
            *base = Node {
                value,
                span: overlay.span,
            }
        }
    }
}
