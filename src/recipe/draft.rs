//! A recipe between its file and its meaning, which also depends on its project and its base.

use super::yaml::node::Node;
use super::{Base, BaseAnswers, Entry, ImageName, ProjectReader, Recipe, Trust, base, parse, project};
use crate::model::facts::Arch;
use crate::model::{ImageRef, Result};

/// A recipe's file, or one entry of its matrix, with all that it extends and includes.
pub struct Draft {
    pub(super) tree: Node,
    pub(super) default_name: ImageName,
    pub(super) trust: Trust,
    pub entry: Option<Entry>,
}

/// How a draft was understood. Its lock keeps this, so that it is understood in the same way again.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Absent for a recipe without a project.
    pub project: Option<ProjectReader>,
    pub base: BaseAnswers,
}

impl Draft {
    pub fn read(&self, reader: ProjectReader, answers: &BaseAnswers) -> Result<Recipe> {
        let mut tree = self.tree.clone();
        let reading = Reading { project: tree.get("python.project").map(|_| reader), base: answers.clone() };
        answers.fill_system(&mut tree);
        let notes = project::expand(&mut tree, reader, answers.python.as_ref(), &self.trust)?;
        answers.fill_python(&mut tree)?;
        let recipe = parse::recipe(tree, self.default_name.clone())?;
        let name = self.entry.as_ref().map_or(Ok(recipe.name.clone()), |entry| recipe.name.of_entry(&entry.name))?;
        Ok(Recipe { name, entry: self.entry.clone(), notes, reading, ..recipe })
    }

    /// The image that it names as its base, if that and the architecture are well written.
    pub fn base(&self) -> Option<(ImageRef, Arch)> {
        let Base::Image(image) = parse::base(self.tree.get("base")?).ok()? else { return None };
        Some((image, parse::arch(&self.tree).ok()?))
    }

    pub fn mentions_python(&self) -> bool {
        ["python", "pip", "frameworks"].iter().any(|key| self.tree.get(key).is_some())
    }

    /// Whether neither it nor the name of its base says which OS and which CUDA.
    pub fn needs_its_base(&self) -> bool {
        self.base().is_some_and(|(image, _)| {
            let tree = base::completed(&self.tree, &Base::Image(image));
            tree.get("os").is_none() || tree.get("cuda").is_none()
        })
    }
}
