//! Parses the items under `pip` in a recipe (an image's YAML description).
//!
//! Most items are wheels from a package index. The others are called extensions: an sdist, a git
//! commit, a file at a URL or a local folder. They are typically PyTorch extensions with CUDA code,
//! such as flash-attn.

use std::fmt;

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{ExtraName, PackageName, Requirement, VersionOrUrl};

use super::parse::cuda::parse_public_url;
use super::parse::python::parse_requirement;
use super::parse::{self, keys};
use super::yaml::node::Node;
use super::{CopySource, EnvValue, Recipe};
use crate::formats::wheel::Toolchain;
use crate::model::{Ident, RedactedUrl, Result, Span};

/// A Python package that is compiled from source or downloaded from a URL.
#[derive(Clone, Debug)]
pub struct Extension {
    pub name: PackageName,
    pub extras: Vec<ExtraName>,
    pub source: ExtensionSource,
    /// The page or release that is searched for a prebuilt wheel before the source is compiled.
    pub wheels: Option<RedactedUrl>,
    /// Whether pip's build isolation is on. If it is off, the package is compiled against the
    /// image's own packages, such as its torch.
    pub uses_build_isolation: bool,
    /// The variables that are set during the build.
    pub env: Vec<(String, EnvValue)>,
    /// Build requirements in addition to those that the package declares.
    pub build_requires: Vec<Requirement>,
    /// Whether the package is compiled in a separate build image, the `extensions` stage.
    pub is_built_in_separate_stage: bool,
    pub span: Span,
}

/// Where an extension's files come from.
#[derive(Clone, Debug)]
pub enum ExtensionSource {
    /// An sdist on a package index.
    Index(VersionSpecifiers),
    /// The URL of an sdist or a wheel.
    Url(RedactedUrl),
    Git {
        address: RedactedUrl,
        reference: Option<String>,
        subdirectory: Option<String>,
    },
    Folder(PackageFolder),
}

/// The local folder of a package, such as the project itself.
#[derive(Clone, Debug)]
pub struct PackageFolder {
    /// The path as the recipe has it.
    pub path: String,
    /// Where the files are. It is `None` in a recipe that was not read from a file.
    pub source: Option<CopySource>,
    pub toolchain: Toolchain,
}

impl Extension {
    /// Creates the extension for a release that has only an sdist on the index, and so must be
    /// compiled although the recipe does not ask for that.
    pub fn implicit(recipe: &Recipe, name: &PackageName, version: &Version) -> Self {
        // Errors about this extension point at the list that brought the package in.
        let package_list = recipe.tree.get("pip").or(recipe.tree.get("frameworks"));
        Self {
            name: name.clone(),
            extras: Vec::new(),
            source: ExtensionSource::Index(
                VersionSpecifier::equals_version(version.clone()).into(),
            ),
            wheels: None,
            uses_build_isolation: true,
            env: Vec::new(),
            build_requires: Vec::new(),
            is_built_in_separate_stage: false,
            span: package_list.unwrap_or(&recipe.tree).span.clone(),
        }
    }

    /// Returns the extension as it is installed once the lock has a prebuilt wheel for it.
    pub fn prebuilt_at(&self, wheel: RedactedUrl) -> Self {
        Self {
            source: ExtensionSource::Url(wheel),
            is_built_in_separate_stage: false,
            ..self.clone()
        }
    }

    pub fn folder(&self) -> Option<&PackageFolder> {
        match &self.source {
            ExtensionSource::Folder(folder) => Some(folder),
            _ => None,
        }
    }

    /// Returns the tools that the build needs. Only a folder can be read before it is locked, so
    /// any other source is assumed to need nvcc.
    pub fn toolchain(&self) -> Toolchain {
        match self.folder() {
            Some(folder) => folder.toolchain,
            None if self.needs_compiling() => Toolchain::Nvcc,
            None => Toolchain::Python,
        }
    }

