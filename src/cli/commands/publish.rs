//! `cudabox publish` pushes a recipe's verified images to a registry, or compares them with it.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. An image is
//! verified if all its tests ran and passed. The SBOM (software bill of materials) and the test
//! report are pushed with it. A stack is the set of OS, CUDA, cuDNN, Python and framework versions
//! in an image.

use std::collections::BTreeMap;
use std::rc::Rc;

use indicatif::DecimalBytes;
use serde::Serialize;

use crate::cli::args::{BuildFlags, GpuFlags, HostFlags, RecipeFlags};
use crate::cli::outcome::Outcome;
use crate::cli::output::checks::{self, ImageJson, PublicationJson, SharedImages};
use crate::cli::output::matrix::{MatrixJson, RecipeJson, summarize};
use crate::host::{Context, Terminal};
use crate::model::{Result, join_words, pluralize};
use crate::plan::LockedRecipe;
use crate::publish::{Digest, ImageRepository, PushSummary, TagTemplate};
use crate::workflow::publish::{
    PreparedPublish, PublishTarget, PushedImage, SharedTagResult, TaggedImage, push_blocker,
};

#[derive(clap::Args)]
pub struct PublishArgs {
    #[command(flatten)]
    recipe: RecipeFlags,
    /// The repository to push to, such as registry.example/team/cuda
    #[arg(long, value_name = "REPOSITORY")]
    to: ImageRepository,
    /// A tag, which may contain fields such as {cuda.minor}. Repeat the flag for more tags
    /// [default: a tag like 12.9.1-cudnn9-devel-ubuntu24.04]
    #[arg(long, short, value_name = "TEMPLATE")]
    tag: Vec<TagTemplate>,
    /// Push even if some checks could not run. A failed check always blocks the push
    #[arg(long, conflicts_with = "require_gpu")]
    allow_untested: bool,
    /// Build and verify, and then only show what would be pushed
    #[arg(long)]
    dry_run: bool,
    /// Build from the lock file, compare the image with the published one, and list the files that
    /// differ. Nothing is pushed
    #[arg(long, conflicts_with_all = ["dry_run", "require_gpu", "gpu_via", "gpu_host"])]
    check: bool,
    /// Connect to the registry without TLS. This is automatic for a registry on this machine
    #[arg(long)]
    plain_http: bool,
    #[command(flatten)]
    build: BuildFlags,
    #[command(flatten)]
    gpu: GpuFlags,
    #[command(flatten)]
    hosts: HostFlags,
}

#[derive(Serialize)]
pub struct PublishJson {
    images: SharedImages,
    stack: BTreeMap<String, String>,
}

#[derive(Serialize)]
pub struct PublishedRecipesJson {
    #[serde(flatten)]
    recipes: MatrixJson<PublishJson>,
    /// The tags that several architectures share.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    indexes: Vec<SharedTagResult>,
}

impl RecipeJson for PublishJson {
    fn images(&self) -> &[Rc<ImageJson>] {
        &self.images
    }
}

pub async fn run(args: &PublishArgs, terminal: &Terminal) -> Result<Outcome<PublishedRecipesJson>> {
    // `false` is `as_is`: `publish` has no `--as-is` flag to ignore compatibility errors.
    let mut session = args.build.session(args.recipe.file(), false, terminal)?;
    session.require_lock |= args.check;
    let target = PublishTarget {
        repository: &args.to,
        tags: &args.tag,
        plain_http: args.plain_http,
        is_read_only: args.check,
    };
    let prepared =
        PreparedPublish::new(&session, target, &args.hosts.list, args.gpu.options()).await?;

    let job = async |context: &Context, locked: &LockedRecipe| {
        let tagged_image = prepared.build(context, locked).await?;
        let outcome = if args.check {
            compare(args, &prepared, context, locked, &tagged_image).await?
        } else {
            verify_and_push(args, &prepared, context, locked, &tagged_image).await?
        };
        Ok(outcome.map(|image| PublishJson {
            images: image.into_list(),
            stack: locked.lock.versions(),
        }))
    };
    let results = prepared
        .hosts
        .run_each(&prepared.entries, job, Outcome::is_success)
        .await;
    let success_label = if args.check {
        "same"
    } else if args.dry_run {
        "planned"
    } else {
        "published"
    };
    let outcome = summarize(&prepared.matrix, results, success_label, terminal)?;
    let indexes = if args.check {
        Vec::new()
    } else {
        prepared.push_shared_tags(args.dry_run).await?
    };
    for index in &indexes {
        if let Some(update) = &index.update {
            let architectures = join_words(&index.architectures, "and");
            terminal.status("Index", format!("{} for {architectures}", index.tag));
            print_tag(terminal, args, &index.tag, update.previous, update.digest);
        }
    }
    Ok(outcome.map(|recipes| PublishedRecipesJson { recipes, indexes }))
}

