//! Locks and builds one mix, and runs the command in it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;

use super::side::Key;
use super::{Answer, Mix, Pair};
use crate::build;
use crate::host::docker::{Ending, Engine, ImageId, Printed, Ran};
use crate::host::interactive::{self, Program};
use crate::host::{Context, Terminal};
use crate::model::{CacheKey, Cause, Error, ExitClass, ImageRef, Result, Sha256, Tail};
use crate::plan::lock::Lock;

/// How long Ctrl-C waits for the engine to remove the images.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(60);

pub struct Test<'a> {
    pub command: &'a [String],
    pub limit: Duration,
    pub options: &'a interactive::Options,
}

pub struct Trial {
    pub mix: Mix,
    pub answer: Answer,
    /// Not if its lock was refused, or if it came to the same image as an earlier mix.
    pub was_built: bool,
}

/// How the command ran, or why the mix cannot be installed.
type Tried = Result<Ran>;

pub fn answer(tried: &Tried) -> Answer {
    match tried {
        Ok(ran) if ran.succeeded() => Answer::Passed,
        Ok(_) => Answer::Failed,
        Err(_) => Answer::Skipped,
    }
}

pub fn ending(ran: &Ran) -> String {
    match ran.ending {
        Ending::Exited(status) => format!("it exited with status {status}"),
        Ending::TimedOut(limit) => format!("it was still running after {} s", limit.as_secs()),
    }
}

pub struct Trials<'a> {
    context: &'a Context,
    terminal: &'a Terminal,
    pair: &'a Pair,
    test: &'a Test<'a>,
    /// By the differences that decide packages.
    locks: BTreeMap<Mix, Result<Lock>>,
    /// By the hash of what was built.
    results: BTreeMap<CacheKey, Tried>,
    trials: Vec<Trial>,
    images: Images<'a>,
}

impl<'a> Trials<'a> {
    pub async fn new(context: &'a Context, terminal: &'a Terminal, pair: &'a Pair, test: &'a Test<'a>) -> Result<Self> {
        let run = Sha256::of(format!("{} {}", std::process::id(), jiff::Timestamp::now()));
        let images = Images { engine: context.engine().await?, run, tags: Vec::new() };
        let (locks, results, trials) = Default::default();
        let mut this = Self { context, terminal, pair, test, locks, results, trials, images };
        this.locks.insert(this.of_packages(&(0..pair.differences.len()).collect()), Ok(pair.bad.lock.clone()));
        this.locks.insert(Mix::new(), Ok(pair.good.lock.clone()));
        Ok(this)
    }

    fn of_packages(&self, mix: &Mix) -> Mix {
        let key = |at: &usize| &self.pair.differences[*at].key;
        let locks_steps = [&self.pair.good, &self.pair.bad]
            .iter()
            .any(|it| !it.lock.downloads.is_empty() || !it.lock.images.is_empty());
        let counts = |at: &usize| match key(at) {
            Key::Variable(_) => false,
            Key::Step(_) => locks_steps,
            _ => true,
        };
        mix.iter().copied().filter(counts).collect()
    }

    pub async fn lock(&mut self, mix: &Mix) -> Result<Lock> {
        let of_packages = self.of_packages(mix);
        if let Some(lock) = self.locks.get(&of_packages) {
            return lock.clone();
        }
        let mixed = self.pair.mix(mix);
        let recipe = mixed.recipe();
        let lock = crate::workflow::pipeline::lock(self.context, &recipe, Some(&mixed.preferences()), false).await.map(
            |mut lock| {
                mixed.restore_debs(&recipe, &mut lock);
                lock
            },
        );
        self.locks.insert(of_packages, lock.clone());
        lock
    }

