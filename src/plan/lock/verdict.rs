//! Checks whether a lock still matches its recipe, and recovers the stack that it describes.
//!
//! The compatibility tables change between releases. A lock was checked when it was made, and must
//! give the same image under later tables.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. The stack is
//! the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. `--as-is` locks
//! a recipe despite compatibility errors. A stage is a helper image that the main image copies
//! files from. The lock inputs are the recipe's values that affect which packages are installed. A
//! lock stores them in `asked`.

use super::{Lock, error_in_stage, first_archs, inputs, work_inputs};
use crate::check::{self, Stack, Verdict};
use crate::model::facts::Framework;
use crate::model::{Cause, Error, Finding, Result, SafeName, Severity, join_words};
use crate::recipe::Recipe;

impl Lock {
    /// Returns the locked stack and what the current tables say about it.
    ///
    /// Errors become warnings, with two exceptions. A lock made with `--as-is` keeps its errors. So
    /// does a variable in `env` that hides the GPUs: it would have failed the check at locking, so
    /// it was added later.
    pub fn verdict(&self, recipe: &Recipe) -> Verdict {
        let mut verdict = self.check_locked_stack(recipe);
        // `env_judged` means that the recipe's `env` was checked when the lock was made.
        let becomes_warning = |finding: &Finding| {
            !(self.stack.as_is || (self.stack.env_judged && finding.cause == Cause::GpuHidden))
        };
        for finding in verdict
            .findings
            .iter_mut()
            .filter(|finding| finding.is_error() && becomes_warning(finding))
        {
            finding.severity = Severity::Warning;
            finding.message += "; the lock is used as it is";
        }
        verdict.findings.sort_by_key(|finding| finding.severity);
        verdict
    }

    /// Checks the recipe against the current tables, with every choice fixed to the locked one.
    fn check_locked_stack(&self, recipe: &Recipe) -> Verdict {
        // Each toolkit is offered only its locked version.
        let available: Vec<_> = self
            .stack
            .cuda
            .iter()
            .map(|version| Some(vec![version.clone()]))
            .collect();
        let with_base = self.stack.base.as_ref().map(|base| base.apply_to(recipe));
        let mut recipe = with_base.unwrap_or_else(|| recipe.clone());
        // An older lock has nothing for run-time compilers, whatever the default is now.
        recipe.jit &= !self.stack.jit.is_empty();
        let recipe = &recipe;
        let mut verdict = match &self.conda {
            Some(conda) => conda.check(recipe, &available),
            None => check::check_among(recipe, &available),
        };

        let stack = &mut verdict.stack;
        stack.jit = self.stack.jit.clone();
        for (toolkit, gcc) in stack.toolkits.iter_mut().zip(&self.stack.gcc) {
            toolkit.gcc = Some(gcc.clone());
        }
        if let (Some(cudnn), Some(version)) = (&mut stack.cudnn, &self.stack.cudnn) {
            cudnn.version = version.clone();
            cudnn.shared = self.stack.cudnn_shared;
        }
        if let (Some(python), Some(version)) = (&mut stack.python, &self.stack.python) {
            python.version = version.clone();
            // Only a standalone Python, which is not the distro's, has a file in this layer.
            python.standalone = self.files.iter().any(|file| file.layer == "python");
        }
        if !self.stack.archs.is_empty() {
            stack.archs = self
                .stack
                .archs
                .iter()
                .filter_map(|arch| arch.as_str().parse().ok())
                .collect();
        } else if recipe.archs.is_empty() {
            stack.archs = first_archs::for_target_gpus(recipe, &stack.toolkit().version);
        }
        verdict
    }

    /// Records the decisions that a later release might make differently.
    pub fn record_decisions(&mut self, recipe: &Recipe, stack: &Stack) {
        if recipe.archs.is_empty() {
            self.stack.archs = stack
                .archs
                .iter()
                .map(|arch| SafeName::sanitize(&arch.to_string()))
                .collect();
        }
        // `evaluation` has what the recipe's YAML was interpreted with: the version of the rules
        // for `python.project`, and the base image's values for keys that the recipe leaves out.
        self.stack.project_reader = recipe.evaluation.project_reader.map(|reader| reader as u32);
        if recipe.evaluation.base != Default::default() {
            self.stack.base.get_or_insert_default().answers = Some(recipe.evaluation.base.clone());
        }
        if recipe.as_is {
            let mut strict = recipe.clone();
            strict.as_is = false;
            self.stack.as_is = !self.check_locked_stack(&strict).is_possible();
        }
    }

