//! Writes a recipe or its image in the formats of other tools, as `cudabox export` does.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. An entry is
//! possible if it breaks no compatibility rule. A bundle is one archive with everything that an
//! offline build needs. SIF is the image format of Apptainer, and Lmod is the environment module
//! system of many HPC clusters.

use std::path::{Path, PathBuf};

use super::bundle;
use super::docker_hosts::DockerHosts;
use super::matrix::{self, Matrix};
use super::recipe_file::RecipeFile;
use super::session::BuildSession;
use crate::host::docker::DockerImage;
use crate::host::overwrite::OverwriteGuard;
use crate::host::{Context, Terminal};
use crate::model::{Cause, Error, Finding, ImageRef, IoContext, LogError, Result};
use crate::plan::LockedRecipe;
use crate::plan::lock::Lock;
use crate::publish::export::apptainer::Apptainer;
use crate::publish::export::containers::{self, ExportedContainer, ImageAvailability};
use crate::publish::export::{self, github, lmod, output_file, short_name, slurm};
use crate::publish::{self, Digest, sbom};
use crate::recipe::{self, Recipe};
use crate::resolve::{self, RecipeLocks};
use crate::{build, files};

/// Writes the formats that are made from a lock or from an image.
pub struct Exporter<'a> {
    pub session: BuildSession,
    /// The file to write, or the folder in which to write it.
    pub out: &'a Path,
    pub force: bool,
}

/// The result of `export lmod`.
pub struct ExportedModules {
    pub matrix: Matrix,
    /// The names of the modules of each possible entry.
    pub modules: Vec<Result<Vec<String>>>,
    /// The folder to give to `module use`.
    pub modulefiles: PathBuf,
}

