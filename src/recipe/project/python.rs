//! Which Python a project gets.

use pep440_rs::Version;

use super::versions::Versions;
use super::{Project, ToolLock};
use crate::files;
use crate::model::facts::Distro;
use crate::model::version::PythonVersion;
use crate::model::{Result, listed};
use crate::recipe::base;
use crate::recipe::yaml::node::Node;

impl Project<'_> {
    /// The recipe's, else that of `.python-version`, the base's, the distro's, or the oldest that the project takes.
    pub(super) fn python(
        &self,
        tree: &Node,
        lock: Option<&ToolLock>,
        of_base: Option<&PythonVersion>,
    ) -> Result<PythonVersion> {
        let standard = self.pyproject.project.as_ref().and_then(|it| it.requires_python.clone());
        let mut wanted = Vec::from_iter(standard.map(Versions::from));
        wanted.extend(self.pyproject.poetry.python().map_err(|why| self.unreadable(why))?);
        if let Some(ToolLock::Pdm(lock)) = lock {
            wanted.extend(lock.pythons());
        }
        wanted.dedup();
        let fits = |version: &PythonVersion| wanted.iter().all(|versions| takes(versions, version));
        let misfit = |node: &Node, fix| node.error(format!("the project needs Python {}", listed(&wanted, "and")), fix);

        if let Some(node) = tree.get("python.version")
            && let Some(version) = PythonVersion::leading(node.text()?).filter(|it| it.parts().len() > 1)
        {
            return Some(version).filter(fits).ok_or_else(|| misfit(node, "set `python.version` to one that it takes"));
        }
        if let (Some(from), Some(version)) =
            (tree.get("python.from").filter(|_| base::is_named_for_python(tree)), of_base)
        {
            return Some(version.series()).filter(fits).ok_or_else(|| misfit(from, "start from a base that has it"));
        }
        let file = files::read_source(&self.folder.join(".python-version"), 1 << 10).ok();
        let pinned = file.and_then(|file| file.text.lines().find_map(|line| PythonVersion::leading(line.trim())));
        let of_distro = tree.get("os").and_then(|os| Distro::find(os.text().ok()?)).map(|os| os.python_default.clone());
        let others = (10..30).chain([9, 8]).map(|minor| PythonVersion::new(&[3, minor]));
        let mut all = pinned.into_iter().chain(of_base.map(PythonVersion::series)).chain(of_distro).chain(others);
        all.find(fits).ok_or_else(|| misfit(self.written, "set `python.version` to one that it takes"))
    }
}

/// A series fits if any of its releases would.
fn takes(versions: &Versions, python: &PythonVersion) -> bool {
    let release = |patch: u32| [python.major(), python.minor(), *python.parts().get(2).unwrap_or(&patch)];
    (0..100).any(|patch| versions.contains(&Version::new(release(patch).map(u64::from))))
}
