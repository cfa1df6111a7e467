//! Loads images from cudabox's cache (`Store`) into Docker, as `docker load` does.
//!
//! A layer is identified by its diff id, the hash of its uncompressed tar. The containerd store is
//! the newer of Docker's two ways of storing images. A `Blob` is the hash and size of a file, not
//! its content.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::future::RemoteHandle;
use futures::{FutureExt, Stream, StreamExt};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::contents::{config_key, diff_ids, unverified_contents};
use super::{KEY_LABEL, inputs};
use crate::host::Context;
use crate::host::docker::{DockerImage, TarWriter};
use crate::host::store::{Store, run_blocking};
use crate::model::{Blob, Cause, ImageRef, LogError, Result, Sha256};

/// Sends images to Docker, leaving out the layers that Docker already has.
pub(super) struct ImageLoader<'a> {
    context: &'a Context,
    /// The layers of each image that Docker is known to have. Clones share the list.
    known_layer_lists: Arc<Mutex<Vec<Vec<Sha256>>>>,
    /// A load that has already started sending layers. The next call of [`Self::load`] finishes it.
    pub pending_load: Option<PendingLoad>,
}

/// A clone can load another image at the same time. It does not take over the pending load.
impl Clone for ImageLoader<'_> {
    fn clone(&self) -> Self {
        Self {
            context: self.context,
            known_layer_lists: Arc::clone(&self.known_layer_lists),
            pending_load: None,
        }
    }
}

impl<'a> ImageLoader<'a> {
    pub async fn new(context: &'a Context, base: Option<&DockerImage>) -> Result<Self> {
        let engine = context.engine().await?;
        let (images, is_containerd_store) = tokio::join!(
            engine.images_with_label(KEY_LABEL),
            engine.uses_containerd_store()
        );
        let mut images = images?;
        if is_containerd_store {
            // The containerd store keeps pulled and built layers in another form, which the new
            // image's manifest cannot refer to. Only images that cudabox loaded count. Those are
            // the images whose configuration is cached.
            images.retain(|image| {
                context
                    .store
                    .get_record::<String>(config_key(&image.id))
                    .is_some()
            });
            if let Some(base) = base {
                // This copies the base's layers into the cache, so that they can be sent with the
                // new image.
                unverified_contents(context, base).await?;
            }
        }
        let usable_base = if is_containerd_store { None } else { base };
        let known_layer_lists = images.iter().chain(usable_base).map(diff_ids).collect();
        Ok(Self {
            context,
            known_layer_lists: Arc::new(Mutex::new(known_layer_lists)),
            pending_load: None,
        })
    }

    fn known_layer_lists(&self) -> MutexGuard<'_, Vec<Vec<Sha256>>> {
        let lists = self.known_layer_lists.lock();
        lists.unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns how many of the lowest of `layers` Docker is known to have, and is not sent again.
    pub fn shared_layer_count(&self, layers: &[Sha256]) -> usize {
        let shared_with = |known: &Vec<Sha256>| {
            let pairs = known.iter().zip(layers);
            pairs.take_while(|(left, right)| left == right).count()
        };
        let lists = self.known_layer_lists();
        lists.iter().map(shared_with).max().unwrap_or_default()
    }

    /// Loads the image with this configuration and these layers under `tag`.
    pub async fn load(
        &mut self,
        config: &[u8],
        layers: &[Sha256],
        tag: &ImageRef,
    ) -> Result<DockerImage> {
        let skipped = self.shared_layer_count(layers);
        let store = &self.context.store;

        let mut result = self.send(config, layers, skipped, tag).await;
        if let Err(error) = &result
            && error.has_cause(Cause::Docker)
        {
            // Either a cached layer is damaged, or the image that had the skipped layers is gone.
            tracing::debug!("cannot load {tag}: {error}");
            let blobs: Vec<_> = layers[skipped..]
                .iter()
                .filter_map(|id| store.find(*id))
                .collect();
            let store = store.clone();
            // Opening a cached file checks its hash.
            run_blocking(move || {
                blobs
                    .iter()
                    .try_for_each(|blob| store.open(blob, "a layer").map(drop))
            })
            .await?;
            if skipped > 0 {
                result = self.send(config, layers, 0, tag).await;
            }
        }

        let image = result?;
        tracing::debug!(layers = layers.len(), "loaded {tag} into Docker");
        self.known_layer_lists().push(layers.to_vec());
        self.context.record_image(&image.id, tag).await?;
        store.put_record(config_key(&image.id), &String::from_utf8_lossy(config))?;
        Ok(image)
    }

