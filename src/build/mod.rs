//! Builds an image in Docker, with either of two builders that produce the same files.
//!
//! A recipe is the user's YAML description of an image, and its steps are instructions such as
//! `run` and `copy`. The lock pins its packages and its base image. A plan, made from both, lists
//! the layers and steps to build. A stage is a helper image from which steps copy files.
//!
//! Each image is labelled with its key, a hash of all its inputs, so that nothing is built twice.

mod backend;
mod bootstrap;
mod contents;
mod copy_from;
mod disk_space;
mod dockerfile;
mod emulation;
mod extensions;
mod fetch;
pub mod inputs;
pub mod layers;
mod loader;
mod local;
mod ownership;
mod script_run;
mod secrets;
mod shared_cache;
mod stages;

use std::fmt::Display;

use serde::Serialize;

pub use backend::query_build_backend;
pub use contents::{ImageContents, image_contents, load_image};
pub use extensions::fetch_extension;
pub use fetch::missing_downloads;
pub use local::{UnmountedFiles, unmounted_files};
pub use ownership::{LAST_LAYER_TITLE, ends_a_build, is_built_by_cudabox, is_protected_tag};
pub use secrets::{SecretSources, check_secrets_not_copied, parse_secret};
pub use shared_cache::{SharedCache, SharedEntry, prefer_shared_wheels, share_wheels};

use crate::host::Context;
use crate::host::docker::{DockerImage, NetworkAccess, helper_tag};
use crate::model::{CacheKey, Cause, Finding, ImageRef, Result, Sha256};
use crate::plan::dockerfile::{ContextContent, ContextInput};
use crate::plan::{BuildPlan, ImagePlan, LocalFiles, StageOutputs};
use crate::resolve;

/// The image label that holds the hash of the image's inputs.
const KEY_LABEL: &str = "cudabox.key";

/// The method by which an image is built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Builder {
    /// Unpack packages in parallel, and produce the same layers every time
    #[default]
    Layers,
    /// Run the recipe's Dockerfile under BuildKit
    Dockerfile,
}

/// The result of a build.
pub struct BuiltImage {
    pub image: DockerImage,
    /// Whether Docker already had the image, so that nothing was built.
    pub was_up_to_date: bool,
    /// The phases of the build. There are none if the image was up to date.
    pub costs: Vec<BuildCost>,
}

/// The size that one phase of a build added to the image, and the time that the phase took.
#[derive(Serialize)]
pub struct BuildCost {
    pub title: String,
    pub bytes: u64,
    pub seconds: f64,
    #[serde(rename = "cached")]
    pub was_cached: bool,
}

/// The command-line choices that affect how a plan is built, but not what the image contains.
#[derive(Clone, Default)]
pub struct BuildOptions {
    pub builder: Builder,
    /// The secrets given with `--secret`.
    pub secrets: SecretSources,
    /// Whether to open a shell in the container of a step that fails.
    pub shell_on_failure: bool,
}

/// Builds a plan's stages and then its image, and tags that image.
pub async fn build(
    context: &Context,
    plan: &BuildPlan,
    tag: &ImageRef,
    options: &BuildOptions,
    shared_cache: Option<&dyn SharedCache>,
) -> Result<BuiltImage> {
    let image_plans = || plan.images().map(|image| &image.plan);
    for note in image_plans().flat_map(ImagePlan::notes) {
        context.terminal.emit(note);
    }
    check_secrets_not_copied(&options.secrets, image_plans())?;
    let builder = stages::PlanBuilder {
        context,
        plan,
        tag,
        options,
        shared_cache,
        helper_costs: Default::default(),
    };
    context
        .store
        .retry_on_damage(async || builder.build().await)
        .await
}

/// Hashes the names, modes and contents of copied files. Returns `None` if there are no copies.
pub fn hash_of_copies(copies: Vec<LocalFiles>) -> Result<Option<CacheKey>> {
    if copies.is_empty() {
        return Ok(None);
    }
    // Only the files are hashed, so the path and the instructions are left empty.
    let input = |copied| ContextInput {
        path: String::new(),
        content: ContextContent::LocalFiles(copied),
    };
    let copies: Vec<_> = copies.into_iter().map(input).collect();
    inputs::key("", &copies).map(Some)
}

/// Returns the tag under which an unfinished build of `image` is kept.
pub fn unfinished_tag(image: &ImageRef) -> ImageRef {
    helper_tag(
        "cudabox-packages",
        image.as_str().trim_end_matches(":latest"),
    )
}

/// Returns the tag under which the layers of `image` are loaded while its scripts run.
pub fn preloaded_tag(image: &ImageRef) -> ImageRef {
    unfinished_tag(&ImageRef::new_unchecked(format!("{image}-preloaded")))
}

/// Everything that a builder needs to build one image.
#[derive(Clone, Copy)]
struct BuildRequest<'a> {
    context: &'a Context,
    plan: &'a ImagePlan,
    /// The compiled wheels, and the files that steps copy from other images.
    outputs: &'a StageOutputs,
    options: &'a BuildOptions,
    tag: &'a ImageRef,
}

