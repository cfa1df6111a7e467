//! Where a published image differs from one that was built here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read};

use serde::Serialize;
use serde_json::Value;
use tar::{Archive, Entry};

use super::manifest::{Digest, Manifest};
use super::registry::Registry;
use super::tree::{Layer, merged};
use crate::build::Contents;
use crate::formats::decompress;
use crate::host::store::{Store, blocking};
use crate::model::{Hashing, IoContext, Result, Sha256, listed};

/// Configurations are far smaller.
const MAX_CONFIG_BYTES: u64 = 8 << 20;

#[derive(Debug, Serialize)]
pub struct Difference {
    /// A path, or a key of the configuration such as `config.Env`.
    pub name: String,
    pub how: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.how)
    }
}

struct Facts {
    kind: u8,
    /// The hash of its bytes, or of where it links to.
    content: Sha256,
    mode: u32,
    owner: (u64, u64),
    time: u64,
}

impl Facts {
    fn of(entry: &mut Entry<impl Read>) -> io::Result<Self> {
        let header = entry.header().clone();
        let content = match entry.link_name_bytes().map(Sha256::of) {
            Some(target) => target,
            None => {
                let capacity = entry.size().min(1 << 18) as usize + 1;
                let mut hashing = Hashing::new(entry);
                io::copy(&mut BufReader::with_capacity(capacity, &mut hashing), &mut io::sink())?;
                hashing.hasher.blob().sha256
            }
        };
        let owner = (header.uid()?, header.gid()?);
        Ok(Self { kind: header.entry_type().as_byte(), content, mode: header.mode()?, owner, time: header.mtime()? })
    }

    fn against(&self, other: &Self) -> Option<String> {
        let aspects = [
            ("type", self.kind != other.kind),
            ("content", self.content != other.content),
            ("mode", self.mode != other.mode),
            ("owner", self.owner != other.owner),
            ("time", self.time != other.time),
        ];
        let differing: Vec<_> = aspects.iter().filter(|(_, differs)| *differs).map(|(aspect, _)| aspect).collect();
        (!differing.is_empty()).then(|| format!("differs in {}", listed(differing, "and")))
    }
}

fn listing(tar: impl Read) -> io::Result<Layer<Facts>> {
    Layer::read(Archive::new(tar).entries()?, |_, entry| Facts::of(entry).map(Some))
}

/// The files first. Only the layers that the two do not share are downloaded, and none is kept.
pub async fn differences(
    store: &Store,
    registry: &Registry,
    ours: &Contents,
    theirs: &Manifest,
) -> Result<Vec<Difference>> {
    let parse =
        |blob: Box<dyn Read>| Ok(serde_json::from_reader::<_, Value>(BufReader::new(blob.take(MAX_CONFIG_BYTES)))?);
    let their_config = registry.read_blob(&theirs.config, parse).await?;
    let their_ids: Vec<Digest> = serde_json::from_value(their_config["rootfs"]["diff_ids"].clone()).unwrap_or_default();
    let our_ids: Vec<_> = ours.layers.iter().map(|layer| Digest(layer.sha256)).collect();

    let mut found = Vec::new();
    if our_ids != their_ids {
        let mut listings = HashMap::new();
        for id in &our_ids {
            let path = store.path(&id.0);
            let read =
                move || File::open(&path).and_then(|file| listing(BufReader::new(file))).or_cannot("read", &path);
            listings.insert(*id, blocking(read).await?);
        }
        for (id, layer) in their_ids.iter().zip(&theirs.layers).filter(|(id, _)| !our_ids.contains(id)) {
            let ending = if layer.media_type.ends_with("gzip") {
                "gz"
            } else if layer.media_type.ends_with("zstd") {
                "zst"
            } else {
                "tar"
            };
            listings.insert(*id, registry.read_blob(layer, move |blob| listing(decompress(ending, blob)?)).await?);
        }
        let [here, there] = [&our_ids, &their_ids].map(|ids| merged(ids.iter().filter_map(|id| listings.get(id))));
        found.extend(
            between(&here, &there, |a, b| a.against(b)).map(|it| Difference { name: format!("/{}", it.name), ..it }),
        );
    }
    let [here, there] = [serde_json::from_slice(&ours.config).unwrap_or_default(), their_config].map(|config| {
        let mut settings = BTreeMap::new();
        flatten("", config, &mut settings);
        // These only repeat that something else differs.
        settings
            .retain(|key, _| !["rootfs.", "history", "config.Labels.cudabox.key"].iter().any(|it| key.starts_with(it)));
        settings
    });
    found.extend(between(&here, &there, |a, b| (a != b).then(|| format!("{a} here, {b} in the registry"))));
    Ok(found)
}

fn between<'a, K: Ord + ToString, V>(
    here: &'a BTreeMap<K, V>,
    there: &'a BTreeMap<K, V>,
    against: impl Fn(&V, &V) -> Option<String>,
) -> impl Iterator<Item = Difference> {
    BTreeSet::from_iter(here.keys().chain(there.keys())).into_iter().filter_map(move |key| {
        let how = match (here.get(key), there.get(key)) {
            (Some(a), Some(b)) => against(a, b)?,
            (Some(_), None) => "only here".into(),
            (None, _) => "only in the registry".into(),
        };
        Some(Difference { name: key.to_string(), how })
    })
}

fn flatten(key: &str, value: Value, settings: &mut BTreeMap<String, Value>) {
    let below = |name: &str| format!("{key}.{name}").trim_start_matches('.').to_owned();
    match value {
        Value::Object(entries) => entries.into_iter().for_each(|(name, value)| flatten(&below(&name), value, settings)),
        Value::Array(variables) if key == "config.Env" => {
            let pairs = variables.iter().filter_map(|variable| variable.as_str()?.split_once('='));
            settings.extend(pairs.map(|(name, value)| (below(name), value.into())));
        }
        _ => drop(settings.insert(key.into(), value)),
    }
}
