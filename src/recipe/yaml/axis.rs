//! One key that a matrix varies, and how people name its values.

use super::node::{Entry, Node, Value};
use crate::model::facts::Distro;
use crate::model::{listed, nearest};

/// Keys that say which recipe this is, and so cannot vary within it.
const FIXED: [&str; 4] = ["name", "format", "extends", "matrix"];

#[derive(Clone, Debug)]
pub struct Axis(pub Entry);

/// What is wrong, and what to do.
pub type Objection = (String, String);

impl Axis {
    pub fn read(entry: &Entry) -> crate::model::Result<Self> {
        let (axis, key) = (Self(entry.clone()), entry.key_node());
        if entry.key.split('.').any(|step| step.is_empty() || step.parse::<usize>().is_ok()) {
            return Err(key.error(format!("`{}` is not a key", entry.key), "name it as in `cuda.profile`"));
        }
        if entry.key.split('.').next().is_some_and(|first| FIXED.contains(&first)) {
            return Err(key.error(format!("a matrix cannot vary `{}`", entry.key), "give it once, outside `matrix`"));
        }
        if axis.values().is_empty() {
            return Err(entry.node.error(format!("`{}` has no values", entry.key), "list some, or remove the key"));
        }
        let labels: Vec<_> = axis.values().iter().map(label).collect();
        for (position, value) in axis.values().iter().enumerate() {
            if matches!(value.value, Value::Text(_)) {
                value.script()?;
            }
            if labels[..position].contains(&labels[position]) {
                return Err(value.error(format!("`{}` is given twice", labels[position]), "keep one of the two"));
            }
        }
        Ok(axis)
    }

    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// `cuda.version` is another way to write `cuda`.
    pub fn short_key(&self) -> &str {
        self.key().trim_end_matches(".version")
    }

    fn last_word(&self) -> &str {
        self.short_key().rsplit('.').next().unwrap_or_default()
    }

    pub fn values(&self) -> &[Node] {
        self.0.node.items()
    }

    /// A value's part of an entry's name: `cuda12.9`, `ubuntu24.04`, `runtime` or `no-cudnn`.
    pub fn word(&self, position: usize) -> String {
        let (value, key) = (&self.values()[position], self.last_word().to_lowercase().replace('_', "-"));
        let text = self.spelled(&label(value));
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').map(|word| word.trim_matches('.'));
        let text = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        match value.as_flag() {
            Some(true) => key,
            Some(false) => format!("no-{key}"),
            None if text.is_empty() || text == "none" => format!("no-{key}"),
            None if text.starts_with(|c: char| c.is_ascii_digit()) => key + &text,
            None if ["auto", "latest"].contains(&text.as_str()) => format!("{key}-{text}"),
            None => text,
        }
    }

    /// One spelling for all the ways to write a value.
    fn spelled(&self, text: &str) -> String {
        let os = Distro::find(text).filter(|_| self.key() == "os");
        os.map_or_else(|| text.trim().to_lowercase(), |os| os.id().replace(' ', ""))
    }

    /// The position of the axis that `typed` names, in full or by its last word.
    pub fn find(axes: &[Self], typed: &str) -> Result<usize, Objection> {
        let fold = |key: &str| key.trim().to_lowercase().replace('_', "-");
        let wanted = fold(typed).trim_end_matches(".version").to_owned();
        let by = |name: fn(&Self) -> &str| {
            let found: Vec<_> = (0..axes.len()).filter(|at| fold(name(&axes[*at])) == wanted).collect();
            (found.len() == 1).then(|| found[0])
        };
        by(Self::short_key).or_else(|| by(Self::last_word)).ok_or_else(|| {
            (format!("the matrix does not vary `{typed}`"), choose(typed, axes.iter().map(|axis| axis.key().into())))
        })
    }

    /// The positions of the values that `typed` names: whole, else by one of their parts or the start of a version.
    pub fn matching(&self, typed: &str) -> Result<Vec<usize>, Objection> {
        let wanted = self.spelled(typed);
        let by = |fits: &dyn Fn(&Node) -> bool| {
            let found: Vec<_> = (0..self.values().len()).filter(|at| fits(&self.values()[*at])).collect();
            (!found.is_empty()).then_some(found)
        };
        let is_part = |text: &&str| format!("{}.", self.spelled(text)).starts_with(&format!("{wanted}."));
        let whole = by(&|value| self.spelled(&label(value)) == wanted);
        whole.or_else(|| by(&|value| leaves(value).iter().any(is_part))).ok_or_else(|| {
            (format!("the matrix has no `{}` of `{typed}`", self.key()), choose(typed, self.values().iter().map(label)))
        })
    }
}

pub fn choose(typed: &str, choices: impl Iterator<Item = String>) -> String {
    let choices: Vec<_> = choices.collect();
    // Versions are all a slip away from each other.
    match nearest(typed, choices.iter().map(String::as_str)).filter(|_| !typed.contains(char::is_numeric)) {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("use {}", listed(choices.iter().map(|choice| format!("`{choice}`")), "or")),
    }
}

/// A value on one line.
pub fn label(value: &Node) -> String {
    let words: Vec<_> = leaves(value).into_iter().flat_map(str::split_whitespace).collect();
    if words.is_empty() { "none".into() } else { words.join(" ") }
}

fn leaves(node: &Node) -> Vec<&str> {
    match &node.value {
        Value::Empty => Vec::new(),
        Value::Text(text) => vec![text],
        Value::List(items) => items.iter().flat_map(leaves).collect(),
        Value::Map(entries) => {
            // The keys that only spell out a value add nothing to it.
            let is_telling = |key: &&str| !["version", "from", "profile", "gpu"].contains(key);
            let parts = entries.iter().map(|it| (Some(it.key.as_str()).filter(is_telling), leaves(&it.node)));
            parts.flat_map(|(key, below)| key.into_iter().chain(below)).collect()
        }
    }
}
