//! Runs `uv pip compile` once, without letting it run any package's code.
//!
//! uv is the Python package manager that resolves the requirements. An sdist is a Python source
//! archive, and building one would run its code. A provided package is in the image without being
//! downloaded as a wheel: it comes from the base image or is built from source. uv sees each
//! provided package as a stub wheel, which has only metadata.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};
use regex::Regex;
use serde_json::json;
use tokio::process::Command;

use super::dependencies::parse_annotations;
use super::uv::{BUILD_BLOCKED, unreadable_output_error};
use super::{PackageRelease, Uv, UvInputs, pylock};
use crate::formats::wheel::{Platform, ProvidedPackage};
use crate::model::facts::TORCH_FAMILY;
use crate::model::{Error, IoContext, RedactedUrl, Result};
use crate::plan::layers::WheelRequirements;
use crate::plan::lock::DependencyNames;

/// What uv is told about sdists in a resolution that may choose them.
#[derive(Default)]
pub struct KnownSdists {
    /// The requirements of each sdist that has been read.
    pub metadata: Vec<ProvidedPackage>,
    /// The packages whose sdists must not be chosen.
    pub wheels_only: Vec<PackageName>,
}

/// The result of one run of `uv pip compile`.
pub enum CompileOutcome {
    Resolved(Vec<PackageRelease>),
    /// uv cannot continue until it is told what this sdist requires.
    NeedsSdistMetadata(PackageName, Version),
}

/// An index, and the packages that must come from it.
struct ExplicitIndex {
    address: RedactedUrl,
    projects: Vec<String>,
}

/// The inputs to one run of uv. `wheels.from_source` lists the packages to take as sdists.
struct CompileRequest<'a> {
    wheels: &'a WheelRequirements,
    platform: &'a Platform,
    inputs: &'a UvInputs,
    /// If this is `None`, uv chooses only wheels and the sdists of `wheels.from_source`, and
    /// ignores the requirements of those sdists.
    sdists: Option<&'a KnownSdists>,
}

