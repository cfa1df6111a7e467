//! Finds the facts about a base image that are needed to read a recipe that builds on it: the
//! image's Python, and its own lock if cudabox built it.
//!
//! A recipe describes the image to build, and a lock records the exact versions that were chosen
//! for it.

use super::inventory::{BaseInventory, read_embedded_lock};
use super::{lock_image, obtain_base};
use crate::host::Context;
use crate::host::docker::ImageId;
use crate::model::facts::Arch;
use crate::model::{ImageRef, Result};
use crate::plan::lock::LockedBase;
use crate::recipe::BaseDefaults;

/// The base image on which a recipe will be locked, and what the recipe needs to know about it.
#[derive(PartialEq)]
pub struct BaseQuery {
    pub image: ImageRef,
    pub arch: Arch,
    /// The image from the previous lock, which is kept if it is still available.
    pub previous: Option<LockedBase>,
    /// Whether to ask the registry for the tag's newest image.
    pub update: bool,
    /// Whether the recipe uses Python, so that the image's Python must be inspected.
    pub needs_python: bool,
}

impl BaseQuery {
    /// Finds or pulls the image. Returns `None` if it is for another architecture than this
    /// machine's, because Docker cannot run it then.
    pub async fn obtain_image(&self, context: &Context) -> Result<Option<ImageId>> {
        if Arch::of_this_machine() != Some(self.arch) {
            return Ok(None);
        }
        let (locked, _) = lock_image(
            context,
            self.arch,
            &self.image,
            self.previous.as_ref(),
            self.update,
        )
        .await?;
        let (_, image) = obtain_base(context, &locked, self.arch).await?;
        Ok(Some(image.id))
    }

    /// Answers the query from the `image` that [`Self::obtain_image`] returned.
    pub async fn answer(&self, context: &Context, image: &ImageId) -> Result<BaseDefaults> {
        let mut defaults = BaseDefaults::default();
        let base_lock = read_embedded_lock(context, &self.image, image).await?;
        if let Some(lock) = &base_lock {
            // `asked` has the recipe's values from the time of locking.
            let recipe_value = |key: &str| lock.asked.get(key)?.first().cloned();
            defaults.os = recipe_value("os");
            // The profile says how much of the CUDA toolkit is installed, such as `runtime`.
            defaults.profile = recipe_value("profile");
            // The lock's `stack` has the chosen versions. Its first CUDA is the default toolkit.
            defaults.cuda = lock.stack.cuda.first().cloned();
        }
        if self.needs_python || base_lock.is_some_and(|lock| lock.stack.python.is_some()) {
            let inventory = BaseInventory::collect(context, &self.image, image).await?;
            defaults.python = inventory.python_with_packages();
            defaults.has_venv = defaults.python.is_some() && inventory.has("venv");
        }
        Ok(defaults)
    }
}
