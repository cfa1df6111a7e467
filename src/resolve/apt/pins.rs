//! Works out which package versions in NVIDIA's repository belong together.
//!
//! NVIDIA's meta-packages depend on their components with `>=`, so apt on its own would combine
//! CUDA 12.9.0 with the components of 12.9.1.

use std::collections::BTreeMap;

use super::PackageIndex;
use crate::formats::deb::DebPackage;
use crate::model::version::{CudaVersion, leading_numbers};
use crate::model::{DebVersion, LogError};
use crate::plan::layers::AptLibrary;

/// The version that each named package must have if it is installed.
pub type VersionPins = BTreeMap<String, DebVersion>;

/// Lists the toolkit releases among `packages`, oldest first. They are the meta-packages' versions.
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

/// Extracts the CUDA release from the version of a distro's toolkit package, such as
/// `11.5.1-1ubuntu1` or `11.8.89~11.8.0-5~deb12u1`.
pub fn distro_release(version: &DebVersion) -> Option<CudaVersion> {
    CudaVersion::parse_prefix(version.as_str().split('-').next()?.rsplit('~').next()?)
}

/// Returns the version that each of the toolkit's packages had in `release`.
pub fn pins_for_release(index: &PackageIndex, release: &CudaVersion) -> VersionPins {
    let mut pins = pin_lower_bounds(index, release);
    pin_by_build_number(index, release, &mut pins);
    pins
}

/// Pins the release's meta-packages and follows their dependencies, whose lower bounds are the
/// versions that shipped with the release.
fn pin_lower_bounds(index: &PackageIndex, release: &CudaVersion) -> VersionPins {
    let is_of_release =
        |package: &&DebPackage| version_numbers(&package.version) == release.parts();
    let mut pending: Vec<_> = names_in_series(index, release)
        .filter_map(|name| index.nvidia_versions(name).find(is_of_release))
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

/// Pins the packages that no lower bound names.
///
/// Their versions are `MAJOR.MINOR.BUILD`, and build numbers only increase. Each gets its newest
/// build that is not later than the latest one already pinned.
fn pin_by_build_number(index: &PackageIndex, release: &CudaVersion, pins: &mut VersionPins) {
    let build_of = |version: &DebVersion| {
        let numbers = version_numbers(version);
        (numbers.len() == 3 && numbers.starts_with(release.series().parts())).then_some(numbers)
    };
    let Some(last_build) = pins.values().filter_map(build_of).max() else {
        return;
    };

    let config_packages = [
        "cuda-toolkit-config-common".to_owned(),
        format!("cuda-toolkit-{}-config-common", release.major()),
        format!("cuda-toolkit{}-config-common", series_suffix(release)),
    ];
    let config_packages = config_packages
        .iter()
        .map(String::as_str)
        .filter(|name| index.installed(name).is_none());
    for name in names_in_series(index, release).chain(config_packages) {
        let mut newest_first = index.nvidia_versions(name);
        let newest = newest_first
            .find(|package| build_of(&package.version).is_some_and(|build| build <= last_build));
        if let Some(package) = newest {
            pins.entry(package.name.clone())
                .or_insert_with(|| package.version.clone());
        }
    }
}

/// Returns the end of the package names of a release's series, such as `-12-9`.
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

/// Chooses a library's package: the `previous` version if it is still allowed, or else the newest.
/// Builds for a newer CUDA than the toolkit are the last resort.
pub fn best_library_version<'a>(
    available: impl Iterator<Item = &'a DebPackage>,
    library: &AptLibrary,
    previous: Option<&DebVersion>,
) -> Option<&'a DebPackage> {
    available
        .filter(|package| library.admits(&package.version))
        .max_by_key(|package| {
            let is_for_newer_cuda = AptLibrary::built_for(&package.version)
                .is_some_and(|cuda| library.cuda.series() < cuda);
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
    fn a_distros_version_gives_its_release() {
        for (version, release) in [
            ("11.8.89~11.8.0-5~deb12u1", "11.8.0"),
            ("11.5.1-1ubuntu1", "11.5.1"),
            ("12.0.140~12.0.1-4build4", "12.0.1"),
        ] {
            assert_eq!(
                distro_release(&version.parse().unwrap())
                    .unwrap()
                    .to_string(),
                release
            );
        }
    }
}
