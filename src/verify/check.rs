//! The result of one check.

use serde::Serialize;

use crate::model::{Cause, Finding, last_lines};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Status {
    Passed,
    Failed,
    NotTested,
}

#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub summary: String,
    /// The CUDA libraries that were in the probe's memory.
    pub loaded: Vec<String>,
    /// Text for people that is worth showing whole.
    pub listing: Option<String>,
    pub finding: Option<Finding>,
}

impl Check {
    fn new(name: &str, status: Status, summary: String) -> Self {
        Self { name: name.into(), status, summary, loaded: Vec::new(), listing: None, finding: None }
    }

    pub fn passed(name: &str, summary: impl Into<String>) -> Self {
        Self::new(name, Status::Passed, summary.into())
    }

    pub fn not_tested(name: &str, why: impl Into<String>) -> Self {
        Self::new(name, Status::NotTested, why.into())
    }

    /// For a check that did all that can be done without a GPU.
    pub fn without_gpu(name: &str, done: &str) -> Self {
        Self::not_tested(name, format!("no GPU; {done}"))
    }

    pub fn failed(name: &str, cause: Cause, what: &str, fix: &str) -> Self {
        let finding = Finding::error(cause, format!("the check `{name}` failed: {what}")).fix(fix);
        Self { finding: Some(finding), ..Self::new(name, Status::Failed, what.into()) }
    }

    /// For something that the image's recipe names and the image lacks.
    pub fn broken_promise(name: &str, cause: Cause, what: &str) -> Self {
        let fix = "look for a step or an `env` entry that removes or hides it, and build again";
        Self::failed(name, cause, &format!("the recipe promises {what}, but it is not found in the image"), fix)
    }

    /// Takes the CUDA libraries from a probe's `loaded:` lines.
    pub fn with_libraries(mut self, output: &str) -> Self {
        const NOTABLE: [&str; 6] = ["libcuda.", "libcudart", "libcublas.", "libcudnn.", "libnccl.", "libnvrtc."];
        let notable = |path: &&str| NOTABLE.iter().any(|start| file_name(path).starts_with(start));
        self.loaded = labelled(output, "loaded").filter(notable).map(String::from).collect();
        self.loaded.sort();
        self.loaded.dedup();
        self
    }
}

impl Serialize for Check {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let detail = match self.loaded.is_empty() {
            true => self.summary.clone(),
            false => format!("{}; loaded {}", self.summary, self.loaded.join(", ")),
        };
        serde_json::json!({"name": self.name, "status": self.status, "detail": detail, "loaded": self.loaded})
            .serialize(serializer)
    }
}

/// The values of a probe's `label: value` lines.
pub fn labelled<'a>(output: &'a str, label: &'a str) -> impl Iterator<Item = &'a str> {
    output.lines().filter_map(move |line| Some(line.strip_prefix(label)?.strip_prefix(": ")?.trim()))
}

pub fn last_line(output: &str) -> Option<String> {
    last_lines(output).pop().map(|line| line.trim().into())
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
