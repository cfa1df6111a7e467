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
pub fn requirement_with_versions(name: &PackageName, versions: VersionSpecifiers) -> Requirement {
    let version_or_url = Some(VersionOrUrl::VersionSpecifier(versions));
    Requirement {
        name: name.clone(),
        extras: Vec::new(),
        version_or_url,
        marker: Default::default(),
        origin: None,
    }
}

/// Returns the requirement `name==version`.
pub fn pinned_requirement(name: &PackageName, version: &Version) -> Requirement {
    requirement_with_versions(
        name,
        VersionSpecifier::equals_version(version.clone()).into(),
    )
}
