//! Finds the smallest change that makes a refused recipe pass.
//!
//! If loosening one key is enough, that is the change. Otherwise every key is loosened, which always passes, and
//! each is put back where it can be, from the one that people mind most. Those left get the nearest value that passes.

use std::collections::BTreeSet;

use super::change::{Change, applied, settings};
use super::companions::NamedCompanion;
use super::frameworks::known_pythons;
use super::habits::refused_variables;
use super::packages::cuda_needs;
use super::{AvailableToolkits, Verdict, passes_among};
use crate::model::facts::{CudnnRelease, Distro, Framework, FrameworkBuild, ToolkitRelease};
use crate::model::version::{PythonVersion, VersionReq};
use crate::model::{brings_driver, listed};
use crate::recipe::{InstallMethod, Profile, Recipe};

/// One thing in a recipe that can be changed.
struct Knob {
    /// The value that rules out least.
    loose: Change,
    /// The values to suggest in its place, nearest first.
    exact: Vec<Change>,
}

impl Knob {
    fn new(loose: Change, exact: impl IntoIterator<Item = Change>) -> Self {
        Self { loose, exact: exact.into_iter().collect() }
    }

    fn switch(change: Change) -> Self {
        Self::new(change, [])
    }
}

/// Gives every error the same fix, which ends all of them.
pub fn suggest(recipe: &Recipe, offered: &AvailableToolkits, verdict: &mut Verdict) {
    let changes = search(recipe, offered, verdict);
    let set = settings(recipe, &changes);
    let words = listed(changes.iter().map(|change| change.in_words(recipe)), "and");
    for (position, finding) in verdict.findings.iter_mut().filter(|finding| finding.is_error()).enumerate() {
        finding.fix = match &finding.fix {
            _ if position > 0 && changes.len() > 1 => "the changes for the first error end this one too".into(),
            own if own.is_empty() || changes.len() > 1 => words.clone(),
            own if own.starts_with(&words) => own.clone(),
            own if words.contains(own.as_str()) => words.clone(),
            own => format!("{words}, or {own}"),
        };
        finding.set.clone_from(&set);
    }
}

fn search(recipe: &Recipe, offered: &AvailableToolkits, verdict: &Verdict) -> Vec<Change> {
    let passes = |changes: &[Option<Change>]| {
        let changed = applied(recipe, changes.iter().flatten());
        // What a source offers says nothing once the source or the OS is another.
        let routes = |recipe: &Recipe| recipe.cuda.toolkits.iter().map(|toolkit| toolkit.from).collect::<Vec<_>>();
        let same_sources = changed.os == recipe.os && routes(&changed) == routes(recipe);
        passes_among(&changed, if same_sources { offered } else { &[] })
    };
    let loosened = |knobs: &[Knob]| knobs.iter().map(|knob| Some(knob.loose.clone())).collect::<Vec<_>>();
    let mut knobs = mild(recipe, verdict);
    for knob in &knobs {
        // No route has all that the others have.
        if matches!(knob.loose, Change::InstallMethod(..)) || passes(&[Some(knob.loose.clone())]) {
            let mut values = knob.exact.iter().chain([&knob.loose]).cloned();
            if let Some(change) = values.find(|change| passes(&[Some(change.clone())])) {
                return vec![change];
            }
        }
    }
    if !passes(&loosened(&knobs)) {
        knobs.extend(drastic(recipe));
    }
    let mut changes = loosened(&knobs);
    let settle = |changes: &mut [Option<Change>], at: usize, values: &[Change]| {
        let Some(kept) = changes[at].take() else { return };
        for value in [None].into_iter().chain(values.iter().cloned().map(Some)) {
            changes[at] = value;
            if passes(changes) {
                return;
            }
        }
        changes[at] = Some(kept);
    };
    (0..knobs.len()).rev().for_each(|at| settle(&mut changes, at, &[]));
    (0..knobs.len()).rev().for_each(|at| settle(&mut changes, at, &knobs[at].exact));
    changes.into_iter().flatten().collect()
}

/// `values` from the nearest to `current` outwards, the newer first.
fn outwards<T: Ord>(values: impl IntoIterator<Item = T>, current: &T) -> impl Iterator<Item = T> {
    let sorted = BTreeSet::from_iter(values);
    let (below, up_to) = (sorted.range(..current).count(), sorted.range(..=current).count());
    let mut ranked: Vec<_> = sorted.into_iter().enumerate().collect();
    ranked.sort_by_key(|(at, _)| if *at < below { (below - at, true) } else { (at + 1 - up_to, false) });
    ranked.into_iter().map(|(_, value)| value)
}

