//! Describes one axis of a matrix, and matches what users type against its key and values.
//!
//! A recipe is the YAML file that describes an image. A matrix makes one recipe describe several
//! images, which are its entries. An axis is one key that varies between the entries, such as
//! `cuda: [12.9, 13.0]`.

use super::node::{MapEntry, Node, NodeValue};
use crate::model::facts::Distro;
use crate::model::{Result, closest_match, join_words};

/// The keys that identify a recipe, and so cannot vary within its matrix.
const FIXED_KEYS: [&str; 4] = ["name", "format", "extends", "matrix"];

/// A key that a matrix varies, with the list of its values.
#[derive(Clone, Debug)]
pub struct Axis(pub MapEntry);

/// The error for a key or value, in `--only` or `exclude`, that the matrix does not have. The
/// caller adds the location.
pub struct SelectorError {
    pub message: String,
    pub fix: String,
}

impl Axis {
    pub fn parse(entry: &MapEntry) -> Result<Self> {
        let axis = Self(entry.clone());
        let key = entry.key_node();
        if entry
            .key
            .split('.')
            .any(|segment| segment.is_empty() || segment.parse::<usize>().is_ok())
        {
            return Err(key.error(
                format!("`{}` is not a key", entry.key),
                "name it as in `cuda.profile`",
            ));
        }
        if entry
            .key
            .split('.')
            .next()
            .is_some_and(|first| FIXED_KEYS.contains(&first))
        {
            return Err(key.error(
                format!("a matrix cannot vary `{}`", entry.key),
                "give it once, outside `matrix`",
            ));
        }

        if axis.values().is_empty() {
            return Err(entry.node.error(
                format!("`{}` has no values", entry.key),
                "list some, or remove the key",
            ));
        }
        let labels: Vec<_> = axis.values().iter().map(label).collect();
        for (position, value) in axis.values().iter().enumerate() {
            // The text is read only to reject control characters.
            if matches!(value.value, NodeValue::Text(_)) {
                value.multiline_text()?;
            }
            if labels[..position].contains(&labels[position]) {
                return Err(value.error(
                    format!("`{}` is given twice", labels[position]),
                    "keep one of the two",
                ));
            }
        }
        Ok(axis)
    }

    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// Returns the key without `.version`, since `cuda.version` is another way to write `cuda`.
    pub fn short_key(&self) -> &str {
        self.key().trim_end_matches(".version")
    }

    fn last_segment(&self) -> &str {
        self.short_key().rsplit('.').next().unwrap_or_default()
    }

    pub fn values(&self) -> &[Node] {
        self.0.node.items()
    }

    /// Returns what the value at `position` contributes to an entry's name, such as `cuda12.9`,
    /// `ubuntu24.04`, `runtime` or `no-cudnn`.
    pub fn name_part(&self, position: usize) -> String {
        let value = &self.values()[position];
        let key = self.last_segment().to_lowercase().replace('_', "-");
        let text = self.canonical_spelling(&label(value));
        let words = text
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '.')
            .map(|word| word.trim_matches('.'));
        let text = words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join("-");
        match value.as_bool() {
            Some(true) => key,
            Some(false) => format!("no-{key}"),
            None if text.is_empty() || text == "none" => format!("no-{key}"),
            None if text.starts_with(|c: char| c.is_ascii_digit()) => key + &text,
            None if ["auto", "latest"].contains(&text.as_str()) => format!("{key}-{text}"),
            None => text,
        }
    }

    /// Returns one spelling for all the ways to write a value, such as `noble` and `Ubuntu 24.04`.
    fn canonical_spelling(&self, text: &str) -> String {
        if self.key() == "os"
            && let Some(os) = Distro::find(text)
        {
            return os.id().replace(' ', "");
        }
        text.trim().to_lowercase()
    }

    /// Returns the index of the axis whose key matches `input`. Both `cuda.profile` and `profile`
    /// match the axis `cuda.profile`.
    pub fn find(axes: &[Self], input: &str) -> Result<usize, SelectorError> {
        let normalise_key = |key: &str| key.trim().to_lowercase().replace('_', "-");
        let normalised = normalise_key(input).trim_end_matches(".version").to_owned();
        let unique_match = |name_of: fn(&Self) -> &str| {
            let matches: Vec<_> = (0..axes.len())
                .filter(|index| normalise_key(name_of(&axes[*index])) == normalised)
                .collect();
            (matches.len() == 1).then(|| matches[0])
        };

        unique_match(Self::short_key)
            .or_else(|| unique_match(Self::last_segment))
            .ok_or_else(|| SelectorError {
                message: format!("the matrix does not vary `{input}`"),
                fix: suggestion_for(input, axes.iter().map(|axis| axis.key().into())),
            })
    }

    /// Returns the indexes of the values that match `input`. Exact matches win. Otherwise `input`
    /// may match one item of a list or map, or the start of a version: `12` matches `12.9`.
    pub fn matching(&self, input: &str) -> Result<Vec<usize>, SelectorError> {
        let normalised = self.canonical_spelling(input);
        let exact =
            self.indexes_where(|value| self.canonical_spelling(&label(value)) == normalised);
        if !exact.is_empty() {
            return Ok(exact);
        }

        let has_prefix = |text: &&str| {
            format!("{}.", self.canonical_spelling(text)).starts_with(&format!("{normalised}."))
        };
        let partial = self.indexes_where(|value| scalars_and_keys(value).iter().any(has_prefix));
        if !partial.is_empty() {
            return Ok(partial);
        }

        Err(SelectorError {
            message: format!("the matrix has no `{}` of `{input}`", self.key()),
            fix: suggestion_for(input, self.values().iter().map(label)),
        })
    }

    fn indexes_where(&self, predicate: impl Fn(&Node) -> bool) -> Vec<usize> {
        (0..self.values().len())
            .filter(|index| predicate(&self.values()[*index]))
            .collect()
    }
}

/// Returns a hint that names the choice closest to `input`, or else lists all the choices.
pub fn suggestion_for(input: &str, choices: impl Iterator<Item = String>) -> String {
    let choices: Vec<_> = choices.collect();
    // Any two versions look like typos of each other, so no version is suggested.
    if !input.contains(char::is_numeric)
        && let Some(closest) = closest_match(input, choices.iter().map(String::as_str))
    {
        return format!("did you mean `{closest}`?");
    }
    format!(
        "use {}",
        join_words(choices.iter().map(|choice| format!("`{choice}`")), "or")
    )
}

/// Formats a value on one line. `{version: 12.9, profile: runtime}` becomes `12.9 runtime`.
pub fn label(value: &Node) -> String {
    let words: Vec<_> = scalars_and_keys(value)
        .into_iter()
        .flat_map(str::split_whitespace)
        .collect();
    if words.is_empty() {
        "none".into()
    } else {
        words.join(" ")
    }
}

/// Returns the scalars in a value, along with the keys that are needed to understand them.
fn scalars_and_keys(node: &Node) -> Vec<&str> {
    match &node.value {
        NodeValue::Empty => Vec::new(),
        NodeValue::Text(text) => vec![text],
        NodeValue::List(items) => items.iter().flat_map(scalars_and_keys).collect(),
        NodeValue::Map(entries) => {
            // The values of these keys are clear without the key.
            let omitted_keys = ["version", "from", "profile", "gpu"];
            let mut words = Vec::new();
            for entry in entries {
                if !omitted_keys.contains(&entry.key.as_str()) {
                    words.push(entry.key.as_str());
                }
                words.extend(scalars_and_keys(&entry.node));
            }
            words
        }
    }
}
