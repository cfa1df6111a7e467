//! Decides which prebuilt wheels of an extension fit an image.
//!
//! A wheel that does not fit fails only when it is imported or run, so every doubt counts against a
//! wheel. A series is a major and minor version, such as 2.9.

mod label;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use pep440_rs::{Version, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement};

use crate::formats::wheel::Platform;
use crate::model::facts::{Arch, Framework, series_of};
use crate::model::version::CudaVersion;
use crate::model::{RedactedUrl, join_words, versions_of};
use label::BuildLabel;

/// The most alternatives that an explanation lists.
const MAX_SHOWN: usize = 8;

/// A wheel on a page of links or in a release, as far as its URL describes it.
#[derive(Clone, Debug)]
pub struct PrebuiltWheel {
    pub address: RedactedUrl,
    pub name: PackageName,
    pub version: Version,
    /// It is `None` if the label is not understood, or is not for CUDA.
    label: Option<BuildLabel>,
}

/// What a prebuilt wheel must fit.
pub struct WheelTarget {
    pub platform: Platform,
    /// The image's CUDA toolkit. It is `None` if only torch is to be compared.
    pub toolkit: Option<CudaVersion>,
    pub torch: Option<ImageTorch>,
}

/// The build of torch that an image has. `None` means that something is not known.
#[derive(Clone, Debug)]
pub struct ImageTorch {
    pub version: Version,
    cuda: Option<CudaVersion>,
    cxx11_abi: Option<bool>,
}

/// The first thing about a wheel that does not fit, in the order in which they are tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Misfit {
    Version,
    Platform,
    Label,
    Torch,
    Cuda,
    Abi,
}

/// Why none of a package's wheels fits, and what the user can do about it.
#[derive(Debug)]
pub struct NoFit {
    pub reason: String,
    pub fix: String,
}

impl ImageTorch {
    /// Describes a torch from PyTorch's index or from the default one. `cuda_runtime` is the
    /// version of the CUDA wheels that came with it.
    pub fn from_index(version: &Version, cuda_runtime: Option<CudaVersion>, arch: Arch) -> Self {
        let in_tables = Framework::Torch
            .builds()
            .iter()
            .find(|build| build.version == *version && build.is_on_default_index(arch));
        let cuda = match local_version(version) {
            Some(variant) => cuda_of_variant(&variant),
            None => in_tables.map(|build| build.cuda.clone()).or(cuda_runtime),
        };
        Self {
            version: version.clone(),
            cxx11_abi: official_abi(series_of(version), cuda.as_ref(), arch),
            cuda,
        }
    }

    /// Describes the torch of a base image or of a conda environment. `variant`, such as `cu128`,
    /// is what that torch says about its CUDA.
    pub fn preinstalled(version: &Version, variant: Option<&str>, arch: Arch) -> Self {
        if local_version(version).is_some_and(|local| cuda_of_variant(&local).is_some()) {
            return Self::from_index(version, None, arch);
        }
        Self {
            version: version.clone(),
            cuda: variant.and_then(cuda_of_variant),
            // Before 2.7, each distributor of torch chose its own ABI.
            cxx11_abi: (series_of(version) >= [2, 7]).then_some(true),
        }
    }
}

fn local_version(version: &Version) -> Option<String> {
    Some(version.to_string().split_once('+')?.1.to_owned())
}

fn cuda_of_variant(variant: &str) -> Option<CudaVersion> {
    label::cuda_version(variant.strip_prefix("cu")?)
}

/// Returns whether PyTorch's own CUDA build of a series uses the C++11 ABI.
fn official_abi(series: [u64; 2], cuda: Option<&CudaVersion>, arch: Arch) -> Option<bool> {
    if arch == Arch::Arm64 || series != [2, 6] {
        return Some(arch == Arch::Arm64 || series > [2, 6]);
    }
    // In 2.6, only the build for CUDA 12.6 had changed over.
    match cuda?.parts() {
        [12] => None,
        parts => Some(parts.starts_with(&[12, 6])),
    }
}

/// Returns whether code that was built with the CUDA `built` runs on the libraries of `installed`.
fn runs_on(built: &CudaVersion, installed: &CudaVersion) -> bool {
    // Before CUDA 11, each minor version had its own library names.
    if installed.major() < 11 {
        return built.series() == installed.series();
    }
    built.major() == installed.major() && !installed.is_below(built)
}

