//! Handles conda in a Dockerfile. If the Dockerfile installs conda itself, its commands stay as
//! steps. The conda in `pytorch/pytorch` is replaced by /opt/venv, so anything that relies on it
//! gets a warning.
//!
//! A recipe is the YAML file from which cudabox builds an image. A step is a command, copy or
//! download in the recipe's `steps` list. /opt/venv is the one Python environment of an image that
//! cudabox builds.

use super::run::{Disposition, RunState};
use super::stage::DockerfileStage;
use crate::model::pattern;

/// The directory where `pytorch/pytorch` has conda.
pub const CONDA_HOME: &str = "/opt/conda";

/// Returns whether a script has a command such as `conda install` or `micromamba create`.
pub fn runs_conda(script: &str) -> bool {
    pattern!(
        r#"(^|[\s/;&|('"])(conda|(micro)?mamba) +(install|create|env|update|activate|run|remove)\b"#
    )
    .is_match(script)
}

impl DockerfileStage {
    /// Drops a conda command, for an image that no longer has its base's conda. `words` are the
    /// arguments of `conda` or `mamba`.
    pub fn import_conda(&mut self, words: &[String], state: &RunState) -> Disposition {
        let line = state.line;
        let fix = "name its packages under `pip` or `apt`";
        // Look for conda's CUDA toolkit, as in `cuda-nvcc` or `nvidia::cuda-toolkit=12.4`.
        if words
            .iter()
            .any(|word| pattern!(r"^(\S+::)?cuda(-toolkit|-nvcc)?(=|$)").is_match(word))
        {
            self.packages.wants_nvcc = true;
            self.draft
                .warn_omission(format!("line {line}: any conda package but CUDA"), fix);
        } else if words
            .first()
            .is_none_or(|verb| ["clean", "init", "config"].contains(&verb.as_str()))
        {
            self.draft.note_omission(format!(
                "line {line}: a conda maintenance command, since the image has no conda"
            ));
        } else {
            self.draft.warn_omission(
                format!("line {line}: a conda command, since the image has no conda"),
                fix,
            );
        }
        Disposition::Dropped
    }

    /// Drops an `rm` that only removes files of the base's conda, because it would fail without
    /// them. `words` are its arguments.
    pub fn import_rm(&mut self, words: &[String], state: &RunState) -> Disposition {
        let paths: Vec<_> = words.iter().filter(|word| !word.starts_with('-')).collect();
        if paths.is_empty() || !paths.iter().all(|path| conda_only_path(path).is_some()) {
            return Disposition::Kept;
        }
        let what = format!(
            "line {}: the removal of {:.100}, which only the base's conda had",
            state.line, paths[0]
        );
        self.draft.warn_omission(
            what,
            "if a package under `pip` brings it too, remove it from /opt/venv in a `run` step",
        );
        Disposition::Dropped
    }

    /// Warns if `text`, a part of the Dockerfile that stays in the recipe, relies on the base
    /// image's conda.
    pub fn warn_of_lost_conda(&mut self, text: &str, line: usize) {
        if !self.history.has_lost_base_conda {
            return;
        }
        if runs_conda(text) && !self.history.has_own_python {
            let what = format!("line {line} runs conda, which the image lacks");
            self.draft.warn_missing(
                what,
                "name its packages under `pip` or `apt`, and remove that command",
            );
        }
        if let Some(path) = conda_only_path(text) {
            let what = format!(
                "line {line} uses {path:.100} of the base's conda, which /opt/venv may lack"
            );
            self.draft
                .warn_missing(what, "name the package that brings it under `pip` or `apt`");
        }
    }
}

/// Returns the first path under /opt/conda in `text` that has no equivalent in a virtual
/// environment.
fn conda_only_path(text: &str) -> Option<&str> {
    // Matches paths such as `/opt/conda/bin/pip3` and `/opt/conda/lib/python3.11`.
    let has_venv_equivalent =
        pattern!(r"\A/opt/conda/(bin/?|bin/(python|pip)[\d.]*|bin/activate|lib/python.*)\z");
    pattern!(r"(/opt/conda/[\w.*+/-]+)")
        .values(text)
        .find(|path| !has_venv_equivalent.is_match(path))
}
