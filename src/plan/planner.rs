//! Makes the [`ImagePlan`] of a recipe and of its stages.
//!
//! A plan describes an image as data: its layers, steps and settings. The stack is the set of
//! versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks. A lock records the exact
//! versions and hashes of everything that a recipe installs. A stage is a helper image that the
//! main image copies files from. The compiler stage is the stage that builds Python packages from
//! source. An extension is such a package. A series is a major.minor version, such as 12.9.

use std::collections::BTreeMap;
use std::path::Path;

use super::layers::{
    self, Asset, BASE_LAYER, DuplicateLibraries, LayerSpec, SECURITY_LAYER, VENV_LAYER,
};
use super::lock::{CONDA_LAYER, Lock};
use super::public_sources::public_sources;
use super::{
    Bootstrap, CondaEnvironment, ImagePlan, Layer, LocalFiles, PlannedStep, extensions,
    package_files, steps, venv_layers,
};
use crate::check::{self, Stack};
use crate::model::{Error, Ident, ImageRef, Result, join_words};
use crate::recipe::{AptSource, Base, EXTENSIONS_STAGE, Recipe};

/// Plans a recipe's image. `copy` steps leave out `output_folder`, which the command is writing to.
pub fn plan_image(
    recipe: &Recipe,
    stack: &Stack,
    lock: Option<&Lock>,
    output_folder: Option<&Path>,
) -> Result<ImagePlan> {
    let specs = layers::layer_specs(recipe, stack);
    let mut layers: Vec<_> = match lock {
        Some(lock) => {
            check_layers_match(lock, &specs, recipe)?;
            specs
                .into_iter()
                .flat_map(|spec| locked_layers(spec, lock, stack))
                .collect()
        }
        None => specs
            .into_iter()
            .flat_map(|spec| unlocked_layers(spec, stack))
            .collect(),
    };
    venv_layers::link_cudnn_with_other_libraries(&mut layers);

    if let Some(conda) = &recipe.conda
        && let Some(layer) = layers.iter_mut().find(|it| it.spec.name == CONDA_LAYER)
    {
        layer.conda = Some(match lock {
            Some(lock) => CondaEnvironment::locked(lock)?,
            None => CondaEnvironment::unlocked(conda, recipe, stack),
        });
    }

    let headline = match lock {
        Some(lock) => lock.headline(),
        None => {
            let series = stack
                .toolkits
                .iter()
                .map(|toolkit| toolkit.version.series());
            format!("CUDA {}", join_words(series, "and"))
        }
    };
    let base = lock.and_then(|lock| lock.base.clone());
    let base_image = match &base {
        Some(base) => base.image.clone(),
        None => recipe
            .base_image()
            .unwrap_or_else(|| ImageRef::new_unchecked(recipe.os.official_image())),
    };
    let default_python = &recipe.os.python_default;
    let locked_python = lock.and_then(|lock| lock.stack.python.as_ref());

    let (mut local_packages, extensions): (Vec<_>, _) =
        extensions::plan_extensions(recipe, stack, lock)?
            .into_iter()
            .partition(|extension| extension.spec.folder().is_some());
    for package in &mut local_packages {
        package.files = Some(package_files(
            recipe,
            &package.spec,
            output_folder,
            &mut |_| true,
        )?);
    }

    Ok(ImagePlan {
        headline,
        created: lock.map(|lock| lock.date).unwrap_or_default(),
        labels: lock
            .map(|lock| labels(recipe, stack, lock))
            .unwrap_or_default(),
        python: stack
            .python
            .as_ref()
            .map_or(default_python, |python| &python.version)
            .series(),
        python_dir: layers::python_dir(recipe, stack),
        platform: recipe.platform(locked_python.unwrap_or(default_python)),
        keeps_static: recipe.cuda.keep_static,
        os: recipe.os,
        arch: recipe.arch,
        base_image,
        base,
        bootstrap: lock.and_then(|lock| bootstrap(recipe, lock)),
        is_locked: lock.is_some(),
        nvidia_key: lock.and_then(|lock| lock.nvidia_key.clone()),
        apt_sources: apt_sources_with_keys(recipe, lock)?,
        layers,
        python_first: lock.and_then(|lock| lock.python_first.clone()),
        extensions,
        patches: lock
            .filter(|lock| !lock.patches.is_empty())
            .map(|lock| Layer {
                spec: layers::security_layer(),
                debs: lock.patches.clone(),
                ..Layer::default()
            }),
        debs_date: lock
            .map(|lock| lock.debs_date.unwrap_or(lock.date))
            .unwrap_or_default(),
        group_wheels: Vec::new(),
        local_packages,
        runtime_env: layers::runtime_variables(recipe, stack),
        recipe_env: recipe.env.clone(),
        steps: steps::plan_steps(recipe, lock, output_folder)?,
        image: recipe.image.clone(),
        records: records(recipe, lock),
    })
}

