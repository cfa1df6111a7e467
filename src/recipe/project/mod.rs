//! `python.project`: a `pyproject.toml` and the lock of uv, Poetry or PDM, turned into keys of the recipe.
//!
//! The recipe then stands alone, so the one in an image or a bundle opens none of these files.

mod graph;
mod indexes;
mod items;
mod pdm;
mod pin;
mod poetry;
mod pyproject;
mod python;
mod uv;
mod uv_lock;
mod versions;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pep508_rs::{ExtraName, PackageName};

use super::markers::Environment;
use super::yaml::load::{self, Lists, beside, child, merge, refuse_conda, take};
use super::yaml::node::{Node, Value};
use super::{Trust, base, extension, parse, torch_index};
use crate::files;
use crate::model::upstream::is_cuda_variant;
use crate::model::version::PythonVersion;
use crate::model::{Cause, Error, Finding, Result, listed};
use graph::{Need, Package, Request};
use indexes::Index;
use items::Items;
use pdm::PdmLock;
use poetry::PoetryLock;
use pyproject::{PyProject, read_toml};
use uv_lock::UvLock;

/// The first that a project has is followed.
const LOCKS: [&str; 3] = ["uv.lock", "poetry.lock", "pdm.lock"];
const UNREAD_LOCKS: [&str; 3] = ["pylock.toml", "Pipfile.lock", "pixi.lock"];

/// The rules by which a project is read. A recipe's lock records their number, and keeps its meaning under later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reader {
    /// It knows `[project]`, `uv.lock`, and uv's `sources`, `index` and `no-build-isolation-package`.
    First = 1,
    #[default]
    Current = 2,
}

enum ToolLock {
    Uv(UvLock),
    Poetry(PoetryLock),
    Pdm(PdmLock),
}

struct Project<'a> {
    /// The value of `python.project`.
    written: &'a Node,
    folder: PathBuf,
    pyproject: PyProject,
    reader: Reader,
    trust: &'a Trust,
}

/// Puts what the project needs in the place of `python.project`, and gives what is worth telling of it.
pub fn expand(
    tree: &mut Node,
    reader: Reader,
    base_python: Option<&PythonVersion>,
    trust: &Trust,
) -> Result<Vec<Finding>> {
    let Some(written) = tree.get("python.project").cloned() else { return Ok(Vec::new()) };
    let mut project = Project::open(&written, reader, trust)?;
    let lock = project.lock()?;
    let extras = project.extras(tree.items_of("python.extras"))?;
    let python = project.python(tree, lock.as_ref(), base_python)?;
    let arch = parse::arch(tree)?;
    let stated = tree.get("python.version").and_then(|node| PythonVersion::leading(node.text().ok()?));
    // Until it is read, the base's Python could be any, and a uv.lock keeps its conditions for all of them.
    let is_open = base::is_named_for_python(tree)
        && base_python.is_none()
        && stated.as_ref().is_none_or(|it| it.parts().len() < 2);
    let image = Environment::new(arch, Some(&python));

    let (has_lock, has_uv_lock) = (lock.is_some(), matches!(lock, Some(ToolLock::Uv(_))));
    let mut items = match lock {
        Some(ToolLock::Uv(lock)) if is_open => project.with_uv_lock(&lock, extras, &Environment::new(arch, None))?,
        Some(ToolLock::Uv(lock)) => project.with_uv_lock(&lock, extras, &image)?,
        Some(ToolLock::Poetry(lock)) => {
            project.with_packages("poetry", lock.packages(), &project.pyproject.poetry.indexes(), extras, &image)?
        }
        Some(ToolLock::Pdm(lock)) => {
            let pdm = &project.pyproject.pdm;
            project.with_packages("pdm", lock.packages(pdm), &pdm.indexes(), extras, &image)?
        }
        None => project.without_lock(extras, &image)?,
    };
    if items.pip.is_empty() && reader == Reader::Current {
        project.fall_back_on_requirements(tree.items_of("pip"), &mut items)?;
    }
    items.overrides.extend(project.overrides(has_lock));
    items.notes.extend(project.unfollowed(has_uv_lock));

    let list = |items| Node { value: Value::List(items), place: written.place.clone() };
    items.pip.extend(tree.items_of("pip").iter().cloned());
    merge(tree, list(items.pip).under("pip"), Lists::Replace);
    if let Some(keys) = child(tree, "python") {
        take(keys, "project");
        take(keys, "extras");
        merge(keys, list(items.constraints).under("constraints"), Lists::Append);
        if !items.overrides.is_empty() {
            merge(keys, list(items.overrides).under("overrides"), Lists::Append);
        }
        if !is_open && stated.is_none_or(|stated| stated.parts().len() < 2) {
            merge(keys, project.text(&python.to_string()).under("version"), Lists::Replace);
        }
    }
    Ok(items.notes)
}

