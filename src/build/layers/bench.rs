//! Runs one script in a container of the layers so far, and turns what it changed into layers.

use std::collections::HashMap;
use std::io::{self, BufReader, Read};

use serde::{Deserialize, Serialize};

use super::task::Script;
use super::times::{self, Effect, Ledger, Slot, Source, Stamps};
use super::tree::{Changes, Tree};
use crate::build::inputs::{self, Times};
use crate::formats::tar_entries::{self, EPOCH, Member, Name};
use crate::host::Context;
use crate::host::docker::{BuildContainer, ImageId, Network};
use crate::model::{Blob, Cause, Error, Hashing, IoContext, Result};

/// Archives the paths that it is given. Status 1 is a file that changed meanwhile: a daemon's log, or a folder whose
/// time a storage driver had cached.
const ARCHIVE: &str = "tar --create --blocking-factor=512 --format=posix --numeric-owner --xattrs --xattrs-include='*' \
    --no-recursion --null --verbatim-files-from --files-from=- || [ $? = 1 ]";

/// What a task gave.
#[derive(Default, Serialize, Deserialize)]
pub struct Made {
    pub layers: Vec<Blob>,
    pub effect: Effect,
}

impl Made {
    /// The same, on top of other layers of its task.
    pub fn above(self, layers: Vec<Blob>) -> Self {
        Self { layers: [layers, self.layers].concat(), ..self }
    }
}

/// How a step's files get their times. Those of packages all have [`EPOCH`].
pub struct Dating<'a> {
    pub ledger: &'a Ledger,
    pub source: &'a Source,
    pub slot: Slot,
}

pub struct Bench<'a> {
    context: &'a Context,
    image: ImageId,
    volume: Option<&'static str>,
    pub shop: BuildContainer<'a>,
    pub before: Tree,
}

/// How the changes are shared among layers.
#[derive(Clone, Copy)]
pub enum Cut {
    Whole,
    /// `/etc` and `/var` apart. They hold dpkg's records of all the layers below, and so change with any of them.
    StateApart,
}

impl<'a> Bench<'a> {
    /// The script's inputs go under `volume`. With a ledger, files have the times that a `run` step is to see.
    pub async fn open(
        context: &'a Context,
        image: ImageId,
        volume: Option<&'static str>,
        script: &Script,
        network: Network,
        ledger: Option<&Ledger>,
    ) -> Result<Self> {
        let shop = context.engine().await?.workshop(&image, volume, network).await?;
        if let Some(touches) = ledger.map(Ledger::script).filter(|script| !script.is_empty()) {
            shop.pipe(touches, "sh -e", |_| Ok(())).await?;
        }
        let store = context.store.clone();
        let Script { inputs, hashed, .. } = script.clone();
        let send = async {
            let Some(volume) = volume.filter(|_| !inputs.is_empty()) else { return Ok(()) };
            shop.send(volume, move |tar| inputs::write_hashed(tar, &store, &inputs, &hashed, Times::Positions)).await
        };
        let before = match tokio::join!(list(&shop, volume), send) {
            (_, Err(error)) => return Err(error),
            (Ok(before), _) => before,
            // The engine's own folder may have vanished under `find`.
            (Err(_), _) => list(&shop, volume).await?,
        };
        Ok(Self { context, image, volume, shop, before })
    }

    /// The new layers, and the files as they now are.
    pub async fn harvest(&self, cut: Cut, dating: Option<Dating<'_>>) -> Result<(Made, Tree)> {
        let after = list(&self.shop, self.volume).await?;
        let mut changes = after.changes_since(&self.before);
        self.settle_doubts(&mut changes).await?;
        let is_state = |path: &[u8]| {
            matches!(cut, Cut::StateApart) && matches!(path.split(|byte| *byte == b'/').next(), Some(b"etc" | b"var"))
        };
        let (stamps, effect) = match &dating {
            Some(Dating { ledger, source, slot }) => ledger.date(&changes, &self.before, &after, source, *slot),
            None => Default::default(),
        };
        let time = dating.map_or(EPOCH, |dating| dating.slot.time);
        let (files, state) = tokio::try_join!(
            self.layer(&changes, |path| !is_state(path), &stamps, time),
            self.layer(&changes, is_state, &stamps, time)
        )?;
        Ok((Made { layers: files.into_iter().chain(state).collect(), effect }, after))
    }

