//! Finds the smallest change that makes a failing recipe pass.
//!
//! If relaxing one key is enough, that is the change. Otherwise every key is relaxed, which always
//! passes. Then each key is restored where possible, starting with those that users care about
//! most. The keys that cannot be restored get the nearest value that passes.
//!
//! To relax a key is to give it the value that constrains the other versions least, such as `cuda:
//! latest`. The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and
//! frameworks. A target is a machine (a GPU and a driver) that the image must run on.
//!
//! A series is a `major.minor` version, such as 12.9.

use std::collections::BTreeSet;

use super::companions::RequestedCompanion;
use super::edit::{RecipeEdit, apply_edits, set_arguments};
use super::env::refused_variables;
use super::frameworks::known_pythons;
use super::packages::cuda_needs;
use super::{AvailableToolkits, Stack, Verdict, has_working_stack};
use crate::model::facts::{CudnnRelease, Distro, Framework, FrameworkBuild, ToolkitRelease};
use crate::model::version::{PythonVersion, VersionReq};
use crate::model::{installs_driver, join_words};
use crate::recipe::{InstallMethod, Profile, Recipe};

/// One value in a recipe that the search may change.
struct Adjustment {
    /// The change that constrains the stack least.
    relaxed: RecipeEdit,
    /// The specific changes to suggest instead, nearest to the current value first.
    specific_edits: Vec<RecipeEdit>,
}

impl Adjustment {
    fn new(relaxed: RecipeEdit, specific_edits: impl IntoIterator<Item = RecipeEdit>) -> Self {
        Self {
            relaxed,
            specific_edits: specific_edits.into_iter().collect(),
        }
    }

    /// Creates an adjustment that has only one possible change.
    fn single(edit: RecipeEdit) -> Self {
        Self::new(edit, [])
    }
}

/// Gives every error in `verdict` the same fix, which resolves all of them.
pub fn suggest_fix(recipe: &Recipe, offered: &AvailableToolkits, verdict: &mut Verdict) {
    let edits = search(recipe, offered, verdict);
    let overrides = set_arguments(recipe, &edits);
    let hint = join_words(
        edits.iter().map(|edit| edit.describe(recipe, &edits)),
        "and",
    );
    for (position, finding) in verdict
        .findings
        .iter_mut()
        .filter(|finding| finding.is_error())
        .enumerate()
    {
        let existing = &finding.fix;
        finding.fix = if position > 0 && edits.len() > 1 {
            "the changes for the first error fix this one too".into()
        } else if existing.is_empty() || edits.len() > 1 {
            hint.clone()
        } else if existing.starts_with(&hint) {
            existing.clone()
        } else if hint.contains(existing.as_str()) {
            hint.clone()
        } else {
            format!("{hint}, or {existing}")
        };
        finding.suggested_overrides.clone_from(&overrides);
    }
}

/// Returns the changes that make the recipe pass, found as the module comment describes.
fn search(recipe: &Recipe, offered: &AvailableToolkits, verdict: &Verdict) -> Vec<RecipeEdit> {
    // Returns whether the recipe passes with `edits` applied. A `None` in `edits` changes nothing.
    let passes = |edits: &[Option<RecipeEdit>]| {
        let changed = apply_edits(recipe, edits.iter().flatten());
        // The offered releases no longer apply once the install method or the OS changes.
        let methods = |recipe: &Recipe| {
            recipe
                .cuda
                .toolkits
                .iter()
                .map(|toolkit| toolkit.from)
                .collect::<Vec<_>>()
        };
        let same_sources = changed.os == recipe.os && methods(&changed) == methods(recipe);
        has_working_stack(&changed, if same_sources { offered } else { &[] })
    };

    let relax_all = |adjustments: &[Adjustment]| {
        adjustments
            .iter()
            .map(|adjustment| Some(adjustment.relaxed.clone()))
            .collect::<Vec<_>>()
    };
    let mut adjustments = version_adjustments(recipe, verdict);
    for adjustment in &adjustments {
        // No install method offers everything that the others do, so each one must be tried.
        if matches!(adjustment.relaxed, RecipeEdit::InstallMethod(..))
            || passes(&[Some(adjustment.relaxed.clone())])
        {
            let mut values = adjustment
                .specific_edits
                .iter()
                .chain([&adjustment.relaxed])
                .cloned();
            if let Some(edit) = values.find(|edit| passes(&[Some(edit.clone())])) {
                return vec![edit];
            }
        }
    }

    if !passes(&relax_all(&adjustments)) {
        adjustments.extend(last_resort_adjustments(recipe));
    }
    let mut edits = relax_all(&adjustments);
    // Drops one change if the recipe passes without it, or else replaces it with the first of
    // `values` that passes.
    let minimize_edit = |edits: &mut [Option<RecipeEdit>], index: usize, values: &[RecipeEdit]| {
        let Some(kept) = edits[index].take() else {
            return;
        };
        for value in [None].into_iter().chain(values.iter().cloned().map(Some)) {
            edits[index] = value;
            if passes(edits) {
                return;
            }
        }
        edits[index] = Some(kept);
    };
    for index in (0..adjustments.len()).rev() {
        minimize_edit(&mut edits, index, &[]);
    }
    for index in (0..adjustments.len()).rev() {
        minimize_edit(&mut edits, index, &adjustments[index].specific_edits);
    }
    edits.into_iter().flatten().collect()
}

