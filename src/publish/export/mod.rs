//! Exports a recipe or its image in the formats of other tools, and checks that no credential
//! leaves the machine in an export.
//!
//! A recipe is the user's YAML description of an image. Its steps may copy local files, and its
//! stages are helper images that are not part of the result. A bundle is an archive from which the
//! image can be built offline.

pub mod apptainer;
pub mod containers;
pub mod github;
pub mod lmod;
pub mod slurm;
mod upkeep;

use std::fs;
use std::path::{self, Path, PathBuf};

use tempfile::TempDir;

use crate::host::docker::DockerImage;
use crate::host::overwrite::SIGNATURE;
use crate::model::{
    Cause, ContainerVariable, Error, ImageRef, IoContext, LogError, Result, credentials,
};
use crate::recipe::Recipe;
use crate::{files, plan};

/// Larger files are not searched for credentials.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;

/// Returns the path to write for `--out`: `out/name` if `out` is a directory, or else `out`.
pub fn output_file(out: &Path, name: &str) -> PathBuf {
    let is_folder = out.is_dir() || out.to_string_lossy().ends_with(path::is_separator);
    if is_folder {
        out.join(name)
    } else {
        out.to_owned()
    }
}

/// Fails if the recipe would put a credential into its image.
pub fn refuse_credentials(recipe: &Recipe) -> Result<()> {
    // The record is the copy of the recipe that is stored in the image.
    recipe.refuse_credentials_in_record()?;
    // The files that a stage copies do not go into the image, so they are not searched.
    let mut without_stages = recipe.clone();
    without_stages.stages.clear();
    refuse_credentials_in_copies(&without_stages)
}

/// Fails if a bundle would hold a credential. Unlike an image, a bundle holds the whole recipe and
/// the files that its stages copy.
pub fn refuse_credentials_in_bundle(recipe: &Recipe) -> Result<()> {
    recipe.refuse_credentials()?;
    refuse_credentials_in_copies(recipe)
}

/// Fails if a file in a copied directory contains a credential.
///
/// A file that a step copies by its own name is not searched, because the user means to copy it.
fn refuse_credentials_in_copies(recipe: &Recipe) -> Result<()> {
    // `recipe.files()` returns the recipe's own YAML file and those that define its stages.
    let recipe_files: Vec<_> = recipe
        .files()
        .iter()
        .filter_map(|path| {
            path.canonicalize()
                .ok_or_log("resolve a recipe file's path")
        })
        .collect();
    // An error such as a missing file is ignored here, because the build reports it.
    let copies = plan::copied_files(recipe)
        .ok_or_log("list the copied files")
        .unwrap_or_default();

    for copied in copies.iter().filter(|copied| copied.is_folder) {
        for file in copied.files() {
            let Some(source) = files::read_text(&file, MAX_SEARCHED_BYTES)
                .ok_or_log("search a copied file for credentials")
            else {
                continue;
            };
            let name = file
                .strip_prefix(&copied.root)
                .unwrap_or(&file)
                .display()
                .to_string();

            // Recipes and requirements files are searched for any credential. Source code and
            // manuals are full of made-up passwords, so other files are searched only for known
            // token formats.
            let is_recipe_or_requirements = recipe_files.contains(&file)
                || (name.contains("requirements") && name.ends_with(".txt"));
            let has_credential = |line: &str| {
                if is_recipe_or_requirements {
                    credentials::find_in_text(line).is_some()
                } else {
                    credentials::has_token(line)
                }
            };
            if let Some(line_index) = source.text.lines().position(has_credential) {
                let message = format!(
                    "the copied file {name} has a credential in line {}, which would leave this \
                     machine",
                    line_index + 1
                );
                let fix = "remove it, or list the file in .dockerignore; a step that names the \
                           file still copies it";
                return Err(Error::refused(Cause::Credential, message, fix));
            }
        }
    }
    Ok(())
}

/// Fails if one of the image's variables holds a credential, which may come from its base image.
pub fn refuse_credentials_in_image(image: &DockerImage) -> Result<()> {
    let mut variables = image
        .config
        .env
        .iter()
        .flatten()
        .filter_map(|line| line.split_once('='));
    let Some((name, _)) =
        variables.find(|(name, value)| credentials::is_secret_variable(name, value))
    else {
        return Ok(());
    };
    let message =
        format!("the image's variable {name} holds a credential, which would leave this machine");
    Err(Error::refused(
        Cause::Credential,
        message,
        "build the base image without it",
    ))
}

/// Fails if a variable under the recipe's `run` has a credential as its value.
pub fn refuse_credentials_in_variables(variables: &[ContainerVariable]) -> Result<()> {
    for ContainerVariable { name, value } in variables {
        if let Some(value) = value
            && credentials::is_secret_variable(name, value)
        {
            return Err(Error::refused(
                Cause::Credential,
                format!("`run.env.{name}` holds a credential, which would leave this machine"),
                format!("write `{name}` with no value, to pass on the host's variable"),
            ));
        }
    }
    Ok(())
}

/// Creates a temporary directory beside `path`, in which to write it before renaming it.
pub fn staging_dir_for(path: &Path) -> Result<TempDir> {
    let folder = files::folder_of(path);
    fs::create_dir_all(folder).io_context("write to", folder)?;
    tempfile::tempdir_in(folder).io_context("write to", folder)
}

/// Quotes words and joins them into a shell command line.
pub fn shell_join<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::try_join(words).expect("neither an argument nor a recipe can hold a NUL")
}

/// Quotes text as a JSON string, which is also a valid YAML string.
fn json_string(text: impl ToString) -> String {
    serde_json::Value::from(text.to_string()).to_string()
}

/// Shortens an image's name for use as a file, service or job name: `team/base:12.9` becomes
/// `base-12.9`.
pub fn short_name(image: &ImageRef) -> String {
    let name = image.repository().rsplit('/').next().unwrap_or_default();
    if image.tag() == "latest" {
        name.into()
    } else {
        format!("{name}-{}", image.tag().to_lowercase())
    }
}
