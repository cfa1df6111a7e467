//! Builds and inspects PEP 508 requirements.

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement, VersionOrUrl};

/// Returns a requirement's version specifiers. They are empty if it accepts any version.
pub fn versions_of(requirement: &Requirement) -> VersionSpecifiers {
    match &requirement.version_or_url {
        Some(VersionOrUrl::VersionSpecifier(versions)) => versions.clone(),
        _ => VersionSpecifiers::empty(),
    }
}

/// Returns a requirement for these versions of a project.
// RENAME: requirement_with_versions
pub fn with_versions(name: &PackageName, versions: VersionSpecifiers) -> Requirement {
    let version_or_url = Some(VersionOrUrl::VersionSpecifier(versions));
    Requirement { name: name.clone(), extras: Vec::new(), version_or_url, marker: Default::default(), origin: None }
}

/// Returns the requirement `name==version`.
// RENAME: pinned_requirement
pub fn exactly(name: &PackageName, version: &Version) -> Requirement {
    with_versions(name, VersionSpecifier::equals_version(version.clone()).into())
}
