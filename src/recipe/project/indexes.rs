//! Describes the package indexes that a Python project declares in `pyproject.toml`. The default
//! index is PyPI, or the mirror that this machine is configured to use.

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
    /// Whether the index is used only for packages that are explicitly assigned to it.
    pub explicit: bool,
}

impl ProjectIndex {
    pub fn unnamed(url: &str) -> Self {
        Self {
            url: url.into(),
            ..Self::default()
        }
    }

    pub fn has_url(&self, url: &str) -> bool {
        self.url.trim_end_matches('/') == url.trim_end_matches('/')
    }

    /// Returns whether the index is searched in addition to the default index. A package name there
    /// may belong to someone else on the default index. PyTorch's index does not count, because
    /// apart from torch it has mostly copies of PyPI's packages.
    pub fn is_extra_index(&self) -> bool {
        // `folder_of` returns `None` unless the URL is on PyTorch's index.
        !self.default && torch_index::folder_of(&self.url).is_none()
    }
}
