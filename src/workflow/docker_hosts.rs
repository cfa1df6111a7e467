//! Runs the entries of a matrix on several Docker hosts, one at a time on each.
//!
//! When a host stops answering, its entry is started again on another host.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries.

use std::collections::VecDeque;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;

use crate::host::Context;
use crate::host::docker::DockerHost;
use crate::model::facts::Arch;
use crate::model::{Cause, Error, Finding, Result};
use crate::plan::LockedRecipe;
use crate::recipe::Recipe;

/// How often a busy host is pinged. Pings are needed because a machine that is switched off does
/// not close its connections.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// How many pings in a row must fail, since a loaded host may be slow to answer once.
const MAX_MISSED_PINGS: usize = 3;

/// A Docker host, and its CPU architecture if that is known.
struct HostWorker {
    context: Context,
    arch: Option<Arch>,
}

/// The Docker hosts that a command may use. There is always at least one.
pub struct DockerHosts {
    workers: Vec<HostWorker>,
}

impl DockerHosts {
    /// Connects to `hosts`, or to the context's own host if there are none. A host that does not
    /// answer gets a warning, and it is an error only if none answers.
    pub(super) async fn connect(context: &Context, hosts: &[DockerHost]) -> Result<Self> {
        let mut contexts: Vec<_> = hosts
            .iter()
            .map(|host| context.with_docker_host(host))
            .collect();
        if hosts.is_empty() {
            contexts.push(context.clone());
        }
        let connect = async |context: Context| {
            Ok(HostWorker {
                arch: context.engine().await?.arch(),
                context,
            })
        };

        let mut workers = Vec::new();
        let mut errors: Vec<Error> = Vec::new();
        for result in join_all(contexts.into_iter().map(connect)).await {
            match result {
                Ok(worker) => workers.push(worker),
                Err(error) => errors.push(error),
            }
        }

        let fatal_error = if workers.is_empty() {
            errors.pop()
        } else {
            None
        };
        for Error { finding, .. } in errors {
            context
                .terminal
                .emit(Finding::warning(finding.cause, finding.message).with_fix(finding.fix));
        }
        match fatal_error {
            Some(error) => Err(error),
            None => Ok(Self { workers }),
        }
    }

    /// Uses only the context's own host, without connecting to it yet.
    pub(super) fn single(context: &Context) -> Self {
        Self {
            workers: vec![HostWorker {
                context: context.clone(),
                arch: None,
            }],
        }
    }

    pub(super) fn first(&self) -> &Context {
        &self.workers[0].context
    }

    pub(super) fn contexts(&self) -> impl Iterator<Item = &Context> {
        self.workers.iter().map(|worker| &worker.context)
    }

    /// Runs `job` for each entry that could be locked, and returns a result for every entry, in
    /// order. An entry that could not be locked has its locking error as its result.
    pub async fn run_each<T>(
        &self,
        entries: &[Result<LockedRecipe>],
        job: impl AsyncFn(&Context, &LockedRecipe) -> Result<T>,
        is_success: impl Fn(&T) -> bool,
    ) -> Vec<Result<T>> {
        let locked: Vec<_> = entries
            .iter()
            .filter_map(|entry| entry.as_ref().ok())
            .collect();
        let recipes: Vec<_> = locked.iter().map(|locked| &locked.recipe).collect();
        let job_by_index =
            async |context: &Context, index: usize| job(context, locked[index]).await;
        let mut results = self
            .schedule(&recipes, job_by_index, is_success)
            .await
            .into_iter();
        let result_of = |entry: &Result<LockedRecipe>| match entry {
            Ok(_) => results.next().expect("each locked entry has a result"),
            Err(error) => Err(error.clone()),
        };
        entries.iter().map(result_of).collect()
    }