    /// `find` shows no extended attributes, some storage drivers mark a file that was only opened, and `mv` may bring
    /// other bytes of the same size and time.
    async fn settle_doubts(&self, changes: &mut Changes) -> Result<()> {
        if changes.doubtful.is_empty() {
            return Ok(());
        }
        let untouched = self.context.engine().await?.workshop(&self.image, None, Network::None).await?;
        let doubtful = std::mem::take(&mut changes.doubtful);
        let (old, new) = tokio::try_join!(inspect(&untouched, &doubtful), inspect(&self.shop, &doubtful))?;
        for path in doubtful {
            match (old.get(&path), new.get(&path)) {
                (old, new) if old == new => {}
                (Some(old), Some(new)) if old.bytes == new.bytes => changes.add_metadata(path),
                _ => drop(changes.written.insert(path)),
            }
        }
        Ok(())
    }

    /// What `stamps` does not name has `time`.
    async fn layer(
        &self,
        changes: &Changes,
        take: impl Fn(&[u8]) -> bool,
        stamps: &Stamps,
        time: u64,
    ) -> Result<Option<Blob>> {
        let (paths, removed) = changes.share(take);
        if paths.is_empty() && removed.is_empty() {
            return Ok(None);
        }
        let store = self.context.store.clone();
        let stamps = stamps.clone();
        let write = move |archive: &mut dyn Read| {
            let mut layer = store.writer()?;
            let mut copy = || {
                tar_entries::each(archive, |mut member, data| {
                    member.header.set_mtime(stamps.of_files.get(&member.path).copied().unwrap_or(time));
                    let mut head = Vec::new();
                    if let Some(source) = stamps.of_sources.get(&member.path) {
                        data.take(times::BYTECODE_HEAD).read_to_end(&mut head)?;
                        times::redate_bytecode(&mut head, *source);
                    }
                    member.write(&mut layer, head.chain(data))
                })?;
                removed.iter().try_for_each(|path| Member::whiteout(path).write(&mut layer, io::empty()))?;
                tar_entries::end(&mut layer)
            };
            copy().or_cannot("write a layer in", store.root()).map(|()| layer)
        };
        self.shop.pipe(terminated(paths), ARCHIVE, write).await?.finish().map(Some)
    }
}

/// All that a layer would hold of a file, but its time.
#[derive(Clone, PartialEq)]
struct Inspected {
    bytes: Blob,
    attributes: Vec<(String, Vec<u8>)>,
    device: [Option<u32>; 2],
}

async fn inspect(shop: &BuildContainer<'_>, paths: &[Name]) -> Result<HashMap<Name, Inspected>> {
    let read = |archive: &mut dyn Read| {
        let mut found: HashMap<Name, Inspected> = HashMap::new();
        let each = tar_entries::each(archive, |member, data| {
            let mut hashing = Hashing::new(data);
            io::copy(&mut hashing, &mut io::sink())?;
            let target = found.get(&member.link).filter(|_| member.is_hard_link()).cloned();
            let device = [member.header.device_major(), member.header.device_minor()].map(|it| it.ok().flatten());
            let own = Inspected { bytes: hashing.hasher.blob(), attributes: Vec::from_iter(member.attributes), device };
            found.insert(member.path, target.unwrap_or(own));
            Ok(())
        });
        each.map(|()| found).map_err(unreadable)
    };
    shop.pipe(terminated(paths), ARCHIVE, read).await
}

/// When the newest file of an image was written, of those that are not from after `latest`.
pub async fn newest_file(context: &Context, image: &ImageId, latest: u64) -> Result<u64> {
    let shop = context.engine().await?.workshop(image, None, Network::None).await?;
    let tree = list(&shop, None).await?;
    Ok(tree.files().map(|file| file.written.as_secs()).filter(|time| *time <= latest).max().unwrap_or_default())
}

async fn list(shop: &BuildContainer<'_>, volume: Option<&str>) -> Result<Tree> {
    shop.pipe(Vec::new(), &Tree::command(volume), |listing| Tree::read(BufReader::new(listing)).map_err(unreadable))
        .await
}

pub fn terminated(paths: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_ref(), b"\0"].concat()).collect()
}

pub fn unreadable(error: io::Error) -> Error {
    Error::external(Cause::Docker, format!("cannot read the container's files: {error}"), "see the engine's log")
}
