//! Defines the result of a command: its exit code and the keys of its JSON object.
//!
//! A recipe is the YAML file that describes an image. A recipe with a `matrix` key expands to
//! several variants, called entries. A finding is an error, warning or note for the user.

use std::process::ExitCode;

use serde::Serialize;
use serde_json::Value;

use crate::host::Terminal;
use crate::model::{Error, ExitClass, Finding};

/// The exit code that a shell reports for a program that Ctrl-C ended.
const INTERRUPTED_EXIT_CODE: u8 = 130;

/// The result of a command, or of one entry of a matrix.
pub struct Outcome<T> {
    pub exit_code: u8,
    /// The entry's line in the summary of a matrix.
    pub summary: String,
    /// The JSON key `error`, which says why the command could not give an answer.
    pub error: Option<String>,
    /// The command's own JSON keys. A command that stopped early has none.
    pub body: Option<T>,
}

/// The object that `--json` prints.
#[derive(Serialize)]
struct CommandJson<T> {
    ok: bool,
    findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(flatten)]
    body: Option<T>,
}

impl<T> Outcome<T> {
    pub fn success(body: T) -> Self {
        Self::yes_or_no(true, body)
    }

    /// Returns the outcome of a command that exits 0 for yes and 1 for no.
    pub fn yes_or_no(is_yes: bool, body: T) -> Self {
        let exit_code = if is_yes { 0 } else { ExitClass::Refused as u8 };
        Self {
            exit_code,
            summary: String::new(),
            error: None,
            body: Some(body),
        }
    }

    /// Prints an error, and returns its outcome. A refusal, such as a recipe with incompatible
    /// versions, answers the user's question with no, so its JSON has no `error` key.
    pub fn failure(terminal: &Terminal, error: Error) -> Self {
        let message =
            (error.exit_class != ExitClass::Refused).then(|| error.finding.message.clone());
        terminal.emit(*error.finding);
        Self {
            exit_code: error.exit_class as u8,
            summary: String::new(),
            error: message,
            body: None,
        }
    }

    pub fn interrupted() -> Self {
        Self {
            exit_code: INTERRUPTED_EXIT_CODE,
            summary: String::new(),
            error: Some("interrupted".into()),
            body: None,
        }
    }

    pub fn is_success(&self) -> bool {
        self.exit_code == 0
    }

    pub fn with_summary(self, summary: impl Into<String>) -> Self {
        Self {
            summary: summary.into(),
            ..self
        }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Outcome<U> {
        Outcome {
            exit_code: self.exit_code,
            summary: self.summary,
            error: self.error,
            body: self.body.map(convert),
        }
    }
}

impl<T: Serialize> Outcome<T> {
    /// Converts the body to a JSON value, so that all commands have the same type of outcome.
    pub fn into_json(self) -> Outcome<Value> {
        self.map(to_json)
    }

    /// Prints the JSON object if `--json` was given, and returns the exit code.
    pub fn finish(self, terminal: &Terminal) -> ExitCode {
        let ok = self.is_success();
        terminal.json(&to_json(CommandJson {
            ok,
            findings: terminal.findings(),
            error: self.error,
            body: self.body,
        }));
        self.exit_code.into()
    }
}

/// Converts a result to a JSON value, in which the keys of every object are sorted.
pub fn to_json(value: impl Serialize) -> Value {
    serde_json::to_value(value)
        .expect("results hold only text, numbers, lists and maps with text keys")
}
