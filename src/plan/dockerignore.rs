//! Reads `.dockerignore` files and matches paths exactly as Docker does.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::files;
use crate::model::{Error, LogError, Result, Span};

const MAX_BYTES: u64 = 1 << 20;
const WILDCARDS: [char; 5] = ['*', '?', '[', ']', '\\'];

/// The patterns of one ignore file, in order.
#[derive(Default)]
pub struct Dockerignore(Vec<IgnorePattern>);

struct IgnorePattern {
    /// The text before the first wildcard, or the whole pattern if `regex` is `None`.
    prefix: String,
    regex: Option<Regex>,
    /// Whether the pattern starts with `!`, and so re-includes what an earlier pattern excluded.
    is_exception: bool,
}

/// The result of matching one path, which the paths below it inherit.
#[derive(Clone, Default)]
pub struct IgnoreDecision {
    pub is_excluded: bool,
    /// The positions of the patterns that have matched the path or a folder above it.
    matched: Vec<usize>,
}

impl Dockerignore {
    pub fn of_recipe(recipe: &Path) -> Result<Self> {
        Self::of(files::folder_of(recipe), &[recipe.to_owned()])
    }

    /// Reads `RECIPE.dockerignore` for the first of `recipes` in `folder` that has one, or else the
    /// folder's `.dockerignore`.
    pub fn of(folder: &Path, recipes: &[PathBuf]) -> Result<Self> {
        let canonical = |path: &Path| path.canonicalize().ok_or_log("resolve the recipe's folder");
        let is_in_folder =
            |recipe: &&PathBuf| canonical(files::folder_of(recipe)) == canonical(folder);
        let recipe_ignore_files = recipes
            .iter()
            .filter(is_in_folder)
            .map(|recipe| recipe.with_added_extension("dockerignore"));
        let mut candidates = recipe_ignore_files.chain([folder.join(".dockerignore")]);
        let Some(path) = &candidates.find(|path| path.exists()) else {
            return Ok(Self::default());
        };

        let source = files::read_source(path, MAX_BYTES)?;
        let mut patterns = Vec::new();
        let mut line_offset = 0;
        for line in source.text.split('\n') {
            let span = Span {
                source: source.clone(),
                range: line_offset..line_offset + line.len(),
            };
            line_offset += line.len() + 1;
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let invalid_pattern_error = || {
                Error::input(
                    "this is not a valid pattern",
                    "correct the line, or remove it",
                )
                .with_span(span)
            };
            patterns.push(IgnorePattern::parse(line.trim()).ok_or_else(invalid_pattern_error)?);
        }
        Ok(Self(patterns))
    }

    /// Matches `path`, given the decision for its parent folder. The last matching pattern wins.
    pub fn decide(&self, path: &Path, parent_decision: &IgnoreDecision) -> IgnoreDecision {
        let path = with_forward_slashes(path);
        let mut decision = IgnoreDecision::default();
        for (position, pattern) in self.0.iter().enumerate() {
            // Docker tries a pattern only if a match would change the result. A pattern that is not
            // tried is not recorded in `matched`, so paths below do not inherit it.
            let would_change = pattern.is_exception == decision.is_excluded;
            if parent_decision.matched.binary_search(&position).is_ok()
                || (would_change && pattern.matches(&path))
            {
                decision.is_excluded = !pattern.is_exception;
                decision.matched.push(position);
            }
        }
        decision
    }

    /// Returns whether an exception could match inside an excluded folder, which must then be
    /// walked.
    pub fn may_include_below(&self, folder: &Path) -> bool {
        let folder = with_forward_slashes(folder) + "/";
        let mut exceptions = self.0.iter().filter(|pattern| pattern.is_exception);
        exceptions.any(|pattern| {
            pattern.prefix.starts_with(&folder)
                || (pattern.regex.is_some() && folder.starts_with(&pattern.prefix))
        })
    }
}

fn with_forward_slashes(path: &Path) -> String {
    path.to_string_lossy()
        .replace(std::path::MAIN_SEPARATOR, "/")
}

impl IgnorePattern {
    fn parse(line: &str) -> Option<Self> {
        let text = line.strip_prefix('!').unwrap_or(line).trim();
        let is_rooted = text.is_empty() || text.starts_with('/');
        let text = normalize(&with_forward_slashes(Path::new(text)));
        // Docker refuses `!` and `!/`.
        if line.starts_with('!') && is_rooted && text.is_empty() {
            return None;
        }
        let (prefix, regex) = match text.find(WILDCARDS) {
            Some(position) => (&text[..position], Some(Regex::new(&to_regex(&text)?).ok()?)),
            None => (text.as_str(), None),
        };
        Some(Self {
            prefix: prefix.into(),
            regex,
            is_exception: line.starts_with('!'),
        })
    }

    fn matches(&self, path: &str) -> bool {
        match &self.regex {
            Some(regex) => regex.is_match(path),
            None => path == self.prefix,
        }
    }
}

/// Removes empty components, `.`, leading and trailing slashes, and each `..` that follows a name.
fn normalize(pattern: &str) -> String {
    let mut names = Vec::new();
    for name in pattern.split('/') {
        match name {
            "" | "." => {}
            ".." if names.last().is_some_and(|last| *last != "..") => drop(names.pop()),
            ".." if pattern.starts_with('/') => {}
            _ => names.push(name),
        }
    }
    names.join("/")
}

/// Translates a pattern to a regular expression, such as `^(.*/)?[^/]*\.pem$` for `**/*.pem`.
/// Returns `None` if the pattern ends in a lone backslash.
fn to_regex(pattern: &str) -> Option<String> {
    // A leading `**` matches part of a name only if plain text follows, as in `**.pem`.
    if let Some(ending) = pattern
        .strip_prefix("**")
        .filter(|rest| !rest.starts_with('/') && !rest.contains(WILDCARDS))
    {
        return Some(format!("{}$", regex::escape(ending)));
    }
    let mut regex = String::from("^");
    let mut characters = pattern.chars().peekable();
    let mut is_in_class = false;
    while let Some(character) = characters.next() {
        match character {
            '*' if characters.next_if_eq(&'*').is_some() => {
                characters.next_if_eq(&'/');
                regex += if characters.peek().is_some() {
                    "(.*/)?"
                } else {
                    ".*"
                };
            }
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            '\\' => regex.extend(['\\', characters.next()?]),
            '[' if !is_in_class => {
                is_in_class = true;
                regex.push('[');
                regex.extend(characters.next_if_eq(&'^'));
            }
            ']' if is_in_class => {
                is_in_class = false;
                regex.push(']');
            }
            '-' => regex.push('-'),
            _ => regex += &regex::escape(&character.to_string()),
        }
    }
    Some(regex + "$")
}
