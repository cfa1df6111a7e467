//! uv's settings: `[tool.uv]`, and `uv.toml`.

use std::collections::BTreeMap;

use pep508_rs::PackageName;
use serde::Deserialize;

use super::indexes::Index;

/// Settings that change what is built, and that a recipe has no key for.
const UNFOLLOWED: [&str; 3] = ["build-constraint-dependencies", "config-settings", "config-settings-package"];
/// Settings that change which versions are chosen. A `uv.lock` has their result.
const ONLY_THROUGH_LOCK: [&str; 5] =
    ["dependency-metadata", "exclude-newer", "exclude-newer-package", "prerelease", "resolution"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct UvSettings {
    /// One source for each package, or a list of them.
    pub sources: BTreeMap<PackageName, toml::Value>,
    index: Vec<Index>,
    extra_index_url: Vec<String>,
    find_links: Vec<String>,
    pub constraint_dependencies: Vec<String>,
    pub override_dependencies: Vec<String>,
    pub exclude_dependencies: Vec<PackageName>,
    pub no_binary_package: Vec<PackageName>,
    pub no_build_isolation: bool,
    pub no_build_isolation_package: Vec<PackageName>,
    /// Each is a requirement, or a table that has one.
    extra_build_dependencies: BTreeMap<PackageName, Vec<toml::Value>>,
    pub extra_build_variables: BTreeMap<PackageName, BTreeMap<String, String>>,
    #[serde(flatten)]
    others: toml::Table,
}

impl UvSettings {
    /// Adds the settings of the workspace's root or of a `uv.toml`.
    pub fn add(&mut self, mut more: Self) {
        more.sources.append(&mut self.sources);
        self.sources = more.sources;
        self.index.extend(more.index);
        self.extra_index_url.extend(more.extra_index_url);
        self.find_links.extend(more.find_links);
        self.constraint_dependencies.extend(more.constraint_dependencies);
        self.override_dependencies.extend(more.override_dependencies);
        self.exclude_dependencies.extend(more.exclude_dependencies);
        self.no_binary_package.extend(more.no_binary_package);
        self.no_build_isolation |= more.no_build_isolation;
        self.no_build_isolation_package.extend(more.no_build_isolation_package);
        self.extra_build_dependencies.extend(more.extra_build_dependencies);
        self.extra_build_variables.extend(more.extra_build_variables);
        self.others.extend(more.others);
    }

    /// The keys that the first reader knew.
    pub fn known_to_first_reader(self) -> Self {
        let Self { sources, index, no_build_isolation_package, .. } = self;
        Self { sources, index, no_build_isolation_package, ..Self::default() }
    }

    pub fn indexes(&self) -> Vec<Index> {
        let unnamed = self.extra_index_url.iter().chain(&self.find_links).map(|url| Index::unnamed(url));
        self.index.iter().cloned().chain(unnamed).collect()
    }

    /// The first index that the package's sources name.
    pub fn index_named_for(&self, name: &PackageName) -> Option<&str> {
        let sources = self.sources.get(name)?;
        let sources = sources.as_array().map_or(std::slice::from_ref(sources), Vec::as_slice);
        sources.iter().find_map(|source| source.get("index")?.as_str())
    }

    pub fn build_requires(&self, name: &PackageName) -> Vec<&str> {
        let all = self.extra_build_dependencies.get(name).into_iter().flatten();
        all.filter_map(|it| it.get("requirement").unwrap_or(it).as_str()).collect()
    }

    /// The folder of PyTorch's index that `uv pip` is told to use, or `auto`.
    pub fn torch_backend(&self) -> Option<&str> {
        let of_pip = self.others.get("pip").and_then(|pip| pip.get("torch-backend"));
        of_pip.or(self.others.get("torch-backend"))?.as_str()
    }

    pub fn unfollowed(&self, has_lock: bool) -> Vec<&'static str> {
        let keys = UNFOLLOWED.into_iter().chain(ONLY_THROUGH_LOCK.into_iter().filter(|_| !has_lock));
        keys.filter(|key| self.others.contains_key(*key)).collect()
    }
}
