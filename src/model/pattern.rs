//! Regular expressions over pasted text.

use regex::Regex;

pub struct Pattern(Regex);

/// `^` and `$` match at each line. `<version>` captures dotted numbers, and `<is>` is what stands between a label
/// and its value: a colon, a table's bar, a space, or the blank line under an issue form's heading.
pub fn compile(source: &str) -> Pattern {
    let source = source
        .replace("<version>", r"v?(\d+\.\d+(?:\.\d+)*)")
        .replace("<is>", r"(?:[ \t]*(?:[:|]|==?)[ \t]*|[ \t]*:?[ \t]*\n\s*|[ \t]+(?:is )?)")
        // Unicode's classes are many times slower to compile and to run.
        .replace(r"\b", r"(?-u:\b)")
        .replace(r"\d", "[0-9]")
        .replace(r"\w", "[0-9A-Za-z_]");
    Pattern(Regex::new(&format!("(?m){source}")).expect("patterns are literals"))
}

/// A [`Pattern`] that is compiled when first used.
macro_rules! pattern {
    ($($source:literal),+ $(,)?) => {{
        static COMPILED: std::sync::LazyLock<$crate::model::Pattern> =
            std::sync::LazyLock::new(|| $crate::model::compile(&[$(concat!("(?:", $source, ")")),+].join("|")));
        &*COMPILED
    }};
}
pub(crate) use pattern;

impl Pattern {
    pub fn is_in(&self, text: &str) -> bool {
        self.0.is_match(text)
    }

    /// For each match, the groups that took part in it.
    pub fn groups<'a>(&self, text: &'a str) -> impl Iterator<Item = Vec<&'a str>> {
        self.0.captures_iter(text).map(|found| found.iter().skip(1).flatten().map(|it| it.as_str().trim()).collect())
    }

    /// The first group of each match.
    pub fn values<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        self.groups(text).filter_map(|groups| groups.first().copied())
    }

    pub fn value<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.values(text).next()
    }

    /// The first few lines that match, each cut down to what surrounds its match.
    pub fn lines(&self, text: &str) -> Vec<String> {
        const MOST: usize = 3;
        const AROUND: usize = 100;
        let mut lines = Vec::new();
        for found in self.0.find_iter(text).take(MOST * 4) {
            let start = text[..found.start()].rfind('\n').map_or(0, |at| at + 1);
            let end = text[found.end()..].find('\n').map_or(text.len(), |at| found.end() + at);
            let from = text.floor_char_boundary(found.start().saturating_sub(AROUND)).max(start);
            let to = text.floor_char_boundary(found.end().min(found.start() + 3 * AROUND) + AROUND).min(end);
            let dots = |cut| if cut { "..." } else { "" };
            let words: Vec<_> = text[from..to].split_whitespace().collect();
            let line = format!("{}{}{}", dots(from > start), words.join(" "), dots(to < end));
            let same_line = lines.last().is_some_and(|(at, _)| *at == start);
            if !same_line && lines.iter().all(|(_, known)| *known != line) {
                lines.push((start, line));
            }
        }
        lines.into_iter().take(MOST).map(|(_, line)| line).collect()
    }
}