    /// Runs `job` with the index of each recipe, and returns the results in the same order.
    ///
    /// If a job fails and its host no longer answers, the job is started again on another host.
    pub(super) async fn schedule<T>(
        &self,
        recipes: &[&Recipe],
        job: impl AsyncFn(&Context, usize) -> Result<T>,
        is_success: impl Fn(&T) -> bool,
    ) -> Vec<Result<T>> {
        let context_for = |worker: usize, index: usize| {
            self.workers[worker]
                .context
                .for_matrix_entry(recipes[index].entry_name())
        };
        let attempt = async |worker: usize, index: usize| {
            let context = context_for(worker, index);
            let end = match context.host() {
                Some(host) if self.workers.len() > 1 => {
                    context.terminal.status("Starting", format!("on {host}"));
                    run_while_host_answers(&context, job(&context, index), &is_success).await
                }
                _ => AttemptEnd::Finished(job(&context, index).await),
            };
            (worker, index, end)
        };

        let mut results: Vec<Option<Result<T>>> = recipes.iter().map(|_| None).collect();
        let mut waiting_recipes: VecDeque<_> = (0..recipes.len()).collect();
        let mut live_workers: Vec<_> = (0..self.workers.len()).collect();
        let mut idle_workers = live_workers.clone();
        let mut running_attempts = FuturesUnordered::new();
        loop {
            for worker in std::mem::take(&mut idle_workers) {
                let position = waiting_recipes
                    .iter()
                    .position(|index| self.may_run(worker, recipes[*index], &live_workers));
                match position.and_then(|position| waiting_recipes.remove(position)) {
                    Some(index) => running_attempts.push(attempt(worker, index)),
                    None => idle_workers.push(worker),
                }
            }

            let Some((worker, index, end)) = running_attempts.next().await else {
                break;
            };
            match end {
                AttemptEnd::Finished(result) => {
                    results[index] = Some(result);
                    idle_workers.push(worker);
                }
                AttemptEnd::HostLost(error) => {
                    let warning =
                        Finding::warning(Cause::Docker, format!("{error}; moving on without it"));
                    context_for(worker, index).terminal.emit(warning);
                    live_workers.retain(|other| *other != worker);
                    waiting_recipes.push_front(index);
                }
            }
        }

        let no_host = || {
            Err(Error::external(
                Cause::Docker,
                "no Docker host is left",
                "start one, and try again",
            ))
        };
        results
            .into_iter()
            .map(|result| result.unwrap_or_else(no_host))
            .collect()
    }

    /// Returns whether `worker` may run `recipe`. A recipe goes to a worker with a different CPU
    /// architecture only if no live worker has the right one.
    fn may_run(&self, worker: usize, recipe: &Recipe, live_workers: &[usize]) -> bool {
        let is_native = |worker: usize| self.workers[worker].arch == Some(recipe.arch);
        is_native(worker) || !live_workers.iter().copied().any(is_native)
    }
}

/// How one attempt to run a job on a host ended.
enum AttemptEnd<T> {
    Finished(Result<T>),
    HostLost(Error),
}

async fn run_while_host_answers<T>(
    context: &Context,
    job: impl Future<Output = Result<T>>,
    is_success: impl Fn(&T) -> bool,
) -> AttemptEnd<T> {
    let result = tokio::select! {
        result = job => result,
        error = wait_for_host_loss(context) => return AttemptEnd::HostLost(error),
    };
    if !result.as_ref().is_ok_and(is_success)
        && let Err(error) = ping(context).await
    {
        return AttemptEnd::HostLost(error);
    }
    AttemptEnd::Finished(result)
}

async fn ping(context: &Context) -> Result<()> {
    context.engine().await?.ping().await
}

/// Returns the last ping's error once the host has stopped answering.
async fn wait_for_host_loss(context: &Context) -> Error {
    let mut missed = 0;
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        let Err(error) = ping(context).await else {
            missed = 0;
            continue;
        };
        missed += 1;
        tracing::debug!(missed, "a Docker host did not answer a ping: {error}");
        if missed == MAX_MISSED_PINGS {
            return error;
        }
    }
}
