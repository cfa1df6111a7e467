//! Parses the value of `--gpus`.

use std::str::FromStr;

use serde::Serialize;

/// A choice of GPUs, in the syntax of Docker's `--gpus`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum GpuSelection {
    All,
    /// A number of GPUs. `none` is parsed as zero.
    Count(u16),
    /// The indexes or UUIDs of GPUs.
    Chosen(Vec<String>),
}

impl GpuSelection {
    /// Returns the GPUs as NVIDIA's container toolkit names them.
    pub(super) fn names(&self) -> Vec<String> {
        match self {
            Self::All => vec!["all".into()],
            Self::Count(count) => (0..*count).map(|index| index.to_string()).collect(),
            Self::Chosen(ids) => ids.clone(),
        }
    }
}

impl FromStr for GpuSelection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Docker needs the inner quotes of '"device=0,1"', so users type them here too.
        let bare = text.trim().trim_matches(['"', '\'']);
        let (key, value) = bare.split_once('=').unwrap_or(("count", bare));
        let ids: Vec<_> = value.split(',').map(|id| id.trim().to_owned()).collect();
        let is_id = |id: &String| {
            !id.is_empty()
                && id
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-:/".contains(c))
        };
        match (key.to_lowercase().as_str(), value.to_lowercase().as_str()) {
            ("count" | "device", "all") => Some(Self::All),
            ("count", "none") => Some(Self::Count(0)),
            ("count", number) => number.parse().ok().map(Self::Count),
            ("device", _) => ids.iter().all(is_id).then_some(Self::Chosen(ids)),
            _ => None,
        }
        .ok_or_else(|| "write `all`, `none`, a number of GPUs, or `device=0,1`".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_gpu_selection_is_parsed() {
        let chosen =
            |ids: &[&str]| GpuSelection::Chosen(ids.iter().map(|id| id.to_string()).collect());
        for (text, expected) in [
            ("all", GpuSelection::All),
            ("ALL", GpuSelection::All),
            ("device=all", GpuSelection::All),
            ("none", GpuSelection::Count(0)),
            ("2", GpuSelection::Count(2)),
            ("count=2", GpuSelection::Count(2)),
            ("device=0,1", chosen(&["0", "1"])),
            ("\"device=0, 1\"", chosen(&["0", "1"])),
            ("device=GPU-3a23c669", chosen(&["GPU-3a23c669"])),
        ] {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for text in [
            "",
            "0,1",
            "-1",
            "device=",
            "device=0,,1",
            "device=0,capabilities=video",
            "driver=amd",
        ] {
            assert!(text.parse::<GpuSelection>().is_err(), "{text}");
        }
    }
}
