//! Compares an image in a registry with a local one, file by file and setting by setting. A setting
//! is a value in the image's configuration, such as `config.Env.PATH`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read};

use serde::Serialize;
use serde_json::Value;
use tar::{Archive, Entry};

use super::layer_files::{LayerListing, merge_layers};
use super::manifest::{Descriptor, Digest, OciManifest};
use super::registry::RegistryClient;
use crate::build::ImageContents;
use crate::formats::decompress;
use crate::host::store::{Store, run_blocking};
use crate::model::{HashingReader, IoContext, LogError, Result, Sha256, join_words};

/// The most that is read of an image's configuration. Real configurations are far smaller.
const MAX_CONFIG_BYTES: u64 = 8 << 20;
/// The settings that are not compared, because they differ only when a file or another setting
/// does. `cudabox.key` is a hash of the build's inputs.
const IGNORED_SETTING_PREFIXES: [&str; 3] = ["rootfs.", "history", "config.Labels.cudabox.key"];

/// A file or a setting that differs between the two images.
#[derive(Debug, Serialize)]
pub struct ImageDifference {
    /// A path, or a key of the configuration such as `config.Env`.
    pub name: String,
    #[serde(rename = "how")]
    pub description: String,
}

impl fmt::Display for ImageDifference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.description)
    }
}

/// The attributes by which two files are compared.
struct ComparedFile {
    entry_type: u8,
    /// The hash of the file's bytes, or of a link's target.
    content: Sha256,
    mode: u32,
    owner: (u64, u64),
    mtime: u64,
}

impl ComparedFile {
    fn read(entry: &mut Entry<impl Read>) -> io::Result<Self> {
        let header = entry.header().clone();
        let content = match entry.link_name_bytes().map(Sha256::of) {
            Some(target) => target,
            None => {
                let capacity = entry.size().min(1 << 18) as usize + 1;
                let mut hashing = HashingReader::new(entry);
                io::copy(
                    &mut BufReader::with_capacity(capacity, &mut hashing),
                    &mut io::sink(),
                )?;
                hashing.hasher.blob().sha256
            }
        };
        let owner = (header.uid()?, header.gid()?);
        Ok(Self {
            entry_type: header.entry_type().as_byte(),
            content,
            mode: header.mode()?,
            owner,
            mtime: header.mtime()?,
        })
    }

    /// Returns text such as "differs in mode and time", or `None` if the files are the same.
    fn describe_difference(&self, other: &Self) -> Option<String> {
        let attributes = [
            ("type", self.entry_type != other.entry_type),
            ("content", self.content != other.content),
            ("mode", self.mode != other.mode),
            ("owner", self.owner != other.owner),
            ("time", self.mtime != other.mtime),
        ];
        let differing: Vec<_> = attributes
            .iter()
            .filter(|(_, differs)| *differs)
            .map(|(name, _)| name)
            .collect();
        (!differing.is_empty()).then(|| format!("differs in {}", join_words(differing, "and")))
    }
}

/// Lists the files that differ, followed by the settings that differ.
///
/// Only the layers that the local image lacks are downloaded, and none of them is kept.
pub async fn differences(
    store: &Store,
    registry: &RegistryClient,
    local: &ImageContents,
    published: &OciManifest,
) -> Result<Vec<ImageDifference>> {
    let parse_config = |reader: Box<dyn Read>| {
        Ok(serde_json::from_reader::<_, Value>(BufReader::new(
            reader.take(MAX_CONFIG_BYTES),
        ))?)
    };
    let published_config = registry.read_blob(&published.config, parse_config).await?;
    // A layer's id, or diff id, is the hash of its uncompressed tar.
    let published_ids: Vec<Digest> =
        serde_json::from_value(published_config["rootfs"]["diff_ids"].clone())
            .ok_or_log("read the published image's layer ids")
            .unwrap_or_default();
    let local_ids: Vec<_> = local
        .layers
        .iter()
        .map(|layer| Digest(layer.sha256))
        .collect();

    let mut differences = Vec::new();
    if local_ids != published_ids {
        differences = file_differences(
            store,
            registry,
            &local_ids,
            &published_ids,
            &published.layers,
        )
        .await?;
    }

    let local_config = serde_json::from_slice(&local.config)
        .ok_or_log("parse the image's configuration")
        .unwrap_or_default();
    let describe = |local_value: &Value, published_value: &Value| {
        (local_value != published_value)
            .then(|| format!("{local_value} here, {published_value} in the registry"))
    };
    differences.extend(compare_maps(
        &settings(local_config),
        &settings(published_config),
        describe,
    ));
    Ok(differences)
}

