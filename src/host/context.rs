//! Bundles what a command needs from outside the process: settings, the terminal, HTTP, the cache
//! and Docker.
//!
//! A recipe is the user's YAML description of an image. A lock records the exact packages chosen
//! for a recipe. A matrix is a recipe that expands to several images, called its entries.

use std::sync::Arc;

use jiff::{Timestamp, Unit};
use tokio::sync::OnceCell;

use super::Terminal;
use super::docker::{DockerHost, Engine, ImageId};
use super::settings::Settings;
use super::store::{BuiltImageRecord, Http, Store};
use crate::model::{ImageRef, LogError, Result};

/// The services that commands share. Clones use the same connections.
#[derive(Clone)]
pub struct Context {
    pub settings: Settings,
    pub terminal: Terminal,
    pub http: Http,
    pub store: Store,
    /// The time at which the command started. Every lock that the command writes gets this date.
    /// Some layers contain the lock's date, so equal dates let the entries of a matrix share them.
    pub started: Timestamp,
    /// The images that were loaded from a bundle, which is an archive for building offline. A build
    /// uses such an image only if its layers match the lock.
    pub bundled_images: Vec<ImageRef>,
    /// The Docker host to use. `None` selects the one that the `docker` client would use.
    host: Option<DockerHost>,
    engine: Arc<OnceCell<Result<Engine>>>,
}

impl Context {
    pub fn new(terminal: &Terminal, offline: bool) -> Result<Self> {
        let settings = Settings::load()?;
        let http = Http::new(offline);
        let store = Store::new(&settings.cache, http.clone(), terminal.clone());
        let started = Timestamp::now()
            .round(Unit::Second)
            .ok_or_log("round the time")
            .unwrap_or_default();
        Ok(Self {
            settings,
            terminal: terminal.clone(),
            http,
            store,
            started,
            bundled_images: Vec::new(),
            host: None,
            engine: Arc::default(),
        })
    }

    /// Returns a context that connects to another Docker host.
    pub fn with_docker_host(&self, host: &DockerHost) -> Self {
        Self {
            host: Some(host.clone()),
            engine: Arc::default(),
            ..self.clone()
        }
    }

    /// Returns a context whose messages start with the name of a matrix entry.
    pub fn for_matrix_entry(&self, entry: Option<&str>) -> Self {
        Self {
            terminal: self.terminal.with_subject(entry),
            ..self.clone()
        }
    }

    pub fn host(&self) -> Option<&DockerHost> {
        self.host.as_ref()
    }

    /// Records that cudabox built this image and has just used it.
    pub async fn record_image(&self, image: &ImageId, tag: &ImageRef) -> Result<()> {
        self.put_image_record(image, tag, false).await
    }

    /// Records an image that the user named with `--tag`. `cache prune` keeps such an image unless
    /// `--all` is given.
    pub async fn record_user_tagged_image(&self, image: &ImageId, tag: &ImageRef) -> Result<()> {
        self.put_image_record(image, tag, true).await
    }

    async fn put_image_record(
        &self,
        image: &ImageId,
        tag: &ImageRef,
        is_named_by_user: bool,
    ) -> Result<()> {
        let docker_address = self.engine().await?.host().into();
        let is_named_by_user = Some(is_named_by_user);
        self.store.put_image_record(&BuiltImageRecord {
            engine: docker_address,
            id: image.to_string(),
            tag: tag.to_string(),
            is_named_by_user,
        })
    }

    /// Starts opening the Docker connection, whose first answer takes as long as reading a recipe
    /// and its lock. A failure is reported when [`Self::engine`] is called.
    pub fn connect_in_background(&self) {
        let context = self.clone();
        tokio::spawn(async move { context.engine().await.log_error("connect to Docker early") });
    }

    /// Returns the Docker connection. It is opened on first use, because an image that is assembled
    /// from packages alone, with no base image, can be locked without Docker.
    pub async fn engine(&self) -> Result<&Engine> {
        // A failure is kept too, so that a daemon that does not answer is waited for only once.
        let connect = || Engine::connect(self.host.as_ref());
        let connected = self.engine.get_or_init(connect).await;
        connected.as_ref().map_err(Clone::clone)
    }
}
