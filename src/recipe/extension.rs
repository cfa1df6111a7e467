//! The items of `pip` that do not come as wheels from an index: sdists, git commits and files at a URL.

use std::fmt;

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{ExtraName, PackageName, Requirement, VersionOrUrl};

use super::parse::cuda::public_address;
use super::parse::python::plain_requirement;
use super::parse::{self, keys};
use super::yaml::node::Node;
use super::{EnvValue, Recipe};
use crate::model::{Ident, RedactedUrl, Result, Span};

#[derive(Clone, Debug)]
pub struct Extension {
    pub name: PackageName,
    pub extras: Vec<ExtraName>,
    pub source: ExtensionSource,
    /// Otherwise it is compiled against the image's own packages.
    pub is_isolated: bool,
    /// Set while it compiles.
    pub env: Vec<(String, EnvValue)>,
    /// Beyond those that it declares.
    pub build_requires: Vec<Requirement>,
    /// Whether the stage `extensions` compiles it, and not the image itself.
    pub in_stage: bool,
    pub place: Span,
}

#[derive(Clone, Debug)]
pub enum ExtensionSource {
    Index(VersionSpecifiers),
    /// An sdist, or a wheel.
    Url(RedactedUrl),
    Git {
        address: RedactedUrl,
        reference: Option<String>,
        subdirectory: Option<String>,
    },
}

impl Extension {
    /// For a release that the index has as an sdist alone, which the recipe does not ask to compile.
    pub fn unasked(recipe: &Recipe, name: &PackageName, version: &Version) -> Self {
        let list = recipe.tree.get("pip").or(recipe.tree.get("frameworks"));
        Self {
            name: name.clone(),
            extras: Vec::new(),
            source: ExtensionSource::Index(VersionSpecifier::equals_version(version.clone()).into()),
            is_isolated: true,
            env: Vec::new(),
            build_requires: Vec::new(),
            in_stage: false,
            place: list.unwrap_or(&recipe.tree).place.clone(),
        }
    }

    pub fn needs_compiling(&self) -> bool {
        !matches!(&self.source, ExtensionSource::Url(address) if address.file_name().ends_with(".whl"))
    }

    /// What it is compiled with, whatever it declares: setuptools is the backend of a project that names none, and
    /// torch compiles one file at a time without ninja.
    pub fn own_tools(&self) -> Vec<Requirement> {
        let usual = ["setuptools", "wheel", "ninja", "packaging"].into_iter().filter(|_| !self.is_isolated);
        usual.filter_map(|name| name.parse().ok()).chain(self.build_requires.clone()).collect()
    }

    pub fn subdirectory(&self) -> Option<&str> {
        match &self.source {
            ExtensionSource::Git { subdirectory, .. } => subdirectory.as_deref(),
            _ => None,
        }
    }

    /// As pip reads it, with `commit` in place of a branch or a tag.
    pub fn requirement(&self, commit: Option<&str>) -> String {
        let name = &self.name;
        match &self.source {
            ExtensionSource::Index(versions) => format!("{name}{versions}"),
            ExtensionSource::Url(address) => format!("{name} @ {address}"),
            ExtensionSource::Git { address, reference, subdirectory } => {
                let reference = commit.or(reference.as_deref()).map(|it| format!("@{it}")).unwrap_or_default();
                let below = subdirectory.as_ref().map(|it| format!("#subdirectory={it}")).unwrap_or_default();
                format!("{name} @ git+{address}{reference}{below}")
            }
        }
    }
}

impl fmt::Display for Extension {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.requirement(None))
    }
}

/// A requirement from a package's own files. A mistake in it is blamed on `place`.
pub fn foreign_requirement(text: &str, place: &Span) -> Result<Requirement> {
    plain_requirement(&Node::text_at(text, place))
}

/// One item of `pip`.
pub struct Item {
    /// For a URL, the name, extras and marker alone.
    pub requirement: Requirement,
    pub index: Option<Ident>,
    pub extension: Option<Extension>,
}

