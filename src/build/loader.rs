//! An image's way from the store into an engine.

use std::collections::HashSet;

use futures::future::RemoteHandle;
use futures::{FutureExt, Stream, StreamExt};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::contents::{config_key, diff_ids, unchecked_contents};
use super::{KEY_LABEL, inputs};
use crate::host::Context;
use crate::host::docker::{Image, TarWriter};
use crate::host::store::{Store, blocking};
use crate::model::{Blob, Cause, ImageRef, Result, Sha256};

/// Sends an engine images, less the layers that it has.
pub(super) struct Loader<'a> {
    context: &'a Context,
    /// The layers of each image that the engine is known to hold.
    held: Vec<Vec<Sha256>>,
    /// The next load, if it has begun.
    pub begun: Option<PendingLoad>,
}

impl<'a> Loader<'a> {
    pub async fn new(context: &'a Context, base: Option<&Image>) -> Result<Self> {
        let engine = context.engine().await?;
        let (images, keeps_tars) = tokio::join!(engine.images_labelled(KEY_LABEL), engine.keeps_tars());
        let mut images = images?;
        if keeps_tars {
            // A pulled or built layer is there in another form, which would not serve this image's manifest.
            images.retain(|image| context.store.get_record::<String>(config_key(&image.id)).is_some());
            if let Some(base) = base {
                unchecked_contents(context, base).await?;
            }
        }
        let held = images.iter().chain(base.filter(|_| !keeps_tars)).map(diff_ids).collect();
        Ok(Self { context, held, begun: None })
    }

    pub async fn load(&mut self, config: &[u8], layers: &[Sha256], tag: &ImageRef) -> Result<Image> {
        let shared = |held: &Vec<Sha256>| held.iter().zip(layers).take_while(|(a, b)| a == b).count();
        let held = self.held.iter().map(shared).max().unwrap_or_default();
        let store = &self.context.store;
        let mut loaded = self.send(config, layers, held, tag).await;
        if loaded.as_ref().is_err_and(|error| error.is(Cause::Docker)) {
            // Either a stored layer is damaged, or an image that held the others has been removed meanwhile.
            let (checker, blobs) =
                (store.clone(), layers[held..].iter().filter_map(|id| store.find(*id)).collect::<Vec<_>>());
            blocking(move || blobs.iter().try_for_each(|blob| checker.open(blob, "a layer").map(drop))).await?;
            if held > 0 {
                loaded = self.send(config, layers, 0, tag).await;
            }
        }
        let image = loaded?;
        self.held.push(layers.to_vec());
        self.context.claim(&image.id, tag).await?;
        store.put_record(config_key(&image.id), &String::from_utf8_lossy(config)).map(|()| image)
    }

    async fn send(&mut self, config: &[u8], layers: &[Sha256], held: usize, tag: &ImageRef) -> Result<Image> {
        let archive = Archive { config: config.to_vec(), layers: layers.to_vec(), held, tag: tag.clone() };
        // Something on the way may have closed a connection that was idle.
        let is_loaded = match self.begun.take() {
            Some(begun) => begun.end(archive.clone()).await.is_ok(),
            None => false,
        };
        if !is_loaded {
            PendingLoad::begin(self.context, futures::stream::empty()).end(archive).await?;
        }
        self.context.engine().await?.fresh_image(tag).await
    }
}

/// A load that is under way before its image is known.
///
/// The engine reads a whole archive before it unpacks any of it, and a third of a load's time is that reading.
pub(super) struct PendingLoad {
    pieces: UnboundedSender<Piece>,
    loading: RemoteHandle<Result<()>>,
}

enum Piece {
    Layer(Sha256),
    Last(Archive),
}

