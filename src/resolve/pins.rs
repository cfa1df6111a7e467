//! Which versions in NVIDIA's repository belong together.
//!
//! Its meta-packages depend on their parts with `>=`, so apt mixes CUDA 12.9.0 with the parts of 12.9.1.

use std::collections::BTreeMap;

use super::apt::Index;
use crate::formats::deb::Package;
use crate::model::DebVersion;
use crate::model::version::{CudaVersion, leading_numbers};
use crate::plan::layers::AptLibrary;

pub type Pins = BTreeMap<String, DebVersion>;

fn suffix(release: &CudaVersion) -> String {
    format!("-{}-{}", release.major(), release.minor())
}

/// The toolkit releases among `packages`. A meta-package's version is its release.
pub fn releases<'a>(packages: impl Iterator<Item = &'a Package>) -> Vec<CudaVersion> {
    let metas = packages
        .filter(|package| ["cuda-compiler-", "cuda-libraries-"].iter().any(|start| package.name.starts_with(start)));
    let mut releases: Vec<_> = metas.filter_map(|package| CudaVersion::leading(package.version.as_str())).collect();
    releases.sort();
    releases.dedup();
    releases
}

/// The release in a version of a distro's toolkit, such as `11.5.1-1ubuntu1` or `11.8.89~11.8.0-5~deb12u1`.
pub fn distro_release(version: &DebVersion) -> Option<CudaVersion> {
    CudaVersion::leading(version.as_str().split('-').next()?.rsplit('~').next()?)
}

/// The version that each part had in `release`.
pub fn of_release(index: &Index, release: &CudaVersion) -> Pins {
    let suffix = suffix(release);
    let numbers = |version: &DebVersion| leading_numbers(version.as_str());
    let of_series = || index.names().filter(|name| name.ends_with(&suffix));
    let mut pending: Vec<_> =
        of_series().filter_map(|name| index.nvidias(name).find(|it| numbers(&it.version) == release.parts())).collect();
    let mut pins = Pins::new();
    // A lower bound names the part that came with the release.
    while let Some(package) = pending.pop() {
        if pins.get(&package.name).is_some_and(|pinned| *pinned >= package.version) {
            continue;
        }
        pins.insert(package.name.clone(), package.version.clone());
        for relation in package.depends().unwrap_or_default().concat() {
            let Some(floor) = relation.floor() else { continue };
            pending
                .extend(index.nvidias(&relation.name).filter(|it| it.version >= *floor).min_by_key(|it| &it.version));
        }
    }
    // The parts that nothing bounds are numbered X.Y.build, and builds only go up.
    let is_build =
        |version: &DebVersion| numbers(version).len() == 3 && numbers(version).starts_with(release.series().parts());
    let Some(last_build) = pins.values().filter(|version| is_build(version)).map(numbers).max() else { return pins };
    let shared = ["".into(), format!("-{}", release.major()), suffix.clone()]
        .map(|infix| format!("cuda-toolkit{infix}-config-common"));
    for name in of_series().chain(shared.iter().map(String::as_str).filter(|name| index.installed(name).is_none())) {
        if let Some(package) =
            index.nvidias(name).find(|it| is_build(&it.version) && numbers(&it.version) <= last_build)
        {
            pins.entry(package.name.clone()).or_insert_with(|| package.version.clone());
        }
    }
    pins
}

/// The version of a library to install: the one from before, else the newest, built for the nearest CUDA.
pub fn of_library<'a>(
    offered: impl Iterator<Item = &'a Package>,
    library: &AptLibrary,
    before: Option<&DebVersion>,
) -> Option<&'a Package> {
    offered.filter(|package| library.admits(&package.version)).max_by_key(|package| {
        let is_for_newer_cuda =
            AptLibrary::built_for(&package.version).is_some_and(|cuda| library.cuda.series() < cuda);
        (Some(&package.version) == before, !is_for_newer_cuda, &package.version)
    })
}
