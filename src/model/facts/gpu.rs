//! Describes GPU models, and finds them by the names that users call them.

use std::fmt;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Sm, load, optional};
use crate::model::version::{CudaVersion, DriverVersion};

/// A GPU model from `gpus.csv`, or a stand-in for any GPU of one compute capability.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Gpu {
    pub name: String,
    #[serde(rename = "compute_capability")]
    pub sm: Sm,
    /// The name of the GPU generation, such as `Hopper`. It is empty for a stand-in.
    pub architecture: String,
    /// The first CUDA toolkit that compiles for this GPU.
    #[serde(deserialize_with = "optional")]
    pub first_cuda: Option<CudaVersion>,
    /// The last CUDA toolkit that compiles for this GPU, or `None` if no end is known.
    #[serde(deserialize_with = "optional")]
    pub last_cuda: Option<CudaVersion>,
    #[serde(deserialize_with = "optional")]
    pub last_driver_branch: Option<DriverVersion>,
    /// The names of products that contain this GPU, separated by ` | `.
    pub other_names: String,
}

/// Whether a GPU runs the CUDA builds for servers and PCs, which cudabox installs. Older Jetson
/// boards run only the separate builds in JetPack, their own SDK.
#[derive(Clone, Debug, PartialEq)]
pub enum ServerCuda {
    Always,
    /// The GPU runs the server builds from this CUDA release on, if the board has this JetPack
    /// version.
    Since {
        cuda: CudaVersion,
        jetpack: &'static str,
    },
    Never,
}

/// Whether a GPU can use `cuda-compat` in place of a newer driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardCompatibility {
    Allowed,
    Refused,
    Unknown,
}

impl Gpu {
    pub fn all() -> &'static [Self] {
        static ROWS: LazyLock<Vec<Gpu>> = LazyLock::new(|| load(include_str!("tables/gpus.csv")));
        &ROWS
    }

    /// Returns a stand-in for any GPU with this compute capability.
    pub fn of_sm(sm: Sm) -> Self {
        let same_sm = Self::all().iter().filter(|gpu| gpu.sm == sm);
        Self {
            name: sm.to_string(),
            sm,
            architecture: String::new(),
            first_cuda: same_sm
                .clone()
                .map(|gpu| gpu.first_cuda.clone())
                .min()
                .flatten(),
            last_cuda: same_sm
                .clone()
                .map(|gpu| gpu.last_cuda.clone())
                .max()
                .flatten(),
            last_driver_branch: same_sm
                .map(|gpu| gpu.last_driver_branch.clone())
                .max()
                .flatten(),
            other_names: String::new(),
        }
    }

    /// Returns the GPUs that `name` may mean, best match first. A full name gives exactly one.
    pub fn matching(name: &str) -> Vec<&'static Self> {
        static WORDS: LazyLock<Vec<Vec<String>>> =
            LazyLock::new(|| Gpu::all().iter().map(|gpu| words(&gpu.name)).collect());
        let query = words(name);
        let gpus = || Self::all().iter().zip(WORDS.iter());
        if let Some((gpu, _)) = gpus().find(|(_, name_words)| **name_words == query) {
            return vec![gpu];
        }
        if let Some(gpu) = Self::all()
            .iter()
            .find(|gpu| gpu.product_names().any(|product| words(product) == query))
        {
            return vec![gpu];
        }
        let mut matches: Vec<_> = gpus()
            .filter(|(_, name_words)| {
                !query.is_empty() && query.iter().all(|word| name_words.contains(word))
            })
            .collect();
        matches.sort_by_key(|(_, name_words)| name_words.len());
        matches.into_iter().map(|(gpu, _)| gpu).collect()
    }

    fn product_names(&self) -> impl Iterator<Item = &str> {
        self.other_names.split_terminator(" | ")
    }

    /// Returns whether every word of `text` occurs in the GPU's names.
    pub fn has_in_name(&self, text: &str) -> bool {
        let name_words = words(&format!("{} {}", self.name, self.other_names));
        let query = words(text);
        if query.is_empty() {
            return self.name.to_lowercase().contains(&text.to_lowercase());
        }
        query.iter().all(|word| name_words.contains(word))
    }

    pub fn short_name(&self) -> &str {
        self.name.trim_start_matches("NVIDIA ")
    }

    /// Returns whether the GPU is sold only on boards with an Arm processor.
    pub fn needs_arm(&self) -> bool {
        ["GH200", "GB10", "GB200", "GB300", "Jetson"]
            .iter()
            .any(|family| self.short_name().starts_with(family))
    }

    /// Returns whether the GPU runs the server builds of CUDA.
    pub fn server_cuda(&self) -> ServerCuda {
        match self.sm {
            // These are Jetson boards: 5.3 is Nano and TX1, 6.2 is TX2, 7.2 is Xavier, 8.7 is Orin.
            Sm(53 | 62 | 72) => ServerCuda::Never,
            Sm(87) => ServerCuda::Since {
                cuda: CudaVersion::new(&[13, 2]),
                jetpack: "7.2",
            },
            _ => ServerCuda::Always,
        }
    }

    pub fn forward_compatibility(&self) -> ForwardCompatibility {
        let name = self.short_name();
        let is_followed_by_number = |family: &&str| {
            name.strip_prefix(family)
                .is_some_and(|rest| rest.starts_with(char::is_numeric))
        };
        // NVIDIA supports `cuda-compat` on data-center GPUs, such as the A100, and not on consumer
        // ones.
        if name.starts_with("GeForce") || name.starts_with("TITAN") {
            ForwardCompatibility::Refused
        } else if name.starts_with("Tesla")
            || ["A", "L", "H", "B", "GH", "GB"]
                .iter()
                .any(is_followed_by_number)
        {
            ForwardCompatibility::Allowed
        } else {
            ForwardCompatibility::Unknown
        }
    }
}

/// Splits a name into its distinguishing words. `RTX4090`, `rtx 4090` and `GeForce RTX 4090` all
/// become `["rtx", "4090"]`.
fn words(name: &str) -> Vec<String> {
    // Upper case keeps the "ti" in "titan" from being split off.
    let mut spaced = name.to_lowercase().replace("titan", "TITAN");
    for word in ["rtx", "gtx", "ti", "super"] {
        spaced = spaced.replace(word, &format!(" {word} "));
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric());
    words
        .filter(|word| !["", "nvidia", "geforce", "tesla", "gpu"].contains(word))
        .map(str::to_owned)
        .collect()
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.architecture.is_empty() {
            write!(f, "an {} GPU", self.sm)
        } else {
            write!(f, "the {} ({})", self.short_name(), self.sm)
        }
    }
}

/// Identifies a GPU from the name and the compute capability that its driver reports. If the table
/// disagrees with the driver, the driver's capability wins.
pub fn identify_gpu(name: &str, sm: Option<Sm>) -> Option<Gpu> {
    match (Gpu::matching(name).as_slice(), sm) {
        ([only], _) if sm.is_none_or(|sm| sm == only.sm) => Some((*only).clone()),
        _ => sm.map(Gpu::of_sm),
    }
}