/// Each of a project's files may be a link that leads elsewhere.
fn allow_folder(folder: &Path, written: &Node, trust: &Trust) -> Result<()> {
    let names = ["pyproject.toml", "uv.toml", ".python-version"].into_iter().chain(LOCKS);
    let mut files = names.map(|name| folder.join(name)).filter(|path| path.is_symlink());
    load::allowed(written, trust.allow_place(folder).and(files.try_for_each(|path| trust.allow_file(&path))))
}

impl<'a> Project<'a> {
    fn open(written: &'a Node, reader: Reader, trust: &'a Trust) -> Result<Self> {
        let path = beside(written, written.text()?)?;
        refuse_conda(&path, written)?;
        let folder = if path.is_file() { files::folder_of(&path).to_owned() } else { path };
        allow_folder(&folder, written, trust)?;
        if !folder.join("pyproject.toml").exists() {
            let mut conda = ["environment.yml", "environment.yaml"].iter().map(|name| folder.join(name));
            conda.find(|it| it.exists()).map_or(Ok(()), |file| refuse_conda(&file, written))?;
        }
        Ok(Self { written, pyproject: PyProject::read(&folder, reader, written)?, folder, reader, trust })
    }

    fn has(&self, file: &str) -> bool {
        self.folder.join(file).exists()
    }

    /// The project's own, or that of the uv workspace of which it is a member. That workspace's settings are added.
    fn lock(&mut self) -> Result<Option<ToolLock>> {
        let known = if self.reader == Reader::First { &LOCKS[..1] } else { &LOCKS };
        if let Some(name) = known.iter().find(|name| self.has(name)) {
            let path = self.folder.join(name);
            return Ok(Some(match *name {
                "uv.lock" => ToolLock::Uv(read_toml(&path, self.written)?.1),
                "poetry.lock" => ToolLock::Poetry(read_toml(&path, self.written)?.1),
                _ => ToolLock::Pdm(read_toml(&path, self.written)?.1),
            }));
        }
        let Some(name) = self.pyproject.name() else { return Ok(None) };
        let of_workspace = |root: &Path| {
            let (_, lock) = read_toml::<UvLock>(&root.join("uv.lock"), self.written).ok()?;
            lock.member(name).map(|_| (root.to_owned(), lock))
        };
        let Some((root, lock)) = self.folder.canonicalize().unwrap_or_default().ancestors().find_map(of_workspace)
        else {
            return Ok(None);
        };
        allow_folder(&root, self.written, self.trust)?;
        if self.reader == Reader::Current && root.join("pyproject.toml").exists() {
            self.pyproject.uv.add(PyProject::read(&root, self.reader, self.written)?.uv);
        }
        Ok(Some(ToolLock::Uv(lock)))
    }

    fn extras(&self, written: &[Node]) -> Result<Vec<ExtraName>> {
        let known = self.pyproject.extras();
        let extra = |node: &Node| match node.text()?.parse() {
            Ok(extra) if known.contains(&&extra) => Ok(extra),
            _ if known.is_empty() => {
                Err(node
                    .error(format!("{} lists no optional dependencies", self.pyproject.source.name), "remove `extras`"))
            }
            _ => Err(node.unknown("extra", &known)),
        };
        written.iter().map(extra).collect()
    }

    fn overridden(&self) -> BTreeSet<PackageName> {
        self.overrides(true).iter().filter_map(|line| Some(Need::parse(line.text().ok()?).ok()?.name)).collect()
    }

    fn stale(&self, tool: &str, why: String) -> Error {
        self.written.error(format!("the project's {tool}.lock {why}"), format!("run `{tool} lock` there"))
    }

    fn unreadable(&self, why: String) -> Error {
        self.written.error(format!("in {}, {why}", self.pyproject.source.name), "correct it")
    }

