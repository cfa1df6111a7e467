//! The outside world as a command sees it.

use std::sync::Arc;

use jiff::{Timestamp, Unit};
use tokio::sync::OnceCell;

use super::Terminal;
use super::docker::{Engine, Host, ImageId};
use super::settings::Settings;
use super::store::{Claim, Http, Store};
use crate::model::{ImageRef, Result};

#[derive(Clone)]
pub struct Context {
    pub settings: Settings,
    pub terminal: Terminal,
    pub http: Http,
    pub store: Store,
    /// One date for all that a command locks, so that the entries of a matrix can share the layers that hold it.
    pub started: Timestamp,
    /// Images that a bundle has loaded. A build uses one only if its layers are the locked ones.
    pub bundled_images: Vec<ImageRef>,
    /// Absent for the engine that the `docker` client would use.
    host: Option<Host>,
    engine: Arc<OnceCell<Engine>>,
}

impl Context {
    pub fn new(terminal: &Terminal, offline: bool) -> Result<Self> {
        let settings = Settings::load()?;
        let http = Http::new(offline);
        let store = Store::new(&settings.cache, http.clone(), terminal.clone());
        let started = Timestamp::now().round(Unit::Second).unwrap_or_default();
        let (bundled_images, engine) = Default::default();
        Ok(Self { settings, terminal: terminal.clone(), http, store, started, bundled_images, host: None, engine })
    }

    /// The same world with another engine.
    pub fn on(&self, host: &Host) -> Self {
        Self { host: Some(host.clone()), engine: Arc::default(), ..self.clone() }
    }

    /// The same world, in which messages say which entry of a matrix they are about.
    pub fn about(&self, entry: Option<&str>) -> Self {
        Self { terminal: self.terminal.about(entry), ..self.clone() }
    }

    pub fn host(&self) -> Option<&Host> {
        self.host.as_ref()
    }

    /// Records that cudabox made this image, and has just had a use for it.
    pub async fn claim(&self, image: &ImageId, tag: &ImageRef) -> Result<()> {
        self.record_claim(image, tag, false).await
    }

    /// The same for a name that the user has given, which keeps the image from being pruned.
    pub async fn claim_as_named(&self, image: &ImageId, tag: &ImageRef) -> Result<()> {
        self.record_claim(image, tag, true).await
    }

    async fn record_claim(&self, image: &ImageId, tag: &ImageRef, is_named_by_user: bool) -> Result<()> {
        let engine = self.engine().await?.host().into();
        let is_named_by_user = Some(is_named_by_user);
        self.store.claim(&Claim { engine, id: image.to_string(), tag: tag.to_string(), is_named_by_user })
    }

    /// Connects on first use, since a bootstrapped image is locked without Docker.
    pub async fn engine(&self) -> Result<&Engine> {
        self.engine.get_or_try_init(|| Engine::connect(self.host.as_ref())).await
    }
}
