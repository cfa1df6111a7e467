//! The layers made so far, and the unfinished image that holds them in the engine.

use std::collections::HashMap;

use bollard::models::ImageConfig;

use super::bench::Made;
use super::task::{self, Task};
use super::times::Ledger;
use super::tree::Tree;
use super::{config, merge};
use crate::build::contents::diff_ids;
use crate::build::loader::Loader;
use crate::build::{KEY_LABEL, packages_tag};
use crate::host::Context;
use crate::host::docker::{Container, Image, ImageId};
use crate::host::store::blocking;
use crate::model::{Blob, CacheKey, Cause, Error, ImageRef, MAX_LAYERS, Result, Sha256};
use crate::plan::ImagePlan;

/// Layers are merged beyond this many, which leaves a few for whoever builds on the image.
const MAX_UNMERGED: usize = MAX_LAYERS - 5;
/// Merging this many at a time leaves room for the next steps, so that few merged layers are merged again.
const MERGED_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Link {
    pub diff_id: Sha256,
    pub title: String,
}

pub struct Chain<'a> {
    context: &'a Context,
    plan: &'a ImagePlan,
    tag: &'a ImageRef,
    /// The base's.
    pub settings: ImageConfig,
    base: Vec<Link>,
    /// The tasks' layers with their titles, before any are merged.
    own: Vec<(Blob, String)>,
    pub ledger: Ledger,
    pub loader: Loader<'a>,
    /// It stays if the build fails, so that the next one finds its layers in the engine.
    unfinished: Option<Image>,
    /// The files of these layers, where the last task has seen them.
    pub tree: Option<Tree>,
    /// Containers of the unfinished image, which the engine removes while it loads the next.
    pub leaving: Vec<Container<'a>>,
}

impl<'a> Chain<'a> {
    pub async fn new(
        context: &'a Context,
        plan: &'a ImagePlan,
        base: Option<&Image>,
        tag: &'a ImageRef,
    ) -> Result<Self> {
        let bootstrapped = || ImageConfig { cmd: Some(vec!["bash".into()]), ..ImageConfig::default() };
        let links = base.into_iter().flat_map(diff_ids).map(|diff_id| Link { diff_id, title: "The base".into() });
        let links = Vec::from_iter(links);
        if links.len() >= MAX_LAYERS {
            let message = format!("the base has {} layers, and Docker takes no more than {MAX_LAYERS}", links.len());
            return Err(Error::refused(Cause::BaseMismatch, message, "use a base with fewer, or flatten this one"));
        }
        Ok(Self {
            context,
            plan,
            tag,
            settings: base.map_or_else(bootstrapped, |base| base.settings.clone()),
            base: links,
            own: Vec::new(),
            ledger: Ledger::default(),
            loader: Loader::new(context, base).await?,
            unfinished: context.engine().await?.image(&packages_tag(tag)).await?,
            tree: None,
            leaving: Vec::new(),
        })
    }

    pub fn diff_ids(&self) -> Vec<Sha256> {
        self.base.iter().map(|link| link.diff_id).chain(self.own.iter().map(|(layer, _)| layer.sha256)).collect()
    }

    /// A task's layers depend on the very layers below, since a `run` step need not give the same ones twice. Such a
    /// step also depends on the times that it sees.
    fn key(&self, task: &Task) -> CacheKey {
        let folder = self.settings.working_dir.as_deref().unwrap_or_default();
        let environment = config::environment(&self.settings, &[]);
        let times = (task.slot, task.is_run().then(|| self.ledger.key()));
        CacheKey::new("layers of a task", (task.key, self.diff_ids(), environment, folder, times))
    }

    pub fn get_record(&mut self, task: &Task) -> Option<Made> {
        let store = &self.context.store;
        let made =
            store.get_record::<Made>(self.key(task)).filter(|it| it.layers.iter().all(|layer| store.has(layer)))?;
        self.tree = None;
        Some(made)
    }

    pub fn put_record(&self, task: &Task, made: &Made) -> Result<()> {
        self.context.store.put_record(self.key(task), made)
    }

    pub fn extend(&mut self, task: &Task, made: &Made) {
        self.own.extend(made.layers.iter().map(|layer| (*layer, task.title.clone())));
        if let Some((source, slot)) = task.source.as_ref().zip(task.slot) {
            self.ledger.apply(&made.effect, source, slot);
        }
    }

    /// These layers with `more` on top. Where they are too many, the smallest neighbours become one.
    async fn links(&self, more: &[Blob]) -> Result<Vec<Link>> {
        let room = MAX_UNMERGED.saturating_sub(self.base.len()).max(1);
        let mut own = Vec::new();
        for layer in self.own.iter().cloned().chain(more.iter().map(|layer| (*layer, String::new()))) {
            own.push(layer);
            if own.len() > room {
                let count = MERGED_AT_ONCE.min(own.len());
                let size = |start: &usize| own[*start..][..count].iter().map(|(layer, _)| layer.size).sum::<u64>();
                let start = (0..=own.len() - count).min_by_key(size).unwrap_or_default();
                let parts = Vec::from_iter(own[start..][..count].iter().map(|(layer, _)| *layer));
                let store = self.context.store.clone();
                own.drain(start..start + count - 1);
                own[start].0 = blocking(move || merge::merged(&store, &parts)).await?;
            }
        }
        let own = own.into_iter().map(|(layer, title)| Link { diff_id: layer.sha256, title });
        Ok(self.base.iter().cloned().chain(own).collect())
    }

    /// An image of these layers, with `more` on top.
    pub async fn image(&mut self, more: &[Blob]) -> Result<ImageId> {
        let links = self.links(more).await?;
        let layers: Vec<_> = links.iter().map(|link| link.diff_id).collect();
        let tag = packages_tag(self.tag);
        // Its name is in it, so that no other build has an image with this id.
        let labels = HashMap::from([(KEY_LABEL.to_owned(), tag.to_string())]);
        let is_it = |image: &&Image| diff_ids(image) == layers && image.labels == labels;
        if let Some(image) = self.unfinished.as_ref().filter(is_it) {
            return Ok(image.id.clone());
        }
        let settings = ImageConfig {
            labels: Some(labels),
            working_dir: self.settings.working_dir.clone(),
            ..ImageConfig::default()
        };
        let image = self.load(&settings, &links, &tag).await?;
        if let Some(earlier) = self.unfinished.replace(image.clone()) {
            self.context.engine().await?.discard(&earlier.id).await;
        }
        Ok(image.id)
    }

    pub async fn finish(mut self, key: CacheKey) -> Result<Image> {
        let mut settings = self.settings.clone();
        settings.env = Some(config::environment(&settings, &task::variables(self.plan)));
        config::apply(&self.plan.image, &mut settings);
        let labels = self.plan.labels.clone().into_iter().chain([(KEY_LABEL.to_owned(), key.to_string())]);
        settings.labels.get_or_insert_default().extend(labels);
        let _spinner = self.context.terminal.spinner("loading into Docker");
        let links = self.links(&[]).await?;
        let image = self.load(&settings, &links, self.tag).await?;
        if self.unfinished.is_some() {
            self.context.engine().await?.untag(&packages_tag(self.tag)).await;
        }
        Ok(image)
    }

    async fn load(&mut self, settings: &ImageConfig, links: &[Link], tag: &ImageRef) -> Result<Image> {
        let config = config::json(settings, self.plan.arch, self.plan.created, links);
        let layers: Vec<_> = links.iter().map(|link| link.diff_id).collect();
        let loaded = self.loader.load(&config, &layers, tag).await;
        self.leaving.clear();
        loaded
    }
}
