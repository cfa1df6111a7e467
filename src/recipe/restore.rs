//! Turns the copy of a recipe that an image stores back into a recipe that can be built.
//!
//! A stage is a separately built image that the main image copies files from. An image stores only
//! the names of its stages, except for the one that compiles extensions.

use super::yaml::merge::{child_mut, take_key};
use super::yaml::node::{Node, NodeValue};
use super::{EXTENSIONS_STAGE, Recipe};

impl Recipe {
    /// Returns the YAML of a stored recipe, and a description of each part that it leaves out.
    ///
    /// The image may be anyone's, so no step or package is kept that would read this machine's
    /// files or secrets. The order of the keys is kept, because it is part of the image's digest.
    pub fn restored_yaml(&self) -> (String, Vec<String>) {
        let mut tree = self.tree.clone();
        let mut omissions = Vec::new();
        if take_key(&mut tree, "name").is_some() {
            omissions.push(format!(
                "the name `{}`, since a build would replace your image of that name",
                self.name.reference()
            ));
        }
        // cudabox stores neither key, so only a forged record has them.
        for key in ["run", "tasks"] {
            omissions.extend(take_key(&mut tree, key).map(|_| format!("the key `{key}`")));
        }

        let stages = self.stages.iter().map(|stage| stage.name.as_str());
        let lost_stages: Vec<_> = stages.filter(|name| *name != EXTENSIONS_STAGE).collect();
        if let Some(stages) = child_mut(&mut tree, "stages") {
            for name in &lost_stages {
                take_key(stages, name);
                omissions.push(format!(
                    "the stage `{name}`, since an image stores only its name"
                ));
            }
            match child_mut(stages, EXTENSIONS_STAGE) {
                Some(stage) => remove_local_inputs(stage, &lost_stages, &mut omissions),
                None => drop(take_key(&mut tree, "stages")),
            }
        }
        remove_local_inputs(&mut tree, &lost_stages, &mut omissions);
        let yaml = serde_saphyr::to_string(&tree).expect("text, lists and maps are always YAML");
        (yaml, omissions)
    }
}

/// Removes the steps and the packages that need something that is not in the recipe.
fn remove_local_inputs(recipe: &mut Node, lost_stages: &[&str], omissions: &mut Vec<String>) {
    let need_of = |item: &Node| {
        let origin = item.get("from").and_then(|from| from.text().ok());
        if item.get("path").is_some() || (item.get("copy").is_some() && origin.is_none()) {
            Some("local files")
        } else if origin.is_some_and(|origin| lost_stages.contains(&origin)) {
            Some("a stage")
        } else {
            (!item.items_of("secrets").is_empty()).then_some("a secret")
        }
    };
    for key in ["steps", "pip"] {
        let Some(list) = child_mut(recipe, key) else {
            continue;
        };
        let count_before = omissions.len();
        let mut kept = Vec::new();
        for item in list.items() {
            match need_of(item) {
                None => kept.push(item.clone()),
                Some(need) => {
                    let text = serde_json::to_string(item).expect("a node is always JSON");
                    omissions.push(format!("the item {text} of `{key}`, which needs {need}"));
                }
            }
        }
        if omissions.len() > count_before {
            list.value = NodeValue::List(kept);
        }
    }
}
