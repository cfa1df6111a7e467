//! Connects locking, planning and building.
//!
//! A recipe describes an image. Locking pins the version of each package, planning decides the
//! layers, and building creates the image in Docker.

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::build::{self, BuildOptions, BuiltImage, SharedCache};
use crate::host::Context;
use crate::host::docker::DockerImage;
use crate::model::{ImageRef, Result, Severity};
use crate::plan::lock::Lock;
use crate::plan::{BuildPlan, LockedRecipe, PackageMounts};
use crate::publish::SharedWheels;
use crate::recipe::Recipe;
use crate::resolve::{self, BackendAnswer, BackendQuery, Resolver, SdistSandbox};

/// Locks a recipe. The versions of a `previous` lock are kept where possible, unless `update` is
/// set.
pub async fn lock(
    context: &Context,
    recipe: &Recipe,
    previous: Option<&Lock>,
    update: bool,
) -> Result<Lock> {
    resolve::lock(resolver(context), recipe, previous, update).await
}

pub fn resolver(context: &Context) -> Resolver<'_> {
    Resolver {
        context,
        sandbox: &DockerSandbox,
    }
}

/// Plans and builds the image of a locked recipe. Compatibility warnings are printed first, and a
/// compatibility error stops the build.
pub async fn build(
    context: &Context,
    locked: &LockedRecipe,
    tag: &ImageRef,
    options: &BuildOptions,
) -> Result<BuiltImage> {
    build_variant(context, locked, None, tag, options).await
}

/// Builds as [`build`] does. With `work`, it builds the image for `run`, `shell` and `task`.
pub async fn build_variant(
    context: &Context,
    locked: &LockedRecipe,
    work: Option<&PackageMounts>,
    tag: &ImageRef,
    options: &BuildOptions,
) -> Result<BuiltImage> {
    context
        .terminal
        .emit_or_fail(&locked.verdict().findings, Severity::Warning)?;
    let plan = match work {
        Some(mounts) => BuildPlan::for_work(locked, mounts)?,
        None => BuildPlan::new(locked)?,
    };
    let shared = SharedWheels::from_settings(context, false)?;
    let shared = shared.as_ref().map(|shared| shared as &dyn SharedCache);
    build::build(context, &plan, tag, options, shared).await
}

/// Lets the resolver build and query Python source distributions in Docker, without `resolve`
/// importing `build`.
struct DockerSandbox;

impl SdistSandbox for DockerSandbox {
    fn build_image<'a>(
        &'a self,
        context: &'a Context,
        recipe: LockedRecipe,
        tag: &'a ImageRef,
    ) -> LocalBoxFuture<'a, Result<DockerImage>> {
        async move {
            Ok(build(context, &recipe, tag, &BuildOptions::default())
                .await?
                .image)
        }
        .boxed_local()
    }

    fn ask_backend<'a>(
        &'a self,
        context: &'a Context,
        query: BackendQuery<'a>,
    ) -> LocalBoxFuture<'a, Result<BackendAnswer>> {
        build::query_build_backend(context, query).boxed_local()
    }
}
