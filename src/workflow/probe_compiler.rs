//! A small image with nvcc, in which the probes of an image without one are compiled.

use crate::host::Context;
use crate::model::facts::{Arch, Distro};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Error, ImageRef, Result, Sha256};
use crate::plan::lock::Lock;
use crate::recipe::{InstallMethod, Recipe};
use crate::{check, files};

pub async fn compiler_image(
    context: &Context,
    bundled: &[(Recipe, Lock)],
    os: &'static Distro,
    cuda: &CudaVersion,
) -> Result<ImageRef> {
    let is_it = |(_, lock): &&(Recipe, Lock)| lock.stack.cuda.iter().any(|own| own.series() == cuda.series());
    if let Some((recipe, lock)) = bundled.iter().find(is_it) {
        let tag = format!("cudabox-compiler:bundle-{}", Sha256::of(recipe.to_yaml() + &lock.to_text()).short());
        let tag = ImageRef::known(tag);
        return crate::workflow::pipeline::build(
            context,
            &crate::plan::LockedRecipe::new(recipe.clone(), lock.clone()),
            &tag,
            &Default::default(),
        )
        .await
        .map(|_| tag);
    }
    let engine = context.engine().await?;
    let tag = ImageRef::known(format!("cudabox-compiler:{}-{}", os.codename, cuda.series()));
    if let Some(image) = engine.image(&tag).await? {
        context.store.renew_claims(&image.id.to_string());
    } else {
        let (recipe, lock) = compiler_recipe(context, os, engine.arch().await?.unwrap_or_default(), cuda).await?;
        crate::workflow::pipeline::build(
            context,
            &crate::plan::LockedRecipe::new(recipe.clone(), lock.clone()),
            &tag,
            &Default::default(),
        )
        .await?;
    }
    Ok(tag)
}

/// Any source will do, since nothing of this image is shipped.
pub async fn compiler_recipe(
    context: &Context,
    os: &'static Distro,
    arch: Arch,
    cuda: &CudaVersion,
) -> Result<(Recipe, Lock)> {
    context.terminal.status("Preparing", format!("nvcc {}, to compile the probes", cuda.series()));
    let path = context.settings.cache.join(format!("compilers/{}-{}.lock", os.codename, cuda.series()));
    let earlier = Lock::read(&path).ok().flatten();
    let mut failure = None;
    for from in [InstallMethod::Nvidia, InstallMethod::Wheels, InstallMethod::Redist, InstallMethod::Distro] {
        let text = format!(
            "os: {}\narch: {arch}\nbase: bootstrap\ncuda: {{version: {}, from: {from}, profile: compiler}}\n",
            os.id(),
            cuda.series()
        );
        let recipe = Recipe::from_text("compiler.yaml", &text)?;
        if !check::check(&recipe).is_possible() {
            continue;
        }
        match crate::workflow::pipeline::lock(context, &recipe, earlier.as_ref(), false).await {
            Ok(lock) => {
                files::write_atomically(&path, lock.to_text().as_bytes())?;
                return Ok((recipe, lock));
            }
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or_else(|| {
        Error::refused(
            Cause::CudaUnavailable,
            format!("no nvcc {} works on {os}", cuda.series()),
            "verify a `devel` image",
        )
    }))
}
