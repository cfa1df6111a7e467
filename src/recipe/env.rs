//! The value of a variable: text, in which `$NAME` and `${NAME}` are the image's own variables.

use std::collections::HashMap;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Piece {
    Text(String),
    Variable(String),
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct EnvValue(pub Vec<Piece>);

impl EnvValue {
    pub fn text(text: impl Into<String>) -> Self {
        Self(vec![Piece::Text(text.into())])
    }

    /// `folder:$PATH`.
    pub fn ahead_of_path(folder: &str) -> Self {
        Self(vec![Piece::Text(format!("{folder}:")), Piece::Variable("PATH".into())])
    }

    /// Its length with the variables of `lengths` put in. A mention counts too, or empty ones could double for free.
    pub fn expanded_length(&self, lengths: &HashMap<&str, usize>) -> usize {
        let length = |piece: &Piece| match piece {
            Piece::Text(text) => text.len(),
            Piece::Variable(name) => "${}".len() + name.len() + lengths.get(name.as_str()).unwrap_or(&0),
        };
        self.0.iter().map(length).sum()
    }
}

/// As a recipe would spell it.
impl std::fmt::Display for EnvValue {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.iter().try_for_each(|piece| match piece {
            Piece::Text(text) => f.write_str(&text.replace('$', "$$")),
            Piece::Variable(name) => write!(f, "${{{name}}}"),
        })
    }
}

/// The variable name that `text` starts with, which may be empty.
pub fn leading_name(text: &str) -> &str {
    let in_name = |(at, c): &(usize, char)| c.is_ascii_alphabetic() || *c == '_' || (*at > 0 && c.is_ascii_digit());
    &text[..text.char_indices().take_while(in_name).count()]
}

impl FromStr for EnvValue {
    type Err = String;

    fn from_str(mut rest: &str) -> Result<Self, String> {
        let mut pieces = Vec::new();
        while let Some((before, after)) = rest.split_once('$') {
            pieces.push(Piece::Text(before.into()));
            let (name, length) = match after.strip_prefix('{') {
                Some(inner) => match leading_name(inner) {
                    name if !name.is_empty() && inner[name.len()..].starts_with('}') => (name, name.len() + 2),
                    _ => return Err("`${` must be followed by a variable's name and `}`".into()),
                },
                None if after.starts_with('$') => ("", 1),
                None => (leading_name(after), leading_name(after).len()),
            };
            pieces.push(if name.is_empty() { Piece::Text("$".into()) } else { Piece::Variable(name.into()) });
            rest = &after[length..];
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Self(pieces))
    }
}
