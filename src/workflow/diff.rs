//! Describes two setups and compares them, as `cudabox diff` does.
//!
//! A setup is a recipe (the YAML file that describes an image), a lock file, a report about a
//! machine, an image, or this machine. A capture is the text report of a system's CUDA setup that
//! cudabox's capture script prints.

use super::capture;
use super::pull::pull_if_missing;
use super::setup::{Setup, SetupContents};
use super::stored_recipe::{self, RemoteImage};
use crate::doctor::capture::Capture;
use crate::doctor::diff::{self, Comparison, SetupDescription};
use crate::doctor::observe;
use crate::formats::installed::{DPKG_STATUS, InstalledPackages};
use crate::formats::tar_entries;
use crate::host::docker::ImageId;
use crate::host::{Context, Terminal};
use crate::import::EmbeddedRecipe;
use crate::model::conda::CONDA_PREFIX;
use crate::model::{Cause, Error, Finding, ImageRef, LogError, Result};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;
use crate::{build, plan, resolve};

pub async fn compare(
    left: &Setup,
    right: &Setup,
    is_trusted: bool,
    terminal: &Terminal,
) -> Result<Comparison> {
    Setup::prepare_pair(left, right, is_trusted)?;
    // `false` is `offline`: the network may be used.
    let context = Context::new(terminal, false)?;
    let comparison = diff::compare(
        &describe(&context, left).await?,
        &describe(&context, right).await?,
    );
    // `agreed` is the number of values that are the same in both setups.
    if comparison.agreed == 0 && comparison.differences.is_empty() {
        let message =
            format!("{left} and {right} describe different things, so nothing can be compared");
        return Err(Error::input(
            message,
            "ask for the output of `cudabox capture`",
        ));
    }
    Ok(comparison)
}

async fn describe(context: &Context, setup: &Setup) -> Result<SetupDescription> {
    if let Setup::Image(reference) = setup {
        return describe_image(context, reference).await;
    }
    let description = match setup.read(context).await? {
        SetupContents::Recipe(recipe, lock) => {
            describe_recipe(&context.terminal, setup, &recipe, lock.as_ref()).await
        }
        SetupContents::Lock(lock) => SetupDescription::from_lock(&lock, None),
        SetupContents::Text(text) => match Capture::find(&text)? {
            Some(capture) => {
                SetupDescription::from_report(&capture.to_setup(&text), capture.is_complete())
            }
            None => SetupDescription::from_report(&observe::read(&text), false),
        },
    };
    if description.is_empty() {
        return Err(Error::input(
            format!("{setup} states no version, package or variable"),
            "ask for the output of `cudabox capture`, or of `nvidia-smi`, `nvcc -V` and `pip list`",
        ));
    }
    Ok(description)
}

async fn describe_recipe(
    terminal: &Terminal,
    setup: &Setup,
    recipe: &Recipe,
    lock: Option<&Lock>,
) -> SetupDescription {
    // A recipe that came without the files that it copies can still be compared in everything else.
    let copied_files_hash = plan::copied_files(recipe)
        .and_then(build::hash_of_copies)
        .ok_or_log("hash the copied files");
    let mut description = match lock {
        Some(lock)
            if resolve::check_up_to_date(lock, recipe)
                .await
                .ok_or_log("use the lock")
                .is_some() =>
        {
            SetupDescription::from_lock(lock, Some(recipe))
        }
        Some(_) => {
            let note =
                format!("the lock of {setup} is out of date, so only the recipe is compared");
            terminal.emit(Finding::note(Cause::LockStale, note).with_fix("run `cudabox lock`"));
            SetupDescription::from_recipe(recipe)
        }
        None => SetupDescription::from_recipe(recipe),
    };
    if let Some(hash) = copied_files_hash.flatten() {
        description.set_copied_files(hash);
    }
    description
}

/// Returns the paths of the records in the image's conda environment, which name its packages.
async fn conda_record_paths(context: &Context, image: &ImageId) -> Result<Vec<String>> {
    let list = |tar: &mut dyn std::io::Read| {
        let mut paths = Vec::new();
        let listed = tar_entries::for_each_entry(tar, |entry, _| {
            paths.push(String::from_utf8_lossy(&entry.path).into_owned());
            Ok(())
        });
        listed.log_error("list the image's conda packages");
        paths
    };
    let container = context.engine().await?.create_unstarted(image).await?;
    let folder = format!("{CONDA_PREFIX}/conda-meta");
    Ok(container
        .read_archive(&folder, list)
        .await?
        .unwrap_or_default())
}

/// Describes an image that Docker lacks, without pulling it. Returns `None` unless its registry has
/// it with a lock, and as cudabox built it.
async fn describe_unpulled(
    context: &Context,
    reference: &ImageRef,
) -> Result<Option<SetupDescription>> {
    let Some(RemoteImage { registry, image }) =
        stored_recipe::find_unpulled(context, reference).await?
    else {
        return Ok(None);
    };
    let Some(EmbeddedRecipe {
        recipe,
        lock: Some(lock),
    }) = stored_recipe::of_published(&registry, &image).await?
    else {
        return Ok(None);
    };
    let sbom = image.attachments(&registry).await?.packages().await?;
    if sbom.is_none() {
        let message = format!("{reference} has no SBOM, so only its locked packages are compared");
        let fix = format!("run `docker pull {reference}` to compare them all");
        context
            .terminal
            .emit(Finding::note(Cause::NotLocked, message).with_fix(fix));
    }
    let config = image_config(
        image.config.rootfs.diff_ids,
        image.config.settings.unwrap_or_default(),
    );
    Ok(Some(SetupDescription::from_published(
        &recipe,
        &lock,
        &config,
        sbom.as_ref(),
    )))
}

fn image_config(layers: Vec<String>, settings: bollard::models::ImageConfig) -> diff::ImageConfig {
    diff::ImageConfig {
        layers,
        env: settings.env.unwrap_or_default(),
        entrypoint: settings.entrypoint.unwrap_or_default(),
        cmd: settings.cmd.unwrap_or_default(),
        user: settings.user,
        workdir: settings.working_dir,
    }
}

async fn describe_image(context: &Context, reference: &ImageRef) -> Result<SetupDescription> {
    if let Some(description) = describe_unpulled(context, reference).await? {
        return Ok(description);
    }
    let id = pull_if_missing(context, reference).await?;
    let engine = context.engine().await?;
    let [recipe_path, _] = EmbeddedRecipe::PATHS;
    let paths = [&format!("/{DPKG_STATUS}"), recipe_path];
    let (image, text, files, conda_records) = tokio::try_join!(
        engine.require_image(reference),
        capture::of_image(context, &id),
        engine.read_files(&id, &paths),
        conda_record_paths(context, &id),
    )?;
    let dpkg_status = files[0].as_deref();
    let recipe_text = files[1].as_deref();

    let mut installed = InstalledPackages::default();
    installed.add_file(DPKG_STATUS, dpkg_status.unwrap_or_default());
    for path in conda_records {
        installed.add_file(&path, "");
    }
    // If this version of cudabox cannot read the image's recipe, everything else is still compared.
    let recipe = recipe_text
        .and_then(|text| Recipe::from_text(recipe_path, text).ok_or_log("read the image's recipe"));
    let observed = Capture::find(&text)?
        .map(|capture| capture.to_setup(&text))
        .unwrap_or_default();
    let config = image_config(image.layers, image.config);
    Ok(SetupDescription::from_image(
        &observed,
        &config,
        &installed,
        recipe.as_ref(),
    ))
}
