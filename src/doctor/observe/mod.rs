//! A setup as it was found: on a machine, in an image, or in text that someone pasted. All of it is data.

mod compilers;
mod device_query;
mod libraries;
mod mentions;
mod nvidia_smi;
mod packages;
mod pasted;
mod system;
mod variables;

use std::collections::{BTreeMap, BTreeSet};

pub use mentions::Mentions;
pub use pasted::{Pasted, tidy};

use crate::model::facts::{Arch, Distro, Gpu};
use crate::model::version::{
    CudaVersion, CudnnVersion, DriverVersion, GlibcVersion, Kind, NcclVersion, PythonVersion, Version,
};

/// What is not plainly stated is left empty.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub os: Option<Os>,
    pub arch: Option<Arch>,
    pub kernel: Option<String>,
    pub wsl: bool,
    pub driver: Option<DriverVersion>,
    /// The newest CUDA that the driver implements: nvidia-smi's "CUDA Version", which is no sign of a toolkit.
    pub driver_cuda: Option<CudaVersion>,
    /// One for each kind of card whose capability is known.
    pub gpus: Vec<Gpu>,
    /// One for each kind of card, as printed. A name that was cut off ends in `...`.
    pub gpu_names: Vec<String>,
    /// Known only from a list that is plainly whole.
    pub gpu_count: Option<usize>,
    /// The one whose nvcc is in use comes first.
    pub toolkits: Vec<ObservedToolkit>,
    /// The system compiler, as in `11.4.0`.
    pub gcc: Option<String>,
    pub glibc: Option<GlibcVersion>,
    /// The system's, not a wheel's.
    pub cudnn: Option<CudnnVersion>,
    pub nccl: Option<NcclVersion>,
    pub python: Option<PythonVersion>,
    /// By normalised name.
    pub python_packages: BTreeMap<String, PythonPackage>,
    /// The packages of which a line asks for more than one exact version says, as in `flax>=0.9` or `fsspec[s3]`.
    pub requirements: BTreeSet<String>,
    /// The CUDA that torch was built for.
    pub torch_cuda: Option<CudaVersion>,
    /// Debian packages and their versions.
    pub debs: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    /// The folders in `ld.so.conf`, in order.
    pub loader_folders: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Os {
    /// One that an image can be built on.
    Known(&'static Distro),
    /// Such as `rocky 9`.
    OtherLinux(String),
    Windows,
    Macos,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ObservedToolkit {
    pub version: CudaVersion,
    pub home: Option<String>,
    pub has_nvcc: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PythonPackage {
    /// As printed, with any `+cu121`.
    pub version: String,
    /// conda's build string, for a package that conda installed.
    pub conda_build: Option<String>,
}

impl Os {
    /// As in `ubuntu 22.04`, `rocky 9` or `windows`.
    pub fn id(&self) -> String {
        match self {
            Self::Known(distro) => distro.id(),
            Self::OtherLinux(name) => name.clone(),
            Self::Windows => "windows".into(),
            Self::Macos => "macos".into(),
        }
    }
}

/// Reads any mix of tools' output and people's words.
pub fn read(text: &str) -> Observed {
    let (text, mut observed) = (tidy(text), Observed::default());
    for reader in [
        variables::read,
        packages::read,
        system::read,
        nvidia_smi::read,
        device_query::read,
        compilers::read,
        libraries::read,
    ] {
        reader(&text, &mut observed);
    }
    observed
}

/// The value that all agree on. Two different ones state nothing.
fn agreed<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = values.into_iter();
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)
}

/// The fullest of versions that all agree, as `580.65` and `580.65.06` do.
fn agreed_version<'a, K: Kind>(texts: impl IntoIterator<Item = &'a str>) -> Option<Version<K>> {
    let versions: Vec<Version<K>> =
        texts.into_iter().filter_map(|text| text.parse().ok().or_else(|| Version::leading(text))).collect();
    let fullest = versions.iter().max_by_key(|version| version.parts().len())?;
    versions.iter().all(|version| version.covers(fullest)).then(|| fullest.clone())
}
