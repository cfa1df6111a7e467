//! Holds what the earlier parts of a build have produced for an image, which a plan cannot know in
//! advance.

use std::collections::BTreeMap;

use super::layers::{Asset, EXTENSIONS_LAYER, LayerSpec};
use super::lock::Wheel;
use super::{COPIED_PROGRAMS_FILE, ImagePlan, Layer, PlannedStep};
use crate::model::{Blob, ImageRef};
use crate::recipe::{CopyOrigin, Destination};

/// The compiled wheels and the files from other images that an image's build consumes.
#[derive(Clone, Default)]
pub struct StageOutputs {
    /// The wheels of the image's extensions.
    pub wheels: Vec<Wheel>,
    copies: BTreeMap<(String, String), ImageCopy>,
}

/// The result of reading one path from a stage or another image.
#[derive(Clone)]
pub struct ImageCopy {
    /// The name of that image on the Docker host.
    pub image: ImageRef,
    pub files: ImageFiles,
}

/// The files found at a path in another image.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ImageFiles {
    pub archive: Blob,
    /// For a single file, its name in the archive and the name in the step. They differ if the
    /// step names a symlink. It is `None` for the contents of a folder.
    pub file: Option<(String, String)>,
    /// The programs and shared libraries among the files.
    pub programs: Vec<String>,
}

impl StageOutputs {
    pub fn add_copy(&mut self, from: &CopyOrigin, path: &str, copy: ImageCopy) {
        self.copies
            .insert((from.to_string(), path.to_owned()), copy);
    }

    pub fn copy(&self, from: &CopyOrigin, path: &str) -> Option<&ImageCopy> {
        self.copies.get(&(from.to_string(), path.to_owned()))
    }

    /// Returns these outputs without the wheels, for a base that already has the image's packages.
    pub fn after_packages(&self) -> Self {
        Self {
            wheels: Vec::new(),
            copies: self.copies.clone(),
        }
    }

    /// Returns the layer that installs the extensions' wheels, which follows all of the plan's
    /// layers.
    pub fn extensions_layer(&self) -> Option<Layer> {
        if self.wheels.is_empty() {
            return None;
        }
        let spec = LayerSpec {
            name: EXTENSIONS_LAYER.into(),
            title: "The extensions".into(),
            ..LayerSpec::default()
        };
        Some(Layer {
            spec,
            wheels: self.wheels.clone(),
            ..Layer::default()
        })
    }

    /// Returns the plan's records, followed by the list of programs that were copied from other
    /// images.
    pub fn records(&self, plan: &ImagePlan) -> Vec<Asset> {
        let mut content = String::new();
        for step in &plan.steps {
            if let PlannedStep::CopyFrom { from, path, to, .. } = step
                && let Some(copy) = self.copy(from, path)
            {
                content.extend(
                    program_paths(&copy.files, to)
                        .iter()
                        .map(|path| format!("{path}\n")),
                );
            }
        }
        let mut records = plan.records.clone();
        if !content.is_empty() {
            records.push(Asset {
                path: COPIED_PROGRAMS_FILE.into(),
                content,
                executable: false,
            });
        }
        records
    }
}

/// Returns the paths that copied programs may have in the image. A single file has two: it goes
/// into the destination if that is an existing folder, and otherwise becomes the destination.
fn program_paths(files: &ImageFiles, to: &Destination) -> Vec<String> {
    let folder = to.path.trim_end_matches('/');
    match &files.file {
        Some((_, name)) if !files.programs.is_empty() => {
            vec![folder.into(), format!("{folder}/{name}")]
        }
        _ => files
            .programs
            .iter()
            .filter(|path| !path.contains('\n'))
            .map(|path| format!("{folder}/{path}"))
            .collect(),
    }
}
