//! Asks the build backend of an sdist what it requires, where no file of the sdist says. That runs its code, so it
//! happens in a container of the image's own OS and Python, with no network.

use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use super::sdists::declared_tools;
use super::{Locker, Resolver, surveyed};
use crate::formats::wheel::{Backend, Metadata, Platform, Toolchain};
use crate::host::Context;
use crate::host::docker::Image;
use crate::model::{CacheKey, Cause, ImageRef, Result};
use crate::plan::LockedRecipe;
use crate::plan::lock::LockedExtension;
use crate::recipe::Extension;

/// Runs the code of an sdist in a container. That needs a build, so the caller of `lock` provides it.
pub trait SdistSandbox {
    /// Builds the image in which backends run.
    fn build_image<'a>(
        &'a self,
        context: &'a Context,
        recipe: LockedRecipe,
        tag: &'a ImageRef,
    ) -> LocalBoxFuture<'a, Result<Image>>;

    /// Runs the metadata hooks of a build backend in a container with no network.
    fn ask_backend<'a>(
        &'a self,
        context: &'a Context,
        query: BackendQuery<'a>,
    ) -> LocalBoxFuture<'a, Result<BackendAnswer>>;
}

/// A request for the metadata of an sdist.
pub struct BackendQuery<'a> {
    pub image: &'a Image,
    /// The sdist, which is already in the cache, and the tools to install for its backend.
    pub source: &'a LockedExtension,
    pub backend: &'a Backend,
    /// Whether the backend has already named its tools, so that it must now answer with metadata.
    pub has_all_tools: bool,
    pub platform: &'a Platform,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendAnswer {
    /// It needs these installed before it can answer.
    Tools(Vec<String>),
    /// The text of its wheel's `METADATA`.
    Metadata(String),
}

/// What the store remembers of an answer.
#[derive(Default, Serialize, Deserialize)]
struct Answer {
    requires: Vec<String>,
    /// Beyond those that it declares.
    build_requires: Vec<String>,
}

impl Locker<'_> {
    pub(super) async fn ask_backend(
        &self,
        extension: &Extension,
        locked: &LockedExtension,
        metadata: &mut Metadata,
        platform: &Platform,
    ) -> Result<()> {
        let store = &self.context.store;
        let key = CacheKey::of_text(format!("requirements of {} for {platform}", locked.blob.sha256));
        let answer: Answer = match store.get_record(key) {
            Some(answer) => answer,
            None => {
                let name = &extension.name;
                self.context.terminal.status("Asking", format!("{name} what it requires, in a container"));
                let tag = ImageRef::known(format!("cudabox-python:{}", key.short()));
                let _turn = store.lock_key(key).await?;
                let image = self.python_image(metadata.toolchain, platform, &tag).await?;
                let answer = self.ask_in(&image, extension, locked, metadata.clone(), platform).await;
                self.context.engine().await?.untag(&tag).await;
                let answer = answer.map_err(|mut error| {
                    if error.is(Cause::StepFailed) {
                        error.finding.fix = format!("choose a version of {name} that has a wheel for {platform}");
                    }
                    error
                })?;
                store.put_record(key, &answer)?;
                answer
            }
        };
        metadata.requires = Some(answer.requires);
        metadata.build_requires.extend(answer.build_requires);
        Ok(())
    }

    async fn ask_in(
        &self,
        image: &Image,
        extension: &Extension,
        locked: &LockedExtension,
        mut metadata: Metadata,
        platform: &Platform,
    ) -> Result<Answer> {
        let mut build_requires = Vec::new();
        // A backend names its further tools first, and answers once it has them.
        loop {
            let requirements = [declared_tools(extension, &metadata)?, extension.own_tools()].concat();
            let tools = self.tools(&extension.name, requirements, Vec::new(), platform).await?;
            let source = LockedExtension { tools, ..locked.clone() };
            let has_all_tools = !build_requires.is_empty();
            let query = BackendQuery { image, source: &source, backend: &metadata.backend, has_all_tools, platform };
            match self.sandbox.ask_backend(self.context, query).await? {
                BackendAnswer::Tools(more) => {
                    metadata.build_requires.extend(more.iter().cloned());
                    build_requires = more;
                }
                BackendAnswer::Metadata(text) => {
                    return Ok(Answer {
                        requires: Metadata::of_wheel(&text).requires.unwrap_or_default(),
                        build_requires,
                    });
                }
            }
        }
    }

    async fn python_image(&self, toolchain: Toolchain, platform: &Platform, tag: &ImageRef) -> Result<Image> {
        let mut bare = self.recipe.python_alone(&platform.python);
        if toolchain > Toolchain::Python {
            bare.add_gcc();
        }
        let lock = Box::pin(surveyed(
            Resolver { context: self.context, sandbox: self.sandbox },
            &bare,
            self.previous,
            self.update,
            None,
            Default::default(),
        ))
        .await?;
        self.sandbox.build_image(self.context, LockedRecipe::new(bare, lock), tag).await
    }
}