/// Compares the file systems of two images. The ids are the hashes of the uncompressed layers.
async fn file_differences(
    store: &Store,
    registry: &RegistryClient,
    local_ids: &[Digest],
    published_ids: &[Digest],
    published_layers: &[Descriptor],
) -> Result<Vec<ImageDifference>> {
    let mut layers = HashMap::new();
    for id in local_ids {
        let path = store.path(&id.0);
        let read = move || {
            File::open(&path)
                .and_then(|file| read_layer(BufReader::new(file)))
                .io_context("read", &path)
        };
        layers.insert(*id, run_blocking(read).await?);
    }
    for (id, layer) in published_ids.iter().zip(published_layers) {
        if !local_ids.contains(id) {
            let extension = layer.compression_extension();
            let files = registry
                .read_blob(layer, move |reader| {
                    read_layer(decompress(extension, reader)?)
                })
                .await?;
            layers.insert(*id, files);
        }
    }

    let local = merge_layers(local_ids.iter().filter_map(|id| layers.get(id)));
    let published = merge_layers(published_ids.iter().filter_map(|id| layers.get(id)));
    let mut differences = compare_maps(&local, &published, |local_value, published_value| {
        local_value.describe_difference(published_value)
    });
    for difference in &mut differences {
        difference.name.insert(0, '/');
    }
    Ok(differences)
}

fn read_layer(tar: impl Read) -> io::Result<LayerListing<ComparedFile>> {
    LayerListing::read(Archive::new(tar).entries()?, |_, entry| {
        ComparedFile::read(entry).map(Some)
    })
}

/// Lists the keys that only one map has, and those for which `describe` reports a difference.
fn compare_maps<K: Ord + ToString, V>(
    local: &BTreeMap<K, V>,
    published: &BTreeMap<K, V>,
    describe: impl Fn(&V, &V) -> Option<String>,
) -> Vec<ImageDifference> {
    let keys: BTreeSet<_> = local.keys().chain(published.keys()).collect();
    let mut differences = Vec::new();
    for key in keys {
        let description = match (local.get(key), published.get(key)) {
            (Some(local_value), Some(published_value)) => describe(local_value, published_value),
            (Some(_), None) => Some("only here".into()),
            (None, _) => Some("only in the registry".into()),
        };
        if let Some(description) = description {
            differences.push(ImageDifference {
                name: key.to_string(),
                description,
            });
        }
    }
    differences
}

/// Returns an image's configuration as a map with dotted keys, such as `config.Env.PATH`.
fn settings(config: Value) -> BTreeMap<String, Value> {
    let mut settings = BTreeMap::new();
    flatten("", config, &mut settings);
    settings.retain(|key, _| {
        !IGNORED_SETTING_PREFIXES
            .iter()
            .any(|prefix| key.starts_with(prefix))
    });
    settings
}

/// Adds each leaf of `value` to `settings` under its dotted key. `key` is empty at the top level.
fn flatten(key: &str, value: Value, settings: &mut BTreeMap<String, Value>) {
    let child_key = |name: &str| format!("{key}.{name}").trim_start_matches('.').to_owned();
    match value {
        Value::Object(entries) => {
            for (name, value) in entries {
                flatten(&child_key(&name), value, settings);
            }
        }
        Value::Array(variables) if key == "config.Env" => {
            let pairs = variables
                .iter()
                .filter_map(|variable| variable.as_str()?.split_once('='));
            settings.extend(pairs.map(|(name, value)| (child_key(name), value.into())));
        }
        _ => {
            settings.insert(key.into(), value);
        }
    }
}
