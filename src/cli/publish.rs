//! `cudabox publish`.

use std::collections::BTreeMap;

use indicatif::DecimalBytes;
use serde_json::{Value, json};

use super::gpu::{GpuArgs, Verifier};
use super::image::BuildArgs;
use super::lock::Locking;
use super::matrix::{Family, Hosts};
use super::{Outcome, RecipeArgs};
use crate::build;
use crate::host::{Context, Terminal};
use crate::model::{Cause, Error, Finding, Result, counted, listed};
use crate::plan::lock::Lock;
use crate::publish::{self, Push, Registry, Repository, Template, Upload, export};
use crate::recipe::{Draft, Recipe};
use crate::resolve::RecipeLocks;
use crate::verify::{Report, Status};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    recipe: RecipeArgs,
    /// The repository, such as registry.example/team/cuda
    #[arg(long, value_name = "REPOSITORY")]
    to: Repository,
    /// A tag, with fields such as {cuda.minor}; repeat it for more [default: as in 12.9.1-cudnn9-devel-ubuntu24.04]
    #[arg(long, short, value_name = "TEMPLATE")]
    tag: Vec<Template>,
    /// Push although some checks could not run. A failed check always blocks the push
    #[arg(long, conflicts_with = "require_gpu")]
    allow_untested: bool,
    /// Build and verify, then show what would be pushed
    #[arg(long)]
    dry_run: bool,
    /// Build from the lock and compare with the registry, naming the files that differ. Nothing is pushed
    #[arg(long, conflicts_with_all = ["dry_run", "require_gpu", "gpu_via", "gpu_host"])]
    check: bool,
    /// Talk to the registry without TLS, as is done anyway with one on this machine
    #[arg(long)]
    plain_http: bool,
    #[command(flatten)]
    building: BuildArgs,
    #[command(flatten)]
    gpu: GpuArgs,
    #[command(flatten)]
    hosts: Hosts,
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let context = args.building.context(terminal)?;
    let locked = args.building.strictness.locked || args.check;
    let family = Family::sift(args.recipe.load_to_build(&args.hosts.first(&context), locked).await?, terminal);
    family.accept(terminal)?;
    family.possible().into_iter().try_for_each(export::refuse_credentials)?;
    let (engines, verifier, registry) = tokio::try_join!(
        args.hosts.greet(&context),
        Verifier::new(&context, &args.gpu),
        Registry::open(&context, &args.to, args.plain_http, !args.check),
    )?;

    // Tags come from locks, and all must be known before any is moved.
    let locks = Locking::open(&args.recipe, locked)?.all(&engines, &family).await?;
    refuse_shared_tags(args, &family, terminal)?;
    let job = async |context: &Context, recipe: &Recipe, lock: &Lock| {
        one(args, context, &verifier, &registry, recipe, lock).await
    };
    let results = family.spread(&engines, &locks, job).await;
    let word = if args.check {
        "same"
    } else if args.dry_run {
        "planned"
    } else {
        "published"
    };
    family.sum_up(results, word, terminal)
}

/// A clash with an entry that is not picked is only warned of: it may be meant, or another job may publish that one.
fn refuse_shared_tags(args: &Args, family: &Family, terminal: &Terminal) -> Result<()> {
    let locks = RecipeLocks::open(&args.recipe.recipe, &args.recipe.overrides.set)?;
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    let whole = Draft::all(&args.recipe.recipe, &args.recipe.overrides.set, &[], crate::resolve::grants(false))?;
    // An entry that is not picked may have no lock yet, and then has no tags either.
    let whole: Vec<_> =
        whole.chunks(1).flat_map(|draft| crate::resolve::as_locked(draft, Some(&locks))).flatten().collect();
    for recipe in &whole {
        let tags = locks.earlier(recipe).and_then(|lock| publish::tags(&args.tag, recipe, lock).ok());
        tags.into_iter().flatten().for_each(|tag| owners.entry(tag).or_default().extend(recipe.entry_name()));
    }
    let picked: Vec<_> = family.possible().into_iter().filter_map(Recipe::entry_name).collect();
    for (tag, names) in owners.iter().filter(|(_, names)| names.len() > 1) {
        let message = format!("{} would have the same tag, `{tag}`", listed(names, "and"));
        let fix = "give a --tag that tells them apart, such as `{entry}`";
        match names.iter().filter(|name| picked.contains(name)).count() {
            0 => {}
            1 => terminal.emit(Finding::warning(Cause::BadInput, message).fix(fix)),
            _ => return Err(Error::input(message, fix)),
        }
    }
    Ok(())
}

