//! conda in a Dockerfile. One that the Dockerfile installs stays, with its steps. That of pytorch/pytorch is replaced
//! by /opt/venv, so whatever counts on it is named.

use super::run::{Chain, Fate};
use super::stage::Stage;
use crate::model::pattern;

/// Where pytorch/pytorch has it.
pub const CONDA_HOME: &str = "/opt/conda";

pub fn runs_conda(script: &str) -> bool {
    pattern!(r#"(^|[\s/;&|('"])(conda|(micro)?mamba) +(install|create|env|update|activate|run|remove)\b"#).is_in(script)
}

impl Stage {
    /// What follows `conda` or `mamba`, where the base's conda is gone.
    pub fn conda(&mut self, words: &[String], chain: &Chain) -> Fate {
        let line = chain.line;
        let fix = "name its packages under `pip` or `apt`";
        if words.iter().any(|word| pattern!(r"^(\S+::)?cuda(-toolkit|-nvcc)?(=|$)").is_in(word)) {
            self.packages.wants_nvcc = true;
            self.draft.warn(format!("line {line}: any conda package but CUDA"), fix);
        } else if words.first().is_none_or(|verb| ["clean", "init", "config"].contains(&verb.as_str())) {
            self.draft.not_carried(format!("line {line}: the upkeep of conda, since the image has no conda"));
        } else {
            self.draft.warn(format!("line {line}: a conda command, since the image has no conda"), fix);
        }
        Fate::Gone
    }

    /// What follows `rm`. Removing a file of the base's conda would fail, since it is not there.
    pub fn remove(&mut self, words: &[String], chain: &Chain) -> Fate {
        let paths: Vec<_> = words.iter().filter(|word| !word.starts_with('-')).collect();
        if paths.is_empty() || !paths.iter().all(|path| file_of_conda(path).is_some()) {
            return Fate::Kept;
        }
        let what = format!("line {}: the removal of {:.100}, which only the base's conda had", chain.line, paths[0]);
        self.draft.warn(what, "if a package under `pip` brings it too, remove it from /opt/venv in a `run` step");
        Fate::Gone
    }

    /// Warns if `text`, which the recipe keeps, counts on the base's conda.
    pub fn warn_of_lost_conda(&mut self, text: &str, line: usize) {
        if !self.past.lacks_conda {
            return;
        }
        if runs_conda(text) && !self.past.has_own_python {
            let what = format!("line {line} runs conda, which the image lacks");
            self.draft.lacks(what, "name its packages under `pip` or `apt`, and remove that command");
        }
        if let Some(path) = file_of_conda(text) {
            let what = format!("line {line} uses {path:.100} of the base's conda, which /opt/venv may lack");
            self.draft.lacks(what, "name the package that brings it under `pip` or `apt`");
        }
    }
}

/// The first path in conda's folder that a virtual environment does not have too.
fn file_of_conda(text: &str) -> Option<&str> {
    let in_venv = pattern!(r"\A/opt/conda/(bin/?|bin/(python|pip)[\d.]*|bin/activate|lib/python.*)\z");
    pattern!(r"(/opt/conda/[\w.*+/-]+)").values(text).find(|path| !in_venv.is_in(path))
}
