//! Works out which package versions in NVIDIA's repository belong together.
//!
//! A release is a full CUDA version, such as 12.9.1, and its series is 12.9. A meta-package, such
//! as `cuda-libraries-12-9`, only depends on the toolkit's components. It does so with `>=`, so apt
//! on its own would combine CUDA 12.9.0 with the components of 12.9.1. A pin prevents that by
//! fixing a package's version.

use std::collections::BTreeMap;

use super::PackageIndex;
use crate::formats::deb::DebPackage;
use crate::model::version::{CudaVersion, leading_numbers};
use crate::model::{DebVersion, LogError};
use crate::plan::layers::AptLibrary;

/// The version that each named package must have if it is installed.
pub type VersionPins = BTreeMap<String, DebVersion>;

/// Lists the toolkit releases among `packages`, oldest first.
///
/// Releases are read from the versions of the compiler and library meta-packages. For example,
/// `cuda-compiler-12-9` in version `12.9.1-1` means CUDA 12.9.1.
pub fn toolkit_releases<'a>(packages: impl Iterator<Item = &'a DebPackage>) -> Vec<CudaVersion> {
    let mut releases: Vec<_> = packages
        .filter(|package| {
            package.name.starts_with("cuda-compiler-")
                || package.name.starts_with("cuda-libraries-")
        })
        .filter_map(|package| CudaVersion::parse_prefix(package.version.as_str()))
        .collect();
    releases.sort();
    releases.dedup();
    releases
}

/// Extracts the CUDA release from the version of Debian's or Ubuntu's own toolkit package.
///
/// `11.5.1-1ubuntu1` is CUDA 11.5.1, and `11.8.89~11.8.0-5~deb12u1` is CUDA 11.8.0.
pub fn cuda_release_of_distro_package(version: &DebVersion) -> Option<CudaVersion> {
    CudaVersion::parse_prefix(version.as_str().split('-').next()?.rsplit('~').next()?)
}

/// Returns the version that each of the toolkit's packages had in `release`.
pub fn pins_for_release(index: &PackageIndex, release: &CudaVersion) -> VersionPins {
    let mut pins = pin_lower_bounds(index, release);
    pin_by_build_number(index, release, &mut pins);
    pins
}

/// Pins each package of the series whose version equals `release`, which is how NVIDIA numbers its
/// meta-packages. Then pins their dependencies, recursively, to the oldest version that meets each
/// lower bound. That version is the one that shipped with the release.
fn pin_lower_bounds(index: &PackageIndex, release: &CudaVersion) -> VersionPins {
    let has_release_version =
        |package: &&DebPackage| version_numbers(&package.version) == release.parts();
    let mut pending: Vec<_> = names_in_series(index, release)
        .filter_map(|name| index.nvidia_versions(name).find(has_release_version))
        .collect();

    let mut pins = VersionPins::new();
    while let Some(package) = pending.pop() {
        if pins
            .get(&package.name)
            .is_some_and(|pinned| *pinned >= package.version)
        {
            continue;
        }
        pins.insert(package.name.clone(), package.version.clone());
        for relation in package
            .depends()
            .ok_or_log("read a deb's dependencies")
            .unwrap_or_default()
            .concat()
        {
            let Some(bound) = relation.lower_bound() else {
                continue;
            };
            let allowed = index
                .nvidia_versions(&relation.name)
                .filter(|dependency| dependency.version >= *bound);
            pending.extend(allowed.min_by_key(|dependency| &dependency.version));
        }
    }
    pins
}

/// Pins the packages that [`pin_lower_bounds`] did not reach.
///
/// Only versions of the form `MAJOR.MINOR.BUILD` in the release's series count, such as 12.9.79.
/// Build numbers only increase, so the highest version already pinned marks the end of the release.
/// Each package is pinned to its newest version up to that one.
fn pin_by_build_number(index: &PackageIndex, release: &CudaVersion, pins: &mut VersionPins) {
    let numbers_if_in_series = |version: &DebVersion| {
        let numbers = version_numbers(version);
        (numbers.len() == 3 && numbers.starts_with(release.series().parts())).then_some(numbers)
    };
    let Some(highest_pinned) = pins.values().filter_map(numbers_if_in_series).max() else {
        return;
    };

    // These packages belong to the toolkit too, but `names_in_series` misses them because their
    // names do not end with the series suffix.
    let config_packages = [
        "cuda-toolkit-config-common".to_owned(),
        format!("cuda-toolkit-{}-config-common", release.major()),
        format!("cuda-toolkit{}-config-common", series_suffix(release)),
    ];
    // A package that the base image already has stays unpinned. A pin would force the solver to
    // replace it, possibly with an older version.
    let config_packages = config_packages
        .iter()
        .map(String::as_str)
        .filter(|name| index.installed(name).is_none());
    for name in names_in_series(index, release).chain(config_packages) {
        let mut newest_first = index.nvidia_versions(name);
        let newest = newest_first.find(|package| {
            numbers_if_in_series(&package.version).is_some_and(|numbers| numbers <= highest_pinned)
        });
        if let Some(package) = newest {
            pins.entry(package.name.clone())
                .or_insert_with(|| package.version.clone());
        }
    }
}

/// Returns the package name suffix, such as `-12-9` for CUDA 12.9.1.
fn series_suffix(release: &CudaVersion) -> String {
    format!("-{}-{}", release.major(), release.minor())
}

fn names_in_series<'a>(
    index: &'a PackageIndex,
    release: &CudaVersion,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let suffix = series_suffix(release);
    index.names().filter(move |name| name.ends_with(&suffix))
}

fn version_numbers(version: &DebVersion) -> Vec<u32> {
    leading_numbers(version.as_str())
}

/// Chooses the version of a library such as cuDNN: the `previous` version if the recipe still
/// allows it, or else the newest. A package built for a newer CUDA than the toolkit is the last
/// resort.
pub fn best_library_version<'a>(
    available: impl Iterator<Item = &'a DebPackage>,
    library: &AptLibrary,
    previous: Option<&DebVersion>,
) -> Option<&'a DebPackage> {
    available
        .filter(|package| library.admits(&package.version))
        .max_by_key(|package| {
            // `library.cuda` is the toolkit's version.
            let is_for_newer_cuda = AptLibrary::built_for(&package.version)
                .is_some_and(|package_cuda| library.cuda.series() < package_cuda);
            (
                Some(&package.version) == previous,
                !is_for_newer_cuda,
                &package.version,
            )
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cuda_release_is_read_from_a_distro_package_version() {
        for (version, release) in [
            ("11.8.89~11.8.0-5~deb12u1", "11.8.0"),
            ("11.5.1-1ubuntu1", "11.5.1"),
            ("12.0.140~12.0.1-4build4", "12.0.1"),
        ] {
            assert_eq!(
                cuda_release_of_distro_package(&version.parse().unwrap())
                    .unwrap()
                    .to_string(),
                release
            );
        }
    }
}
