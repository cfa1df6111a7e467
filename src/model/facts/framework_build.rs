//! Loads the tables of published torch, TensorFlow and JAX builds into one common type.
//!
//! A build is one release compiled for one CUDA version, such as torch 2.9.1+cu126. A series is a
//! major and minor version, such as 2.9.

use std::fmt;
use std::sync::OnceLock;

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use serde::Deserialize;
use strum::VariantArray;

use super::{Arch, CompiledCode, Framework, Sm, load, optional, word_list, yes_or_no};
use crate::model::version::{CudaVersion, GlibcVersion, PythonVersion};

impl Framework {
    /// Returns the published builds, oldest first. A framework that always loads the image's CUDA
    /// has none.
    pub fn builds(self) -> &'static [FrameworkBuild] {
        const COUNT: usize = Framework::VARIANTS.len();
        static TABLES: [OnceLock<Vec<FrameworkBuild>>; COUNT] = [const { OnceLock::new() }; COUNT];
        match self.spec().builds_csv {
            Some(table) => TABLES[self as usize].get_or_init(|| load_builds(self, table)),
            None => &[],
        }
    }
}

/// One release of a framework, compiled for one CUDA version.
#[derive(Debug)]
pub struct FrameworkBuild {
    pub framework: Framework,
    pub version: Version,
    /// For torch, the name of the package index, such as `cu128`. For the others, the pip extra
    /// that installs CUDA, such as `and-cuda`. It is empty if the wheel needs the image's CUDA.
    pub variant: String,
    pub cuda: CudaVersion,
    /// Whether PyPI has this build for x86-64.
    pub on_default_index: bool,
    /// The index that has this build for arm64 with CUDA.
    arm64: Arm64Index,
    pub python_min: PythonVersion,
    pub python_max: PythonVersion,
    pub glibc_min: Option<GlibcVersion>,
    pub code: CompiledCode,
    /// The versions of the cuDNN wheel that this build accepts.
    pub cudnn: VersionSpecifiers,
    /// The versions of the NCCL wheel that this build accepts.
    pub nccl: VersionSpecifiers,
    /// The series of triton that torch requires.
    pub triton: Option<Version>,
    /// The first series of triton whose import crashes Python once this TensorFlow is loaded.
    pub crashing_triton: Option<Version>,
}

/// The index that has a build for arm64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Arm64Index {
    Pypi,
    Pytorch,
    None,
}

impl FrameworkBuild {
    /// Returns whether some index has this build for `arch`, compiled with CUDA.
    pub fn exists_for(&self, arch: Arch) -> bool {
        arch == Arch::Amd64 || self.arm64 != Arm64Index::None
    }

    pub fn is_on_default_index(&self, arch: Arch) -> bool {
        match arch {
            Arch::Amd64 => self.on_default_index,
            Arch::Arm64 => self.arm64 == Arm64Index::Pypi,
        }
    }

    /// Returns the major and minor version.
    pub fn series(&self) -> [u64; 2] {
        series_of(&self.version)
    }
}

/// Returns the major and minor parts of a Python package's version.
pub fn series_of(version: &Version) -> [u64; 2] {
    let release = version.release();
    [release[0], release.get(1).copied().unwrap_or(0)]
}

impl fmt::Display for FrameworkBuild {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.framework, self.version)?;
        if self.framework == Framework::Torch {
            write!(f, "+{}", self.variant)?;
        }
        Ok(())
    }
}

/// A row of any of the three tables.
#[derive(Deserialize)]
struct FrameworkBuildRow {
    #[serde(alias = "torch", alias = "tensorflow", alias = "jax")]
    version: Version,
    #[serde(alias = "pip_extra")]
    variant: String,
    #[serde(alias = "cuda_major")]
    cuda: CudaVersion,
    /// The exact CUDA version that the build was compiled with. It takes precedence over `cuda`.
    #[serde(default, deserialize_with = "optional")]
    cuda_built: Option<CudaVersion>,
    #[serde(default, deserialize_with = "yes_or_no")]
    pypi_default: bool,
    python_min: PythonVersion,
    python_max: PythonVersion,
    #[serde(deserialize_with = "optional")]
    glibc_min: Option<GlibcVersion>,
    #[serde(deserialize_with = "word_list")]
    sm_list: Vec<Sm>,
    #[serde(deserialize_with = "optional")]
    ptx: Option<Sm>,
    #[serde(default, deserialize_with = "optional")]
    cudnn: Option<Version>,
    #[serde(default, deserialize_with = "optional")]
    nccl: Option<Version>,
    #[serde(default, deserialize_with = "optional")]
    req_cudnn: Option<VersionSpecifiers>,
    #[serde(default, deserialize_with = "optional")]
    req_nccl: Option<VersionSpecifiers>,
    #[serde(default, deserialize_with = "optional")]
    triton: Option<Version>,
    #[serde(default, deserialize_with = "optional")]
    crashing_triton: Option<Version>,
    #[serde(default)]
    arm64: Option<Arm64Index>,
}

fn load_builds(framework: Framework, table: &str) -> Vec<FrameworkBuild> {
    let is_torch = framework == Framework::Torch;
    // torch's table lists one exact version of cuDNN and NCCL. The other tables list a range.
    let accepted_versions =
        |pin: Option<Version>, requirement: Option<VersionSpecifiers>| match (requirement, pin) {
            (Some(requirement), _) => requirement,
            (None, Some(pin)) if is_torch => VersionSpecifier::equals_version(pin).into(),
            (None, _) => VersionSpecifiers::empty(),
        };
    let build = |row: FrameworkBuildRow| FrameworkBuild {
        framework,
        version: row.version,
        variant: row.variant,
        cuda: row.cuda_built.unwrap_or(row.cuda),
        // Only torch publishes some builds on an index other than PyPI.
        on_default_index: row.pypi_default || !is_torch,
        // jax publishes each CUDA plugin for both architectures, and TensorFlow's arm64 wheels are
        // for the CPU.
        arm64: row.arm64.unwrap_or(if framework == Framework::Jax {
            Arm64Index::Pypi
        } else {
            Arm64Index::None
        }),
        triton: row.triton,
        crashing_triton: row.crashing_triton,
        python_min: row.python_min,
        python_max: row.python_max,
        glibc_min: row.glibc_min,
        code: CompiledCode {
            cubins: row.sm_list,
            ptx: row.ptx,
        },
        cudnn: accepted_versions(row.cudnn, row.req_cudnn),
        nccl: accepted_versions(row.nccl, row.req_nccl),
    };
    let mut builds: Vec<_> = load(table).into_iter().map(build).collect();
    if is_torch {
        fill_in_nccl(&mut builds);
    }
    builds
}

/// Completes torch's table, which has NCCL only for the wheels on PyPI. The other CUDA 12 builds of
/// a series pin the same version.
fn fill_in_nccl(builds: &mut [FrameworkBuild]) {
    for index in 0..builds.len() {
        let build = &builds[index];
        if build.nccl.is_empty() && build.cuda.major() == 12 {
            let sibling = builds
                .iter()
                .find(|other| !other.nccl.is_empty() && other.series() == build.series());
            builds[index].nccl = sibling.map(|other| other.nccl.clone()).unwrap_or_default();
        }
    }
}
