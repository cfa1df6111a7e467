//! What of a recipe goes into its image, and the credentials that must not leave the machine with it.

use std::path::Path;

use super::yaml::load::{child, take};
use super::yaml::node::{Node, Value};
use super::yaml::overrides;
use super::{EXTENSIONS_STAGE, Recipe};
use crate::model::{Cause, Error, Result, credentials};

impl Recipe {
    /// The recipe as its image holds it.
    pub fn record(&self) -> String {
        serde_saphyr::to_string(&self.recorded_tree()).expect("text, lists and maps are always YAML")
    }

    /// A stage keeps only its name, for the steps that copy from it. That of the extensions also keeps its packages,
    /// without which `import` could not compile them again.
    fn recorded_tree(&self) -> Node {
        let mut tree = self.tree.clone();
        if let Some(Node { value: Value::Map(stages), .. }) = child(&mut tree, "stages") {
            for stage in stages {
                take(&mut stage.node, "env");
                if stage.key != EXTENSIONS_STAGE {
                    stage.node.value = Value::Empty;
                }
            }
        }
        tree
    }

    pub fn refuse_credentials_in_record(&self) -> Result<()> {
        refuse_credentials(&self.recorded_tree(), "")
    }

    /// The recipe's own file, and those in which its stages are written.
    pub fn files(&self) -> Vec<&Path> {
        let stages = self.tree.get("stages").and_then(|stages| stages.entries().ok()).unwrap_or_default();
        let places = stages.iter().map(|stage| &stage.place).chain([&self.tree.place]);
        places.map(|place| Path::new(&place.source.name)).collect()
    }

    /// For an export that holds the whole recipe, with its stages.
    pub fn refuse_credentials(&self) -> Result<()> {
        refuse_credentials(&self.tree, "")
    }
}

/// For an export that holds the text of each `--set`, also of one that a later one replaces.
pub fn refuse_credentials_in_overrides(overrides: &[String]) -> Result<()> {
    overrides.iter().try_for_each(|text| refuse_credentials(&overrides::as_tree(text)?, ""))
}

/// `path` holds the keys above `node`, each followed by a dot.
fn refuse_credentials(node: &Node, path: &str) -> Result<()> {
    let text = match &node.value {
        Value::Empty => return Ok(()),
        Value::List(items) => return items.iter().try_for_each(|item| refuse_credentials(item, path)),
        Value::Map(entries) => {
            return entries.iter().try_for_each(|it| refuse_credentials(&it.node, &format!("{path}{}.", it.key)));
        }
        Value::Text(text) => text,
    };
    let key = path.trim_end_matches('.');
    let variable = key.rsplit_once("env.").or_else(|| key.split_once("labels.")).map(|(_, name)| name);
    let by_name = variable.filter(|name| credentials::in_variable(name, text)).map(|_| "a credential");
    let Some(kind) = credentials::in_text(text).or(by_name) else { return Ok(()) };
    // The line itself is not shown, since it holds the credential.
    let place = format!("{}, line {}", node.place.source.name, node.place.line());
    let message = format!("{place}: `{key}` holds {kind}, which would leave this machine");
    let fix = "give it to a step with `secrets`, or to the running container with `-e`";
    Err(Error::refused(Cause::Credential, message, fix))
}
