//! Parses and validates references to container images.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;

use crate::model::serde_as_text;

/// The most layers that an image may have. Docker refuses more with "max depth exceeded".
pub const MAX_LAYERS: usize = 125;

/// An image reference in Docker's syntax, `[registry/]name[:tag][@digest]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageRef(String);

serde_as_text!(ImageRef);

impl ImageRef {
    /// Creates a reference without validating it, for text that Docker reported or that is made of
    /// validated parts.
    pub fn new_unchecked(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the repository and the tag.
    fn split(&self) -> (&str, Option<&str>) {
        let name = self.0.split('@').next().unwrap_or_default();
        match name.rsplit_once(':') {
            // In `localhost:5000/app` the colon starts a port, and not a tag.
            Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
            _ => (name, None),
        }
    }

    /// Returns the name with its registry, but without the tag and the digest.
    pub fn repository(&self) -> &str {
        self.split().0
    }

    /// Returns the tag, which defaults to `latest`.
    pub fn tag(&self) -> &str {
        self.split().1.unwrap_or("latest")
    }

    pub fn digest(&self) -> Option<&str> {
        self.0.split_once('@').map(|(_, digest)| digest)
    }

    /// Returns the registry's host, or `None` for Docker Hub.
    pub fn registry(&self) -> Option<&str> {
        let (first_component, _) = self.0.split_once('/')?;
        // As in Docker, the first component is a host only if it has a dot or a port, or is
        // `localhost`.
        ((first_component.contains(['.', ':']) || first_component == "localhost")
            && first_component != "docker.io")
            .then_some(first_component)
    }
}

impl FromStr for ImageRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| {
            // One component of the name, such as `nvidia` or `cuda` in
            // `nvcr.io/nvidia/cuda:12.9.1`.
            let part = "[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*";
            let tag = "[A-Za-z0-9_][A-Za-z0-9_.-]*";
            let pattern = format!(
                "^([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?/)?{part}(/{part})*(:{tag})?(@sha256:[0-9a-f]{{64}})?$"
            );
            Regex::new(&pattern).expect("the regex is a valid literal")
        });
        if text.len() <= 255 && GRAMMAR.is_match(text) {
            Ok(Self(text.to_owned()))
        } else {
            Err(format!("`{text}` is not an image reference"))
        }
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
