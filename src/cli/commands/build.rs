//! `cudabox build` builds and verifies the images of a recipe or a bundle.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. A bundle is
//! one archive with everything that an offline build needs. To verify an image is to run tests in
//! it, on a GPU if there is one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use serde::Serialize;

use crate::build::{BuildCost, Builder};
use crate::cli::args::{AsIsFlag, BuildFlags, GpuFlags, HostFlags, RecipeFlags};
use crate::cli::outcome::Outcome;
use crate::cli::output::checks::{self, ImageJson, SharedImages};
use crate::cli::output::matrix::{MatrixJson, RecipeJson, summarize};
use crate::host::{Context, Terminal};
use crate::model::Result;
use crate::plan::LockedRecipe;
use crate::recipe::ImageName;
use crate::workflow::build::PreparedBuild;

#[derive(clap::Args)]
pub struct BuildArgs {
    #[command(flatten)]
    recipe: RecipeFlags,
    #[command(flatten)]
    as_is: AsIsFlag,
    /// Build from a file that `cudabox export bundle` wrote, with no recipe and no network
    #[arg(long, value_name = "FILE", conflicts_with_all = ["recipe", "set", "only", "host"])]
    bundle: Option<PathBuf>,
    /// Give the image this name instead of the recipe's `name`. In a matrix, each entry's name is
    /// added to the tag
    #[arg(long, short, value_name = "NAME")]
    tag: Option<ImageName>,
    #[command(flatten)]
    build: BuildFlags,
    /// How to build the image
    #[arg(
        long,
        value_name = "BUILDER",
        ignore_case = true,
        default_value = "layers"
    )]
    builder: Builder,
    /// When a step fails, open a shell in its container
    #[arg(long)]
    shell_on_failure: bool,
    /// Do not verify the image after building it
    #[arg(long, conflicts_with_all = ["require_gpu", "gpu_via", "gpu_host"])]
    no_verify: bool,
    #[command(flatten)]
    gpu: GpuFlags,
    #[command(flatten)]
    hosts: HostFlags,
}

#[derive(Serialize)]
pub struct BuildJson {
    images: SharedImages,
    /// The `--host` that built the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    /// Whether a build ran. None runs if the image was already up to date.
    built: bool,
    /// The locked versions of the OS, CUDA and the other main components.
    stack: BTreeMap<String, String>,
    /// The size and the build time of each layer.
    costs: Vec<BuildCost>,
}

impl RecipeJson for BuildJson {
    fn images(&self) -> &[Rc<ImageJson>] {
        &self.images
    }
}

pub async fn run(args: &BuildArgs, terminal: &Terminal) -> Result<Outcome<MatrixJson<BuildJson>>> {
    let mut session = args
        .build
        .session(args.recipe.file(), args.as_is.is_set, terminal)?;
    session.options.builder = args.builder;
    session.options.shell_on_failure = args.shell_on_failure;
    let prepared = PreparedBuild::new(
        session,
        args.bundle.as_deref(),
        &args.hosts.list,
        args.gpu.options(),
    )
    .await?;

    let job = async |context: &Context, locked: &LockedRecipe| {
        build_entry(args, &prepared, context, locked).await
    };
    let results = prepared
        .hosts
        .run_each(&prepared.entries, job, Outcome::is_success)
        .await;
    summarize(&prepared.matrix, results, "built", terminal)
}

async fn build_entry(
    args: &BuildArgs,
    prepared: &PreparedBuild,
    context: &Context,
    locked: &LockedRecipe,
) -> Result<Outcome<BuildJson>> {
    let (tag, built) = prepared.build(context, locked, args.tag.as_ref()).await?;
    let mut outcome = if args.no_verify {
        let image = ImageJson::unverified(tag.to_string(), built.image.id.clone());
        Outcome::success(image.into_list()).with_summary(tag.as_str())
    } else {
        let verification = prepared
            .verifier
            .verify(context, &tag, &built.image)
            .await?;
        checks::report(&context.terminal, verification)
    };

    let host = context.host().map(ToString::to_string);
    if let Some(host) = &host {
        outcome.summary += &format!(" ({host})");
    }
    let stack = locked.lock.versions();
    Ok(outcome.map(|images| BuildJson {
        images,
        host,
        built: !built.was_up_to_date,
        stack,
        costs: built.costs,
    }))
}
