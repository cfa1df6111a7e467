//! Checks the packages under `pip` that work with only some builds of a framework: triton, and
//! torch's companions such as torchvision.
//!
//! A companion is compiled against one torch release. A build is one release of a framework for one
//! CUDA version, such as torch 2.9.1 for CUDA 12.8. The tables are the compatibility data built
//! into cudabox. A series is a `major.minor` version, such as 12.9.

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement};

use super::packages::{applies, format_specifiers};
use crate::model::facts::{Framework, FrameworkBuild, TorchCompanion, specifiers_overlap};
use crate::model::versions_of;
use crate::recipe::Recipe;

/// A companion package of torch that the recipe lists under `pip`.
pub struct RequestedCompanion {
    pub name: PackageName,
    versions: VersionSpecifiers,
    /// The torch versions that this companion can be used with. There is one range for each of
    /// `rows`, narrowed to the torch versions that the recipe allows.
    torch: Vec<VersionSpecifiers>,
    /// The table rows for the companion's releases that match `versions`.
    rows: Vec<&'static TorchCompanion>,
}

impl RequestedCompanion {
    /// Returns the recipe's companion packages that the table knows.
    ///
    /// Returns none if torch is overridden or comes from the base image, because only `lock` can
    /// tell what fits then.
    pub fn all(recipe: &Recipe) -> Vec<Self> {
        let Some(requested) = recipe.frameworks.get(&Framework::Torch) else {
            return Vec::new();
        };
        if requested.from_base
            || recipe
                .overrides
                .iter()
                .any(|line| line.name.as_ref() == "torch")
        {
            return Vec::new();
        }
        let to_companion = |line: &Requirement| {
            let project_rows = TorchCompanion::all()
                .iter()
                .filter(|row| row.project == line.name);
            // A package that has no row in the table is not a companion.
            project_rows.clone().next()?;
            let versions = requested_versions(recipe, line)?;
            let rows: Vec<_> = project_rows
                .filter(|row| specifiers_overlap(&row.versions, &versions))
                .collect();
            let torch = rows
                .iter()
                // `torch_for` returns the torch versions that these releases were built for.
                .map(|row| intersection(&row.torch_for(&versions), &requested.version))
                .collect();
            (!rows.is_empty()).then(|| Self {
                name: line.name.clone(),
                versions,
                torch,
                rows,
            })
        };
        recipe.pip.iter().filter_map(to_companion).collect()
    }

    fn suits_release(&self, build: &FrameworkBuild) -> bool {
        self.torch
            .iter()
            .any(|range| range.contains(&build.version))
    }

    /// Returns whether the companion suits any torch release in the series of `build`, such as
    /// 2.9.* for 2.9.1. This is needed because the tables omit some patch releases.
    fn suits_series(&self, build: &FrameworkBuild) -> bool {
        let series = VersionSpecifier::equals_star_version(Version::new(build.series())).into();
        self.torch
            .iter()
            .any(|range| specifiers_overlap(range, &series))
    }
}

fn intersection(left: &VersionSpecifiers, right: &VersionSpecifiers) -> VersionSpecifiers {
    left.iter().chain(right.iter()).cloned().collect()
}

/// Returns the versions that a `pip` line allows after overrides, or `None` if its marker excludes
/// this image.
fn requested_versions(recipe: &Recipe, line: &Requirement) -> Option<VersionSpecifiers> {
    let line = recipe
        .overrides
        .iter()
        .find(|replacement| replacement.name == line.name)
        .unwrap_or(line);
    applies(recipe, line).then(|| versions_of(line))
}

/// Returns the torch builds that suit every companion package in the recipe, which may be none.
pub fn compatible_torch_builds(
    recipe: &Recipe,
    builds: &[&'static FrameworkBuild],
) -> Vec<&'static FrameworkBuild> {
    let companions = RequestedCompanion::all(recipe);
    let builds_where = |suits: fn(&RequestedCompanion, &FrameworkBuild) -> bool| {
        Vec::from_iter(
            builds
                .iter()
                .copied()
                .filter(|build| companions.iter().all(|companion| suits(companion, build))),
        )
    };
    let exact_matches = builds_where(RequestedCompanion::suits_release);
    if exact_matches.is_empty() {
        builds_where(RequestedCompanion::suits_series)
    } else {
        exact_matches
    }
}

/// Explains why a companion package cannot run with this torch build, if one cannot.
pub fn torch_conflict(recipe: &Recipe, build: &FrameworkBuild) -> Option<String> {
    if build.framework != Framework::Torch {
        return None;
    }
    let companion = RequestedCompanion::all(recipe)
        .into_iter()
        .find(|companion| !companion.suits_series(build))?;
    let label = format!(
        "{}{}",
        companion.name,
        format_specifiers(&companion.versions)
    );
    Some(match companion.rows[..] {
        [row] => {
            format!(
                "{label} was built for torch{}, not {}",
                format_specifiers(&row.torch_for(&companion.versions)),
                build.version
            )
        }
        _ => format!(
            "no release of {label} was built for torch {}",
            build.version
        ),
    })
}

/// Explains why the recipe's triton cannot run with this TensorFlow build, if it cannot.
pub fn tensorflow_conflict(recipe: &Recipe, build: &FrameworkBuild) -> Option<String> {
    // `crashing_triton` is the first triton series whose import crashes Python beside this build.
    let safe_triton_versions =
        VersionSpecifier::less_than_version(build.crashing_triton.clone()?).into();
    let lines = recipe
        .pip
        .iter()
        .filter(|line| line.name.as_ref() == "triton");
    let versions = lines
        .filter_map(|line| requested_versions(recipe, line))
        .find(|versions| !specifiers_overlap(versions, &safe_triton_versions))?;
    Some(format!(
        "importing triton{} crashes Python beside {build}",
        format_specifiers(&versions)
    ))
}
