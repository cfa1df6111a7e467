//! Reads the recipe and the lock that cudabox stores in each image that it builds.
//!
//! An image that Docker has is read there. Any other is read in its registry, from which only the
//! small layer with these two files is downloaded.

use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::import::EmbeddedRecipe;
use crate::model::facts::Arch;
use crate::model::{Cause, Error, Finding, ImageRef, LogError, Result};
use crate::plan::lock::Lock;
use crate::publish::{ImageRepository, PublishedImage, RegistryClient};
use crate::recipe::Recipe;
use crate::{build, files};

/// The recipe and the lock of an image.
///
/// The recipe's stages are only names, and the lock has none of their packages. The exception is
/// the stage that compiles extensions. The recipe refers to no file on this machine.
pub struct StoredRecipe {
    pub recipe: Recipe,
    pub lock: Lock,
}

/// An image that Docker does not have, and the connection to its registry.
pub(super) struct RemoteImage {
    pub registry: RegistryClient,
    pub image: PublishedImage,
}

/// Returns the recipe and the lock of an image, without pulling it. Fails if it has none.
pub async fn read(context: &Context, reference: &ImageRef) -> Result<StoredRecipe> {
    let (embedded, is_built_by_cudabox) = match find_local(context, reference).await? {
        Some(image) => (
            of_local(context, &image).await?,
            build::is_built_by_cudabox(context, &image).await?,
        ),
        None => {
            let RemoteImage { registry, image } = find_remote(context, reference).await?;
            (
                of_published(&registry, &image).await?,
                image.is_built_by_cudabox(),
            )
        }
    };
    let Some(EmbeddedRecipe {
        recipe,
        lock: Some(lock),
    }) = embedded
    else {
        return Err(Error::input(
            format!("{reference} has no lock, since cudabox did not build it from one"),
            format!("run `cudabox import {reference}` and `cudabox lock`, and name that recipe"),
        ));
    };
    if !is_built_by_cudabox {
        let message = format!(
            "{reference} was built on top of an image of cudabox, and its lock does not cover \
             what was added"
        );
        let warning = Finding::warning(Cause::NotLocked, message);
        context.terminal.emit(warning);
    }
    Ok(StoredRecipe { recipe, lock })
}

/// Returns the image if Docker has it. A published image can be read with no Docker at all.
pub(super) async fn find_local(
    context: &Context,
    reference: &ImageRef,
) -> Result<Option<DockerImage>> {
    match context.engine().await {
        Ok(engine) => engine.inspect_image(reference).await,
        Err(error) if may_be_published(reference) => {
            tracing::debug!("only the registry is asked: {error}");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// A name such as `ubuntu` or `my-app` is local, or else one of Docker's official images.
pub(super) fn may_be_published(reference: &ImageRef) -> bool {
    reference.repository().contains('/')
}

/// Finds an image in its registry. From an index, it takes the image for this machine's
/// architecture, or else the first.
async fn find_remote(context: &Context, reference: &ImageRef) -> Result<RemoteImage> {
    let not_found = |reason: &str| {
        Error::input(
            format!("there is no file or local image called {reference}, and {reason}"),
            "check the name against `cudabox images` or `cudabox images REPOSITORY`",
        )
    };
    if !may_be_published(reference) {
        return Err(not_found("the name has no registry"));
    }
    if context.http.is_offline() {
        return Err(not_found("--offline forbids asking its registry"));
    }
    let repository = ImageRepository::of(reference)?;
    // The last two arguments are `plain_http` and `will_push`.
    let registry = RegistryClient::open(context, &repository, false, false).await?;
    let tag_or_digest = reference.digest().unwrap_or(reference.tag());
    let mut images = PublishedImage::find(&registry, tag_or_digest)
        .await?
        .unwrap_or_default();
    if images.is_empty() {
        return Err(not_found("the registry has no such image"));
    }

    let own_arch = Arch::of_this_machine().unwrap_or_default();
    let position = (images.iter())
        .position(|image| image.config.architecture == own_arch.to_string())
        .unwrap_or_default();
    let image = images.swap_remove(position);
    if let Some(other) = images.first() {
        let message = format!(
            "{reference} is for several architectures, and its {} image is used",
            image.config.architecture
        );
        let fix = format!(
            "for {}, name {repository}@{}",
            other.config.architecture, other.descriptor.digest
        );
        (context.terminal).emit(Finding::note(Cause::Guessed, message).with_fix(fix));
    }
    Ok(RemoteImage { registry, image })
}

/// Returns the image if Docker lacks it, and its registry has it as cudabox built it. The caller
/// pulls any other image, which also works where only the Docker daemon can reach the registry.
pub(super) async fn find_unpulled(
    context: &Context,
    reference: &ImageRef,
) -> Result<Option<RemoteImage>> {
    if find_local(context, reference).await?.is_some() {
        return Ok(None);
    }
    let remote = match find_remote(context, reference).await {
        Err(error) if context.engine().await.is_err() => return Err(error),
        remote => remote.ok_or_log("read the image in its registry"),
    };
    Ok(remote.filter(|remote| remote.image.is_built_by_cudabox()))
}

pub(super) async fn of_local(
    context: &Context,
    image: &DockerImage,
) -> Result<Option<EmbeddedRecipe>> {
    let engine = context.engine().await?;
    let texts = engine.read_files(&image.id, &EmbeddedRecipe::PATHS).await?;
    parse(texts[0].as_ref(), texts[1].as_ref())
}

pub(super) async fn of_published(
    registry: &RegistryClient,
    image: &PublishedImage,
) -> Result<Option<EmbeddedRecipe>> {
    let records = image.records(registry).await?;
    let [recipe, lock] = EmbeddedRecipe::PATHS.map(|path| records.get(path));
    parse(recipe, lock)
}

fn parse(recipe: Option<&String>, lock: Option<&String>) -> Result<Option<EmbeddedRecipe>> {
    let [recipe_path, lock_path] = EmbeddedRecipe::PATHS;
    let Some(recipe) = recipe else {
        return Ok(None);
    };
    let parse_lock = |text: &String| {
        files::check_toml_size(lock_path, text)?;
        Lock::from_text(lock_path, text)
    };
    Ok(Some(EmbeddedRecipe {
        lock: lock.map(parse_lock).transpose()?,
        recipe: Recipe::from_text(recipe_path, recipe)?,
    }))
}
