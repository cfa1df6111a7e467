//! Writes the debug log, which `CUDABOX_LOG` turns on.

use std::io::{self, Write};

use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::time::uptime;
use tracing_subscriber::prelude::*;

use crate::model::{Error, Result, credentials, plain};

const VARIABLE: &str = "CUDABOX_LOG";

/// Starts logging to stderr if `CUDABOX_LOG` holds a filter.
pub fn init() -> Result<()> {
    let filter = std::env::var(VARIABLE).unwrap_or_default();
    if filter.is_empty() {
        return Ok(());
    }
    let targets: Targets = filter.parse().map_err(|error| {
        let message = format!("{VARIABLE} is not a log filter: {error}");
        Error::input(message, "use a level such as `debug`, or a target such as `cudabox::host=debug`")
    })?;
    // Libraries log request headers and registry tokens, so their events are never shown.
    let own_events = filter_fn(|event| event.target().starts_with(env!("CARGO_CRATE_NAME")));
    let format = tracing_subscriber::fmt::layer().with_timer(uptime()).with_writer(|| RedactingStderr);
    tracing_subscriber::registry().with(targets).with(own_events).with(format).init();
    Ok(())
}

/// Writes each event to stderr without credentials or terminal escapes.
struct RedactingStderr;

impl Write for RedactingStderr {
    /// The subscriber passes one whole event in each call.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(redact(&String::from_utf8_lossy(event)).as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// Strips terminal escapes from an event, and replaces it whole if it seems to hold a credential.
fn redact(event: &str) -> String {
    let text = plain(event);
    if credentials::in_text(&text).is_some() {
        return "(a log line is hidden because it may hold a credential)\n".into();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Sha256;

    #[test]
    fn hashes_and_cache_keys_are_not_hidden() {
        let hash = Sha256::of("content");
        for event in [
            format!("DEBUG cudabox::host::store: cache record hit key={hash}\n"),
            format!("DEBUG cudabox::host::store: cache hit sha256={hash} size=7\n"),
            format!("DEBUG cudabox::host::docker: GET /images/app@sha256:{hash}/json\n"),
            format!("DEBUG cudabox::host::store: GET https://m.test/by-hash/SHA256/{hash}\n"),
        ] {
            assert_eq!(redact(&event), event);
        }
    }

    #[test]
    fn an_event_with_a_credential_is_hidden() {
        for event in ["GET https://me:hunter2@m.test/a\n", "running HF_TOKEN=hunter2 get\n"] {
            assert!(!redact(event).contains("hunter2"), "{event}");
        }
    }
}
