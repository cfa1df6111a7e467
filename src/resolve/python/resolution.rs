//! One run of `uv pip compile`. It never runs a package's code.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};
use regex::Regex;
use serde::Deserialize;
use serde_json::json;

use super::uv::{self, BUILD_BARRED};
use super::{Distribution, Release, Uv};
use crate::formats::wheel::{Platform, Provided};
use crate::model::facts::TORCH_FAMILY;
use crate::model::{IoContext, RedactedUrl, Result};
use crate::plan::layers::Wheels;

/// What a resolution knows beside its requirements.
#[derive(Clone, Default)]
pub struct Given {
    /// Versions to keep wherever they still fit.
    pub preferred: Vec<(PackageName, Version)>,
    pub provided: Vec<Provided>,
    /// These replace whatever others ask of the same package.
    pub overrides: Vec<Requirement>,
}

impl Given {
    /// In place of any earlier preference for the same package.
    pub fn prefer(&mut self, versions: impl IntoIterator<Item = (PackageName, Version)>) {
        let mut all: BTreeMap<_, _> = self.preferred.drain(..).collect();
        all.extend(versions);
        self.preferred.extend(all);
    }

    pub fn provides(&self, release: &Release) -> bool {
        // An index may have the same version with a local label.
        let public = release.version.clone().without_local();
        self.provided
            .iter()
            .any(|it| it.name == release.name && (it.version == release.version || it.version == public))
    }
}

/// What a resolution that may choose sdists has been told of them.
#[derive(Default)]
pub struct Sdists {
    pub read: Vec<Provided>,
    /// Projects that count only where they have a wheel.
    pub avoided: Vec<PackageName>,
}

pub enum Outcome {
    Resolved(Vec<Release>),
    /// uv cannot go on until it is told what this sdist requires.
    Unread(PackageName, Version),
}

/// What uv writes: PEP 751.
#[derive(Deserialize)]
struct PyLock {
    #[serde(default)]
    packages: Vec<PyPackage>,
}

#[derive(Deserialize)]
struct PyPackage {
    name: PackageName,
    version: Option<Version>,
    #[serde(default)]
    wheels: Vec<PyFile>,
    sdist: Option<PyFile>,
}

#[derive(Deserialize)]
struct PyFile {
    url: Option<String>,
    size: Option<u64>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

/// An index, and the projects that come from there alone.
struct OwnIndex {
    address: RedactedUrl,
    projects: Vec<String>,
}

struct Request<'a> {
    wheels: &'a Wheels,
    platform: &'a Platform,
    given: &'a Given,
    /// Absent if only wheels count, and the sdists of `wheels.from_source`, whose requirements are then ignored.
    sdists: Option<&'a Sdists>,
}

impl Uv<'_> {
    /// Among wheels.
    pub async fn resolve(&self, wheels: &Wheels, platform: &Platform, given: &Given) -> Result<Vec<Release>> {
        match self.compile(&Request { wheels, platform, given, sdists: None }).await? {
            Outcome::Resolved(releases) => Ok(releases),
            Outcome::Unread(name, _) => Err(uv::unreadable(&format!("it tried to build {name}"))),
        }
    }

    /// Among wheels and sdists, as pip would.
    pub async fn resolve_with_sdists(
        &self,
        wheels: &Wheels,
        platform: &Platform,
        given: &Given,
        sdists: &Sdists,
    ) -> Result<Outcome> {
        self.compile(&Request { wheels, platform, given, sdists: Some(sdists) }).await
    }

    async fn compile(&self, request: &Request<'_>) -> Result<Outcome> {
        let Request { wheels, platform, given, sdists } = *request;
        let folder = tempfile::tempdir().or_cannot("write to", &std::env::temp_dir())?;
        let output = folder.path().join("pylock.toml");
        let indexes = self.own_indexes(request)?;
        let (overrides, overridden) = self.overrides(request, &indexes).await?;
        write_toml(&folder.path().join("pyproject.toml"), &project(request, &indexes, &overrides))?;
        for provided in &given.provided {
            provided.write_stand_in(folder.path()).or_cannot("write to", folder.path())?;
        }
        let packages: Vec<_> =
            given.preferred.iter().map(|(name, version)| json!({"name": name, "version": version})).collect();
        write_toml(&output, &json!({"lock-version": "1.0", "created-by": "cudabox", "packages": packages}))?;

        let mut command = self.command(folder.path());
        command.args(["pip", "compile", "pyproject.toml", "--quiet", "--output-file", "pylock.toml"]);
        command.args(["--python-version", &platform.python.to_string(), "--python-platform", &platform.for_uv()]);
        if let Some(sdists) = sdists {
            command.arg("--no-build-isolation").arg("--python").arg(self.barred_python().await?);
            // A build starts in the sdist's folder, which a relative entry would put ahead of the standard library.
            command.env_remove("PYTHONPATH");
            command.args(sdists.avoided.iter().flat_map(|name| ["--only-binary", name.as_ref()]));
        } else {
            command.args(["--only-binary", ":all:"]);
        }
        command.args(wheels.from_source.iter().flat_map(|name| ["--no-binary", name]));
        if wheels.without_dependencies {
            command.arg("--no-deps");
        }
        if !given.provided.is_empty() {
            command.arg("--find-links=.");
        }
        let ran = self.output(command).await?;
        if !ran.status.success() {
            return barred_build(&String::from_utf8_lossy(&ran.stderr)).ok_or_else(|| self.failure(&ran));
        }

        let lock: PyLock = toml::from_str(&fs::read_to_string(&output).or_cannot("read", &output)?)
            .map_err(|error| uv::unreadable(error.message()))?;
        let logins: Vec<_> = self.default_index().into_iter().chain(indexes.into_iter().map(|it| it.address)).collect();
        let release = |package: PyPackage| match overridden.iter().find(|it| it.name == package.name) {
            Some(release) => Ok(release.clone()),
            None => {
                let may_be_built = sdists.is_some() || wheels.from_source.contains(&package.name.to_string());
                package.into_release(may_be_built, &logins)
            }
        };
        lock.packages.into_iter().map(release).collect::<Result<_>>().map(Outcome::Resolved)
    }

    /// uv follows these only for direct requirements. What is provided is found among the stand-ins.
    fn own_indexes(&self, Request { wheels, given, .. }: &Request) -> Result<Vec<OwnIndex>> {
        let settings = &self.context.settings;
        let is_fetched = |name: &str| {
            wheels.requirements.iter().any(|it| it.name.as_ref() == name)
                && given.provided.iter().all(|it| it.name.as_ref() != name)
        };
        let mut indexes = Vec::new();
        if let Some(variant) = &wheels.torch_index {
            let projects = TORCH_FAMILY.into_iter().filter(|name| is_fetched(name)).map(String::from).collect();
            indexes.push(OwnIndex { address: settings.torch_index.join(variant), projects });
        }
        for (name, role) in wheels.indexes.iter().filter(|(name, _)| is_fetched(name.as_ref())) {
            indexes.push(OwnIndex { address: settings.index(role)?, projects: vec![name.to_string()] });
        }
        Ok(indexes)
    }

    /// The overrides as uv reads them, and the releases that were settled ahead.
    ///
    /// An override sends its package to the default index. So one that has an index of its own is resolved there
    /// alone, and overridden with the address of its file.
    async fn overrides(&self, request: &Request<'_>, indexes: &[OwnIndex]) -> Result<(Vec<String>, Vec<Release>)> {
        let Request { wheels, platform, given, .. } = *request;
        let mut lines = Vec::new();
        let mut settled = Vec::new();
        for line in &given.overrides {
            let mut release = None;
            if indexes.iter().any(|index| index.projects.contains(&line.name.to_string())) {
                let alone = Wheels { requirements: vec![line.clone()], without_dependencies: true, ..wheels.clone() };
                let given = Given { preferred: given.preferred.clone(), ..Given::default() };
                release = Box::pin(self.resolve(&alone, platform, &given)).await?.pop();
            }
            let Some(release) = release else {
                lines.push(line.to_string());
                continue;
            };
            let named = Requirement { version_or_url: None, marker: Default::default(), ..line.clone() };
            lines.push(format!("{named} @ {}", release.best_file(platform)?.address.exposed()));
            settled.push(release);
        }
        Ok((lines, settled))
    }
}

