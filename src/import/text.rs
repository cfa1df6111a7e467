//! A draft as the YAML that a person would write.

use serde_json::{Map, Value};

use super::{Aim, Draft};
use crate::model::{escaped_json, pattern, plain};

/// In the order of the chain, with what each key is for where that is not plain.
const KEYS: [(&str, &str); 20] = [
    ("format", ""),
    ("os", ""),
    ("arch", ""),
    ("base", ""),
    ("cuda", ""),
    ("gcc", ""),
    ("cudnn", ""),
    ("nccl", ""),
    ("tensorrt", ""),
    ("python", ""),
    ("frameworks", ""),
    ("archs", ""),
    ("apt-sources", ""),
    ("apt", ""),
    ("pip", "Without what the frameworks bring."),
    ("targets", "The machine that it ran on."),
    ("env", "The variables that bear on CUDA."),
    ("stages", ""),
    ("steps", "What was put in place by hand."),
    ("image", ""),
];

pub fn commented(draft: &Draft) -> String {
    let head = match draft.aim {
        Aim::Faithful => "the setup as it was found, faults and all.\n# Build it with `cudabox build --as-is`.",
        Aim::Fixed => "the nearest setup that `cudabox check` accepts.",
    };
    format!("{}\n{}", header(head, draft), mapping(&draft.keys, "", true))
}

/// `kind` is as in "a Dockerfile".
pub fn of_file(kind: &str, draft: &Draft) -> String {
    let head = format!("the recipe of {kind}, whose lines the notes refer to.");
    format!("{}\n{}", header(&head, draft), keys(&draft.keys))
}

/// The smallest recipe that has this key, for asking the recipe's parser whether it takes the value.
pub fn trial(key: &str, value: &Value) -> String {
    format!("os: debian 12\ncuda: auto\n{key}: {}\n", flow(value))
}

fn header(head: &str, draft: &Draft) -> String {
    let comment =
        |text: &str| format!("# {}\n", plain(text).replace(|c: char| c.is_whitespace() || !c.is_ascii(), " "));
    let notes: String = draft.notes.iter().map(|note| comment(&note.message)).collect();
    let gap = if notes.is_empty() { "" } else { "#\n" };
    format!("# Written by `cudabox import`: {head}\n{gap}{notes}")
}

pub fn keys(keys: &Map<String, Value>) -> String {
    mapping(keys, "", false)
}

fn mapping(keys: &Map<String, Value>, indent: &str, has_comments: bool) -> String {
    let mut text = String::new();
    for (key, comment) in KEYS {
        let block = match keys.get(key) {
            None | Some(Value::Null) => continue,
            Some(Value::Array(items)) => {
                items.iter().map(|item| format!("\n{indent}  - {}", item_of_list(item, indent))).collect()
            }
            Some(Value::Object(entries)) => {
                let entry = |(name, value): (&String, &Value)| {
                    let value = match value.as_object().filter(|_| key == "stages") {
                        Some(stage) => match mapping(stage, "    ", false).trim_end() {
                            "" => " {}".into(),
                            keys => format!("\n{keys}"),
                        },
                        None => format!(" {}", flow(value)),
                    };
                    format!("\n{indent}  {}:{value}", scalar(name))
                };
                let entries = if key == "stages" { sources_first(entries) } else { in_order(entries).collect() };
                entries.into_iter().map(entry).collect()
            }
            Some(value) => format!(" {}", flow(value)),
        };
        // In a stage, an empty list takes away what it would inherit.
        let block = if block.is_empty() && !indent.is_empty() { " []".into() } else { block };
        if !block.is_empty() {
            let comment = if comment.is_empty() || !has_comments { String::new() } else { format!("\n# {comment}\n") };
            text += &format!("{comment}{indent}{key}:{block}\n");
        }
    }
    text
}

fn in_order(entries: &Map<String, Value>) -> impl Iterator<Item = (&String, &Value)> {
    let first =
        ["version", "name", "gpu", "run", "copy", "from", "download", "to", "workdir", "user", "entrypoint", "cmd"];
    let mut entries: Vec<_> = entries.iter().collect();
    entries.sort_by_key(|(name, _)| first.iter().position(|it| it == name).unwrap_or(first.len()));
    entries.into_iter()
}

/// A stage may copy only from those above it.
fn sources_first(stages: &Map<String, Value>) -> Vec<(&String, &Value)> {
    let (mut left, mut ordered) = (Vec::from_iter(stages), Vec::new());
    while !left.is_empty() {
        let waits = |stage: &Value| {
            stage["steps"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|step| left.iter().any(|(name, _)| step["from"] == **name))
        };
        ordered.push(left.remove(left.iter().position(|(_, stage)| !waits(stage)).unwrap_or(0)));
    }
    ordered
}

fn item_of_list(item: &Value, indent: &str) -> String {
    let Some(script) = item["run"].as_str() else { return flow(item) };
    let others = item.as_object().into_iter().flatten().filter(|(key, _)| *key != "run");
    let others: String = others.map(|(key, value)| format!("\n{indent}    {key}: {}", flow(value))).collect();
    format!("run: {}{others}", self::script(script, &format!("\n{indent}      ")))
}

/// Without quotes wherever YAML allows, since a script has enough of its own. A long chain gets a line to a command.
fn script(text: &str, new_line: &str) -> String {
    const LONG: usize = 100;
    let is_printable =
        text.chars().all(|c| c == '\n' || c == '\t' || c.is_ascii_graphic() || c == ' ' || c.is_alphanumeric());
    let is_plain = pattern!(r"\A[a-z/]").is_in(text) && !pattern!(r":\s|:\z|\s#|\t|\A\w+\z").is_in(text);
    let links: Vec<_> = text.split_inclusive(" && ").map(|link| link.strip_suffix(' ').unwrap_or(link)).collect();
    match () {
        _ if !is_printable || text.trim() != text || text.is_empty() => scalar(text),
        _ if text.contains('\n') => format!("|-{new_line}{}", text.replace('\n', new_line)),
        _ if text.len() > LONG && links.iter().all(|link| link.trim() == *link) => {
            format!(">-{new_line}{}", links.join(new_line))
        }
        _ if is_plain => text.into(),
        _ => format!("|-{new_line}{text}"),
    }
}

pub fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => scalar(text),
        Value::Array(items) => format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", ")),
        Value::Object(entries) => {
            let entries: Vec<_> =
                in_order(entries).map(|(name, value)| format!("{}: {}", scalar(name), flow(value))).collect();
            format!("{{{}}}", entries.join(", "))
        }
        other => other.to_string(),
    }
}

/// A JSON string is a YAML string too, once what YAML forbids or takes for a line's end is escaped.
fn scalar(text: &str) -> String {
    let is_plain = pattern!(r"\A[A-Za-z0-9/]([A-Za-z0-9 ./_=+-]*[A-Za-z0-9])?\z").is_in(text);
    if is_plain && !text.eq_ignore_ascii_case("null") {
        text.into()
    } else {
        escaped_json(&Value::from(text).to_string())
    }
}
