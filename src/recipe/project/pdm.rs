//! PDM: its tables in `pyproject.toml`, and `pdm.lock`.

use std::collections::BTreeMap;

use globset::Glob;
use pep440_rs::Version;
use pep508_rs::{ExtraName, MarkerTree, PackageName};
use serde::Deserialize;

use super::graph::{Need, Package};
use super::indexes::Index;
use super::pin::Origin;
use super::versions::Versions;
use crate::recipe::{markers, torch_index};

/// `[tool.pdm]`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pdm {
    source: Vec<Repository>,
    pub resolution: Resolution,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Repository {
    name: String,
    url: String,
    include_packages: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Resolution {
    overrides: BTreeMap<PackageName, String>,
    pub excludes: Vec<PackageName>,
}

impl Pdm {
    /// As requirements. PDM also takes a bare version, and an address.
    pub fn overrides(&self) -> Vec<String> {
        let line = |(name, wanted): (&PackageName, &String)| match wanted.trim() {
            address if address.contains("://") => format!("{name} @ {address}"),
            version if version.starts_with(|c: char| c.is_ascii_digit()) => format!("{name}=={version}"),
            range => format!("{name}{range}"),
        };
        self.resolution.overrides.iter().map(line).collect()
    }

    pub fn indexes(&self) -> Vec<Index> {
        let index = |it: &Repository| Index {
            name: Some(it.name.clone()),
            url: it.url.clone(),
            default: it.name == "pypi",
            explicit: false,
        };
        self.source.iter().map(index).collect()
    }

    /// The further indexes that do not say which packages they serve. The lock does not say so either.
    pub fn open_indexes(&self) -> impl Iterator<Item = &str> {
        let is_open = |it: &&Repository| it.name != "pypi" && it.include_packages.is_empty();
        self.source.iter().filter(is_open).filter(|it| torch_index::folder_of(&it.url).is_none()).map(|it| &*it.name)
    }

    fn index_of(&self, name: &PackageName, version: &Version) -> Option<&Repository> {
        let matches = |glob: &String| Glob::new(glob).is_ok_and(|it| it.compile_matcher().is_match(name.as_ref()));
        let label = version.to_string().split_once('+').map(|(_, label)| label.to_owned());
        let has_label = |it: &&Repository| label.is_some() && torch_index::folder_of(&it.url) == label.as_deref();
        self.source.iter().find(|it| it.include_packages.iter().any(matches)).or(self.source.iter().find(has_label))
    }
}

#[derive(Deserialize)]
pub struct PdmLock {
    #[serde(default)]
    metadata: Metadata,
    #[serde(default)]
    package: Vec<Locked>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    requires_python: String,
}

/// A package has one entry for itself, and one for each set of its extras that is asked for.
#[derive(Deserialize)]
struct Locked {
    name: PackageName,
    version: Option<Version>,
    #[serde(default)]
    extras: Vec<ExtraName>,
    marker: Option<String>,
    #[serde(default)]
    dependencies: Vec<String>,
    git: Option<String>,
    #[serde(default)]
    revision: String,
    subdirectory: Option<String>,
    url: Option<String>,
    path: Option<String>,
    /// Marks the other systems of version control.
    #[serde(alias = "svn", alias = "bzr")]
    hg: Option<String>,
}

impl PdmLock {
    /// The Pythons that it was made for, which may be fewer than the project takes.
    pub fn pythons(&self) -> Option<Versions> {
        let ranges = Vec::from_iter(self.metadata.targets.iter().map(|target| target.requires_python.as_str()));
        ranges.join("||").parse().ok().filter(|_| !ranges.is_empty())
    }

    pub fn packages(mut self, settings: &Pdm) -> Result<Vec<Package>, String> {
        self.package.sort_by_key(|it| !it.extras.is_empty());
        let mut packages = BTreeMap::<_, Package>::new();
        for locked in self.package {
            let version = locked.version.clone().unwrap_or_else(|| Version::new([0]));
            let marker = locked.marker.as_deref().map_or(Some(MarkerTree::TRUE), markers::parse);
            let marker = marker.ok_or_else(|| format!("the condition for {} cannot be read", locked.name))?;
            let origin = locked.origin(settings, &version)?;
            let package = packages.entry((locked.name.clone(), version.clone())).or_insert_with(|| Package {
                name: locked.name.clone(),
                version,
                origin,
                marker: MarkerTree::FALSE,
                needs: Vec::new(),
            });
            package.marker.or(marker);
            for line in &locked.dependencies {
                let mut need = Need::parse(line)?;
                if !locked.extras.is_empty() {
                    need.only_with(&locked.extras);
                }
                package.needs.push(need);
            }
        }
        Ok(packages.into_values().collect())
    }
}

impl Locked {
    fn origin(&self, settings: &Pdm, version: &Version) -> Result<Origin, String> {
        if self.hg.is_some() || (self.url.is_some() && self.subdirectory.is_some()) {
            return Err(format!("the source of {} is of a kind that cudabox cannot fetch", self.name));
        }
        if let Some(address) = &self.git {
            return Ok(Origin::git(address, &self.revision, self.subdirectory.as_deref()));
        }
        if let Some(path) = self.path.as_ref().or(self.url.as_ref().filter(|url| url.starts_with("file:"))) {
            let is_archive = [".whl", ".tar.gz", ".zip"].iter().any(|ending| path.ends_with(ending));
            return Ok(if is_archive { Origin::LocalFile } else { Origin::Folder });
        }
        if let Some(url) = &self.url {
            return Ok(Origin::Url(url.clone()));
        }
        Ok(settings.index_of(&self.name, version).map_or(Origin::DefaultIndex, |it| Origin::Index(it.url.clone())))
    }
}
