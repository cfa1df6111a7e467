//! A tree of Lmod modules, one for each toolkit of an image.
//!
//! A toolkit's programs run from the image. Its headers and libraries are copied out, for the host's own compilers.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::apptainer::Apptainer;
use super::{SIGNATURE, staging_for};
use crate::files;
use crate::host::Context;
use crate::host::docker::Image;
use crate::host::overwrite::Overwrite;
use crate::model::version::CudaVersion;
use crate::model::{Error, IoContext, Result};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;

const SIF: &str = "image.sif";

/// The end of a module's version, as in `cuda/12.9-cudnn9`.
#[derive(Clone)]
pub struct Suffix(String);

impl FromStr for Suffix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        is_plain.then(|| Self(text.trim_start_matches('-').into())).ok_or("use letters, digits, `.`, `_` and `-`")
    }
}

pub struct Tree(PathBuf);

pub struct Module {
    /// Such as `cuda/12.9`.
    pub name: String,
    series: CudaVersion,
}

/// An entry of a matrix adds its name, unless that says no more than the series does.
pub fn modules(recipe: &Recipe, lock: &Lock, suffix: Option<&Suffix>) -> Vec<Module> {
    let series = lock.stack.cuda.first().map(|cuda| format!("cuda{}", cuda.series())).unwrap_or_default();
    let entry = recipe.entry_name().unwrap_or_default().split('-').filter(|word| !["", &series].contains(word));
    let suffix: String = entry.chain(suffix.map(|Suffix(text)| &**text)).map(|word| format!("-{word}")).collect();
    let module = |series| Module { name: format!("cuda/{series}{suffix}"), series };
    lock.stack.cuda.iter().map(CudaVersion::series).map(module).collect()
}

impl Tree {
    pub fn at(out: &Path) -> Result<Self> {
        let root = std::path::absolute(out).or_cannot("find", out)?;
        if root.to_string_lossy().contains([':', ',']) {
            let message = format!("{} holds `:` or `,`, at which PATH and Apptainer split a path", root.display());
            return Err(Error::input(message, "choose another --out"));
        }
        if root.exists() && !root.is_dir() {
            return Err(Error::input(format!("{} is not a folder", out.display()), "choose another --out"));
        }
        Ok(Self(root))
    }

    /// What `module use` takes.
    pub fn modulefiles(&self) -> PathBuf {
        self.0.join("modulefiles")
    }

    fn file_of(&self, module: &Module) -> PathBuf {
        self.modulefiles().join(format!("{}.lua", module.name))
    }

    fn folder_of(&self, module: &Module) -> PathBuf {
        self.0.join("apps").join(&module.name)
    }

    /// Refuses to replace a module that the site made or edited, or that is another recipe's.
    pub fn allow(&self, overwrite: &Overwrite, recipe: &Recipe, module: &Module) -> Result<()> {
        let (folder, file) = (self.folder_of(module), self.file_of(module));
        overwrite.allow(&file)?;
        if overwrite.force {
            return Ok(());
        }
        if folder.exists() && !folder.join("bin/cuda-exec").exists() {
            return Err(files::refusal(&folder, false));
        }
        if fs::read_to_string(&file).is_ok_and(|text| !text.is_empty() && !text.contains(&origin(recipe))) {
            let message = format!("the module {} was exported from another recipe", module.name);
            return Err(Error::input(message, "tell them apart with --suffix, or replace it with --force"));
        }
        Ok(())
    }

    /// `modules` are those of `image`, and share one SIF.
    pub async fn add(
        &self,
        context: &Context,
        apptainer: &Apptainer,
        overwrite: &Overwrite<'_>,
        (recipe, lock, image): (&Recipe, &Lock, &Image),
        modules: &[Module],
    ) -> Result<()> {
        let staging = staging_for(&self.0.join("apps"))?;
        let sif = staging.path().join(SIF);
        apptainer.convert(context, image, &sif).await?;
        for (position, module) in modules.iter().enumerate() {
            let (new, folder) = (staging.path().join(format!("new-{position}")), self.folder_of(module));
            let arguments = [format!("/usr/local/cuda-{}", module.series), (position == 0).to_string()];
            context
                .engine()
                .await?
                .unpack_output(&image.id, include_str!("assets/toolkit.sh"), &arguments, &new)
                .await?;
            files::write_program(&new.join("bin/cuda-exec"), include_bytes!("assets/cuda-exec.sh"))?;
            let install = || {
                fs::write(new.join("series"), format!("{}\n", module.series))?;
                fs::hard_link(&sif, new.join(SIF))?;
                fs::create_dir_all(files::folder_of(&folder))?;
                // The old one goes into the staging folder, and is removed with it.
                fs::rename(&folder, staging.path().join(format!("old-{position}"))).ok();
                fs::rename(&new, &folder)
            };
            install().or_cannot("write", &folder)?;
            let about = format!("{} on {}", lock.headline(), recipe.os);
            overwrite.write_signed(&self.file_of(module), &modulefile(module, &origin(recipe), &about))?;
        }
        Ok(())
    }
}

/// The end of a modulefile's first line.
fn origin(recipe: &Recipe) -> String {
    format!(", from the image {}.\n", recipe.name.reference())
}

/// It finds its folder from its own path, so the tree can be moved. `about` holds only names and versions.
fn modulefile(Module { name, series }: &Module, origin: &str, about: &str) -> String {
    format!(
        r#"-- {SIGNATURE}{origin}whatis("Name: cuda")
whatis("Version: {series}")
whatis("Description: {about}, in an Apptainer image")
help([[
{about}.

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
