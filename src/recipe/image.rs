//! `image`: how the image's containers run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::parse::{command, keys, number};
use super::steps::absolute;
use super::yaml::node::{Node, Value};
use crate::model::{Account, Result};

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct ImageSettings {
    pub workdir: Option<String>,
    pub user: Option<Account>,
    /// An empty one removes the base's.
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    /// Such as `8888/tcp`.
    pub expose: BTreeSet<String>,
    pub labels: BTreeMap<String, String>,
    pub healthcheck: Option<Healthcheck>,
}

/// What is unsaid is Docker's default.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Healthcheck {
    /// An empty one switches off the base's.
    pub command: Vec<String>,
    pub interval: Option<Duration>,
    pub timeout: Option<Duration>,
    pub start_period: Option<Duration>,
    pub retries: Option<u32>,
}

impl ImageSettings {
    /// One line for each key that is set.
    pub fn lines(&self) -> Vec<String> {
        let words = [("entrypoint", &self.entrypoint), ("cmd", &self.cmd)];
        (self.workdir.iter().map(|folder| format!("workdir {folder}")))
            .chain(self.user.iter().map(|user| format!("user {user}")))
            .chain(words.into_iter().filter_map(|(key, words)| Some(format!("{key} {}", word_list(words.as_ref()?)))))
            .chain(self.expose.iter().map(|port| format!("expose {port}")))
            .chain(self.labels.iter().map(|(name, value)| format!("label {name}={value}")))
            .chain(self.healthcheck.iter().map(|check| format!("healthcheck {check}")))
            .collect()
    }
}

impl std::fmt::Display for Healthcheck {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&word_list(&self.command))?;
        let durations = [("interval", self.interval), ("timeout", self.timeout), ("start-period", self.start_period)];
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
fn word_list(words: &[String]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| serde_json::json!(word).to_string()).collect();
    format!("[{}]", quoted.join(", "))
}

pub fn image(node: &Node) -> Result<ImageSettings> {
    node.allow(&keys::IMAGE)?;
    let mut labels = BTreeMap::new();
    for entry in node.get("labels").map(Node::entries).transpose()?.unwrap_or_default() {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
        if !entry.key.starts_with(|c: char| c.is_ascii_alphanumeric()) || !entry.key.chars().all(is_plain) {
            let message = format!("`{}` is not a label's name", entry.key);
            return Err(entry.key_node().error(message, "use letters, digits, `.`, `-`, `_` and `/`"));
        }
        if entry.key.starts_with("cudabox.") {
            return Err(entry.key_node().error("labels that start with `cudabox.` are cudabox's own", "rename it"));
        }
        let value = if matches!(entry.node.value, Value::Empty) { "" } else { entry.node.text()? };
        labels.insert(entry.key.clone(), value.to_owned());
    }
    Ok(ImageSettings {
        workdir: node.get("workdir").map(|folder| absolute(folder, "workdir")).transpose()?,
        user: node.get("user").map(|user| user.read(Account::FIX)).transpose()?,
        entrypoint: node.get("entrypoint").map(words).transpose()?,
        cmd: node.get("cmd").map(words).transpose()?,
        expose: node.items_of("expose").iter().map(ports).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
        labels,
        healthcheck: node.get("healthcheck").map(healthcheck).transpose()?,
    })
}

/// A list is taken as it is. Text goes through a shell only if it needs one, since a shell keeps signals to itself.
fn words(node: &Node) -> Result<Vec<String>> {
    if let Value::List(items) = &node.value {
        return items.iter().map(|item| item.script().map(String::from)).collect();
    }
    let text = command(node)?;
    let split = shlex::split(&text).filter(|_| !text.contains(|c| "$&|;<>()*?[~`#\n".contains(c)));
    let is_program = |words: &Vec<String>| words.first().is_some_and(|first| !first.contains('=') && first != "exec");
    // As in a step, a script of several lines stops at the first command that fails.
    let options = if text.contains('\n') { "-ec" } else { "-c" };
    Ok(split.filter(is_program).unwrap_or_else(|| vec!["/bin/sh".into(), options.into(), text]))
}

fn ports(item: &Node) -> Result<Vec<String>> {
    let port = |word: &str| {
        let (number, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
        let number = number.parse::<u16>().ok().filter(|it| *it > 0 && ["tcp", "udp"].contains(&protocol));
        let fix = "write `8888` or `8888/udp`; `cudabox run -p` publishes it";
        number.map(|it| format!("{it}/{protocol}")).ok_or_else(|| item.error(format!("`{word}` is not a port"), fix))
    };
    item.text()?.to_lowercase().split([' ', ',']).filter(|word| !word.is_empty()).map(port).collect()
}

fn healthcheck(node: &Node) -> Result<Healthcheck> {
    if node.as_flag() == Some(false) {
        return Ok(Healthcheck::default());
    }
    let run = match node.is_map() {
        true => node.allow(&keys::HEALTHCHECK).and_then(|()| node.required("run", "curl -f localhost:8000"))?,
        false => node,
    };
    let mut command = words(run)?;
    // As Compose writes it.
    match command.first().map(String::as_str) {
        Some("CMD") => drop(command.remove(0)),
        Some("CMD-SHELL") => command = vec!["/bin/sh".into(), "-c".into(), command[1..].join(" ")],
        Some("NONE") => command.clear(),
        _ => {}
    }
    let seconds =
        |key| number(node, key, 1, "give it in seconds").map(|it| it.map(|it| Duration::from_secs(it.into())));
    Ok(Healthcheck {
        command,
        interval: seconds("interval")?,
        timeout: seconds("timeout")?,
        start_period: seconds("start-period")?,
        retries: number(node, "retries", 1, "give the number of failures in a row that count")?,
    })
}
