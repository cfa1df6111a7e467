//! Expands the quotes and variables in one word of a Dockerfile, as Docker does or as a shell does.

use std::collections::BTreeMap;

use regex::{NoExpand, Regex};

/// The limit on an expanded word. Without it, a value could double at each `ENV`.
const MAX_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 16;

/// The values of variables, by name.
pub type DockerfileVariables = BTreeMap<String, String>;

/// The rules by which a word is expanded.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpansionMode {
    /// Docker's rules, with this escape character. An unset variable is empty.
    Docker(char),
    /// A shell's rules. Anything that cannot be known without running the shell is an error.
    Shell,
    /// The rules for a here-document's body, in which quotes are ordinary text.
    Heredoc,
}

/// A result whose error is the text to show after a line number.
type ExpansionResult<T> = Result<T, &'static str>;

/// Returns `word` with its quotes removed and its variables replaced.
pub fn expand(
    word: &str,
    variables: &DockerfileVariables,
    mode: ExpansionMode,
) -> ExpansionResult<String> {
    Expansion {
        rest: word,
        variables,
        mode,
        depth: 0,
    }
    .read_until(None)
}

/// The state of expanding one word. `rest` is the unread text, and `depth` counts the open quotes
/// and braces.
struct Expansion<'a> {
    rest: &'a str,
    variables: &'a DockerfileVariables,
    mode: ExpansionMode,
    depth: usize,
}

impl Expansion<'_> {
    fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    /// Consumes `start` if the remaining text begins with it, and returns whether it did.
    fn skip_prefix(&mut self, start: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(start) else {
            return false;
        };
        self.rest = rest;
        true
    }

    /// Expands the text up to the character `end`, or up to the end of the word.
    fn read_until(&mut self, end: Option<char>) -> ExpansionResult<String> {
        let escape = if let ExpansionMode::Docker(escape) = self.mode {
            escape
        } else {
            '\\'
        };
        let has_quotes = self.mode != ExpansionMode::Heredoc;
        let mut text = String::new();
        loop {
            match self.next() {
                next if next == end => return Ok(text),
                None => return Err("a quote or a `${` is never closed"),
                Some(c) if c == escape => {
                    let is_special =
                        |next: char| next == '$' || next == escape || (next == '"' && has_quotes);
                    let escapes_any_character = has_quotes && end != Some('"');
                    if self
                        .rest
                        .starts_with(|next| escapes_any_character || is_special(next))
                    {
                        text.extend(self.next());
                    } else {
                        text.push(c);
                    }
                }
                Some('"') if has_quotes => text += &self.read_nested('"')?,
                Some('\'') if has_quotes && end != Some('"') => {
                    let (quoted, rest) = self
                        .rest
                        .split_once('\'')
                        .ok_or("a quote is never closed")?;
                    text += quoted;
                    self.rest = rest;
                }
                Some('`') if self.mode == ExpansionMode::Shell => {
                    return Err("it runs a command");
                }
                Some('$') => text += &self.read_variable()?,
                Some(c) => text.push(c),
            }
            if text.len() > MAX_BYTES {
                return Err("a value is longer than 64 KiB");
            }
        }
    }

    fn read_nested(&mut self, end: char) -> ExpansionResult<String> {
        if self.depth == MAX_DEPTH {
            return Err("quotes and variables nest more than 16 deep");
        }
        self.depth += 1;
        let text = self.read_until(Some(end));
        self.depth -= 1;
        text
    }

    /// Expands the variable reference that follows a `$`.
    fn read_variable(&mut self) -> ExpansionResult<String> {
        let is_braced = self.skip_prefix("{");
        let length = self
            .rest
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(self.rest.len());
        let (name, rest) = self.rest.split_at(length);
        self.rest = rest;
        let value = self.variables.get(name).map(String::as_str);
        if self.mode == ExpansionMode::Shell && value.is_none() {
            return Err("only a shell knows this variable");
        }
        if !is_braced && name.is_empty() {
            return Ok("$".into());
        }
        if !is_braced || self.skip_prefix("}") {
            return Ok(value.unwrap_or_default().into());
        }

        let operators = [
            ":-", ":+", ":?", "-", "+", "?", "##", "#", "%%", "%", "//", "/",
        ];
        let operator = operators
            .into_iter()
            .find(|operator| self.skip_prefix(operator))
            .ok_or("Docker has no such form of `${…}`")?;
        let word = self.read_nested('}')?;
        // With a colon, as in `${NAME:-word}`, an empty value counts as unset.
        let value_if_set = value.filter(|value| !operator.starts_with(':') || !value.is_empty());
        match operator.trim_start_matches(':') {
            "-" => Ok(value_if_set.map_or(word, String::from)),
            "+" => Ok(value_if_set.map(|_| word).unwrap_or_default()),
            "?" => value_if_set
                .map(String::from)
                .ok_or("a variable that is required has no value"),
            _ => apply_pattern(value.unwrap_or_default(), operator, &word),
        }
    }
}

/// Applies `${NAME#prefix}`, `${NAME%suffix}` or `${NAME/old/new}`. A doubled operator takes the
/// longest match, or replaces every match.
fn apply_pattern(value: &str, operator: &str, word: &str) -> ExpansionResult<String> {
    const MAX_PATTERN_BYTES: usize = 256;
    if word.len() > MAX_PATTERN_BYTES {
        return Err("a pattern is longer than 256 bytes");
    }
    let (glob, new) = match word.split_once('/') {
        Some(glob_and_new) if operator.starts_with('/') => glob_and_new,
        _ => (word, ""),
    };
    let wildcard = if operator == "#" { ".*?" } else { ".*" };
    let pattern_source = regex::escape(glob)
        .replace(r"\*", wildcard)
        .replace(r"\?", ".");
    let compile = |source: String| {
        Regex::new(&format!("(?s){source}")).map_err(|_| "a pattern is too complex")
    };
    Ok(match operator {
        "#" | "##" => compile(format!("^{pattern_source}"))?.replace(value, ""),
        "%" => compile(format!("^(.*){pattern_source}$"))?.replace(value, "$1"),
        "%%" => compile(format!("{pattern_source}$"))?.replace(value, ""),
        "/" => compile(pattern_source)?.replace(value, NoExpand(new)),
        _ => compile(pattern_source)?.replace_all(value, NoExpand(new)),
    }
    .into_owned())
}
