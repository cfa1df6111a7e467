//! Parses the `checks` key of a recipe (an image's YAML description). Each check is a shell script
//! that tests the built image.

use std::time::Duration;

use super::parse::{keys, parse_command, parse_number};
use super::yaml::node::Node;
use crate::model::Result;

/// An item of `checks`, which is a script that runs after the built-in checks.
#[derive(Clone, Debug)]
pub struct CustomCheck {
    pub name: String,
    /// The shell script.
    pub run: String,
    /// The number of GPUs that the script needs.
    pub gpus: usize,
    pub timeout: Duration,
}

/// Parses `checks`. `tree` is the YAML of the whole recipe.
pub fn parse_checks(tree: &Node) -> Result<Vec<CustomCheck>> {
    let mut checks: Vec<CustomCheck> = Vec::new();
    for node in tree.items_of("checks") {
        node.check_keys(&keys::CHECK)?;
        let name = node.required("name", "my-op")?;
        if name.text()?.is_empty()
            || checks
                .iter()
                .any(|check| Some(check.name.as_str()) == name.text().ok())
        {
            return Err(name.error("each check needs a name of its own", "rename this one"));
        }
        let run = parse_command(node.required("run", "python -m my_op.selftest")?)?;
        // The numeric arguments, 0 and 1, are the smallest values allowed.
        let gpu_count = parse_number(node, "gpus", 0, "give the number of GPUs that it needs")?;
        let timeout_seconds = parse_number(node, "timeout", 1, "give it in seconds")?;
        checks.push(CustomCheck {
            name: name.text()?.into(),
            run,
            gpus: gpu_count.unwrap_or(1) as usize,
            timeout: Duration::from_secs(timeout_seconds.unwrap_or(120).into()),
        });
    }
    Ok(checks)
}
