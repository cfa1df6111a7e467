//! A `uv.lock` holds every platform and every extra. This finds the part of it that one image needs.

use std::collections::{BTreeMap, BTreeSet};

use pep440_rs::Version;
use pep508_rs::{ExtraName, MarkerTree, PackageName, Requirement, VersionOrUrl};
use serde::Deserialize;

use super::pin::{Origin, Pin};
use crate::recipe::markers;

#[derive(Deserialize)]
pub struct UvLock {
    #[serde(default, rename = "package")]
    packages: Vec<Package>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Package {
    name: PackageName,
    version: Option<Version>,
    source: BTreeMap<String, String>,
    #[serde(default)]
    dependencies: Vec<Edge>,
    #[serde(default)]
    optional_dependencies: BTreeMap<ExtraName, Vec<Edge>>,
    #[serde(default)]
    wheels: Vec<serde::de::IgnoredAny>,
}

/// It has a version and a source only where the lock has several of that name.
#[derive(Deserialize)]
struct Edge {
    name: PackageName,
    version: Option<Version>,
    source: Option<BTreeMap<String, String>>,
    marker: Option<String>,
    #[serde(default)]
    extra: Vec<ExtraName>,
}

impl Package {
    fn is_member(&self) -> bool {
        ["editable", "virtual", "directory"].iter().any(|kind| self.source.contains_key(*kind))
    }

    fn origin(&self) -> Origin {
        // uv writes a repository as `ADDRESS?rev=…&subdirectory=…#COMMIT`.
        if let Some((rest, commit)) = self.source.get("git").and_then(|git| git.rsplit_once('#')) {
            let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
            let below = url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "subdirectory");
            return Origin::git(address, commit, below.as_ref().map(|(_, folder)| folder.as_ref()));
        }
        if self.is_member() {
            return Origin::Folder;
        }
        if self.source.contains_key("path") {
            return Origin::LocalFile;
        }
        let index = || self.source.get("registry").cloned().map_or(Origin::DefaultIndex, Origin::Index);
        self.source.get("url").cloned().map_or_else(index, Origin::Url)
    }
}

impl UvLock {
    /// What `project` needs with these extras where `image` holds. It must meet what the project has `declared`.
    pub fn pins(
        &self,
        project: &PackageName,
        extras: &[ExtraName],
        declared: &[Requirement],
        image: &MarkerTree,
    ) -> Result<Vec<Pin>, String> {
        let root = self.member(project).ok_or_else(|| format!("is not that of {project}"))?;
        // uv's names for extras that exclude each other.
        let conflict = |extra| format!("extra-{}-{project}-{extra}", project.as_ref().len()).parse().ok();
        let chosen: Vec<ExtraName> = extras.iter().filter_map(conflict).collect();

        let mut reached: BTreeMap<(usize, Option<&ExtraName>), MarkerTree> = BTreeMap::new();
        let mut direct = BTreeSet::new();
        let roots = [None].into_iter().chain(extras.iter().map(Some));
        let mut pending: Vec<_> = roots.map(|extra| ((root, extra), MarkerTree::TRUE)).collect();
        while let Some(((at, extra), mut when)) = pending.pop() {
            when.or(reached.get(&(at, extra)).cloned().unwrap_or(MarkerTree::FALSE));
            if reached.insert((at, extra), when.clone()).as_ref() == Some(&when) {
                continue;
            }
            let package = &self.packages[at];
            let edges = extra.map_or(Some(&package.dependencies), |extra| package.optional_dependencies.get(extra));
            for edge in edges.into_iter().flatten() {
                let mut both = edge.pythons(image, &chosen)?;
                both.and(when.clone());
                if !both.is_false() {
                    let next = self.target(edge).ok_or_else(|| format!("lacks {}", edge.name))?;
                    direct.extend(package.is_member().then_some(next));
                    let wanted = [None].into_iter().chain(edge.extra.iter().map(Some));
                    pending.extend(wanted.map(|extra| ((next, extra), both.clone())));
                }
            }
        }

        let packages = reached.iter().filter(|((_, extra), _)| extra.is_none());
        let packages: Vec<_> = packages.map(|((at, _), marker)| (*at, &self.packages[*at], marker)).collect();
        let is_met = |wanted: &&Requirement| {
            let mut versions =
                packages.iter().filter(|(_, it, _)| it.name == wanted.name).map(|(_, it, _)| &it.version);
            match &wanted.version_or_url {
                Some(VersionOrUrl::VersionSpecifier(range)) => {
                    versions.any(|version| version.as_ref().is_none_or(|version| range.contains(version)))
                }
                _ => versions.next().is_some(),
            }
        };
        // The lock leaves out what is only for a Python that the project does not take.
        if let Some(unmet) = declared.iter().filter(|it| it.marker.negate().is_disjoint(image)).find(|it| !is_met(it)) {
            return Err(format!("does not meet `{unmet}`"));
        }
        let pin = |(at, package, marker): (usize, &Package, &MarkerTree)| {
            Some(Pin {
                name: package.name.clone(),
                version: package.version.clone().or(package.is_member().then(|| Version::new([0])))?,
                extras: reached.keys().filter(|(own, _)| *own == at).filter_map(|(_, extra)| extra.cloned()).collect(),
                marker: marker.clone(),
                origin: package.origin(),
                lacks_wheels: package.wheels.is_empty(),
                is_direct: direct.contains(&at),
            })
        };
        Ok(packages.into_iter().filter(|(at, ..)| *at != root).filter_map(pin).collect())
    }

    /// Where a member of the workspace is among the packages.
    pub fn member(&self, project: &PackageName) -> Option<usize> {
        self.packages.iter().position(|it| it.name == *project && it.is_member())
    }

    /// A dependency that the project has dropped since it was locked.
    pub fn dropped(&self, project: &PackageName, declared: &[Requirement]) -> Option<&PackageName> {
        let root = &self.packages[self.member(project)?];
        let mut names = root.dependencies.iter().map(|edge| &edge.name);
        names.find(|name| *name != project && declared.iter().all(|it| it.name != **name))
    }

    fn target(&self, edge: &Edge) -> Option<usize> {
        self.packages.iter().position(|it| {
            it.name == edge.name
                && edge.version.as_ref().is_none_or(|version| Some(version) == it.version.as_ref())
                && edge.source.as_ref().is_none_or(|source| *source == it.source)
        })
    }
}

impl Edge {
    /// What is left of its marker once the platform and the extras are known.
    fn pythons(&self, image: &MarkerTree, extras: &[ExtraName]) -> Result<MarkerTree, String> {
        let Some(text) = &self.marker else { return Ok(MarkerTree::TRUE) };
        let marker =
            markers::parse(text).ok_or_else(|| format!("has a condition for {} that cannot be read", self.name))?;
        if marker.is_true() || marker.is_false() {
            return Ok(marker);
        }
        let mut left = MarkerTree::FALSE;
        for clause in marker.to_dnf() {
            let mut all = MarkerTree::TRUE;
            for term in clause.into_iter().map(MarkerTree::expression) {
                match () {
                    _ if term.is_disjoint(image) || !term.evaluate_extras(extras) => all = MarkerTree::FALSE,
                    _ if term.negate().is_disjoint(image) || !term.negate().evaluate_extras(extras) => {}
                    _ => all.and(term),
                }
            }
            left.or(all);
        }
        Ok(left)
    }
}
