//! Provides a small image with nvcc, in which the probes are compiled for an image that has none.
//!
//! A probe is a small CUDA test program that `cudabox verify` runs. A recipe is the YAML file that
//! describes an image, and its lock pins the version of every package. A bundle is one archive with
//! everything that an offline build needs. A CUDA series is a major and minor version, such as
//! 12.9.

use super::pipeline;
use crate::build::BuildOptions;
use crate::host::Context;
use crate::model::facts::{Arch, Distro};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Error, ImageRef, LogError, Result, Sha256};
use crate::plan::LockedRecipe;
use crate::plan::lock::Lock;
use crate::recipe::{InstallMethod, Recipe};
use crate::{check, files};

/// Returns the name of an image with nvcc for `cuda`, and builds that image if necessary. A recipe
/// in `bundled` is preferred, because it builds without a network.
pub async fn compiler_image(
    context: &Context,
    bundled: &[LockedRecipe],
    os: &'static Distro,
    cuda: &CudaVersion,
) -> Result<ImageRef> {
    let has_same_cuda_series = |locked: &&LockedRecipe| {
        locked
            .lock
            .stack
            .cuda
            .iter()
            .any(|version| version.series() == cuda.series())
    };
    if let Some(locked) = bundled.iter().find(has_same_cuda_series) {
        let hash = Sha256::of(locked.recipe.to_yaml() + &locked.lock.to_text());
        let tag = ImageRef::new_unchecked(format!("cudabox-compiler:bundle-{}", hash.short()));
        tracing::debug!(%tag, "using the bundle's nvcc image");
        pipeline::build(context, locked, &tag, &BuildOptions::default()).await?;
        return Ok(tag);
    }

    let engine = context.engine().await?;
    let tag = ImageRef::new_unchecked(format!(
        "cudabox-compiler:{}-{}",
        os.codename,
        cuda.series()
    ));
    let existing = engine.inspect_image(&tag).await?;
    tracing::debug!(%tag, hit = existing.is_some(), "looked for an nvcc image");
    if let Some(image) = existing {
        context.store.mark_image_used(&image.id.to_string());
    } else {
        let (recipe, lock) =
            compiler_recipe(context, os, engine.arch().unwrap_or_default(), cuda).await?;
        pipeline::build(
            context,
            &LockedRecipe::new(recipe, lock),
            &tag,
            &BuildOptions::default(),
        )
        .await?;
    }
    Ok(tag)
}

/// Returns the recipe and the lock of an image with nvcc. Any source of nvcc will do (NVIDIA's apt
/// repository, wheels, redistributable archives, the distribution or conda-forge), since nothing
/// from this image is shipped.
pub async fn compiler_recipe(
    context: &Context,
    os: &'static Distro,
    arch: Arch,
    cuda: &CudaVersion,
) -> Result<(Recipe, Lock)> {
    let series = cuda.series();
    context
        .terminal
        .status("Preparing", format!("nvcc {series}, to compile the probes"));
    let lock_path = context
        .settings
        .cache
        .join(format!("compilers/{}-{series}.lock", os.codename));
    let previous_lock = Lock::read(&lock_path)
        .ok_or_log("read the cached lock of the nvcc image")
        .flatten();

    let mut first_error = None;
    for from in [
        InstallMethod::Nvidia,
        InstallMethod::Wheels,
        InstallMethod::Redist,
        InstallMethod::Distro,
        InstallMethod::Conda,
    ] {
        // `base: bootstrap` assembles the OS from its packages instead of pulling an image. The
        // `compiler` profile is the subset of the toolkit that is needed to compile.
        let text = format!(
            "os: {}\narch: {arch}\nbase: bootstrap\n\
             cuda: {{version: {series}, from: {from}, profile: compiler}}\n",
            os.id(),
        );
        let recipe = Recipe::from_text("compiler.yaml", &text)?;
        if !check::check(&recipe).is_possible() {
            continue;
        }
        match pipeline::lock(context, &recipe, previous_lock.as_ref(), false).await {
            Ok(lock) => {
                files::write_atomically(&lock_path, lock.to_text().as_bytes())?;
                return Ok((recipe, lock));
            }
            Err(error) => {
                tracing::debug!("cannot lock nvcc {series} from {from}: {error}");
                first_error.get_or_insert(error);
            }
        }
    }
    Err(first_error.unwrap_or_else(|| {
        Error::refused(
            Cause::CudaUnavailable,
            format!("no nvcc {series} works on {os}"),
            "verify a `devel` image",
        )
    }))
}