/// Returns the JSON of an image under its first tag in the registry.
fn image_json(args: &PublishArgs, tagged_image: &TaggedImage) -> ImageJson {
    ImageJson::unverified(
        format!("{}:{}", args.to, tagged_image.first_tag()),
        tagged_image.image.id.clone(),
    )
}

/// Compares an image with the published one, as `--check` does.
async fn compare(
    args: &PublishArgs,
    prepared: &PreparedPublish<'_>,
    context: &Context,
    locked: &LockedRecipe,
    tagged_image: &TaggedImage,
) -> Result<Outcome<ImageJson>> {
    let comparison = prepared.compare(context, locked, tagged_image).await?;
    let publication = PublicationJson {
        published: comparison.is_same,
        digest: Some(comparison.plan.digest),
        tags: Some(comparison.plan.tags),
        differences: Some(comparison.differences),
        ..PublicationJson::default()
    };
    let image = ImageJson {
        publication: Some(publication),
        ..image_json(args, tagged_image)
    };
    Ok(Outcome::yes_or_no(comparison.is_same, image).with_summary(comparison.summary))
}

async fn verify_and_push(
    args: &PublishArgs,
    prepared: &PreparedPublish<'_>,
    context: &Context,
    locked: &LockedRecipe,
    tagged_image: &TaggedImage,
) -> Result<Outcome<ImageJson>> {
    let terminal = &context.terminal;
    let verification = prepared
        .verifier
        .verify(context, locked.recipe.name.reference(), &tagged_image.image)
        .await?;
    checks::print(terminal, &verification);
    let report = verification.report;
    let mut image = image_json(args, tagged_image);
    let blocking_error = push_blocker(&report, args.allow_untested, &image.reference);
    let may_push = blocking_error.is_none();

    let mut publication = PublicationJson::default();
    let mut summary = String::new();
    if may_push || args.dry_run {
        let PushedImage {
            summary: push,
            unlisted_files,
        } = prepared
            .push(context, locked, tagged_image, &report, args.dry_run)
            .await?;
        print_push(terminal, args, &push);
        image.reference = format!("{}:{}", args.to, tagged_image.pushed_tag());
        summary = format!("{}@{}", image.reference, push.digest);
        publication = PublicationJson {
            published: !args.dry_run,
            digest: Some(push.digest),
            layers: Some(push.layers),
            tags: Some(push.tags),
            differences: None,
            unlisted_nvidia_files: Some(unlisted_files),
        };
    }
    if let Some(finding) = blocking_error {
        summary.clone_from(&finding.message);
        terminal.emit(finding);
    }

    image.verified = report.is_verified();
    image.checks = report.checks;
    image.runs_on = report.limits;
    image.publication = Some(publication);
    Ok(Outcome::yes_or_no(may_push, image).with_summary(summary))
}

fn print_push(terminal: &Terminal, args: &PublishArgs, push: &PushSummary) {
    let new_layers: Vec<_> = push.layers.iter().filter(|layer| layer.new).collect();
    let size = DecimalBytes(new_layers.iter().map(|layer| layer.size).sum());
    let layers = format!(
        "{} of {} ({size})",
        new_layers.len(),
        pluralize(push.layers.len(), "layer")
    );
    if args.dry_run {
        terminal.print_result(format!(
            "would push {layers} as {}, and attach the SBOM and the report",
            push.digest
        ));
        for layer in new_layers {
            terminal.print_result(format!("  {} {}", layer.digest, DecimalBytes(layer.size)));
        }
    } else {
        terminal.status("Pushed", format!("{layers}, with the SBOM and the report"));
    }
    for tag in &push.tags {
        print_tag(terminal, args, &tag.tag, tag.previous, push.digest);
    }
}

/// Prints a tag that now points to `digest`, or what would happen to it. `previous` is the digest
/// that it pointed to, if it existed.
fn print_tag(
    terminal: &Terminal,
    args: &PublishArgs,
    tag: &str,
    previous: Option<Digest>,
    digest: Digest,
) {
    let name = format!("{}:{tag}", args.to);
    terminal.print_result(match previous {
        _ if !args.dry_run => format!("{name}@{digest}"),
        None => format!("would create {name}"),
        Some(previous) if previous == digest => format!("would leave {name} as it is"),
        Some(previous) => format!("would move {name} from {previous}"),
    });
}