    /// Fails only when the surroundings do.
    pub async fn run(&mut self, mix: &Mix) -> Result<Tried> {
        let count = self.pair.differences.len();
        let name = match mix.len() {
            0 => "GOOD".into(),
            taken if taken == count => "BAD".into(),
            1 => format!("GOOD with {}", self.pair.differences[*mix.first().unwrap_or(&0)].key),
            taken => format!("GOOD with {taken} of the {count}"),
        };
        let (spinner, built_before) = (self.terminal.spinner(&name), self.results.len());
        let tried = match self.lock(mix).await {
            Ok(lock) => self.result(mix, &lock).await?,
            Err(error) => Err(own_fault(error)?),
        };
        drop(spinner);
        if self.trials.iter().all(|trial| trial.mix != *mix) {
            match &tried {
                Ok(ran) if ran.succeeded() => self.terminal.status("Passed", name),
                Ok(ran) => self.terminal.status("Failed", format!("{name}: {}", ending(ran))),
                Err(error) => self.terminal.status("Skipped", format!("{name}: {}", error.finding.message)),
            }
            let was_built = self.results.len() > built_before;
            self.trials.push(Trial { mix: mix.clone(), answer: answer(&tried), was_built });
        }
        Ok(tried)
    }

    async fn result(&mut self, mix: &Mix, lock: &Lock) -> Result<Tried> {
        // A version that the solver had to move back gives an image that has been tried.
        let asked: Vec<_> = mix.iter().filter(|at| self.pair.differences[**at].is_asked).collect();
        let whole = CacheKey::new("bisect trial", (asked, Lock { date: Default::default(), ..lock.clone() }.to_text()));
        if let Some(tried) = self.results.get(&whole) {
            return Ok(tried.clone());
        }
        let recipe = match mix.len() == self.pair.differences.len() {
            true => self.pair.bad.recipe.clone(),
            false => self.pair.mix(mix).recipe(),
        };
        let tag = self.images.tag(whole);
        let tried = match crate::workflow::pipeline::build(
            self.context,
            &crate::plan::LockedRecipe::new(recipe.clone(), lock.clone()),
            &tag,
            &Default::default(),
        )
        .await
        {
            Ok(built) => Ok(self.command(&built.image.id).await?),
            Err(error) => Err(own_fault(error)?),
        };
        self.results.insert(whole, tried.clone());
        Ok(tried)
    }

    async fn command(&self, image: &ImageId) -> Result<Ran> {
        let Test { command, limit, options } = *self.test;
        let container = interactive::prepare(self.context, image, Program::Direct(command.to_vec()), options).await?;
        let told = self.context.terminal.findings().into_iter();
        told.filter(|finding| finding.cause == Cause::NoGpu).take(1).for_each(|finding| self.terminal.emit(finding));
        let status = container.status();
        // The command's stdin is closed at once.
        let (mut input, mut pieces) = container.start().await?;
        tokio::io::AsyncWriteExt::shutdown(&mut input).await.ok();
        let mut output = Tail::default();
        let finish = async {
            while let Some(Printed::Stdout(bytes) | Printed::Stderr(bytes)) = pieces.next().await {
                self.terminal.detail(&String::from_utf8_lossy(&bytes));
                output.push(&bytes);
            }
            status.await
        };
        let ending = match tokio::time::timeout(limit, finish).await {
            Ok(status) => Ending::Exited(status?.into()),
            Err(_) => Ending::TimedOut(limit),
        };
        Ok(Ran { ending, output: output.text() })
    }

    pub fn finish(self) -> Vec<Trial> {
        self.trials
    }
}

/// Gives back an error that is the mix's own, and fails with any other.
fn own_fault(error: Error) -> Result<Error> {
    if error.fault == ExitClass::External { Err(error) } else { Ok(error) }
}

/// The working tags. Images are removed by tag alone, since one of them may also be the user's own.
struct Images<'a> {
    engine: &'a Engine,
    run: Sha256,
    tags: Vec<ImageRef>,
}

impl Images<'_> {
    /// Each image stays until the end, so that the engine keeps the layers that later ones share.
    fn tag(&mut self, mix: CacheKey) -> ImageRef {
        let tag = ImageRef::known(format!("cudabox-bisect:{}-{}", self.run.short(), mix.short()));
        self.tags.extend([tag.clone(), build::packages_tag(&tag)]);
        tag
    }
}

impl Drop for Images<'_> {
    /// Blocks, because after Ctrl-C the process ends as soon as this returns.
    fn drop(&mut self) {
        let remove = async {
            for tag in &self.tags {
                self.engine.untag(tag).await;
            }
        };
        let runtime = tokio::runtime::Handle::current();
        tokio::task::block_in_place(|| runtime.block_on(tokio::time::timeout(REMOVAL_PATIENCE, remove))).ok();
    }
}
