//! A URL that may carry a password, and never shows it.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::Url;

/// S3, behind several mirrors, reads a bare `+` as a space.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b'+').add(b'?').add(b'#').add(b'\\');

#[derive(Clone, PartialEq, Eq)]
pub struct RedactedUrl(Url);

impl RedactedUrl {
    pub fn known(literal: &str) -> Self {
        literal.parse().expect("a literal address")
    }

    /// A file below this folder. `path` is text, not a piece of URL.
    pub fn join(&self, path: &str) -> Self {
        let below = utf8_percent_encode(path.trim_start_matches("./"), ESCAPED);
        self.with_path(&format!("{}/{below}", self.0.path().trim_end_matches('/')))
    }

    /// The folder beside this one whose name goes on with `suffix`.
    pub fn sibling(&self, suffix: &str) -> Self {
        self.with_path(&format!("{}{suffix}", self.0.path().trim_end_matches('/')))
    }

    fn with_path(&self, path: &str) -> Self {
        let mut url = self.0.clone();
        url.set_path(path);
        Self(url)
    }

    /// The last `count` names of the path, as text.
    pub fn tail(&self, count: usize) -> String {
        let names: Vec<_> = self.0.path().trim_end_matches('/').split('/').collect();
        percent_decode_str(&names[names.len().saturating_sub(count)..].join("/")).decode_utf8_lossy().into_owned()
    }

    pub fn file_name(&self) -> String {
        self.tail(1)
    }

    pub fn may_hold_secret(&self) -> bool {
        !self.0.username().is_empty() || self.0.password().is_some() || self.0.query().is_some()
    }

    /// Takes the credentials of `other` if it is the same server.
    pub fn signed_in_like(mut self, other: &Self) -> Self {
        if self.0.origin() == other.0.origin() && !other.0.username().is_empty() {
            self.0.set_username(other.0.username()).and_then(|()| self.0.set_password(other.0.password())).ok();
        }
        self
    }

    /// With its credentials: for requests, never for output.
    pub fn exposed(&self) -> &Url {
        &self.0
    }
}

impl FromStr for RedactedUrl {
    /// Finishes a sentence, without repeating the text.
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
        write!(f, "{}{}", self.0.origin().ascii_serialization(), self.0.path())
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
    fn secrets_are_not_shown_and_paths_stay_text() {
        let file = RedactedUrl::known("https://me:hunter2@mirror.test/apt/?token=t").join("./g++_1%3a2#?.deb");
        assert_eq!(format!("{file:?}"), "https://mirror.test/apt/g%2B%2B_1%253a2%23%3F.deb");
        assert_eq!(file.file_name(), "g++_1%3a2#?.deb");
        assert_eq!(file.exposed().password(), Some("hunter2"));
    }

    #[test]
    fn credentials_go_only_to_their_own_server() {
        let index = RedactedUrl::known("https://me:pw@index.test/simple");
        let password = |url| RedactedUrl::known(url).signed_in_like(&index).exposed().password().map(str::to_owned);
        assert_eq!(password("https://index.test/a.whl"), Some("pw".into()));
        assert_eq!(password("https://files.test/a.whl"), None);
        assert_eq!(password("http://index.test/a.whl"), None);
    }
}
