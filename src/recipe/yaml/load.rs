//! Gathers a recipe into one tree: its file, what it extends, its requirements files and `--set`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::node::{Entry, Node, Value, mistake};
use super::text::{MAX_VALUES, slip_near, too_large};
use super::{matrix, overrides};
use crate::files;
use crate::model::facts::Framework;
use crate::model::{Error, Result, Source};
use crate::recipe::parse::{cuda, keys};
use crate::recipe::requirements::{option, requirement_lines, split_index_option};
use crate::recipe::{FileLocation, Trust};

const MAX_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 64;

pub fn file(path: &Path, overrides: &[String], trust: &Trust) -> Result<Node> {
    let mut reader = Reader::new(trust);
    let tree = overrides::apply(reader.recipe(path)?, overrides)?;
    reader.with_requirements(tree)
}

/// For a `pip` that a matrix has set.
pub fn with_requirements(tree: Node, trust: &Trust) -> Result<Node> {
    Reader::new(trust).with_requirements(tree)
}

/// Items of `pip`, with the lines of the files that they name in their place.
#[derive(Default)]
pub struct Requirements {
    pub requirements: Vec<Node>,
    pub constraints: Vec<Node>,
}

pub fn requirements(items: &[Node], trust: &Trust) -> Result<Requirements> {
    Reader::new(trust).requirements(items)
}

pub fn is_from_requirements_file(item: &Node) -> bool {
    let ending = Path::new(&item.place.source.name).extension().unwrap_or_default();
    ["txt", "in", "pip"].iter().any(|known| ending.eq_ignore_ascii_case(known))
}

pub fn standalone(source: &Arc<Source>) -> Result<Node> {
    let mut tree = Node::parse(source)?;
    if !tree.is_map() {
        let fix = "a recipe starts with lines such as `os: ubuntu 24.04` and `cuda: 12.9`";
        let message = format!("{} holds no keys", source.name);
        return Err(match slip_near(&tree.place) {
            Some((place, fix)) => mistake(&place, message, fix),
            None => Error::input(message, fix),
        });
    }
    normalise(&mut tree)?;
    Ok(tree)
}

struct Reader<'a> {
    trust: &'a Trust,
    /// The files being read, outermost first.
    open: Vec<PathBuf>,
    count: usize,
    values: usize,
}

impl<'a> Reader<'a> {
    fn new(trust: &'a Trust) -> Self {
        Self { trust, open: Vec::new(), count: 0, values: 0 }
    }

    fn within<T>(&mut self, path: &Path, read: impl FnOnce(&mut Self, Arc<Source>) -> Result<T>) -> Result<T> {
        let source = files::read_source(path, MAX_BYTES)?;
        let identity = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if self.open.contains(&identity) {
            return Err(Error::input(format!("{} includes itself", source.name), "break the circle"));
        }
        self.count += 1;
        if self.count > MAX_FILES {
            return Err(Error::input(format!("the recipe includes more than {MAX_FILES} files"), "join some of them"));
        }
        self.open.push(identity);
        let result = read(self, source);
        self.open.pop();
        result
    }

    fn spend(&mut self, values: usize, source: &Source) -> Result<()> {
        self.values += values;
        if self.values > MAX_VALUES { Err(too_large(&source.name)) } else { Ok(()) }
    }

    fn recipe(&mut self, path: &Path) -> Result<Node> {
        self.within(path, |reader, source| {
            let mut tree = standalone(&source)?;
            reader.spend(tree.size(), &source)?;
            let Some(extends) = take(&mut tree, "extends") else { return Ok(tree) };
            let path = beside(&extends, extends.text()?)?;
            allowed(&extends, reader.trust.allow_file(&path))?;
            let mut parent = reader.recipe(&path).map_err(|error| blame(error, &extends))?;
            // Two recipes with one name would overwrite each other's image.
            take(&mut parent, "name");
            parent.place = tree.place.clone();
            merge(&mut parent, tree, Lists::Append);
            Ok(parent)
        })
    }

    fn with_requirements(&mut self, mut tree: Node) -> Result<Node> {
        if let Some(pip) = child(&mut tree, "pip") {
            let Requirements { requirements, constraints } = self.requirements(pip.items())?;
            pip.value = Value::List(requirements);
            if !constraints.is_empty() {
                let list = Node { value: Value::List(constraints), place: pip.place.clone() };
                merge(&mut tree, list.under("constraints").under("python"), Lists::Append);
            }
        }
        if let Some(Node { value: Value::Map(stages), .. }) = child(&mut tree, "stages") {
            for stage in stages {
                stage.node = self.with_requirements(stage.node.clone())?;
            }
        }
        Ok(tree)
    }