impl Exporter<'_> {
    /// Writes an offline bundle, and returns its path.
    pub async fn bundle(&self, with_compilers: bool) -> Result<PathBuf> {
        let recipe = self.load_recipe().await?;
        export::refuse_credentials_in_bundle(&recipe)?;
        let out = self.output_file(&recipe, "bundle.tar")?;
        self.overwrite_guard().check_replaceable(&out)?;
        let BuildSession {
            context, options, ..
        } = &self.session;
        let locked = self.session.ensure_lock(&recipe).await?;
        bundle::write(context, &locked, with_compilers, &out, &options.secrets).await?;
        self.overwrite_guard().record(&out)?;
        Ok(out)
    }

    /// Adds the image to an OCI layout, and returns its digest and its name in the layout.
    pub async fn oci_layout(&self) -> Result<(Digest, String)> {
        let context = &self.session.context;
        let recipe = self.load_recipe().await?;
        let (_, image) = self.lock_and_build(&recipe).await?;
        let contents = build::image_contents(context, &image).await?;
        let (digest, name) =
            publish::write_layout(context, &contents, recipe.name.reference(), self.out).await?;
        context.terminal.status(
            "Added",
            format!("the image as oci:{}:{name}", self.out.display()),
        );
        Ok((digest, name))
    }

    /// Writes a CycloneDX SBOM, and returns its path. With `from_lock`, no image is built.
    pub async fn sbom(&self, from_lock: bool) -> Result<PathBuf> {
        let context = &self.session.context;
        let recipe = self.load_recipe().await?;
        let out = self.output_file(&recipe, "cdx.json")?;
        let text = if from_lock {
            sbom::cyclonedx(
                &recipe,
                &self.session.ensure_lock(&recipe).await?.lock,
                None,
            )
        } else {
            let (locked, image) = self.lock_and_build(&recipe).await?;
            publish::image_sbom(
                context,
                &recipe,
                &locked.lock,
                &build::image_contents(context, &image).await?,
            )
            .await?
        };
        self.overwrite_guard().write(&out, &text)?;
        Ok(out)
    }

    /// Writes a SIF image, and returns its path.
    pub async fn apptainer(&self) -> Result<PathBuf> {
        let recipe = self.load_recipe().await?;
        let out = self.output_file(&recipe, "sif")?;
        self.write_sif(&recipe, &out).await?;
        Ok(out)
    }

    /// Adds the modules of every possible entry to an Lmod tree.
    pub async fn lmod(&self, suffix: Option<&lmod::ModuleSuffix>) -> Result<ExportedModules> {
        let BuildSession { context, as_is, .. } = &self.session;
        let matrix = Matrix::with_as_is(self.session.load(&[]).await?, *as_is, &context.terminal);
        refuse_unexportable_matrix(&matrix, &context.terminal)?;
        let tree = lmod::ModuleTree::new(self.out)?;
        let apptainer = Apptainer::find().await?;
        let host = DockerHosts::single(context);
        let entries = self.session.locker()?.lock_all(&host, &matrix).await?;

        let overwrite_guard = self.overwrite_guard();
        let job = async |context: &Context, locked: &LockedRecipe| {
            let LockedRecipe { recipe, lock, .. } = locked;
            let modules = lmod::modules(recipe, lock, suffix);
            for module in &modules {
                tree.check_overwrite(&overwrite_guard, recipe, module)?;
            }
            let image = self.build(context, locked).await?;
            tree.install_modules(
                context,
                &apptainer,
                &overwrite_guard,
                (recipe, lock, &image),
                &modules,
            )
            .await?;
            let names: Vec<_> = modules.into_iter().map(|module| module.name).collect();
            context.terminal.status("Added", names.join(", "));
            Ok(names)
        };
        let modules = host.run_each(&entries, job, |_| true).await;
        Ok(ExportedModules {
            matrix,
            modules,
            modulefiles: tree.modulefiles(),
        })
    }

    /// Writes a Slurm batch script, and returns its path and the image that it runs. Unless `image`
    /// is given, a SIF is written beside the script.
    pub async fn slurm(
        &self,
        image: Option<&str>,
        job: &slurm::SlurmJobArgs,
    ) -> Result<(PathBuf, String)> {
        let recipe = self.load_recipe().await?;
        let out = self.output_file(&recipe, "sbatch")?;
        let sif =
            files::folder_of(&out).join(format!("{}.sif", short_name(recipe.name.reference())));
        let image_name = match image {
            Some(image) => image.to_owned(),
            None => std::path::absolute(&sif)
                .io_context("find", &sif)?
                .display()
                .to_string(),
        };
        let script = slurm::script(&recipe, &image_name, job);
        self.overwrite_guard()
            .check_replaceable_with(&out, &script)?;
        if image.is_none() {
            self.write_sif(&recipe, &sif).await?;
        }
        // `write_signed` adds a checksum to the text, by which later edits are recognized.
        self.overwrite_guard().write_signed(&out, &script)?;
        // `true` makes the script executable.
        files::set_mode(&out, files::world_readable_mode(true)).io_context("write", &out)?;
        Ok((out, image_name))
    }

    fn overwrite_guard(&self) -> OverwriteGuard<'_> {
        OverwriteGuard {
            store: &self.session.context.store,
            force: self.force,
        }
    }

    async fn load_recipe(&self) -> Result<Recipe> {
        let mut recipe = self.session.file.single(self.session.load(&[]).await?)?;
        recipe.as_is = self.session.as_is;
        refuse_unexportable(&recipe, &self.session.context.terminal)?;
        Ok(recipe)
    }

    /// Returns the path to write, which must not be the recipe or its lock.
    fn output_file(&self, recipe: &Recipe, extension: &str) -> Result<PathBuf> {
        let out = output_file(
            self.out,
            &format!("{}.{extension}", short_name(recipe.name.reference())),
        );
        let recipe_path = &self.session.file.path;
        let inputs = [recipe_path.clone(), Lock::path_for(recipe_path)];
        if let Ok(existing) = out.canonicalize()
            && inputs
                .iter()
                .any(|input| input.canonicalize().is_ok_and(|input| input == existing))
        {
            return Err(Error::input(
                format!("{} is the recipe or its lock", out.display()),
                "choose another --out",
            ));
        }
        Ok(out)
    }

    async fn build(&self, context: &Context, locked: &LockedRecipe) -> Result<DockerImage> {
        let image = self.session.named_build(locked)?.run(context).await?.image;
        export::refuse_credentials_in_image(&image)?;
        Ok(image)
    }

    async fn lock_and_build(&self, recipe: &Recipe) -> Result<(LockedRecipe, DockerImage)> {
        let context = &self.session.context;
        // Docker is contacted first, because locking and fetching are wasted without it.
        context.engine().await?;
        let locked = self.session.ensure_lock(recipe).await?;
        let image = self.build(context, &locked).await?;
        Ok((locked, image))
    }

    async fn write_sif(&self, recipe: &Recipe, out: &Path) -> Result<()> {
        self.overwrite_guard().check_replaceable(out)?;
        let apptainer = Apptainer::find().await?;
        let (_, image) = self.lock_and_build(recipe).await?;
        apptainer
            .convert(&self.session.context, &image, out)
            .await?;
        self.overwrite_guard().record(out)
    }
}

