//! Quotes and variables in a word, as Docker reads them and as a shell does.

use std::collections::BTreeMap;

use regex::{NoExpand, Regex};

/// Values can double at each `ENV`.
const MAX_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 16;

pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    /// With its escape character. A variable that is not set is empty.
    Docker(char),
    /// What only running it could tell is refused.
    Shell,
    /// The body of a here-document, in which quotes are text.
    Heredoc,
}

/// Why not, in words that follow a line's number.
type Read<T> = Result<T, &'static str>;

pub fn expand(word: &str, variables: &Variables, reader: Reader) -> Read<String> {
    Expansion { rest: word, variables, reader, depth: 0 }.until(None)
}

struct Expansion<'a> {
    rest: &'a str,
    variables: &'a Variables,
    reader: Reader,
    depth: usize,
}

impl Expansion<'_> {
    fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    fn takes(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, end: Option<char>) -> Read<String> {
        let escape = if let Reader::Docker(escape) = self.reader { escape } else { '\\' };
        let has_quotes = self.reader != Reader::Heredoc;
        let mut text = String::new();
        loop {
            match self.next() {
                next if next == end => return Ok(text),
                None => return Err("a quote or a `${` is never closed"),
                Some(c) if c == escape => {
                    let is_special = |next: char| next == '$' || next == escape || (next == '"' && has_quotes);
                    let takes_any = has_quotes && end != Some('"');
                    match self.rest.starts_with(|next| takes_any || is_special(next)) {
                        true => text.extend(self.next()),
                        false => text.push(c),
                    }
                }
                Some('"') if has_quotes => text += &self.within('"')?,
                Some('\'') if has_quotes && end != Some('"') => {
                    let (quoted, rest) = self.rest.split_once('\'').ok_or("a quote is never closed")?;
                    text += quoted;
                    self.rest = rest;
                }
                Some('`') if self.reader == Reader::Shell => return Err("it runs a command"),
                Some('$') => text += &self.variable()?,
                Some(c) => text.push(c),
            }
            if text.len() > MAX_BYTES {
                return Err("a value is longer than 64 KiB");
            }
        }
    }

    fn within(&mut self, end: char) -> Read<String> {
        if self.depth == MAX_DEPTH {
            return Err("quotes and variables nest more than 16 deep");
        }
        self.depth += 1;
        let text = self.until(Some(end));
        self.depth -= 1;
        text
    }

    fn variable(&mut self) -> Read<String> {
        let is_braced = self.takes("{");
        let length = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(self.rest.len());
        let (name, rest) = self.rest.split_at(length);
        self.rest = rest;
        let value = self.variables.get(name).map(String::as_str);
        match () {
            _ if self.reader == Reader::Shell && value.is_none() => return Err("only a shell knows this variable"),
            _ if !is_braced && name.is_empty() => return Ok("$".into()),
            _ if !is_braced || self.takes("}") => return Ok(value.unwrap_or_default().into()),
            _ => {}
        }
        let operators = [":-", ":+", ":?", "-", "+", "?", "##", "#", "%%", "%", "//", "/"];
        let operator = operators.into_iter().find(|it| self.takes(it)).ok_or("Docker has no such form of `${…}`")?;
        let word = self.within('}')?;
        let set = value.filter(|value| !operator.starts_with(':') || !value.is_empty());
        match operator.trim_start_matches(':') {
            "-" => Ok(set.map_or(word, String::from)),
            "+" => Ok(set.map(|_| word).unwrap_or_default()),
            "?" => set.map(String::from).ok_or("a variable that is required has no value"),
            _ => edited(value.unwrap_or_default(), operator, &word),
        }
    }
}

/// `${NAME#start}`, `${NAME%end}` and `${NAME/old/new}`. A doubled sign takes the longest match, or every match.
fn edited(value: &str, operator: &str, word: &str) -> Read<String> {
    const MAX_PATTERN_BYTES: usize = 256;
    if word.len() > MAX_PATTERN_BYTES {
        return Err("a pattern is longer than 256 bytes");
    }
    let (glob, new) = word.split_once('/').filter(|_| operator.starts_with('/')).unwrap_or((word, ""));
    let any = if operator == "#" { ".*?" } else { ".*" };
    let old = regex::escape(glob).replace(r"\*", any).replace(r"\?", ".");
    let form = |source: String| Regex::new(&format!("(?s){source}")).map_err(|_| "a pattern is too involved");
    Ok(match operator {
        "#" | "##" => form(format!("^{old}"))?.replace(value, ""),
        "%" => form(format!("^(.*){old}$"))?.replace(value, "$1"),
        "%%" => form(format!("{old}$"))?.replace(value, ""),
        "/" => form(old)?.replace(value, NoExpand(new)),
        _ => form(old)?.replace_all(value, NoExpand(new)),
    }
    .into_owned())
}
