//! A command over all the entries of a matrix: which of them are skipped, and the table that sums it up.

use anstyle::AnsiColor;
use serde_json::{Value, json};

use super::Outcome;
use crate::check;
use crate::host::docker::Host;
use crate::host::{Context, Terminal};
use crate::model::{Cause, Error, ExitClass, Finding, Result, Severity, listed};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;
use crate::workflow::docker_hosts::DockerHosts;

#[derive(clap::Args)]
pub struct Hosts {
    /// Use this Docker engine: an address as in DOCKER_HOST, or a context. Repeat it to spread a matrix
    #[arg(long, value_name = "ENGINE")]
    host: Vec<Host>,
}

impl Hosts {
    pub fn is_empty(&self) -> bool {
        self.host.is_empty()
    }

    /// Where a recipe's base is looked at.
    pub fn first(&self, context: &Context) -> Context {
        self.host.first().map_or_else(|| context.clone(), |host| context.on(host))
    }

    pub async fn greet(&self, context: &Context) -> Result<DockerHosts> {
        DockerHosts::greet(context, &self.host).await
    }
}

pub struct Family {
    /// Each with the reason why it is impossible, if it is.
    entries: Vec<(Recipe, Option<String>)>,
}

impl Family {
    /// A recipe without a matrix is never skipped: its command refuses it.
    pub fn sift(recipes: Vec<Recipe>, terminal: &Terminal) -> Self {
        let mut entries = Vec::new();
        for recipe in recipes {
            let findings =
                recipe.entry.iter().filter(|_| !recipe.is_locked).flat_map(|_| check::check(&recipe).findings);
            let objection = findings.into_iter().find(Finding::is_error);
            let why = objection.as_ref().map(|finding| finding.message.clone());
            if let Some(Finding { cause, message, .. }) = objection {
                let skipped = Finding::new(Severity::Warning, cause, format!("skipped, since {message}"));
                terminal.about(recipe.entry_name()).emit(skipped.fix("list it under `matrix.exclude`"));
            }
            entries.push((recipe, why));
        }
        Self { entries }
    }

    pub fn possible(&self) -> Vec<&Recipe> {
        self.entries.iter().filter(|(_, why)| why.is_none()).map(|(recipe, _)| recipe).collect()
    }

    /// Refuses an impossible recipe that has no matrix, before anything is asked of Docker.
    pub fn accept(&self, terminal: &Terminal) -> Result<()> {
        if self.is_matrix() { Ok(()) } else { accept(&self.entries[0].0, terminal) }
    }

    pub fn is_matrix(&self) -> bool {
        self.entries[0].0.entry.is_some()
    }

    /// Runs `job` for one entry after another.
    pub async fn each<T>(&self, job: impl AsyncFn(&Recipe) -> Result<T>) -> Vec<Result<T>> {
        let mut results = Vec::new();
        for recipe in self.possible() {
            results.push(job(recipe).await);
        }
        results
    }

    /// The same for each possible entry that has its lock among `locks`.
    pub async fn each_locked(
        &self,
        locks: Vec<Result<Lock>>,
        job: impl AsyncFn(&Recipe, &Lock) -> Result<Outcome>,
    ) -> Vec<Result<Outcome>> {
        let mut results = Vec::new();
        for (recipe, lock) in self.possible().into_iter().zip(locks) {
            results.push(async { job(recipe, &lock?).await }.await);
        }
        results
    }

