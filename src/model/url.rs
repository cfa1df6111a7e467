//! Wraps URLs so that their passwords and tokens are never printed.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::Url;

use super::LogError;

/// The characters to escape in a path. `+` is included because several mirrors are served by Amazon
/// S3, which reads `+` as a space.
const ESCAPED_IN_PATH: &AsciiSet = &CONTROLS.add(b'%').add(b'+').add(b'?').add(b'#').add(b'\\');

/// An HTTP or HTTPS URL whose `Display` and `Debug` leave out the user, the password and the query.
#[derive(Clone, PartialEq, Eq)]
pub struct RedactedUrl(Url);

impl RedactedUrl {
    /// Parses a URL that is known to be valid, and panics if it is not.
    pub fn from_trusted(literal: &str) -> Self {
        literal.parse().expect("the URL is a valid literal")
    }

    /// Returns the URL of `path` below this one. `path` is plain text, and is percent-encoded here.
    pub fn join(&self, path: &str) -> Self {
        let encoded_path = utf8_percent_encode(path.trim_start_matches("./"), ESCAPED_IN_PATH);
        self.with_path(&format!(
            "{}/{encoded_path}",
            self.0.path().trim_end_matches('/')
        ))
    }

    /// Returns this URL with `suffix` appended to its last path segment.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        self.with_path(&format!("{}{suffix}", self.0.path().trim_end_matches('/')))
    }

    fn with_path(&self, path: &str) -> Self {
        let mut url = self.0.clone();
        url.set_path(path);
        Self(url)
    }

    /// Returns the last `count` segments of the path, percent-decoded.
    pub fn last_segments(&self, count: usize) -> String {
        let names: Vec<_> = self.0.path().trim_end_matches('/').split('/').collect();
        percent_decode_str(&names[names.len().saturating_sub(count)..].join("/"))
            .decode_utf8_lossy()
            .into_owned()
    }

    pub fn file_name(&self) -> String {
        self.last_segments(1)
    }

    /// Returns whether the URL has a user, a password or a query.
    pub fn may_hold_secret(&self) -> bool {
        !self.0.username().is_empty() || self.0.password().is_some() || self.0.query().is_some()
    }

    /// Copies the user and the password of `other`, if both URLs have the same origin.
    pub fn with_credentials_of(mut self, other: &Self) -> Self {
        if self.0.origin() == other.0.origin() && !other.0.username().is_empty() {
            let copied = self
                .0
                .set_username(other.0.username())
                .and_then(|()| self.0.set_password(other.0.password()));
            copied
                .map_err(|()| "the URL cannot have a user")
                .log_error("copy credentials to a URL");
        }
        self
    }

    /// Returns the URL with its credentials. Use it for requests, and never for output.
    pub fn expose_secret(&self) -> &Url {
        &self.0
    }
}

impl FromStr for RedactedUrl {
    /// A phrase such as "is not http or https", to which the caller adds a subject. The phrase does
    /// not quote the URL, which may contain a password.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Url::parse(text.trim()) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            Ok(_) => Err("is not http or https".into()),
            Err(error) => Err(format!("is not an address: {error}")),
        }
    }
}

impl fmt::Display for RedactedUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}{}",
            self.0.origin().ascii_serialization(),
            self.0.path()
        )
    }
}

impl fmt::Debug for RedactedUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_not_printed_and_joined_paths_are_percent_encoded() {
        let file = RedactedUrl::from_trusted("https://me:hunter2@mirror.test/apt/?token=t")
            .join("./g++_1%3a2#?.deb");
        assert_eq!(
            format!("{file:?}"),
            "https://mirror.test/apt/g%2B%2B_1%253a2%23%3F.deb"
        );
        assert_eq!(file.file_name(), "g++_1%3a2#?.deb");
        assert_eq!(file.expose_secret().password(), Some("hunter2"));
    }

    #[test]
    fn credentials_go_only_to_their_own_server() {
        let index = RedactedUrl::from_trusted("https://me:pw@index.test/simple");
        let password = |url| {
            RedactedUrl::from_trusted(url)
                .with_credentials_of(&index)
                .expose_secret()
                .password()
                .map(str::to_owned)
        };
        assert_eq!(password("https://index.test/a.whl"), Some("pw".into()));
        assert_eq!(password("https://files.test/a.whl"), None);
        assert_eq!(password("http://index.test/a.whl"), None);
    }
}
