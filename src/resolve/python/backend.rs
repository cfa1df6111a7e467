//! Asks an sdist's build backend for its requirements when none of the sdist's files lists them.
//!
//! That runs the sdist's code, so it happens in a container with the image's OS and Python and
//! without a network.
//!
//! An sdist is a Python source archive. Its build backend is the tool that builds it, such as
//! setuptools (PEP 517). A blob is the size and SHA-256 of a file, not its content. An sdist is
//! described by the types `Extension` (how to build it) and `LockedExtension` (its entry in the
//! lock).

use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::ExistingPackages;
use super::build_tools::declared_build_tools;
use crate::formats::wheel::{BuildBackend, PackageMetadata, Platform, Toolchain};
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::model::{CacheKey, Cause, ImageRef, Result};
use crate::plan::LockedRecipe;
use crate::plan::lock::{LockedExtension, lock_inputs};
use crate::recipe::Extension;
use crate::resolve::{Locker, Resolver};

/// Runs an sdist's code in a container. That needs an image build, which this module cannot do, so
/// the caller of `lock` provides it.
pub trait SdistSandbox {
    /// Builds the image in which backends run.
    fn build_image<'a>(
        &'a self,
        context: &'a Context,
        recipe: LockedRecipe,
        tag: &'a ImageRef,
    ) -> LocalBoxFuture<'a, Result<DockerImage>>;

    /// Runs the metadata hooks of a build backend in a container with no network.
    fn ask_backend<'a>(
        &'a self,
        context: &'a Context,
        query: BackendQuery<'a>,
    ) -> LocalBoxFuture<'a, Result<BackendAnswer>>;
}

/// A request for the metadata of an sdist.
pub struct BackendQuery<'a> {
    pub image: &'a DockerImage,
    /// The sdist, which is already in the cache, and the tools to install for its backend.
    pub source: &'a LockedExtension,
    pub backend: &'a BuildBackend,
    /// Whether the backend has already listed the extra tools it needs, so that it must now answer
    /// with metadata.
    pub has_all_tools: bool,
    pub platform: &'a Platform,
}

/// A build backend's reply to a [`BackendQuery`].
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendAnswer {
    /// The backend needs these packages installed before it can produce metadata.
    Tools(Vec<String>),
    /// The text of the `METADATA` file that the built wheel would have.
    Metadata(String),
}

/// The requirements that a backend reported, as they are stored in the cache.
#[derive(Default, Serialize, Deserialize)]
struct BackendRequirements {
    requires: Vec<String>,
    /// The build tools that the backend asked for, beyond those that the sdist declares.
    build_requires: Vec<String>,
}

impl Locker<'_> {
    /// Completes `metadata` with the requirements that the source's build backend reports.
    pub(super) async fn ask_backend(
        &self,
        extension: &Extension,
        locked: &LockedExtension,
        metadata: &mut PackageMetadata,
        platform: &Platform,
    ) -> Result<()> {
        let store = &self.context.store;
        let key = CacheKey::of_text(format!(
            "requirements of {} for {platform}",
            locked.blob.sha256
        ));
        let cached: Option<BackendRequirements> = store.get_record(key);
        debug!(
            %key,
            hit = cached.is_some(),
            "looked for the requirements of {} in the cache", locked.file
        );
        let answer = match cached {
            Some(answer) => answer,
            None => {
                let name = &extension.name;
                self.context
                    .terminal
                    .status("Asking", format!("{name} what it requires, in a container"));
                let tag = ImageRef::new_unchecked(format!("cudabox-python:{}", key.short()));
                let _guard = store.lock_key(key).await?;
                let image = self
                    .build_python_image(metadata.toolchain, platform, &tag)
                    .await?;
                let answer = self
                    .run_backend(&image, extension, locked, metadata.clone(), platform)
                    .await;
                self.context.engine().await?.untag(&tag).await;
                let answer = answer.map_err(|mut error| {
                    if error.has_cause(Cause::StepFailed) {
                        error.finding.fix =
                            format!("choose a version of {name} that has a wheel for {platform}");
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

    /// Runs the backend in a container of `image` until it produces metadata.
    async fn run_backend(
        &self,
        image: &DockerImage,
        extension: &Extension,
        locked: &LockedExtension,
        mut metadata: PackageMetadata,
        platform: &Platform,
    ) -> Result<BackendRequirements> {
        let mut build_requires = Vec::new();
        // A backend first lists any extra tools that it needs, and produces metadata once it has
        // them.
        loop {
            let requirements = [
                declared_build_tools(extension, &metadata)?,
                extension.extra_build_requirements(),
            ]
            .concat();
            let tools = self
                .resolve_build_tools(&extension.name, requirements, Vec::new(), platform)
                .await?;
            let source = LockedExtension {
                tools,
                ..locked.clone()
            };
            let has_all_tools = !build_requires.is_empty();
            let query = BackendQuery {
                image,
                source: &source,
                backend: &metadata.backend,
                has_all_tools,
                platform,
            };
            match self.sandbox.ask_backend(self.context, query).await? {
                BackendAnswer::Tools(extra_tools) => {
                    metadata.build_requires.extend(extra_tools.iter().cloned());
                    build_requires = extra_tools;
                }
                BackendAnswer::Metadata(text) => {
                    return Ok(BackendRequirements {
                        requires: PackageMetadata::of_wheel(&text)
                            .requires
                            .unwrap_or_default(),
                        build_requires,
                    });
                }
            }
        }
    }

    /// Builds an image that has only the recipe's OS, its Python and, if necessary, gcc.
    async fn build_python_image(
        &self,
        toolchain: Toolchain,
        platform: &Platform,
        tag: &ImageRef,
    ) -> Result<DockerImage> {
        let mut recipe = self.recipe.python_only(&platform.python);
        // The toolchains above `Python` are `Gcc` and `Nvcc`, which both need a C compiler.
        if toolchain > Toolchain::Python {
            recipe.add_compiler_packages();
        }
        let resolver = Resolver {
            context: self.context,
            sandbox: self.sandbox,
        };
        let locker = Locker::new(
            resolver,
            &recipe,
            self.previous,
            self.update,
            ExistingPackages::default(),
        );
        let lock = Box::pin(locker.lock_image(lock_inputs(&recipe), None)).await?;
        self.sandbox
            .build_image(self.context, LockedRecipe::new(recipe, lock), tag)
            .await
    }
}