/// Returns a `devcontainer.json` for the published `image`, or else for the recipe's own.
pub fn devcontainer(
    file: &RecipeFile,
    image: Option<&ImageRef>,
    terminal: &Terminal,
) -> Result<String> {
    let recipe = file.load_single()?;
    refuse_unexportable(&recipe, terminal)?;
    containers::devcontainer(&exported_container(file, &recipe, image)?)
}

/// Returns a `compose.yaml` for the published `image`, or else for every entry's own image.
pub fn compose(file: &RecipeFile, image: Option<&ImageRef>, terminal: &Terminal) -> Result<String> {
    if let Some(image) = image {
        let recipe = file.load_single()?;
        export::refuse_credentials(&recipe)?;
        return Ok(containers::compose(
            &[exported_container(file, &recipe, Some(image))?],
            ImageAvailability::Published,
        ));
    }
    let matrix = load_exportable_matrix(file, terminal)?;
    let images: Vec<_> = matrix
        .possible_recipes()
        .into_iter()
        .map(|recipe| exported_container(file, recipe, None))
        .collect::<Result<_>>()?;
    Ok(containers::compose(&images, ImageAvailability::Local))
}

/// Describes the container of a recipe's `run` key. The exported file gives it the same access as
/// `cudabox run` does, so it needs the same `--trust`.
fn exported_container<'a>(
    file: &RecipeFile,
    recipe: &'a Recipe,
    image: Option<&'a ImageRef>,
) -> Result<ExportedContainer<'a>> {
    let (settings, _) = file.work_settings_of(recipe)?.allowed_settings(None)?;
    export::refuse_credentials_in_variables(&settings.env)?;
    Ok(ExportedContainer {
        image: image.unwrap_or(recipe.name.reference()),
        has_workdir: recipe.image.workdir.is_some(),
        settings,
        recipe_folder: files::folder_of(&file.path).to_owned(),
    })
}

