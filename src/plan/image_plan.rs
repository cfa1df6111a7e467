//! Defines [`ImagePlan`], which describes an image as data, and the layers in it.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs. An extension
//! is a Python package that is built from source, such as a PyTorch CUDA extension. A bootstrapped
//! base is a root file system that cudabox assembles from debs instead of pulling an image.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::layers::{
    Asset, DuplicateLibraries, EXTENSIONS_LAYER, GROUPS_LAYER, LOCAL_LAYER, LayerSpec,
    SECURITY_LAYER,
};
use super::lock::{CondaPackage, Deb, LockedBase, LockedFile, Wheel};
use super::venv_layers::VenvLayer;
use super::{CondaEnvironment, PlannedExtension, PlannedStep};
use crate::formats::wheel::Platform;
use crate::model::facts::{Arch, Distro};
use crate::model::version::PythonVersion;
use crate::model::{ImageRef, SafeName};
use crate::recipe::{AptSource, EnvValue, ImageSettings};

/// Everything that goes into one image.
#[derive(Clone)]
pub struct ImagePlan {
    /// A summary of the main versions, such as `CUDA 13.0.2, torch 2.11.0`.
    pub headline: String,
    pub os: &'static Distro,
    pub arch: Arch,
    /// The image in a Dockerfile's `FROM`. For a bootstrapped base, this is the distro's official
    /// image.
    pub base_image: ImageRef,
    pub base: Option<LockedBase>,
    pub bootstrap: Option<Bootstrap>,
    pub is_locked: bool,
    /// The image's creation time. It is the lock's date, so that builds are reproducible.
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    /// The public key of NVIDIA's apt repository.
    pub nvidia_key: Option<String>,
    /// The recipe's apt sources, each with its public key if there is a lock.
    pub apt_sources: Vec<(AptSource, Option<String>)>,
    /// Python's major.minor version, such as 3.12.
    pub python: PythonVersion,
    /// The folder of the Python environment, which receives the wheels.
    pub python_dir: &'static str,
    /// The platform for which the locked wheels are downloaded.
    pub platform: Platform,
    /// Whether CUDA's static libraries stay in the image.
    pub keeps_static: bool,
    pub layers: Vec<Layer>,
    /// If the layer builder installs Python before CUDA, the debs of CUDA's layers that go with it.
    pub python_first: Option<Vec<SafeName>>,
    /// The packages that are compiled into wheels, and installed after all of `layers`.
    pub extensions: Vec<PlannedExtension>,
    /// The updates that are installed over the debs of the base and of `layers`, after the
    /// extensions and before the steps.
    pub patches: Option<Layer>,
    /// The time when the debs other than the patches were chosen.
    pub debs_date: Timestamp,
    /// The wheels of the dependency groups for `run`, which are installed after the steps.
    pub group_wheels: Vec<Wheel>,
    /// The packages in local folders, which are installed last, so that an edit reruns no step.
    pub local_packages: Vec<PlannedExtension>,
    /// The variables that cudabox sets for NVIDIA's runtime and for build tools.
    pub runtime_env: Vec<(String, EnvValue)>,
    /// The recipe's `env`.
    pub recipe_env: Vec<(String, EnvValue)>,
    pub steps: Vec<PlannedStep>,
    /// The container settings, such as the user and the entrypoint.
    pub image: ImageSettings,
    /// The copies of the recipe and its lock that are stored in the image.
    pub records: Vec<Asset>,
}

impl ImagePlan {
    /// Returns this plan without its package layers, for building on an image that already has
    /// them.
    pub fn after_packages(&self) -> Self {
        Self {
            layers: Vec::new(),
            patches: None,
            apt_sources: Vec::new(),
            bootstrap: None,
            ..self.clone()
        }
    }

    /// Returns every deb that the image installs.
    pub fn debs(&self) -> impl Iterator<Item = &Deb> {
        let base_debs = self.bootstrap.iter().flat_map(|bootstrap| &bootstrap.debs);
        let layers = self.layers.iter().chain(&self.patches);
        base_debs.chain(layers.flat_map(|layer| &layer.debs))
    }

    /// Returns a time at which the distribution's archive had this deb.
    pub fn date_of(&self, deb: &Deb) -> Timestamp {
        if deb.layer == SECURITY_LAYER {
            self.created
        } else {
            self.debs_date
        }
    }

    pub fn conda(&self) -> Option<&CondaEnvironment> {
        self.layers.iter().find_map(|layer| layer.conda.as_ref())
    }

    pub fn conda_packages(&self) -> impl Iterator<Item = &CondaPackage> {
        self.conda().into_iter().flat_map(|conda| &conda.packages)
    }

    pub fn runs_commands(&self) -> bool {
        self.steps
            .iter()
            .any(|step| matches!(step, PlannedStep::Run { .. }))
    }
}

/// The packages and apt sources of a base system that cudabox assembles itself.
#[derive(Clone)]
pub struct Bootstrap {
    pub debs: Vec<Deb>,
    pub sources_list: Asset,
}

/// A layer's specification, with its locked packages and files if there is a lock.
#[derive(Clone, Default)]
pub struct Layer {
    pub spec: LayerSpec,
    pub debs: Vec<Deb>,
    pub wheels: Vec<Wheel>,
    pub files: Vec<LockedFile>,
    pub conda: Option<CondaEnvironment>,
    /// If the layer has NVIDIA's wheels, the folders that may already contain the same libraries.
    pub duplicate_libraries: Option<DuplicateLibraries>,
}

impl Layer {
    /// Returns whether the layer only installs prebuilt wheels into the Python environment.
    pub fn is_only_wheels(&self) -> bool {
        let name = &self.spec.name;
        [EXTENSIONS_LAYER, GROUPS_LAYER, LOCAL_LAYER].contains(&name.as_str())
            || VenvLayer::is_prebuilt(name)
    }
}

/// The file in an image that lists the programs copied from other images, for `verify` to check.
pub const COPIED_PROGRAMS_FILE: &str = "/usr/share/cudabox/programs";
