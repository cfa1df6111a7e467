//! One file from which a recipe builds with no network and an empty cache.
//!
//! Format 1 is a plain tar: [`HEAD`], then [`MANIFEST`], then each file once under `sha256/`. The head has the
//! manifest's hash, and the manifest every other. No name in the tar ever becomes a path on disk.

mod open;
#[cfg(all(test, unix))]
mod tests;
mod tree;
mod write;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use open::open;
pub use write::write;

use crate::formats::deb::Origin;
use crate::model::{Blob, ImageRef};
use crate::plan::lock::Lock;
use crate::recipe::{FileLocation, Recipe};
use tree::Tree;

const FORMAT: u32 = 1;
const HEAD: &str = "cudabox-bundle.json";
const MANIFEST: &str = "manifest.json";
const MAX_MANIFEST_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Head {
    format: u32,
    manifest: Blob,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    name: ImageRef,
    #[serde(flatten)]
    subject: Packed,
    base: Option<BaseImage>,
    /// What `verify` compiles its probes in, for each toolkit that has no nvcc.
    compilers: Vec<Packed>,
    /// For each `copy` step of the stages, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stage_copies: Vec<Tree>,
    /// The other images that the lock names: bases of stages, and those that steps copy from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<BaseImage>,
}

/// A recipe, with a stand-in for every path in it.
#[derive(Serialize, Deserialize)]
struct Packed {
    recipe: String,
    lock: String,
    /// For each `file` that is a path, in the recipe's order.
    files: Vec<Blob>,
    /// For each `copy` step.
    copies: Vec<Tree>,
}

#[derive(Serialize, Deserialize)]
struct BaseImage {
    config: String,
    layers: Vec<Blob>,
}

impl Manifest {
    /// Every file that the bundle must hold, with a name for messages. `locks` are those of its recipes.
    fn blobs<'a>(&self, locks: impl IntoIterator<Item = &'a Lock>) -> BTreeMap<String, (Blob, String)> {
        let mut all = Vec::new();
        for packed in [&self.subject].into_iter().chain(&self.compilers) {
            all.extend(packed.files.iter().map(|blob| (*blob, "a file of the recipe".to_owned())));
            all.extend(packed.copies.iter().flat_map(Tree::files).map(|(path, blob)| (blob, path.to_owned())));
        }
        all.extend(self.stage_copies.iter().flat_map(Tree::files).map(|(path, blob)| (blob, path.to_owned())));
        for lock in locks.into_iter().flat_map(Lock::with_stages) {
            for extension in &lock.extensions {
                all.push((extension.blob, extension.file.to_string()));
                all.extend(extension.tools.iter().map(|tool| (tool.blob, tool.file.to_string())));
            }
            all.extend(lock.downloads.iter().map(|download| (download.blob, "a download".into())));
            let debs = lock.debs.iter().filter(|deb| deb.source != Origin::Installer);
            all.extend(debs.map(|deb| (deb.blob, deb.name.to_string())));
            all.extend(lock.wheels.iter().map(|wheel| (wheel.blob, wheel.file.to_string())));
            all.extend(lock.files.iter().map(|file| (file.blob, file.name.to_string())));
        }
        let layers = self.base.iter().chain(&self.images).flat_map(|base| &base.layers);
        all.extend(layers.map(|blob| (*blob, "a layer of the base".into())));
        all.into_iter().map(|(blob, name)| (format!("sha256/{}", blob.sha256), (blob, name))).collect()
    }
}

/// The installers and archives that a recipe names by their paths.
fn own_files(recipe: &mut Recipe) -> Vec<&mut PathBuf> {
    let of_toolkits = recipe.cuda.toolkits.iter_mut().map(|toolkit| &mut toolkit.file);
    let locations = of_toolkits.chain(recipe.cudnn.iter_mut().map(|cudnn| &mut cudnn.file)).flatten();
    let path = |location| match location {
        &mut FileLocation::Path(ref mut path) => Some(path),
        FileLocation::Url(_) => None,
    };
    locations.filter_map(path).chain(recipe.stages.iter_mut().flat_map(|stage| own_files(&mut stage.recipe))).collect()
}
