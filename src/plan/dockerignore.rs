//! `.dockerignore`, with the meaning that Docker gives each pattern.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::files;
use crate::model::{Error, Result, Span};

const MAX_BYTES: u64 = 1 << 20;
const WILDCARDS: [char; 5] = ['*', '?', '[', ']', '\\'];

#[derive(Default)]
pub struct Dockerignore(Vec<Pattern>);

struct Pattern {
    /// The text before the first wildcard, which is all of it if there is no `regex`.
    prefix: String,
    regex: Option<Regex>,
    /// It starts with `!`, and brings back what an earlier pattern has excluded.
    is_exception: bool,
}

/// What the patterns say of one path, which everything below that path inherits.
#[derive(Clone, Default)]
pub struct Decision {
    pub is_excluded: bool,
    /// The positions of the patterns that have matched the path or a folder above it.
    matched: Vec<usize>,
}

impl Dockerignore {
    pub fn of_recipe(recipe: &Path) -> Result<Self> {
        Self::of(files::folder_of(recipe), &[recipe.to_owned()])
    }

    /// Reads `RECIPE.dockerignore` of the first of `recipes` in `folder` that has one, else the folder's `.dockerignore`.
    pub fn of(folder: &Path, recipes: &[PathBuf]) -> Result<Self> {
        let is_here = |recipe: &&PathBuf| files::folder_of(recipe).canonicalize().ok() == folder.canonicalize().ok();
        let own = recipes.iter().filter(is_here).map(|recipe| recipe.with_added_extension("dockerignore"));
        let mut candidates = own.chain([folder.join(".dockerignore")]);
        let Some(path) = &candidates.find(|path| path.exists()) else { return Ok(Self::default()) };
        let source = files::read_source(path, MAX_BYTES)?;
        let mut patterns = Vec::new();
        let mut start = 0;
        for line in source.text.split('\n') {
            let place = Span { source: source.clone(), range: start..start + line.len() };
            start += line.len() + 1;
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let invalid = || Error::input("this is not a valid pattern", "correct the line, or remove it").at(place);
            patterns.push(Pattern::parse(line.trim()).ok_or_else(invalid)?);
        }
        Ok(Self(patterns))
    }

    /// Decides on `path`, given the decision on the folder that holds it. The last pattern that matches wins.
    pub fn decide(&self, path: &Path, folder: &Decision) -> Decision {
        let path = slashed(path);
        let mut decision = Decision::default();
        for (position, pattern) in self.0.iter().enumerate() {
            // Docker tries a pattern only where it would change the answer, which also limits what is inherited.
            let would_change = pattern.is_exception == decision.is_excluded;
            if folder.matched.binary_search(&position).is_ok() || (would_change && pattern.matches(&path)) {
                decision.is_excluded = !pattern.is_exception;
                decision.matched.push(position);
            }
        }
        decision
    }

    /// Whether an exception could match something in an excluded folder, which must then be read after all.
    pub fn may_include_below(&self, folder: &Path) -> bool {
        let folder = slashed(folder) + "/";
        let mut exceptions = self.0.iter().filter(|pattern| pattern.is_exception);
        exceptions.any(|it| it.prefix.starts_with(&folder) || (it.regex.is_some() && folder.starts_with(&it.prefix)))
    }
}

fn slashed(path: &Path) -> String {
    path.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")
}

impl Pattern {
    fn parse(line: &str) -> Option<Self> {
        let text = line.strip_prefix('!').unwrap_or(line).trim();
        let is_from_top = text.is_empty() || text.starts_with('/');
        let text = cleaned(&slashed(Path::new(text)));
        // Docker refuses `!` and `!/`.
        if line.starts_with('!') && is_from_top && text.is_empty() {
            return None;
        }
        let (prefix, regex) = match text.find(WILDCARDS) {
            Some(position) => (&text[..position], Some(Regex::new(&to_regex(&text)?).ok()?)),
            None => (text.as_str(), None),
        };
        Some(Self { prefix: prefix.into(), regex, is_exception: line.starts_with('!') })
    }

    fn matches(&self, path: &str) -> bool {
        match &self.regex {
            Some(regex) => regex.is_match(path),
            None => path == self.prefix,
        }
    }
}

/// The pattern without empty names, `.`, a slash at either end, or a `..` that follows a name.
fn cleaned(pattern: &str) -> String {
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

fn to_regex(pattern: &str) -> Option<String> {
    // Only before plain text does a leading `**` match part of a name, as in `**.pem`.
    if let Some(ending) = pattern.strip_prefix("**").filter(|it| !it.starts_with('/') && !it.contains(WILDCARDS)) {
        return Some(format!("{}$", regex::escape(ending)));
    }
    let mut regex = String::from("^");
    let mut characters = pattern.chars().peekable();
    let mut is_in_class = false;
    while let Some(character) = characters.next() {
        match character {
            '*' if characters.next_if_eq(&'*').is_some() => {
                characters.next_if_eq(&'/');
                regex += if characters.peek().is_some() { "(.*/)?" } else { ".*" };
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
