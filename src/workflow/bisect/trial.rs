//! Locks and builds one mix, and runs the command in its image.
//!
//! The test command passes in the good setup and fails in the bad one. A mix is the good setup with
//! some values taken from the bad one. Locking a mix pins the version of each package. A trial is
//! one run of the command in a mix.

use std::collections::BTreeMap;
use std::process;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::mixed_setup::MixedSetup;
use super::side::BisectKey;
use super::{DifferenceSet, SetupPair, TrialOutcome};
use crate::build::{self, BuildOptions};
use crate::host::cleanup::finish_blocking;
use crate::host::docker::{Engine, ExecOutput, ExecStatus, ImageId, OutputChunk};
use crate::host::interactive::{self, ContainerProgram};
use crate::host::{Context, Terminal};
use crate::model::{
    CacheKey, Cause, Error, ExitClass, ImageRef, LogError, OutputTail, Result, Sha256,
};
use crate::plan::LockedRecipe;
use crate::plan::lock::Lock;
use crate::workflow::pipeline;

/// How long to wait for Docker to remove the temporary images, for example after Ctrl-C.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(60);

/// The command that decides whether a mix passes, and how to run it.
pub struct TestCommand<'a> {
    pub command: &'a [String],
    pub timeout: Duration,
    pub options: &'a interactive::ContainerArgs,
}

/// The record of one mix that was tried.
pub struct BisectTrial {
    pub mix: DifferenceSet,
    pub outcome: TrialOutcome,
    /// Whether a build ran. None runs if the mix cannot be locked, or if it produces the same image
    /// as an earlier mix.
    pub was_built: bool,
}

/// The command's exit status and output, or the reason why the mix cannot be installed.
type TrialResult = Result<ExecOutput>;

pub fn outcome_of(result: &TrialResult) -> TrialOutcome {
    match result {
        Ok(run) if run.succeeded() => TrialOutcome::Passed,
        Ok(_) => TrialOutcome::Failed,
        Err(_) => TrialOutcome::Skipped,
    }
}

pub fn describe_exit(run: &ExecOutput) -> String {
    match run.status {
        ExecStatus::Exited(status) => format!("it exited with status {status}"),
        ExecStatus::TimedOut(limit) => format!("it was still running after {} s", limit.as_secs()),
    }
}

/// Runs trials, and reuses the locks and the results of earlier ones.
pub struct TrialRunner<'a> {
    context: &'a Context,
    terminal: &'a Terminal,
    pair: &'a SetupPair,
    test: &'a TestCommand<'a>,
    /// The locks so far, keyed by the differences that affect a lock.
    locks: BTreeMap<DifferenceSet, Result<Lock>>,
    /// The results so far, keyed by a hash of what was built.
    results: BTreeMap<CacheKey, TrialResult>,
    trials: Vec<BisectTrial>,
    images: TrialImages<'a>,
}

impl<'a> TrialRunner<'a> {
    pub async fn new(
        context: &'a Context,
        terminal: &'a Terminal,
        pair: &'a SetupPair,
        test: &'a TestCommand<'a>,
    ) -> Result<Self> {
        let run_id = Sha256::of(format!("{} {}", process::id(), Timestamp::now()));
        let images = TrialImages {
            engine: context.engine().await?,
            run_id,
            tags: Vec::new(),
        };
        let mut runner = Self {
            context,
            terminal,
            pair,
            test,
            locks: BTreeMap::new(),
            results: BTreeMap::new(),
            trials: Vec::new(),
            images,
        };

        let all_differences = (0..pair.differences.len()).collect();
        runner.locks.insert(
            runner.differences_affecting_lock(&all_differences),
            Ok(pair.bad.lock.clone()),
        );
        runner
            .locks
            .insert(DifferenceSet::new(), Ok(pair.good.lock.clone()));
        Ok(runner)
    }

    /// Returns those differences of `mix` that can change its lock.
    fn differences_affecting_lock(&self, mix: &DifferenceSet) -> DifferenceSet {
        let pins_step_inputs = |lock: &Lock| !lock.downloads.is_empty() || !lock.images.is_empty();
        let steps_affect_lock =
            pins_step_inputs(&self.pair.good.lock) || pins_step_inputs(&self.pair.bad.lock);
        let affects_lock = |index: &usize| match self.pair.differences[*index].key {
            BisectKey::Variable(_) => false,
            BisectKey::Step(_) => steps_affect_lock,
            _ => true,
        };
        mix.iter().copied().filter(affects_lock).collect()
    }

    /// Returns the lock of a mix, and resolves it if no earlier mix had the same packages.
    pub async fn lock(&mut self, mix: &DifferenceSet) -> Result<Lock> {
        let key = self.differences_affecting_lock(mix);
        if let Some(lock) = self.locks.get(&key) {
            tracing::debug!(?key, "reusing the lock of an earlier mix");
            return lock.clone();
        }
        tracing::debug!(?key, "locking a new mix");

        let setup = MixedSetup::new(self.pair, mix);
        let recipe = setup.recipe();
        // `false` is `update`: the preferred versions are kept where possible.
        let mut result =
            pipeline::lock(self.context, &recipe, Some(&setup.preferences()), false).await;
        if let Ok(lock) = &mut result {
            setup.restore_distro_debs(&recipe, lock);
        }
        self.locks.insert(key, result.clone());
        result
    }