/// Returns the GitHub Actions workflows, and warns about what would make them fail.
pub async fn github_workflow(
    file: &RecipeFile,
    workflow: &github::GithubWorkflowArgs,
    terminal: &Terminal,
) -> Result<github::GithubWorkflows> {
    let matrix = load_exportable_matrix(file, terminal)?;
    recipe::refuse_credentials_in_overrides(&file.overrides)?;
    workflow.refuse_credentials()?;

    // A lock that is only in this machine's cache is of no use to the workflow.
    let locks = if file.overrides.is_empty() {
        file.locks()?
    } else {
        &RecipeLocks::beside(&file.path, &file.overrides)?
    };
    if !are_all_locked(locks, &matrix).await {
        let message = "the workflow builds from a lock, and there is none that fits";
        let flags = if file.overrides.is_empty() {
            ""
        } else {
            " with the same `--set`"
        };
        let fix = format!("run `cudabox lock`{flags}, and commit what it writes");
        terminal.emit(Finding::warning(Cause::NotLocked, message).with_fix(fix));
    }
    if workflow.to.is_some() && workflow.runs_on.is_empty() && !workflow.allow_untested {
        let warning = Finding::warning(
            Cause::NoGpu,
            "GitHub's runners have no GPU, so `publish` will refuse",
        );
        terminal.emit(
            warning.with_fix("name GPU runners with `--runs-on`, or pass `--allow-untested`"),
        );
    }
    let path = github::path_in_checkout(&file.path)?;
    Ok(github::workflows(
        &matrix.possible_recipes(),
        &path,
        &file.overrides,
        workflow,
    ))
}

/// Writes the workflow that builds to `out`, and the upkeep workflow beside it. Returns their paths.
pub fn write_github_workflows(
    out: &Path,
    workflows: &github::GithubWorkflows,
    force: bool,
    terminal: &Terminal,
) -> Result<(PathBuf, Option<PathBuf>)> {
    let path = output_file(out, "cudabox.yml");
    let mut upkeep_name = path.file_stem().unwrap_or_default().to_owned();
    upkeep_name.push("-upkeep.yml");
    let upkeep = (workflows.upkeep.as_ref()).map(|text| (path.with_file_name(upkeep_name), text));

    // `true` selects offline mode. Only the cache is needed, for its record of written files.
    let context = Context::new(terminal, true)?;
    let guard = OverwriteGuard {
        store: &context.store,
        force,
    };
    // Neither file is written unless both may be.
    guard.check_replaceable_with(&path, &workflows.build)?;
    if let Some((path, text)) = &upkeep {
        guard.write_signed(path, text)?;
    }
    guard.write_signed(&path, &workflows.build)?;
    Ok((path, upkeep.map(|(path, _)| path)))
}

/// Writes a text to the file `out`, or as `name` in the folder `out`, and returns the file's path.
pub fn write_text(
    out: &Path,
    name: &str,
    text: &str,
    force: bool,
    terminal: &Terminal,
) -> Result<PathBuf> {
    let path = output_file(out, name);
    // `true` selects offline mode. Only the cache is needed, for its record of written files.
    let context = Context::new(terminal, true)?;
    OverwriteGuard {
        store: &context.store,
        force,
    }
    .write_signed(&path, text)?;
    Ok(path)
}

async fn are_all_locked(locks: &RecipeLocks, matrix: &Matrix) -> bool {
    for recipe in matrix.possible_recipes() {
        // `previous` returns the recipe's stored lock, which may be out of date.
        let Some(lock) = locks.previous(recipe) else {
            return false;
        };
        if resolve::check_up_to_date(lock, recipe)
            .await
            .ok_or_log("use the lock")
            .is_none()
        {
            return false;
        }
    }
    true
}

fn load_exportable_matrix(file: &RecipeFile, terminal: &Terminal) -> Result<Matrix> {
    let matrix = Matrix::new(file.load_all()?, terminal);
    refuse_unexportable_matrix(&matrix, terminal)?;
    if matrix.possible_recipes().is_empty() {
        return Err(matrix::no_possible_entry());
    }
    Ok(matrix)
}

fn refuse_unexportable_matrix(matrix: &Matrix, terminal: &Terminal) -> Result<()> {
    matrix.refuse_impossible_unless_matrix(terminal)?;
    matrix
        .possible_recipes()
        .into_iter()
        .try_for_each(export::refuse_credentials)
}

/// Refuses a recipe that is impossible or that contains a credential.
fn refuse_unexportable(recipe: &Recipe, terminal: &Terminal) -> Result<()> {
    matrix::refuse_impossible(recipe, terminal)?;
    export::refuse_credentials(recipe)
}
