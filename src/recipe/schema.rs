//! Produces the JSON Schema of a recipe, by adding a key for each framework and alias to
//! `schema.json`.

use serde_json::Value;

use crate::model::facts::Framework;

const PLACEHOLDER: &str = r#""<filled in by schema.rs>": true"#;

/// Returns the schema. The keys are inserted as text, which keeps the order and layout of
/// `schema.json`.
pub fn schema() -> String {
    let mut properties = Vec::new();
    for spec in Framework::all().map(Framework::spec) {
        properties.push(property(spec.name, spec.description));
        for alias in spec.aliases {
            properties.push(property(
                alias,
                &format!("Another name for `{}`.", spec.name),
            ));
        }
    }
    include_str!("schema.json").replace(PLACEHOLDER, &properties.join(",\n        "))
}

fn property(key: &str, description: &str) -> String {
    let description = Value::from(description);
    let version = r#"{"type": ["string", "number", "boolean"]}"#;
    format!(
        r##""{key}": {{
          "description": {description},
          "anyOf": [{version}, {{"type": "null"}}, {{"$ref": "#/definitions/framework"}}]
        }}"##
    )
}
