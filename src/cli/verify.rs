//! `cudabox verify`.

use clap::Args;

use super::Outcome;
use super::gpu::{GpuArgs, Verifier};
use super::lock::Locking;
use super::matrix::{Family, Hosts};
use super::subject::{Subject, pull};
use crate::host::docker::Image;
use crate::host::{Context, Terminal};
use crate::model::{ImageRef, Result};
use crate::plan::lock::Lock;
use crate::recipe::Recipe;

#[derive(Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    subject: Subject,
    #[command(flatten)]
    gpu: GpuArgs,
    #[command(flatten)]
    hosts: Hosts,
}

pub async fn run(args: &VerifyArgs, terminal: &Terminal) -> Result<Outcome> {
    let VerifyArgs { subject, gpu, hosts } = args;
    let context = subject.building.context(terminal)?;
    let named = subject.reference()?;
    let file = subject.recipe_args();
    let recipes = if named.is_some() {
        Vec::new()
    } else {
        file.load_to_build(&hosts.first(&context), subject.building.strictness.locked).await?
    };
    let verifier = Verifier::new(&context, gpu).await?;
    let engines: Vec<_> = match (hosts.greet(&context).await, &verifier.remote) {
        (Ok(engines), remote) => engines.contexts().chain(remote).cloned().collect(),
        // A laptop needs no engine of its own to verify elsewhere.
        (Err(_), Some(remote)) if hosts.is_empty() => vec![remote.clone()],
        (Err(error), _) => return Err(error),
    };
    if let Some(reference) = named {
        let puller = verifier.remote.as_ref().unwrap_or(&engines[0]);
        let (context, image) = match holder(&engines, &reference).await? {
            Some(found) => found,
            None => (puller, pull(puller, &reference).await?),
        };
        return Ok(verifier.verify(context, &reference, &image).await?.1);
    }
    let recipes = recipes.into_iter().map(|recipe| subject.with_leniency(&context, recipe));
    let family = Family::sift(recipes.collect::<Result<_>>()?, terminal);
    let locking = Locking::open(&file, subject.building.strictness.locked)?;
    let locks = locking.in_turn(&engines[0], &family).await?;
    let job = async |recipe: &Recipe, lock: &Lock| {
        let (context, name, image) = subject.exact_image(&engines, recipe, lock).await?;
        Ok(verifier.verify(&context.about(recipe.entry_name()), &name, &image).await?.1)
    };
    family.sum_up(family.each_locked(locks, job).await, "checked", terminal)
}

/// The first engine that has the image.
async fn holder<'a>(engines: &'a [Context], reference: &ImageRef) -> Result<Option<(&'a Context, Image)>> {
    for context in engines {
        if let Some(image) = context.engine().await?.image(reference).await? {
            return Ok(Some((context, image)));
        }
    }
    Ok(None)
}
