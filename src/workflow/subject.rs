//! Finds the image that `verify`, `run` and `shell` work on.
//!
//! Their argument, the subject, is an image or a recipe. A recipe's image is built first if it is
//! stale.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. An entry is
//! possible if it breaks no compatibility rule. A recipe's history records its past builds, with
//! hashes of the sources that each was built from.

use std::path::{Path, PathBuf};

use super::docker_hosts::DockerHosts;
use super::file_or_image::is_file_argument;
use super::history::{History, SourceHashes, Staleness};
use super::matrix::Matrix;
use super::pull::{pull, pull_if_missing};
use super::recipe_file::RecipeFile;
use super::session::BuildSession;
use super::verification::{GpuOptions, Verification, Verifier};
use super::work_image::ProjectMounts;
use crate::host::Context;
use crate::host::docker::{DockerHost, DockerImage, ImageId, helper_tag};
use crate::model::{Cause, Error, Finding, ImageRef, IoContext, Result};
use crate::plan::LockedRecipe;
use crate::recipe::Recipe;

/// The image in which `run`, `shell` and `task` start a command, with what its container must get.
pub struct WorkImage {
    pub id: ImageId,
    /// The folder to mount at `/workspace`. The current folder is always inside it.
    pub workspace: PathBuf,
    /// Other folders of the project, each with the path at which the image expects it.
    pub mounts: Vec<(PathBuf, String)>,
    /// Variables that the container needs, as `NAME=VALUE`.
    pub env: Vec<String>,
}

/// Returns the image in which to run a command. With `no_build`, a recipe's last image is used
/// even if it is stale.
pub async fn image_to_run(session: &BuildSession, no_build: bool) -> Result<WorkImage> {
    let BuildSession { context, file, .. } = session;
    if let Some(reference) = named_image(file)? {
        return Ok(WorkImage {
            id: pull_if_missing(context, &reference).await?,
            workspace: std::env::current_dir().io_context("find", Path::new("."))?,
            mounts: Vec::new(),
            env: Vec::new(),
        });
    }
    let recipes = if no_build {
        file.load_all()?
    } else {
        session.load(&[]).await?
    };
    let mut recipe = with_remembered_as_is(session, file.single(recipes)?)?;
    let mounts = ProjectMounts::of(&recipe, &file.path)?;
    let mut history = file.history(&recipe)?;
    // Without groups or local packages, there is nothing to add to the recipe's own image.
    if recipe.work.is_some() || !mounts.packages.is_empty() {
        history = history.for_work(&mounts.packages);
        recipe.as_is |= history.was_built_as_is(&context.store, &recipe);
    }
    let image = if no_build {
        last_image(session, &recipe, &history).await?
    } else {
        current_image(session, &recipe, history).await?
    };

    let mut env = Vec::new();
    if !mounts.packages.is_empty() {
        // Python would otherwise write `__pycache__` into the user's folders.
        env.push("PYTHONDONTWRITEBYTECODE=1".into());
    }
    Ok(WorkImage {
        id: image.id,
        workspace: mounts.workspace,
        mounts: mounts.others,
        env,
    })
}

/// Returns the latest image in `history`, or else the latest that `cudabox build` made.
async fn last_image(
    session: &BuildSession,
    recipe: &Recipe,
    history: &History,
) -> Result<DockerImage> {
    let BuildSession { context, file, .. } = session;
    if let Some((_, image)) = history.latest(context).await? {
        return Ok(image);
    }
    let Some((_, image)) = file.history(recipe)?.latest(context).await? else {
        let message = format!(
            "Docker has no image that was built from {}",
            file.path.display()
        );
        return Err(Error::input(
            message,
            "drop `--no-build`, or run `cudabox build` with the same recipe",
        ));
    };
    let message =
        "the last image has no dependency groups, and has the project's code as it was then";
    context
        .terminal
        .emit(Finding::warning(Cause::NotCarried, message).with_fix("drop `--no-build`"));
    Ok(image)
}

/// Returns an up-to-date image from `history`, which is built first if there is none.
async fn current_image(
    session: &BuildSession,
    recipe: &Recipe,
    history: History,
) -> Result<DockerImage> {
    let context = &session.context;
    // Docker is contacted first, because locking is wasted without it.
    context.engine().await?;
    let locked = session.ensure_lock(recipe).await?;
    let sources = history.sources(context, &locked).await?;
    if let Some((_, image)) = history
        .matching(context, &sources, Staleness::TrackedChange)
        .await?
    {
        return Ok(image);
    }
    Ok(rebuild(session, context, &locked, history, Some(sources))
        .await?
        .1)
}

/// The result of [`verify`].
pub enum VerifiedSubject<T> {
    Image(T),
    /// The recipe's matrix, and a result for each possible entry.
    Recipe(Matrix, Vec<Result<T>>),
}

