//! Writes modules for Lmod, the `module load` system of HPC clusters. There is one module for each
//! CUDA toolkit of an image.
//!
//! A toolkit's programs run inside the image, which is stored as an Apptainer SIF file. Its headers
//! and libraries are copied out, so that the host's own compilers can use them.
//!
//! A recipe is the user's YAML description of an image. Its lock records the exact versions. A
//! matrix entry is one of the images that a recipe describes when it lists several versions. A
//! series is a CUDA version without the patch number, such as 12.9.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::apptainer::Apptainer;
use super::{SIGNATURE, staging_dir_for};
use crate::files;
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::host::overwrite::OverwriteGuard;
use crate::model::version::CudaVersion;
use crate::model::{Error, IoContext, LogError, Result};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;

const SIF_NAME: &str = "image.sif";

/// The end of a module's version, such as `cudnn9` in `cuda/12.9-cudnn9`.
#[derive(Clone)]
pub struct ModuleSuffix(String);

impl FromStr for ModuleSuffix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let is_valid = !text.is_empty()
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !is_valid {
            return Err("use letters, digits, `.`, `_` and `-`");
        }
        Ok(Self(text.trim_start_matches('-').into()))
    }
}

/// A directory that holds `modulefiles/` and the `apps/` that they point to.
pub struct ModuleTree {
    root: PathBuf,
}

/// The module of one toolkit.
pub struct LmodModule {
    /// The name that `module load` takes, such as `cuda/12.9`.
    pub name: String,
    series: CudaVersion,
}

/// Returns a module for each locked toolkit.
///
/// A matrix entry's name is appended to the version, without any word that repeats the CUDA series.
/// For example, the entry `cuda12.9-cudnn9` becomes `cuda/12.9-cudnn9`.
pub fn modules(recipe: &Recipe, lock: &Lock, suffix: Option<&ModuleSuffix>) -> Vec<LmodModule> {
    // `lock.stack.cuda` lists the locked toolkit versions, the default one first.
    let series_word = lock
        .stack
        .cuda
        .first()
        .map(|cuda| format!("cuda{}", cuda.series()))
        .unwrap_or_default();
    let mut ending = String::new();
    for word in recipe.entry_name().unwrap_or_default().split('-') {
        if !word.is_empty() && word != series_word {
            ending += &format!("-{word}");
        }
    }
    if let Some(suffix) = suffix {
        ending += &format!("-{}", suffix.0);
    }

    let module = |series| LmodModule {
        name: format!("cuda/{series}{ending}"),
        series,
    };
    lock.stack
        .cuda
        .iter()
        .map(CudaVersion::series)
        .map(module)
        .collect()
}

impl ModuleTree {
    /// Checks that `out` can hold a module tree. Nothing is written yet.
    pub fn new(out: &Path) -> Result<Self> {
        let root = std::path::absolute(out).io_context("find", out)?;
        if root.to_string_lossy().contains([':', ',']) {
            let message = format!(
                "{} holds `:` or `,`, which PATH and Apptainer treat as separators",
                root.display()
            );
            return Err(Error::input(message, "choose another --out"));
        }
        if root.exists() && !root.is_dir() {
            return Err(Error::input(
                format!("{} is not a folder", out.display()),
                "choose another --out",
            ));
        }
        Ok(Self { root })
    }

    /// Returns the directory to pass to `module use`.
    pub fn modulefiles(&self) -> PathBuf {
        self.root.join("modulefiles")
    }

    fn modulefile_path(&self, module: &LmodModule) -> PathBuf {
        self.modulefiles().join(format!("{}.lua", module.name))
    }

    fn app_dir(&self, module: &LmodModule) -> PathBuf {
        self.root.join("apps").join(&module.name)
    }

    /// Fails if the export would replace a module that someone wrote or edited by hand, or one that
    /// came from another recipe.
    pub fn check_overwrite(
        &self,
        overwrite: &OverwriteGuard,
        recipe: &Recipe,
        module: &LmodModule,
    ) -> Result<()> {
        let folder = self.app_dir(module);
        let file = self.modulefile_path(module);
        overwrite.check_replaceable(&file)?;
        if overwrite.force {
            return Ok(());
        }
        // Every export contains `cuda-exec`, so a folder without it belongs to someone else.
        if folder.exists() && !folder.join("bin/cuda-exec").exists() {
            // `false` says that cudabox did not write the folder.
            return Err(files::overwrite_error(&folder, false));
        }
        if file.exists()
            && let Some(text) = fs::read_to_string(&file).ok_or_log("read the existing modulefile")
            && !text.is_empty()
            && !text.contains(&origin_note(recipe))
        {
            let message = format!(
                "the module {} was exported from another recipe",
                module.name
            );
            let fix = "give the new module another name with --suffix, or replace it with --force";
            return Err(Error::input(message, fix));
        }
        Ok(())
    }

