//! Builds a plan in the engine, with either of two builders that give the same files.
//!
//! Each image is labelled with a hash of all that went into it, so that nothing is built twice.

mod assembly;
mod backend;
mod bootstrap;
mod contents;
mod dockerfile;
mod extensions;
mod fetch;
pub mod inputs;
mod job;
pub mod layers;
mod loader;
mod names;
mod secrets;
mod taken;

use serde::Serialize;

pub use backend::ask_backend;
pub use contents::{Contents, contents, load};
pub use extensions::fetch as fetch_extension;
pub use fetch::downloads;
pub use names::is_someone_elses;
pub use secrets::{SecretSources, parse_secret, refuse_copying};

use crate::host::Context;
use crate::host::docker::{Image, Network, helper_tag};
use crate::model::{CacheKey, Cause, Error, Finding, ImageRef, Result, Sha256};
use crate::plan::dockerfile::{Content, Input};
use crate::plan::{BuildPlan, ImagePlan, LocalFiles, StageOutputs};
use crate::resolve;

const KEY_LABEL: &str = "cudabox.key";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Builder {
    /// Unpack in parallel, and give the same layers every time
    #[default]
    Layers,
    /// Run the recipe's Dockerfile under BuildKit
    Dockerfile,
}

pub struct Built {
    pub image: Image,
    /// Whether the engine had it already.
    pub was_fresh: bool,
    pub costs: Vec<Cost>,
}

/// What one stretch of a build added to the image, and how long the build waited for it.
#[derive(Serialize)]
pub struct Cost {
    pub title: String,
    pub bytes: u64,
    pub seconds: f64,
    #[serde(rename = "cached")]
    pub was_kept: bool,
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
pub async fn build(context: &Context, plan: &BuildPlan, tag: &ImageRef, options: &BuildOptions) -> Result<Built> {
    let plans = || plan.images().map(|image| &image.plan);
    plans().flat_map(ImagePlan::notes).for_each(|note| context.terminal.emit(note));
    refuse_copying(&options.secrets, plans())?;
    let assembly = assembly::Assembly { context, plan, tag, options };
    context.store.mending(async || assembly.build().await).await
}

/// A hash of the names, modes and contents of copied files. Returns `None` if there are no copies.
pub fn hash_of_copies(copies: Vec<LocalFiles>) -> Result<Option<CacheKey>> {
    let input = |copied| Input { path: String::new(), content: Content::LocalFiles(copied) };
    let copies: Vec<_> = copies.into_iter().map(input).collect();
    (!copies.is_empty()).then(|| inputs::key("", &copies)).transpose()
}

/// Where an unfinished build of `image` is kept.
pub fn packages_tag(image: &ImageRef) -> ImageRef {
    helper_tag("cudabox-packages", image.as_str().trim_end_matches(":latest"))
}

/// One image to build.
#[derive(Clone, Copy)]
struct Order<'a> {
    context: &'a Context,
    plan: &'a ImagePlan,
    outputs: &'a StageOutputs,
    options: &'a BuildOptions,
    tag: &'a ImageRef,
}

impl Order<'_> {
    /// The image, if the engine has it already.
    async fn fresh(&self, key: CacheKey) -> Result<Option<Built>> {
        Ok(labelled(self.context, self.tag, key).await?.map(|image| Built {
            image,
            was_fresh: true,
            costs: Vec::new(),
        }))
    }

    /// The locked base, unless it is bootstrapped, and a name under which the engine has it.
    async fn base(&self) -> Result<Option<(ImageRef, Image)>> {
        let arch = self.plan.arch;
        if let Some(other) = self.context.engine().await?.arch().await?.filter(|other| *other != arch) {
            return Err(Error::refused(
                Cause::BaseMismatch,
                format!("the recipe is for {arch}, but Docker runs on {other}"),
                format!(
                    "point DOCKER_HOST at an {arch} engine, or build what `cudabox render` writes with `docker buildx`"
                ),
            ));
        }
        match &self.plan.base {
            Some(base) => resolve::obtain_base(self.context, base, arch).await.map(Some),
            None => Ok(None),
        }
    }

    /// A hash of what the image inherits from its base besides files. It refuses a base that has been rebuilt.
    async fn base_configuration(&self) -> Result<Option<Sha256>> {
        match &self.plan.base {
            Some(base) => resolve::base_configuration(self.context, base, self.plan.arch).await.map(Some),
            None => Ok(None),
        }
    }

    /// Records the image as cudabox's, and removes what builds that were killed have left.
    async fn tidy(&self, image: &Image) -> Result<()> {
        let (engine, unfinished) = (self.context.engine().await?, packages_tag(self.tag));
        let label = format!("{KEY_LABEL}={unfinished}");
        // Containers go first, since each holds its image.
        let (kept, (), ()) =
            tokio::join!(engine.image(&unfinished), engine.remove_orphans_of(&label), engine.remove_orphans());
        if let Some(kept) = kept? {
            match self.options.builder {
                Builder::Layers => engine.untag(&unfinished).await,
                Builder::Dockerfile => self.context.claim(&kept.id, &unfinished).await?,
            }
        }
        engine.remove_nameless(&label).await;
        self.context.claim(&image.id, self.tag).await
    }

    /// The network of the recipe's `run` steps.
    fn network(&self) -> Network {
        if self.plan.runs_commands() {
            let note =
                Finding::note(Cause::NotLocked, "`run` steps have a network, and what they download is not locked");
            self.context.terminal.emit(note);
        }
        if self.context.http.is_offline() { Network::None } else { Network::Outside }
    }
}

async fn labelled(context: &Context, tag: &ImageRef, key: CacheKey) -> Result<Option<Image>> {
    let image = context.engine().await?.image(tag).await?;
    match image.filter(|image| image.labels.get(KEY_LABEL) == Some(&key.to_string())) {
        Some(image) if names::is_built_by_cudabox(context, &image).await? => Ok(Some(image)),
        _ => Ok(None),
    }
}

/// This process's proxy settings, for a step that has a network. Neither builder lets them into the image.
fn proxies(network: Network) -> impl Iterator<Item = (String, String)> {
    let names = ["http_proxy", "https_proxy", "no_proxy"].into_iter().filter(move |_| network == Network::Outside);
    let names = names.flat_map(|name| [name.into(), name.to_uppercase()]);
    names.filter_map(|name: String| Some((name.clone(), std::env::var(name).ok()?)))
}