/// Plans the stages that the image needs, directly or indirectly. Each comes after the stages that
/// it needs.
pub fn plan_stages(
    recipe: &Recipe,
    lock: Option<&Lock>,
    output_folder: Option<&Path>,
) -> Result<Vec<(Ident, ImagePlan)>> {
    let plan_stage = |(name, stage): (&Ident, Recipe)| {
        let lock = lock.map(|lock| lock.stage(name)).transpose()?;
        let verdict = lock.map_or_else(|| check::check(&stage), |lock| lock.verdict(&stage));
        Ok((
            name.clone(),
            plan_image(&stage, &verdict.stack, lock, output_folder)?,
        ))
    };

    // With a lock, an item with `wheels` is either prebuilt or among the lock's sdists.
    let mut extensions = recipe
        .self_and_stages()
        .flat_map(|recipe| &recipe.extensions)
        .filter(|extension| lock.is_none() || extension.wheels.is_none());
    // These source distributions are built only because their index has no wheel.
    let mut sdists = lock
        .into_iter()
        .flat_map(Lock::with_stages)
        .flat_map(Lock::implicit_sdists);
    let needs_compiler_stage = extensions.any(|extension| extension.is_built_in_separate_stage)
        || sdists.any(|sdist| sdist.in_stage);

    let compiler_stage_name = Ident::new_unchecked(EXTENSIONS_STAGE);
    let mut stages = Vec::new();
    if needs_compiler_stage {
        let compiler = match lock {
            Some(lock) => lock.compiler_stage(recipe),
            None => recipe.stage(EXTENSIONS_STAGE),
        };
        stages.extend(compiler.map(|stage| (&compiler_stage_name, stage)));
    }
    stages.extend(
        recipe
            .stage_recipes()
            .filter(|(name, _)| recipe.needs_stage(name)),
    );
    stages.into_iter().map(plan_stage).collect()
}

/// Returns all the local files that go into the recipe's image.
pub fn copied_files(recipe: &Recipe) -> Result<Vec<LocalFiles>> {
    let mut copies = files_of_steps(recipe)?;
    for package in recipe.local_packages() {
        copies.push(package_files(recipe, package, None, &mut |_| true)?);
    }
    Ok(copies)
}

/// Returns the local files of the `copy` steps in the recipe and in the stages that it needs.
pub fn files_of_steps(recipe: &Recipe) -> Result<Vec<LocalFiles>> {
    let stages = recipe
        .stages
        .iter()
        .filter(|stage| recipe.needs_stage(&stage.name))
        .map(|stage| &stage.recipe);
    let mut copies = Vec::new();
    for recipe in stages.chain([recipe]) {
        for step in steps::plan_steps(recipe, None, None)? {
            if let PlannedStep::Copy { from, .. } = step {
                copies.push(from);
            }
        }
    }
    Ok(copies)
}

/// Returns the packages and apt sources of the base system, if cudabox assembles it from debs
/// instead of pulling an image.
fn bootstrap(recipe: &Recipe, lock: &Lock) -> Option<Bootstrap> {
    if recipe.base != Base::Bootstrap {
        return None;
    }
    Some(Bootstrap {
        debs: lock
            .debs
            .iter()
            .filter(|deb| deb.layer == BASE_LAYER)
            .cloned()
            .collect(),
        sources_list: text_file(
            "/etc/apt/sources.list",
            public_sources(recipe.os, recipe.arch, lock.date),
        ),
    })
}

fn apt_sources_with_keys(
    recipe: &Recipe,
    lock: Option<&Lock>,
) -> Result<Vec<(AptSource, Option<String>)>> {
    let mut sources = Vec::new();
    for source in &recipe.apt_sources {
        let key = lock.map(|lock| {
            lock.apt_keys
                .get(&source.name)
                .cloned()
                .ok_or_else(|| Lock::missing_entry_error("an apt source's key"))
        });
        sources.push((source.clone(), key.transpose()?));
    }
    Ok(sources)
}

/// Returns the copies of the recipe and its lock that the image stores.
fn records(recipe: &Recipe, lock: Option<&Lock>) -> Vec<Asset> {
    let mut records = vec![text_file(
        "/usr/share/cudabox/recipe.yaml",
        recipe.recorded_yaml(),
    )];
    if let Some(lock) = lock {
        // The compiler stage is the only stage that affects the image's own packages.
        let mut lock = lock.without_work();
        lock.stages
            .retain(|name, _| name.as_str() == EXTENSIONS_STAGE);
        records.push(text_file(
            "/usr/share/cudabox/recipe.yaml.lock",
            lock.to_text(),
        ));
    }
    records
}

