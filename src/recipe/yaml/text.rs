//! Between YAML's text and the tree.

use std::fmt;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Serialize, Serializer};
use serde_saphyr::{Location, NonFiniteFloatPolicy, Spanned};

use super::node::{Entry, NO_BREAK_SPACE, Node, Value, mistake};
use crate::model::{Error, Result, Source, Span};

/// In a recipe and all that it includes. Merging and checking take time that grows with its square.
pub const MAX_VALUES: usize = 10_000;
const MAX_LEVELS: usize = 16;
/// With aliases expanded.
const MAX_TEXT_BYTES: usize = 4 << 20;

impl Node {
    pub fn parse(source: &Arc<Source>) -> Result<Self> {
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! {
                max_nodes: MAX_VALUES,
                max_depth: MAX_LEVELS,
                max_total_scalar_bytes: MAX_TEXT_BYTES,
            },
            // A commit such as `12e45678` is text, not a number too large to hold.
            non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        };
        match serde_saphyr::from_str_with_options::<Spanned<Raw>>(&source.text, options) {
            Ok(raw) => Ok(Self::from_raw(raw, source)),
            Err(error) => Err(syntax_error(&error, source)),
        }
    }

    fn from_raw(raw: Spanned<Raw>, source: &Arc<Source>) -> Self {
        let place = place_of(raw.defined, source);
        let entry = |(key, node): (Spanned<String>, _)| Entry {
            place: place_of(key.defined, source),
            key: key.value,
            node: Self::from_raw(node, source),
        };
        let value = match raw.value {
            Raw::Empty => Value::Empty,
            Raw::Text(text) => Value::Text(text),
            Raw::Typed => Value::Text(source.text.get(place.range.clone()).unwrap_or_default().trim().to_owned()),
            Raw::List(items) => Value::List(items.into_iter().map(|item| Self::from_raw(item, source)).collect()),
            Raw::Map(entries) => Value::Map(entries.into_iter().map(entry).collect()),
        };
        Self { value, place }
    }
}

fn place_of(location: Location, source: &Arc<Source>) -> Span {
    let span = location.span();
    let range = match span.byte_offset() {
        Some(start) => start as usize..(start + span.byte_len().unwrap_or(0)) as usize,
        // A syntax error is placed in characters only.
        None => match source.text.char_indices().nth(span.offset() as usize) {
            Some((start, character)) => start..start + character.len_utf8(),
            None => source.text.trim_end().len()..source.text.trim_end().len(),
        },
    };
    Span { source: source.clone(), range }
}

pub fn too_large(name: &str) -> Error {
    let fix = format!("keep within {MAX_LEVELS} levels and {MAX_VALUES} values, counting aliases and included files");
    Error::input(format!("{name} is nested too deeply, or holds too many values"), fix)
}

fn syntax_error(error: &serde_saphyr::Error, source: &Arc<Source>) -> Error {
    let text = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let reason = text.split(" at line ").next().unwrap_or_default();
    if error.budget_breach().is_some() || reason.contains("recursion limit") {
        return too_large(&source.name);
    }
    if reason.contains("single YAML document") || reason.contains("multiple") {
        return Error::input(
            format!("{} holds several YAML documents", source.name),
            "keep one recipe in a file, with no `---` inside it",
        );
    }
    let message = format!("{} is not valid YAML: {reason}", source.name);
    let general = "check the indentation, and put text that holds `: `, `#` or brackets in quotes";
    let Some(place) = error.location().map(|location| place_of(location, source)) else {
        return Error::input(message, general);
    };
    if reason.contains("duplicate") {
        return mistake(&place, message, "keep one of the two");
    }
    match slip_near(&place) {
        Some((place, fix)) => mistake(&place, message, fix),
        None => mistake(&place, message, general),
    }
}

/// A common slip on the line where the parser gave up, or on the one before, which it often blames on the next.
pub fn slip_near(place: &Span) -> Option<(Span, &'static str)> {
    static SLIPS: LazyLock<[(Regex, &str); 7]> = LazyLock::new(|| {
        [
            (r"^ *(\t)", "indent with spaces: YAML forbids tabs"),
            (r"(\u{a0})", NO_BREAK_SPACE),
            (r"^(```)", "remove the lines of backticks, which are Markdown's"),
            (r"^[ -]*([\w-]+:[^\s/]\S*)", "write `key: value`, with a space after the colon"),
            (r"^\w[\w-]* ?(=)", "write `key: value`, with a colon"),
            (r": +([>!*][=\d]\S*)", "put this value in quotes"),
            (r"\[[^\[\]]*\w(\[)", "brackets inside `[…]` start another list: put the item in quotes"),
        ]
        .map(|(pattern, fix)| (Regex::new(pattern).expect("a literal pattern"), fix))
    });
    let text = &place.source.text;
    let lines = text.split_inclusive('\n').take(place.line());
    let starts = lines.scan(0, |end, line| Some((std::mem::replace(end, *end + line.len()), line)));
    let code: Vec<_> = starts.filter(|(_, line)| !line.trim().is_empty() && !line.trim().starts_with('#')).collect();
    code.iter().rev().take(2).find_map(|(start, line)| {
        let (slip, fix) = SLIPS.iter().find_map(|(pattern, fix)| Some((pattern.captures(line)?.get(1)?, *fix)))?;
        Some((Span { source: place.source.clone(), range: start + slip.start()..start + slip.end() }, fix))
    })
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.value {
            Value::Empty => serializer.serialize_unit(),
            Value::Text(text) => serializer.serialize_str(text),
            Value::List(items) => serializer.collect_seq(items),
            Value::Map(entries) => serializer.collect_map(entries.iter().map(|entry| (&entry.key, &entry.node))),
        }
    }
}

enum Raw {
    Empty,
    Text(String),
    /// A number or a boolean, whose text is cut from the source so that `3.10` keeps its zero.
    Typed,
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! typed {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, _: $type) -> Result<Raw, E> {
            Ok(Raw::Typed)
        }
    )*};
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text, a list or a map")
    }

    typed!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Empty)
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Empty)
    }

    fn visit_str<E>(self, text: &str) -> Result<Raw, E> {
        Ok(Raw::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }
}
