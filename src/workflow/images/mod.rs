//! Lists the images that cudabox built on this machine, or that are published in a repository.
//!
//! An image stores its recipe and its lock, which pins the version of every package. A published
//! image also has a software bill of materials (SBOM) and the reports of its checks.

mod query;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;

pub use query::{PackageMatch, PackageQuery};

use super::{stored_recipe, verification};
use crate::files::folder_entries;
use crate::formats::installed::DPKG_STATUS;
use crate::host::Context;
use crate::host::docker::{DockerImage, is_helper_image};
use crate::host::store::BuiltImageRecord;
use crate::import::EmbeddedRecipe;
use crate::model::{Cause, Error, ExitClass, Finding, ImageRef, Result, join_words, pluralize};
use crate::plan::lock::Lock;
use crate::publish::{
    Digest, ImageRepository, PublishedImage, RegistryClient, VerificationStatus, sbom, shared_tag,
};
use crate::recipe::{Base, Recipe};

const MAX_PARALLEL_IMAGES: usize = 8;

/// One tag of an image, for one architecture.
#[derive(Clone, Serialize)]
pub struct ListedImage {
    pub reference: String,
    /// Docker's id of a local image.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    digest: Option<Digest>,
    pub arch: String,
    /// The size in Docker, or the compressed size in a registry.
    pub size: u64,
    /// The date of the lock.
    pub created: Timestamp,
    stack: BTreeMap<String, String>,
    #[serde(skip)]
    pub headline: String,
    verified: bool,
    pub verification: VerificationStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub matches: Option<Vec<PackageMatch>>,
    /// Whether the image may have packages that the query could not see.
    #[serde(skip)]
    is_partly_searched: bool,
}

impl ListedImage {
    fn new(lock: &Lock, size: u64, verification: VerificationStatus) -> Self {
        let asked = |key: &str| {
            lock.asked
                .get(key)
                .map(|it| it.concat())
                .unwrap_or_default()
        };
        let mut stack = lock.versions();
        stack.insert("os".into(), asked("os"));
        Self {
            reference: String::new(),
            id: None,
            digest: None,
            arch: asked("arch"),
            size,
            created: lock.date,
            stack,
            headline: format!("{}, {}", lock.headline(), asked("os")),
            verified: verification == VerificationStatus::Verified,
            verification,
            matches: None,
            is_partly_searched: false,
        }
    }
}

/// Which images to list.
pub struct ImageSearch<'a> {
    pub context: &'a Context,
    /// A repository, perhaps with a tag or a digest. A name with no slash selects local images.
    pub name: Option<&'a ImageRef>,
    pub query: Option<&'a PackageQuery>,
    pub plain_http: bool,
}