/// Sorts `values` by their distance from `current`. Of two at the same distance, the newer comes
/// first.
fn nearest_first<T: Ord>(
    values: impl IntoIterator<Item = T>,
    current: &T,
) -> impl Iterator<Item = T> {
    let sorted = BTreeSet::from_iter(values);
    let count_below = sorted.range(..current).count();
    let count_up_to = sorted.range(..=current).count();
    let mut ranked: Vec<_> = sorted.into_iter().enumerate().collect();
    ranked.sort_by_key(|(index, _)| {
        if *index < count_below {
            (count_below - index, true)
        } else {
            (index + 1 - count_up_to, false)
        }
    });
    ranked.into_iter().map(|(_, value)| value)
}

/// Returns the adjustments to versions and install methods, starting with those that users care
/// about least.
fn version_adjustments(recipe: &Recipe, Verdict { stack, .. }: &Verdict) -> Vec<Adjustment> {
    let mut adjustments = Vec::new();
    if recipe.gcc.is_some() {
        adjustments.push(Adjustment::single(RecipeEdit::AutoGcc));
    }
    if recipe.nccl.as_ref().and_then(VersionReq::version).is_some() {
        adjustments.push(Adjustment::single(RecipeEdit::LatestNccl));
    }
    adjustments.extend(cudnn_adjustment(stack));
    if let Some(python) = &stack.python
        && !recipe.frameworks.is_empty()
    {
        let nearest = nearest_first(known_pythons(), &python.version)
            .map(RecipeEdit::Python)
            .collect::<Vec<_>>();
        adjustments.push(Adjustment::new(
            RecipeEdit::Python(PythonVersion::new(&[3])),
            nearest,
        ));
    }

    for index in (0..stack.toolkits.len()).rev() {
        // `own_cuda` is the version of the toolkit that the distribution packages, if known.
        let methods = [InstallMethod::Nvidia, InstallMethod::Redist]
            .into_iter()
            .chain(recipe.os.own_cuda.iter().map(|_| InstallMethod::Distro));
        adjustments.push(Adjustment::new(
            RecipeEdit::InstallMethod(index, InstallMethod::Redist),
            methods.map(|method| RecipeEdit::InstallMethod(index, method)),
        ));
    }
    for (index, toolkit) in stack.toolkits.iter().enumerate().rev() {
        let current = toolkit.version.series();
        let nearest = nearest_first(
            ToolkitRelease::series().map(|release| release.cuda.series()),
            &current,
        );
        adjustments.push(Adjustment::new(
            RecipeEdit::Cuda(index, VersionReq::Newest),
            nearest.map(|series| RecipeEdit::Cuda(index, VersionReq::Prefix(series))),
        ));
    }

    for chosen in stack.frameworks.iter().rev() {
        let framework = chosen.framework;
        let requested = &recipe.frameworks[&chosen.framework];
        if let Some(build) = chosen.build
            && (!requested.version.is_empty() || requested.variant.is_some())
        {
            let current = build.series();
            let nearest = nearest_first(
                framework.builds().iter().map(FrameworkBuild::series),
                &current,
            );
            let specific_edits = nearest
                .filter(|_| !requested.version.is_empty())
                .map(|series| RecipeEdit::Framework(framework, Some(series)));
            adjustments.push(Adjustment::new(
                RecipeEdit::Framework(framework, None),
                specific_edits,
            ));
        }
    }

    if matches!(recipe.cuda.profile, Profile::Runtime | Profile::Compiler)
        && stack
            .frameworks
            .iter()
            .any(|resolved| resolved.uses_toolkit)
    {
        adjustments.push(Adjustment::single(RecipeEdit::Devel));
    }
    adjustments.extend(
        recipe
            .cuda
            .tools
            .iter()
            .map(|tool| Adjustment::single(RecipeEdit::RemoveTool(*tool))),
    );
    if recipe
        .apt
        .iter()
        .any(|package| installs_driver(&package.name))
    {
        adjustments.push(Adjustment::single(RecipeEdit::RemoveAptDrivers));
    }
    adjustments.extend(
        refused_variables(recipe)
            .map(|name| Adjustment::single(RecipeEdit::RemoveVariable(name.into()))),
    );
    if !recipe.archs.is_empty() {
        adjustments.push(Adjustment::single(RecipeEdit::RemoveArchs));
    }
    adjustments
}

