//! Parses the values of environment variables, in which `$NAME` and `${NAME}` refer to the image's
//! other variables and `$$` is a dollar sign.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

/// One segment of an [`EnvValue`], which is literal text or a reference to a variable.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub enum EnvSegment {
    Text(String),
    Variable(String),
}

/// The value of an environment variable, with its references not yet expanded.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct EnvValue(pub Vec<EnvSegment>);

impl EnvValue {
    pub fn text(text: impl Into<String>) -> Self {
        Self(vec![EnvSegment::Text(text.into())])
    }

    /// Returns the value `folder:$PATH`.
    pub fn prepend_to_path(folder: &str) -> Self {
        Self(vec![
            EnvSegment::Text(format!("{folder}:")),
            EnvSegment::Variable("PATH".into()),
        ])
    }

    /// Returns an upper bound on the expanded length, given the lengths of other variables.
    ///
    /// The text of each `${NAME}` is counted too. Otherwise a chain such as `B=$A$A`, `C=$B$B` with
    /// an empty `A` would have length 0, however many references it expands to.
    pub fn expanded_length(&self, lengths: &HashMap<&str, usize>) -> usize {
        let segment_length = |segment: &EnvSegment| match segment {
            EnvSegment::Text(text) => text.len(),
            EnvSegment::Variable(name) => {
                "${}".len() + name.len() + lengths.get(name.as_str()).unwrap_or(&0)
            }
        };
        self.0.iter().map(segment_length).sum()
    }
}

/// Formats the value as it would be written in a recipe.
impl fmt::Display for EnvValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for segment in &self.0 {
            match segment {
                EnvSegment::Text(text) => f.write_str(&text.replace('$', "$$"))?,
                EnvSegment::Variable(name) => write!(f, "${{{name}}}")?,
            }
        }
        Ok(())
    }
}

/// Returns the variable name at the start of `text`, which is empty if there is none.
pub fn leading_variable_name(text: &str) -> &str {
    let is_name_char = |(index, c): &(usize, char)| {
        c.is_ascii_alphabetic() || *c == '_' || (*index > 0 && c.is_ascii_digit())
    };
    &text[..text.char_indices().take_while(is_name_char).count()]
}

impl FromStr for EnvValue {
    type Err = String;

    fn from_str(mut rest: &str) -> Result<Self, String> {
        let mut segments = Vec::new();
        while let Some((before_dollar, after_dollar)) = rest.split_once('$') {
            segments.push(EnvSegment::Text(before_dollar.into()));
            // An empty `name` stands for a literal dollar sign.
            let (name, consumed_bytes) = match after_dollar.strip_prefix('{') {
                Some(after_brace) => match leading_variable_name(after_brace) {
                    name if !name.is_empty() && after_brace[name.len()..].starts_with('}') => {
                        (name, name.len() + 2)
                    }
                    _ => return Err("`${` must be followed by a variable's name and `}`".into()),
                },
                None if after_dollar.starts_with('$') => ("", 1),
                None => (
                    leading_variable_name(after_dollar),
                    leading_variable_name(after_dollar).len(),
                ),
            };
            segments.push(if name.is_empty() {
                EnvSegment::Text("$".into())
            } else {
                EnvSegment::Variable(name.into())
            });
            rest = &after_dollar[consumed_bytes..];
        }
        segments.push(EnvSegment::Text(rest.into()));
        Ok(Self(segments))
    }
}