    /// Replaces each `-r FILE` and `-c FILE` with that file's lines.
    fn requirements(&mut self, items: &[Node]) -> Result<Requirements> {
        let mut all = Requirements::default();
        for item in items {
            let text = item.text().unwrap_or_default();
            let part = |text| Node::text_at(text, &item.place);
            if let Some((kind, name)) = option(text, &["--requirement", "-r", "--constraint", "-c"]) {
                let file = self.requirements_file(item, name)?;
                all.constraints.extend(file.constraints);
                if ["--constraint", "-c"].contains(&kind) {
                    let (options, versions): (Vec<_>, _) =
                        file.requirements.into_iter().partition(|line| line.text().is_ok_and(|it| it.starts_with('-')));
                    all.requirements.extend(options);
                    all.constraints.extend(versions);
                } else {
                    all.requirements.extend(file.requirements);
                }
            } else if let Some((_, url)) = option(text, &["--editable", "-e"]) {
                // Nothing edits an image's packages, so a repository is installed like any other.
                all.requirements.push(part(url));
            } else if let Some(parts) = split_index_option(text) {
                all.requirements.extend(parts.map(part));
            } else {
                all.requirements.push(item.clone());
            }
        }
        Ok(all)
    }

    fn requirements_file(&mut self, item: &Node, name: &str) -> Result<Requirements> {
        let path = beside(item, name)?;
        allowed(item, self.trust.allow_file(&path))?;
        refuse_conda(&path, item)?;
        let lines = self.within(&path, |reader, source| {
            let lines =
                Vec::from_iter(requirement_lines(&source).iter().map(|(text, place)| Node::text_at(text, place)));
            reader.spend(lines.len(), &source)?;
            reader.requirements(&lines)
        });
        lines.map_err(|error| blame(error, item))
    }
}

/// Applies a refusal of [`Trust`] to the line that names the file. What `--set` names is the user's own choice.
pub fn allowed(node: &Node, verdict: Result<()>) -> Result<()> {
    if overrides::is_overridden(node) {
        return Ok(());
    }
    verdict.map_err(|error| error.at(node.place.clone()))
}

/// Checks the installers and archives that a recipe or its stages name with `file`.
pub fn allow_installers(tree: &Node, trust: &Trust) -> Result<()> {
    let stages = tree.get("stages").and_then(|stages| stages.entries().ok()).unwrap_or_default();
    for recipe in stages.iter().map(|stage| &stage.node).chain([tree]) {
        let sourced = ["cuda", "cuda.version", "cudnn"].into_iter().flat_map(|key| recipe.items_of(key));
        for file in sourced.filter_map(|item| item.get("file")) {
            if let FileLocation::Path(path) = cuda::location(file)? {
                allowed(file, trust.allow_file(&path))?;
            }
        }
    }
    Ok(())
}

pub fn refuse_conda(path: &Path, node: &Node) -> Result<()> {
    match path.extension().is_some_and(|it| it.eq_ignore_ascii_case("yml") || it.eq_ignore_ascii_case("yaml")) {
        true => Err(node.error("this looks like a conda environment file", keys::NO_CONDA)),
        false => Ok(()),
    }
}

pub fn beside(node: &Node, name: &str) -> Result<PathBuf> {
    if name.is_empty() || name.contains("://") {
        return Err(node.error("expected a file's path here", "give a file on this machine, relative to this one"));
    }
    Ok(Path::new(&node.place.source.name).with_file_name(name))
}

/// Points at the line that names a file, if the fault is with that file as a whole.
pub fn blame(error: Error, node: &Node) -> Error {
    match error.finding.place {
        Some(_) => error,
        None => node.error(error.finding.message, error.finding.fix),
    }
}

pub fn child<'a>(node: &'a mut Node, key: &str) -> Option<&'a mut Node> {
    let Value::Map(entries) = &mut node.value else { return None };
    entries.iter_mut().find(|entry| entry.key == key).map(|entry| &mut entry.node)
}

pub fn take(node: &mut Node, key: &str) -> Option<Node> {
    let Value::Map(entries) = &mut node.value else { return None };
    Some(entries.remove(entries.iter().position(|entry| entry.key == key)?).node)
}