    /// Runs `job` on the engines for each possible entry that has its lock among `locks`.
    pub async fn spread(
        &self,
        engines: &DockerHosts,
        locks: &[Result<Lock>],
        job: impl AsyncFn(&Context, &Recipe, &Lock) -> Result<Outcome>,
    ) -> Vec<Result<Outcome>> {
        let pairs = self.possible().into_iter().zip(locks);
        let ready: Vec<_> = pairs.filter_map(|(recipe, lock)| Some((recipe, lock.as_ref().ok()?))).collect();
        let with_lock = async |context: &Context, recipe: &Recipe| {
            let (_, lock) =
                ready.iter().find(|(ready, _)| ready.entry_name() == recipe.entry_name()).expect("it is one of them");
            job(context, recipe, lock).await
        };
        let recipes: Vec<_> = ready.iter().map(|(recipe, _)| *recipe).collect();
        let mut done = engines.spread(&recipes, with_lock, |outcome| outcome.exit == 0).await.into_iter();
        let result = |lock: &Result<Lock>| match lock {
            Ok(_) => done.next().expect("one for each lock"),
            Err(error) => Err(error.clone()),
        };
        locks.iter().map(result).collect()
    }

    /// Takes a result for each possible entry. `done` is the table's word for one that went well.
    pub fn sum_up(&self, mut results: Vec<Result<Outcome>>, done: &str, terminal: &Terminal) -> Result<Outcome> {
        if !self.is_matrix() {
            return results.remove(0);
        }
        let (mut whole, mut rows, mut images) = (Outcome::default(), Vec::new(), None::<Vec<Value>>);
        let mut results = results.into_iter();
        for (recipe, why) in &self.entries {
            let (status, outcome) = match why.clone().ok_or_else(|| results.next().expect("one for each entry")) {
                Ok(why) => ("skipped", Outcome::default().in_short(why)),
                Err(Ok(outcome)) => (if outcome.exit == 0 { done } else { "failed" }, outcome),
                Err(Err(error)) => {
                    let message = error.finding.message.clone();
                    ("failed", Outcome::failure(&terminal.about(recipe.entry_name()), error).in_short(message))
                }
            };
            if outcome.exit > whole.exit {
                whole.exit = outcome.exit;
                whole.fields.extend(outcome.fields.get("error").map(|error| ("error".into(), error.clone())));
            }
            if let Some(Value::Array(own)) = outcome.fields.get("images") {
                images.get_or_insert_default().extend(own.clone());
            }
            rows.push((recipe.entry.as_ref().expect("it is a matrix"), status, outcome));
        }

        let width = rows.iter().map(|(entry, ..)| entry.name.len()).max().unwrap_or_default();
        let words = [(done, AnsiColor::Green), ("failed", AnsiColor::Red), ("skipped", AnsiColor::Yellow)];
        for (entry, status, outcome) in &rows {
            let colour = words.iter().find(|(word, _)| word == status).map_or(AnsiColor::Green, |(_, colour)| *colour);
            let line = format!(" {:width$}  {}", entry.name, outcome.short);
            terminal.styled_result(colour.on_default().bold(), &format!("{status:>11}"), line);
        }
        let counts = words.map(|(word, _)| (rows.iter().filter(|(_, status, _)| *status == word).count(), word));
        let tally = counts.iter().filter(|(count, _)| *count > 0).map(|(count, word)| format!("{count} {word}"));
        terminal.result(listed(tally, "and"));
        if self.possible().is_empty() {
            terminal.emit(*nothing_fits().finding);
            whole.exit = ExitClass::Refused as u8;
        }

        whole.fields.extend(images.map(|images| ("images".into(), images.into())));
        let entries = rows.into_iter().map(|(entry, status, outcome)| {
            let status = if status == done { "ok" } else { status };
            let mut row =
                json!({"name": entry.name, "values": entry.values, "status": status, "detail": outcome.short});
            outcome.fields.into_iter().for_each(|(key, value)| row[key] = value);
            row
        });
        Ok(whole.with("entries", entries.collect::<Vec<_>>()))
    }
}

/// Refuses a recipe by the tables, unless it has a lock that fits.
pub fn accept(recipe: &Recipe, terminal: &Terminal) -> Result<()> {
    if recipe.is_locked { Ok(()) } else { terminal.emit_or_fail(&check::check(recipe).findings, Severity::Error) }
}

pub fn nothing_fits() -> Error {
    Error::refused(Cause::NothingFits, "every entry is impossible", "change the values of `matrix`")
}
