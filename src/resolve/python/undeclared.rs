//! Finds packages that do not work together although every declared requirement is met, and
//! proposes constraints that could fix them.
//!
//! A companion is a package that is compiled against particular torch versions, listed in the
//! `TorchCompanion` table. The stack is the chosen versions of CUDA, cuDNN, Python and the
//! frameworks. A series is a `major.minor` version, such as 2.19.

use pep440_rs::{Version, VersionSpecifier};
use pep508_rs::Requirement;

use super::PackageRelease;
use super::release::find_release;
use crate::check::Stack;
use crate::model::facts::{CudaDependent, Framework, TorchCompanion, release_of, series_of};
use crate::model::{Cause, Ident, requirement_with_versions};
use crate::plan::layers::WheelRequirements;

/// An incompatibility that the packages' metadata does not express.
pub struct UndeclaredConflict {
    pub message: String,
    /// The packages that are involved.
    pub packages: Vec<PackageRelease>,
    /// The constraints to try, one at a time. Any one of them fixes the conflict.
    pub constraints: Vec<Requirement>,
    /// The cause to report if no constraint can be met, or `None` if the conflict is then
    /// tolerated.
    pub error_cause: Option<Cause>,
}

pub fn find_conflicts(releases: &[PackageRelease], stack: &Stack) -> Vec<UndeclaredConflict> {
    let torch_conflicts = releases
        .iter()
        .filter_map(|release| torch_version_conflict(release, find_release(releases, "torch")?));
    let cuda_conflicts = releases
        .iter()
        .filter_map(|release| cuda_version_conflict(release, releases, stack));
    torch_conflicts
        .chain(cuda_conflicts)
        .chain(triton_conflict(releases))
        .collect()
}

/// Detects a package that was compiled for another torch than the resolved one.
fn torch_version_conflict(
    companion: &PackageRelease,
    torch: &PackageRelease,
) -> Option<UndeclaredConflict> {
    // `release_of` drops suffixes: `2.9.1+cu126` becomes `2.9.1`.
    let torch_version = release_of(&torch.version);
    // An entry's `torch` is the range of torch versions that the companion was compiled against.
    let companion_entry =
        TorchCompanion::of(&companion.name, &companion.version).filter(|companion_entry| {
            !companion_entry.declares_its_torch() && !companion_entry.torch.contains(&torch_version)
        })?;
    let compatible = TorchCompanion::newest_for(
        &companion.name,
        &VersionSpecifier::equals_version(torch_version).into(),
    );
    let companion_constraint = compatible
        .map(|compatible| requirement_with_versions(&companion.name, compatible.versions.clone()));
    Some(UndeclaredConflict {
        message: format!(
            "{} {} was built for torch{}, not {}",
            companion.name, companion.version, companion_entry.torch, torch.version
        ),
        packages: vec![companion.clone(), torch.clone()],
        constraints: companion_constraint
            .into_iter()
            .chain([requirement_with_versions(
                &torch.name,
                companion_entry.torch.clone(),
            )])
            .collect(),
        error_cause: Some(Cause::FrameworkConflict),
    })
}

/// Detects a package that loads the libraries of a CUDA major version that the image lacks.
///
/// If none of its releases suits the toolkit, `resolve::cuda` later considers another toolkit.
fn cuda_version_conflict(
    release: &PackageRelease,
    releases: &[PackageRelease],
    stack: &Stack,
) -> Option<UndeclaredConflict> {
    let needed_major = CudaDependent::of(release.name.as_ref(), &release.version)?.cuda;
    let is_installed = stack
        .toolkits
        .iter()
        .any(|toolkit| toolkit.version.major() == needed_major);
    // The cuBLAS wheel shows that the libraries of that CUDA version are installed as wheels.
    if is_installed || find_release(releases, &format!("nvidia-cublas-cu{needed_major}")).is_some()
    {
        return None;
    }
    let toolkit_major = stack.toolkit().version.major();
    let compatible = CudaDependent::for_cuda(release.name.as_ref(), toolkit_major)?;
    Some(UndeclaredConflict {
        message: format!(
            "{} {} is for CUDA {needed_major}, not {toolkit_major}",
            release.name, release.version
        ),
        packages: vec![release.clone()],
        constraints: vec![requirement_with_versions(
            &release.name,
            compatible.versions.clone(),
        )],
        error_cause: None,
    })
}

/// Detects a triton that crashes when it is imported together with TensorFlow.
fn triton_conflict(releases: &[PackageRelease]) -> Option<UndeclaredConflict> {
    let tensorflow = find_release(releases, "tensorflow")?;
    let triton = find_release(releases, "triton")?;
    let builds = Framework::Tensorflow.builds();
    let build = builds
        .iter()
        .find(|build| build.series() == series_of(&tensorflow.version))?;
    // `crashing_triton` is the first triton series that crashes beside this TensorFlow.
    let first_crashing = build
        .crashing_triton
        .as_ref()
        .filter(|first_crashing| triton.version >= **first_crashing)?;
    let affected_builds = builds
        .iter()
        .filter(|build| build.crashing_triton.is_some());
    let unaffected_versions = affected_builds
        .map(|build| VersionSpecifier::not_equals_star_version(Version::new(build.series())));
    Some(UndeclaredConflict {
        message: format!(
            "importing triton {} crashes Python beside tensorflow {}",
            triton.version, tensorflow.version
        ),
        packages: vec![tensorflow.clone(), triton.clone()],
        constraints: vec![
            requirement_with_versions(
                &triton.name,
                VersionSpecifier::less_than_version(first_crashing.clone()).into(),
            ),
            requirement_with_versions(&tensorflow.name, unaffected_versions.collect()),
        ],
        error_cause: Some(Cause::FrameworkConflict),
    })
}

/// Makes torchcodec come from the same index as torch. Returns true if `requested` changed.
///
/// From 0.11 on, the default index has torchcodec only for CUDA 13. Its earlier releases there are
/// for the CPU, and work with any build of torch.
pub fn use_torch_index_for_torchcodec(
    releases: &[PackageRelease],
    requested: &mut WheelRequirements,
) -> bool {
    let torchcodec = find_release(releases, "torchcodec")
        .filter(|release| release.version >= Version::new([0, 11]));
    // `torch_index` is a folder of PyTorch's index, such as `cu126`.
    let index_name = requested
        .torch_index
        .as_ref()
        .and_then(|variant| format!("pytorch-{variant}").parse::<Ident>().ok());
    match torchcodec.zip(index_name) {
        Some((torchcodec, index_name)) if !requested.indexes.contains_key(&torchcodec.name) => {
            requested
                .indexes
                .insert(torchcodec.name.clone(), index_name);
            true
        }
        _ => false,
    }
}
