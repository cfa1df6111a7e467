//! Parses the version constraints of Poetry, the Python package manager. They add `^2.16`, `~1.2`
//! and `||` to the syntax of PEP 440.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use regex::Regex;

/// A union of version ranges.
#[derive(Clone, Debug, PartialEq)]
pub struct VersionRanges(Vec<VersionSpecifiers>);

impl VersionRanges {
    pub fn any() -> Self {
        VersionSpecifiers::empty().into()
    }

    pub fn contains(&self, version: &Version) -> bool {
        self.0.iter().any(|range| range.contains(version))
    }

    /// Returns the range if there is exactly one. A PEP 508 requirement cannot express a union.
    pub fn as_one_range(&self) -> Option<&VersionSpecifiers> {
        if let [only] = &self.0[..] {
            Some(only)
        } else {
            None
        }
    }

    /// Returns the ranges as a PEP 508 marker. `>=3.9` becomes `python_version >= '3.9'`.
    pub fn as_python_marker(&self) -> String {
        let term = |specifier: &VersionSpecifier| {
            let text = specifier.to_string();
            let (operator, version) =
                text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or_default());
            // `<=3.10` must include 3.10.4, so a short version is compared with `python_version`.
            let marker_variable = if specifier.version().release().len() > 2 {
                "python_full_version"
            } else {
                "python_version"
            };
            format!("{marker_variable} {operator} '{version}'")
        };
        let conjunction = |range: &VersionSpecifiers| {
            let terms = Vec::from_iter(range.iter().map(term));
            if terms.is_empty() {
                // A range without terms allows every version, and this marker is true for any
                // Python 3.
                "python_version >= '3'".into()
            } else {
                terms.join(" and ")
            }
        };
        Vec::from_iter(self.0.iter().map(conjunction)).join(" or ")
    }
}

impl From<VersionSpecifiers> for VersionRanges {
    fn from(range: VersionSpecifiers) -> Self {
        Self(vec![range])
    }
}

impl fmt::Display for VersionRanges {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(ToString::to_string)).join(" || "))
    }
}

impl FromStr for VersionRanges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ranges = text
            .replace("||", "|")
            .split('|')
            .map(parse_range)
            .collect::<Option<_>>();
        ranges
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a range of versions"))
    }
}

/// Parses one range, whose terms are separated by commas or spaces and must all hold.
fn parse_range(text: &str) -> Option<VersionSpecifiers> {
    // Captures an operator, which may be empty, and a version: `>=` and `1.2` in `>= 1.2, <2`.
    static TERM: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"([\^~<>=!]*)\s*([^\s,\^~<>=]*)[\s,]*").expect("the regex is a valid literal")
    });
    let mut specifiers = Vec::new();
    for captures in TERM
        .captures_iter(text.trim())
        .filter(|captures| !captures[0].is_empty())
    {
        specifiers.extend(parse_term(&captures[1], &captures[2])?);
    }
    Some(specifiers.into_iter().collect())
}

/// Converts one term, such as `^2.16`, to PEP 440 specifiers.
fn parse_term(operator: &str, version: &str) -> Option<Vec<VersionSpecifier>> {
    let version = version.replace(".x", ".*");
    if version == "*" {
        return Some(Vec::new());
    }
    match operator {
        "" | "=" | "==" => return Some(vec![format!("=={version}").parse().ok()?]),
        "!=" | "===" => return Some(vec![format!("{operator}{version}").parse().ok()?]),
        _ => {}
    }
    // PEP 440 allows a wildcard or a local label only in a test of equality.
    let lower_bound = version
        .trim_end_matches(".*")
        .parse::<Version>()
        .ok()?
        .without_local();
    let release = lower_bound.release();
    // The upper bound increments one part: `^0.2.3` ends at 0.3, and `~1.2.3` ends at 1.3.
    let incremented_part = match operator {
        "^" => release
            .iter()
            .take(3)
            .position(|part| *part > 0)
            .unwrap_or(release.len().min(3) - 1),
        "~" => release.len().min(2) - 1,
        _ => return Some(vec![format!("{operator}{lower_bound}").parse().ok()?]),
    };
    let upper_bound = Version::new(
        release[..incremented_part]
            .iter()
            .copied()
            .chain([release[incremented_part].checked_add(1)?]),
    );
    Some(vec![
        VersionSpecifier::greater_than_equal_version(lower_bound),
        VersionSpecifier::less_than_version(upper_bound),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poetry_ranges_match_its_documentation() {
        for (poetry_range, expected) in [
            ("^2.16", ">=2.16, <3"),
            ("^0.2.3", ">=0.2.3, <0.3"),
            ("^0.0.3", ">=0.0.3, <0.0.4"),
            ("^0.0", ">=0.0, <0.1"),
            ("^0", ">=0, <1"),
            ("^2.3.1+cu121", ">=2.3.1, <3"),
            ("~1.2.3", ">=1.2.3, <1.3"),
            ("~1", ">=1, <2"),
            ("~=1.2", "~=1.2"),
            ("1.2.*", "==1.2.*"),
            ("2.2.1+cu121", "==2.2.1+cu121"),
            (">= 1.2 < 1.5", ">=1.2, <1.5"),
            ("^3.9,<3.12", ">=3.9, <3.12, <4"),
            ("<1.5.7 || >1.5.7", "<1.5.7 || >1.5.7"),
            ("*", ""),
        ] {
            assert_eq!(
                poetry_range.parse::<VersionRanges>().unwrap().to_string(),
                expected,
                "{poetry_range}"
            );
        }
        assert!(
            ["^", ">=a", "1 - 2"]
                .iter()
                .all(|text| text.parse::<VersionRanges>().is_err())
        );
    }

    proptest::proptest! {
        #![proptest_config(crate::tests::seeded(512))]
        #[test]
        fn ranges_round_trip_through_display(text in r"((\^|~|~=|>=|<|!=|==|) ?[0-2](\.[0-2*]){0,3}(rc1|\+a)?(,| |\|\|)?){1,3}") {
            if let Ok(versions) = text.parse::<VersionRanges>() {
                let formatted = versions.to_string();
                assert_eq!(formatted.parse::<VersionRanges>().unwrap().to_string(), formatted);
            }
        }
    }
}
