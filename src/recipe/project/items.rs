//! Writes what a project needs as a recipe's `pip`, `python.constraints` and `python.overrides`.

use pep508_rs::PackageName;

use super::graph::Need;
use super::indexes::Index;
use super::pin::{Origin, Pin};
use super::{Project, Reader};
use crate::model::facts::{Framework, TORCH_FAMILY};
use crate::model::upstream::is_cuda_variant;
use crate::model::{Cause, Finding, Result, listed};
use crate::recipe::torch_index;
use crate::recipe::yaml::load::{Lists, merge};
use crate::recipe::yaml::node::{Node, Value};

#[derive(Default)]
pub struct Items {
    pub pip: Vec<Node>,
    pub constraints: Vec<Node>,
    pub overrides: Vec<Node>,
    pub notes: Vec<Finding>,
}

impl Project<'_> {
    pub(super) fn text(&self, text: &str) -> Node {
        Node::text_at(text, &self.written.place)
    }

    pub(super) fn warning(&self, message: String, fix: impl Into<String>) -> Finding {
        Finding::warning(Cause::NotCarried, message).fix(fix).at(self.written.place.clone())
    }

    /// Every package is held to its version. Those that nothing else would bring as they are locked are named too.
    pub(super) fn pinned(&self, pins: &[Pin], indexes: &[Index]) -> Result<Items> {
        let mut items = Items::default();
        for pin in pins.iter().filter(|pin| pin.origin != Origin::Folder) {
            items.pip.extend(self.pinned_item(pin, indexes)?);
            items.constraints.extend(pin.constraint().map(|line| self.text(&line)));
        }
        let folders = Vec::from_iter(pins.iter().filter(|pin| pin.origin == Origin::Folder).map(|pin| &pin.name));
        if !folders.is_empty() {
            let message = format!(
                "the project takes {} from a folder, and only what that needs is installed",
                listed(folders, "and")
            );
            items.notes.push(self.warning(message, "`copy` that folder, and add `run: pip install --no-deps FOLDER`"));
        }
        Ok(items)
    }

    fn pinned_item(&self, pin: &Pin, indexes: &[Index]) -> Result<Option<Node>> {
        if pin.origin == Origin::LocalFile {
            let message = format!("the project takes {} from a file of this machine", pin.name);
            return Err(self.written.error(message, "serve it from an index or a URL"));
        }
        let mut item = self.item(self.text(&pin.requirement()), &pin.name, pin.lacks_wheels);
        if let Some(role) = self.role(pin, indexes)? {
            item = with_key(item, "index", self.text(&role));
        }
        let is_framework =
            TORCH_FAMILY.contains(&pin.name.as_ref()) || Framework::of_project(pin.name.as_ref()).is_some();
        let is_named = item.is_map() || pin.is_direct || is_framework || matches!(pin.origin, Origin::Url(_));
        Ok(is_named.then_some(item))
    }

    /// A requirement with the keys that uv's settings have for compiling it.
    pub(super) fn item(&self, line: Node, name: &PackageName, lacks_wheels: bool) -> Node {
        let uv = &self.pyproject.uv;
        let is_compiled = lacks_wheels || uv.no_binary_package.contains(name);
        if !is_compiled || Framework::of_project(name.as_ref()).is_some() {
            return line;
        }
        let mut item = with_key(line, "from", self.text("source"));
        let is_framework =
            |line: &&str| Need::parse(line).is_ok_and(|it| Framework::of_project(it.name.as_ref()).is_some());
        let tools = uv.build_requires(name);
        // A framework among the tools must be the image's own.
        if uv.no_build_isolation || uv.no_build_isolation_package.contains(name) || tools.iter().any(is_framework) {
            item = with_key(item, "build-isolation", self.text("false"));
        }
        if !tools.is_empty() {
            let list = Value::List(tools.into_iter().map(|tool| self.text(tool)).collect());
            item = with_key(item, "build-requires", Node { value: list, place: self.written.place.clone() });
        }
        for (variable, value) in uv.extra_build_variables.get(name).into_iter().flatten() {
            item = with_key(item, "env", self.text(&value.replace('$', "$$")).under(variable));
        }
        item
    }

    /// The role of the index that a package comes from, unless the default one or the framework's serves.
    fn role(&self, pin: &Pin, indexes: &[Index]) -> Result<Option<String>> {
        let Origin::Index(url) = &pin.origin else { return Ok(None) };
        if TORCH_FAMILY.contains(&pin.name.as_ref()) {
            return Ok(None);
        }
        let named = self.pyproject.uv.index_named_for(&pin.name);
        let declared = indexes.iter().find(|index| index.is_at(url));
        if self.reader == Reader::First && named.is_some() {
            return Ok(named.map(String::from));
        }
        if let Some(folder) = torch_index::folder_of(url) {
            let is_chosen = named.is_some() || declared.is_some_and(|index| index.explicit);
            let is_copy = !is_chosen && !pin.version.is_local() && !pin.name.as_ref().starts_with("pytorch-triton");
            if is_copy || self.reader == Reader::First {
                return Ok(None);
            }
            if is_cuda_variant(folder) {
                return Ok(Some(torch_index::role_of(folder)));
            }
        }
        match declared {
            Some(Index { default: true, .. }) | None => Ok(None),
            Some(Index { name: Some(name), .. }) => Ok(Some(name.clone())),
            Some(_) => {
                let message = format!("the project takes {} from an index with no name", pin.name);
                Err(self.written.error(message, "list it under `[[tool.uv.index]]`, with a `name`"))
            }
        }
    }

    /// Those of uv and of PDM. Excluding a package is overriding it with a condition that never holds.
    pub(super) fn overrides(&self, has_lock: bool) -> Vec<Node> {
        let (uv, pdm) = (&self.pyproject.uv, &self.pyproject.pdm);
        let excluded = uv.exclude_dependencies.iter().chain(&pdm.resolution.excludes);
        let excluded = excluded.map(|name| format!("{name} ; sys_platform == 'never'"));
        let item = |line: String| match line.split_once('@') {
            // The address is among the pins.
            Some((name, _)) if has_lock => self.text(name.trim()),
            _ => self.pyproject.item(&line),
        };
        uv.override_dependencies.iter().cloned().chain(pdm.overrides()).chain(excluded).map(item).collect()
    }
}

fn with_key(item: Node, key: &str, value: Node) -> Node {
    let mut item = if item.is_map() { item } else { item.under("name") };
    merge(&mut item, value.under(key), Lists::Replace);
    item
}
