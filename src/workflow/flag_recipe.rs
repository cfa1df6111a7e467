//! Turns the flags of `init` and `list` into a recipe.
//!
//! The flags are parsed as recipe keys, so flags and recipes accept the same spellings and report
//! the same errors.
//!
//! A recipe is the YAML description of an image. Its `targets` are the GPUs and drivers that the
//! image must run on.

use serde_json::{Value, json};

use crate::model::Result;
use crate::recipe::Recipe;

/// The OS for a machine whose own OS cannot be used in an image, or does not support the requested
/// versions.
const DEFAULT_OS: &str = "ubuntu 24.04";

/// Parses a map of recipe `keys`, with `targets` made from `gpus` and `driver`.
pub fn recipe_from_flags(mut keys: Value, gpus: &[String], driver: Option<&str>) -> Result<Recipe> {
    let mut targets: Vec<_> = gpus
        .iter()
        .map(|gpu| json!({"gpu": gpu, "driver": driver}))
        .collect();
    if gpus.is_empty() && driver.is_some() {
        targets.push(json!({"driver": driver}));
    }
    keys["targets"] = targets.into();
    for (key, default) in [("os", DEFAULT_OS), ("cuda", "auto"), ("cudnn", "none")] {
        if keys[key].is_null() {
            keys[key] = default.into();
        }
    }
    // The user never sees this generated recipe, so an error must not point at its lines.
    Recipe::from_text("flags", &keys.to_string()).map_err(|error| error.with_span(None))
}