    fn undeclared(&self) -> Error {
        let fix = "export its requirements, and name that file under `pip` as `-r FILE`";
        self.written.error(format!("{} lists no `[project]` with its dependencies", self.pyproject.source.name), fix)
    }

    fn with_uv_lock(&self, lock: &UvLock, extras: Vec<ExtraName>, image: &Environment) -> Result<Items> {
        let name = self.pyproject.name().ok_or_else(|| self.undeclared())?;
        let declared = self.pyproject.requirements(&mut extras.clone());
        let mut declared =
            declared.iter().map(|it| Ok(extension::item(it)?.requirement)).collect::<Result<Vec<_>>>()?;
        let dropped = lock.dropped(name, &declared).filter(|_| !self.pyproject.is_dynamic("dependencies"));
        let overridden = self.overridden();
        declared.retain(|it| !overridden.contains(&it.name));
        let pins = lock.pins(name, &extras, &declared, &image.as_marker()).map_err(|why| self.stale("uv", why))?;
        if let Some(dropped) = dropped {
            return Err(self.stale("uv", format!("still has {dropped}")));
        }
        self.pinned(&pins, &self.pyproject.uv.indexes())
    }

    /// With the packages of the lock of `tool`, which is Poetry or PDM.
    fn with_packages(
        &self,
        tool: &str,
        packages: Result<Vec<Package>, String>,
        indexes: &[Index],
        mut extras: Vec<ExtraName>,
        image: &Environment,
    ) -> Result<Items> {
        let packages = packages.map_err(|why| self.stale(tool, format!("cannot be followed: {why}")))?;
        let declared = self.declared(&mut extras)?;
        let need = |line: &Node| Need::parse(line.text()?).map_err(|why| line.error(why, "correct it"));
        let requirements = declared.pip.iter().filter(|line| !line.text().is_ok_and(|it| it.starts_with("--")));
        let mut needs = requirements.map(need).collect::<Result<Vec<_>>>()?;
        needs.extend(self.poetrys_needs()?);
        let request = Request { declared: &needs, extras: &extras, overridden: &self.overridden(), image };
        let selection = graph::select(&packages, &request).map_err(|why| self.stale(tool, why))?;
        let mut items = self.pinned(&selection.pins, indexes)?;
        if !selection.missing.is_empty() {
            let message = format!(
                "the project's {tool}.lock has no version of {} for this image",
                listed(&selection.missing, "or")
            );
            items.notes.push(
                self.warning(message, format!("the newest that fits is taken; run `{tool} lock` on Linux to pin it")),
            );
        }
        // Taken from the default index instead, such a package could be someone else's.
        if let Some(role) = self.pyproject.pdm.open_indexes().next() {
            let message = format!("pdm.lock does not say which packages are from the index `{role}`");
            return Err(self.written.error(message, "list them as that source's `include_packages`"));
        }
        Ok(items)
    }

    /// The requirements in `[project]` and in the files that it points to.
    fn declared(&self, extras: &mut Vec<ExtraName>) -> Result<Items> {
        if !self.pyproject.declares_dependencies() {
            return Err(self.undeclared());
        }
        let mut pip = self.pyproject.requirements(extras);
        let files = load::requirements(&self.pyproject.requirement_files(extras), self.trust)?;
        pip.extend(files.requirements);
        Ok(Items { pip, constraints: files.constraints, ..Items::default() })
    }

    fn poetrys_needs(&self) -> Result<Vec<Need>> {
        if !self.pyproject.has_poetrys_list() {
            return Ok(Vec::new());
        }
        self.pyproject.poetry.needs().map_err(|why| self.unreadable(why))
    }

