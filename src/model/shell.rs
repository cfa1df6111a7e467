//! Loads shell commands from `.sh` files. The commands are kept there, and not in Rust strings, so
//! that the shellcheck linter can check them.
//!
//! Such a file defines functions, and is never run. [`shell!`] takes the body of one function and
//! replaces each `@name@` in it with a value:
//!
//! ```text
//! # The comment above a function says what it is for.
//! link_libraries() {
//!     for file in @prefix@*.so.*; do ln -sf "${file##*/}" "${file%%.so.*}.so"; done
//! }
//! ```
//!
//! Values are inserted as they are, so the caller quotes any text that came from a user.

use std::fmt::Display;

const INDENT: &str = "    ";

/// Expands a function of a script file, as in
/// `shell!("toolkit.sh", link_libraries, prefix = path)`.
///
/// The file's path is relative to the calling file. It is a compile error if the function does not
/// exist, or if the arguments are not exactly its placeholders.
macro_rules! shell {
    ($file:literal, $function:ident $(, $name:ident = $value:expr)* $(,)?) => {{
        const BODY: &str = $crate::model::shell::function_body(
            include_str!($file),
            concat!("\n", stringify!($function), "() {\n"),
            &[$(concat!("@", stringify!($name), "@")),*],
        );
        $crate::model::shell::ShellCode::new(BODY, &[$((stringify!($name), &$value)),*])
    }};
}
pub(crate) use shell;

/// The commands of a shell function, with its placeholders replaced.
pub struct ShellCode(Vec<String>);

impl ShellCode {
    /// Splits `body` into commands, and replaces each `@name@` with its entry in `values`.
    pub fn new(body: &str, values: &[(&str, &dyn Display)]) -> Self {
        let mut commands: Vec<String> = Vec::new();
        let mut continues_previous_line = false;
        for line in body
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
        {
            let line = line.strip_prefix(INDENT).unwrap_or(line);
            let (line, ends_with_backslash) = match line.strip_suffix(" \\") {
                Some(start) => (start, true),
                None => (line, false),
            };
            match commands.last_mut() {
                Some(command) if continues_previous_line => {
                    command.push('\n');
                    command.push_str(&substitute(
                        line.strip_prefix(INDENT).unwrap_or(line),
                        values,
                    ));
                }
                _ => commands.push(substitute(line, values)),
            }
            continues_previous_line = ends_with_backslash;
        }
        Self(commands)
    }

    /// Returns the commands, one for each line of the function, without comment lines.
    ///
    /// Lines that were continued with a backslash form one command. The backslash is removed and
    /// the newline stays, so the lines `cp a \` and `b` become `"cp a\nb"`. The Dockerfile writer
    /// puts the backslash back before each such newline.
    pub fn commands(self) -> Vec<String> {
        self.0
    }

    /// Returns the commands with newlines between them.
    ///
    /// This does not restore continuation backslashes. If the function has a continued line, do not
    /// pass the result straight to a shell, which would end the command at that newline.
    pub fn text(self) -> String {
        self.0.join("\n")
    }
}

/// Replaces placeholders in one pass, so that a value is never searched for further placeholders.
fn substitute(mut line: &str, values: &[(&str, &dyn Display)]) -> String {
    let mut result = String::new();
    while let Some((before, after)) = line.split_once('@') {
        result.push_str(before);
        let placeholder = values
            .iter()
            .find_map(|(name, value)| Some((value, after.strip_prefix(name)?.strip_prefix('@')?)));
        match placeholder {
            Some((value, rest)) => {
                result.push_str(&value.to_string());
                line = rest;
            }
            None => {
                result.push('@');
                line = after;
            }
        }
    }
    result + line
}

/// Finds a function's body at compile time, and checks that the body has exactly these
/// placeholders. `header` is the opening line, such as `"\nlink_libraries() {\n"`.
pub const fn function_body<'a>(script: &'a str, header: &str, placeholders: &[&str]) -> &'a str {
    let start = find(script, header).expect("the script has no such function");
    let rest = script.split_at(start + header.len()).1;
    let body = rest
        .split_at(find(rest, "\n}\n").expect("the function does not end"))
        .0;

    let mut placeholders_with_argument = 0;
    let mut index = 0;
    while index < placeholders.len() {
        let uses = count(body, placeholders[index]);
        assert!(uses > 0, "the function does not use one of the arguments");
        placeholders_with_argument += uses;
        index += 1;
    }
    assert!(
        placeholders_with_argument == count_placeholders(body),
        "the function has a placeholder with no argument"
    );
    body
}

const fn find(text: &str, needle: &str) -> Option<usize> {
    let text = text.as_bytes();
    let needle = needle.as_bytes();
    let mut start = 0;
    while start + needle.len() <= text.len() {
        let mut matched = 0;
        while matched < needle.len() && text[start + matched] == needle[matched] {
            matched += 1;
        }
        if matched == needle.len() {
            return Some(start);
        }
        start += 1;
    }
    None
}

const fn count(mut text: &str, needle: &str) -> usize {
    let mut total = 0;
    while let Some(start) = find(text, needle) {
        text = text.split_at(start + needle.len()).1;
        total += 1;
    }
    total
}

/// Counts the occurrences of `@name@`, where a name is lowercase letters, digits and underscores.
const fn count_placeholders(text: &str) -> usize {
    let text = text.as_bytes();
    let mut total = 0;
    // `None` outside a possible placeholder. `Some(n)` after an opening `@` and `n` characters of a
    // name.
    let mut name_length = None;
    let mut index = 0;
    while index < text.len() {
        name_length = match (text[index], name_length) {
            (b'@', Some(1..)) => {
                total += 1;
                None
            }
            (b'@', _) => Some(0),
            (b'a'..=b'z' | b'0'..=b'9' | b'_', Some(length)) => Some(length + 1),
            _ => None,
        };
        index += 1;
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRIPT: &str = "#!/bin/sh\n\nfirst() {\n    true\n}\n\nsecond() {\n    # Why.\n    cp \
                          @from@@suffix@ \"$@\" \\\n        @from@\n    sync\n}\n";

    fn second(placeholders: &[&str]) -> &'static str {
        function_body(SCRIPT, "\nsecond() {\n", placeholders)
    }

    #[test]
    fn continued_lines_form_one_command_and_placeholders_inside_values_are_not_expanded() {
        let code = ShellCode::new(
            second(&["@from@", "@suffix@"]),
            &[("from", &"@suffix@"), ("suffix", &1)],
        );
        assert_eq!(code.commands(), ["cp @suffix@1 \"$@\"\n@suffix@", "sync"]);
    }

    #[test]
    #[should_panic(expected = "a placeholder with no argument")]
    fn a_missing_argument_is_refused() {
        second(&["@from@"]);
    }

    #[test]
    #[should_panic(expected = "does not use one of the arguments")]
    fn an_unused_argument_is_refused() {
        second(&["@from@", "@suffix@", "@to@"]);
    }
}
