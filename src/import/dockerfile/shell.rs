//! A `RUN`'s script as a chain of commands, as far as that can be told without running it.

use super::parse::{first_word, split};
use super::words::{Reader, Variables, expand};

#[derive(Debug, PartialEq)]
pub struct Command<'a> {
    pub text: &'a str,
    /// What joins it to the next: ` && `, `; ` or a line's end.
    pub joint: &'static str,
    /// False for a pipeline, and for all that follows the first `if`, loop, group, `||` or here-document.
    pub is_simple: bool,
}

pub fn commands(script: &str) -> Vec<Command<'_>> {
    let (mut commands, mut rest) = (Vec::new(), script.trim());
    while !rest.is_empty() {
        let (command, after) = first(rest).unwrap_or((Command { text: rest, joint: "\n", is_simple: false }, ""));
        commands.extend(Some(command).filter(|command| !command.text.is_empty()));
        rest = after.trim_start();
    }
    commands
}

/// `None` where the grammar is more than a chain.
fn first(script: &str) -> Option<(Command<'_>, &str)> {
    let opens = ["if", "for", "while", "until", "case", "function", "{", "!", "[["];
    if opens.contains(&first_word(script.lines().next()?).0) {
        return None;
    }
    let (mut quote, mut depth, mut is_simple, mut before) = (None, 0, true, ' ');
    let mut chars = script.char_indices();
    while let Some((at, c)) = chars.next() {
        let rest = &script[at..];
        let ends = |joint, after| Some((Command { text: script[..at].trim_end(), joint, is_simple }, after));
        match (c, quote) {
            (_, Some(open)) if c == open => quote = None,
            ('\\', _) if quote != Some('\'') => drop(chars.next()),
            // Quotes start afresh inside a substitution, which this scan does not follow.
            ('(', Some('"')) if before == '$' && rest.split(')').next()?.contains('"') => return None,
            (_, Some(_)) => {}
            ('\'', _) if before == '$' => return None,
            ('"' | '\'' | '`', _) => quote = Some(c),
            ('(', _) if depth == 0 && before != '$' => return None,
            ('(', _) => depth += 1,
            (')', _) if depth > 0 => depth -= 1,
            _ if depth > 0 => {}
            _ if rest.starts_with("||") || rest.starts_with("<<") => return None,
            ('&', _) if rest.starts_with("&&") => return ends(" && ", &rest[2..]),
            ('&', _) if !"<>".contains(before) && !rest.starts_with("&>") => return None,
            ('|', _) => is_simple = false,
            (';' | '\n', _) if !is_simple && has_more_grammar(&script[..at]) => return None,
            (';', _) => return ends("; ", &rest[1..]),
            ('\n', _) => return ends("\n", rest),
            ('#', _) if before.is_whitespace() => return ends("\n", rest.split_once('\n').map_or("", |it| it.1)),
            _ => {}
        }
        before = c;
    }
    Some((Command { text: script, joint: "\n", is_simple }, ""))
}

/// Whether a pipeline goes on into a loop, a group or the next line.
fn has_more_grammar(pipeline: &str) -> bool {
    crate::model::pattern!(r"\|\s*(\z|(if|for|while|until|case)\s|\{)").is_in(pipeline)
}

impl Command<'_> {
    /// What the shell would pass to it, if the Dockerfile's own variables settle that.
    pub fn words(&self, variables: &Variables) -> Option<Vec<String>> {
        const MAX_WORDS: usize = 2000;
        let mut words = Vec::new();
        let text = self.text.replace("\\\n", "");
        for word in split(Some(&text).filter(|_| self.is_simple)?, '\\') {
            let expanded = expand(word, variables, Reader::Shell).ok()?;
            if words.len() > MAX_WORDS {
                return None;
            }
            match word.contains(['"', '\'']) {
                true => words.push(expanded),
                false => words.extend(expanded.split_whitespace().map(String::from)),
            }
        }
        Some(words)
    }
}

/// One word of a shell's line.
pub fn quoted(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+=:%@,".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn line_of(words: &[String]) -> String {
    words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
}
