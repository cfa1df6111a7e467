//! Dockerfile instructions. All quoting and line continuation is here, so users' text stays text.

use crate::recipe::{EnvValue, Piece};

/// Commands of cudabox's own, in which a new line continues the command.
pub fn run(flags: Option<&str>, commands: &[String]) -> String {
    let commands: Vec<_> = commands.iter().map(|command| command.replace('\n', " \\\n      ")).collect();
    format!("RUN {}{}", flags.map(|flags| format!("{flags} \\\n    ")).unwrap_or_default(), commands.join(" \\\n && "))
}

/// Whether the Dockerfile's parser would leave a script alone. Any other runs with `-e`, so that no line fails unseen.
pub fn is_plain_script(script: &str) -> bool {
    !script.starts_with(['[', '-'])
        && !script.ends_with('\\')
        && !script.contains("<<")
        && !script.contains(char::is_control)
}

/// A user's script: as they wrote it if it is plain, else as JSON.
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

/// `options` are empty or end with a space.
pub fn copy_with(options: &str, from: &str, to: &str) -> String {
    if is_plain_path(from) && is_plain_path(to) {
        return format!("COPY {options}{from} {to}");
    }
    // Docker expands variables and quotes in a path even after it has read the JSON.
    format!("COPY {options}{}", list(&[from, to].map(|path| escaped(path, "\\\"'$"))))
}

pub fn workdir(folder: &str) -> String {
    if is_plain_path(folder) {
        format!("WORKDIR {folder}")
    } else {
        format!("WORKDIR \"{}\"", escaped(folder, "\\\"$"))
    }
}

fn is_plain_path(path: &str) -> bool {
    path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+*".contains(c))
}

/// Words that no shell reads.
pub fn list(words: &[String]) -> String {
    format!("[{}]", words.iter().map(|word| json(word)).collect::<Vec<_>>().join(", "))
}

pub fn env(variables: &[(String, EnvValue)]) -> String {
    pairs("ENV", variables)
}

/// `ENV` or `LABEL`.
pub fn pairs(instruction: &str, variables: &[(String, EnvValue)]) -> String {
    let piece = |piece: &Piece| match piece {
        Piece::Text(text) => escaped(text, "\\\"$"),
        Piece::Variable(name) => format!("${{{name}}}"),
    };
    let lines: Vec<_> = variables
        .iter()
        .map(|(name, value)| format!("{name}=\"{}\"", value.0.iter().map(piece).collect::<String>()))
        .collect();
    format!("{instruction} {}", lines.join(" \\\n    "))
}

/// One word of a shell line.
pub fn word(text: &str) -> String {
    if !text.is_empty()
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+=:~%@,".contains(c))
        && !text.starts_with('~')
    {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// One word of a shell line, in which the image's variables expand.
pub fn value(value: &EnvValue) -> String {
    let piece = |piece: &Piece| match piece {
        Piece::Text(text) if text.is_empty() => String::new(),
        Piece::Text(text) => word(text),
        Piece::Variable(name) => format!("\"${{{name}}}\""),
    };
    value.0.iter().map(piece).collect()
}

fn escaped(text: &str, special: &str) -> String {
    text.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
}

fn json(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
