//! Poetry: its tables in `pyproject.toml`, and `poetry.lock`.

use std::collections::BTreeMap;

use pep440_rs::Version;
use pep508_rs::{ExtraName, MarkerTree, PackageName};
use serde::Deserialize;

use super::graph::{Need, Package};
use super::indexes::Index;
use super::pin::Origin;
use super::versions::Versions;
use crate::recipe::markers;

/// `[tool.poetry]`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Poetry {
    dependencies: BTreeMap<PackageName, Dependency>,
    group: Groups,
    pub extras: BTreeMap<ExtraName, Vec<String>>,
    source: Vec<Repository>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Groups {
    main: Group,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    dependencies: BTreeMap<PackageName, Dependency>,
}

#[derive(Deserialize)]
struct Repository {
    name: String,
    /// Absent for PyPI.
    url: Option<String>,
    priority: Option<String>,
    #[serde(default)]
    secondary: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a version, a table or a list of tables")]
enum Dependency {
    Versions(String),
    Several(Vec<Details>),
    One(Details),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Details {
    version: Option<String>,
    extras: Vec<ExtraName>,
    optional: bool,
    markers: Option<String>,
    python: Option<String>,
    platform: Option<String>,
    source: Option<String>,
    url: Option<String>,
    git: Option<String>,
    path: Option<String>,
}

impl Dependency {
    fn alternatives(&self) -> Vec<Details> {
        match self {
            Self::Versions(version) => vec![Details { version: Some(version.clone()), ..Details::default() }],
            Self::One(details) => vec![details.clone()],
            Self::Several(all) => all.clone(),
        }
    }
}

impl Details {
    fn marker(&self) -> Option<MarkerTree> {
        let mut all = self.markers.as_deref().map_or(Some(MarkerTree::TRUE), markers::parse)?;
        if let Some(python) = &self.python {
            all.and(markers::parse(&python.parse::<Versions>().ok()?.as_python_marker())?);
        }
        if let Some(platforms) = self.platform.as_deref().filter(|text| *text != "*") {
            let term = |text: &str| match text.trim().strip_prefix("!=") {
                Some(name) => format!("sys_platform != '{}'", name.trim()),
                None => format!("sys_platform == '{}'", text.trim_matches([' ', '='])),
            };
            let each = |text: &str| Vec::from_iter(text.split(',').map(term)).join(" and ");
            all.and(markers::parse(&Vec::from_iter(platforms.replace("||", "|").split('|').map(each)).join(" or "))?);
        }
        Some(all)
    }
}

impl Poetry {
    /// Poetry takes `group.main` as more of its plain `dependencies`.
    fn main_dependencies(&self) -> impl Iterator<Item = (&PackageName, &Dependency)> {
        self.dependencies.iter().chain(&self.group.main.dependencies)
    }

    pub fn lists_dependencies(&self) -> bool {
        self.main_dependencies().next().is_some()
    }

    pub fn python(&self) -> Result<Option<Versions>, String> {
        let python = self.main_dependencies().find(|(name, _)| name.as_ref() == "python");
        python.and_then(|(_, it)| it.alternatives().pop()?.version).map(|text| text.parse()).transpose()
    }

    pub fn needs(&self) -> Result<Vec<Need>, String> {
        let mut needs = Vec::new();
        for (name, dependency) in self.main_dependencies().filter(|(name, _)| name.as_ref() != "python") {
            for details in dependency.alternatives() {
                let versions = details.version.as_deref().unwrap_or("*").parse()?;
                let origin = self.origin(&details);
                needs.push(Need { versions, origin, ..need(name, &details, &self.extras)? });
            }
        }
        Ok(needs)
    }

    fn origin(&self, details: &Details) -> Option<Origin> {
        let Some(name) = &details.source else { return details.url.clone().map(Origin::Url) };
        let repository = self.source.iter().find(|it| it.name.eq_ignore_ascii_case(name));
        Some(repository.and_then(|it| it.url.as_deref()).map_or(Origin::DefaultIndex, index))
    }

    /// A package that is said to come from elsewhere than the default index.
    pub fn sourced(&self) -> Option<&PackageName> {
        let is_sourced = |it: &Details| {
            it.git.is_some()
                || it.path.is_some()
                || self.origin(it).is_some_and(|origin| origin != Origin::DefaultIndex)
        };
        self.main_dependencies().find(|(_, it)| it.alternatives().iter().any(is_sourced)).map(|(name, _)| name)
    }