/// Returns the adjustment that changes a pinned cuDNN version. If the recipe has no cuDNN but a
/// framework needs one in the image, the adjustment adds cuDNN.
fn cudnn_adjustment(stack: &Stack) -> Option<Adjustment> {
    let change_to = |series| RecipeEdit::Cudnn(VersionReq::Prefix(series));
    let releases = CudnnRelease::all().iter().map(|row| &row.cudnn);
    let Some(chosen) = &stack.cudnn else {
        let is_needed = stack.frameworks.iter().any(|resolved| {
            resolved.uses_toolkit
                && (resolved.build.is_some() || resolved.framework.spec().needs_cudnn())
        });
        if !is_needed {
            return None;
        }
        let majors = BTreeSet::from_iter(releases.map(|version| version.truncated(1)));
        return Some(Adjustment::new(
            RecipeEdit::Cudnn(VersionReq::Newest),
            majors.into_iter().rev().map(change_to),
        ));
    };
    if chosen.wanted == VersionReq::Newest {
        return None;
    }

    // Suggest as many version components as the recipe has, up to `major.minor`.
    let component_count = chosen
        .wanted
        .version()
        .map_or(1, |stated| stated.parts().len().min(2));
    let current = chosen.version.truncated(component_count);
    let nearest = nearest_first(
        releases.map(|version| version.truncated(component_count)),
        &current,
    );
    Some(Adjustment::new(
        RecipeEdit::Cudnn(VersionReq::Newest),
        nearest.map(change_to),
    ))
}

/// Returns the adjustments that change the OS or a target, or remove something from the recipe.
fn last_resort_adjustments(recipe: &Recipe) -> Vec<Adjustment> {
    let mut distros: Vec<_> = Distro::all().iter().rev().collect();
    distros.sort_by_key(|os| os.family != recipe.os.family);
    // The oldest compiler and C library work with the most toolkits.
    let most_compatible = Distro::all()
        .iter()
        .min_by_key(|os| (&os.glibc, &os.gcc_default))
        .expect("the table has rows");
    let mut adjustments = vec![Adjustment::new(
        RecipeEdit::Os(most_compatible),
        distros.into_iter().map(RecipeEdit::Os),
    )];
    for (index, target) in recipe.targets.iter().enumerate().rev() {
        if let Some(driver) = &target.driver {
            // `driver_branch` is the first driver branch that can compile a release's PTX.
            let branches = nearest_first(
                ToolkitRelease::series().map(|release| release.driver_branch.clone()),
                driver,
            );
            adjustments.push(Adjustment::new(
                RecipeEdit::Driver(index, None),
                branches.map(|branch| RecipeEdit::Driver(index, Some(branch))),
            ));
        }
    }
    // A framework's own package is skipped here, because it is removed with the framework below.
    let cuda_packages = cuda_needs(recipe)
        .into_iter()
        .filter(|need| Framework::of_project(need.name.as_ref()).is_none());
    adjustments.extend(
        cuda_packages
            .rev()
            .map(|need| Adjustment::single(RecipeEdit::RemovePackage(need.name))),
    );
    adjustments.extend(
        RequestedCompanion::all(recipe)
            .into_iter()
            .rev()
            .map(|companion| Adjustment::single(RecipeEdit::RemovePackage(companion.name))),
    );
    adjustments.extend(
        recipe
            .frameworks
            .keys()
            .rev()
            .map(|framework| Adjustment::single(RecipeEdit::RemoveFramework(*framework))),
    );
    adjustments.extend(
        (1..recipe.cuda.toolkits.len())
            .rev()
            .map(|index| Adjustment::single(RecipeEdit::RemoveToolkit(index))),
    );
    adjustments.extend(
        (0..recipe.targets.len())
            .rev()
            .map(|index| Adjustment::single(RecipeEdit::RemoveTarget(index))),
    );
    adjustments
}
