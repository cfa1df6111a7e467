//! What a recipe may use outside its project. A recipe may be someone else's, so that takes the user's word.

use std::path::{Component, Path, PathBuf};

use crate::files::{self, git};
use crate::model::{Cause, Error, IoContext, Result, Sha256};

/// The user's trust in one recipe or bundle.
#[derive(Clone)]
pub struct Trust {
    recipe: PathBuf,
    /// The git checkout that holds the recipe, else its folder.
    project: PathBuf,
    grants: Option<Grants>,
}

/// The stored record of what the user has allowed. Without one, nothing outside a project is allowed.
#[derive(Clone)]
pub struct Grants {
    /// The folder of grants. An error in the settings is reported only when a recipe needs a grant.
    pub folder: Result<PathBuf>,
    /// `--trust`: allow whatever the recipe asks for, and record it.
    pub allows_new: bool,
}

impl Trust {
    pub fn new(recipe: &Path, grants: Option<Grants>) -> Result<Self> {
        let folder = files::folder_of(recipe).canonicalize().or_cannot("find", recipe)?;
        // Some people keep their home folder in git, which does not make it one project.
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let checkout = git::checkout_of(&folder).filter(|top| !home.as_ref().is_some_and(|home| home.starts_with(top)));
        let project = checkout.unwrap_or(&folder).to_owned();
        Ok(Self { recipe: folder.join(recipe.file_name().unwrap_or_default()), project, grants })
    }

    /// Refuses a path that leads outside the project. Links are followed.
    pub fn allow_place(&self, path: &Path) -> Result<()> {
        let real = resolved(path);
        if real.starts_with(&self.project) {
            return Ok(());
        }
        self.allow_path(&real, "is outside the recipe's project")
    }

    /// The same, and a file of the project that holds credentials is the user's, not the recipe's.
    pub fn allow_file(&self, path: &Path) -> Result<()> {
        let real = resolved(path);
        let Ok(inside) = real.strip_prefix(&self.project) else { return self.allow_place(&real) };
        // A file that cannot be read is reported by its reader.
        let is_credential = real.is_file() && files::is_credential_file(&real).unwrap_or(false);
        if is_credential || inside.ancestors().any(files::is_private_folder) {
            return self.allow_path(&real, "may hold credentials");
        }
        Ok(())
    }

    fn allow_path(&self, real: &Path, why: &str) -> Result<()> {
        let fix = "if the recipe may use it, pass `--trust` once";
        self.allow(&format!("path {}", real.display()), format!("{} {why}", real.display()), fix)
    }

    /// Refuses to take a name that belongs to something else in Docker.
    pub fn allow_image_name(&self, name: &str) -> Result<()> {
        let message = format!("the recipe's image would take the name {name}, which belongs to another image");
        let fix =
            "give the recipe another `name`, or build it with `--tag`; to replace that image, pass `--trust` once";
        self.allow(&format!("image {name}"), message, fix)
    }

    /// Each grant is an empty file in the cache, named by the recipe's path and the thing.
    fn allow(&self, thing: &str, message: String, fix: &str) -> Result<()> {
        let name = Sha256::of(format!("{}\0{thing}", self.recipe.display()));
        if let Some(grants) = &self.grants {
            let grant = grants.folder.clone()?.join(name.to_string());
            if grant.exists() {
                return Ok(());
            }
            if grants.allows_new {
                return files::write_atomically(&grant, &[]);
            }
        }
        let mut error = Error::input(message, fix);
        error.finding.cause = Cause::UntrustedRecipe;
        Err(error)
    }
}

/// Where a path leads. A file that does not exist yet is judged by where it would be.
fn resolved(path: &Path) -> PathBuf {
    let mut real = Path::new(".").canonicalize().unwrap_or_default();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(real.pop()),
            _ => real.push(component),
        }
        real = real.canonicalize().unwrap_or(real);
    }
    real
}