/// Verifies the named image, or the image of each entry of the named recipe. `report` is called as
/// soon as an image has been verified.
pub async fn verify<T>(
    session: &BuildSession,
    hosts: &[DockerHost],
    gpu: GpuOptions,
    report: impl Fn(&Context, Verification) -> T,
) -> Result<VerifiedSubject<T>> {
    let context = &session.context;
    let named_reference = named_image(&session.file)?;
    let recipes = if named_reference.is_some() {
        Vec::new()
    } else {
        session.load(hosts).await?
    };
    let verifier = Verifier::new(context, gpu).await?;
    let contexts: Vec<_> = match (
        DockerHosts::connect(context, hosts).await,
        verifier.gpu_host(),
    ) {
        (Ok(connected), gpu_host) => connected.contexts().chain(gpu_host).cloned().collect(),
        // A laptop needs no Docker of its own to verify an image elsewhere.
        (Err(error), Some(gpu_host)) if hosts.is_empty() => {
            tracing::debug!("only the GPU host is used: {error}");
            vec![gpu_host.clone()]
        }
        (Err(error), _) => return Err(error),
    };

    if let Some(reference) = named_reference {
        let pull_host = verifier.gpu_host().unwrap_or(&contexts[0]);
        let (context, image) = match find_image(&contexts, &reference).await? {
            Some(host_and_image) => host_and_image,
            None => (pull_host, pull(pull_host, &reference).await?),
        };
        let verification = verifier.verify(context, &reference, &image).await?;
        return Ok(VerifiedSubject::Image(report(context, verification)));
    }

    let recipes = recipes
        .into_iter()
        .map(|recipe| with_remembered_as_is(session, recipe));
    let matrix = Matrix::new(recipes.collect::<Result<_>>()?, &context.terminal);
    let first_host = DockerHosts::single(&contexts[0]);
    let entries = session.locker()?.lock_all(&first_host, &matrix).await?;
    let job = async |_: &Context, locked: &LockedRecipe| {
        let (context, name, image) = up_to_date_image(session, &contexts, locked).await?;
        let context = context.for_matrix_entry(locked.recipe.entry_name());
        let verification = verifier.verify(&context, &name, &image).await?;
        Ok(report(&context, verification))
    };
    Ok(VerifiedSubject::Recipe(
        matrix,
        first_host.run_each(&entries, job, |_| true).await,
    ))
}

/// Returns the image in the command's argument, or `None` if the argument is a recipe file.
pub(super) fn named_image(file: &RecipeFile) -> Result<Option<ImageRef>> {
    if is_file_argument(&file.path) {
        return Ok(None);
    }
    let reference: ImageRef = file.path.to_string_lossy().parse().map_err(|why| {
        Error::input(
            format!("{why}, and no such recipe file exists"),
            "name a recipe, or an image such as `cuda-base:13.0`",
        )
    })?;
    for (flag, verb, values) in [
        ("--set", "changes", &file.overrides),
        ("--only", "picks from", &file.entry_filters),
    ] {
        if !values.is_empty() {
            let message = format!("`{flag}` {verb} a recipe, and {reference} is an image");
            return Err(Error::input(message, format!("drop `{flag}`")));
        }
    }
    Ok(Some(reference))
}

/// Applies `--as-is`, which turns compatibility errors into warnings. A recipe that was built with
/// that flag keeps it until the recipe is edited.
fn with_remembered_as_is(session: &BuildSession, mut recipe: Recipe) -> Result<Recipe> {
    recipe.as_is = session.as_is
        || session
            .file
            .history(&recipe)?
            .was_built_as_is(&session.context.store, &recipe);
    Ok(recipe)
}

/// Returns the first of `contexts` whose Docker host has the image.
async fn find_image<'a>(
    contexts: &'a [Context],
    reference: &ImageRef,
) -> Result<Option<(&'a Context, DockerImage)>> {
    for context in contexts {
        if let Some(image) = context.engine().await?.inspect_image(reference).await? {
            return Ok(Some((context, image)));
        }
    }
    Ok(None)
}

/// Returns the first of `contexts` that has an up-to-date image of the recipe, with that image and
/// its name. If none has one, the image is built on the first.
async fn up_to_date_image<'a>(
    session: &BuildSession,
    contexts: &'a [Context],
    locked: &LockedRecipe,
) -> Result<(&'a Context, ImageRef, DockerImage)> {
    let history = session.file.history(&locked.recipe)?;
    let mut first_host_sources = None;
    for context in contexts {
        // The hashes include the ids of local base images, which differ from host to host.
        let sources = history.sources(context, locked).await?;
        if let Some((build, image)) = history
            .matching(context, &sources, Staleness::AnyChange)
            .await?
        {
            // The result is reported under this name, which another project may have reused since.
            let tagged = context.engine().await?.inspect_image(&build.tag).await?;
            if tagged.is_some_and(|tagged| tagged.id == image.id) {
                return Ok((context, build.tag, image));
            }
        }
        first_host_sources.get_or_insert(sources);
    }
    let first = &contexts[0];
    let (tag, image) = rebuild(
        session,
        &first.for_matrix_entry(locked.recipe.entry_name()),
        locked,
        history,
        first_host_sources,
    )
    .await?;
    Ok((first, tag, image))
}

/// Builds a recipe's image, and returns it with its name.
async fn rebuild(
    session: &BuildSession,
    context: &Context,
    locked: &LockedRecipe,
    history: History,
    sources: Option<SourceHashes>,
) -> Result<(ImageRef, DockerImage)> {
    let mut build = session.named_build(locked)?;
    build.sources = sources;
    // An image for work, or one that is built with `--set`, gets a name of its own, so that it does
    // not replace the image that Compose and `docker run` use.
    let repository = match history.work_mounts() {
        Some(_) => Some("cudabox-work"),
        None => (!session.file.overrides.is_empty()).then_some("cudabox-override"),
    };
    if let Some(repository) = repository {
        build.tag = helper_tag(repository, &format!("{}-{}", build.tag, history.short_id()));
        build.trust = None;
    }
    build.history = Some(history);
    let built = build.run(context).await?;
    Ok((build.tag, built.image))
}
