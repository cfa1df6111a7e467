//! Why a command stopped, and whose fault that is.

use std::io;
use std::path::Path;

use super::{Cause, Finding, Span, last_lines};

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub const FREE_SPACE: &str = "free some space, as with `cudabox cache prune`, or point CUDABOX_CACHE at a larger disk";

/// The discriminant is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitClass {
    /// The answer is no.
    Refused = 1,
    Input = 2,
    /// Docker, the network or the disk: worth trying again.
    External = 3,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub fault: ExitClass,
    pub finding: Box<Finding>,
}

impl Error {
    fn new(fault: ExitClass, cause: Cause, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { fault, finding: Box::new(Finding::error(cause, message).fix(fix)) }
    }

    pub fn refused(cause: Cause, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ExitClass::Refused, cause, message, fix)
    }

    pub fn input(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ExitClass::Input, Cause::BadInput, message, fix)
    }

    pub fn external(cause: Cause, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(ExitClass::External, cause, message, fix)
    }

    pub fn at(mut self, place: impl Into<Option<Span>>) -> Self {
        self.finding.place = place.into();
        self
    }

    pub fn with_output(mut self, output: &str) -> Self {
        self.finding.output = last_lines(output);
        self
    }

    pub fn is(&self, cause: Cause) -> bool {
        self.finding.cause == cause
    }
}

impl From<Finding> for Error {
    fn from(finding: Finding) -> Self {
        Self { fault: ExitClass::Refused, finding: Box::new(finding) }
    }
}

pub trait IoContext<T> {
    /// Names the file and what was being done to it: `cannot {verb} {path}`.
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => FREE_SPACE,
                _ => "check the path and its permissions",
            };
            Error::external(Cause::Disk, format!("cannot {verb} {}: {error}", path.display()), fix)
        })
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.finding.message)
    }
}

impl std::error::Error for Error {}
