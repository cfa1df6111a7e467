//! Helpers for the text of messages.

/// Text from elsewhere, without the escapes and control characters that a terminal would obey.
pub fn plain(text: &str) -> String {
    let stripped = anstream::adapter::strip_str(text).to_string();
    stripped.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}

/// JSON with `\u` for the unprintable characters that it allows as they are. A terminal obeys some, such as U+009B.
pub fn escaped_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                escaped += &format!("\\u{:04x}", u32::from(c));
            }
            _ => escaped.push(c),
        }
    }
    escaped
}

/// `a, b and c`, or with another last word.
pub fn listed(items: impl IntoIterator<Item = impl ToString>, last_word: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} {last_word} {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// `1 file`, `2 files`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The choice that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let allowed = (typed.len() / 3).clamp(1, 3);
    choices
        .into_iter()
        .filter(|choice| choice.len().abs_diff(typed.len()) <= allowed)
        .map(|choice| (strsim::osa_distance(&typed, &choice.to_lowercase()), choice))
        .filter(|(distance, _)| *distance <= allowed)
        .min()
        .map(|(_, choice)| choice)
}

/// The end of a program's output, which is where it says why it failed.
pub fn last_lines(output: &str) -> Vec<String> {
    const KEPT: usize = 20;
    let lines: Vec<_> = output.split(['\n', '\r']).map(str::trim_end).filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(KEPT)..].iter().map(|line| plain(line).chars().take(500).collect()).collect()
}

/// Enough of the end of a program's output for its last lines.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        const KEPT_BYTES: usize = 64 << 10;
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(KEPT_BYTES));
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
    }
}

/// The innermost error, which is the one that says what happened.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_never_reach_the_terminal() {
        assert_eq!(super::plain("a\x1b[2Jb\x1b]0;title\x07c\rd\u{9b}e\tf\n"), "abcde\tf\n");
    }
}
