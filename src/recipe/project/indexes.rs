//! The package indexes that a project names, and the roles that stand for them in a recipe.

use serde::Deserialize;

use crate::recipe::torch_index;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Index {
    pub name: Option<String>,
    pub url: String,
    /// Whether it stands in the place of PyPI, as the machine's own default index then does.
    pub default: bool,
    /// Whether it serves only the packages that name it.
    pub explicit: bool,
}

impl Index {
    pub fn unnamed(url: &str) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    pub fn is_at(&self, url: &str) -> bool {
        self.url.trim_end_matches('/') == url.trim_end_matches('/')
    }

    /// Whether its packages may be someone else's on the default index. Beside torch, PyTorch's has mostly copies.
    pub fn is_further(&self) -> bool {
        !self.default && torch_index::folder_of(&self.url).is_none()
    }
}