impl ImageSearch<'_> {
    /// Returns the images, the newest first. With a query, they include those that do not match.
    pub async fn run(&self) -> Result<Vec<ListedImage>> {
        let (found, gap) = match self
            .name
            .filter(|name| stored_recipe::may_be_published(name))
        {
            Some(name) => (
                self.published(name).await?,
                "for lack of an SBOM, only the lock was searched in",
            ),
            None => (
                self.local().await?,
                "packages that come from a step, the base image or a build from source may be \
                 missed in",
            ),
        };
        let mut images = Vec::new();
        let mut foreign = Vec::new();
        for (reference, image) in found {
            match image {
                Some(image) => images.push(ListedImage { reference, ..image }),
                None => foreign.push(reference),
            }
        }
        images.sort_by_key(|image| std::cmp::Reverse(image.created));

        let terminal = &self.context.terminal;
        if !foreign.is_empty() {
            let reason = "for lack of a readable lock that covers the whole image";
            terminal.emit(if self.query.is_some() {
                let message = format!("not searched, {reason}: {}", all_names(&foreign));
                Finding::warning(Cause::NotLocked, message)
            } else {
                let message = format!("not listed, {reason}: {}", some_names(&foreign));
                Finding::note(Cause::NotLocked, message)
            });
        }
        let partly_searched = images.iter().filter(|image| image.is_partly_searched);
        let names: Vec<_> = partly_searched
            .map(|image| image.reference.clone())
            .collect();
        if !names.is_empty() {
            let message = format!("{gap} {}", all_names(&names));
            let fix = "the SBOM that `publish` attaches and `export sbom` writes has every package";
            terminal.emit(Finding::warning(Cause::NotLocked, message).with_fix(fix));
        }
        Ok(images)
    }

    /// Returns the tags that cudabox gave images on this Docker host, and that still point to them.
    async fn local(&self) -> Result<Vec<(String, Option<ListedImage>)>> {
        let engine = self.context.engine().await?;
        let is_wanted = |tag: &ImageRef| {
            self.name.is_none_or(|name| {
                name.repository() == tag.repository()
                    && (name.as_str() == name.repository() || name.tag() == tag.tag())
            })
        };
        let mut ids_by_tag = BTreeMap::<_, BTreeSet<_>>::new();
        for entry in folder_entries(&self.context.store.image_records_folder()) {
            if let Some(record) = BuiltImageRecord::read(&entry.path())
                && let Ok(tag) = record.tag.parse::<ImageRef>()
                && record.engine == engine.host()
                && !is_helper_image(&tag)
                && is_wanted(&tag)
            {
                let name = format!("{}:{}", tag.repository(), tag.tag());
                ids_by_tag.entry(name).or_default().insert(record.id);
            }
        }
        let describe = async |(name, ids): (String, BTreeSet<String>)| match engine
            .inspect_image(&ImageRef::new_unchecked(&name))
            .await?
        {
            Some(image) if ids.contains(&image.id.to_string()) => {
                let listed = self.describe_local(&image).await;
                let listed = self.unless_unreadable(&name, listed)?;
                Ok(Some((name, listed)))
            }
            _ => Ok::<_, Error>(None),
        };
        let images = stream::iter(ids_by_tag).map(describe);
        let images: Vec<_> = images.buffered(MAX_PARALLEL_IMAGES).try_collect().await?;
        Ok(images.into_iter().flatten().collect())
    }

    async fn describe_local(&self, image: &DockerImage) -> Result<Option<ListedImage>> {
        let context = self.context;
        let Some(EmbeddedRecipe {
            recipe,
            lock: Some(lock),
        }) = stored_recipe::of_local(context, image).await?
        else {
            return Ok(None);
        };
        let status = verification::recorded_status(&context.store, &image.id);
        let mut listed = ListedImage::new(&lock, image.size, status);
        listed.id = Some(image.id.to_string());
        if let Some(query) = self.query {
            let mut packages = sbom::locked_packages(&lock);
            let path = format!("/{DPKG_STATUS}");
            let texts = context
                .engine()
                .await?
                .read_files(&image.id, &[&path])
                .await?;
            if let Some(dpkg_status) = &texts[0] {
                packages.debs.clear();
                packages.add_file(DPKG_STATUS, dpkg_status);
            }
            listed.matches = Some(query.find(&packages, &lock));
            listed.is_partly_searched = may_have_unlisted_packages(&recipe, &lock);
        }
        Ok(Some(listed))
    }

    async fn published(&self, name: &ImageRef) -> Result<Vec<(String, Option<ListedImage>)>> {
        let repository = ImageRepository::of(name)?;
        let _spinner = self.context.terminal.spinner(&format!("reading {name}"));
        let registry =
            RegistryClient::open(self.context, &repository, self.plain_http, false).await?;
        let not_found = || {
            let fix = "check the name, and that your login may read it";
            Error::input(format!("the registry does not have {name}"), fix)
        };
        let is_whole_repository = name.as_str() == name.repository();
        let mut tags = if is_whole_repository {
            registry.tags().await?.ok_or_else(not_found)?
        } else {
            BTreeSet::from([name.digest().unwrap_or(name.tag()).to_owned()])
        };
        tags.retain(|tag| !is_whole_repository || !shared_tag::is_auxiliary_tag(tag));

        let find = async |tag: String| {
            let separator = if tag.contains(':') { '@' } else { ':' };
            let reference = format!("{repository}{separator}{tag}");
            match PublishedImage::find(&registry, &tag).await {
                Ok(None) if !is_whole_repository => Err(not_found()),
                // A tag may be deleted while the repository is read.
                Ok(None) => Ok(None),
                Ok(Some(images)) => Ok(Some((reference, images))),
                Err(error) if is_whole_repository => {
                    self.unless_unreadable(&reference, Err(error))?;
                    Ok(Some((reference, Vec::new())))
                }
                Err(error) => Err(error),
            }
        };
        let found = stream::iter(tags).map(find).buffered(MAX_PARALLEL_IMAGES);
        let found: Vec<_> = found.try_collect().await?;
        let without_image = (found.iter().flatten())
            .filter(|(_, images)| images.is_empty())
            .map(|(reference, _)| (reference.clone(), None));
        let found: Vec<_> = (found.iter().flatten())
            .flat_map(|(reference, images)| images.iter().map(move |image| (reference, image)))
            .collect();

        // Many tags may point to one image, which is read once.
        let distinct: HashMap<_, _> = found
            .iter()
            .map(|it| (it.1.descriptor.digest, *it))
            .collect();
        let describe =
            async |(digest, (reference, image)): (Digest, (&String, &PublishedImage))| {
                let listed = self.describe_published(&registry, image).await;
                Ok::<_, Error>((digest, self.unless_unreadable(reference, listed)?))
            };
        let described = stream::iter(distinct).map(describe);
        let described: HashMap<_, _> = described
            .buffered(MAX_PARALLEL_IMAGES)
            .try_collect()
            .await?;
        Ok(found
            .into_iter()
            .map(|(reference, image)| {
                (
                    reference.clone(),
                    described[&image.descriptor.digest].clone(),
                )
            })
            .chain(without_image)
            .collect())
    }

    async fn describe_published(
        &self,
        registry: &RegistryClient,
        image: &PublishedImage,
    ) -> Result<Option<ListedImage>> {
        if !image.is_built_by_cudabox() {
            return Ok(None);
        }
        let records = stored_recipe::of_published(registry, image).await?;
        let Some(lock) = records.and_then(|records| records.lock) else {
            return Ok(None);
        };
        let attachments = image.attachments(registry).await?;
        let mut listed = ListedImage::new(&lock, image.size(), attachments.verification().await?);
        listed.digest = Some(image.descriptor.digest);
        if let Some(query) = self.query {
            let packages = attachments.packages().await?;
            listed.is_partly_searched = packages.is_none();
            let packages = packages.unwrap_or_else(|| sbom::locked_packages(&lock));
            listed.matches = Some(query.find(&packages, &lock));
        }
        Ok(Some(listed))
    }

    /// Turns the error of an unreadable recipe or lock, such as a later release's, into a warning,
    /// and likewise that of an image which has lost a part in the registry.
    /// Any other failure of Docker or the registry ends the command, so no list is silently short.
    fn unless_unreadable(
        &self,
        reference: &str,
        listed: Result<Option<ListedImage>>,
    ) -> Result<Option<ListedImage>> {
        match listed {
            Err(error)
                if error.exit_class != ExitClass::External
                    || error.has_cause(Cause::NotPublished) =>
            {
                let warning =
                    Finding::warning(error.finding.cause, format!("in {reference}, {error}"));
                self.context.terminal.emit(warning);
                Ok(None)
            }
            listed => listed,
        }
    }
}

/// Returns whether an image may have packages that neither dpkg nor the lock lists with a version.
/// Any step can bring some, since it may copy a whole environment.
fn may_have_unlisted_packages(recipe: &Recipe, lock: &Lock) -> bool {
    !recipe.steps.is_empty()
        || matches!(recipe.base, Base::Image(_))
        || !lock.folders.is_empty()
        || lock.extensions.iter().any(|it| it.version.is_none())
}

fn all_names(names: &[String]) -> String {
    join_words(BTreeSet::from_iter(names), "and")
}

/// Joins the first few names, and counts the rest.
fn some_names(names: &[String]) -> String {
    const MAX_NAMES: usize = 3;
    let names = BTreeSet::from_iter(names);
    let rest = (names.len() > MAX_NAMES).then(|| pluralize(names.len() - MAX_NAMES, "other"));
    join_words(names.into_iter().take(MAX_NAMES).chain(&rest), "and")
}
