//! Parses the argument of `images --has`, such as `openssl<3.0.16`, and matches packages with it.
//!
//! Security advisories give a project's name and its own version. So a deb also answers to the
//! name of its source package, and Debian's additions to a version count only if the query has them.

use std::cmp::Ordering;
use std::str::FromStr;

use serde::Serialize;

use crate::formats::installed::InstalledPackages;
use crate::model::{DebVersion, pattern};
use crate::plan::lock::Lock;

#[derive(Clone, Debug)]
pub struct PackageQuery {
    name: String,
    /// Each condition is an operator and a version. All must hold.
    conditions: Vec<(VersionOperator, String)>,
}

#[derive(Clone, Copy, Debug)]
enum VersionOperator {
    /// The version compares in one of these ways with the given one.
    Ordered(fn(Ordering) -> bool),
    StartsWith,
    DoesNotStartWith,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MatchKind {
    Deb,
    Wheel,
    Conda,
    /// One of the image's main versions, such as that of CUDA or Python.
    Stack,
}

/// A package that a query has found.
#[derive(Clone, Debug, Serialize)]
pub struct PackageMatch {
    pub name: String,
    pub version: String,
    pub kind: MatchKind,
}

impl FromStr for PackageQuery {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || "write a name and perhaps versions, as in 'openssl>=3,<3.0.16'".to_owned();
        let parts = pattern!(r"\A(\w[\w.+-]*)\s*(.*)\z")
            .groups(text.trim())
            .next();
        let parts = parts.ok_or_else(invalid)?;
        let mut conditions = Vec::new();
        for condition in parts[1].split_terminator(',') {
            let condition = pattern!(r"\A([<>=!~]*)\s*v?(\d[\w.+:~!-]*?)(\.?\*|)\z")
                .groups(condition.trim())
                .next()
                .ok_or_else(invalid)?;
            let version = condition[1].to_owned();
            let operator = match (condition[0], !condition[2].is_empty()) {
                ("" | "=", _) | ("==", true) => VersionOperator::StartsWith,
                ("!=", true) => VersionOperator::DoesNotStartWith,
                ("==", false) => VersionOperator::Ordered(Ordering::is_eq),
                ("!=", false) => VersionOperator::Ordered(Ordering::is_ne),
                ("<" | "<<", false) => VersionOperator::Ordered(Ordering::is_lt),
                ("<=", false) => VersionOperator::Ordered(Ordering::is_le),
                (">" | ">>", false) => VersionOperator::Ordered(Ordering::is_gt),
                (">=", false) => VersionOperator::Ordered(Ordering::is_ge),
                ("~=", false) => {
                    let (series, _) = version.rsplit_once('.').ok_or_else(invalid)?;
                    conditions.push((VersionOperator::StartsWith, series.to_owned()));
                    VersionOperator::Ordered(Ordering::is_ge)
                }
                _ => return Err(invalid()),
            };
            conditions.push((operator, version));
        }
        Ok(Self {
            name: normalize(parts[0]),
            conditions,
        })
    }
}

fn normalize(name: &str) -> String {
    name.to_lowercase().replace(['_', '.'], "-")
}

impl PackageQuery {
    /// Returns the matching packages. A name that no package has may be that of a main version.
    pub fn find(&self, packages: &InstalledPackages, lock: &Lock) -> Vec<PackageMatch> {
        let mut matches = Vec::new();
        let mut is_package_name = false;
        for (kind, list) in [
            (MatchKind::Deb, &packages.debs),
            (MatchKind::Wheel, &packages.wheels),
            (MatchKind::Conda, &packages.conda),
        ] {
            for package in list {
                is_package_name |= normalize(&package.name) == self.name;
                // The source is `NAME`, or `NAME@VERSION` if its version is not the deb's.
                let source = (package.source.as_ref())
                    .map(|source| source.split_once('@').unwrap_or((source, &package.version)));
                let mut identities = [(&*package.name, &*package.version)]
                    .into_iter()
                    .chain(source);
                if identities.any(|(name, version)| self.accepts(kind, name, version)) {
                    matches.push(PackageMatch {
                        name: package.name.clone(),
                        version: package.version.clone(),
                        kind,
                    });
                }
            }
        }
        if matches.is_empty() && !is_package_name {
            let toolkits =
                (lock.stack.cuda.iter()).map(|version| ("cuda".into(), version.to_string()));
            let others = lock
                .versions()
                .into_iter()
                .filter(|(name, _)| name != "cuda");
            for (name, version) in toolkits.chain(others) {
                let kind = MatchKind::Stack;
                if self.accepts(kind, &name, &version) {
                    matches.push(PackageMatch {
                        name,
                        version,
                        kind,
                    });
                }
            }
        }
        matches
    }

    fn accepts(&self, kind: MatchKind, name: &str, version: &str) -> bool {
        let holds = |(operator, wanted): &(VersionOperator, String)| {
            let version = comparable_part(kind, version, wanted);
            let starts_with_wanted = version
                .strip_prefix(wanted.as_str())
                .is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()));
            // A lock may know Python only as 3.11, which could be 3.11.2 or 3.11.9.
            let is_too_vague =
                kind == MatchKind::Stack && wanted.starts_with(&format!("{version}."));
            match operator {
                _ if is_too_vague => true,
                VersionOperator::StartsWith => starts_with_wanted,
                VersionOperator::DoesNotStartWith => !starts_with_wanted,
                // A version that cannot be compared is shown, so that no affected image is missed.
                VersionOperator::Ordered(is_accepted) => {
                    compare(kind, version, wanted).is_none_or(is_accepted)
                }
            }
        };
        // Debian 13 and Ubuntu 24.04 renamed many libraries, such as libssl3 to libssl3t64.
        let comparable_name = |name: &str| match kind {
            MatchKind::Deb => normalize(name).replace("t64", ""),
            _ => normalize(name),
        };
        comparable_name(name) == comparable_name(&self.name) && self.conditions.iter().all(holds)
    }
}

