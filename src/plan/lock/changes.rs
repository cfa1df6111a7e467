//! What moved between two locks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::Lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    Deb,
    Wheel,
    /// One that makes up a toolkit or cuDNN, outside the Python environment.
    ToolkitWheel,
    File,
    Image,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    pub name: String,
    pub kind: Kind,
    pub from: Option<String>,
    pub to: Option<String>,
}

/// `+ git 1:2.43`, `- vim 9.1` or `~ torch 2.10.0 -> 2.11.0`.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.from, &self.to) {
            (Some(before), Some(after)) => write!(f, "~ {} {before} -> {after}", self.name),
            (None, after) => write!(f, "+ {} {}", self.name, after.as_deref().unwrap_or_default()),
            (Some(before), None) => write!(f, "- {} {before}", self.name),
        }
    }
}

/// One for each package, sorted.
pub fn changes(old: &Lock, new: &Lock) -> Vec<Change> {
    let (old, new) = (versions(old), versions(new));
    let change = |key: &(String, Kind)| {
        let (from, to) = (old.get(key).cloned(), new.get(key).cloned());
        (from != to).then(|| Change { name: key.0.clone(), kind: key.1, from, to })
    };
    old.keys().chain(new.keys()).collect::<BTreeSet<_>>().into_iter().filter_map(change).collect()
}

/// By name and kind, since a deb and a wheel may share a name.
fn versions(lock: &Lock) -> BTreeMap<(String, Kind), String> {
    let debs = lock.debs.iter().map(|deb| ((deb.name.to_string(), Kind::Deb), deb.version.to_string()));
    let wheels = lock.wheels.iter().map(|wheel| {
        let kind = if wheel.layer == crate::plan::layers::VENV_LAYER { Kind::Wheel } else { Kind::ToolkitWheel };
        ((wheel.name.to_string(), kind), wheel.version.to_string())
    });
    let files = lock.files.iter().map(|file| ((file.name.to_string(), Kind::File), file.blob.sha256.short()));
    let base = lock.base.iter().map(|base| {
        // An image from no registry is told from the next of its name only by its layers and settings.
        let content = base.layers.concat() + &base.config.map(|hash| hash.to_string()).unwrap_or_default();
        let layers = || format!("{} ({})", base.image, crate::model::Sha256::of(&content).short());
        (("base".to_owned(), Kind::Image), base.image.digest().map_or_else(layers, |_| base.image.to_string()))
    });
    let extensions = lock.extensions.iter().map(|it| {
        let version = it.commit.as_ref().map(ToString::to_string).or(it.version.as_ref().map(ToString::to_string));
        ((it.name.to_string(), Kind::Wheel), version.unwrap_or_else(|| it.blob.sha256.short()))
    });
    let downloads = lock.downloads.iter().map(|it| ((it.url.clone(), Kind::File), it.blob.sha256.short()));
    let images = lock.images.iter().map(|it| {
        let layers = crate::model::Sha256::of(it.layers.concat()).short();
        ((format!("{}:{}", it.image.repository(), it.image.tag()), Kind::Image), layers)
    });
    let mut all: BTreeMap<_, _> =
        debs.chain(wheels).chain(files).chain(base).chain(extensions).chain(downloads).chain(images).collect();
    for (stage, own) in &lock.stages {
        let apart = Vec::from_iter(versions(own).into_iter().filter(|(key, version)| all.get(key) != Some(version)));
        all.extend(apart.into_iter().map(|((name, kind), version)| ((format!("{stage}/{name}"), kind), version)));
    }
    all
}
