//! Version constraints as Poetry writes them, which include those of PEP 440.

use std::str::FromStr;
use std::sync::LazyLock;

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use regex::Regex;

/// The versions that meet any of several ranges.
#[derive(Clone, Debug, PartialEq)]
pub struct Versions(Vec<VersionSpecifiers>);

impl Versions {
    pub fn any() -> Self {
        VersionSpecifiers::empty().into()
    }

    pub fn contains(&self, version: &Version) -> bool {
        self.0.iter().any(|range| range.contains(version))
    }

    /// As a requirement writes them, which has no way to say "or".
    pub fn as_one_range(&self) -> Option<&VersionSpecifiers> {
        if let [only] = &self.0[..] { Some(only) } else { None }
    }

    /// The same, as a marker on Python's version.
    pub fn as_python_marker(&self) -> String {
        let term = |it: &VersionSpecifier| {
            let text = it.to_string();
            let (operator, version) = text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or_default());
            // `<=3.10` is meant to take in every release of that series.
            let key = if it.version().release().len() > 2 { "python_full_version" } else { "python_version" };
            format!("{key} {operator} '{version}'")
        };
        let all = |range: &VersionSpecifiers| {
            let terms = Vec::from_iter(range.iter().map(term));
            if terms.is_empty() { "python_version >= '3'".into() } else { terms.join(" and ") }
        };
        Vec::from_iter(self.0.iter().map(all)).join(" or ")
    }
}

impl From<VersionSpecifiers> for Versions {
    fn from(range: VersionSpecifiers) -> Self {
        Self(vec![range])
    }
}

impl std::fmt::Display for Versions {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(ToString::to_string)).join(" || "))
    }
}

impl FromStr for Versions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ranges = text.replace("||", "|").split('|').map(range).collect::<Option<_>>();
        ranges.map(Self).ok_or_else(|| format!("`{text}` is not a range of versions"))
    }
}

/// Terms that must all hold, apart by commas or spaces.
fn range(text: &str) -> Option<VersionSpecifiers> {
    static TERM: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"([\^~<>=!]*)\s*([^\s,\^~<>=]*)[\s,]*").expect("a literal pattern"));
    let mut specifiers = Vec::new();
    for found in TERM.captures_iter(text.trim()).filter(|found| !found[0].is_empty()) {
        specifiers.extend(term(&found[1], &found[2])?);
    }
    Some(specifiers.into_iter().collect())
}

fn term(operator: &str, version: &str) -> Option<Vec<VersionSpecifier>> {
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
    let least = version.trim_end_matches(".*").parse::<Version>().ok()?.without_local();
    let release = least.release();
    let raised = match operator {
        "^" => release.iter().take(3).position(|part| *part > 0).unwrap_or(release.len().min(3) - 1),
        "~" => release.len().min(2) - 1,
        _ => return Some(vec![format!("{operator}{least}").parse().ok()?]),
    };
    let limit = Version::new(release[..raised].iter().copied().chain([release[raised].checked_add(1)?]));
    Some(vec![VersionSpecifier::greater_than_equal_version(least), VersionSpecifier::less_than_version(limit)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poetrys_ranges_mean_what_its_manual_says() {
        for (written, meant) in [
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
            assert_eq!(written.parse::<Versions>().unwrap().to_string(), meant, "{written}");
        }
        assert!(["^", ">=a", "1 - 2"].iter().all(|text| text.parse::<Versions>().is_err()));
    }

    proptest::proptest! {
        #![proptest_config(crate::tests::seeded(512))]
        #[test]
        fn what_is_read_is_written_back_as_itself(text in r"((\^|~|~=|>=|<|!=|==|) ?[0-2](\.[0-2*]){0,3}(rc1|\+a)?(,| |\|\|)?){1,3}") {
            if let Ok(versions) = text.parse::<Versions>() {
                assert_eq!(versions.to_string().parse::<Versions>().unwrap().to_string(), versions.to_string());
            }
        }
    }
}
