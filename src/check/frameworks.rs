//! Chooses Python, and builds of the frameworks that suit it, the rest of the stack and each other.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashMap;

use pep440_rs::{Version, VersionSpecifier};

use super::builds::{self, Offer};
use super::newest::{Score, newest_that_fits};
use super::sharing::{clash, conflict, first_that_share};
use super::{ResolvedFramework, ResolvedPython, Stack, kernels, unlisted};
use crate::model::facts::{Framework, FrameworkBuild};
use crate::model::version::PythonVersion;
use crate::model::{Cause, Finding};
use crate::recipe::Recipe;

const OLDEST_PYTHON: u32 = 8;

/// Every series of Python that the tables know, newest first.
pub fn known_pythons() -> impl Iterator<Item = PythonVersion> {
    (OLDEST_PYTHON..=builds::newest_python()).rev().map(|minor| PythonVersion::new(&[3, minor]))
}

pub struct Chooser<'a> {
    recipe: &'a Recipe,
    stack: &'a Stack,
    /// For each framework that has builds in the tables, those that the recipe allows.
    listed: Vec<Vec<Offer>>,
    unlisted: Vec<Framework>,
    /// What the targets have against each build that was judged, which is the same under every Python.
    on_targets: RefCell<HashMap<*const FrameworkBuild, Vec<Finding>>>,
}

impl<'a> Chooser<'a> {
    pub fn new(recipe: &'a Recipe, stack: &'a Stack) -> Self {
        let (mut listed, mut unlisted) = (Vec::new(), Vec::new());
        for framework in recipe.frameworks.keys() {
            match builds::offers(recipe, stack, *framework) {
                none if none.is_empty() => unlisted.push(*framework),
                offers => listed.push(offers),
            }
        }
        Self { recipe, stack, listed, unlisted, on_targets: RefCell::default() }
    }

    /// Whether [`Self::choose`] finds no error.
    pub fn can_choose(&self) -> bool {
        !self.against_unlisted().any(|finding| finding.is_error())
            && self.pythons().iter().any(|python| self.picks(python).is_some())
    }

    pub fn choose(mut self) -> (Option<ResolvedPython>, Vec<ResolvedFramework>, Vec<Finding>) {
        if !self.recipe.wants_python() {
            return Default::default();
        }
        self.rank();
        let score = |python: &PythonVersion| Score::of(&self.judge(python).1);
        let ((version, mut chosen), mut findings) = newest_that_fits("Python", &self.pythons(), score, |python| {
            let (picks, mut findings) = self.judge(python);
            let each = || self.listed.iter().zip(&picks);
            findings.extend(each().filter_map(|(offers, pick)| self.held_back(offers, pick, &picks, python)));
            let chosen: Vec<_> = each().map(|(offers, pick)| self.chosen(offers, pick, python)).collect();
            ((python.clone(), chosen), findings)
        });
        let toolkit = self.stack.toolkit();
        let major = chosen.first().map_or(toolkit.version.major(), |first| first.cuda_major);
        chosen.extend(self.unlisted.iter().map(|framework| unlisted::chosen(self.recipe, toolkit, *framework, major)));
        chosen.sort_by_key(|chosen| chosen.framework);
        findings.extend(self.against_unlisted());
        (Some(ResolvedPython { standalone: version != self.recipe.os.python_default, version }), chosen, findings)
    }

    /// The versions that the recipe allows, newest first.
    fn pythons(&self) -> Vec<PythonVersion> {
        match &self.recipe.python {
            None => vec![self.recipe.os.python_default.clone()],
            Some(exact) if exact.parts().len() > 1 => vec![exact.clone()],
            Some(_) => known_pythons().collect(),
        }
    }

    fn against_unlisted(&self) -> impl Iterator<Item = Finding> {
        self.unlisted.iter().filter_map(|framework| unlisted::judge(self.recipe, self.stack.toolkit(), *framework))
    }

    /// Puts the best build of each framework first.
    fn rank(&mut self) {
        let (cuda, has_cards) = (&self.stack.toolkit().version, self.recipe.cards().next().is_some());
        for offers in &mut self.listed {
            offers.sort_by_cached_key(|Offer { build, on_default_index, .. }| {
                let unsure = has_cards && build.code.cubins.is_empty();
                // Of one release's builds, the newest that is not ahead of the toolkit.
                let nearness = (cuda.is_below(&build.cuda).then_some(&build.cuda), Reverse(&build.cuda));
                (build.cuda.major() != cuda.major(), !on_default_index, unsure, Reverse(&build.version), nearness)
            });
        }
    }

    fn picks(&self, python: &PythonVersion) -> Option<Vec<Offer>> {
        let working = |offers: &Vec<Offer>| {
            // Those that are known to suit this Python, before those that may.
            let (known, doubtful): (Vec<Offer>, _) =
                offers.iter().filter(|offer| offer.works(python)).partition(|it| it.against_python(python).is_none());
            Some([known, doubtful].concat()).filter(|all| !all.is_empty())
        };
        first_that_share(&self.listed.iter().map(working).collect::<Option<Vec<_>>>()?)
    }

