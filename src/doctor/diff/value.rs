//! What a side says of one thing, and when two such statements agree.

use std::fmt;

use pep440_rs::{Version, VersionSpecifiers};

use crate::model::version::leading_numbers;
use crate::model::serialize_as_text;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Dotted numbers that may leave off the last ones: 12.9 agrees with 12.9.1.
    Partial(String),
    /// Of a Python package.
    Release(Version),
    Range(VersionSpecifiers),
    /// Asked for, with no word of its version.
    Any,
    /// A recipe's variable that uses others, so that only an image knows its value.
    Template(String),
    Text(String),
    List(Vec<Value>),
}

serialize_as_text!(Value);

impl Value {
    pub fn partial(version: impl ToString) -> Self {
        Self::Partial(version.to_string())
    }

    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub fn list(items: impl IntoIterator<Item = Self>) -> Option<Self> {
        Some(items.into_iter().collect::<Vec<_>>()).filter(|items| !items.is_empty()).map(Self::List)
    }

    /// `None` where one of the two says too little to tell. Between recipes, variables are compared as written.
    pub fn agrees_with(&self, other: &Self, are_recipes: bool) -> Option<bool> {
        match (self, other) {
            _ if self == other => Some(true),
            (Self::Any, Self::Range(_)) | (Self::Range(_), Self::Any) => Some(false),
            (Self::Any, _) | (_, Self::Any) => None,
            (Self::Template(_), Self::Text(_)) | (Self::Text(_), Self::Template(_)) if !are_recipes => None,
            (Self::Partial(a), Self::Partial(b)) => {
                Some(leading_numbers(a).iter().zip(leading_numbers(b)).all(|(a, b)| *a == b))
            }
            (Self::Release(a), Self::Release(b)) => {
                // pip leaves off the `+cu124` that torch prints for a wheel from PyPI, but never `+cpu`.
                let public = |it: &Version| it.to_string().contains("+cu").then(|| it.clone().without_local());
                Some(public(a).as_ref() == Some(b) || public(b).as_ref() == Some(a))
            }
            (Self::Range(range), Self::Release(version)) | (Self::Release(version), Self::Range(range)) => {
                Some(range.contains(version))
            }
            (Self::List(a), Self::List(b)) => {
                Some(a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.agrees_with(b, are_recipes) != Some(false)))
            }
            _ => Some(false),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Partial(text) | Self::Template(text) | Self::Text(text) => f.write_str(text),
            Self::Release(version) => version.fmt(f),
            Self::Range(range) => range.fmt(f),
            Self::Any => f.write_str("any version"),
            Self::List(items) => f.write_str(&items.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")),
        }
    }
}