    async fn send(
        &mut self,
        config: &[u8],
        layers: &[Sha256],
        skipped: usize,
        tag: &ImageRef,
    ) -> Result<DockerImage> {
        tracing::debug!(layers = layers.len(), skipped, "loading {tag} into Docker");
        let archive = ImageArchive {
            config: config.to_vec(),
            layers: layers.to_vec(),
            skipped,
            tag: tag.clone(),
            is_for_podman: self.context.engine().await?.is_podman(),
        };
        // An early load may fail because a proxy closed its idle connection, so it is retried.
        let is_loaded = match self.pending_load.take() {
            Some(pending_load) => pending_load
                .finish(archive.clone())
                .await
                .ok_or_log("finish the load that was started early")
                .is_some(),
            None => false,
        };
        if !is_loaded {
            PendingLoad::begin(self.context, futures::stream::empty())
                .finish(archive)
                .await?;
        }
        self.context.engine().await?.require_image(tag).await
    }
}

/// A load that starts sending layers before the rest of its image is known.
///
/// Docker reads the whole archive before it unpacks any of it, and that reading takes a third of a
/// load's time.
pub(super) struct PendingLoad {
    items: UnboundedSender<LoadItem>,
    loading: RemoteHandle<Result<()>>,
}

/// The next thing to write into the archive of a [`PendingLoad`].
enum LoadItem {
    Layer(Sha256),
    Finish(ImageArchive),
}

impl PendingLoad {
    /// Starts a load that sends each of `layers` as soon as the stream yields it.
    pub fn begin(context: &Context, layers: impl Stream<Item = Sha256> + Send + 'static) -> Self {
        let (items, mut queue) = unbounded_channel();
        // The sender is weak, so that dropping the `PendingLoad` closes the queue.
        let weak_sender = items.downgrade();
        let forward_layers = layers.for_each(move |layer| {
            if let Some(sender) = weak_sender.upgrade() {
                sender
                    .send(LoadItem::Layer(layer))
                    .log_error("queue a layer for loading");
            }
            async {}
        });

        let context = context.clone();
        let load = async move {
            // A connection is opened only when there is something to send.
            let first = queue.recv().await;
            let items = first
                .into_iter()
                .chain(std::iter::from_fn(move || queue.blocking_recv()));
            let store = context.store.clone();
            context
                .engine()
                .await?
                .load(move |tar| write_archive(tar, &store, items))
                .await
        };

        // Layers are forwarded while the load runs, but only the load's own end completes the
        // future.
        let (work, loading) = async {
            tokio::select! {
                result = load => result,
                never = forward_layers.then(|()| std::future::pending()) => never,
            }
        }
        .remote_handle();
        tokio::spawn(work);
        Self { items, loading }
    }

    async fn finish(self, archive: ImageArchive) -> Result<()> {
        // The queue is closed if the load has failed, and `loading` then returns the reason.
        self.items
            .send(LoadItem::Finish(archive))
            .log_error("queue the end of a load");
        self.loading.await
    }
}