    /// Installs the modules of `image`. They share one SIF file through hard links.
    pub async fn install_modules(
        &self,
        context: &Context,
        apptainer: &Apptainer,
        overwrite: &OverwriteGuard<'_>,
        (recipe, lock, image): (&Recipe, &Lock, &DockerImage),
        modules: &[LmodModule],
    ) -> Result<()> {
        let staging = staging_dir_for(&self.root.join("apps"))?;
        let sif = staging.path().join(SIF_NAME);
        apptainer.convert(context, image, &sif).await?;

        for (position, module) in modules.iter().enumerate() {
            let new_dir = staging.path().join(format!("new-{position}"));
            // The first toolkit is the image's default one. Only its module gets cuDNN and NCCL.
            let is_default = position == 0;
            let arguments = [
                format!("/usr/local/cuda-{}", module.series),
                is_default.to_string(),
            ];
            tracing::debug!(module = module.name, "copying the toolkit out of the image");
            let engine = context.engine().await?;
            engine
                .unpack_output(
                    &image.id,
                    include_str!("assets/toolkit.sh"),
                    &arguments,
                    &new_dir,
                )
                .await?;
            files::write_program(
                &new_dir.join("bin/cuda-exec"),
                include_bytes!("assets/cuda-exec.sh"),
            )?;

            let app_dir = self.app_dir(module);
            let install = || {
                fs::write(new_dir.join("series"), format!("{}\n", module.series))?;
                fs::hard_link(&sif, new_dir.join(SIF_NAME))?;
                fs::create_dir_all(files::folder_of(&app_dir))?;
                // An earlier export moves into the staging directory, and is deleted with it.
                let old_dir = staging.path().join(format!("old-{position}"));
                fs::rename(&app_dir, old_dir).log_error("move an earlier export aside");
                fs::rename(&new_dir, &app_dir)
            };
            install().io_context("write", &app_dir)?;

            // The headline lists the main versions, such as `CUDA 13.0.2, cuDNN 9.14.0.64`.
            let description = format!("{} on {}", lock.headline(), recipe.os);
            // A signed file contains its own checksum, so that a later export can detect edits.
            overwrite.write_signed(
                &self.modulefile_path(module),
                &modulefile(module, &origin_note(recipe), &description),
            )?;
        }
        Ok(())
    }
}

/// Returns the end of a modulefile's first line, which identifies the recipe that it came from.
fn origin_note(recipe: &Recipe) -> String {
    format!(", from the image {}.\n", recipe.name.reference())
}

/// Returns a modulefile's Lua code. It finds its files relative to its own path, so the tree can be
/// moved. `description` needs no escaping, because it holds only names and versions.
fn modulefile(
    LmodModule { name, series }: &LmodModule,
    origin_note: &str,
    description: &str,
) -> String {
    format!(
        r#"-- {SIGNATURE}{origin_note}whatis("Name: cuda")
whatis("Version: {series}")
whatis("Description: {description}, in an Apptainer image")
help([[
{description}.

The toolkit's programs run from an Apptainer image, and so does any other with `cuda-exec COMMAND`.
They see your home, /tmp and the current folder. APPTAINER_BIND adds more.
]])

family("cuda")

local root = pathJoin(myFileName():match("^(.*)/modulefiles/"), "apps/{name}")
setenv("HPC_CUDA_DIR", root)
setenv("HPC_CUDA_BIN", pathJoin(root, "bin"))
setenv("HPC_CUDA_INC", pathJoin(root, "include"))
setenv("HPC_CUDA_LIB", pathJoin(root, "lib64"))
setenv("CUDA_HOME", root)
setenv("CUDA_PATH", root)
prepend_path("PATH", pathJoin(root, "bin"))
prepend_path("LD_LIBRARY_PATH", pathJoin(root, "lib64"))
"#
    )
}
