//! Spreads the entries of a matrix over Docker engines, one at a time on each, and moves on when an engine dies.

use std::collections::VecDeque;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;

use crate::host::Context;
use crate::host::docker::Host;
use crate::model::facts::Arch;
use crate::model::{Cause, Error, Finding, Result};
use crate::recipe::Recipe;

/// A machine that is switched off closes no connection, so a busy engine is asked this often whether it lives.
const PULSE: Duration = Duration::from_secs(10);
/// A loaded engine may be slow to answer once.
const MAX_MISSED: usize = 3;

struct Worker {
    context: Context,
    arch: Option<Arch>,
}

/// The engines that answer.
pub struct DockerHosts(Vec<Worker>);

impl DockerHosts {
    /// With no `hosts`, the context's own engine. It fails only if none answers.
    pub async fn greet(context: &Context, hosts: &[Host]) -> Result<Self> {
        let mut contexts: Vec<_> = hosts.iter().map(|host| context.on(host)).collect();
        contexts.extend(hosts.is_empty().then(|| context.clone()));
        let greet = async |context: Context| Ok(Worker { arch: context.engine().await?.arch().await?, context });
        let (mut workers, mut errors) = (Vec::new(), Vec::<Error>::new());
        for greeted in join_all(contexts.into_iter().map(greet)).await {
            greeted.map_or_else(|error| errors.push(error), |worker| workers.push(worker));
        }
        let last = errors.pop_if(|_| workers.is_empty());
        for Error { finding, .. } in errors {
            context.terminal.emit(Finding::warning(finding.cause, finding.message).fix(finding.fix));
        }
        last.map_or(Ok(Self(workers)), Err)
    }

    pub fn first(&self) -> &Context {
        &self.0[0].context
    }

    pub fn contexts(&self) -> impl Iterator<Item = &Context> {
        self.0.iter().map(|worker| &worker.context)
    }

    /// Runs `job` for each recipe, and gives the results in the same order.
    ///
    /// Unless `went_well` says so of a result, it counts only if its engine still lives.
    pub async fn spread<T>(
        &self,
        recipes: &[&Recipe],
        job: impl AsyncFn(&Context, &Recipe) -> Result<T>,
        went_well: impl Fn(&T) -> bool,
    ) -> Vec<Result<T>> {
        let attempt = async |worker: usize, position: usize| {
            let context = self.0[worker].context.about(recipes[position].entry_name());
            let Some(host) = context.host().filter(|_| self.0.len() > 1) else {
                return (worker, position, Ok(job(&context, recipes[position]).await));
            };
            context.terminal.status("Starting", format!("on {host}"));
            let ended = tokio::select! {
                result = job(&context, recipes[position]) => match result.as_ref().is_ok_and(&went_well) {
                    true => Ok(result),
                    false => pulse(&context).await.map(|()| result),
                },
                death = watch(&context) => Err(death),
            };
            (worker, position, ended)
        };
        let mut results: Vec<Option<Result<T>>> = recipes.iter().map(|_| None).collect();
        let mut waiting: VecDeque<_> = (0..recipes.len()).collect();
        let mut alive: Vec<_> = (0..self.0.len()).collect();
        let (mut idle, mut running) = (alive.clone(), FuturesUnordered::new());
        loop {
            idle.retain(|worker| {
                let is_native = |worker: &usize, at: usize| self.0[*worker].arch == Some(recipes[at].arch);
                let suits = |at: &usize| is_native(worker, *at) || !alive.iter().any(|other| is_native(other, *at));
                let next = waiting.iter().position(suits).and_then(|at| waiting.remove(at));
                next.map(|position| running.push(attempt(*worker, position))).is_none()
            });
            let Some((worker, position, ended)) = running.next().await else { break };
            match ended {
                Ok(result) => {
                    results[position] = Some(result);
                    idle.push(worker);
                }
                Err(Error { finding, .. }) => {
                    let context = self.0[worker].context.about(recipes[position].entry_name());
                    let warning = Finding::warning(Cause::Docker, format!("{}; moving on without it", finding.message));
                    context.terminal.emit(warning);
                    alive.retain(|other| *other != worker);
                    waiting.push_front(position);
                }
            }
        }
        let none_left = || Err(Error::external(Cause::Docker, "no engine is left", "start one, and try again"));
        results.into_iter().map(|result| result.unwrap_or_else(none_left)).collect()
    }
}

async fn pulse(context: &Context) -> Result<()> {
    context.engine().await?.ping().await
}

/// Ends when the engine has died.
async fn watch(context: &Context) -> Error {
    let mut missed = 0;
    loop {
        tokio::time::sleep(PULSE).await;
        match pulse(context).await {
            Ok(()) => missed = 0,
            Err(error) if missed + 1 == MAX_MISSED => return error,
            Err(_) => missed += 1,
        }
    }
}
