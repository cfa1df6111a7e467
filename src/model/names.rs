//! Defines names and paths that are validated when parsed, so that they are safe in a Dockerfile or
//! a shell command.

use std::fmt;
use std::str::FromStr;

use crate::model::serde_as_text;

/// A short name that the user chooses, such as that of a build stage, a secret, a Python index or
/// an apt repository. It is safe in a path, an image tag and a shell command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ident(String);

serde_as_text!(Ident);

impl Ident {
    /// The hint for a name that does not parse.
    pub const SYNTAX_HINT: &str = "use up to 40 letters, digits, `.`, `-` and `_`";

    /// Creates a name without validating it.
    pub fn new_unchecked(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the name in upper case with underscores, for use in an environment variable's name.
    pub fn to_env_name(&self) -> String {
        self.0.to_uppercase().replace(['-', '.'], "_")
    }
}

impl FromStr for Ident {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if is_plain
            && text.len() <= 40
            && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        {
            Ok(Self(text.into()))
        } else {
            Err(format!("`{text}` is not a plain name"))
        }
    }
}

impl fmt::Display for Ident {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The account that an image runs as: `USER` or `USER:GROUP`, each a name or a number.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Account {
    pub user: Ident,
    pub group: Option<Ident>,
}

impl Account {
    /// The hint for an account that does not parse.
    pub const SYNTAX_HINT: &str = "write `app`, `app:staff` or `1000:1000`";

    /// Returns the user's name if an account must exist for that name. Returns `None` for root and
    /// for numeric ids, which need no new account.
    pub fn named_user(&self) -> Option<&Ident> {
        Some(&self.user)
            .filter(|user| user.as_str() != "root" && user.as_str().parse::<u32>().is_err())
    }
}

impl FromStr for Account {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (user, group) = text
            .split_once(':')
            .map_or((text, None), |(user, group)| (user, Some(group)));
        Ok(Self {
            user: user.parse()?,
            group: group.map(str::parse).transpose()?,
        })
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.user.fmt(f)?;
        if let Some(group) = &self.group {
            write!(f, ":{group}")?;
        }
        Ok(())
    }
}

/// A name that needs no quoting in a shell command, a Dockerfile or a path. Unlike an [`Ident`], it
/// may have any length and may contain `+:~%!`, as package file names do.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SafeName(String);

serde_as_text!(SafeName);

impl SafeName {
    fn allows(c: char) -> bool {
        c.is_ascii_alphanumeric() || "+-._:~%!".contains(c)
    }

    /// Makes `text` safe by replacing each character that is not allowed with `_`.
    pub fn sanitize(text: &str) -> Self {
        let word = text.replace(|c| !Self::allows(c), "_");
        // Parsing fails only if the text is empty or starts with punctuation.
        word.parse().unwrap_or_else(|_| Self(format!("_{word}")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SafeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_word = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && text.chars().all(Self::allows);
        if is_word {
            Ok(Self(text.into()))
        } else {
            Err(format!("`{text}` is not a plain name"))
        }
    }
}

impl fmt::Display for SafeName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A relative path made of safe names, which cannot lead out of its folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelativePath(String);

serde_as_text!(RelativePath);

impl RelativePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for RelativePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text
            .split('/')
            .all(|name| name == "." || name.parse::<SafeName>().is_ok());
        if is_plain {
            Ok(Self(text.into()))
        } else {
            Err(format!("`{text}` is not a plain relative path"))
        }
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