impl PrebuiltWheel {
    /// Returns `None` if the address is not that of a wheel.
    pub fn parse(address: &RedactedUrl) -> Option<Self> {
        let path = address.last_segments(usize::MAX).to_lowercase();
        let folders = Vec::from_iter(path.rsplit('/').skip(1));
        let file = address.file_name();
        let fields = Vec::from_iter(file.strip_suffix(".whl")?.split('-'));
        // A build number may come between the version and the three tags.
        let ([name, version, _, _, _] | [name, version, _, _, _, _]) = fields[..] else {
            return None;
        };
        let version: Version = version.parse().ok()?;
        let local = local_version(&version).unwrap_or_default();
        Some(Self {
            address: address.clone(),
            name: name.parse().ok()?,
            version,
            label: BuildLabel::parse(&local, &folders),
        })
    }

    pub fn names_torch(&self) -> bool {
        self.label.as_ref().is_some_and(|it| it.torch.is_some())
    }

    fn cuda(&self) -> Option<&CudaVersion> {
        self.label.as_ref()?.cuda.as_ref()
    }

    pub fn fits(&self, target: &WheelTarget) -> bool {
        self.misfit(target).is_none()
    }

    fn misfit(&self, target: &WheelTarget) -> Option<Misfit> {
        if target.platform.rank(&self.address.file_name()).is_none() {
            return Some(Misfit::Platform);
        }
        let (Some(label), Some(cuda)) = (&self.label, self.cuda()) else {
            return Some(Misfit::Label);
        };
        let torch = target.torch.as_ref();
        // A nightly or a vendor's build, such as `2.8.0a0`, lacks the ABI of the release.
        let release = torch.filter(|torch| !torch.version.any_prerelease());
        if label.torch.is_some() && label.torch != release.map(|it| series_of(&it.version)) {
            return Some(Misfit::Torch);
        }

        // torch loads its own CUDA libraries, and a package without it loads the toolkit's.
        let toolkit = target.toolkit.as_ref().filter(|_| label.torch.is_none());
        let fits_torch =
            |torch: &ImageTorch| torch.cuda.as_ref().is_some_and(|it| runs_on(cuda, it));
        if !(torch.is_none_or(fits_torch) && toolkit.is_none_or(|it| runs_on(cuda, it))) {
            return Some(Misfit::Cuda);
        }

        // A wheel that states no ABI was built against PyTorch's own build.
        let (series, torch) = label.torch.zip(torch)?;
        let abi = (label.cxx11_abi).or(official_abi(series, Some(cuda), target.platform.arch));
        (abi.is_none() || abi != torch.cxx11_abi).then_some(Misfit::Abi)
    }

    /// Returns why the wheel's own requirement on torch rules it out, if it does.
    pub fn conflict_with(&self, required: &Requirement, target: &WheelTarget) -> Option<String> {
        let versions = versions_of(required);
        let file = self.address.file_name();
        let torch = target.torch.as_ref().map(|torch| &torch.version);
        if let Some(torch) = torch.filter(|torch| !versions.contains(torch)) {
            return Some(format!(
                "{file} requires {required}, and the image has {torch}"
            ));
        }
        let series = Framework::Torch.builds().iter();
        let series = series.filter(|build| versions.contains(&build.version));
        let has_upper_bound = !versions.contains(&Version::new([u64::from(u32::MAX)]));
        let is_pinned =
            has_upper_bound && BTreeSet::from_iter(series.map(|build| build.series())).len() <= 1;
        (!self.names_torch() && !is_pinned)
            .then(|| format!("{file} needs torch, and does not say which one it was built for"))
    }
}

/// Returns those of a package's `wheels` that fit, best first. The best has the `preferred` version
/// or else the newest, and then the nearest CUDA.
pub fn fitting_wheels<'a>(
    wheels: &'a [PrebuiltWheel],
    versions: &VersionSpecifiers,
    preferred: Option<&Version>,
    target: &WheelTarget,
) -> Result<Vec<&'a PrebuiltWheel>, NoFit> {
    // As in pip, a pre-release counts only if it is asked for or if there is nothing else.
    let allows_prereleases = versions.iter().any(|it| it.any_prerelease())
        || wheels.iter().all(|wheel| wheel.version.any_prerelease());
    let misfit_of = |wheel: &PrebuiltWheel| {
        if !versions.contains(&wheel.version)
            || (wheel.version.any_prerelease() && !allows_prereleases)
        {
            return Some(Misfit::Version);
        }
        wheel.misfit(target)
    };
    let mut fitting = Vec::from_iter(wheels.iter().filter(|wheel| misfit_of(wheel).is_none()));
    if fitting.is_empty() {
        // The wheels that pass the most tests show best what would have to change.
        let misfit = wheels.iter().filter_map(misfit_of).max();
        let nearest = Vec::from_iter(wheels.iter().filter(|wheel| misfit_of(wheel) == misfit));
        return Err(explain(misfit, &nearest, versions, target));
    }
    let preferred = preferred.map(|version| version.clone().without_local());
    // The sort is stable, so the listing's order decides between equal wheels.
    fitting.sort_by_cached_key(|wheel| {
        let version = wheel.version.clone().without_local();
        Reverse((
            Some(&version) == preferred.as_ref(),
            version,
            wheel.cuda().cloned(),
            target.platform.rank(&wheel.address.file_name()),
        ))
    });
    Ok(fitting)
}