/// Gives every way of writing a thing one shape, so that merging and parsing see only that.
pub fn normalise(tree: &mut Node) -> Result<()> {
    fold_keys(tree)?;
    for key in ["cuda", "cudnn", "python"] {
        child(tree, key).into_iter().for_each(spell_out_version);
    }
    child(tree, "matrix").into_iter().for_each(matrix::flatten);
    if let Some(Node { value: Value::Map(stages), .. }) = child(tree, "stages") {
        stages.iter_mut().try_for_each(|stage| normalise(&mut stage.node))?;
    }
    // Left with no variables, it must not wipe those of the recipe that it extends.
    if let Some(env) = child(tree, "env").filter(|env| matches!(env.value, Value::Empty)) {
        env.value = Value::Map(Vec::new());
    }
    if let Some(frameworks) = child(tree, "frameworks") {
        let mut entries = Vec::new();
        for item in frameworks.items() {
            match item.is_map() {
                true => entries.extend(item.entries()?.iter().cloned()),
                false => entries.push(framework_entry(item)?),
            }
        }
        for entry in &mut entries {
            entry.key = entry.key.parse::<Framework>().map_or(entry.key.clone(), |known| known.to_string());
            spell_out_version(&mut entry.node);
        }
        refuse_twins(&entries)?;
        frameworks.value = Value::Map(entries);
    }
    Ok(())
}

/// `torch`, `torch 2.9` or `torch>=2.9` in a list.
fn framework_entry(item: &Node) -> Result<Entry> {
    let text = item.text()?;
    let (name, version) = text.split_at(text.find(|c: char| !c.is_alphabetic()).unwrap_or(text.len()));
    if text.starts_with(['<', '>', '=', '!', '~']) {
        return Err(item.split_at_comma("torch>=2.8,<2.10"));
    }
    // conda writes `torch=2.9`, and Docker `torch:2.9`.
    let version = version.trim();
    let version = version.strip_prefix([':', '=']).filter(|rest| !rest.starts_with('=')).unwrap_or(version);
    if version.starts_with(',') {
        return Err(item.error("several frameworks need a list", format!("write `[{text}]`")));
    }
    let version = if version.is_empty() { "latest" } else { version };
    let key = if name.is_empty() { text } else { name }.to_owned();
    Ok(Entry { key, place: item.place.clone(), node: Node::text_at(version, &item.place) })
}

fn spell_out_version(node: &mut Node) {
    if matches!(node.value, Value::Text(_) | Value::List(_)) {
        *node = node.clone().under("version");
    }
}

/// Keys ignore letter case, except the names of variables and labels.
fn fold_keys(node: &mut Node) -> Result<()> {
    match &mut node.value {
        Value::List(items) => items.iter_mut().try_for_each(fold_keys),
        Value::Map(entries) => {
            for entry in entries.iter_mut() {
                entry.key = match entry.key.split_once('.') {
                    // A matrix names a variable so.
                    Some((first, variable)) if first.eq_ignore_ascii_case("env") => format!("env.{variable}"),
                    _ => entry.key.to_lowercase().replace('_', "-"),
                };
                if entry.key != "env" && entry.key != "labels" {
                    fold_keys(&mut entry.node)?;
                }
            }
            refuse_twins(entries)
        }
        _ => Ok(()),
    }
}

fn refuse_twins(entries: &[Entry]) -> Result<()> {
    let mut seen = HashSet::new();
    match entries.iter().find(|entry| !seen.insert(&entry.key)) {
        Some(twin) => Err(twin.key_node().error(format!("`{}` is given twice", twin.key), "keep one of the two")),
        None => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lists {
    Append,
    Replace,
}

pub fn merge(base: &mut Node, over: Node, lists: Lists) {
    merge_keys(base, over, lists, false);
}

/// `are_names` is for a map whose keys the user chooses, so that one may be spelt as a list's is.
fn merge_keys(base: &mut Node, over: Node, lists: Lists, are_names: bool) {
    match (&mut base.value, over.value) {
        (Value::Map(entries), Value::Map(newer)) => {
            let inherited = entries.len();
            for entry in newer {
                match entries[..inherited].iter_mut().find(|old| old.key == entry.key) {
                    Some(old) if are_names => merge(&mut old.node, entry.node, lists),
                    Some(old) if ["stages", "apt-sources"].contains(&entry.key.as_str()) => {
                        merge_keys(&mut old.node, entry.node, lists, true)
                    }
                    Some(old) if lists == Lists::Append && keys::LISTS.contains(&entry.key.as_str()) => {
                        old.node.value = Value::List([old.node.items(), entry.node.items()].concat());
                    }
                    // A variable, or a key that a matrix varies, may have the name of a list.
                    Some(old) if ["env", "labels", "matrix"].contains(&entry.key.as_str()) => {
                        merge(&mut old.node, entry.node, Lists::Replace)
                    }
                    Some(old) => merge(&mut old.node, entry.node, lists),
                    None => entries.push(entry),
                }
            }
        }
        (_, value) => *base = Node { value, place: over.place },
    }
}