    /// Returns whether a build backend has to make the wheel.
    pub fn needs_compiling(&self) -> bool {
        match &self.source {
            ExtensionSource::Url(url) => !url.file_name().ends_with(".whl"),
            _ => true,
        }
    }

    /// Returns whether its wheel goes through a team's shared cache. A prebuilt wheel is pinned by
    /// the lock instead, and a folder of plain Python needs no compiler.
    pub fn is_shared(&self) -> bool {
        self.toolchain() > Toolchain::Python
    }

    /// Returns the packages to install for the build, beyond the package's own build requirements.
    ///
    /// A build without isolation gets the usual tools. setuptools is the default build backend.
    /// Without ninja, torch compiles one file at a time.
    pub fn extra_build_requirements(&self) -> Vec<Requirement> {
        let default_tools: &[&str] = if self.uses_build_isolation {
            &[]
        } else {
            &["setuptools", "wheel", "ninja", "packaging"]
        };
        default_tools
            .iter()
            .filter_map(|name| name.parse().ok())
            .chain(self.build_requires.clone())
            .collect()
    }

    pub fn subdirectory(&self) -> Option<&str> {
        match &self.source {
            ExtensionSource::Git { subdirectory, .. } => subdirectory.as_deref(),
            _ => None,
        }
    }

    /// Returns the requirement in pip's syntax. `commit`, if given, replaces a branch or a tag.
    pub fn requirement(&self, commit: Option<&str>) -> String {
        let name = &self.name;
        match &self.source {
            ExtensionSource::Index(versions) => format!("{name}{versions}"),
            ExtensionSource::Url(url) => format!("{name} @ {url}"),
            ExtensionSource::Folder(folder) => format!("{name} @ {}", folder.path),
            ExtensionSource::Git {
                address,
                reference,
                subdirectory,
            } => {
                let reference = commit
                    .or(reference.as_deref())
                    .map(|reference| format!("@{reference}"))
                    .unwrap_or_default();
                let fragment = subdirectory
                    .as_ref()
                    .map(|folder| format!("#subdirectory={folder}"))
                    .unwrap_or_default();
                format!("{name} @ git+{address}{reference}{fragment}")
            }
        }
    }
}

impl fmt::Display for Extension {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.requirement(None))
    }
}

/// Parses a requirement from a package's own metadata. An error points at `span`.
pub fn parse_package_requirement(text: &str, span: &Span) -> Result<Requirement> {
    parse_requirement(&Node::text_at(text, span))
}

/// One parsed item of `pip`.
pub struct PipItem {
    /// The requirement. For a URL, it holds only the name, the extras and the marker.
    pub requirement: Requirement,
    /// The name of the index that the package comes from.
    pub index: Option<Ident>,
    pub extension: Option<Extension>,
}