    /// A primary source switches PyPI off, unless PyPI is listed too. The first then stands in its place.
    pub fn indexes(&self) -> Vec<Index> {
        let is_primary =
            |it: &&Repository| !it.secondary && matches!(it.priority.as_deref(), None | Some("primary" | "default"));
        let has_pypi = self.source.iter().any(|it| it.url.is_none());
        let default = self.source.iter().find(is_primary).filter(|it| !has_pypi && it.priority.is_some());
        let index = |it: &Repository| {
            Some(Index {
                name: Some(it.name.clone()),
                url: it.url.clone()?,
                default: default.is_some_and(|default| default.name == it.name),
                explicit: it.priority.as_deref() == Some("explicit"),
            })
        };
        self.source.iter().filter_map(index).collect()
    }
}

fn index(url: &str) -> Origin {
    Origin::Index(url.trim_end_matches('/').into())
}

/// `extras` are those of the package that has this dependency.
fn need(name: &PackageName, details: &Details, extras: &BTreeMap<ExtraName, Vec<String>>) -> Result<Need, String> {
    let mut need = Need {
        name: name.clone(),
        versions: details.version.as_deref().and_then(|text| text.parse().ok()).unwrap_or_else(Versions::any),
        extras: details.extras.clone(),
        marker: details.marker().ok_or_else(|| format!("the condition for {name} cannot be read"))?,
        origin: None,
    };
    let names_its_extra = details.markers.as_ref().is_some_and(|marker| marker.contains("extra =="));
    if details.optional && !names_its_extra {
        let has_it = |lines: &[String]| lines.iter().any(|line| Need::parse(line).is_ok_and(|it| it.name == *name));
        need.only_with(extras.iter().filter(|(_, lines)| has_it(lines)).map(|(extra, _)| extra));
    }
    Ok(need)
}

#[derive(Deserialize)]
pub struct PoetryLock {
    #[serde(default)]
    package: Vec<Locked>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Locked {
    name: PackageName,
    version: Version,
    python_versions: Option<String>,
    groups: Option<Vec<String>>,
    /// One marker, or one for each group.
    markers: Option<toml::Value>,
    #[serde(default)]
    dependencies: BTreeMap<PackageName, Dependency>,
    /// Old packages have extras whose names are no longer valid, and which nothing can ask for.
    #[serde(default)]
    extras: BTreeMap<String, Vec<String>>,
    source: Option<LockedSource>,
}

#[derive(Deserialize)]
struct LockedSource {
    #[serde(rename = "type")]
    kind: String,
    url: String,
    #[serde(default)]
    resolved_reference: String,
    subdirectory: Option<String>,
}

impl PoetryLock {
    pub fn packages(self) -> Result<Vec<Package>, String> {
        let is_main = |it: &Locked| it.groups.as_ref().is_none_or(|groups| groups.iter().any(|group| group == "main"));
        self.package.into_iter().filter(is_main).map(Locked::into_package).collect()
    }
}

impl Locked {
    fn into_package(self) -> Result<Package, String> {
        let extras = self.extras.into_iter().filter_map(|(extra, lines)| Some((extra.parse().ok()?, lines))).collect();
        let mut needs = Vec::new();
        for (name, dependency) in &self.dependencies {
            for details in dependency.alternatives() {
                needs.push(need(name, &details, &extras)?);
            }
        }
        let own = self.markers.as_ref().and_then(|it| it.get("main").unwrap_or(it).as_str());
        let python = self.python_versions.filter(|text| text.parse::<Versions>().is_ok());
        let marker = Details { markers: own.map(String::from), python, ..Details::default() }.marker();
        let marker = marker.ok_or_else(|| format!("the condition for {} cannot be read", self.name))?;
        let origin = match self.source {
            None => Origin::DefaultIndex,
            Some(source) => match source.kind.as_str() {
                "legacy" => index(&source.url),
                "git" => Origin::git(&source.url, &source.resolved_reference, source.subdirectory.as_deref()),
                "url" if source.subdirectory.is_none() => Origin::Url(source.url),
                "directory" => Origin::Folder,
                "file" => Origin::LocalFile,
                _ => return Err(format!("the source of {} is of a kind that cudabox cannot fetch", self.name)),
            },
        };
        Ok(Package { name: self.name, version: self.version, origin, marker, needs })
    }
}