    fn without_lock(&self, mut extras: Vec<ExtraName>, image: &Environment) -> Result<Items> {
        let PyProject { uv, poetry, pdm, .. } = &self.pyproject;
        let mut items = self.declared(&mut extras)?;
        // Without a lock these would come from the default index, where the name may be someone else's.
        let tools = [
            ("uv", uv.sources.keys().next(), uv.indexes()),
            ("poetry", poetry.sourced(), poetry.indexes()),
            ("pdm", None, pdm.indexes()),
        ];
        for (tool, sourced, indexes) in tools {
            let lacks = |what: &str| {
                self.written.error(format!("the project has {what}, and no {tool}.lock"), format!("run `{tool} lock`"))
            };
            if let Some(name) = sourced {
                return Err(lacks(&format!("a source for {name}")));
            }
            for index in indexes.iter().filter(|index| !index.explicit) {
                if index.is_further() {
                    return Err(lacks("a further index"));
                }
                if torch_index::folder_of(&index.url).is_some() && self.reader == Reader::Current {
                    items.pip.push(self.text(&format!("--extra-index-url {}", index.url)));
                }
            }
        }
        for need in self.poetrys_needs()?.into_iter().filter(|it| image.may_hold(&it.marker, &extras)) {
            let Some(range) = need.versions.as_one_range() else {
                let message = format!("the project has a choice of ranges for {}, and no poetry.lock", need.name);
                return Err(self.written.error(message, "run `poetry lock`"));
            };
            let own = Vec::from_iter(need.extras.iter().map(ExtraName::as_ref)).join(",");
            let own = if own.is_empty() { own } else { format!("[{own}]") };
            items.pip.push(self.text(&format!("{}{own}{range}", need.name)));
        }
        for line in &mut items.pip {
            let Ok(need) = Need::parse(line.text()?) else { continue };
            // No lock says what lacks wheels, but settings for compiling a package do.
            let has_settings = uv.no_build_isolation_package.contains(&need.name)
                || uv.extra_build_variables.contains_key(&need.name)
                || !uv.build_requires(&need.name).is_empty();
            *line = self.item(line.clone(), &need.name, has_settings && self.reader == Reader::Current);
        }
        items.constraints.extend(uv.constraint_dependencies.iter().map(|line| self.pyproject.item(line)));
        Ok(items)
    }

    /// Many projects keep only the settings of their tools in `pyproject.toml`.
    fn fall_back_on_requirements(&self, own: &[Node], items: &mut Items) -> Result<()> {
        if own.iter().any(load::is_from_requirements_file) {
            return Ok(());
        }
        let name = &self.pyproject.source.name;
        if !self.has("requirements.txt") {
            let fix = "list them there, choose `extras`, or name a requirements file with `pip: [-r FILE]`";
            items.notes.push(self.warning(format!("{name} lists no dependencies"), fix));
            return Ok(());
        }
        let path = Path::new(self.written.text()?);
        let folder = if path.ends_with("pyproject.toml") { files::folder_of(path) } else { path };
        let file = folder.join("requirements.txt");
        let line = format!("-r {}", file.strip_prefix(".").unwrap_or(&file).display());
        let read = load::requirements(&[self.text(&line)], self.trust)?;
        items.pip.extend(read.requirements);
        items.constraints.extend(read.constraints);
        let message = format!("{name} lists no dependencies, so those of requirements.txt are installed");
        let warning = self.warning(message, format!("say so with `pip: [{line}]`"));
        items.notes.push(Finding { cause: Cause::Guessed, ..warning });
        Ok(())
    }

    fn unfollowed(&self, has_uv_lock: bool) -> Vec<Finding> {
        let mut notes = Vec::new();
        let mut locks = LOCKS.into_iter().filter(|name| self.has(name));
        match locks.next() {
            Some(first) if self.reader == Reader::Current => {
                for other in locks {
                    let message = format!("the project has both {first} and {other}, and only {first} is followed");
                    notes.push(self.warning(message, "remove the one that is no longer in use"));
                }
            }
            _ => {
                for unread in UNREAD_LOCKS.into_iter().filter(|name| !has_uv_lock && self.has(name)) {
                    let fix = "export it as a requirements file, and name that with `pip: [-c FILE]`";
                    notes.push(self.warning(format!("the versions in the project's {unread} are not followed"), fix));
                }
            }
        }
        if let Some(backend) = self.pyproject.uv.torch_backend() {
            let variant = if is_cuda_variant(backend) { backend } else { "…" };
            let fix = format!("choose torch's build with `frameworks: {{torch: {{variant: {variant}}}}}`");
            notes.push(self.warning("the project's `tool.uv.torch-backend` is not followed".into(), fix));
        }
        for key in self.pyproject.uv.unfollowed(has_uv_lock) {
            let fix = "a uv.lock keeps the versions that uv chooses, and an item of `pip` says how one is compiled";
            notes.push(self.warning(format!("the project's `tool.uv.{key}` is not followed"), fix));
        }
        notes
    }
}
