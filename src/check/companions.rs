//! The packages under `pip` that only some builds of a framework can run beside: torch's companions, and triton.

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement};

use super::packages::{applies, compact};
use crate::model::facts::{Companion, Framework, FrameworkBuild, overlap};
use crate::model::versions_of;
use crate::recipe::Recipe;

/// A companion that the recipe names.
pub struct NamedCompanion {
    pub name: PackageName,
    versions: VersionSpecifiers,
    /// The ranges of torch that its allowed releases were built for, within what the recipe allows of torch.
    torch: Vec<VersionSpecifiers>,
    rows: Vec<&'static Companion>,
}

impl NamedCompanion {
    /// Those that the table knows. With an override of torch, or a torch from the base, only `lock` can tell what fits.
    pub fn all(recipe: &Recipe) -> Vec<Self> {
        let Some(wanted) = recipe.frameworks.get(&Framework::Torch) else { return Vec::new() };
        if wanted.from_base || recipe.overrides.iter().any(|line| line.name.as_ref() == "torch") {
            return Vec::new();
        }
        let named = |line: &Requirement| {
            let of_project = Companion::all().iter().filter(|row| row.project == line.name);
            let versions = of_project.clone().next().and_then(|_| asked_versions(recipe, line))?;
            let rows: Vec<_> = of_project.filter(|row| overlap(&row.versions, &versions)).collect();
            let torch = rows.iter().map(|row| both(&row.torch_for(&versions), &wanted.version)).collect();
            (!rows.is_empty()).then(|| Self { name: line.name.clone(), versions, torch, rows })
        };
        recipe.pip.iter().filter_map(named).collect()
    }

    fn suits_release(&self, build: &FrameworkBuild) -> bool {
        self.torch.iter().any(|range| range.contains(&build.version))
    }

    /// The tables leave out some patch releases, for which a neighbour stands in.
    fn suits_series(&self, build: &FrameworkBuild) -> bool {
        let series = VersionSpecifier::equals_star_version(Version::new(build.series())).into();
        self.torch.iter().any(|range| overlap(range, &series))
    }
}

fn both(a: &VersionSpecifiers, b: &VersionSpecifiers) -> VersionSpecifiers {
    a.iter().chain(b.iter()).cloned().collect()
}

/// What a line of `pip` allows once it is overridden. `None` if it is not for this image.
fn asked_versions(recipe: &Recipe, line: &Requirement) -> Option<VersionSpecifiers> {
    let line = recipe.overrides.iter().find(|it| it.name == line.name).unwrap_or(line);
    applies(recipe, line).then(|| versions_of(line))
}

/// The builds of torch that suit every companion that the recipe names. It is empty if none does.
pub fn suited(recipe: &Recipe, builds: &[&'static FrameworkBuild]) -> Vec<&'static FrameworkBuild> {
    let named = NamedCompanion::all(recipe);
    let passing = |suits: fn(&NamedCompanion, &FrameworkBuild) -> bool| {
        Vec::from_iter(builds.iter().copied().filter(|build| named.iter().all(|companion| suits(companion, build))))
    };
    let exact = passing(NamedCompanion::suits_release);
    if exact.is_empty() { passing(NamedCompanion::suits_series) } else { exact }
}

/// Why a companion cannot run beside this build of torch.
pub fn against_torch(recipe: &Recipe, build: &FrameworkBuild) -> Option<String> {
    if build.framework != Framework::Torch {
        return None;
    }
    let companion = NamedCompanion::all(recipe).into_iter().find(|it| !it.suits_series(build))?;
    let label = format!("{}{}", companion.name, compact(&companion.versions));
    Some(match companion.rows[..] {
        [row] => {
            format!(
                "{label} was built for torch{}, not {}",
                compact(&row.torch_for(&companion.versions)),
                build.version
            )
        }
        _ => format!("no release of {label} was built for torch {}", build.version),
    })
}

/// Why the triton that the recipe names cannot run beside this build of TensorFlow.
pub fn against_tensorflow(recipe: &Recipe, build: &FrameworkBuild) -> Option<String> {
    let safe = VersionSpecifier::less_than_version(build.crashing_triton.clone()?).into();
    let lines = recipe.pip.iter().filter(|line| line.name.as_ref() == "triton");
    let versions = lines.filter_map(|line| asked_versions(recipe, line)).find(|versions| !overlap(versions, &safe))?;
    Some(format!("importing triton{} crashes Python beside {build}", compact(&versions)))
}
