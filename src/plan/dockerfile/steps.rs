//! The recipe's variables and steps, and how its image runs.

use std::time::Duration;

use super::syntax::{self, word};
use super::{Content, Draft, network};
use crate::model::{Account, SafeName};
use crate::plan::layers::Asset;
use crate::plan::{StageOutputs, Step};
use crate::recipe::{Destination, EnvValue, Healthcheck};

/// Where a download is before it is put in its place.
const DOWNLOADS: &str = "/tmp/download";

#[derive(Clone, Copy)]
pub(super) enum Supplied<'a> {
    Downloading,
    Stored(&'a StageOutputs),
}

/// For `chown`, with the group that Docker would choose.
pub fn owner(account: &Account) -> String {
    match (&account.group, account.user.as_str().parse::<u32>()) {
        (Some(_), _) => account.to_string(),
        (None, Ok(id)) => format!("{id}:{id}"),
        (None, Err(_)) => format!("{account}:"),
    }
}

/// Moves one downloaded file to its place.
pub fn placing(file: &str, to: &Destination, executable: bool) -> Vec<String> {
    let owning = to.owner.iter().map(|account| format!("chown {} {file}", owner(account)));
    let folder = to.path.rsplit_once('/').map(|(folder, _)| folder).filter(|folder| !folder.is_empty());
    let mode = format!("chmod {} {file}", if executable { 755 } else { 644 });
    let folder = folder.map(|folder| format!("mkdir -p {}", word(folder)));
    owning.chain([mode]).chain(folder).chain([format!("mv {file} {}", word(&to.path))]).collect()
}

pub fn account(account: &Account, workdir: Option<&str>) -> Vec<String> {
    let user = &account.user;
    let group = account.group.iter().filter(|group| *group != user && group.as_str().parse::<u32>().is_err());
    let add = format!("useradd --create-home --no-log-init --user-group --shell /bin/bash {user}");
    let mut commands = vec![format!("{{ id {user} > /dev/null 2>&1 || {add}; }}")];
    commands.extend(group.map(|group| format!("groupadd --force {group}")));
    commands.extend(
        workdir.map(|it| format!("find {} -maxdepth 0 -empty -exec chown {} {{}} +", word(it), owner(account))),
    );
    commands
}

impl Draft<'_> {
    pub(super) fn steps(&mut self, supplied: Supplied) {
        let plan = self.plan;
        self.block("What NVIDIA's runtime, CMake and torch read");
        self.line(syntax::env(&plan.runtime_env));
        if !plan.own_env.is_empty() {
            self.block("The recipe's variables");
            // One each, so that a variable can use those before it.
            plan.own_env.chunks(1).for_each(|variable| self.line(syntax::env(variable)));
        }
        for (title, number, step) in plan.titled_steps() {
            self.block(&title);
            let instruction = self.instruction(step, &format!("step-{number}"), supplied);
            self.step(&title, instruction);
        }
    }

    fn instruction(&mut self, step: &Step, name: &str, supplied: Supplied) -> String {
        let chown = |to: &Destination| to.owner.as_ref().map(|owner| format!("--chown={owner} ")).unwrap_or_default();
        match step {
            Step::Workdir(folder) => syntax::workdir(folder),
            Step::Account(user, workdir) => syntax::run(None, &account(user, workdir.as_deref())),
            Step::Implied { commands, .. } => syntax::run(None, commands),
            Step::Run { script, secrets } => {
                let mount = |secret| format!("--mount=type=secret,id={secret},required=true ");
                syntax::run_script(&secrets.iter().map(mount).collect::<String>(), script)
            }
            Step::Copy { from, to } => {
                let folder = self.input(name, Content::LocalFiles(from.clone()));
                syntax::copy_with(&chown(to), &format!("{folder}/{}", if from.is_folder { "" } else { "*" }), &to.path)
            }
            Step::CopyFrom { from, path, to, .. } => {
                let copy = match supplied {
                    Supplied::Stored(outputs) => outputs.copy(from, path),
                    Supplied::Downloading => None,
                };
                let from = match copy {
                    Some(copy) => {
                        // The comment makes the copied files part of the build's cache key.
                        self.line(format!("# {}", copy.files.archive.sha256));
                        copy.image.to_string()
                    }
                    None => from.to_string(),
                };
                let is_pattern = path.contains(['*', '?', '[']) && !to.path.ends_with('/');
                let folder = format!("{}{}", to.path, if is_pattern { "/" } else { "" });
                syntax::copy_with(&format!("--from={from} {}", chown(to)), path, &folder)
            }
            Step::Download { from, blob, to, executable } => {
                let name_there = SafeName::of(&from.file_name());
                let file = format!("{DOWNLOADS}/{name_there}");
                let (flags, fetch) = match (supplied, blob) {
                    (Supplied::Stored(_), Some(blob)) => {
                        let source = self.input(name, Content::Stored(*blob));
                        let mount = format!("--mount=type=bind,source={source},target=/.cudabox");
                        (Some(mount), format!("install -D /.cudabox {file}"))
                    }
                    _ => (
                        None,
                        format!("mkdir {DOWNLOADS} && {}", network::download(&word(&from.to_string()), &file, *blob)),
                    ),
                };
                let commands = [vec![fetch], placing(&file, to, *executable), vec![format!("rmdir {DOWNLOADS}")]];
                syntax::run(flags.as_deref(), &commands.concat())
            }
        }
    }

    /// What a stage has no use for.
    pub(super) fn ending(&mut self, records: &[Asset]) {
        let image = &self.plan.image;
        self.block("What this image was made from");
        records.iter().for_each(|record| self.asset(record));
        let labels: Vec<_> = image.labels.iter().map(|(name, value)| (name.clone(), EnvValue::text(value))).collect();
        let user = image.user.as_ref().map(ToString::to_string).or(self.base_user().map(SafeName::to_string));
        let lines = [
            (!labels.is_empty()).then(|| syntax::pairs("LABEL", &labels)),
            (!image.expose.is_empty()).then(|| format!("EXPOSE {}", Vec::from_iter(image.expose.clone()).join(" "))),
            image.healthcheck.as_ref().map(healthcheck),
            image.user.as_ref().and_then(Account::named_user).map(|_| "# hadolint ignore=DL3066".into()),
            user.map(|user| format!("USER {user}")),
            image.entrypoint.as_ref().map(|words| format!("ENTRYPOINT {}", syntax::list(words))),
            image.cmd.as_ref().map(|words| format!("CMD {}", syntax::list(words))),
        ];
        if lines.iter().any(Option::is_some) {
            self.block("How it runs");
            lines.into_iter().flatten().for_each(|line| self.line(line));
        }
    }
}

fn healthcheck(check: &Healthcheck) -> String {
    if check.command.is_empty() {
        return "HEALTHCHECK NONE".into();
    }
    let seconds = |time: Option<Duration>| time.map(|time| format!("{}s", time.as_secs()));
    let options = [
        ("interval", seconds(check.interval)),
        ("timeout", seconds(check.timeout)),
        ("start-period", seconds(check.start_period)),
        ("retries", check.retries.map(|count| count.to_string())),
    ];
    let options: String = options.into_iter().filter_map(|(name, it)| Some(format!("--{name}={} ", it?))).collect();
    format!("HEALTHCHECK {options}CMD {}", syntax::list(&check.command))
}
