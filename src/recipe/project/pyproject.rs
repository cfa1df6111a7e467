//! `pyproject.toml`: what a project declares, in the standard table or in those of its tools.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use pep440_rs::VersionSpecifiers;
use pep508_rs::{ExtraName, PackageName};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Reader;
use super::graph::Need;
use super::pdm::Pdm;
use super::poetry::Poetry;
use super::uv::UvSettings;
use crate::files;
use crate::model::{Result, Source, Span};
use crate::recipe::yaml::load::blame;
use crate::recipe::yaml::node::{Node, mistake};

const MAX_BYTES: u64 = 16 << 20;

pub struct PyProject {
    pub source: Arc<Source>,
    pub project: Option<Project>,
    pub uv: UvSettings,
    pub poetry: Poetry,
    pub pdm: Pdm,
    pub files: RequirementFiles,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Project {
    pub name: Option<PackageName>,
    pub requires_python: Option<VersionSpecifiers>,
    dependencies: Option<Vec<String>>,
    #[serde(default)]
    optional_dependencies: BTreeMap<ExtraName, Vec<String>>,
    #[serde(default)]
    dynamic: Vec<String>,
}

/// `[tool.setuptools.dynamic]`, which keeps the dependencies in requirements files.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct RequirementFiles {
    dependencies: Option<FileList>,
    optional_dependencies: BTreeMap<ExtraName, FileList>,
}

#[derive(Deserialize)]
struct FileList {
    /// One path, or a list of them.
    file: toml::Value,
}

#[derive(Deserialize)]
struct Tables<Tools> {
    project: Option<Project>,
    #[serde(default)]
    tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllTools {
    uv: UvSettings,
    poetry: Poetry,
    pdm: Pdm,
    setuptools: Setuptools,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Setuptools {
    dynamic: RequirementFiles,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UvAlone {
    uv: UvSettings,
}

pub fn read_toml<T: DeserializeOwned>(path: &Path, written: &Node) -> Result<(Arc<Source>, T)> {
    let source = files::read_source(path, MAX_BYTES).map_err(|error| blame(error, written))?;
    let value = toml::from_str(&source.text).map_err(|error| {
        let place = Span { source: source.clone(), range: error.span().unwrap_or_default() };
        mistake(&place, format!("cannot read {}: {}", source.name, error.message().trim()), "correct it")
    })?;
    Ok((source, value))
}

impl PyProject {
    pub fn read(folder: &Path, reader: Reader, written: &Node) -> Result<Self> {
        let path = folder.join("pyproject.toml");
        let (source, Tables { project, mut tool }) = match reader {
            Reader::Current => read_toml::<Tables<AllTools>>(&path, written)?,
            Reader::First => {
                let (source, Tables { project, tool }) = read_toml::<Tables<UvAlone>>(&path, written)?;
                (
                    source,
                    Tables { project, tool: AllTools { uv: tool.uv.known_to_first_reader(), ..AllTools::default() } },
                )
            }
        };
        let own_file = folder.join("uv.toml");
        if reader == Reader::Current && own_file.exists() {
            tool.uv.add(read_toml(&own_file, written)?.1);
        }
        Ok(Self { source, project, uv: tool.uv, poetry: tool.poetry, pdm: tool.pdm, files: tool.setuptools.dynamic })
    }

    pub fn name(&self) -> Option<&PackageName> {
        self.project.as_ref()?.name.as_ref()
    }

    /// Where `[project]` lists dependencies too, Poetry's table only adds their sources.
    pub fn has_poetrys_list(&self) -> bool {
        self.poetry.lists_dependencies() && self.project.as_ref().is_none_or(|it| it.dependencies.is_none())
    }

    /// Whether only building the project would tell this key of `[project]`.
    pub fn is_dynamic(&self, key: &str) -> bool {
        self.project.as_ref().is_none_or(|project| project.dynamic.iter().any(|own| own == key))
    }

    pub fn declares_dependencies(&self) -> bool {
        !self.is_dynamic("dependencies") || self.has_poetrys_list() || self.files.dependencies.is_some()
    }

    pub fn extras(&self) -> Vec<&ExtraName> {
        let standard = self.project.iter().flat_map(|project| project.optional_dependencies.keys());
        standard.chain(self.poetry.extras.keys()).chain(self.files.optional_dependencies.keys()).collect()
    }

    /// The lines of `[project]` for these extras. One extra may stand for others by naming the project itself, and
    /// those are added.
    pub fn requirements(&self, extras: &mut Vec<ExtraName>) -> Vec<Node> {
        let Some(project) = &self.project else { return Vec::new() };
        let mut lines = project.dependencies.as_deref().unwrap_or_default();
        let mut items = Vec::new();
        for position in 0.. {
            for line in lines {
                match Need::parse(line) {
                    Ok(own) if Some(&own.name) == self.name() => {
                        let more = Vec::from_iter(own.extras.into_iter().filter(|extra| !extras.contains(extra)));
                        extras.extend(more);
                    }
                    _ => items.push(self.item(line)),
                }
            }
            let Some(extra) = extras.get(position) else { break };
            lines = project.optional_dependencies.get(extra).map_or(&[], Vec::as_slice);
        }
        items
    }

    /// `-r FILE` for each file in which setuptools finds the dependencies and these extras.
    pub fn requirement_files(&self, extras: &[ExtraName]) -> Vec<Node> {
        let optional = extras.iter().filter_map(|extra| self.files.optional_dependencies.get(extra));
        let lists = self.files.dependencies.iter().chain(optional).map(|list| &list.file);
        let paths = lists.flat_map(|file| file.as_array().map_or(std::slice::from_ref(file), Vec::as_slice));
        let item = |path| Node::text_at(&format!("-r {path}"), &self.item(path).place);
        paths.filter_map(toml::Value::as_str).map(item).collect()
    }

    /// Text of this file, placed where it first stands.
    pub fn item(&self, text: &str) -> Node {
        let range = self.source.text.find(text).map_or(0..0, |start| start..start + text.len());
        Node::text_at(text, &Span { source: self.source.clone(), range })
    }
}
