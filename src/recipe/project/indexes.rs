//! Describes the package indexes that a project declares.

use serde::Deserialize;

use crate::recipe::torch_index;

/// A package index, in the form of uv's `[[tool.uv.index]]`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ProjectIndex {
    pub name: Option<String>,
    pub url: String,
    /// Whether the index replaces PyPI. The machine's default index is then used in its place.
    pub default: bool,
    /// Whether the index serves only the packages that name it.
    pub explicit: bool,
}

impl ProjectIndex {
    pub fn unnamed(url: &str) -> Self {
        Self {
            url: url.into(),
            ..Self::default()
        }
    }

    pub fn is_at(&self, url: &str) -> bool {
        self.url.trim_end_matches('/') == url.trim_end_matches('/')
    }

    /// Returns whether this is an extra index, whose package names may belong to someone else on
    /// the default index. PyTorch's does not count, because apart from torch it has mostly copies.
    pub fn is_extra_index(&self) -> bool {
        !self.default && torch_index::folder_of(&self.url).is_none()
    }
}
