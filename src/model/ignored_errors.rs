//! The way to go on after an error: write it to the log first.

use std::fmt::Display;
use std::panic::Location;

pub trait LogError<T> {
    /// Returns the value, or logs the error and returns `None`. `action` completes "cannot ...".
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
                tracing::debug!(target: "cudabox::ignored", at = %Location::caller(), "cannot {action}: {error}");
                None
            }
        }
    }

    #[track_caller]
    fn log_error(self, action: &str) {
        self.ok_or_log(action);
    }
}
