//! The image that `verify`, `run` and `shell` work on: one that is named, or that of exactly one recipe.

use std::path::PathBuf;

use super::argument::names_a_file;
use super::image::{BuildArgs, Request};
use super::lock::Locking;
use super::{AsIsArgs, Overrides, RecipeArgs};
use crate::host::Context;
use crate::host::docker::{Image, ImageId};
use crate::model::{Error, ImageRef, Result};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;
use crate::workflow::history::Staleness;

#[derive(clap::Args)]
pub struct Subject {
    /// A recipe, which is locked and built first if its image is stale, or any image
    #[arg(value_name = "RECIPE|IMAGE", default_value = "cudabox.yaml")]
    recipe_or_image: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
    #[command(flatten)]
    leniency: AsIsArgs,
    #[command(flatten)]
    pub building: BuildArgs,
}

impl Subject {
    /// The image that is named, unless a recipe is.
    pub fn reference(&self) -> Result<Option<ImageRef>> {
        if names_a_file(&self.recipe_or_image) {
            return Ok(None);
        }
        let reference: ImageRef = self.recipe_or_image.to_string_lossy().parse().map_err(|why| {
            Error::input(format!("{why}, nor a recipe's file"), "name a recipe, or an image such as `cuda-base:13.0`")
        })?;
        for (flag, does, values) in
            [("--set", "changes", &self.overrides.set), ("--only", "picks from", &self.overrides.only)]
        {
            if !values.is_empty() {
                let message = format!("`{flag}` {does} a recipe, and {reference} is an image");
                return Err(Error::input(message, format!("drop `{flag}`")));
            }
        }
        Ok(Some(reference))
    }

    pub fn recipe_args(&self) -> RecipeArgs {
        RecipeArgs { recipe: self.recipe_or_image.clone(), overrides: self.overrides.clone() }
    }

    /// A recipe that was built with `--as-is` needs no such flag again, until it is edited.
    pub fn with_leniency(&self, context: &Context, mut recipe: Recipe) -> Result<Recipe> {
        recipe.as_is =
            self.leniency.as_is || self.recipe_args().history(&recipe)?.was_built_as_is(&context.store, &recipe);
        Ok(recipe)
    }

    /// The image in which to run a command. With `no_build`, the recipe's last one.
    pub async fn image_to_run(&self, context: &Context, no_build: bool) -> Result<ImageId> {
        if let Some(reference) = self.reference()? {
            return obtain(context, &reference).await;
        }
        let args = self.recipe_args();
        let recipes = args.load_to_build(context, no_build || self.building.strictness.locked).await?;
        let recipe = self.with_leniency(context, args.the_one(recipes)?)?;
        let history = args.history(&recipe)?;
        if no_build {
            let message = format!("Docker has no image that was built from {}", args.recipe.display());
            let unbuilt = || Error::input(message, "drop `--no-build`, or run `cudabox build` with the same recipe");
            return history.latest(context).await?.map(|(_, image)| image.id).ok_or_else(unbuilt);
        }
        // Without Docker, locking would be for nothing.
        context.engine().await?;
        let lock = Locking::open(&args, self.building.strictness.locked)?.current(context, &recipe).await?;
        let sources = history.sources(context, &recipe, &lock).await?;
        match history.matching(context, &sources, Staleness::TrackedChange).await? {
            Some((_, image)) => Ok(image.id),
            None => self.build(context, &recipe, &lock).await.map(|(_, image)| image.id),
        }
    }

    /// The first of `engines` that has the recipe's exact image, which is built on the first if none has.
    pub async fn exact_image<'a>(
        &self,
        engines: &'a [Context],
        recipe: &Recipe,
        lock: &Lock,
    ) -> Result<(&'a Context, ImageRef, Image)> {
        let history = self.recipe_args().history(recipe)?;
        for context in engines {
            let sources = history.sources(context, recipe, lock).await?;
            let Some((build, image)) = history.matching(context, &sources, Staleness::AnyChange).await? else {
                continue;
            };
            // The verdict is given under a name, which must not be another project's by now.
            if context.engine().await?.image(&build.tag).await?.is_some_and(|named| named.id == image.id) {
                return Ok((context, build.tag, image));
            }
        }
        let (tag, image) = self.build(&engines[0].about(recipe.entry_name()), recipe, lock).await?;
        Ok((&engines[0], tag, image))
    }

    async fn build(&self, context: &Context, recipe: &Recipe, lock: &Lock) -> Result<(ImageRef, Image)> {
        let args = self.recipe_args();
        let mut request = args.request(recipe, lock, self.building.options()?)?;
        // Trying an override must not move the name that Compose and `docker run` use.
        if !self.overrides.set.is_empty() {
            let name = format!("{}-{}", request.tag, args.history(recipe)?.short_id());
            request =
                Request { tag: crate::host::docker::helper_tag("cudabox-override", &name), trust: None, ..request };
        }
        let built = request.build(context).await?;
        Ok((request.tag, built.image))
    }
}

/// Pulls the image if the engine lacks it.
pub async fn obtain(context: &Context, reference: &ImageRef) -> Result<ImageId> {
    match context.engine().await?.image(reference).await? {
        Some(image) => Ok(image.id),
        None => pull(context, reference).await.map(|image| image.id),
    }
}

pub async fn pull(context: &Context, reference: &ImageRef) -> Result<Image> {
    context.terminal.status("Pulling", reference.as_str());
    let _spinner = context.terminal.spinner(reference.as_str());
    context.engine().await?.pull(reference, None).await
}
