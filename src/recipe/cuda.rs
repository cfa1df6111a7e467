//! Defines what a recipe can ask for of the CUDA toolkit and cuDNN.

use strum::{Display, EnumString, VariantArray};

use super::FileLocation;
use crate::model::version::{CudaKind, CudnnKind, VersionReq};

/// The value of `cuda`.
#[derive(Clone, Debug)]
pub struct Cuda {
    /// The toolkits to install. There is at least one, and the first is the default.
    pub toolkits: Vec<RequestedToolkit>,
    pub profile: Profile,
    pub keep_static: bool,
    pub compat: bool,
    pub tools: Vec<Tool>,
}

/// One CUDA toolkit that a recipe asks for.
#[derive(Clone, Debug)]
pub struct RequestedToolkit {
    pub version: VersionReq<CudaKind>,
    pub from: InstallMethod,
    pub file: Option<FileLocation>,
}

/// The value of `cuda.from`, which says how a toolkit is installed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum InstallMethod {
    #[default]
    Nvidia,
    Wheels,
    Distro,
    Redist,
    Runfile,
    LocalDeb,
    Base,
}

/// The value of `cuda.profile`, which says how much of the toolkit is installed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Profile {
    Runtime,
    Compiler,
    #[default]
    Devel,
    Full,
}

impl Profile {
    pub fn has_nvcc(self) -> bool {
        self != Self::Runtime
    }

    pub fn has_libraries(self) -> bool {
        self != Self::Compiler
    }
}

/// An optional component of the toolkit, listed in `cuda.tools`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Tool {
    Nsys,
    Ncu,
    CudaGdb,
    CudaGdbSrc,
    ComputeSanitizer,
    Nvprof,
    Samples,
}

/// The value of `cudnn`.
#[derive(Clone, Debug)]
pub struct Cudnn {
    pub version: VersionReq<CudnnKind>,
    /// The install method. `None` means that cuDNN follows the toolkit's method.
    pub from: Option<CudnnInstallMethod>,
    pub file: Option<FileLocation>,
}

/// The value of `cudnn.from`, which says how cuDNN is installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum CudnnInstallMethod {
    #[strum(to_string = "nvidia", serialize = "apt")]
    Nvidia,
    #[strum(to_string = "wheels", serialize = "wheel")]
    Wheels,
    Redist,
    LocalDeb,
    Base,
}
