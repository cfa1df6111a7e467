//! What is wrong with a resolution although every declared requirement is met, and the limits that could mend it.

use pep440_rs::{Version, VersionSpecifier};
use pep508_rs::Requirement;

use super::python::Release;
use crate::check::Stack;
use crate::model::facts::{Companion, CudaUser, Framework, release_of, series_of};
use crate::model::{Cause, Ident, with_versions};
use crate::plan::layers::Wheels;

pub struct Mismatch {
    pub message: String,
    pub culprits: Vec<Release>,
    /// Constraints to try, one at a time.
    pub remedies: Vec<Requirement>,
    /// Why the lock is refused if none of them can be met.
    pub refusal: Option<Cause>,
}

fn find<'a>(releases: &'a [Release], name: &str) -> Option<&'a Release> {
    releases.iter().find(|release| release.name.as_ref() == name)
}

pub fn mismatches(releases: &[Release], stack: &Stack) -> Vec<Mismatch> {
    let companions = releases.iter().filter_map(|release| for_another_torch(release, find(releases, "torch")?));
    let cuda_users = releases.iter().filter_map(|release| for_another_cuda(release, releases, stack));
    companions.chain(cuda_users).chain(crashing_triton(releases)).collect()
}

fn for_another_torch(companion: &Release, torch: &Release) -> Option<Mismatch> {
    let version = release_of(&torch.version);
    let row = Companion::of(&companion.name, &companion.version)
        .filter(|row| !row.declares_its_torch() && !row.torch.contains(&version))?;
    let fitting = Companion::newest_for(&companion.name, &VersionSpecifier::equals_version(version).into());
    let move_companion = fitting.map(|fitting| with_versions(&companion.name, fitting.versions.clone()));
    Some(Mismatch {
        message: format!(
            "{} {} was built for torch{}, not {}",
            companion.name, companion.version, row.torch, torch.version
        ),
        culprits: vec![companion.clone(), torch.clone()],
        remedies: move_companion.into_iter().chain([with_versions(&torch.name, row.torch.clone())]).collect(),
        refusal: Some(Cause::FrameworkConflict),
    })
}

/// If no release suits the toolkit, [`super::cuda_major`] considers another toolkit.
fn for_another_cuda(release: &Release, releases: &[Release], stack: &Stack) -> Option<Mismatch> {
    let needed = CudaUser::of(release.name.as_ref(), &release.version)?.cuda;
    let is_installed = stack.toolkits.iter().any(|toolkit| toolkit.version.major() == needed);
    if is_installed || find(releases, &format!("nvidia-cublas-cu{needed}")).is_some() {
        return None;
    }
    let cuda = stack.toolkit().version.major();
    let fitting = CudaUser::for_cuda(release.name.as_ref(), cuda)?;
    Some(Mismatch {
        message: format!("{} {} is for CUDA {needed}, not {cuda}", release.name, release.version),
        culprits: vec![release.clone()],
        remedies: vec![with_versions(&release.name, fitting.versions.clone())],
        refusal: None,
    })
}

fn crashing_triton(releases: &[Release]) -> Option<Mismatch> {
    let tensorflow = find(releases, "tensorflow")?;
    let triton = find(releases, "triton")?;
    let builds = Framework::Tensorflow.builds();
    let build = builds.iter().find(|build| build.series() == series_of(&tensorflow.version))?;
    let first = build.crashing_triton.as_ref().filter(|first| triton.version >= **first)?;
    let affected = builds.iter().filter(|build| build.crashing_triton.is_some());
    let others = affected.map(|build| VersionSpecifier::not_equals_star_version(Version::new(build.series())));
    Some(Mismatch {
        message: format!("importing triton {} crashes Python beside tensorflow {}", triton.version, tensorflow.version),
        culprits: vec![tensorflow.clone(), triton.clone()],
        remedies: vec![
            with_versions(&triton.name, VersionSpecifier::less_than_version(first.clone()).into()),
            with_versions(&tensorflow.name, others.collect()),
        ],
        refusal: Some(Cause::FrameworkConflict),
    })
}

/// From 0.11 on, the default index has torchcodec for CUDA 13 alone, so it has to come from where torch does.
/// Earlier releases there are for the CPU, and suit any build. It tells whether `wanted` has changed.
pub fn send_torchcodec_after_torch(releases: &[Release], wanted: &mut Wheels) -> bool {
    let torchcodec = find(releases, "torchcodec").filter(|it| it.version >= Version::new([0, 11]));
    let role = wanted.torch_index.as_ref().and_then(|variant| format!("pytorch-{variant}").parse::<Ident>().ok());
    match torchcodec.zip(role) {
        Some((torchcodec, role)) if !wanted.indexes.contains_key(&torchcodec.name) => {
            wanted.indexes.insert(torchcodec.name.clone(), role);
            true
        }
        _ => false,
    }
}
