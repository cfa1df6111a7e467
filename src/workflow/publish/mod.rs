//! Prepares the images of a recipe for a registry, and compares them with what a registry has.
//!
//! A recipe is the YAML file that describes an image, and its lock pins the version of every
//! package. A recipe with a `matrix` key expands to several variants, called entries. An entry is
//! possible if it breaks no compatibility rule.

mod tag_plan;

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use serde::Serialize;

use super::docker_hosts::DockerHosts;
use super::matrix::Matrix;
use super::session::BuildSession;
use super::shared_cache;
use super::verification::{GpuOptions, Verifier};
use crate::build;
use crate::host::Context;
use crate::host::docker::{DockerHost, DockerImage};
use crate::model::{Cause, Finding, Result, join_words};
use crate::plan::LockedRecipe;
use crate::publish::shared_tag::{self, IndexUpdate};
use crate::publish::{
    self, Descriptor, Digest, ImageDifference, ImageRepository, PushSummary, RegistryClient,
    TagTemplate, TagUpdate, Upload, export,
};
use crate::resolve::RecipeLocks;
use crate::verify::{CheckStatus, VerificationReport};
use tag_plan::{ImageTags, SharedTag, TagPlan};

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
    tags: TagPlan<'a>,
    registry: RegistryClient,
    /// The manifests that this command has pushed or would push, by their part tags.
    parts: Mutex<HashMap<String, Descriptor>>,
}

/// A built image, and the tags that it gets in the registry.
pub struct TaggedImage {
    pub image: DockerImage,
    tags: ImageTags,
}

impl TaggedImage {
    /// Returns the first tag that was asked for, which a push may leave as it is.
    pub fn first_tag(&self) -> &str {
        let ImageTags {
            own, shared, held, ..
        } = &self.tags;
        let mut tags = own.iter().chain(shared).chain(held);
        tags.next().expect("an image has at least one tag")
    }

    /// Returns a tag that points to this very image once it is pushed.
    pub fn pushed_tag(&self) -> &str {
        let mut tags = self.tags.own.iter().chain(&self.tags.part);
        tags.next().expect("an image has an own tag or a part tag")
    }
}

/// The result of pushing one image.
pub struct PushedImage {
    pub summary: PushSummary,
    /// The files of the CUDA toolkit that NVIDIA's licence does not list as distributable.
    pub unlisted_files: Vec<String>,
}

/// The state of a tag that the images of several architectures share.
#[derive(Serialize)]
pub struct SharedTagResult {
    pub tag: String,
    pub architectures: Vec<String>,
    /// This is `None` if the tag was left as it was, because an image is missing.
    #[serde(flatten)]
    pub update: Option<IndexUpdate>,
    missing: Vec<MissingPart>,
}

#[derive(Serialize)]
struct MissingPart {
    entry: String,
    /// The tag under which the entry's image was looked for.
    tag: Option<String>,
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
        let tags = TagPlan::new(file, locks, target.tags, &matrix, &context.terminal)?;
        Ok(Self {
            matrix,
            hosts,
            verifier,
            entries,
            session,
            tags,
            registry,
            parts: Mutex::default(),
        })
    }

    pub async fn build(&self, context: &Context, locked: &LockedRecipe) -> Result<TaggedImage> {
        let tags = self.tags.tags_of(locked, &self.registry).await?;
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
    ) -> Result<PushedImage> {
        let contents = build::image_contents(context, &tagged.image).await?;
        let unlisted_files = publish::report_unlisted_files(context, &contents).await?;
        let ImageTags {
            own, held, part, ..
        } = &tagged.tags;
        for tag in held {
            let message = format!(
                "{}:{tag} is for several architectures, and is not replaced by the {} image alone",
                self.registry.repository, locked.recipe.arch
            );
            let fix = "give a --tag that is the same for all architectures, or one with `{arch}`";
            (context.terminal).emit(Finding::warning(Cause::NotPublished, message).with_fix(fix));
        }
        let upload = Upload {
            context,
            registry: &self.registry,
            contents: &contents,
            tags: &Vec::from_iter(own.iter().chain(part).cloned()),
        };
        let mut summary = if dry_run {
            upload.dry_run().await?
        } else {
            let summary = upload.push(&locked.recipe, &locked.lock, report).await?;
            shared_cache::put(context, locked).await?;
            summary
        };
        summary.tags.truncate(own.len());
        if let Some(part) = part {
            let mut parts = self.parts.lock().unwrap_or_else(PoisonError::into_inner);
            parts.insert(part.clone(), summary.descriptor.clone());
        }
        Ok(PushedImage {
            summary,
            unlisted_files,
        })
    }

    /// Points each shared tag at the images of all its architectures, if they are all published.
    /// Call this after every entry has been pushed.
    pub async fn push_shared_tags(&self, dry_run: bool) -> Result<Vec<SharedTagResult>> {
        let parts = (self.parts.lock().unwrap_or_else(PoisonError::into_inner)).clone();
        let mut results = Vec::new();
        for SharedTag { tag, members } in &self.tags.shared {
            let mut manifests = Vec::new();
            let mut missing = Vec::new();
            for member in members {
                let manifest = match &member.part_tag {
                    // An earlier push does not stand in for an entry that has just failed.
                    Some(part) if member.is_selected => parts.get(part).cloned(),
                    Some(part) => {
                        shared_tag::manifest_for_arch(&self.registry, part, member.arch).await?
                    }
                    None => None,
                };
                match manifest {
                    Some(manifest) => manifests.push((member.arch, manifest)),
                    None => missing.push(MissingPart {
                        entry: member.entry.clone(),
                        tag: member.part_tag.clone(),
                    }),
                }
            }
            let update = if missing.is_empty() {
                Some(shared_tag::push_index(&self.registry, tag, manifests, dry_run).await?)
            } else {
                self.report_missing_parts(tag, &missing);
                None
            };
            results.push(SharedTagResult {
                tag: tag.clone(),
                architectures: members.iter().map(|it| it.arch.to_string()).collect(),
                update,
                missing,
            });
        }
        Ok(results)
    }

    fn report_missing_parts(&self, tag: &str, missing: &[MissingPart]) {
        let entries = join_words(
            missing.iter().map(|part| format!("`{}`", part.entry)),
            "and",
        );
        let message = format!(
            "{}:{tag} is for several architectures, and stays as it is without {entries}",
            self.registry.repository
        );
        let fix = if missing.iter().any(|part| part.tag.is_none()) {
            "run `cudabox lock` for the whole matrix, and publish every entry from that lock"
        } else {
            "publish the rest from the same recipe, lock and files, here or in another job"
        };
        let warning = Finding::warning(Cause::NotPublished, message).with_fix(fix);
        self.session.context.terminal.emit(warning);
    }

    /// Compares an image with what each of its tags points to in the registry. Each tag is reported
    /// as soon as it is compared, because listing the differences downloads the published image.
    pub async fn compare(
        &self,
        context: &Context,
        locked: &LockedRecipe,
        tagged: &TaggedImage,
    ) -> Result<RegistryComparison> {
        let contents = build::image_contents(context, &tagged.image).await?;
        let upload = Upload {
            context,
            registry: &self.registry,
            contents: &contents,
            tags: &tagged.tags.own,
        };
        let mut plan = upload.dry_run().await?;
        for tag in tagged.tags.shared.iter().chain(&tagged.tags.held) {
            let manifest =
                shared_tag::manifest_for_arch(&self.registry, tag, locked.recipe.arch).await?;
            plan.tags.push(TagUpdate {
                tag: tag.clone(),
                previous: manifest.map(|manifest| manifest.digest),
            });
        }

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
