//! Formats Dockerfile instructions. All quoting and line continuation is here, so that text from a
//! recipe is never interpreted as syntax.

use crate::recipe::{EnvSegment, EnvValue};

/// Returns a `RUN` that joins cudabox's own commands with `&&`. A newline in a command becomes a
/// line continuation.
pub fn run(flags: Option<&str>, commands: &[String]) -> String {
    let commands: Vec<_> = commands
        .iter()
        .map(|command| command.replace('\n', " \\\n      "))
        .collect();
    format!(
        "RUN {}{}",
        flags
            .map(|flags| format!("{flags} \\\n    "))
            .unwrap_or_default(),
        commands.join(" \\\n && ")
    )
}

/// Returns whether the Dockerfile parser would pass a script to the shell unchanged. It would not
/// if the script looks like JSON or a flag, ends in a backslash, or has a heredoc or several lines.
pub fn is_plain_script(script: &str) -> bool {
    !script.starts_with(['[', '-'])
        && !script.ends_with('\\')
        && !script.contains("<<")
        && !script.contains(char::is_control)
}

/// Returns a `RUN` for a user's script. A plain script uses the shell form. Any other uses the JSON
/// form with `sh -e`, so that a failure on any line stops the build. `options` must be empty or end
/// with a space.
pub fn run_script(options: &str, script: &str) -> String {
    if is_plain_script(script) {
        format!("RUN {options}{script}")
    } else {
        format!("RUN {options}[\"/bin/sh\", \"-ec\", {}]", json(script))
    }
}

pub fn copy(from: &str, to: &str) -> String {
    copy_with("", from, to)
}

/// Returns a `COPY` with options. `options` must be empty or end with a space.
pub fn copy_with(options: &str, from: &str, to: &str) -> String {
    if is_plain_path(from) && is_plain_path(to) {
        return format!("COPY {options}{from} {to}");
    }
    // Docker expands variables and quotes in a path even after it has read the JSON.
    format!(
        "COPY {options}{}",
        list(&[from, to].map(|path| escaped(path, "\\\"'$")))
    )
}

pub fn workdir(folder: &str) -> String {
    if is_plain_path(folder) {
        format!("WORKDIR {folder}")
    } else {
        format!("WORKDIR \"{}\"", escaped(folder, "\\\"$"))
    }
}

fn is_plain_path(path: &str) -> bool {
    path.chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-+*".contains(c))
}

/// Returns the JSON form of an instruction's arguments, which no shell interprets.
pub fn list(words: &[String]) -> String {
    format!(
        "[{}]",
        words
            .iter()
            .map(|word| json(word))
            .collect::<Vec<_>>()
            .join(", ")
    )
}

pub fn env(variables: &[(String, EnvValue)]) -> String {
    pairs("ENV", variables)
}

/// Returns an `ENV` or `LABEL` instruction.
pub fn pairs(instruction: &str, variables: &[(String, EnvValue)]) -> String {
    let render = |segment: &EnvSegment| match segment {
        EnvSegment::Text(text) => escaped(text, "\\\"$"),
        EnvSegment::Variable(name) => format!("${{{name}}}"),
    };
    let lines: Vec<_> = variables
        .iter()
        .map(|(name, value)| {
            format!(
                "{name}=\"{}\"",
                value.0.iter().map(render).collect::<String>()
            )
        })
        .collect();
    format!("{instruction} {}", lines.join(" \\\n    "))
}

/// Quotes text as one shell word, unless it needs no quotes.
pub fn shell_quote(text: &str) -> String {
    if !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "/._-+=:~%@,".contains(c))
        && !text.starts_with('~')
    {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Quotes a value as one shell word in which references to variables still expand.
pub fn value(value: &EnvValue) -> String {
    let render = |segment: &EnvSegment| match segment {
        EnvSegment::Text(text) if text.is_empty() => String::new(),
        EnvSegment::Text(text) => shell_quote(text),
        EnvSegment::Variable(name) => format!("\"${{{name}}}\""),
    };
    value.0.iter().map(render).collect()
}

/// Puts a backslash before each character of `text` that is in `special`.
fn escaped(text: &str, special: &str) -> String {
    let mut result = String::new();
    for character in text.chars() {
        if special.contains(character) {
            result.push('\\');
        }
        result.push(character);
    }
    result
}

fn json(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
