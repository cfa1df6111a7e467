//! The published builds of torch, TensorFlow and jax, in one shape.

use std::sync::OnceLock;

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use serde::Deserialize;
use strum::VariantArray;

use super::{Arch, CompiledCode, Framework, Sm, load, open, words, yes};
use crate::model::version::{CudaVersion, GlibcVersion, PythonVersion};

impl Framework {
    /// The published builds, oldest first. A framework that always loads the image's CUDA has none.
    pub fn builds(self) -> &'static [FrameworkBuild] {
        const COUNT: usize = Framework::VARIANTS.len();
        static TABLES: [OnceLock<Vec<FrameworkBuild>>; COUNT] = [const { OnceLock::new() }; COUNT];
        match self.spec().builds_csv {
            Some(table) => TABLES[self as usize].get_or_init(|| builds(self, table)),
            None => &[],
        }
    }
}

#[derive(Debug)]
pub struct FrameworkBuild {
    pub framework: Framework,
    pub version: Version,
    /// torch's index (`cu128`), or the extra that brings CUDA. Empty if the wheel needs the image's CUDA.
    pub variant: String,
    pub cuda: CudaVersion,
    /// For x86-64.
    pub on_default_index: bool,
    /// Which index has it for arm64 with CUDA.
    arm64: Arm64,
    pub python_min: PythonVersion,
    pub python_max: PythonVersion,
    pub glibc_min: Option<GlibcVersion>,
    pub code: CompiledCode,
    /// The wheels of cuDNN and NCCL that it accepts.
    pub cudnn: VersionSpecifiers,
    pub nccl: VersionSpecifiers,
    /// The series of triton that torch requires.
    pub triton: Option<Version>,
    /// The first series of triton whose import crashes Python once this TensorFlow is loaded.
    pub crashing_triton: Option<Version>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Arm64 {
    Pypi,
    Pytorch,
    None,
}

impl FrameworkBuild {
    /// Whether some index has it for `arch`, compiled with CUDA.
    pub fn exists_for(&self, arch: Arch) -> bool {
        arch == Arch::Amd64 || self.arm64 != Arm64::None
    }

    pub fn is_on_default_index(&self, arch: Arch) -> bool {
        match arch {
            Arch::Amd64 => self.on_default_index,
            Arch::Arm64 => self.arm64 == Arm64::Pypi,
        }
    }

    /// Major and minor.
    pub fn series(&self) -> [u64; 2] {
        series_of(&self.version)
    }
}

pub fn series_of(version: &Version) -> [u64; 2] {
    let release = version.release();
    [release[0], release.get(1).copied().unwrap_or(0)]
}

impl std::fmt::Display for FrameworkBuild {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.framework, self.version)?;
        if self.framework == Framework::Torch {
            write!(f, "+{}", self.variant)?;
        }
        Ok(())
    }
}

/// The columns of all three tables.
#[derive(Deserialize)]
struct Row {
    #[serde(alias = "torch", alias = "tensorflow", alias = "jax")]
    version: Version,
    #[serde(alias = "pip_extra")]
    variant: String,
    #[serde(alias = "cuda_major")]
    cuda: CudaVersion,
    #[serde(default, deserialize_with = "open")]
    cuda_built: Option<CudaVersion>,
    #[serde(default, deserialize_with = "yes")]
    pypi_default: bool,
    python_min: PythonVersion,
    python_max: PythonVersion,
    #[serde(deserialize_with = "open")]
    glibc_min: Option<GlibcVersion>,
    #[serde(deserialize_with = "words")]
    sm_list: Vec<Sm>,
    #[serde(deserialize_with = "open")]
    ptx: Option<Sm>,
    #[serde(default, deserialize_with = "open")]
    cudnn: Option<Version>,
    #[serde(default, deserialize_with = "open")]
    nccl: Option<Version>,
    #[serde(default, deserialize_with = "open")]
    req_cudnn: Option<VersionSpecifiers>,
    #[serde(default, deserialize_with = "open")]
    req_nccl: Option<VersionSpecifiers>,
    #[serde(default, deserialize_with = "open")]
    triton: Option<Version>,
    #[serde(default, deserialize_with = "open")]
    crashing_triton: Option<Version>,
    #[serde(default)]
    arm64: Option<Arm64>,
}

fn builds(framework: Framework, table: &str) -> Vec<FrameworkBuild> {
    let is_torch = framework == Framework::Torch;
    // torch's table gives the one version that it pins, the others a requirement.
    let accepted = |pin: Option<Version>, requirement: Option<VersionSpecifiers>| {
        requirement
            .unwrap_or_else(|| pin.filter(|_| is_torch).map(VersionSpecifier::equals_version).into_iter().collect())
    };
    let build = |row: Row| FrameworkBuild {
        framework,
        version: row.version,
        variant: row.variant,
        cuda: row.cuda_built.unwrap_or(row.cuda),
        on_default_index: row.pypi_default || !is_torch,
        // jax publishes each CUDA plugin for both architectures, and TensorFlow's arm64 wheels are for the CPU.
        arm64: row.arm64.unwrap_or(if framework == Framework::Jax { Arm64::Pypi } else { Arm64::None }),
        triton: row.triton,
        crashing_triton: row.crashing_triton,
        python_min: row.python_min,
        python_max: row.python_max,
        glibc_min: row.glibc_min,
        code: CompiledCode { cubins: row.sm_list, ptx: row.ptx },
        cudnn: accepted(row.cudnn, row.req_cudnn),
        nccl: accepted(row.nccl, row.req_nccl),
    };
    let mut builds: Vec<_> = load(table).into_iter().map(build).collect();
    // The table has NCCL only for the wheels on PyPI. A series of torch pins the same one in its other CUDA 12 builds.
    for at in (0..builds.len()).filter(|_| is_torch) {
        let own = &builds[at];
        if own.nccl.is_empty() && own.cuda.major() == 12 {
            let sibling = builds.iter().find(|other| !other.nccl.is_empty() && other.series() == own.series());
            builds[at].nccl = sibling.map(|other| other.nccl.clone()).unwrap_or_default();
        }
    }
    builds
}
