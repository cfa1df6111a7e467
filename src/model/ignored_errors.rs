//! Logs errors that do not stop the command, so that none is dropped without a trace.

use std::fmt::Display;
use std::io;
use std::panic::Location;

/// Discards an error after writing it to the debug log.
pub trait LogError<T> {
    /// Returns the value, or logs the error and returns `None`. With the action `read the file`,
    /// the log says "cannot read the file: ...".
    fn ok_or_log(self, action: &str) -> Option<T>;

    /// Logs the error of a step whose failure must not stop the command, such as a cleanup.
    fn log_error(self, action: &str);
}

impl<T, E: Display> LogError<T> for Result<T, E> {
    #[track_caller]
    fn ok_or_log(self, action: &str) -> Option<T> {
        match self {
            Ok(value) => Some(value),
            Err(error) => {
                tracing::debug!(
                    target: "cudabox::ignored",
                    at = %Location::caller(),
                    "cannot {action}: {error}"
                );
                None
            }
        }
    }

    #[track_caller]
    fn log_error(self, action: &str) {
        self.ok_or_log(action);
    }
}

/// Discards an I/O error on a file that is often absent.
pub trait LogIoError<T> {
    /// Returns the value, or `None` on any error. An error other than "not found" is logged as
    /// "cannot {action}: ...".
    fn ok_if_exists(self, action: &str) -> Option<T>;
}

impl<T> LogIoError<T> for io::Result<T> {
    #[track_caller]
    fn ok_if_exists(self, action: &str) -> Option<T> {
        match self {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            result => result.ok_or_log(action),
        }
    }
}
