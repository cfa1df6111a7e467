//! Parses `checks`, the scripts with which a recipe tests its own image.

use std::time::Duration;

use super::parse::{keys, parse_command, parse_number};
use super::yaml::node::Node;
use crate::model::Result;

/// An item of `checks`, which is a script that runs after the built-in checks.
#[derive(Clone, Debug)]
pub struct CustomCheck {
    pub name: String,
    pub run: String,
    pub gpus: usize,
    pub timeout: Duration,
}

/// Parses the `checks` key of a recipe's tree.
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
        let gpus = parse_number(node, "gpus", 0, "give the number of GPUs that it needs")?;
        let seconds = parse_number(node, "timeout", 1, "give it in seconds")?;
        checks.push(CustomCheck {
            name: name.text()?.into(),
            run,
            gpus: gpus.unwrap_or(1) as usize,
            timeout: Duration::from_secs(seconds.unwrap_or(120).into()),
        });
    }
    Ok(checks)
}
