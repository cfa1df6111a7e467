//! Helpers for PEP 508 requirements.

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement, VersionOrUrl};

/// Empty if any version will do.
pub fn versions_of(requirement: &Requirement) -> VersionSpecifiers {
    match &requirement.version_or_url {
        Some(VersionOrUrl::VersionSpecifier(versions)) => versions.clone(),
        _ => VersionSpecifiers::empty(),
    }
}

pub fn with_versions(name: &PackageName, versions: VersionSpecifiers) -> Requirement {
    let version_or_url = Some(VersionOrUrl::VersionSpecifier(versions));
    Requirement { name: name.clone(), extras: Vec::new(), version_or_url, marker: Default::default(), origin: None }
}

pub fn exactly(name: &PackageName, version: &Version) -> Requirement {
    with_versions(name, VersionSpecifier::equals_version(version.clone()).into())
}
