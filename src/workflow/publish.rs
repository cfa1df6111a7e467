//! Prepares the images of a recipe for a registry, and compares them with what a registry has.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. An entry is
//! possible if it breaks no compatibility rule.

use std::collections::BTreeMap;

use super::docker_hosts::DockerHosts;
use super::matrix::Matrix;
use super::recipe_file::RecipeFile;
use super::session::BuildSession;
use super::shared_cache;
use super::verification::{GpuOptions, Verifier};
use crate::build;
use crate::host::docker::{DockerHost, DockerImage};
use crate::host::{Context, Terminal};
use crate::model::{Cause, Error, Finding, LogError, Result, join_words};
use crate::plan::LockedRecipe;
use crate::publish::{
    self, Digest, ImageDifference, ImageRepository, PushSummary, RegistryClient, TagTemplate,
    Upload, export,
};
use crate::recipe::Recipe;
use crate::resolve::{self, RecipeLocks};
use crate::verify::{CheckStatus, VerificationReport};

/// The number of differing files that are printed for a tag. `--json` lists them all.
const MAX_DIFFERENCES_SHOWN: usize = 50;

/// Where the images are published.
pub struct PublishTarget<'a> {
    pub repository: &'a ImageRepository,
    pub tags: &'a [TagTemplate],
    pub plain_http: bool,
    /// Whether the registry is only read, as under `--check`.
    pub is_read_only: bool,
}

/// The locked entries that `cudabox publish` works on, and its connections.
pub struct PreparedPublish<'a> {
    pub matrix: Matrix,
    pub hosts: DockerHosts,
    pub verifier: Verifier,
    /// The locked recipe of each possible entry.
    pub entries: Vec<Result<LockedRecipe>>,
    session: &'a BuildSession,
    tag_templates: &'a [TagTemplate],
    registry: RegistryClient,
}

/// A built image, and the tags that it gets in the registry.
pub struct TaggedImage {
    pub image: DockerImage,
    pub tags: Vec<String>,
}

/// The result of `publish --check` for one image.
pub struct RegistryComparison {
    /// What a push would do.
    pub plan: PushSummary,
    pub differences: Vec<ImageDifference>,
    /// Whether every tag points to the image that the lock builds.
    pub is_same: bool,
    pub summary: String,
}

impl<'a> PreparedPublish<'a> {
    /// Reads the recipes, connects to Docker and to the registry, and locks every entry.
    pub async fn new(
        session: &'a BuildSession,
        target: PublishTarget<'a>,
        hosts: &[DockerHost],
        gpu: GpuOptions,
    ) -> Result<Self> {
        let BuildSession { context, file, .. } = session;
        let matrix = Matrix::new(session.load(hosts).await?, &context.terminal);
        matrix.refuse_impossible_unless_matrix(&context.terminal)?;
        matrix
            .possible_recipes()
            .into_iter()
            .try_for_each(export::refuse_credentials)?;
        let (hosts, verifier, registry) = tokio::try_join!(
            DockerHosts::connect(context, hosts),
            Verifier::new(context, gpu),
            RegistryClient::open(
                context,
                target.repository,
                target.plain_http,
                !target.is_read_only
            ),
        )?;

        // Tags come from the locks, and all tags must be known before any is moved.
        let locker = session.locker()?;
        let entries = locker.lock_all(&hosts, &matrix).await?;
        let locks = if locker.has_changed_file() {
            &RecipeLocks::open(&file.path, &file.overrides)?
        } else {
            file.locks()?
        };
        refuse_shared_tags(file, locks, target.tags, &matrix, &context.terminal)?;
        Ok(Self {
            matrix,
            hosts,
            verifier,
            entries,
            session,
            tag_templates: target.tags,
            registry,
        })
    }

    pub async fn build(&self, context: &Context, locked: &LockedRecipe) -> Result<TaggedImage> {
        let tags = publish::expand_tags(self.tag_templates, &locked.recipe, &locked.lock)?;
        shared_cache::prefer_shared(context, locked).await?;
        let image = self.session.named_build(locked)?.run(context).await?.image;
        export::refuse_credentials_in_image(&image)?;
        Ok(TaggedImage { image, tags })
    }

    /// Pushes an image with its SBOM (software bill of materials) and its test report. With
    /// `dry_run`, it only plans the push.
    pub async fn push(
        &self,
        context: &Context,
        locked: &LockedRecipe,
        tagged: &TaggedImage,
        report: &VerificationReport,
        dry_run: bool,
    ) -> Result<PushSummary> {
        let contents = build::image_contents(context, &tagged.image).await?;
        let upload = Upload {
            context,
            registry: &self.registry,
            contents: &contents,
            tags: &tagged.tags,
        };
        if dry_run {
            upload.dry_run().await
        } else {
            let summary = upload.push(&locked.recipe, &locked.lock, report).await?;
            shared_cache::put(context, locked).await?;
            Ok(summary)
        }
    }

