//! Compute capabilities, and which compiled code runs on which.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

/// A compute capability: 8.6 is `Sm(86)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct Sm(pub u16);

impl Sm {
    pub fn dotted(self) -> String {
        format!("{}.{}", self.0 / 10, self.0 % 10)
    }

    /// A cubin runs on its own major, from its minor up.
    pub fn cubin_runs_on(self, card: Sm) -> bool {
        self.0 / 10 == card.0 / 10 && self <= card
    }
}

impl FromStr for Sm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let bare = ["sm_", "sm", "compute_"].iter().find_map(|prefix| lower.strip_prefix(prefix)).unwrap_or(&lower);
        let digits = match bare.split_once('.') {
            Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}"),
            _ => bare.to_owned(),
        };
        match digits.parse() {
            Ok(number @ 10..1000) if !digits.starts_with('+') => Ok(Self(number)),
            _ => Err(format!("`{text}` is not a compute capability such as 8.9 or sm_89")),
        }
    }
}

impl fmt::Display for Sm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

/// One entry of `archs`, such as `9.0a` or `10.0+PTX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CodeArch {
    pub sm: Sm,
    /// `a` binds the code to this capability and `f` to its family.
    pub suffix: Option<char>,
    pub ptx: bool,
}

impl CodeArch {
    pub fn runs_on(self, card: Sm) -> bool {
        match self.suffix {
            Some('a') => self.sm == card,
            Some(_) => self.sm.cubin_runs_on(card),
            None => self.sm.cubin_runs_on(card) || (self.ptx && self.sm <= card),
        }
    }

    /// As CMake writes it.
    pub fn for_cmake(self) -> String {
        format!("{}{}", self.sm.0, String::from_iter(self.suffix))
    }
}

impl FromStr for CodeArch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let bare = lower.strip_suffix("+ptx").unwrap_or(&lower);
        let number = bare.strip_suffix(['a', 'f']).unwrap_or(bare);
        let sm = number.parse().map_err(|_| format!("`{text}` is not an architecture such as 8.9 or 10.0+PTX"))?;
        Ok(Self { sm, suffix: bare[number.len()..].chars().next(), ptx: bare.len() < lower.len() })
    }
}

/// As torch writes it.
impl fmt::Display for CodeArch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}{}", self.sm.dotted(), String::from_iter(self.suffix), if self.ptx { "+PTX" } else { "" })
    }
}

/// The kernels in a binary. No cubins means that they are unknown.
#[derive(Clone, Debug)]
pub struct CompiledCode {
    pub cubins: Vec<Sm>,
    pub ptx: Option<Sm>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Cubin,
    /// The driver must compile the PTX, and so must know the toolkit that wrote it.
    Ptx,
    CardTooOld,
    CardTooNew,
    Unknown,
}

impl CompiledCode {
    pub fn support(&self, card: Sm) -> Support {
        if self.cubins.is_empty() {
            Support::Unknown
        } else if self.cubins.iter().any(|cubin| cubin.cubin_runs_on(card)) {
            Support::Cubin
        } else if self.ptx.is_some_and(|ptx| ptx <= card) {
            Support::Ptx
        } else if self.cubins.iter().all(|cubin| *cubin > card) {
            Support::CardTooOld
        } else {
            Support::CardTooNew
        }
    }
}