impl PendingLoad {
    /// Sends each of `layers` as it comes.
    pub fn begin(context: &Context, layers: impl Stream<Item = Sha256> + Send + 'static) -> Self {
        let ((pieces, mut queue), context) = (unbounded_channel(), context.clone());
        let feeder = pieces.downgrade();
        let feed = layers.for_each(move |layer| {
            feeder.upgrade().map(|pieces| pieces.send(Piece::Layer(layer)));
            async {}
        });
        let load = async move {
            // A connection is opened only when there is something to send.
            let (first, store) = (queue.recv().await, context.store.clone());
            let pieces = first.into_iter().chain(std::iter::from_fn(move || queue.blocking_recv()));
            context.engine().await?.load(move |tar| write(tar, &store, pieces)).await
        };
        let (work, loading) = async {
            tokio::select! {
                loaded = load => loaded,
                never = feed.then(|()| std::future::pending()) => never,
            }
        }
        .remote_handle();
        tokio::spawn(work);
        Self { pieces, loading }
    }

    async fn end(self, archive: Archive) -> Result<()> {
        // A load that has failed takes no more, and says why itself.
        self.pieces.send(Piece::Last(archive)).ok();
        self.loading.await
    }
}

fn write(tar: &mut TarWriter, store: &Store, pieces: impl Iterator<Item = Piece>) -> Result<()> {
    let mut sent = HashSet::new();
    // The engine hashes each layer, so they are not hashed here as well.
    let mut send = |tar: &mut TarWriter, layer: &Sha256| match store.find(*layer).filter(|_| sent.insert(*layer)) {
        Some(blob) => inputs::unchecked(tar, store, &path(layer), &blob),
        None => Ok(()),
    };
    for piece in pieces {
        match piece {
            Piece::Layer(layer) => send(tar, &layer)?,
            Piece::Last(archive) => {
                archive.layers[archive.held..].iter().try_for_each(|layer| send(tar, layer))?;
                return archive.describe(tar, store);
            }
        }
    }
    Ok(())
}

fn path(id: &Sha256) -> String {
    format!("blobs/sha256/{id}")
}

/// Both Docker's layout and the OCI's, as `docker save` writes them. Each kind of image store reads one.
#[derive(Clone)]
struct Archive {
    config: Vec<u8>,
    layers: Vec<Sha256>,
    held: usize,
    tag: ImageRef,
}

impl Archive {
    fn describe(&self, tar: &mut TarWriter, store: &Store) -> Result<()> {
        const OCI: &str = "application/vnd.oci.image";
        let describe = |kind: &str, blob: Blob| json!({"mediaType": format!("{OCI}.{kind}"), "digest": format!("sha256:{}", blob.sha256), "size": blob.size});
        let config = Blob::of(&self.config);
        let paths: Vec<_> = self.layers.iter().map(path).collect();
        let mut texts = vec![
            (path(&config.sha256), String::from_utf8_lossy(&self.config).into_owned()),
            (
                "manifest.json".into(),
                json!([{"Config": path(&config.sha256), "RepoTags": [self.tag], "Layers": paths}]).to_string(),
            ),
        ];
        let layers = self.layers.iter().map(|id| Some(describe("layer.v1.tar", store.find(*id)?)));
        if let Some(layers) = layers.collect::<Option<Vec<_>>>() {
            let (kind, config) = (format!("{OCI}.manifest.v1+json"), describe("config.v1+json", config));
            let manifest =
                json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers}).to_string();
            let mut entry = describe("manifest.v1+json", Blob::of(manifest.as_bytes()));
            let full_name =
                self.tag.as_str().parse().map_or(self.tag.to_string(), |name: oci_client::Reference| name.whole());
            entry["annotations"] = json!({"io.containerd.image.name": full_name});
            texts.extend([
                (path(&Sha256::of(&manifest)), manifest),
                ("index.json".into(), json!({"schemaVersion": 2, "manifests": [entry]}).to_string()),
                ("oci-layout".into(), json!({"imageLayoutVersion": "1.0.0"}).to_string()),
            ]);
        }
        texts.iter().try_for_each(|(path, text)| inputs::text(tar, path, text, false))
    }
}