impl PyPackage {
    fn into_release(self, may_be_built: bool, logins: &[RedactedUrl]) -> Result<Release> {
        let Self { name, version, wheels, sdist } = self;
        let version = version.ok_or_else(|| uv::unreadable(&format!("{name} has no version")))?;
        let file = |file: PyFile| {
            Some(Distribution {
                name: name.clone(),
                version: version.clone(),
                // uv leaves the credentials out of what it writes.
                address: logins.iter().fold(file.url?.parse().ok()?, RedactedUrl::signed_in_like),
                size: file.size,
                sha256: file.hashes.get("sha256").and_then(|hash| hash.parse().ok()),
            })
        };
        let files = wheels.into_iter().chain(sdist.filter(|_| may_be_built)).filter_map(file).collect();
        Ok(Release { name, version, files })
    }
}

/// The sdist that uv tried to build, if that is why it failed.
fn barred_build(stderr: &str) -> Option<Outcome> {
    static SDIST: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"build\s+`([^`=\s]+)==([^`\s]+)`").expect("a literal pattern"));
    let found = SDIST.captures(stderr).filter(|_| stderr.contains(BUILD_BARRED))?;
    Some(Outcome::Unread(found[1].parse().ok()?, found[2].parse().ok()?))
}

fn write_toml(path: &Path, value: &serde_json::Value) -> Result<()> {
    fs::write(path, toml::to_string(value).expect("text, lists and maps are always TOML")).or_cannot("write", path)
}

/// A project file is the one form in which uv takes an index for some packages and not for others.
fn project(Request { wheels, sdists, .. }: &Request, indexes: &[OwnIndex], overrides: &[String]) -> serde_json::Value {
    let mut named = Vec::new();
    let mut sources = BTreeMap::new();
    for (position, index) in indexes.iter().enumerate() {
        let name = format!("index-{position}");
        sources.extend(index.projects.iter().map(|project| (project, json!({"index": name}))));
        named.push(json!({"name": name, "url": index.address.exposed().as_str(), "explicit": true}));
    }
    // uv builds an sdist to learn its requirements, unless it is given them.
    let metadata: Vec<_> = match sdists {
        Some(sdists) => {
            let entry = |it: &Provided| json!({"name": it.name, "version": it.version, "requires-dist": it.requires});
            sdists.read.iter().map(entry).collect()
        }
        None => wheels.from_source.iter().map(|name| json!({"name": name})).collect(),
    };
    let uv = json!({
        "constraint-dependencies": wheels.constraints,
        "override-dependencies": overrides,
        "dependency-metadata": metadata,
        "index": named,
        "sources": sources,
    });
    json!({"project": {"name": "recipe", "version": "0", "dependencies": wheels.requirements}, "tool": {"uv": uv}})
}
