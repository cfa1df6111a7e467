//! The Ubuntu and Debian releases that an image can be built on.

use std::fmt;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{load, open, words, yes};
use crate::model::version::{CudaVersion, GccVersion, GlibcVersion, PythonVersion};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Ubuntu,
    Debian,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(ascii_case_insensitive)]
pub enum Arch {
    #[default]
    #[strum(to_string = "amd64", serialize = "x86_64", serialize = "x86-64")]
    Amd64,
    #[strum(to_string = "arm64", serialize = "aarch64", serialize = "sbsa")]
    Arm64,
}

impl Arch {
    pub fn of_this_machine() -> Option<Self> {
        std::env::consts::ARCH.parse().ok()
    }

    /// As the kernel and wheel tags write it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// NVIDIA's `arm64` folders are for Jetson; servers use `sbsa`.
    pub fn nvidia(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "sbsa",
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Distro {
    #[serde(rename = "distro")]
    pub family: Family,
    pub release: String,
    pub codename: String,
    pub gcc_default: GccVersion,
    #[serde(deserialize_with = "words")]
    pub gcc_available: Vec<GccVersion>,
    pub python_default: PythonVersion,
    pub glibc: GlibcVersion,
    /// The N of its `libxml2.so.N`.
    pub libxml2_abi: u32,
    pub nvidia_repo: String,
    pub key_file: String,
    pub key_fingerprint: String,
    pub cuda_min: CudaVersion,
    #[serde(deserialize_with = "open")]
    pub cuda_max: Option<CudaVersion>,
    #[serde(rename = "distro_nvidia_cuda_toolkit", deserialize_with = "open")]
    pub own_cuda: Option<CudaVersion>,
    /// Whether what `gcc_available` and `cuda_min` leave out is known to be absent.
    #[serde(deserialize_with = "yes")]
    pub lists_complete: bool,
}

impl Distro {
    pub fn all() -> &'static [Self] {
        static ROWS: LazyLock<Vec<Distro>> = LazyLock::new(|| load(include_str!("tables/distros.csv")));
        &ROWS
    }

    /// Reads `ubuntu 24.04`, `ubuntu:24.04`, `Ubuntu 24.04.1 LTS`, `noble` and the like.
    pub fn find(text: &str) -> Option<&'static Self> {
        let lower = text.to_lowercase().replace("ubuntu", "ubuntu ").replace("debian", "debian ");
        let filler = ["", "lts", "gnu", "linux", "slim", "fossa", "jellyfish", "numbat", "raccoon"];
        let words: Vec<_> =
            lower.split([' ', ':', '-', '_', '/', '(', ')']).filter(|word| !filler.contains(word)).collect();
        Self::all().iter().find(|distro| {
            let names_release = |word: &str| {
                word == distro.codename
                    || word == distro.release.replace('.', "")
                    || format!("{word}.").starts_with(&format!("{}.", distro.release))
            };
            words.iter().any(|word| names_release(word))
                && words.iter().all(|word| names_release(word) || word.eq_ignore_ascii_case(&distro.family.to_string()))
        })
    }

    /// The release that an `os-release` file describes.
    pub fn of_os_release(text: &str) -> Option<&'static Self> {
        let field = |key| {
            text.lines().find_map(|line| line.strip_prefix(key)).map(|value| value.trim().trim_matches(['"', '\'']))
        };
        Self::find(&format!("{} {}", field("ID=")?, field("VERSION_ID=")?))
    }

    /// Whether NVIDIA's repository for this release is known to have that CUDA.
    pub fn has_packages_of(&self, cuda: &CudaVersion) -> bool {
        !cuda.is_below(&self.cuda_min) && self.cuda_max.as_ref().is_none_or(|last| !last.is_below(cuda))
    }

    /// As a recipe writes it.
    pub fn id(&self) -> String {
        self.to_string().to_lowercase()
    }

    pub fn official_image(&self) -> String {
        match self.family {
            Family::Ubuntu => format!("ubuntu:{}", self.release),
            Family::Debian => format!("debian:{}-slim", self.release),
        }
    }

    /// This release's folder in NVIDIA's repositories.
    pub fn nvidia_folder(&self, arch: Arch) -> String {
        format!("{}/{}", self.nvidia_repo, arch.nvidia())
    }
}

impl fmt::Display for Distro {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.family, self.release)
    }
}
