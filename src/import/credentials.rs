//! Removes credentials from a draft. Every kind of import does this, so that no credential reaches
//! a recipe.
//!
//! A recipe is the YAML file from which cudabox builds an image. A draft is a recipe under
//! construction, with notes for the user.

use serde_json::{Map, Value};

use super::ImportDraft;
use crate::model::credentials::{find_in_text, is_secret_variable};

impl ImportDraft {
    /// Removes every value that holds a credential, and adds a warning for each.
    pub(super) fn remove_credentials(&mut self) {
        let mut removed_paths = Vec::new();
        remove_from_map(&mut self.keys, "", &mut removed_paths);
        for key in removed_paths {
            let what =
                format!("`{key:.100}`, which holds a credential that would stay in the image");
            self.warn_omission(
                what,
                "give it to a step through `secrets`, or to a container with `-e`",
            );
        }
    }
}

/// Removes the credentials under `keys`, and records their paths in `removed_paths`. `prefix` is
/// the path of `keys`, including its trailing dot.
fn remove_from_map(keys: &mut Map<String, Value>, prefix: &str, removed_paths: &mut Vec<String>) {
    keys.retain(|name, value| {
        let key = format!("{prefix}{name}");
        let is_credential = match value {
            Value::Object(entries) => {
                remove_from_map(entries, &format!("{key}."), removed_paths);
                false
            }
            Value::Array(items) => {
                remove_from_list(items, &key, removed_paths);
                false
            }
            Value::String(text) if prefix.ends_with("env.") => is_secret_variable(name, text),
            Value::Number(number) if prefix.ends_with("env.") => {
                is_secret_variable(name, &number.to_string())
            }
            _ => contains_credential(value),
        };
        if is_credential {
            removed_paths.push(key);
        }
        !is_credential
    });
}

/// Removes the list items that hold a credential. An item is useless without its command or URL, so
/// all of it is removed. Only an entry of its `env` can be removed alone.
fn remove_from_list(items: &mut Vec<Value>, key: &str, removed_paths: &mut Vec<String>) {
    let mut position = 0;
    items.retain_mut(|item| {
        if let Some(Value::Object(env)) = item.get_mut("env") {
            remove_from_map(env, &format!("{key}.{position}.env."), removed_paths);
        }
        let is_credential = contains_credential(item);
        if is_credential {
            removed_paths.push(format!("{key}.{position}"));
        }
        position += 1;
        !is_credential
    });
}

fn contains_credential(value: &Value) -> bool {
    match value {
        Value::String(text) => find_in_text(text).is_some(),
        Value::Array(items) => items.iter().any(contains_credential),
        Value::Object(entries) => entries.values().any(contains_credential),
        _ => false,
    }
}