impl BuildRequest<'_> {
    /// Returns the requested image if Docker already has it with this key.
    async fn find_up_to_date(&self, key: CacheKey) -> Result<Option<BuiltImage>> {
        let image = find_image_with_key(self.context, self.tag, key).await?;
        Ok(image.map(|image| BuiltImage {
            image,
            was_up_to_date: true,
            costs: Vec::new(),
        }))
    }

    /// Returns the locked base image and its name in Docker. Returns `None` if the base is instead
    /// bootstrapped, that is, created from debs.
    async fn base(&self) -> Result<Option<(ImageRef, DockerImage)>> {
        let arch = self.plan.arch;
        emulation::require_arch(self.context, arch).await?;
        match &self.plan.base {
            Some(base) => {
                let (name, image) = resolve::obtain_base(self.context, base, arch).await?;
                let image = contents::with_whole_config(self.context, image).await?;
                Ok(Some((name, image)))
            }
            None => Ok(None),
        }
    }

    /// Returns a hash of the settings that the image inherits from its base. Fails if the base has
    /// been rebuilt since it was locked.
    async fn base_configuration(&self) -> Result<Option<Sha256>> {
        match &self.plan.base {
            Some(base) => resolve::base_configuration(self.context, base, self.plan.arch)
                .await
                .map(Some),
            None => Ok(None),
        }
    }

    /// Records the image as cudabox's own, and removes what killed builds have left behind.
    async fn record_and_clean_up(&self, image: &DockerImage) -> Result<()> {
        let engine = self.context.engine().await?;
        let unfinished = unfinished_tag(self.tag);
        // The layer builder's unfinished images have their tag in this label, in place of a key.
        let label = format!("{KEY_LABEL}={unfinished}");
        // Containers are removed before images, because a container keeps its image in use.
        let preloaded = preloaded_tag(self.tag);
        let (unfinished_image, preloaded_image, (), ()) = tokio::join!(
            engine.inspect_image(&unfinished),
            engine.inspect_image(&preloaded),
            engine.remove_orphans_with_label(&label),
            engine.remove_orphans()
        );
        if preloaded_image?.is_some() {
            engine.untag(&preloaded).await;
        }
        if let Some(unfinished_image) = unfinished_image? {
            // The Dockerfile builder keeps its image of the packages under this tag, for the next
            // build.
            match self.options.builder {
                Builder::Layers => engine.untag(&unfinished).await,
                Builder::Dockerfile => {
                    self.context
                        .record_image(&unfinished_image.id, &unfinished)
                        .await?
                }
            }
        }
        engine.remove_dangling_images(&label).await;
        self.context.record_image(&image.id, self.tag).await
    }

    /// Returns the network for the recipe's `run` steps, and notes that their downloads are not
    /// locked.
    fn network(&self) -> NetworkAccess {
        if self.plan.runs_commands() {
            let note = Finding::note(
                Cause::NotLocked,
                "`run` steps have a network, and what they download is not locked",
            );
            self.context.terminal.emit(note);
        }
        if self.context.http.is_offline() {
            NetworkAccess::None
        } else {
            NetworkAccess::Allowed
        }
    }
}

/// Returns the image with this tag if cudabox built it from the inputs that `key` stands for.
async fn find_image_with_key(
    context: &Context,
    tag: &ImageRef,
    key: CacheKey,
) -> Result<Option<DockerImage>> {
    let image = context.engine().await?.inspect_image(tag).await?;
    let image = match image.filter(|image| image.labels.get(KEY_LABEL) == Some(&key.to_string())) {
        Some(image) if ownership::is_built_by_cudabox(context, &image).await? => Some(image),
        _ => None,
    };
    log_lookup(format_args!("the image {tag}"), key, image.is_some());
    Ok(image)
}

/// Logs whether a cached result was found.
fn log_lookup(subject: impl Display, key: CacheKey, is_hit: bool) {
    let outcome = if is_hit { "hit" } else { "miss" };
    tracing::debug!(%key, "cache {outcome} for {subject}");
}

/// Returns this process's proxy variables if the step has a network. Neither builder stores them
/// in the image.
fn proxy_variables(network: NetworkAccess) -> Vec<(String, String)> {
    if network != NetworkAccess::Allowed {
        return Vec::new();
    }
    [
        "http_proxy",
        "HTTP_PROXY",
        "https_proxy",
        "HTTPS_PROXY",
        "no_proxy",
        "NO_PROXY",
    ]
    .into_iter()
    .filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)))
    .collect()
}

/// Lowercases a title's leading "The", so that it can follow a verb in a status line.
fn title_in_sentence(title: &str) -> String {
    match title.strip_prefix("The ") {
        Some(rest) => format!("the {rest}"),
        None => title.to_owned(),
    }
}
