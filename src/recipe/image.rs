//! Parses the `image` key of a recipe (an image's YAML description). The key has the settings for
//! running containers, such as the entrypoint and the user.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::parse::{keys, parse_command, parse_number};
use super::steps::parse_absolute_path;
use super::yaml::node::{Node, NodeValue};
use crate::model::{Account, Result};

/// The value of `image`.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct ImageSettings {
    pub workdir: Option<String>,
    pub user: Option<Account>,
    /// The entrypoint. An empty list removes the base image's entrypoint.
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    /// The exposed ports, such as `8888/tcp`.
    pub expose: BTreeSet<String>,
    pub labels: BTreeMap<String, String>,
    pub healthcheck: Option<Healthcheck>,
}

/// The value of `image.healthcheck`. Docker's default applies to each field that is `None`.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Healthcheck {
    /// The command to run. An empty list disables the base image's health check.
    pub command: Vec<String>,
    pub interval: Option<Duration>,
    pub timeout: Option<Duration>,
    pub start_period: Option<Duration>,
    pub retries: Option<u32>,
}

impl ImageSettings {
    /// Describes the settings, with one line for each value that is set.
    pub fn description_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(workdir) = &self.workdir {
            lines.push(format!("workdir {workdir}"));
        }
        if let Some(user) = &self.user {
            lines.push(format!("user {user}"));
        }
        if let Some(entrypoint) = &self.entrypoint {
            lines.push(format!("entrypoint {}", format_argv(entrypoint)));
        }
        if let Some(cmd) = &self.cmd {
            lines.push(format!("cmd {}", format_argv(cmd)));
        }
        lines.extend(self.expose.iter().map(|port| format!("expose {port}")));
        lines.extend(
            self.labels
                .iter()
                .map(|(name, value)| format!("label {name}={value}")),
        );
        if let Some(healthcheck) = &self.healthcheck {
            lines.push(format!("healthcheck {healthcheck}"));
        }
        lines
    }
}

impl fmt::Display for Healthcheck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format_argv(&self.command))?;
        let durations = [
            ("interval", self.interval),
            ("timeout", self.timeout),
            ("start-period", self.start_period),
        ];
        for (key, duration) in durations {
            if let Some(duration) = duration {
                write!(f, " {key}={}s", duration.as_secs_f64())?;
            }
        }
        match self.retries {
            Some(retries) => write!(f, " retries={retries}"),
            None => Ok(()),
        }
    }
}

/// Formats a command as `["python", "app.py"]`.
fn format_argv(words: &[String]) -> String {
    let quoted: Vec<_> = words
        .iter()
        .map(|word| serde_json::json!(word).to_string())
        .collect();
    format!("[{}]", quoted.join(", "))
}

/// Parses the value of `image`.
pub fn parse_settings(node: &Node) -> Result<ImageSettings> {
    node.check_keys(&keys::IMAGE)?;
    let labels = parse_labels(node)?;
    Ok(ImageSettings {
        workdir: node
            .get("workdir")
            .map(|folder| parse_absolute_path(folder, "workdir"))
            .transpose()?,
        user: node
            .get("user")
            .map(|user| user.parse_value(Account::SYNTAX_HINT))
            .transpose()?,
        entrypoint: node.get("entrypoint").map(parse_argv).transpose()?,
        cmd: node.get("cmd").map(parse_argv).transpose()?,
        expose: parse_exposed_ports(node)?,
        labels,
        healthcheck: node.get("healthcheck").map(parse_healthcheck).transpose()?,
    })
}

fn parse_labels(image: &Node) -> Result<BTreeMap<String, String>> {
    let mut labels = BTreeMap::new();
    for entry in image.entries_of("labels")? {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
        if !entry.key.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !entry.key.chars().all(is_allowed)
        {
            let message = format!("`{}` is not a valid label name", entry.key);
            return Err(entry
                .key_node()
                .error(message, "use letters, digits, `.`, `-`, `_` and `/`"));
        }
        if entry.key.starts_with("cudabox.") {
            return Err(entry.key_node().error(
                "labels that start with `cudabox.` are reserved",
                "rename the label",
            ));
        }
        let value = if matches!(entry.node.value, NodeValue::Empty) {
            ""
        } else {
            entry.node.text()?
        };
        labels.insert(entry.key.clone(), value.to_owned());
    }
    Ok(labels)
}

/// Parses a command into its arguments. A list is used as it is. A string runs through a shell only
/// if it needs one, because a shell does not forward signals.
fn parse_argv(node: &Node) -> Result<Vec<String>> {
    if let NodeValue::List(items) = &node.value {
        return items
            .iter()
            .map(|item| item.multiline_text().map(String::from))
            .collect();
    }
    let text = parse_command(node)?;
    // `NAME=value program` and `exec program` need a shell too, as do these characters.
    let has_shell_syntax = text.contains(|c| "$&|;<>()*?[~`#\n".contains(c));
    if !has_shell_syntax
        && let Some(argv) = shlex::split(&text)
        && argv
            .first()
            .is_some_and(|program| !program.contains('=') && program != "exec")
    {
        return Ok(argv);
    }
    // With `-e`, a script of several lines stops at the first command that fails.
    let options = if text.contains('\n') { "-ec" } else { "-c" };
    Ok(vec!["/bin/sh".into(), options.into(), text])
}

/// Parses `expose`, each item of which may list several ports.
fn parse_exposed_ports(image: &Node) -> Result<BTreeSet<String>> {
    let mut ports = BTreeSet::new();
    for item in image.items_of("expose") {
        let text = item.text()?.to_lowercase();
        for word in text.split([' ', ',']).filter(|word| !word.is_empty()) {
            let (port, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
            let (Ok(port @ 1..), "tcp" | "udp") = (port.parse::<u16>(), protocol) else {
                let fix = "write `8888` or `8888/udp`; `cudabox run -p` publishes it";
                return Err(item.error(format!("`{word}` is not a port"), fix));
            };
            ports.insert(format!("{port}/{protocol}"));
        }
    }
    Ok(ports)
}

/// Parses `healthcheck`, which is a command, a map with `run`, or `false` to disable the check.
fn parse_healthcheck(node: &Node) -> Result<Healthcheck> {
    if node.as_bool() == Some(false) {
        return Ok(Healthcheck::default());
    }
    let run = if node.is_map() {
        node.check_keys(&keys::HEALTHCHECK)?;
        node.required("run", "curl -f localhost:8000")?
    } else {
        node
    };
    let mut command = parse_argv(run)?;
    // Docker Compose starts the command with one of these keywords.
    match command.first().map(String::as_str) {
        Some("CMD") => {
            command.remove(0);
        }
        Some("CMD-SHELL") => command = vec!["/bin/sh".into(), "-c".into(), command[1..].join(" ")],
        Some("NONE") => command.clear(),
        _ => {}
    }

    // The argument `1`, here and for `retries`, is the smallest value allowed.
    let parse_duration = |key| -> Result<_> {
        let seconds = parse_number(node, key, 1, "give it in seconds")?;
        Ok(seconds.map(|seconds| Duration::from_secs(seconds.into())))
    };
    Ok(Healthcheck {
        command,
        interval: parse_duration("interval")?,
        timeout: parse_duration("timeout")?,
        start_period: parse_duration("start-period")?,
        retries: parse_number(
            node,
            "retries",
            1,
            "give the number of failures in a row after which the container is unhealthy",
        )?,
    })
}
