//! Converts the commands in a `RUN` instruction that create a virtual environment, including
//! `uv sync`.
//!
//! A recipe is the YAML file from which cudabox builds an image. A step is a command, copy or
//! download in the recipe's `steps` list. /opt/venv is the one Python environment of an image that
//! cudabox builds.

use serde_json::json;

use super::DockerfileContext;
use super::run::{Disposition, RunState};
use super::shell::quote;
use super::stage::{DockerfileStage, resolve_path};
use crate::files;
use crate::model::{LogError, pattern};

pub const VENV: &str = "/opt/venv";

impl DockerfileStage {
    /// Imports a `uv sync` with the arguments `words`. The project's dependencies become a key, and
    /// installing the project itself becomes a step.
    pub fn import_uv_sync(
        &mut self,
        words: &[String],
        state: &RunState,
        context: &DockerfileContext,
    ) -> Disposition {
        // Matches the options that can be ignored, such as `--frozen` and `--no-dev`.
        let harmless_option = pattern!(
            r"\A(-[qv]+|--(frozen|locked|no-dev|no-cache|no-progress|compile-bytecode|inexact|active|link-mode=\w+))\z"
        );
        let mut extras = Vec::new();
        // The options for `pip install .`, or `None` if the project itself is not installed.
        let mut install_options = Some("--no-deps -e");
        let mut words = words.iter().map(String::as_str);
        while let Some(word) = words.next() {
            match word {
                "--extra" => extras.extend(words.next()),
                "--no-install-project" | "--no-install-workspace" => install_options = None,
                "--no-editable" => install_options = install_options.and(Some("--no-deps")),
                _ if word.starts_with("--extra=") => extras.push(&word["--extra=".len()..]),
                _ if harmless_option.is_match(word) => {}
                _ => return Disposition::Kept,
            }
        }

        let Some(file) = self.context_path_of("pyproject.toml", state, context) else {
            return Disposition::Kept;
        };
        let mut project =
            json!({"project": file.rsplit_once('/').map_or(".", |(folder, _)| folder)});
        if !extras.is_empty() {
            project["extras"] = json!(extras);
        }
        let mut python_key_to_validate = project.clone();
        if let Some(version) = &self.packages.python {
            python_key_to_validate["version"] = json!(version);
        }
        let is_second_project = self
            .packages
            .project
            .as_ref()
            .is_some_and(|known| known["project"] != project["project"]);
        let may_use_other_venv = is_second_project || self.history.has_own_venv;
        if may_use_other_venv
            || state.sets_variables
            || state.has_secrets
            || !context.recipe_accepts("python", &python_key_to_validate)
        {
            return Disposition::Kept;
        }

        self.packages.project = Some(project);
        let venv_path = self
            .env
            .get("UV_PROJECT_ENVIRONMENT")
            .map_or(".venv", String::as_str)
            .to_owned();
        let mut commands = Vec::new();
        if self.venvs.is_empty()
            && !venv_path.starts_with("/usr")
            && let Disposition::Replaced(link) = self.import_venv(&[venv_path], None, state)
        {
            commands.push(link);
        }
        self.packages.wants_python = true;
        // Like uv, do not install a project that has no build system.
        let pyproject = files::read_source(&context.folder.join(file), 1 << 20)
            .ok_or_log("read pyproject.toml");
        let is_package = pyproject.is_some_and(|source| source.text.contains("[build-system]"));
        if is_package && let Some(install_options) = install_options {
            commands.push(format!("pip install {install_options} ."));
        }
        if commands.is_empty() {
            Disposition::Dropped
        } else {
            Disposition::Replaced(commands.join(" && "))
        }
    }

    /// Imports a command that creates a virtual environment. It becomes a link to /opt/venv, which
    /// keeps the Dockerfile's paths working.
    pub fn import_venv(
        &mut self,
        words: &[String],
        python: Option<&str>,
        state: &RunState,
    ) -> Disposition {
        let mut python = python;
        let mut name = None;
        let mut words = words.iter();
        while let Some(word) = words.next() {
            match word.as_str() {
                "--python" | "-p" => python = words.next().map(String::as_str),
                "--prompt" => drop(words.next()),
                _ if word.starts_with("--python=") => python = Some(word),
                _ if word.starts_with('-') => {}
                _ => name = Some(word.as_str()),
            }
        }
        let name = name.unwrap_or(".venv");
        let Some(folder) = &state.folder else {
            return Disposition::Kept;
        };
        if !self.venvs.is_empty() || name.starts_with('~') {
            return Disposition::Kept;
        }
        let path = resolve_path(folder, name);
        self.packages.wants_python = true;
        let version = python.and_then(|python| pattern!(r"(3\.\d+)").value(python));
        self.packages.python = version.map(String::from).or(self.packages.python.take());
        self.venvs.push(path.clone());
        if path == VENV {
            return Disposition::Dropped;
        }
        self.draft.note_guess(format!(
            "line {}: {path} is a link to {VENV}, the image's one Python environment",
            state.line
        ));
        Disposition::Replaced(link_to_venv(&path))
    }
}

/// Returns the command that makes `path` a link to /opt/venv.
pub fn link_to_venv(path: &str) -> String {
    match resolve_path(path, "..").as_str() {
        "/" => format!("ln -s {VENV} {}", quote(path)),
        parent => format!("mkdir -p {} && ln -s {VENV} {}", quote(parent), quote(path)),
    }
}