/// Changes of version and of the way to install, from what people mind least.
fn mild(recipe: &Recipe, Verdict { stack, .. }: &Verdict) -> Vec<Knob> {
    let mut knobs = Vec::new();
    knobs.extend(recipe.gcc.iter().map(|_| Knob::switch(Change::AnyGcc)));
    knobs.extend(recipe.nccl.iter().filter_map(VersionReq::version).map(|_| Knob::switch(Change::AnyNccl)));
    let cudnn = |series| Change::Cudnn(VersionReq::Like(series));
    let releases = CudnnRelease::all().iter().map(|row| &row.cudnn);
    if let Some(chosen) = stack.cudnn.as_ref().filter(|it| it.wanted != VersionReq::Newest) {
        // As many parts as were asked for, up to the series.
        let parts = chosen.wanted.version().map_or(1, |asked| asked.parts().len().min(2));
        let nearest =
            outwards(releases.map(|it| it.cut(parts)), &chosen.version.cut(parts)).map(cudnn).collect::<Vec<_>>();
        knobs.push(Knob::new(Change::Cudnn(VersionReq::Newest), nearest));
    } else if stack.cudnn.is_none()
        && stack
            .frameworks
            .iter()
            .any(|it| it.uses_toolkit && (it.build.is_some() || it.framework.spec().needs_cudnn()))
    {
        let majors = BTreeSet::from_iter(releases.map(|it| it.cut(1)));
        knobs.push(Knob::new(Change::Cudnn(VersionReq::Newest), majors.into_iter().rev().map(cudnn)));
    }
    if let Some(python) = stack.python.as_ref().filter(|_| !recipe.frameworks.is_empty()) {
        let nearest = outwards(known_pythons(), &python.version).map(Change::Python).collect::<Vec<_>>();
        knobs.push(Knob::new(Change::Python(PythonVersion::new(&[3])), nearest));
    }
    for at in (0..stack.toolkits.len()).rev() {
        let routes = [InstallMethod::Nvidia, InstallMethod::Redist]
            .into_iter()
            .chain(recipe.os.own_cuda.iter().map(|_| InstallMethod::Distro));
        knobs.push(Knob::new(
            Change::InstallMethod(at, InstallMethod::Redist),
            routes.map(|route| Change::InstallMethod(at, route)),
        ));
    }
    for (at, toolkit) in stack.toolkits.iter().enumerate().rev() {
        let current = toolkit.version.series();
        let nearest = outwards(ToolkitRelease::series().map(|row| row.cuda.series()), &current);
        knobs.push(Knob::new(
            Change::Cuda(at, VersionReq::Newest),
            nearest.map(|it| Change::Cuda(at, VersionReq::Like(it))),
        ));
    }
    for chosen in stack.frameworks.iter().rev() {
        let (framework, wanted) = (chosen.framework, &recipe.frameworks[&chosen.framework]);
        if let Some(build) = chosen.build.filter(|_| !wanted.version.is_empty() || wanted.variant.is_some()) {
            let current = build.series();
            let nearest = outwards(framework.builds().iter().map(FrameworkBuild::series), &current);
            let exact = nearest.filter(|_| !wanted.version.is_empty()).map(|it| Change::Framework(framework, Some(it)));
            knobs.push(Knob::new(Change::Framework(framework, None), exact));
        }
    }
    if matches!(recipe.cuda.profile, Profile::Runtime | Profile::Compiler)
        && stack.frameworks.iter().any(|it| it.uses_toolkit)
    {
        knobs.push(Knob::switch(Change::Devel));
    }
    knobs.extend(recipe.cuda.tools.iter().map(|tool| Knob::switch(Change::NoTool(*tool))));
    knobs.extend(recipe.apt.iter().find(|it| brings_driver(&it.name)).map(|_| Knob::switch(Change::NoAptDrivers)));
    knobs.extend(refused_variables(recipe).map(|name| Knob::switch(Change::NoVariable(name.into()))));
    knobs.extend(recipe.archs.first().map(|_| Knob::switch(Change::NoArchs)));
    knobs
}

/// Changes to the OS or a machine, and those that give up something that was asked for.
fn drastic(recipe: &Recipe) -> Vec<Knob> {
    let mut systems: Vec<_> = Distro::all().iter().rev().collect();
    systems.sort_by_key(|os| os.family != recipe.os.family);
    // The oldest compiler and C library suit the most toolkits.
    let widest = Distro::all().iter().min_by_key(|os| (&os.glibc, &os.gcc_default)).expect("the table has rows");
    let mut knobs = vec![Knob::new(Change::Os(widest), systems.into_iter().map(Change::Os))];
    for (at, target) in recipe.targets.iter().enumerate().rev() {
        if let Some(driver) = &target.driver {
            let branches = outwards(ToolkitRelease::series().map(|row| row.driver_branch.clone()), driver);
            knobs.push(Knob::new(Change::Driver(at, None), branches.map(|branch| Change::Driver(at, Some(branch)))));
        }
    }
    // A framework's project is removed with the framework, below.
    let tied = cuda_needs(recipe).into_iter().filter(|need| Framework::of_project(need.name.as_ref()).is_none());
    knobs.extend(tied.rev().map(|need| Knob::switch(Change::NoPackage(need.name))));
    knobs.extend(NamedCompanion::all(recipe).into_iter().rev().map(|it| Knob::switch(Change::NoPackage(it.name))));
    knobs.extend(recipe.frameworks.keys().rev().map(|framework| Knob::switch(Change::NoFramework(*framework))));
    knobs.extend((1..recipe.cuda.toolkits.len()).rev().map(|at| Knob::switch(Change::NoToolkit(at))));
    knobs.extend((0..recipe.targets.len()).rev().map(|at| Knob::switch(Change::NoTarget(at))));
    knobs
}