    /// Returns whether two locks are equal apart from their dates, the groups for `run`, and what
    /// older locks do not record.
    pub fn has_versions_of(&self, other: &Self) -> bool {
        fn versions_only(lock: &Lock) -> Lock {
            let mut copy = Lock {
                date: Default::default(),
                debs_date: None,
                python_first: None,
                base_debs: Default::default(),
                depends: Default::default(),
                ..lock.without_work()
            };
            copy.stack.archs.clear();
            copy.stack.jit.clear();
            copy.stack.project_reader = None;
            copy.stack.as_is = false;
            copy.stack.env_judged = false;
            copy.stages = lock
                .stages
                .iter()
                .map(|(name, stage)| (name.clone(), versions_only(stage)))
                .collect();
            copy
        }
        versions_only(self) == versions_only(other)
    }

    /// Marks a recipe that matches this lock as locked, so that no command refuses it only because
    /// the tables have changed.
    pub fn mark_locked(&self, mut recipe: Recipe) -> Recipe {
        let has_new_env_error =
            self.stack.env_judged && check::refused_variables(&recipe).next().is_some();
        recipe.is_locked = !self.stack.as_is && !has_new_env_error;
        recipe
    }

    /// Fails if the lock inputs of the recipe or of a stage have changed. It does not read the
    /// local installers that the recipe names.
    pub fn check_inputs_match(&self, recipe: &Recipe) -> Result<()> {
        let current = inputs::lock_inputs(recipe);
        let mut changed = inputs::changed_keys(&self.asked, &current);
        if changed.contains("frameworks") && self.differs_in_default_variant(recipe, &current) {
            changed.remove("frameworks");
        }
        // Locks from release 0.1.0 lack this key.
        if !self.asked.contains_key(inputs::CUPY_KEY) {
            changed.remove(inputs::CUPY_KEY);
        }
        if !changed.is_empty() {
            tracing::debug!(keys = ?changed, "the lock is stale");
            return Err(stale_lock_error(join_words(
                changed.iter().map(|key| format!("`{key}`")),
                "and",
            )));
        }
        if recipe.work.is_some()
            && self
                .work
                .as_ref()
                .is_none_or(|work| work.asked != work_inputs(recipe))
        {
            return Err(stale_lock_error("the dependency groups for `run`".into()));
        }
        for (name, stage) in recipe.stage_recipes() {
            let stage_lock = self
                .stages
                .get(name)
                .ok_or_else(|| stale_lock_error("`stages`".into()))?;
            stage_lock
                .check_inputs_match(&stage)
                .map_err(|error| error_in_stage(name, error))?;
        }
        Ok(())
    }

    /// Returns whether the `frameworks` inputs differ only in torch's variant, such as `cu128`,
    /// while torch comes from the default index.
    ///
    /// For a recipe with a Python project, the variant is looked up in the tables. An update to the
    /// tables can therefore change the variant although the wheel is the same.
    fn differs_in_default_variant(&self, recipe: &Recipe, current: &inputs::LockInputs) -> bool {
        let torch = self
            .wheels
            .iter()
            .find(|wheel| wheel.name.as_ref() == "torch" && wheel.torch_index.is_none());
        let (Some(torch), Some(request)) = (torch, recipe.frameworks.get(&Framework::Torch)) else {
            return false;
        };
        let mut default_index_builds = Framework::Torch
            .builds()
            .iter()
            .filter(|build| build.on_default_index && build.version == torch.version);
        let without_variant = |lock_inputs: &inputs::LockInputs| {
            let words = lock_inputs
                .get("frameworks")
                .into_iter()
                .flatten()
                .flat_map(|line| line.split(' '));
            let is_variant = |word: &&str| {
                word.strip_prefix("cu")
                    .is_some_and(|digits| digits.parse::<u16>().is_ok())
            };
            Vec::from_iter(words.filter(|word| !is_variant(word)).map(String::from))
        };
        request
            .variant
            .as_ref()
            .is_none_or(|variant| default_index_builds.any(|build| build.variant == *variant))
            && without_variant(&self.asked) == without_variant(current)
    }
}

/// Returns the error for a lock that is out of date because `what` changed.
pub fn stale_lock_error(what: String) -> Error {
    Error::refused(
        Cause::LockStale,
        format!("the lock is out of date: {what} changed"),
        "run `cudabox lock`",
    )
}