/// Parses one item of `pip`, which is a requirement, a URL or a map with options.
pub fn parse_pip_item(node: &Node) -> Result<PipItem> {
    let line = if node.is_map() {
        node.check_keys(&keys::PIP)?;
        node.required("name", "flash-attn")?
    } else {
        node
    };
    let (requirement, url_source) = if line.text()?.contains("://") {
        let (requirement, source) = parse_url_requirement(line)?;
        (requirement, Some(source))
    } else {
        (parse_requirement(line)?, parse_folder(node)?)
    };

    let index = node.get("index").map(parse_index_name).transpose()?;
    if let Some(from) = node.get("from").filter(|from| {
        !from
            .text()
            .is_ok_and(|text| text.eq_ignore_ascii_case("source"))
    }) {
        return Err(from.unknown_value_error("source of a package", &["source"]));
    }

    if url_source.is_some()
        && let Some(index) = node.get("index")
    {
        return Err(index.error(
            "a package with a URL or a folder cannot also have an `index`",
            "remove `index`",
        ));
    }
    let wheels = parse_wheels_address(node, url_source.is_some())?;
    let has_build_options = ["from", "wheels", "build-isolation", "env", "build-requires"]
        .iter()
        .any(|key| node.get(key).is_some());
    let versions = match &requirement.version_or_url {
        Some(VersionOrUrl::VersionSpecifier(versions)) => versions.clone(),
        _ => VersionSpecifiers::empty(),
    };

    let source = match url_source {
        Some(source) => source,
        None if has_build_options => ExtensionSource::Index(versions),
        None => {
            return Ok(PipItem {
                requirement,
                index,
                extension: None,
            });
        }
    };
    let extension = Extension {
        name: requirement.name.clone(),
        extras: requirement.extras.clone(),
        source,
        // A package that needs a wheel for each torch must be compiled against the image's own.
        uses_build_isolation: match node.get("build-isolation") {
            Some(_) => node.flag("build-isolation")?,
            None => wheels.is_none(),
        },
        wheels,
        env: node
            .get("env")
            .map(parse::parse_env)
            .transpose()?
            .unwrap_or_default(),
        build_requires: node
            .items_of("build-requires")
            .iter()
            .map(parse_requirement)
            .collect::<Result<_>>()?,
        is_built_in_separate_stage: false,
        span: line.span.clone(),
    };
    Ok(PipItem {
        requirement,
        index,
        extension: Some(extension),
    })
}

/// Parses the key `wheels` of an item. `has_own_source` says that the item is a URL or a folder.
fn parse_wheels_address(item: &Node, has_own_source: bool) -> Result<Option<RedactedUrl>> {
    let Some(node) = item.get("wheels") else {
        return Ok(None);
    };
    if has_own_source {
        return Err(node.error(
            "a package with a URL or a folder cannot also have `wheels`",
            "name a release instead, as in `flash-attn==2.8.3`, or remove `wheels`",
        ));
    }
    if item.get("from").is_some() {
        return Err(node.error(
            "`from: source` always compiles, so `wheels` would not be used",
            "remove one of the two; `wheels` also compiles if no wheel fits",
        ));
    }
    let address = parse_public_url(node)?;
    if address.file_name().ends_with(".whl") {
        return Err(node.error(
            "`wheels` takes a page of links or a release, not one wheel",
            "to install this wheel, make its URL an item of `pip`",
        ));
    }
    Ok(Some(address))
}

/// Parses the keys `path` and `compiler` of an item.
fn parse_folder(node: &Node) -> Result<Option<ExtensionSource>> {
    let compiler = node.get("compiler");
    let Some(path) = node.get("path") else {
        return match compiler {
            Some(compiler) => {
                Err(compiler.error("only a package in a folder has a `compiler`", "remove it"))
            }
            None => Ok(None),
        };
    };
    let mut toolchain = Toolchain::Python;
    if let Some(compiler) = compiler {
        toolchain = match compiler.text()?.to_lowercase().as_str() {
            "none" => Toolchain::Python,
            "gcc" => Toolchain::Gcc,
            "nvcc" => Toolchain::Nvcc,
            _ => return Err(compiler.unknown_value_error("compiler", &["none", "gcc", "nvcc"])),
        };
    }
    Ok(Some(ExtensionSource::Folder(PackageFolder {
        path: path.text()?.into(),
        source: Some(CopySource {
            folder: path.folder().to_owned(),
            path: path.text()?.into(),
            mode: None,
            recipe_files: vec![path.span.source.name.clone().into()],
        }),
        toolchain,
    })))
}

fn parse_index_name(node: &Node) -> Result<Ident> {
    let name = node.text()?.to_lowercase().replace('_', "-");
    let fix = "give the index a name such as `company`, and set its URL in CUDABOX_INDEX_COMPANY";
    Node::text_at(&name, &node.span).parse_value(fix)
}