/// Removes the parts of a version that `wanted` does not have: a deb's epoch, its revision and a
/// suffix such as `+dfsg`, or a wheel's `+cu126`.
fn comparable_part<'a>(kind: MatchKind, mut version: &'a str, wanted: &str) -> &'a str {
    if kind == MatchKind::Deb {
        if !wanted.contains(':') {
            version = version.split_once(':').map_or(version, |(_, rest)| rest);
        }
        if wanted.contains(['-', '+']) {
            return version;
        }
        version = version.rsplit_once('-').map_or(version, |(rest, _)| rest);
        // Debian writes `2.0+really1.9` for a package that went back to 1.9.
        version = version.rsplit("+really").next().unwrap_or(version);
        if let Some(suffix) = pattern!(r"[.~](dfsg|ds)").starts(version).next() {
            version = &version[..suffix];
        }
    }
    match version.split_once('+') {
        Some((public, _)) if !wanted.contains('+') => public,
        _ => version,
    }
}

fn compare(kind: MatchKind, left: &str, right: &str) -> Option<Ordering> {
    fn parsed<T: FromStr + Ord>(left: &str, right: &str) -> Option<Ordering> {
        Some(left.parse::<T>().ok()?.cmp(&right.parse().ok()?))
    }
    match kind {
        MatchKind::Deb => None,
        MatchKind::Wheel | MatchKind::Stack => parsed::<pep440_rs::Version>(left, right),
        MatchKind::Conda => parsed::<rattler_conda_types::Version>(left, right),
    }
    .or_else(|| parsed::<DebVersion>(left, right))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::MatchKind::{Conda, Deb, Stack, Wheel};
    use super::*;

    fn accepts(query: &str, kind: MatchKind, version: &str) -> bool {
        (query.parse::<PackageQuery>().unwrap()).accepts(kind, "a-b", version)
    }

    #[test]
    fn versions_are_compared_as_advisories_write_them() {
        for (query, kind, version, expected) in [
            (" A_b ", Deb, "1", true),
            ("a", Deb, "1", false),
            ("a-b<3.0.16", Deb, "3.0.15-1~deb12u1", true),
            ("a-b<3.0.16", Deb, "3.0.16-1~deb12u1", false),
            ("a-b <= 3.0.15", Deb, "3.0.15-1~deb12u1", true),
            ("a-b<3.0.15-1~deb12u2", Deb, "3.0.15-1~deb12u1", true),
            ("a-b<9.8", Deb, "1:9.2p1-2", true),
            ("a-b==1.2.13", Deb, "1:1.2.13.dfsg-1", true),
            ("a-b>=5.6", Deb, "5.6.1+really5.4.5-1", false),
            ("a-b==2.9.1", Wheel, "2.9.1+cu126", true),
            ("a-b==2.9.1+cu128", Wheel, "2.9.1+cu126", false),
            ("a-b<2.0", Wheel, "2.0rc1", true),
            ("a-b=2.1", Wheel, "2.10.0", false),
            ("a-b 2.10", Wheel, "2.10.0", true),
            ("a-b!=2.*", Wheel, "2.10.0", false),
            ("a-b~=2.9", Wheel, "3.0", false),
            ("a-b>=3.11.2", Stack, "3.11", true),
            ("a-b>=3.12.2", Stack, "3.11", false),
            ("a-b>=1.1.1k, <3", Conda, "1.1.1w", true),
        ] {
            assert_eq!(accepts(query, kind, version), expected, "{query} {version}");
        }
        for text in ["", "<3", "a<", "a=>3", "a<3.*", "a b", "a~=3", "a<3 || a>4"] {
            assert!(text.parse::<PackageQuery>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_deb_is_found_with_or_without_t64() {
        for (query, kind, name, expected) in [
            ("libssl3", Deb, "libssl3t64", true),
            ("libssl3t64", Deb, "libssl3", true),
            ("libcurl3-gnutls", Deb, "libcurl3t64-gnutls", true),
            ("libssl", Deb, "libssl3t64", false),
            ("in", Wheel, "int64", false),
        ] {
            let parsed: PackageQuery = query.parse().unwrap();
            assert_eq!(parsed.accepts(kind, name, "1"), expected, "{query}");
        }
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(128))]

        #[test]
        fn a_version_is_either_below_a_bound_or_not(
            version in r"([12]:)?[0-9]{1,2}(\.[0-9]{1,2}){0,2}(\+dfsg|rc1)?(-[12])?",
            bound in r"[0-9]{1,2}(\.[0-9]{1,2}){0,2}",
        ) {
            for kind in [Deb, Wheel, Conda] {
                prop_assert_ne!(
                    accepts(&format!("a-b<{bound}"), kind, &version),
                    accepts(&format!("a-b>={bound}"), kind, &version)
                );
            }
        }
    }
}
