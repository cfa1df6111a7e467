//! A small image with nvcc, in which the probes of an image without one are compiled.

use crate::check;
use crate::context::Context;
use crate::facts::{Arch, Distro};
use crate::files;
use crate::lock::{self, Lock};
use crate::recipe::{ImageRef, Recipe, Route};
use crate::report::{Cause, Error, Result};
use crate::store::Sha256;
use crate::version::CudaVersion;

pub async fn compiler_image(context: &Context, os: &'static Distro, cuda: &CudaVersion) -> Result<ImageRef> {
    let is_it = |(_, lock): &&(Recipe, Lock)| lock.stack.cuda.iter().any(|own| own.series() == cuda.series());
    if let Some((recipe, lock)) = context.bundled.compilers.iter().find(is_it) {
        let tag = format!("cudabox-compiler:bundle-{}", Sha256::of(recipe.to_yaml() + &lock.to_text()).short());
        let tag = ImageRef::known(tag);
        return super::build(context, recipe, lock, &tag).await.map(|_| tag);
    }
    let engine = context.engine().await?;
    let tag = ImageRef::known(format!("cudabox-compiler:{}-{}", os.codename, cuda.series()));
    if let Some(image) = engine.image(&tag).await? {
        context.store.renew_claims(&image.id.to_string());
    } else {
        let (recipe, lock) = compiler_recipe(context, os, engine.arch().await?.unwrap_or_default(), cuda).await?;
        super::build(context, &recipe, &lock, &tag).await?;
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
    for from in [Route::Nvidia, Route::Wheels, Route::Redist, Route::Distro] {
        let text = format!(
            "os: {}\narch: {arch}\nbase: bootstrap\ncuda: {{version: {}, from: {from}, profile: compiler}}\n",
            os.id(),
            cuda.series()
        );
        let recipe = Recipe::from_text("compiler.yaml", &text)?;
        if !check::check(&recipe).is_possible() {
            continue;
        }
        match lock::lock(context, &recipe, earlier.as_ref(), false).await {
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