    /// Tries a mix, and reports its outcome the first time.
    ///
    /// The outer error is a failure of Docker, the network or the like, which ends the bisection.
    pub async fn run(&mut self, mix: &DifferenceSet) -> Result<TrialResult> {
        let name = self.mix_label(mix);
        let builds_before = self.results.len();

        let spinner = self.terminal.spinner(&name);
        let result = match self.lock(mix).await {
            Ok(lock) => self.build_and_test(mix, &lock).await?,
            Err(error) => skip_unless_external(error)?,
        };
        drop(spinner);

        if self.trials.iter().all(|trial| trial.mix != *mix) {
            match &result {
                Ok(run) if run.succeeded() => self.terminal.status("Passed", name),
                Ok(run) => self
                    .terminal
                    .status("Failed", format!("{name}: {}", describe_exit(run))),
                Err(error) => self
                    .terminal
                    .status("Skipped", format!("{name}: {}", error.finding.message)),
            }
            let was_built = self.results.len() > builds_before;
            self.trials.push(BisectTrial {
                mix: mix.clone(),
                outcome: outcome_of(&result),
                was_built,
            });
        }
        Ok(result)
    }

    /// Returns the label of a mix in status lines, such as `GOOD with cuda`.
    fn mix_label(&self, mix: &DifferenceSet) -> String {
        let count = self.pair.differences.len();
        match mix.first() {
            None => "GOOD".into(),
            Some(_) if mix.len() == count => "BAD".into(),
            Some(only) if mix.len() == 1 => {
                format!("GOOD with {}", self.pair.differences[*only].key)
            }
            Some(_) => format!("GOOD with {} of the {count} differences", mix.len()),
        }
    }

    async fn build_and_test(&mut self, mix: &DifferenceSet, lock: &Lock) -> Result<TrialResult> {
        // Two mixes give the same image if the resolver had to undo a difference in versions.
        let recipe_changes: Vec<_> = mix
            .iter()
            .filter(|index| self.pair.differences[**index].is_in_recipe)
            .collect();
        let undated_lock = Lock {
            date: Default::default(),
            ..lock.clone()
        };
        let key = CacheKey::new("bisect trial", (recipe_changes, undated_lock.to_text()));
        if let Some(result) = self.results.get(&key) {
            tracing::debug!(%key, "reusing the result of an identical image");
            return Ok(result.clone());
        }
        tracing::debug!(%key, "building a new mix");

        let recipe = if mix.len() == self.pair.differences.len() {
            self.pair.bad.recipe.clone()
        } else {
            MixedSetup::new(self.pair, mix).recipe()
        };
        let locked = LockedRecipe::new(recipe, lock.clone());
        let tag = self.images.new_tag(key);
        let result =
            match pipeline::build(self.context, &locked, &tag, &BuildOptions::default()).await {
                Ok(built) => Ok(self.run_command(&built.image.id).await?),
                Err(error) => skip_unless_external(error)?,
            };
        self.results.insert(key, result.clone());
        Ok(result)
    }

    async fn run_command(&self, image: &ImageId) -> Result<ExecOutput> {
        tracing::debug!(%image, "running the test command");
        let program = ContainerProgram::Direct(self.test.command.to_vec());
        let container =
            interactive::create_container(self.context, image, program, self.test.options).await?;

        // The builds' warnings are hidden, but the user must know if the command has no GPU.
        let findings = self.context.terminal.findings();
        if let Some(no_gpu) = findings
            .into_iter()
            .find(|finding| finding.cause == Cause::NoGpu)
        {
            self.terminal.emit(no_gpu);
        }

        let status = container.status();
        let (mut stdin, mut chunks) = container.start().await?;
        stdin
            .shutdown()
            .await
            .log_error("close the command's stdin");

        let mut output = OutputTail::default();
        let wait_for_exit = async {
            while let Some(OutputChunk::Stdout(bytes) | OutputChunk::Stderr(bytes)) =
                chunks.next().await
            {
                self.terminal
                    .print_if_verbose(&String::from_utf8_lossy(&bytes));
                output.push(&bytes);
            }
            status.await
        };
        let exec_status = match timeout(self.test.timeout, wait_for_exit).await {
            Ok(status) => ExecStatus::Exited(status?.into()),
            Err(_) => ExecStatus::TimedOut(self.test.timeout),
        };
        Ok(ExecOutput {
            status: exec_status,
            output: output.text(),
        })
    }

    pub fn into_trials(self) -> Vec<BisectTrial> {
        self.trials
    }
}

/// Turns an error that the mix caused into a skipped trial. A failure of Docker, the network or the
/// disk stays an error.
fn skip_unless_external(error: Error) -> Result<TrialResult> {
    if error.exit_class == ExitClass::External {
        Err(error)
    } else {
        Ok(Err(error))
    }
}

/// The temporary tags of the trials' images, which are removed on drop.
///
/// Every image stays until the end, so that Docker keeps the layers that later trials share. Only
/// the tags are removed, because an image may also be one of the user's own.
struct TrialImages<'a> {
    engine: &'a Engine,
    run_id: Sha256,
    tags: Vec<ImageRef>,
}

impl TrialImages<'_> {
    fn new_tag(&mut self, key: CacheKey) -> ImageRef {
        let tag = ImageRef::new_unchecked(format!(
            "cudabox-bisect:{}-{}",
            self.run_id.short(),
            key.short()
        ));
        self.tags.extend([
            tag.clone(),
            build::unfinished_tag(&tag),
            build::preloaded_tag(&tag),
        ]);
        tag
    }
}

impl Drop for TrialImages<'_> {
    /// Blocks until the tags are gone, because after Ctrl-C the process ends when this returns.
    fn drop(&mut self) {
        let remove_tags = async {
            for tag in &self.tags {
                tracing::debug!(%tag, "removing a temporary tag");
                self.engine.untag(tag).await;
            }
        };
        finish_blocking(CLEANUP_TIMEOUT, remove_tags).log_error("remove the temporary images");
    }
}
