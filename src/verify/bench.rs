//! What every check works with: the sandbox, what is in it, and turns on the GPU.

use std::collections::BTreeSet;

use tokio::sync::Semaphore;

use super::check::{Check, labelled};
use super::diagnose;
use super::survey::Survey;
use crate::host::Terminal;
use crate::host::docker::{Entry, Exec, Ran, Sandbox};
use crate::model::Result;
use crate::model::facts::Framework;
use crate::recipe::{Recipe, Tool};

/// Where the probes and what is made from them are kept.
pub const FOLDER: &str = "/cudabox-checks";
const RECIPE: &str = "/usr/share/cudabox/recipe.yaml";
/// Each process takes some hundreds of MB of the GPU's memory.
const SIDE_BY_SIDE: usize = 4;

pub const SOURCES: [(&str, &str); 4] = [
    ("probe.cu", include_str!("probes/probe.cu")),
    ("device_query.h", include_str!("probes/device_query.h")),
    ("link.cpp", include_str!("probes/link.cpp")),
    ("frameworks.py", include_str!("probes/frameworks.py")),
];

pub struct Bench<'a> {
    pub sandbox: Sandbox<'a>,
    pub survey: Survey,
    /// The recipe that cudabox built the image from, if it did.
    pub recipe: Option<Recipe>,
    pub unreadable_recipe: Option<String>,
    pub has_gpu: bool,
    pub terminal: &'a Terminal,
    turns: Semaphore,
}

impl<'a> Bench<'a> {
    pub async fn set_up(sandbox: Sandbox<'a>, terminal: &'a Terminal, has_gpu: bool) -> Result<Self> {
        let paths = SOURCES.map(|(name, _)| format!("{FOLDER}/{name}"));
        let sources = paths.iter().zip(SOURCES).map(|(path, (_, text))| Entry::File(path, text.as_bytes()));
        sandbox.container.put(&[Entry::Folder(FOLDER)].into_iter().chain(sources).collect::<Vec<_>>()).await?;

        let survey = Survey::take(&sandbox).await?;
        let text = sandbox.container.get(RECIPE).await?;
        let recipe = text.map(|text| Recipe::from_text(RECIPE, &String::from_utf8_lossy(&text))).transpose();
        let unreadable_recipe = recipe.as_ref().err().map(|error| error.finding.message.clone());
        let turns = Semaphore::new(if survey.cards.iter().any(|card| card.exclusive) { 1 } else { SIDE_BY_SIDE });
        Ok(Self { sandbox, survey, recipe: recipe.ok().flatten(), unreadable_recipe, has_gpu, terminal, turns })
    }

    pub async fn run(&self, exec: Exec) -> Result<Ran> {
        let _turn = self.turns.acquire().await;
        let ran = self.sandbox.run(exec).await?;
        self.terminal.detail(&ran.output);
        Ok(ran)
    }

    /// Runs a probe, which passes only if it also says what it did.
    pub async fn probe(&self, name: &str, exec: Exec) -> Result<(Check, Ran)> {
        let ran = self.run(exec).await?;
        let check = match labelled(&ran.output, "result").last().filter(|_| ran.succeeded()) {
            Some(result) => Check::passed(name, result).with_libraries(&ran.output),
            None => self.failure(name, &ran),
        };
        Ok((check, ran))
    }

    pub fn failure(&self, name: &str, ran: &Ran) -> Check {
        diagnose::failure(name, ran, &self.survey.cards)
    }

    /// `exec`, with `folder` first among the places where libraries are looked for.
    pub fn preferring(&self, folder: Option<&str>, exec: Exec) -> Exec {
        let Some(folder) = folder else { return exec };
        // An empty entry would stand for the working directory.
        exec.env("LD_LIBRARY_PATH", format!("{folder}:{}", self.survey.library_path).trim_end_matches(':'))
    }

    pub fn gpu_count(&self) -> usize {
        match (self.has_gpu, self.survey.cards.len()) {
            (false, _) => 0,
            (true, 0) => self.survey.nodes.max(1),
            (true, cards) => cards,
        }
    }

    /// Those that are found or promised.
    pub fn frameworks(&self) -> BTreeSet<Framework> {
        let promised = self.recipe.iter().flat_map(|recipe| recipe.frameworks.keys());
        promised.chain(&self.survey.frameworks).copied().collect()
    }

    /// Those that are promised, and those that are found and can work on this GPU.
    pub fn tools(&self) -> BTreeSet<Tool> {
        let found = self.survey.tools.iter().filter(|tool| **tool != Tool::Nvprof || !self.survey.outgrew_nvprof());
        self.recipe.iter().flat_map(|recipe| &recipe.cuda.tools).chain(found).copied().collect()
    }
}
