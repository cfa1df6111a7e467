//! Defines the error that ends a command, and the exit code that goes with it.

use std::path::Path;
use std::{fmt, io};

use super::{Cause, Finding, Span, last_lines};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The hint for an error caused by a full disk.
pub const FREE_SPACE_HINT: &str =
    "free some space, as with `cudabox cache prune`, or point CUDABOX_CACHE at a larger disk";

/// The kind of failure. The discriminant is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitClass {
    /// The command ran, but its result is negative, as when a check or a build step fails.
    Refused = 1,
    /// The arguments, the settings or an input file are invalid.
    Input = 2,
    /// Docker, the network or the disk failed, so a retry may succeed.
    External = 3,
}

/// An error that ends a command. `finding` has the message, the source position and the hint to
/// show, and `exit_class` decides the exit code.
#[derive(Clone, Debug)]
pub struct Error {
    pub exit_class: ExitClass,
    pub finding: Box<Finding>,
}

impl Error {
    fn new(
        exit_class: ExitClass,
        cause: Cause,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            exit_class,
            finding: Box::new(Finding::error(cause, message).with_fix(fix)),
        }
    }

    /// Creates an error with exit code 1.
    pub fn refused(cause: Cause, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ExitClass::Refused, cause, message, fix)
    }

    /// Creates an error with exit code 2.
    pub fn input(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ExitClass::Input, Cause::BadInput, message, fix)
    }

    /// Creates an error with exit code 3.
    pub fn external(cause: Cause, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ExitClass::External, cause, message, fix)
    }

    /// Points the error at a part of a source file.
    pub fn with_span(mut self, span: impl Into<Option<Span>>) -> Self {
        self.finding.span = span.into();
        self
    }

    /// Attaches the last lines of another program's output.
    pub fn with_output(mut self, output: &str) -> Self {
        self.finding.output = last_lines(output);
        self
    }

    pub fn has_cause(&self, cause: Cause) -> bool {
        self.finding.cause == cause
    }
}

impl From<Finding> for Error {
    fn from(finding: Finding) -> Self {
        Self {
            exit_class: ExitClass::Refused,
            finding: Box::new(finding),
        }
    }
}

/// Converts I/O errors into [`Error`]s.
pub trait IoContext<T> {
    /// Converts an error into one with the message `cannot {verb} {path}: {error}`.
    fn io_context(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn io_context(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => FREE_SPACE_HINT,
                _ => "check the path and its permissions",
            };
            Error::external(
                Cause::Disk,
                format!("cannot {verb} {}: {error}", path.display()),
                fix,
            )
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.finding.message)
    }
}

impl std::error::Error for Error {}