impl Uv<'_> {
    /// Resolves the requirements among wheels.
    pub async fn resolve(
        &self,
        wheels: &WheelRequirements,
        platform: &Platform,
        inputs: &UvInputs,
    ) -> Result<Vec<PackageRelease>> {
        match self
            .compile(&CompileRequest {
                wheels,
                platform,
                inputs,
                sdists: None,
            })
            .await?
        {
            CompileOutcome::Resolved(releases) => Ok(releases),
            CompileOutcome::NeedsSdistMetadata(name, _) => Err(unreadable_output_error(&format!(
                "it tried to build {name}"
            ))),
        }
    }

    /// Resolves the requirements among wheels and sdists, as pip would.
    pub async fn resolve_with_sdists(
        &self,
        wheels: &WheelRequirements,
        platform: &Platform,
        inputs: &UvInputs,
        sdists: &KnownSdists,
    ) -> Result<CompileOutcome> {
        self.compile(&CompileRequest {
            wheels,
            platform,
            inputs,
            sdists: Some(sdists),
        })
        .await
    }

    /// Repeats the resolution that gave `releases`, to learn which of them needs which.
    pub async fn dependencies(
        &self,
        wheels: &WheelRequirements,
        platform: &Platform,
        inputs: &UvInputs,
        sdists: &KnownSdists,
        releases: &[PackageRelease],
    ) -> Result<DependencyNames> {
        const OUTPUT_FILE: &str = "requirements.txt";
        let mut inputs = inputs.clone();
        inputs.prefer((releases.iter()).map(|it| (it.name.clone(), it.version.clone())));
        let request = CompileRequest {
            wheels,
            platform,
            inputs: &inputs,
            sdists: Some(sdists),
        };
        let temporary = tempfile::tempdir().io_context("write to", &std::env::temp_dir())?;
        let folder = temporary.path();
        self.write_project(&request, folder).await?;
        let path = folder.join(OUTPUT_FILE);
        let pins = releases
            .iter()
            .map(|it| format!("{}=={}\n", it.name, it.version));
        fs::write(&path, String::from_iter(pins)).io_context("write", &path)?;

        let command = async || {
            let mut command = self.compile_command(&request, folder, OUTPUT_FILE).await?;
            command.args([
                "--annotate",
                "--annotation-style=line",
                "--no-generate-hashes",
            ]);
            Ok::<_, Error>(command)
        };
        // uv's cache has all that it needs, unless the index or the user forbids caching.
        let mut offline = command().await?;
        offline.env("UV_OFFLINE", "1");
        if !self.output(offline).await?.status.success() {
            self.run(command().await?).await?;
        }
        let text = fs::read_to_string(&path).io_context("read", &path)?;
        Ok(parse_annotations(&text))
    }

    /// Writes uv's input files. Returns the indexes in them, and the releases that were resolved in
    /// advance.
    async fn write_project(
        &self,
        request: &CompileRequest<'_>,
        folder: &Path,
    ) -> Result<(Vec<ExplicitIndex>, Vec<PackageRelease>)> {
        let indexes = self.explicit_indexes(request)?;
        let (overrides, overridden) = self.prepare_overrides(request, &indexes).await?;
        write_toml(
            &folder.join("pyproject.toml"),
            &pyproject(request, &indexes, &overrides),
        )?;
        for package in &request.inputs.provided {
            package
                .write_stub_wheel(folder)
                .io_context("write to", folder)?;
        }
        Ok((indexes, overridden))
    }

    async fn compile(&self, request: &CompileRequest<'_>) -> Result<CompileOutcome> {
        let temporary = tempfile::tempdir().io_context("write to", &std::env::temp_dir())?;
        let folder = temporary.path();
        let (indexes, overridden) = self.write_project(request, folder).await?;
        // uv prefers the versions that its output file already has.
        let pylock_path = folder.join("pylock.toml");
        write_toml(&pylock_path, &preferences_pylock(request.inputs))?;

        let output = self
            .output(self.compile_command(request, folder, "pylock.toml").await?)
            .await?;
        if !output.status.success() {
            return parse_blocked_build(&String::from_utf8_lossy(&output.stderr))
                .ok_or_else(|| self.explain_failure(&output));
        }

        let packages = pylock::read_packages(&pylock_path)?;
        let index_urls: Vec<_> = self
            .default_index()
            .into_iter()
            .chain(indexes.into_iter().map(|index| index.address))
            .collect();
        let mut releases = Vec::new();
        for package in packages {
            if let Some(release) = overridden
                .iter()
                .find(|release| release.name == package.name)
            {
                releases.push(release.clone());
                continue;
            }
            let include_sdist = request.sdists.is_some()
                || request
                    .wheels
                    .from_source
                    .contains(&package.name.to_string());
            releases.push(package.into_release(include_sdist, &index_urls)?);
        }
        Ok(CompileOutcome::Resolved(releases))
    }

    async fn compile_command(
        &self,
        request: &CompileRequest<'_>,
        folder: &Path,
        output_file: &str,
    ) -> Result<Command> {
        let CompileRequest {
            wheels,
            platform,
            inputs,
            sdists,
        } = *request;
        let mut command = self.command(folder);
        command.args([
            "pip",
            "compile",
            "pyproject.toml",
            "--quiet",
            "--output-file",
            output_file,
        ]);
        command.args(["--python-version", &platform.python.to_string()]);
        command.args(["--python-platform", &platform.uv_platform_name()]);
        if let Some(sdists) = sdists {
            command
                .arg("--no-build-isolation")
                .arg("--python")
                .arg(self.non_building_python().await?);
            // A build starts in the sdist's folder, so a relative entry in PYTHONPATH would put the
            // sdist's code ahead of the standard library.
            command.env_remove("PYTHONPATH");
            command.args(
                sdists
                    .wheels_only
                    .iter()
                    .flat_map(|name| ["--only-binary", name.as_ref()]),
            );
        } else {
            command.args(["--only-binary", ":all:"]);
        }
        command.args(
            wheels
                .from_source
                .iter()
                .flat_map(|name| ["--no-binary", name]),
        );
        if wheels.without_dependencies {
            command.arg("--no-deps");
        }
        if !inputs.provided.is_empty() {
            command.arg("--find-links=.");
        }
        Ok(command)
    }

    /// Returns the indexes that particular packages must come from.
    ///
    /// uv honours such an index only for direct requirements. Provided packages are left out,
    /// because uv must find their stub wheels instead.
    fn explicit_indexes(&self, request: &CompileRequest) -> Result<Vec<ExplicitIndex>> {
        let CompileRequest { wheels, inputs, .. } = request;
        let settings = &self.context.settings;
        let is_downloaded_direct_requirement = |name: &str| {
            wheels
                .requirements
                .iter()
                .any(|line| line.name.as_ref() == name)
                && inputs
                    .provided
                    .iter()
                    .all(|package| package.name.as_ref() != name)
        };
        let mut indexes = Vec::new();
        // `variant` is a folder of PyTorch's index, such as `cu126`.
        if let Some(variant) = &wheels.torch_index {
            let projects = TORCH_FAMILY
                .into_iter()
                .filter(|name| is_downloaded_direct_requirement(name))
                .map(String::from)
                .collect();
            indexes.push(ExplicitIndex {
                address: settings.torch_index.join(variant),
                projects,
            });
        }
        for (name, index_name) in wheels
            .indexes
            .iter()
            .filter(|(name, _)| is_downloaded_direct_requirement(name.as_ref()))
        {
            indexes.push(ExplicitIndex {
                address: settings.index(index_name)?,
                projects: vec![name.to_string()],
            });
        }
        Ok(indexes)
    }

    /// Returns the override lines for uv, and the releases that had to be resolved in advance.
    ///
    /// uv looks for an overridden package on the default index. A package that has its own index is
    /// therefore resolved there first, and then overridden with the URL of its file.
    async fn prepare_overrides(
        &self,
        request: &CompileRequest<'_>,
        indexes: &[ExplicitIndex],
    ) -> Result<(Vec<String>, Vec<PackageRelease>)> {
        let CompileRequest {
            wheels,
            platform,
            inputs,
            ..
        } = *request;
        let mut lines = Vec::new();
        let mut overridden = Vec::new();
        for line in &inputs.overrides {
            let mut release = None;
            if indexes
                .iter()
                .any(|index| index.projects.contains(&line.name.to_string()))
            {
                let only_this_package = WheelRequirements {
                    requirements: vec![line.clone()],
                    without_dependencies: true,
                    ..wheels.clone()
                };
                let inputs = UvInputs {
                    preferred: inputs.preferred.clone(),
                    ..UvInputs::default()
                };
                release = Box::pin(self.resolve(&only_this_package, platform, &inputs))
                    .await?
                    .pop();
            }
            let Some(release) = release else {
                lines.push(line.to_string());
                continue;
            };
            let name_and_extras = Requirement {
                version_or_url: None,
                marker: Default::default(),
                ..line.clone()
            };
            lines.push(format!(
                "{name_and_extras} @ {}",
                release.best_file(platform)?.address.expose_secret()
            ));
            overridden.push(release);
        }
        Ok((lines, overridden))
    }
}