/// Parses `NAME @ URL`, `URL#egg=NAME` or the bare URL of a wheel.
fn parse_url_requirement(line: &Node) -> Result<(Requirement, ExtensionSource)> {
    let text = line.text()?;
    let (text, marker) = match text.split_once(';') {
        Some((text, marker)) => (text.trim(), format!(";{marker}")),
        None => (text, String::new()),
    };
    // An `@` after `://` is part of the URL, as in `git+https://host/repo@v1`.
    let (name, url) = match text
        .split_once('@')
        .filter(|(name, _)| !name.contains("://"))
    {
        Some((name, url)) => (Some(name.trim()), url.trim()),
        None => (None, text),
    };
    if text.starts_with('-') {
        let fix =
            "set CUDABOX_PYTHON_INDEX for another index, or give a package its own with `index`";
        return Err(line.error(
            "`pip` takes requirements and `-r FILE`, and no other option",
            fix,
        ));
    }

    let (url, fragment) = url.split_once('#').unwrap_or((url, ""));
    let fragment_value = |key: &str| {
        fragment
            .split('&')
            .find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    };
    for key in fragment
        .split('&')
        .filter_map(|pair| pair.split('=').next())
    {
        let is_supported =
            matches!(key, "" | "egg") || (key == "subdirectory" && url.starts_with("git+"));
        if !is_supported {
            let fix = "remove it: the lock holds the file's hash, and only a repository may have \
                       a `subdirectory`";
            return Err(line.error(format!("cudabox does not support this URL's `{key}`"), fix));
        }
    }

    let source = match url.strip_prefix("git+") {
        Some(url) => parse_git_source(line, url, fragment_value("subdirectory"))?,
        None => parse_file_source(line, url)?,
    };
    let file_name = match &source {
        ExtensionSource::Url(url) => url.file_name(),
        _ => String::new(),
    };
    let name_in_wheel = file_name
        .strip_suffix(".whl")
        .and_then(|stem| stem.split('-').next());
    let Some(name) = name.or(fragment_value("egg")).or(name_in_wheel) else {
        return Err(line.error(
            "this URL needs its package's name",
            "write it as `NAME @ URL`",
        ));
    };
    let requirement = parse_requirement(&Node::text_at(&format!("{name}{marker}"), &line.span))?;
    Ok((requirement, source))
}

/// Parses the URL of a git repository, which may end with `@REFERENCE`.
fn parse_git_source(line: &Node, url: &str, subdirectory: Option<&str>) -> Result<ExtensionSource> {
    // The third `/` starts the path. An `@` before the path ends a user name.
    let path_start = url
        .match_indices('/')
        .nth(2)
        .map_or(url.len(), |(index, _)| index);
    let (url, reference) = match url[path_start..].split_once('@') {
        Some((path, reference)) => (&url[..path_start + path.len()], Some(reference)),
        None => (url, None),
    };
    for name in [reference, subdirectory].into_iter().flatten() {
        if !is_safe_git_name(name) {
            return Err(line.error(
                format!("`{name}` is not a branch, a tag, a commit or a folder"),
                "check the URL",
            ));
        }
    }
    Ok(ExtensionSource::Git {
        address: parse_public_url(&Node::text_at(url, &line.span))?,
        reference: reference.map(String::from),
        subdirectory: subdirectory.map(String::from),
    })
}

/// Returns whether a git reference or a subdirectory is safe. An unsafe name looks like an option
/// (`--force`) or leaves the repository (`../x`).
fn is_safe_git_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-+/".contains(c))
        && !name.contains("..")
}

fn parse_file_source(line: &Node, url: &str) -> Result<ExtensionSource> {
    let url = parse_public_url(&Node::text_at(url, &line.span))?;
    let file_name = url.file_name();
    if ![".whl", ".tar.gz"]
        .iter()
        .any(|suffix| file_name.ends_with(suffix))
    {
        let fix = "name a `.whl` or a `.tar.gz`; a repository is `git+https://…`";
        return Err(line.error("this URL is neither a wheel nor an sdist", fix));
    }
    Ok(ExtensionSource::Url(url))
}
