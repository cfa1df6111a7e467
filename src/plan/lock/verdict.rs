//! A lock that is used: whether it fits its recipe, and the stack that it stands for.
//!
//! The tables change between releases. A lock was judged when it was made, and gives the same image under later ones.

use super::{Lock, first_archs, in_stage, inputs};
use crate::check::{self, Stack, Verdict};
use crate::model::facts::Framework;
use crate::model::{Cause, Error, Finding, Result, SafeName, Severity, listed};
use crate::recipe::Recipe;

impl Lock {
    /// The locked stack, and what today's tables say of it. That is at most a warning, unless the lock itself was made
    /// against the rules. A lock does not record `env`, so an error there is an edit that it never judged, and stays one.
    pub fn verdict(&self, recipe: &Recipe) -> Verdict {
        let mut verdict = self.judge(recipe);
        let is_vouched_for =
            |finding: &Finding| !(self.stack.as_is || (self.stack.env_judged && finding.cause == Cause::GpuHidden));
        for finding in verdict.findings.iter_mut().filter(|finding| finding.is_error() && is_vouched_for(finding)) {
            finding.severity = Severity::Warning;
            finding.message += "; the lock is used as it is";
        }
        verdict.findings.sort_by_key(|finding| finding.severity);
        verdict
    }

    fn judge(&self, recipe: &Recipe) -> Verdict {
        let offered: Vec<_> = self.stack.cuda.iter().map(|version| Some(vec![version.clone()])).collect();
        let settled = self.stack.base.as_ref().map(|base| base.settle(recipe));
        let mut verdict = check::check_among(settled.as_ref().unwrap_or(recipe), &offered);
        let stack = &mut verdict.stack;
        stack.toolkits.iter_mut().zip(&self.stack.gcc).for_each(|(toolkit, gcc)| toolkit.gcc = Some(gcc.clone()));
        if let (Some(cudnn), Some(version)) = (&mut stack.cudnn, &self.stack.cudnn) {
            cudnn.version = version.clone();
            cudnn.shared = self.stack.cudnn_shared;
        }
        if let (Some(python), Some(version)) = (&mut stack.python, &self.stack.python) {
            python.version = version.clone();
            python.standalone = self.files.iter().any(|file| file.layer == "python");
        }
        if !self.stack.archs.is_empty() {
            stack.archs = self.stack.archs.iter().filter_map(|arch| arch.as_str().parse().ok()).collect();
        } else if recipe.archs.is_empty() {
            stack.archs = first_archs::for_cards(recipe, &stack.toolkit().version);
        }
        verdict
    }

    /// Records what the tables and the readers decided, beside the packages.
    pub fn record_decisions(&mut self, recipe: &Recipe, stack: &Stack) {
        if recipe.archs.is_empty() {
            self.stack.archs = stack.archs.iter().map(|arch| SafeName::of(&arch.to_string())).collect();
        }
        self.stack.project_reader = recipe.reading.project.map(|reader| reader as u32);
        if recipe.reading.base != Default::default() {
            self.stack.base.get_or_insert_default().answers = Some(recipe.reading.base.clone());
        }
        if recipe.as_is {
            let mut strict = recipe.clone();
            strict.as_is = false;
            self.stack.as_is = !self.judge(&strict).is_possible();
        }
    }

    /// Whether they differ at most in their dates, and in decisions that only one of them records.
    pub fn has_versions_of(&self, other: &Self) -> bool {
        fn bare(lock: &Lock) -> Lock {
            let mut copy = Lock { date: Default::default(), ..lock.clone() };
            copy.stack.archs.clear();
            copy.stack.project_reader = None;
            copy.stack.as_is = false;
            copy.stack.env_judged = false;
            copy.stages = lock.stages.iter().map(|(name, stage)| (name.clone(), bare(stage))).collect();
            copy
        }
        bare(self) == bare(other)
    }

    /// Marks a recipe that this lock fits, so that no command refuses it by the tables alone.
    pub fn vouch_for(&self, mut recipe: Recipe) -> Recipe {
        let has_refused_edit = self.stack.env_judged && check::refused_variables(&recipe).next().is_some();
        recipe.is_locked = !self.stack.as_is && !has_refused_edit;
        recipe
    }

    /// The same, without reading the installers that the recipe names.
    pub fn fits_keys(&self, recipe: &Recipe) -> Result<()> {
        let now = inputs::asked(recipe);
        let mut moved = inputs::differences(&self.asked, &now);
        if moved.contains("frameworks") && self.differs_in_default_variant(recipe, &now) {
            moved.remove("frameworks");
        }
        if !self.asked.contains_key(inputs::CUPY) {
            moved.remove(inputs::CUPY);
        }
        if !moved.is_empty() {
            return Err(stale(listed(moved.iter().map(|key| format!("`{key}`")), "and")));
        }
        for (name, stage) in recipe.each_stage() {
            let own = self.stages.get(name).ok_or_else(|| stale("`stages`".into()))?;
            own.fits_keys(&stage).map_err(|error| in_stage(name, error))?;
        }
        Ok(())
    }

    /// A project's torch from the default index is asked for under the name that the tables have for that build.
    /// It is the same wheel when they gain, change or lose its row.
    fn differs_in_default_variant(&self, recipe: &Recipe, now: &inputs::LockInputs) -> bool {
        let torch = self.wheels.iter().find(|wheel| wheel.name.as_ref() == "torch" && wheel.torch_index.is_none());
        let (Some(torch), Some(wanted)) = (torch, recipe.frameworks.get(&Framework::Torch)) else { return false };
        let mut defaults =
            Framework::Torch.builds().iter().filter(|it| it.on_default_index && it.version == torch.version);
        let without_variant = |asked: &inputs::LockInputs| {
            let words = asked.get("frameworks").into_iter().flatten().flat_map(|line| line.split(' '));
            let is_variant = |word: &&str| word.strip_prefix("cu").is_some_and(|digits| digits.parse::<u16>().is_ok());
            Vec::from_iter(words.filter(|word| !is_variant(word)).map(String::from))
        };
        wanted.variant.as_ref().is_none_or(|variant| defaults.any(|build| build.variant == *variant))
            && without_variant(&self.asked) == without_variant(now)
    }
}

pub fn stale(what: String) -> Error {
    Error::refused(Cause::LockStale, format!("the lock is out of date: {what} changed"), "run `cudabox lock`")
}
