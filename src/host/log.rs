//! The debug log, which `CUDABOX_LOG` turns on.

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
        let mut text = plain(&String::from_utf8_lossy(event));
        if credentials::in_text(&text).is_some() {
            text = "(a log line is hidden because it may hold a credential)\n".into();
        }
        io::stderr().write_all(text.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
