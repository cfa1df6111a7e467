//! Writes the debug log, which `CUDABOX_LOG` turns on.

use std::io::{self, Write};
use std::sync::LazyLock;

use regex::Regex;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::time::uptime;
use tracing_subscriber::prelude::*;

use crate::model::{Error, Result, credentials, strip_control_codes};

const LOG_VARIABLE: &str = "CUDABOX_LOG";
const CRATE: &str = env!("CARGO_CRATE_NAME");

/// Starts logging to stderr if `CUDABOX_LOG` holds a filter.
pub fn init() -> Result<()> {
    let filter = std::env::var(LOG_VARIABLE).unwrap_or_default();
    if filter.is_empty() {
        return Ok(());
    }
    let targets = parse_filter(&filter).map_err(|reason| {
        let message = format!("{LOG_VARIABLE} is not a log filter: {reason}");
        Error::input(
            message,
            "use a level such as `debug`, or a target such as `cudabox::host=debug`",
        )
    })?;
    // Libraries log request headers and registry tokens, so their events are never shown.
    let own_events = filter_fn(|event| event.target().starts_with(CRATE));
    let format = tracing_subscriber::fmt::layer()
        .with_timer(uptime())
        .with_writer(|| RedactingStderr);
    tracing_subscriber::registry()
        .with(targets)
        .with(own_events)
        .with(format)
        .init();
    Ok(())
}

/// Parses a filter. A misspelt level would be read as a module name and silently log nothing, so
/// every module must be one of cudabox's.
fn parse_filter(filter: &str) -> Result<Targets, String> {
    let targets = filter
        .parse::<Targets>()
        .map_err(|error| error.to_string())?;
    if let Some((unknown, _)) = targets
        .iter()
        .find(|(target, _)| !target.starts_with(CRATE))
    {
        return Err(format!(
            "`{unknown}` is neither a level nor a module of {CRATE}"
        ));
    }
    Ok(targets)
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
///
/// Some package hosts put a token in the URL's path, so only a URL's host and last path segment are
/// kept.
fn redact(event: &str) -> String {
    // Matches a URL from its scheme to the first character of its last path segment, so that
    // `https://host/token/file.whl` becomes `https://host/.../file.whl`.
    static URL_FOLDERS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(https?://[^/\s]+)/\S+/([^/\s])").expect("the regex is a valid literal")
    });
    let text = strip_control_codes(event);
    if credentials::find_in_text(&text).is_some() {
        return "(a log line is hidden because it may hold a credential)\n".into();
    }
    URL_FOLDERS.replace_all(&text, "$1/.../$2").into_owned()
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
            format!("DEBUG cudabox::host::store: GET https://m.test/{hash}\n"),
        ] {
            assert_eq!(redact(&event), event);
        }
    }

    #[test]
    fn the_folders_of_a_url_are_hidden() {
        assert_eq!(
            redact("GET https://m.test/t/hunter2/a.deb ok"),
            "GET https://m.test/.../a.deb ok"
        );
        assert_eq!(
            redact("GET https://m.test/hunter2/numpy/"),
            "GET https://m.test/.../numpy/"
        );
    }

    #[test]
    fn a_misspelt_level_is_refused() {
        assert!(parse_filter("debg").unwrap_err().contains("`debg`"));
        assert!(parse_filter("info,cudabox::host=debug").is_ok());
    }

    #[test]
    fn an_event_with_a_credential_is_hidden() {
        for event in [
            "GET https://me:hunter2@m.test/a\n",
            "running HF_TOKEN=hunter2 get\n",
        ] {
            assert!(!redact(event).contains("hunter2"), "{event}");
        }
    }
}
