//! Removes credentials from a draft. Every import ends with this, so no credential reaches a
//! recipe, whatever its source.

use serde_json::{Map, Value};

use super::ImportDraft;
use crate::model::credentials::{find_in_text, is_secret_variable};

impl ImportDraft {
    /// Removes every value that holds a credential, and adds a warning for each.
    pub(super) fn remove_credentials(&mut self) {
        let mut removed = Vec::new();
        remove_from(&mut self.keys, "", &mut removed);
        for key in removed {
            let what =
                format!("`{key:.100}`, which holds a credential that would stay in the image");
            self.warn_omission(
                what,
                "give it to a step through `secrets`, or to a container with `-e`",
            );
        }
    }
}

/// Removes the credentials under `keys`, and records their paths in `removed`. `prefix` is the path
/// of `keys`, including its trailing dot.
fn remove_from(keys: &mut Map<String, Value>, prefix: &str, removed: &mut Vec<String>) {
    keys.retain(|name, value| {
        let key = format!("{prefix}{name}");
        let is_credential = match value {
            Value::Object(entries) => {
                remove_from(entries, &format!("{key}."), removed);
                false
            }
            Value::Array(items) => {
                remove_items(items, &key, removed);
                false
            }
            Value::String(text) if prefix.ends_with("env.") => is_secret_variable(name, text),
            Value::Number(number) if prefix.ends_with("env.") => {
                is_secret_variable(name, &number.to_string())
            }
            _ => holds_credential(value),
        };
        if is_credential {
            removed.push(key);
        }
        !is_credential
    });
}

/// Removes the list items that hold a credential. An item is useless without its command or URL, so
/// all of it is removed. Only an entry of its `env` can be removed alone.
fn remove_items(items: &mut Vec<Value>, key: &str, removed: &mut Vec<String>) {
    let mut position = 0;
    items.retain_mut(|item| {
        if let Some(Value::Object(env)) = item.get_mut("env") {
            remove_from(env, &format!("{key}.{position}.env."), removed);
        }
        let is_credential = holds_credential(item);
        if is_credential {
            removed.push(format!("{key}.{position}"));
        }
        position += 1;
        !is_credential
    });
}

fn holds_credential(value: &Value) -> bool {
    match value {
        Value::String(text) => find_in_text(text).is_some(),
        Value::Array(items) => items.iter().any(holds_credential),
        Value::Object(entries) => entries.values().any(holds_credential),
        _ => false,
    }
}
