//! Parses the fields that relate Debian packages to each other, such as `Depends: a (>= 1) | b, c`.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::fmt;

use super::is_package_name;
use crate::model::DebVersion;
use crate::model::facts::Arch;

/// Each operator, with the results of `version.cmp(bound)` that it accepts. Bare `<` and `>` are
/// obsolete spellings of `<=` and `>=`.
const OPERATORS: [(&str, &[Ordering]); 7] = [
    ("<<", &[Less]),
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    (">>", &[Greater]),
    ("=", &[Equal]),
    ("<", &[Less, Equal]),
    (">", &[Greater, Equal]),
];

/// A package name with an optional bound on its version, such as `libc6 (>= 2.34)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub name: String,
    bound: Option<(&'static [Ordering], DebVersion)>,
}

impl Relation {
    pub fn any(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            bound: None,
        }
    }

    pub fn exactly(name: &str, version: &DebVersion) -> Self {
        Self {
            name: name.to_owned(),
            bound: Some((&[Equal], version.clone())),
        }
    }

    pub fn at_least(name: &str, version: &DebVersion) -> Self {
        Self {
            name: name.to_owned(),
            bound: Some((&[Greater, Equal], version.clone())),
        }
    }

    /// Parses a field into groups of alternatives. Every group must be met, by any one of its
    /// members.
    pub fn parse_field(field: &str, arch: Arch) -> Result<Vec<Vec<Self>>, String> {
        let groups = field.split(',').filter(|group| !group.trim().is_empty());
        groups
            .map(|group| {
                group
                    .split('|')
                    .map(|text| Self::parse(text, arch))
                    .collect()
            })
            .collect()
    }

    fn parse(text: &str, arch: Arch) -> Result<Self, String> {
        let malformed = || format!("`{}` is not a dependency", text.trim());
        let (name, bound) = text
            .split_once('(')
            .map_or((text, None), |(name, bound)| (name, Some(bound)));
        let (bare_name, arch_qualifier) =
            name.trim().split_once(':').unwrap_or((name.trim(), "any"));
        if !is_package_name(bare_name) || !is_package_name(arch_qualifier) {
            return Err(malformed());
        }
        // A name for another architecture, such as `libc6:i386`, keeps its suffix and so matches no
        // package.
        let is_for_arch =
            matches!(arch_qualifier, "any" | "native") || arch_qualifier == arch.to_string();
        let bound = bound
            .map(|bound| parse_bound(bound).ok_or_else(malformed))
            .transpose()?;
        Ok(Self {
            name: if is_for_arch { bare_name } else { name.trim() }.to_owned(),
            bound,
        })
    }

    pub fn version(&self) -> Option<&DebVersion> {
        self.bound.as_ref().map(|(_, version)| version)
    }

    /// Returns the version of a `>=` or `=` bound.
    pub fn lower_bound(&self) -> Option<&DebVersion> {
        self.bound
            .as_ref()
            .filter(|(allowed_orderings, _)| {
                allowed_orderings.contains(&Equal) && !allowed_orderings.contains(&Less)
            })
            .map(|(_, version)| version)
    }

    /// Returns true if `version` meets the bound. `None` stands for a name that is provided without
    /// a version, which meets only a relation that has no bound.
    pub fn admits(&self, version: Option<&DebVersion>) -> bool {
        self.bound
            .as_ref()
            .is_none_or(|(allowed_orderings, bound)| {
                version.is_some_and(|version| allowed_orderings.contains(&version.cmp(bound)))
            })
    }
}

/// Parses the text after a relation's opening parenthesis, such as `>= 1.0)`.
fn parse_bound(text: &str) -> Option<(&'static [Ordering], DebVersion)> {
    let text = text.trim().strip_suffix(')')?.trim();
    let (operator, orderings) = OPERATORS
        .iter()
        .find(|(operator, _)| text.starts_with(operator))?;
    Some((*orderings, text[operator.len()..].trim().parse().ok()?))
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)?;
        let Some((allowed_orderings, version)) = &self.bound else {
            return Ok(());
        };
        let operator = OPERATORS
            .iter()
            .find(|(_, orderings)| orderings == allowed_orderings)
            .map_or("", |(operator, _)| operator);
        write!(f, " ({operator} {version})")
    }
}