/// Lists the greatest few of `values`.
fn list<T: Ord>(values: impl IntoIterator<Item = T>, show: impl Fn(T) -> String) -> String {
    let values = BTreeSet::from_iter(values);
    let hidden = values.len().saturating_sub(MAX_SHOWN);
    let mut shown = Vec::from_iter(values.into_iter().skip(hidden).map(show));
    if hidden > 0 {
        shown.push(format!("{hidden} more"));
    }
    join_words(shown, "and")
}

fn explain(
    misfit: Option<Misfit>,
    nearest: &[&PrebuiltWheel],
    versions: &VersionSpecifiers,
    target: &WheelTarget,
) -> NoFit {
    let labels = nearest.iter().filter_map(|wheel| wheel.label.as_ref());
    let torch = target.torch.as_ref();
    let torch_name = torch.map_or("no torch".into(), |it| format!("torch {}", it.version));
    let (reason, fix) = match misfit {
        None => (
            "that address lists no wheel of it".to_owned(),
            "give a page that links to the `.whl` files, or a repository's releases on GitHub"
                .to_owned(),
        ),
        Some(Misfit::Version) => {
            let offered = nearest.iter().map(|it| it.version.clone().without_local());
            let offered = list(offered, |version| version.to_string());
            (
                format!(
                    "its wheels are for {offered}, and none is a release that meets `{versions}`"
                ),
                "ask for one of those versions".into(),
            )
        }
        Some(Misfit::Platform) => {
            let tags = nearest.iter().filter_map(|wheel| {
                let file = wheel.address.file_name();
                let mut fields = file.strip_suffix(".whl")?.rsplit('-');
                Some(format!("{1}-{0}", fields.next()?, fields.nth(1)?))
            });
            let machine = target.platform.arch.uname();
            let tags = list(tags.filter(|tag| tag.ends_with(machine)), |tag| tag);
            let offered = if tags.is_empty() {
                tags
            } else {
                format!(", only for {tags}")
            };
            (
                format!("there is none for {}{offered}", target.platform),
                "another `python` or `os` may have one".into(),
            )
        }
        Some(Misfit::Label) => (
            format!(
                "the name and the folder of {} do not show that it is for this CUDA and torch",
                nearest[0].address.file_name()
            ),
            "if you know that a wheel fits, put its URL under `pip`".into(),
        ),
        Some(Misfit::Torch) => {
            let offered = list(labels.filter_map(|label| label.torch), |[major, minor]| {
                format!("{major}.{minor}")
            });
            (
                format!(
                    "the wheels for this Python are for torch {offered}, and the image has {torch_name}"
                ),
                "name one of those versions of torch under `frameworks`".into(),
            )
        }
        Some(Misfit::Cuda) => {
            let offered = list(
                nearest.iter().filter_map(|it| it.cuda()),
                ToString::to_string,
            );
            let mut installed = Vec::from_iter(torch.map(|torch| match &torch.cuda {
                Some(cuda) => format!("{torch_name} for CUDA {cuda}"),
                None => format!("{torch_name} for an unknown CUDA"),
            }));
            if !nearest.iter().all(|wheel| wheel.names_torch()) {
                installed.extend(target.toolkit.iter().map(|cuda| format!("CUDA {cuda}")));
            }
            (
                format!(
                    "the nearest wheels are for CUDA {offered}, and the image has {}",
                    join_words(installed, "and")
                ),
                "choose another `cuda`, or another `variant` of torch".into(),
            )
        }
        Some(Misfit::Abi) => {
            let abi = match torch.and_then(|torch| torch.cxx11_abi) {
                Some(true) => "the C++11 ABI",
                Some(false) => "the pre-C++11 ABI",
                None => "an unknown C++ ABI",
            };
            (
                format!("{torch_name} has {abi}, and no wheel for it is known to have the same"),
                "if you know that a wheel fits, put its URL under `pip`".into(),
            )
        }
    };
    NoFit { reason, fix }
}
