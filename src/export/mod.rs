//! A recipe or its image, in the forms that other tools read.

pub mod apptainer;
pub mod bundle;
pub mod containers;
pub mod github;
pub mod lmod;
pub mod slurm;

use std::fs;
use std::path::{self, Path, PathBuf};

use tempfile::TempDir;

use crate::docker::Image;
use crate::overwrite::SIGNATURE;
use crate::plan::{self, Copied};
use crate::recipe::Recipe;
use crate::report::{Cause, Error, IoContext, Result};
use crate::{credentials, files};

/// The file that `--out` means: itself, or `name` in it if it is a folder.
pub fn file_at(out: &Path, name: &str) -> PathBuf {
    let is_folder = out.is_dir() || out.to_string_lossy().ends_with(path::is_separator);
    if is_folder { out.join(name) } else { out.to_owned() }
}

/// Refuses to ship a recipe's image if the recipe would put a credential in it.
pub fn refuse_credentials(recipe: &Recipe) -> Result<()> {
    recipe.refuse_credentials_in_record()?;
    let Err(in_stage) = recipe.refuse_credentials() else { return Ok(()) };
    // The stages stay behind, unless a step copies a file in which they are written.
    let mut without_stages = recipe.clone();
    without_stages.stages.clear();
    let written: Vec<_> = recipe.files_of_stages().iter().filter_map(|path| path.canonicalize().ok()).collect();
    let is_copied = plan::copies(&without_stages)?.iter().flat_map(Copied::files).any(|file| written.contains(&file));
    if is_copied { Err(in_stage) } else { Ok(()) }
}

/// Refuses to ship an image whose variables hold a credential, as those of its base may.
pub fn refuse_credentials_in(image: &Image) -> Result<()> {
    let mut variables = image.settings.env.iter().flatten().filter_map(|line| line.split_once('='));
    let Some((name, _)) = variables.find(|(name, value)| credentials::in_variable(name, value)) else { return Ok(()) };
    let message = format!("the image's variable {name} holds a credential, which would leave this machine");
    Err(Error::refused(Cause::Credential, message, "build the base image without it"))
}

/// A folder beside `path`, in which it is made before it is renamed into place.
fn staging_for(path: &Path) -> Result<TempDir> {
    let folder = files::folder_of(path);
    fs::create_dir_all(folder).and_then(|()| tempfile::tempdir_in(folder)).or_cannot("write to", folder)
}

/// Words of a shell line.
pub fn quoted<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::try_join(words).expect("neither an argument nor a recipe can hold a NUL")
}

/// A string that means the same in JSON and in YAML.
fn string(text: impl ToString) -> String {
    serde_json::Value::from(text.to_string()).to_string()
}

/// The name of an image as that of a file, a service or a job: `team/base:12.9` is `base-12.9`.
pub fn short_name(image: &crate::recipe::ImageRef) -> String {
    let name = image.repository().rsplit('/').next().unwrap_or_default();
    if image.tag() == "latest" { name.into() } else { format!("{name}-{}", image.tag().to_lowercase()) }
}