fn text_file(path: &str, content: String) -> Asset {
    Asset {
        path: path.into(),
        content,
        executable: false,
    }
}

/// Returns the image's OCI labels. They leave out the recipe's name, which may be just a file name.
fn labels(recipe: &Recipe, stack: &Stack, lock: &Lock) -> BTreeMap<String, String> {
    let cuda = &stack.toolkit().version;
    let base = lock.base.as_ref().map(|base| &base.image);
    let labels = [
        (
            "title",
            Some(format!(
                "CUDA {cuda} ({}) on {}",
                recipe.cuda.profile, recipe.os
            )),
        ),
        ("description", Some(lock.headline())),
        ("version", Some(cuda.to_string())),
        ("created", Some(lock.date.to_string())),
        (
            "base.name",
            base.map(|image| format!("{}:{}", image.repository(), image.tag())),
        ),
        (
            "base.digest",
            base.and_then(ImageRef::digest).map(String::from),
        ),
    ];
    let labels = labels
        .into_iter()
        .filter_map(|(key, value)| Some((format!("org.opencontainers.image.{key}"), value?)));
    labels.chain(recipe.image.labels.clone()).collect()
}

/// Fails if the lock has a layer that the recipe lacks, or the reverse. A lock that was edited or
/// badly merged would otherwise build an incomplete image.
fn check_layers_match(lock: &Lock, specs: &[LayerSpec], recipe: &Recipe) -> Result<()> {
    let mismatch = |layer: &str| {
        Err(Error::input(
            format!("the lock's layer `{layer}` does not match its recipe"),
            "run `cudabox lock`",
        ))
    };

    if lock.debs.iter().any(|deb| deb.layer == SECURITY_LAYER) {
        return mismatch(SECURITY_LAYER);
    }
    for layer in lock.artifacts().filter_map(|artifact| artifact.layer) {
        if ![BASE_LAYER, SECURITY_LAYER].contains(&layer)
            && !specs.iter().any(|spec| spec.name == layer)
        {
            return mismatch(layer);
        }
    }

    // The base image, conda or the packages built from source may supply everything, so that no
    // wheel is locked for the Python environment.
    let venv_may_be_empty = recipe.python_from_base
        || recipe.conda.is_some()
        || !lock.extensions.is_empty()
        || !recipe.extensions.is_empty()
        || !lock.folders.is_empty();
    for spec in specs {
        let needs_wheels = spec.wheels.is_some() && !(spec.name == VENV_LAYER && venv_may_be_empty);
        let lacks_wheels =
            needs_wheels && !lock.wheels.iter().any(|wheel| wheel.layer == spec.name);
        let lacks_files =
            spec.files.is_some() && !lock.files.iter().any(|file| file.layer == spec.name);
        if lacks_wheels || lacks_files {
            return mismatch(&spec.name);
        }
    }

    let needs_base_image = recipe.base != Base::Bootstrap;
    if needs_base_image != lock.base.is_some() {
        return mismatch(BASE_LAYER);
    }
    Ok(())
}

fn unlocked_layers(spec: LayerSpec, stack: &Stack) -> Vec<Layer> {
    let has_frameworks = spec.name == VENV_LAYER && !stack.frameworks.is_empty();
    let mut layers = vec![Layer {
        spec,
        duplicate_libraries: has_frameworks.then(|| DuplicateLibraries::of(stack)),
        ..Layer::default()
    }];
    if has_frameworks {
        layers.push(Layer {
            spec: layers::wheel_libraries_layer(),
            ..Layer::default()
        });
    }
    layers
}

/// Pairs a specification with its locked packages. The Python environment becomes several layers.
fn locked_layers(spec: LayerSpec, lock: &Lock, stack: &Stack) -> Vec<Layer> {
    let layer = Layer {
        debs: lock
            .debs
            .iter()
            .filter(|deb| deb.layer == spec.name)
            .cloned()
            .collect(),
        wheels: lock
            .wheels
            .iter()
            .filter(|wheel| wheel.layer == spec.name)
            .cloned()
            .collect(),
        files: lock
            .files
            .iter()
            .filter(|file| file.layer == spec.name)
            .cloned()
            .collect(),
        conda: None,
        duplicate_libraries: None,
        spec,
    };
    if layer.spec.name == VENV_LAYER {
        venv_layers::split(&layer, stack)
    } else {
        vec![layer]
    }
}
