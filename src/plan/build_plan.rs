//! Defines everything that `cudabox build` reads: the plans of an image, of its stages and of the
//! wheels that are compiled for its extensions.
//!
//! A plan describes an image as data: its layers, steps and settings. A stage is a helper image
//! that the main image copies files from. An extension is a Python package that is built from
//! source, such as a PyTorch CUDA extension. A lock records the exact versions and hashes of
//! everything that a recipe installs.

use std::collections::BTreeMap;
use std::sync::Arc;

use pep508_rs::PackageName;

use super::extensions::plan_extensions;
use super::wheel_key::wheel_key;
use super::{ImagePlan, LockedRecipe, PlannedExtension, package_files};
use crate::formats::wheel::{Platform, Toolchain};
use crate::model::{CacheKey, Ident, Result};
use crate::recipe::EXTENSIONS_STAGE;

/// The path in the container at which the folder of each local package is mounted.
pub type PackageMounts = BTreeMap<PackageName, String>;

/// The plan of one `cudabox build`. It is made before anything is built, so that a missing file is
/// reported at once and not after an hour of compiling.
pub struct BuildPlan {
    /// The name of the matrix entry, for messages. A matrix is a recipe file that expands into
    /// several recipes, called entries.
    pub entry: Option<String>,
    /// The stages that the image copies from. Each comes after the stages that it needs.
    pub stages: Vec<(Ident, ImageBuild)>,
    pub image: ImageBuild,
}

/// One image, and the wheels that must be compiled before it is built.
pub struct ImageBuild {
    pub plan: ImagePlan,
    pub compilations: Vec<Compilation>,
}

/// The inputs for compiling one extension into a wheel.
pub struct Compilation {
    pub extension: PlannedExtension,
    /// The cache key of the resulting wheel.
    pub key: CacheKey,
    /// The platform for which its source and build tools are downloaded.
    pub platform: Platform,
    /// The image in which it is compiled. That image has packages, but no steps.
    pub compiler: Arc<ImagePlan>,
}

impl BuildPlan {
    pub fn new(locked: &LockedRecipe) -> Result<Self> {
        // `None`: a build has no output folder that `copy` steps must leave out.
        Self::with_image(locked, locked.plan(None)?)
    }

    /// Plans the image for `run`, `shell` and `task`. It also has the dependency groups, and imports
    /// the local packages from `mounts`.
    pub fn for_work(locked: &LockedRecipe, mounts: &PackageMounts) -> Result<Self> {
        let mut plan = locked.plan(None)?;
        add_groups(&mut plan, locked)?;
        for package in &mut plan.local_packages {
            package.mount = mounts.get(&package.spec.name).cloned();
        }
        Self::with_image(locked, plan)
    }

    fn with_image(locked: &LockedRecipe, plan: ImagePlan) -> Result<Self> {
        let LockedRecipe { recipe, lock, .. } = locked;
        let compiler_stage_name = Ident::new_unchecked(EXTENSIONS_STAGE);
        let compiler = lock
            .compiler_stage(recipe)
            .map(|stage| locked.stage(&compiler_stage_name, stage))
            .transpose()?;
        let image = ImageBuild::new(locked, plan, compiler.as_ref())?;
        let mut stages = Vec::new();
        for (name, stage) in recipe
            .stage_recipes()
            .filter(|(name, _)| recipe.needs_stage(name))
        {
            let stage = locked.stage(name, stage)?;
            stages.push((
                name.clone(),
                ImageBuild::new(&stage, stage.plan(None)?, compiler.as_ref())?,
            ));
        }
        Ok(Self {
            entry: recipe.entry_name().map(String::from),
            stages,
            image,
        })
    }

    /// Returns the stages, followed by the image itself.
    pub fn images(&self) -> impl Iterator<Item = &ImageBuild> {
        self.stages
            .iter()
            .map(|(_, stage)| stage)
            .chain([&self.image])
    }
}

impl ImageBuild {
    fn new(
        locked: &LockedRecipe,
        plan: ImagePlan,
        compiler_stage: Option<&LockedRecipe>,
    ) -> Result<Self> {
        // The plans of the images that compile wheels, by whether the image is the separate
        // compiler stage (`true`) or this image itself (`false`).
        let mut compiler_plans = BTreeMap::new();
        let mut compilations = Vec::new();
        for extension in plan.extensions.iter().chain(&plan.local_packages) {
            let stage = if extension.spec.is_built_in_separate_stage {
                compiler_stage
            } else {
                None
            };
            let compiler = stage.unwrap_or(locked);
            let compiler_plan = match compiler_plans.get(&stage.is_some()) {
                Some(compiler_plan) => Arc::clone(compiler_plan),
                None => Arc::new(packages_only(compiler)?),
            };
            compiler_plans.insert(stage.is_some(), Arc::clone(&compiler_plan));
            compilations.push(Compilation {
                extension: extension.clone(),
                key: wheel_key(extension, compiler),
                platform: compiler.recipe.platform(&plan.python),
                compiler: compiler_plan,
            });
        }
        Ok(Self { plan, compilations })
    }
}

/// Adds the packages that the lock has for the dependency groups.
fn add_groups(plan: &mut ImagePlan, locked: &LockedRecipe) -> Result<()> {
    let LockedRecipe { recipe, lock, .. } = locked;
    let (Some(work_recipe), Some(work)) = (&recipe.work, &lock.work) else {
        return Ok(());
    };
    plan.group_wheels = work.wheels.clone();
    let mut merged = lock.clone();
    merged.extensions.extend(work.extensions.iter().cloned());
    merged.folders.extend(work.folders.iter().cloned());
    for mut extension in plan_extensions(work_recipe, locked.stack(), Some(&merged))? {
        if lock.source_package(&extension.spec.name).is_some() {
            continue;
        }
        // The groups add no compiler, so they use the image's compiler stage if it has one.
        let toolchain = extension
            .expect_locked()
            .needs
            .unwrap_or(extension.spec.toolchain());
        extension.spec.is_built_in_separate_stage = toolchain > Toolchain::Python;
        extension.is_for_groups = true;
        if extension.spec.folder().is_some() {
            extension.files = Some(package_files(recipe, &extension.spec, None, &mut |_| true)?);
            plan.local_packages.push(extension);
        } else {
            plan.extensions.push(extension);
        }
    }
    Ok(())
}

/// Plans a recipe's image without its steps, variables and run settings.
fn packages_only(locked: &LockedRecipe) -> Result<ImagePlan> {
    let mut recipe = locked.recipe.clone();
    recipe.steps.clear();
    recipe.env.clear();
    recipe
        .extensions
        .retain(|extension| extension.folder().is_none());
    let plan = super::plan_image(&recipe, locked.stack(), Some(&locked.lock), None)?;
    Ok(ImagePlan {
        steps: Vec::new(),
        image: Default::default(),
        ..plan
    })
}