    /// Compares an image with what each of its tags points to in the registry. Each tag is reported
    /// as soon as it is compared, because listing the differences downloads the published image.
    pub async fn compare(
        &self,
        context: &Context,
        tagged: &TaggedImage,
    ) -> Result<RegistryComparison> {
        let contents = build::image_contents(context, &tagged.image).await?;
        let upload = Upload {
            context,
            registry: &self.registry,
            contents: &contents,
            tags: &tagged.tags,
        };
        let plan = upload.dry_run().await?;

        let mut is_same = true;
        let mut summary = String::new();
        let mut differences = Vec::new();
        let mut compared_digests = Vec::new();
        for tag in &plan.tags {
            let name = format!("{}:{}", self.registry.repository, tag.tag);
            // `tag.previous` is the digest that the tag points to in the registry, if it exists.
            let finding = match tag.previous {
                Some(published) if published == plan.digest => {
                    let line = format!("{name} is what the lock builds: {published}");
                    context.terminal.print_result(&line);
                    if is_same {
                        summary = line;
                    }
                    continue;
                }
                Some(published) => {
                    if !compared_digests.contains(&published) {
                        compared_digests.push(published);
                        differences.extend(list_differences(&upload, &name, published).await?);
                    }
                    let message =
                        format!("{name} is {published}, but the lock builds {}", plan.digest);
                    Finding::error(Cause::ImageDiffers, message).with_fix(
                        "publish again if the recipe has changed; a `run` step must write the \
                         same bytes every time",
                    )
                }
                None => Finding::error(
                    Cause::NotPublished,
                    format!("{name} is not in the registry"),
                )
                .with_fix("publish it, or check `--tag`"),
            };
            is_same = false;
            summary.clone_from(&finding.message);
            context.terminal.emit(finding);
        }
        Ok(RegistryComparison {
            plan,
            differences,
            is_same,
            summary,
        })
    }
}

/// Reports and returns the differences between the upload and the image published as `name`.
async fn list_differences(
    upload: &Upload<'_>,
    name: &str,
    published: Digest,
) -> Result<Vec<ImageDifference>> {
    let terminal = &upload.context.terminal;
    let Some(differences) = upload.differences(published).await? else {
        terminal.print_result(format!("{name} is not a single image"));
        return Ok(Vec::new());
    };
    if differences.is_empty() {
        terminal.print_result(format!(
            "{name} has the same files and settings, packed in another way"
        ));
    }
    for difference in differences.iter().take(MAX_DIFFERENCES_SHOWN) {
        terminal.print_result(difference.to_string());
    }
    if differences.len() > MAX_DIFFERENCES_SHOWN {
        terminal.print_result(format!(
            "and {} more",
            differences.len() - MAX_DIFFERENCES_SHOWN
        ));
    }
    Ok(differences)
}

/// Refuses a tag that two selected entries would share. A clash with an entry that `--only` leaves
/// out is only a warning, because it may be intended, or another CI job may publish that entry.
fn refuse_shared_tags(
    file: &RecipeFile,
    locks: &RecipeLocks,
    tag_templates: &[TagTemplate],
    matrix: &Matrix,
    terminal: &Terminal,
) -> Result<()> {
    let mut recipes = Vec::new();
    for unevaluated in file.unevaluated_without_only()? {
        let evaluated = resolve::read_recipes_as_locked(&[unevaluated], Some(locks))
            .ok_or_log("read an entry of the matrix");
        recipes.extend(evaluated.unwrap_or_default());
    }

    let mut entries_by_tag = BTreeMap::<_, Vec<_>>::new();
    for recipe in &recipes {
        // An entry that is not selected may have no lock yet, and then it has no tags either.
        let Some(lock) = locks.previous(recipe) else {
            continue;
        };
        let tags = publish::expand_tags(tag_templates, recipe, lock)
            .ok_or_log("compute the tags of an entry");
        for tag in tags.unwrap_or_default() {
            entries_by_tag
                .entry(tag)
                .or_default()
                .extend(recipe.entry_name());
        }
    }

    let selected_entry_names: Vec<_> = matrix
        .possible_recipes()
        .into_iter()
        .filter_map(Recipe::entry_name)
        .collect();
    for (tag, names) in entries_by_tag.iter().filter(|(_, names)| names.len() > 1) {
        let message = format!(
            "{} would have the same tag, `{tag}`",
            join_words(names, "and")
        );
        let fix = "give a --tag that tells them apart, such as `{entry}`";
        match names
            .iter()
            .filter(|name| selected_entry_names.contains(name))
            .count()
        {
            0 => {}
            1 => terminal.emit(Finding::warning(Cause::BadInput, message).with_fix(fix)),
            _ => return Err(Error::input(message, fix)),
        }
    }
    Ok(())
}

/// Returns the error that keeps an image with this report from being pushed, if there is one.
pub fn push_blocker(
    report: &VerificationReport,
    allow_untested: bool,
    reference: &str,
) -> Option<Finding> {
    let message = |status: CheckStatus, what: &str| {
        let checks = report.checks.iter().filter(|check| check.status == status);
        let names = join_words(checks.map(|check| format!("`{}`", check.name)), "and");
        format!("{reference} is not pushed, since {names} {what}")
    };
    if report.count(CheckStatus::Failed) > 0 {
        let finding = Finding::error(Cause::CheckFailed, message(CheckStatus::Failed, "failed"));
        Some(finding.with_fix("fix the recipe, and publish again"))
    } else if report.count(CheckStatus::NotTested) > 0 && !allow_untested {
        let finding = Finding::error(
            Cause::NotTested,
            message(CheckStatus::NotTested, "did not run"),
        );
        Some(finding.with_fix("verify on a GPU, here or with --gpu-host, or pass --allow-untested"))
    } else {
        None
    }
}