pub fn item(node: &Node) -> Result<Item> {
    let line = match node.is_map() {
        true => node.allow(&keys::PIP).and_then(|()| node.required("name", "flash-attn"))?,
        false => node,
    };
    let (requirement, located) = match line.text()?.contains("://") {
        true => located(line).map(|(requirement, source)| (requirement, Some(source)))?,
        false => (plain_requirement(line)?, None),
    };
    let role = |role: &Node| Node::text_at(&role.text()?.to_lowercase().replace('_', "-"), &role.place).read(ROLE_FIX);
    let index = node.get("index").map(role).transpose()?;
    if let Some(from) = node.get("from").filter(|from| !from.text().is_ok_and(|it| it.eq_ignore_ascii_case("source"))) {
        return Err(from.unknown("source of a package", &["source"]));
    }
    if let Some(index) = node.get("index").filter(|_| located.is_some()) {
        return Err(index.error("a package with a URL comes from no index", "remove `index`"));
    }
    let compiling = ["from", "build-isolation", "env", "build-requires"].into_iter().find_map(|key| node.get(key));
    let versions = match &requirement.version_or_url {
        Some(VersionOrUrl::VersionSpecifier(versions)) => versions.clone(),
        _ => VersionSpecifiers::empty(),
    };
    let Some(source) = located.or(compiling.map(|_| ExtensionSource::Index(versions))) else {
        return Ok(Item { requirement, index, extension: None });
    };
    let extension = Extension {
        name: requirement.name.clone(),
        extras: requirement.extras.clone(),
        source,
        is_isolated: node.get("build-isolation").is_none() || node.flag("build-isolation")?,
        env: node.get("env").map(parse::env).transpose()?.unwrap_or_default(),
        build_requires: node.items_of("build-requires").iter().map(plain_requirement).collect::<Result<_>>()?,
        in_stage: false,
        place: line.place.clone(),
    };
    Ok(Item { requirement, index, extension: Some(extension) })
}

const ROLE_FIX: &str = "name a role such as `company`, whose address is the setting CUDABOX_INDEX_COMPANY";

/// `NAME @ URL`, `URL#egg=NAME`, or the URL of a wheel.
fn located(line: &Node) -> Result<(Requirement, ExtensionSource)> {
    let text = line.text()?;
    let (text, marker) =
        text.split_once(';').map_or((text, String::new()), |(text, it)| (text.trim(), format!(";{it}")));
    let (name, url) = match text.split_once('@').filter(|(name, _)| !name.contains("://")) {
        Some((name, url)) => (Some(name.trim()), url.trim()),
        None => (None, text),
    };
    if text.starts_with('-') {
        let fix = "set CUDABOX_PYTHON_INDEX for another index, or give a package its own with `index`";
        return Err(line.error("`pip` takes requirements and `-r FILE`, and no other option", fix));
    }
    let (url, fragment) = url.split_once('#').unwrap_or((url, ""));
    let option = |key: &str| fragment.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
    let is_followed = |key: &&str| matches!(*key, "" | "egg") || (*key == "subdirectory" && url.starts_with("git+"));
    if let Some(key) = fragment.split('&').filter_map(|pair| pair.split('=').next()).find(|key| !is_followed(key)) {
        let fix = "remove it: the lock holds the file's hash, and only a repository may have a `subdirectory`";
        return Err(line.error(format!("cudabox would not follow this URL's `{key}`"), fix));
    }
    let part = |text: &str| Node::text_at(text, &line.place);
    let is_path = |text: &&str| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-+/".contains(c);
        text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_plain) && !text.contains("..")
    };
    let checked = |text: Option<&str>| match text.filter(|text| !is_path(text)) {
        Some(odd) => Err(line.error(format!("`{odd}` is not a branch, a tag, a commit or a folder"), "check the URL")),
        None => Ok(text.map(String::from)),
    };
    let (source, file) = match url.strip_prefix("git+") {
        Some(url) => {
            let path_starts = url.match_indices('/').nth(2).map_or(url.len(), |(at, _)| at);
            let (url, reference) = match url[path_starts..].split_once('@') {
                Some((path, reference)) => (&url[..path_starts + path.len()], Some(reference)),
                None => (url, None),
            };
            let (reference, subdirectory) = (checked(reference)?, checked(option("subdirectory"))?);
            (ExtensionSource::Git { address: public_address(&part(url))?, reference, subdirectory }, String::new())
        }
        None => {
            let address = public_address(&part(url))?;
            let file = address.file_name();
            if ![".whl", ".tar.gz"].iter().any(|ending| file.ends_with(ending)) {
                let fix = "name a `.whl` or a `.tar.gz`; a repository is `git+https://…`";
                return Err(line.error("this URL is no wheel and no sdist", fix));
            }
            (ExtensionSource::Url(address), file)
        }
    };
    let of_wheel = file.strip_suffix(".whl").and_then(|stem| stem.split('-').next());
    let name = name.or(option("egg")).or(of_wheel);
    let name = name.ok_or_else(|| line.error("this URL needs its package's name", "write it as `NAME @ URL`"))?;
    Ok((plain_requirement(&part(&format!("{name}{marker}")))?, source))
}
