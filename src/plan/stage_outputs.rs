//! What the earlier parts of a build have produced for an image. A plan cannot know these in advance.

use std::collections::BTreeMap;

use super::layers::{Asset, EXTENSIONS_LAYER, LayerSpec};
use super::lock::Wheel;
use super::{ImagePlan, Layer, PROGRAMS, Step};
use crate::model::{Blob, ImageRef};
use crate::recipe::{CopyOrigin, Destination};

#[derive(Clone, Default)]
pub struct StageOutputs {
    /// The wheels of the image's extensions.
    pub wheels: Vec<Wheel>,
    copies: BTreeMap<(String, String), ImageCopy>,
}

/// The result of reading one path from a stage or another image.
#[derive(Clone)]
pub struct ImageCopy {
    /// The name under which Docker has that image.
    pub image: ImageRef,
    pub files: ImageFiles,
}

/// What a path in another image held.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ImageFiles {
    pub archive: Blob,
    /// Unless it holds what a folder held: its one file, and the name of the link by which that may have been reached.
    pub file: Option<(String, String)>,
    /// The programs and shared libraries in it.
    pub programs: Vec<String>,
}

impl StageOutputs {
    pub fn add_copy(&mut self, from: &CopyOrigin, path: &str, copy: ImageCopy) {
        self.copies.insert((from.to_string(), path.to_owned()), copy);
    }

    pub fn copy(&self, from: &CopyOrigin, path: &str) -> Option<&ImageCopy> {
        self.copies.get(&(from.to_string(), path.to_owned()))
    }

    /// These outputs without the wheels, for a base that already has the image's packages.
    pub fn after_packages(&self) -> Self {
        Self { wheels: Vec::new(), copies: self.copies.clone() }
    }

    /// The layer that installs the extensions' wheels, after all of the plan's layers.
    pub fn extensions_layer(&self) -> Option<Layer> {
        if self.wheels.is_empty() {
            return None;
        }
        let part = LayerSpec { layer: EXTENSIONS_LAYER.into(), title: "The extensions".into(), ..LayerSpec::default() };
        Some(Layer { part, wheels: self.wheels.clone(), ..Layer::default() })
    }

    /// The plan's records, followed by the list of programs that were copied from other images.
    pub fn records(&self, plan: &ImagePlan) -> Vec<Asset> {
        let mut content = String::new();
        for step in &plan.steps {
            if let Step::CopyFrom { from, path, to, .. } = step
                && let Some(copy) = self.copy(from, path)
            {
                content.extend(programs(&copy.files, to).iter().map(|path| format!("{path}\n")));
            }
        }
        let mut records = plan.records.clone();
        if !content.is_empty() {
            records.push(Asset { path: PROGRAMS.into(), content, executable: false });
        }
        records
    }
}

/// Where the programs may be in the image. One file goes into a folder that is there, or else takes its name.
fn programs(taken: &ImageFiles, to: &Destination) -> Vec<String> {
    let folder = to.path.trim_end_matches('/');
    match &taken.file {
        Some((_, name)) if !taken.programs.is_empty() => vec![folder.into(), format!("{folder}/{name}")],
        _ => taken.programs.iter().filter(|it| !it.contains('\n')).map(|it| format!("{folder}/{it}")).collect(),
    }
}
