//! Reads what a prebuilt wheel was compiled for from its local version and from its URL's folders.
//!
//! Wheel tags have no place for CUDA or torch, so each project has its own spelling:
//!
//! | Project | Spelling |
//! | --- | --- |
//! | flash-attn, mamba-ssm, causal-conv1d | `+cu12torch2.8cxx11abiTRUE` |
//! | PyG, gsplat | `+pt24cu124` |
//! | NATTEN | `+torch2100cu128` |
//! | Astral's indexes | `+cu.12.8.torch.2.9` |
//! | mmcv | `/cu118/torch2.1.0/` |

use crate::model::facts::Framework;
use crate::model::pattern;
use crate::model::version::{CudaVersion, leading_numbers};

/// What a wheel says about its build. `None` means that it does not say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BuildLabel {
    /// The major version, with the minor version if that is stated.
    pub cuda: Option<CudaVersion>,
    /// The major and minor version of torch. Its patch releases share an ABI.
    pub torch: Option<[u64; 2]>,
    pub cxx11_abi: Option<bool>,
}

/// The words of a label, before their numbers are interpreted.
#[derive(Default)]
struct LabelWords<'a> {
    /// The CUDA version's digits, or the name of another kind of device, such as `cpu`.
    device: Option<&'a str>,
    /// The word for torch, and its version's digits.
    torch: Option<(&'a str, &'a str)>,
    abi: Option<&'a str>,
}

impl BuildLabel {
    /// Reads a local version in lower case. `folders` fill in what it leaves out, nearest first.
    ///
    /// Returns `None` if the wheel is not for CUDA, or if any part of its label is unknown or
    /// ambiguous, because that part could be the one that does not fit.
    pub fn parse(local_version: &str, folders: &[&str]) -> Option<Self> {
        let (mut words, has_other_text) = LabelWords::of(local_version)?;
        if has_other_text {
            return None;
        }
        for folder in folders {
            // Most folders are not about the build, and one may list several builds.
            if let Some((outer, _)) = LabelWords::of(folder) {
                words.device = words.device.or(outer.device);
                words.torch = words.torch.or(outer.torch);
                words.abi = words.abi.or(outer.abi);
            } else if words.device.is_none() || words.torch.is_none() {
                return None;
            }
        }

        let cuda = match words.device {
            Some(digits) => Some(cuda_version(digits)?),
            None => None,
        };
        let torch = match words.torch {
            Some((word, digits)) => Some(torch_series(word, digits, cuda.as_ref())?),
            None => None,
        };
        Some(Self {
            cuda,
            torch,
            cxx11_abi: words.abi.map(|value| value == "true"),
        })
    }
}

impl<'a> LabelWords<'a> {
    /// Returns the known words of `text`, and whether it has any other letters or digits. Returns
    /// `None` if it gives two values for one thing.
    fn of(text: &'a str) -> Option<(Self, bool)> {
        fn is_consistent<T: PartialEq + Copy>(slot: &mut Option<T>, value: T) -> bool {
            *slot.get_or_insert(value) == value
        }
        let word = pattern!(
            r"\A((cuda|cu|pytorch|torch|pyt|pt)[._-]?(\d+(?:\.\d+)*))",
            r"\A((cxx11abi|abi)[._-]?(true|false))",
            r"\A((cpu|xpu|rocm)([.\d]*))",
            r"\A((git)([0-9a-f]{7,40}))",
        );
        let mut words = Self::default();
        let mut has_other_text = false;
        let mut rest = text;
        loop {
            rest = rest.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
            if rest.is_empty() {
                return Some((words, has_other_text));
            }
            let groups = word.groups(rest).next().unwrap_or_default();
            let [whole, name, value] = groups[..] else {
                has_other_text = true;
                rest = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric());
                continue;
            };
            let is_accepted = match name {
                "cuda" | "cu" => is_consistent(&mut words.device, value),
                "cpu" | "xpu" | "rocm" => is_consistent(&mut words.device, name),
                "cxx11abi" | "abi" => is_consistent(&mut words.abi, value),
                "git" => true,
                _ => is_consistent(&mut words.torch, (name, value)),
            };
            if !is_accepted {
                return None;
            }
            rest = &rest[whole.len()..];
        }
    }
}

/// Interprets `12`, `128` and `12.8`.
pub fn cuda_version(digits: &str) -> Option<CudaVersion> {
    match leading_numbers(digits)[..] {
        [major @ 10..=19] => Some(CudaVersion::new(&[major])),
        [joined @ 80..=199] => Some(CudaVersion::new(&[joined / 10, joined % 10])),
        [major @ 8..=19, minor @ 0..=99, ..] => Some(CudaVersion::new(&[major, minor])),
        _ => None,
    }
}

/// Interprets the digits that follow `word`, with or without dots.
fn torch_series(word: &str, digits: &str, cuda: Option<&CudaVersion>) -> Option<[u64; 2]> {
    let numbers = Vec::from_iter(leading_numbers(digits).into_iter().map(u64::from));
    match numbers[..] {
        [major, minor, ..] => Some([major, minor]),
        [joined @ 10..=99] => Some([joined / 10, joined % 10]),
        // PyG never writes a patch number, so its `pt210` is 2.10.
        [joined @ 100..=999] if word == "pt" => Some([joined / 100, joined % 100]),
        [joined @ 100..=999] => {
            // NATTEN's `torch210` is 2.1.0, and that of others is 2.10. Only one of them was
            // released for any one CUDA version.
            let readings = [joined / 10 % 10, joined % 100].map(|minor| [joined / 100, minor]);
            let was_released = |series: &[u64; 2]| {
                Framework::Torch.builds().iter().any(|build| {
                    build.series() == *series
                        && cuda.is_none_or(|cuda| cuda.is_prefix_of(&build.cuda))
                })
            };
            match Vec::from_iter(readings.into_iter().filter(was_released))[..] {
                [only] => Some(only),
                // Both readings of `torch200` are 2.0.
                [first, second] if first == second => Some(first),
                _ => None,
            }
        }
        [joined @ 1000..=9999] => Some([joined / 1000, joined / 10 % 100]),
        _ => None,
    }
}
