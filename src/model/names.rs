//! Names and paths that are validated once, so that they are safe in a Dockerfile or a shell line.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// The name of a stage, a secret, an index or a repository. It is safe in a path, a tag and a shell line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Ident(String);

impl Ident {
    pub const FIX: &str = "use up to 40 letters, digits, `.`, `-` and `_`";

    pub fn known(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// As part of a variable's name.
    pub fn shouted(&self) -> String {
        self.0.to_uppercase().replace(['-', '.'], "_")
    }
}

impl FromStr for Ident {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        match is_plain && text.len() <= 40 && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_') {
            true => Ok(Self(text.into())),
            false => Err(format!("`{text}` is not a plain name")),
        }
    }
}

impl fmt::Display for Ident {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `USER` or `USER:GROUP`, each a name or a number.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Account {
    pub user: Ident,
    pub group: Option<Ident>,
}

impl Account {
    pub const FIX: &str = "write `app`, `app:staff` or `1000:1000`";

    /// The user, if an image would have to have an account of that name.
    pub fn named_user(&self) -> Option<&Ident> {
        Some(&self.user).filter(|user| user.as_str() != "root" && user.as_str().parse::<u32>().is_err())
    }
}

impl FromStr for Account {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        Ok(Self { user: user.parse()?, group: group.map(str::parse).transpose()? })
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.user.fmt(f)?;
        self.group.iter().try_for_each(|group| write!(f, ":{group}"))
    }
}

/// Text that means the same to a shell, a Dockerfile and a file system.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct SafeName(String);

impl SafeName {
    fn allows(c: char) -> bool {
        c.is_ascii_alphanumeric() || "+-._:~%!".contains(c)
    }

    /// `text`, with `_` for each character that is not allowed.
    pub fn of(text: &str) -> Self {
        let word = text.replace(|c| !Self::allows(c), "_");
        word.parse().unwrap_or_else(|_| Self(format!("_{word}")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SafeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_word =
            text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_') && text.chars().all(Self::allows);
        if is_word { Ok(Self(text.into())) } else { Err(format!("`{text}` is not a plain name")) }
    }
}

impl fmt::Display for SafeName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Words joined by `/`, which cannot lead out of their folder.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct RelativePath(String);

impl RelativePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for RelativePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.split('/').all(|name| name == "." || name.parse::<SafeName>().is_ok());
        if is_plain { Ok(Self(text.into())) } else { Err(format!("`{text}` is not a plain relative path")) }
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
