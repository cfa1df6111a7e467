//! A recipe or its image, in the forms that other tools read.

pub mod apptainer;
pub mod containers;
pub mod github;
pub mod lmod;
pub mod slurm;

use std::fs;
use std::path::{self, Path, PathBuf};

use tempfile::TempDir;

use crate::host::docker::Image;
use crate::host::overwrite::SIGNATURE;
use crate::model::{Cause, Error, IoContext, Result, credentials};
use crate::recipe::Recipe;
use crate::{files, plan};

/// The file that `--out` means: itself, or `name` in it if it is a folder.
pub fn file_at(out: &Path, name: &str) -> PathBuf {
    let is_folder = out.is_dir() || out.to_string_lossy().ends_with(path::is_separator);
    if is_folder { out.join(name) } else { out.to_owned() }
}

/// Refuses to ship a recipe's image if the recipe would put a credential in it.
pub fn refuse_credentials(recipe: &Recipe) -> Result<()> {
    recipe.refuse_credentials_in_record()?;
    let mut without_stages = recipe.clone();
    without_stages.stages.clear();
    refuse_credentials_in_copies(&without_stages)
}

/// A bundle holds the whole recipe, and what its stages copy.
pub fn refuse_credentials_in_bundle(recipe: &Recipe) -> Result<()> {
    recipe.refuse_credentials()?;
    refuse_credentials_in_copies(recipe)
}

/// Source code and manuals are full of made-up passwords, so only a token of a known shape counts in those.
fn refuse_credentials_in_copies(recipe: &Recipe) -> Result<()> {
    let recipes: Vec<_> = recipe.files().iter().filter_map(|path| path.canonicalize().ok()).collect();
    // A file that is missing is reported by the build. One that a step names is meant to be there.
    let copies = plan::copies(recipe).unwrap_or_default();
    for copied in copies.iter().filter(|copied| copied.is_folder) {
        for file in copied.files() {
            let Ok(source) = files::read_text(&file, 1 << 20) else { continue };
            let name = file.strip_prefix(&copied.root).unwrap_or(&file).display().to_string();
            let is_setting = recipes.contains(&file) || (name.contains("requirements") && name.ends_with(".txt"));
            let has_one = |line: &str| {
                if is_setting { credentials::in_text(line).is_some() } else { credentials::has_token(line) }
            };
            if let Some(position) = source.text.lines().position(has_one) {
                let message = format!(
                    "the copied file {name} has a credential in line {}, which would leave this machine",
                    position + 1
                );
                let fix = "remove it, or list the file in .dockerignore; a step that names the file still takes it";
                return Err(Error::refused(Cause::Credential, message, fix));
            }
        }
    }
    Ok(())
}

/// Refuses to ship an image whose variables hold a credential, as those of its base may.
pub fn refuse_credentials_in(image: &Image) -> Result<()> {
    let mut variables = image.settings.env.iter().flatten().filter_map(|line| line.split_once('='));
    let Some((name, _)) = variables.find(|(name, value)| credentials::in_variable(name, value)) else { return Ok(()) };
    let message = format!("the image's variable {name} holds a credential, which would leave this machine");
    Err(Error::refused(Cause::Credential, message, "build the base image without it"))
}

/// A folder beside `path`, in which it is made before it is renamed into place.
pub fn staging_for(path: &Path) -> Result<TempDir> {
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
pub fn short_name(image: &crate::model::ImageRef) -> String {
    let name = image.repository().rsplit('/').next().unwrap_or_default();
    if image.tag() == "latest" { name.into() } else { format!("{name}-{}", image.tag().to_lowercase()) }
}
