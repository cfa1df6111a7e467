//! Cards, found by the names that people call them.

use std::fmt;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Sm, load, open};
use crate::model::version::{CudaVersion, DriverVersion};

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Gpu {
    pub name: String,
    #[serde(rename = "compute_capability")]
    pub sm: Sm,
    pub architecture: String,
    #[serde(deserialize_with = "open")]
    pub first_cuda: Option<CudaVersion>,
    #[serde(deserialize_with = "open")]
    pub last_cuda: Option<CudaVersion>,
    #[serde(deserialize_with = "open")]
    pub last_driver_branch: Option<DriverVersion>,
    /// The products that hold it, split by ` | `.
    pub other_names: String,
}

/// Which builds of CUDA a card runs. Jetson boards long had their own, in JetPack, and cudabox installs the servers'.
#[derive(Clone, Debug, PartialEq)]
pub enum ServerCuda {
    Always,
    /// From this release on, and on a board that has this JetPack.
    Since {
        cuda: CudaVersion,
        jetpack: &'static str,
    },
    Never,
}

/// Whether a card lets `cuda-compat` stand in for a newer driver.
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

    /// Any card of this capability.
    pub fn of_sm(sm: Sm) -> Self {
        let like = Self::all().iter().filter(|gpu| gpu.sm == sm);
        Self {
            name: sm.to_string(),
            sm,
            architecture: String::new(),
            first_cuda: like.clone().map(|gpu| gpu.first_cuda.clone()).min().flatten(),
            last_cuda: like.clone().map(|gpu| gpu.last_cuda.clone()).max().flatten(),
            last_driver_branch: like.map(|gpu| gpu.last_driver_branch.clone()).max().flatten(),
            other_names: String::new(),
        }
    }

    /// The cards that `name` may mean, best first: one if it is a full name.
    pub fn matching(name: &str) -> Vec<&'static Self> {
        static WORDS: LazyLock<Vec<Vec<String>>> =
            LazyLock::new(|| Gpu::all().iter().map(|gpu| words(&gpu.name)).collect());
        let wanted = words(name);
        let cards = || Self::all().iter().zip(WORDS.iter());
        if let Some((gpu, _)) = cards().find(|(_, own)| **own == wanted) {
            return vec![gpu];
        }
        if let Some(gpu) = Self::all().iter().find(|gpu| gpu.products().any(|product| words(product) == wanted)) {
            return vec![gpu];
        }
        let mut found: Vec<_> =
            cards().filter(|(_, own)| !wanted.is_empty() && wanted.iter().all(|word| own.contains(word))).collect();
        found.sort_by_key(|(_, own)| own.len());
        found.into_iter().map(|(gpu, _)| gpu).collect()
    }

    fn products(&self) -> impl Iterator<Item = &str> {
        self.other_names.split_terminator(" | ")
    }

    /// Whether every word of `text` is in its names.
    pub fn has_in_name(&self, text: &str) -> bool {
        let own = words(&format!("{} {}", self.name, self.other_names));
        let wanted = words(text);
        match wanted.is_empty() {
            true => self.name.to_lowercase().contains(&text.to_lowercase()),
            false => wanted.iter().all(|word| own.contains(word)),
        }
    }

    pub fn short_name(&self) -> &str {
        self.name.trim_start_matches("NVIDIA ")
    }

    /// Whether it comes only on a board with an Arm processor.
    pub fn needs_arm(&self) -> bool {
        ["GH200", "GB10", "GB200", "GB300", "Jetson"].iter().any(|family| self.short_name().starts_with(family))
    }

    /// Only Jetson boards have these capabilities: Nano and TX1, TX2, Xavier, and Orin.
    pub fn server_cuda(&self) -> ServerCuda {
        match self.sm {
            Sm(53 | 62 | 72) => ServerCuda::Never,
            Sm(87) => ServerCuda::Since { cuda: CudaVersion::new(&[13, 2]), jetpack: "7.2" },
            _ => ServerCuda::Always,
        }
    }

    pub fn forward_compatibility(&self) -> ForwardCompatibility {
        let name = self.short_name();
        let numbered = |family: &&str| name.strip_prefix(family).is_some_and(|rest| rest.starts_with(char::is_numeric));
        if name.starts_with("GeForce") || name.starts_with("TITAN") {
            ForwardCompatibility::Refused
        } else if name.starts_with("Tesla") || ["A", "L", "H", "B", "GH", "GB"].iter().any(numbered) {
            ForwardCompatibility::Allowed
        } else {
            ForwardCompatibility::Unknown
        }
    }
}

/// The telling words of a name: `RTX4090`, `rtx 4090` and `GeForce RTX 4090` give the same.
fn words(name: &str) -> Vec<String> {
    let spaced = ["rtx", "gtx", "ti", "super"]
        .iter()
        .fold(name.to_lowercase().replace("titan", "TITAN"), |name, word| name.replace(word, &format!(" {word} ")));
    let words = spaced.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| !["", "nvidia", "geforce", "tesla", "gpu"].contains(word)).map(str::to_owned).collect()
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.architecture.is_empty() {
            true => write!(f, "an {} card", self.sm),
            false => write!(f, "the {} ({})", self.short_name(), self.sm),
        }
    }
}

/// The driver knows the capability better than the tables do.
pub fn card(name: &str, sm: Option<Sm>) -> Option<Gpu> {
    match (Gpu::matching(name).as_slice(), sm) {
        ([only], _) if sm.is_none_or(|sm| sm == only.sm) => Some((*only).clone()),
        _ => sm.map(Gpu::of_sm),
    }
}