/// Returns the sdist that uv tried to build, if that is why it failed.
fn parse_blocked_build(stderr: &str) -> Option<CompileOutcome> {
    // Captures the name and the version in a message such as "Failed to build `foo==1.2`".
    static SDIST: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"build\s+`([^`=\s]+)==([^`\s]+)`").expect("the regex is a valid literal")
    });
    // The Python that uv is given prints `BUILD_BLOCKED` and exits when uv starts a build.
    if !stderr.contains(BUILD_BLOCKED) {
        return None;
    }
    let captures = SDIST.captures(stderr)?;
    Some(CompileOutcome::NeedsSdistMetadata(
        captures[1].parse().ok()?,
        captures[2].parse().ok()?,
    ))
}

fn write_toml(path: &Path, value: &serde_json::Value) -> Result<()> {
    fs::write(
        path,
        toml::to_string(value).expect("text, lists and maps are always TOML"),
    )
    .io_context("write", path)
}

/// Returns the `pyproject.toml` to compile. Only a project file lets uv use an index for some
/// packages and not for others.
fn pyproject(
    request: &CompileRequest,
    indexes: &[ExplicitIndex],
    overrides: &[String],
) -> serde_json::Value {
    let CompileRequest { wheels, sdists, .. } = request;
    let mut index_tables = Vec::new();
    let mut sources = BTreeMap::new();
    for (position, index) in indexes.iter().enumerate() {
        let name = format!("index-{position}");
        sources.extend(
            index
                .projects
                .iter()
                .map(|project| (project, json!({"index": name}))),
        );
        index_tables.push(
            json!({"name": name, "url": index.address.expose_secret().as_str(), "explicit": true}),
        );
    }
    // uv builds an sdist to learn its requirements, unless it is given them.
    let metadata: Vec<_> = match sdists {
        Some(sdists) => {
            let entry = |sdist: &ProvidedPackage| {
                json!({
                    "name": sdist.name,
                    "version": sdist.version,
                    "requires-dist": sdist.requires,
                })
            };
            sdists.metadata.iter().map(entry).collect()
        }
        None => wheels
            .from_source
            .iter()
            .map(|name| json!({"name": name}))
            .collect(),
    };
    let uv = json!({
        "constraint-dependencies": wheels.constraints,
        "override-dependencies": overrides,
        "dependency-metadata": metadata,
        "index": index_tables,
        "sources": sources,
    });
    json!({
        "project": {"name": "recipe", "version": "0", "dependencies": wheels.requirements},
        "tool": {"uv": uv},
    })
}

/// Returns a `pylock.toml` that lists the preferred versions.
fn preferences_pylock(inputs: &UvInputs) -> serde_json::Value {
    let packages: Vec<_> = inputs
        .preferred
        .iter()
        .map(|(name, version)| json!({"name": name, "version": version}))
        .collect();
    json!({"lock-version": "1.0", "created-by": "cudabox", "packages": packages})
}
