//! `cudabox build`.

use std::path::PathBuf;

use serde_json::json;

use super::gpu::{GpuArgs, Verifier};
use super::image::{BuildArgs, Request};
use super::lock::Locking;
use super::matrix::Hosts;
use super::{AsIsArgs, Outcome, RecipeArgs};
use crate::build::Builder;
use crate::host::{Context, Terminal};
use crate::model::Result;
use crate::plan::lock::Lock;
use crate::recipe::{ImageName, Recipe};
use crate::workflow::bundle;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    #[command(flatten)]
    leniency: AsIsArgs,
    /// Build what `cudabox export bundle` wrote, in place of a recipe. It needs no network
    #[arg(long, value_name = "FILE", conflicts_with_all = ["recipe", "set", "only", "host"])]
    bundle: Option<PathBuf>,
    /// Name the image this, in place of the recipe's `name`. A matrix adds each entry's name to the tag
    #[arg(long, short, value_name = "NAME")]
    tag: Option<ImageName>,
    #[command(flatten)]
    building: BuildArgs,
    /// How the image is made
    #[arg(long, value_name = "BUILDER", ignore_case = true, default_value = "layers")]
    builder: Builder,
    /// When a step fails, open a shell in its container
    #[arg(long)]
    shell_on_failure: bool,
    /// Skip the checks
    #[arg(long, conflicts_with_all = ["require_gpu", "gpu_via", "gpu_host"])]
    no_verify: bool,
    #[command(flatten)]
    gpu: GpuArgs,
    #[command(flatten)]
    hosts: Hosts,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let mut context = args.building.context(terminal)?;
    let bundle = match &args.bundle {
        Some(path) => Some(bundle::open(&mut context, path).await?),
        None => None,
    };
    let recipes = match &bundle {
        Some(bundle) => vec![bundle.lock.vouch_for(bundle.recipe.clone())],
        None => args.recipe.load_to_build(&args.hosts.first(&context), args.building.strictness.locked).await?,
    };
    let family = args.leniency.family(recipes, terminal);
    family.accept(terminal)?;
    // Without Docker, locking and fetching would be for nothing.
    let (engines, verifier) = tokio::try_join!(args.hosts.greet(&context), Verifier::new(&context, &args.gpu))?;
    let locks = match &bundle {
        Some(bundle) => vec![Ok(bundle.lock.clone())],
        None => Locking::open(&args.recipe, args.building.strictness.locked)?.all(&engines, &family).await?,
    };
    let job = async |context: &Context, recipe: &Recipe, lock: &Lock| {
        let request = request(args, recipe, lock)?;
        let (tag, built) = (&request.tag, request.build(context).await?);
        if args.tag.is_some() {
            context.claim_as_named(&built.image.id, tag).await?;
        }
        let mut outcome = match args.no_verify {
            false => verifier.verify(context, tag, &built.image).await?.1,
            true => Outcome::default()
                .with("images", [json!({"reference": tag, "id": built.image.id, "verified": false, "checks": []})])
                .in_short(tag.as_str()),
        };
        if let Some(host) = context.host() {
            outcome.short += &format!(" ({host})");
            outcome = outcome.with("host", host.to_string());
        }
        Ok(outcome.with("built", !built.was_fresh).with("stack", lock.versions()).with("costs", &built.costs))
    };
    family.sum_up(family.spread(&engines, &locks, job).await, "built", terminal)
}

fn request<'a>(args: &Args, recipe: &'a Recipe, lock: &'a Lock) -> Result<Request<'a>> {
    let options = crate::build::BuildOptions {
        builder: args.builder,
        shell_on_failure: args.shell_on_failure,
        ..args.building.options()?
    };
    let mut request = args.recipe.request(recipe, lock, options)?;
    if let Some(bundle) = &args.bundle {
        request.trust = Some(args.recipe.overrides.trust.of(bundle)?);
        request.history = None;
    }
    if let Some(tag) = &args.tag {
        let name = recipe.entry_name().map_or(Ok(tag.clone()), |entry| tag.of_entry(entry))?;
        request.tag = name.reference().clone();
        request.trust = None;
    }
    Ok(request)
}
