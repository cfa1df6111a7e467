//! YAML as a tree that remembers where each value stands, and in which every scalar is text.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;
use strum::VariantArray;

use crate::files;
use crate::model::{Error, Result, Span, listed, nearest};
use crate::recipe::parse::keys::Keys;

pub const NO_BREAK_SPACE: &str = "this holds a no-break space, as text copied from a web page may: type a plain one";

#[derive(Clone, Debug)]
pub struct Node {
    pub value: Value,
    pub place: Span,
}

#[derive(Clone, Debug)]
pub enum Value {
    Empty,
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub place: Span,
    pub node: Node,
}

impl Entry {
    /// The key, to be read or blamed like any value.
    pub fn key_node(&self) -> Node {
        Node::text_at(&self.key, &self.place)
    }
}

impl Node {
    pub fn text_at(text: &str, place: &Span) -> Self {
        Self { value: Value::Text(text.to_owned()), place: place.clone() }
    }

    /// The map `{key: self}`.
    pub fn under(self, key: &str) -> Self {
        let place = self.place.clone();
        Self { value: Value::Map(vec![Entry { key: key.to_owned(), place: place.clone(), node: self }]), place }
    }

    pub fn error(&self, message: impl Into<String>, fix: impl Into<String>) -> Error {
        mistake(&self.place, message, fix)
    }

    /// For an item such as the `<2` of `[numpy>=1.26,<2]`.
    pub fn split_at_comma(&self, example: &str) -> Error {
        let text = self.text().unwrap_or_default();
        let message = format!("`{text}` has no package name: inside `[…]`, YAML splits an item at each comma");
        self.error(message, format!("put the whole requirement in quotes, as in [\"{example}\"]"))
    }

    /// How many keys and values it holds, itself included.
    pub fn size(&self) -> usize {
        1 + match &self.value {
            Value::List(items) => items.iter().map(Self::size).sum(),
            Value::Map(entries) => entries.iter().map(|entry| 1 + entry.node.size()).sum(),
            _ => 0,
        }
    }

    /// The folder that paths in this value are relative to.
    pub fn folder(&self) -> &Path {
        files::folder_of(Path::new(&self.place.source.name))
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    /// Follows a dotted path of keys and list positions.
    pub fn find(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, step| match (&node.value, step.parse::<usize>()) {
            (Value::Map(entries), Err(_)) => entries.iter().find(|entry| entry.key == step).map(|entry| &entry.node),
            (_, Ok(position)) => node.items().get(position),
            _ => None,
        })
    }

    /// A key that has a value.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.find(key).filter(|node| !matches!(node.value, Value::Empty))
    }

    pub fn required(&self, key: &str, example: &str) -> Result<&Self> {
        self.get(key)
            .ok_or_else(|| self.error(format!("`{key}` is missing"), format!("add it, as in `{key}: {example}`")))
    }

    /// A lone value counts as a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            Value::Empty => &[],
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn items_of(&self, key: &str) -> &[Self] {
        self.get(key).map_or(&[], Self::items)
    }

    pub fn entries(&self) -> Result<&[Entry]> {
        match &self.value {
            Value::Empty => Ok(&[]),
            Value::Map(entries) => Ok(entries),
            _ => {
                Err(self
                    .error("expected keys and values here", "write them as `key: value`, with a space after the colon"))
            }
        }
    }

    /// Refuses keys other than `keys`.
    pub fn allow(&self, keys: &Keys) -> Result<()> {
        let Some(entry) = self.entries()?.iter().find(|entry| !keys.known.contains(&entry.key.as_str())) else {
            return Ok(());
        };
        let key = entry.key_node();
        Err(match keys.reserved.iter().find(|(name, _)| *name == entry.key) {
            Some((name, instead)) => key.error(format!("a recipe has no `{name}`"), *instead),
            None if entry.key.contains(':') => {
                key.error(format!("unknown key `{}`", entry.key), "put a space after the colon")
            }
            None => key.unknown("key", keys.known),
        })
    }

    pub fn unknown(&self, what: &str, known: &[impl AsRef<str>]) -> Error {
        let typed = self.script().unwrap_or_default();
        let fix = match nearest(typed, known.iter().map(AsRef::as_ref)) {
            _ if typed.contains('\u{a0}') => NO_BREAK_SPACE.to_owned(),
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("use {}", listed(known.iter().map(|name| format!("`{}`", name.as_ref())), "or")),
        };
        self.error(format!("unknown {what} `{typed}`"), fix)
    }

    /// Text of any number of lines.
    pub fn script(&self) -> Result<&str> {
        match &self.value {
            Value::Text(text) if text.contains(|c: char| c.is_control() && c != '\n' && c != '\t') => {
                Err(self.error("this text holds a control character", "remove it"))
            }
            Value::Text(text) => Ok(text),
            Value::Empty => Err(self.error("a value is missing here", "give one, or remove the key")),
            Value::List(_) => {
                Err(self.error("expected one value, found a list", "give one value, in quotes if it starts with `[`"))
            }
            Value::Map(_) => {
                Err(self.error("expected text, found keys and values", "put text that holds `: ` in quotes"))
            }
        }
    }

    /// One line of text.
    pub fn text(&self) -> Result<&str> {
        let text = self.script()?.trim();
        match text.contains('\n') {
            true => Err(self.error("this value spans several lines", "write it on one line")),
            false => Ok(text),
        }
    }

    pub fn read<T: FromStr<Err: Display>>(&self, fix: &str) -> Result<T> {
        self.text()?.parse().map_err(|error: T::Err| self.error(error.to_string(), fix))
    }

    pub fn choice<T: FromStr + Display + VariantArray>(&self, what: &str) -> Result<T> {
        let names = || T::VARIANTS.iter().map(T::to_string).collect::<Vec<_>>();
        self.text()?.replace('_', "-").parse().map_err(|_| self.unknown(what, &names()))
    }

    pub fn as_flag(&self) -> Option<bool> {
        match self.text().ok()?.to_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" | "none" => Some(false),
            _ => None,
        }
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        let read = |node: &Self| {
            node.as_flag().ok_or_else(|| node.error(format!("`{key}` is a switch"), "write `true` or `false`"))
        };
        self.get(key).map_or(Ok(false), read)
    }
}

/// An error that underlines `place`, or only names its line if showing that could show a password or token.
pub fn mistake(place: &Span, message: impl Into<String>, fix: impl Into<String>) -> Error {
    static SECRET_URL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"://[^\s`]*[@?][^\s`]*").expect("a literal pattern"));
    let (message, text) = (message.into(), &place.source.text);
    let spanned = text.get(place.range.clone()).unwrap_or_default().lines().count().max(1);
    if !text.lines().skip(place.line() - 1).take(spanned).any(|line| SECRET_URL.is_match(line)) {
        return Error::input(SECRET_URL.replace_all(&message, "://…"), fix).at(place.clone());
    }
    let message = format!("{}, line {}: {message}", place.source.name, place.line());
    Error::input(SECRET_URL.replace_all(&message, "://…"), fix)
}
