//! Produces the JSON Schema of a recipe (an image's YAML description). `schema.json` has everything
//! but the keys under `frameworks`, such as `torch` and its aliases, which are added here.

use serde_json::Value;

use crate::model::facts::Framework;

/// The text in `schema.json` that is replaced with the keys. A framework is a GPU library for
/// Python whose build cudabox chooses, such as torch or jax.
const FRAMEWORKS_PLACEHOLDER: &str = r#""<filled in by schema.rs>": true"#;

/// Returns the schema. The keys are inserted as text, which keeps the order and layout of
/// `schema.json`.
pub fn schema() -> String {
    let mut properties = Vec::new();
    for spec in Framework::all().map(Framework::spec) {
        properties.push(framework_property(spec.name, spec.description));
        for alias in spec.aliases {
            properties.push(framework_property(
                alias,
                &format!("Another name for `{}`.", spec.name),
            ));
        }
    }
    include_str!("schema.json").replace(FRAMEWORKS_PLACEHOLDER, &properties.join(",\n        "))
}

/// Returns the JSON text `"key": {…}` for one framework or alias.
fn framework_property(key: &str, description: &str) -> String {
    let description = Value::from(description);
    let version_schema = r#"{"type": ["string", "number", "boolean"]}"#;
    format!(
        r##""{key}": {{
          "description": {description},
          "anyOf": [{version_schema}, {{"type": "null"}}, {{"$ref": "#/definitions/framework"}}]
        }}"##
    )
}