fn write_archive(
    tar: &mut TarWriter,
    store: &Store,
    items: impl Iterator<Item = LoadItem>,
) -> Result<()> {
    let mut sent = HashSet::new();
    let mut send_if_new = |tar: &mut TarWriter, layer: &Sha256| match store.find(*layer) {
        // Docker hashes each layer, so they are not hashed here as well.
        Some(blob) if sent.insert(*layer) => {
            inputs::append_unverified(tar, store, &blob_path(layer), &blob)
        }
        _ => Ok(()),
    };
    for item in items {
        match item {
            LoadItem::Layer(layer) => send_if_new(tar, &layer)?,
            LoadItem::Finish(archive) => {
                for layer in &archive.layers[archive.skipped..] {
                    send_if_new(tar, layer)?;
                }
                if archive.is_for_podman {
                    // Podman wants a file for every layer, but reads none that it already has.
                    for layer in &archive.layers[..archive.skipped] {
                        if sent.insert(*layer) {
                            inputs::append_text(tar, &blob_path(layer), "", false)?;
                        }
                    }
                }
                return archive.write_metadata(tar, store);
            }
        }
    }
    Ok(())
}

fn blob_path(id: &Sha256) -> String {
    format!("blobs/sha256/{id}")
}

/// An image to load. Like `docker save`, it is written in both Docker's layout and the OCI layout,
/// because each kind of image store reads only one of them.
#[derive(Clone)]
struct ImageArchive {
    config: Vec<u8>,
    layers: Vec<Sha256>,
    /// The number of lowest layers that Docker already has.
    skipped: usize,
    tag: ImageRef,
    /// Podman gets only Docker's layout. It would prefer the other, and then ignore the image's
    /// health check.
    is_for_podman: bool,
}

impl ImageArchive {
    /// Writes the configuration and the manifests.
    fn write_metadata(&self, tar: &mut TarWriter, store: &Store) -> Result<()> {
        let config = Blob::of(&self.config);
        let config_path = blob_path(&config.sha256);
        let layer_paths: Vec<_> = self.layers.iter().map(blob_path).collect();
        let docker_manifest =
            json!([{"Config": config_path, "RepoTags": [self.tag], "Layers": layer_paths}]);
        let mut files = vec![
            (
                config_path,
                String::from_utf8_lossy(&self.config).into_owned(),
            ),
            ("manifest.json".into(), docker_manifest.to_string()),
        ];

        // An OCI manifest lists each layer's size, which is known only for cached layers.
        let layers = self
            .layers
            .iter()
            .map(|id| Some(oci_descriptor("layer.v1.tar", store.find(*id)?)));
        if !self.is_for_podman
            && let Some(layers) = layers.collect::<Option<Vec<_>>>()
        {
            let manifest = json!({
                "schemaVersion": 2,
                "mediaType": format!("{OCI_MEDIA_TYPE}.manifest.v1+json"),
                "config": oci_descriptor("config.v1+json", config),
                "layers": layers,
            })
            .to_string();
            let mut entry = oci_descriptor("manifest.v1+json", Blob::of(manifest.as_bytes()));
            let full_name = self
                .tag
                .as_str()
                .parse()
                .map_or(self.tag.to_string(), |name: oci_client::Reference| {
                    name.whole()
                });
            entry["annotations"] = json!({"io.containerd.image.name": full_name});
            files.extend([
                (blob_path(&Sha256::of(&manifest)), manifest),
                (
                    "index.json".into(),
                    json!({"schemaVersion": 2, "manifests": [entry]}).to_string(),
                ),
                (
                    "oci-layout".into(),
                    json!({"imageLayoutVersion": "1.0.0"}).to_string(),
                ),
            ]);
        }

        for (path, text) in &files {
            inputs::append_text(tar, path, text, false)?;
        }
        Ok(())
    }
}

const OCI_MEDIA_TYPE: &str = "application/vnd.oci.image";

/// Returns an OCI descriptor. `kind` is the end of its media type, such as `config.v1+json`.
fn oci_descriptor(kind: &str, blob: Blob) -> serde_json::Value {
    json!({
        "mediaType": format!("{OCI_MEDIA_TYPE}.{kind}"),
        "digest": format!("sha256:{}", blob.sha256),
        "size": blob.size,
    })
}