async fn one(
    args: &Args,
    context: &Context,
    verifier: &Verifier<'_>,
    registry: &Registry,
    recipe: &Recipe,
    lock: &Lock,
) -> Result<Outcome> {
    let (terminal, name, tags) = (&context.terminal, recipe.name.reference(), publish::tags(&args.tag, recipe, lock)?);
    let image = args.recipe.request(recipe, lock, args.building.options()?)?.build(context).await?.image;
    export::refuse_credentials_in(&image)?;
    let reference = format!("{}:{}", args.to, tags[0]);
    let mut entry =
        json!({"reference": reference, "id": image.id, "verified": false, "checks": [], "published": false});
    let finish = |outcome: Outcome, entry: Value| Ok(outcome.with("images", [entry]).with("stack", lock.versions()));
    if args.check {
        let shipment = Upload { context, registry, contents: &build::contents(context, &image).await?, tags: &tags };
        return finish(compare(&shipment, &mut entry).await?, entry);
    }

    let (report, _) = verifier.verify(context, name, &image).await?;
    (entry["verified"], entry["checks"]) = (report.is_verified().into(), json!(report.checks));
    let objection = objection(&report, args.allow_untested, &reference);
    let mut outcome = Outcome::answer(objection.is_none());
    if objection.is_none() || args.dry_run {
        let shipment = Upload { context, registry, contents: &build::contents(context, &image).await?, tags: &tags };
        let push = if args.dry_run { shipment.plan().await? } else { shipment.push(recipe, lock, &report).await? };
        show(&push, args, terminal);
        outcome.short = format!("{reference}@{}", push.digest);
        (entry["digest"], entry["layers"], entry["tags"]) = (json!(push.digest), json!(push.layers), json!(push.tags));
        entry["published"] = (!args.dry_run).into();
    }
    if let Some(finding) = objection {
        outcome.short = finding.message.clone();
        terminal.emit(finding);
    }
    finish(outcome, entry)
}

fn objection(report: &Report, allow_untested: bool, reference: &str) -> Option<Finding> {
    let (status, cause, what, fix) = match report.count(Status::Failed) {
        0 if allow_untested => return None,
        0 => (
            Status::NotTested,
            Cause::NotTested,
            "did not run",
            "verify on a GPU, here or with --gpu-host, or pass --allow-untested",
        ),
        _ => (Status::Failed, Cause::CheckFailed, "failed", "mend the recipe, and publish again"),
    };
    let names: Vec<_> =
        report.checks.iter().filter(|it| it.status == status).map(|it| format!("`{}`", it.name)).collect();
    let finding = Finding::error(cause, format!("{reference} is not pushed, since {} {what}", listed(&names, "and")));
    (!names.is_empty()).then(|| finding.fix(fix))
}

fn show(push: &Push, args: &Args, terminal: &Terminal) {
    let new: Vec<_> = push.layers.iter().filter(|layer| layer.new).collect();
    let size = DecimalBytes(new.iter().map(|layer| layer.size).sum());
    let layers = format!("{} of {} ({size})", new.len(), counted(push.layers.len(), "layer"));
    if !args.dry_run {
        terminal.status("Pushed", format!("{layers}, with the SBOM and the report"));
        return push
            .tags
            .iter()
            .for_each(|moved| terminal.result(format!("{}:{}@{}", args.to, moved.tag, push.digest)));
    }
    terminal.result(format!("would push {layers} as {}, and attach the SBOM and the report", push.digest));
    new.iter().for_each(|layer| terminal.result(format!("  {} {}", layer.digest, DecimalBytes(layer.size))));
    for moved in &push.tags {
        terminal.result(match moved.was {
            None => format!("would create {}:{}", args.to, moved.tag),
            Some(was) if was == push.digest => format!("would leave {}:{} as it is", args.to, moved.tag),
            Some(was) => format!("would move {}:{} from {was}", args.to, moved.tag),
        });
    }
}

async fn compare(shipment: &Upload<'_>, entry: &mut Value) -> Result<Outcome> {
    /// `--json` has them all.
    const MAX_SHOWN: usize = 50;
    let (terminal, plan) = (&shipment.context.terminal, shipment.plan().await?);
    let (mut outcome, mut compared, mut all) = (Outcome::default(), Vec::new(), Vec::new());
    for moved in &plan.tags {
        let name = format!("{}:{}", shipment.registry.repository, moved.tag);
        let (cause, message, fix) = match moved.was {
            Some(was) if was == plan.digest => {
                let line = format!("{name} is what the lock builds: {was}");
                terminal.result(&line);
                outcome.short = if outcome.exit == 0 { line } else { outcome.short };
                continue;
            }
            None => (Cause::NotPublished, format!("{name} is not in the registry"), "publish it, or check `--tag`"),
            Some(was) => (
                Cause::ImageDiffers,
                format!("{name} is {was}, but the lock builds {}", plan.digest),
                "publish again if the recipe has changed; a `run` step must write the same bytes every time",
            ),
        };
        if let Some(was) = moved.was.filter(|was| !compared.contains(was)) {
            compared.push(was);
            let differences = shipment.differences(was).await?;
            match differences.as_deref() {
                None => terminal.result(format!("{name} is not a single image")),
                Some([]) => terminal.result(format!("{name} has the same files and settings, packed in another way")),
                Some(found) => found.iter().take(MAX_SHOWN).for_each(|it| terminal.result(it.to_string())),
            }
            if let Some(more) = differences.as_ref().and_then(|found| found.len().checked_sub(MAX_SHOWN + 1)) {
                terminal.result(format!("and {} more", more + 1));
            }
            all.extend(differences.into_iter().flatten());
        }
        outcome = Outcome::answer(false).in_short(&message);
        terminal.emit(Finding::error(cause, message).fix(fix));
    }
    (entry["digest"], entry["tags"], entry["differences"]) = (json!(plan.digest), json!(plan.tags), json!(all));
    entry["published"] = (outcome.exit == 0).into();
    Ok(outcome)
}