    /// A build of each framework, or the nearest to one, and what stands against them.
    fn judge(&self, python: &PythonVersion) -> (Vec<Offer>, Vec<Finding>) {
        let mut findings = Vec::new();
        let picks = self.picks(python).unwrap_or_else(|| {
            // Each on its own: either one cannot work at all, or two cannot work together.
            let rank = |offer: &&Offer| (!offer.works(python), !offer.fits, offer.against_python(python).is_some());
            let picks: Vec<_> = self.listed.iter().filter_map(|it| it.iter().min_by_key(rank)).copied().collect();
            if picks.iter().all(|pick| pick.works(python)) {
                let mut pairs = picks.iter().enumerate().flat_map(|(at, b)| picks[..at].iter().map(move |a| (a, b)));
                findings.extend(pairs.find_map(|(a, b)| {
                    let finding = Finding::error(Cause::FrameworkConflict, conflict(a, b)?);
                    Some(finding.at(builds::place(self.recipe, b.build.framework)))
                }));
            }
            picks
        });
        for pick in &picks {
            findings.extend(self.objections(pick, python));
            findings.extend(self.other_major(pick));
        }
        (picks, findings)
    }

    fn objections(&self, offer: &Offer, python: &PythonVersion) -> Vec<Finding> {
        let mut findings = offer.objections(self.recipe, self.stack, python);
        let judge = || kernels::judge(self.recipe, offer.build);
        findings.extend_from_slice(self.on_targets.borrow_mut().entry(offer.build).or_insert_with(judge));
        findings
    }

    fn other_major(&self, pick: &Offer) -> Option<Finding> {
        let (build, own, cuda) = (pick.build, pick.build.cuda.major(), self.stack.toolkit().version.major());
        (own != cuda && !pick.uses_toolkit).then(|| {
            let message = format!(
                "{build} runs on the CUDA {own} that it brings, and cannot use extensions built with CUDA {cuda}"
            );
            Finding::warning(Cause::FrameworkToolkitMismatch, message)
                .fix(format!("to build extensions, set `cuda: {own}`"))
                .at(builds::place(self.recipe, build.framework))
        })
    }

    /// Says what is wrong with the release after the chosen one.
    fn held_back(&self, offers: &[Offer], pick: &Offer, picks: &[Offer], python: &PythonVersion) -> Option<Finding> {
        let (build, major) = (pick.build, pick.build.cuda.major());
        let newer = || offers.iter().filter(|other| other.build.version > build.version);
        let next =
            newer().min_by_key(|it| (!it.on_default_index, &it.build.version, it.build.cuda.major() != major))?;
        let others = || picks.iter().filter(|other| other.build.framework != build.framework);
        let objection = self.objections(next, python).into_iter().find(Finding::is_error);
        let reason = objection.map(|it| it.message).or_else(|| others().find_map(|other| conflict(next, other)));
        let reason = reason.or_else(|| {
            let theirs = next.build.cuda.major();
            (theirs != major).then(|| format!("{} is for CUDA {theirs}, not {major}", next.build))
        })?;
        let elsewhere = newer().find(|other| {
            (other.build.cuda.major() == major && !other.on_default_index)
                && other.works(python)
                && others().all(|pick| clash(other, pick).is_none())
        });
        let fix = elsewhere.map(|Offer { build, .. }| {
            format!("`torch: {}` takes a {} build from PyTorch's own index", build.version, build.variant)
        });
        let message = format!("{} is held back to {}: {reason}", build.framework, build.version);
        Some(Finding::note(Cause::HeldBack, message).fix(fix.unwrap_or_default()))
    }

    fn chosen(&self, offers: &[Offer], pick: &Offer, python: &PythonVersion) -> ResolvedFramework {
        let build = pick.build;
        let mut versions: Vec<_> = self.recipe.frameworks[&build.framework].version.iter().cloned().collect();
        if !versions.iter().any(builds::is_pin) {
            // Down from the chosen build, for as long as the same index has builds that fit as well.
            let same_index = |other: &&Offer| {
                if build.framework == Framework::Torch && pick.on_default_index {
                    other.on_default_index
                } else {
                    other.build.variant == build.variant
                }
            };
            let mut older: Vec<_> =
                offers.iter().filter(same_index).filter(|other| other.build.version <= build.version).collect();
            older.sort_by_key(|other| Reverse(&other.build.version));
            let run = older.iter().take_while(|it| it.build.cuda.major() == build.cuda.major() && it.works(python));
            let [major, minor] = build.series();
            let lowest = run.last().unwrap_or(&pick).build.series();
            versions.push(VersionSpecifier::greater_than_equal_version(Version::new(lowest)));
            versions.push(VersionSpecifier::less_than_version(Version::new([major, minor + 1])));
        }
        ResolvedFramework {
            framework: build.framework,
            build: Some(build),
            versions: versions.into_iter().collect(),
            cuda_major: build.cuda.major(),
            torch_index: (build.framework == Framework::Torch && !pick.on_default_index).then(|| build.variant.clone()),
            uses_toolkit: pick.uses_toolkit,
        }
    }
}
