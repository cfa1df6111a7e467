//! Defines dotted version numbers. Each product has its own type, so that they cannot be mixed up.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use crate::model::serde_as_text;

/// Marks the product that a [`Version`] belongs to.
pub trait VersionKind: Clone + Ord {
    const NAME: &str;
    const EXAMPLE: &str;
    const MAX_PARTS: usize;
}

/// Defines a marker type and a version alias for each product, from its name, an example version
/// and the most parts that its versions have.
macro_rules! kinds {
    ($($alias:ident = $kind:ident($name:literal, $example:literal, $parts:literal);)*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $kind {}
        impl VersionKind for $kind {
            const NAME: &str = $name;
            const EXAMPLE: &str = $example;
            const MAX_PARTS: usize = $parts;
        }
        pub type $alias = Version<$kind>;
    )*};
}

kinds! {
    CudaVersion = CudaKind("CUDA", "12.9", 3);
    CudnnVersion = CudnnKind("cuDNN", "9.14", 4);
    NcclVersion = NcclKind("NCCL", "2.28", 3);
    TensorrtVersion = TensorrtKind("TensorRT", "10.13", 4);
    DriverVersion = DriverKind("driver", "535.183.01", 3);
    PythonVersion = PythonKind("Python", "3.12", 3);
    GlibcVersion = GlibcKind("glibc", "2.39", 2);
    GccVersion = GccKind("gcc", "12", 1);
}

/// The limit for each part of a version. No release exceeds the limit, and arithmetic on a part
/// this small cannot overflow.
const MAX_PART: u32 = 99_999;

/// A full version or a prefix of one. For example, `12.9` is a prefix of `12.9.1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version<K: VersionKind> {
    /// The parts, stored inline because compatibility checks copy and compare thousands of
    /// versions.
    numbers: [u32; 4],
    /// How many entries of `numbers` are in use.
    part_count: usize,
    /// The number of leading zeros in each part, as in the driver version `535.183.01`.
    leading_zeros: [u8; 4],
    kind: PhantomData<K>,
}

serde_as_text!(Version<K: VersionKind>);

impl<K: VersionKind> Version<K> {
    /// Creates a version from the first four of `parts`.
    pub fn new(parts: &[u32]) -> Self {
        let part_count = parts.len().min(4);
        let mut numbers = [0; 4];
        numbers[..part_count].copy_from_slice(&parts[..part_count]);
        Self {
            numbers,
            part_count,
            leading_zeros: [0; 4],
            kind: PhantomData,
        }
    }

    /// Parses the version that `text` starts with, as in the package version `12.9.1-1`.
    pub fn parse_prefix(text: &str) -> Option<Self> {
        let parts = Vec::from_iter(
            leading_numbers(text)
                .into_iter()
                .take_while(|part| *part <= MAX_PART),
        );
        parts
            .first()
            .is_some_and(|major| *major > 0)
            .then(|| Self::new(&parts).truncated(K::MAX_PARTS))
    }

    pub fn parts(&self) -> &[u32] {
        &self.numbers[..self.part_count]
    }

    pub fn major(&self) -> u32 {
        self.numbers[0]
    }

    pub fn minor(&self) -> u32 {
        self.numbers[1]
    }

    /// Returns the version shortened to this many parts: 12.9.1 shortened to 2 is 12.9.
    pub fn truncated(&self, parts: usize) -> Self {
        Self::new(&self.numbers[..parts.min(self.part_count)])
    }

    /// Returns the major and minor version.
    pub fn series(&self) -> Self {
        self.truncated(2)
    }

    /// Returns whether `other` starts with this version, or equals it.
    pub fn is_prefix_of(&self, other: &Self) -> bool {
        other.parts().starts_with(self.parts())
    }

    /// Returns whether this version is older. Only the parts that both have are compared, so `580`
    /// is not below `580.65.06`.
    pub fn is_below(&self, other: &Self) -> bool {
        let mut index = 0;
        while index < self.part_count && index < other.part_count {
            if self.numbers[index] != other.numbers[index] {
                return self.numbers[index] < other.numbers[index];
            }
            index += 1;
        }
        false
    }
}

/// Returns the dotted numbers at the start of `text`.
pub fn leading_numbers(text: &str) -> Vec<u32> {
    let end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    text[..end]
        .split('.')
        .map_while(|part| part.parse().ok())
        .collect()
}

impl<K: VersionKind> FromStr for Version<K> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = leading_numbers(text);
        let is_all_numbers = text.bytes().all(|b| b.is_ascii_digit() || b == b'.')
            && parts.len() == text.split('.').count();
        if !is_all_numbers
            || parts.len() > K::MAX_PARTS
            || parts[0] == 0
            || parts.iter().any(|part| *part > MAX_PART)
        {
            return Err(format!(
                "`{text}` is not a {} version such as {}",
                K::NAME,
                K::EXAMPLE
            ));
        }
        let mut version = Self::new(&parts);
        for (leading_zeros, part) in version.leading_zeros.iter_mut().zip(text.split('.')) {
            *leading_zeros = (part.len() - part.trim_start_matches('0').len().max(1)).min(9) as u8;
        }
        Ok(version)
    }
}

impl<K: VersionKind> fmt::Display for Version<K> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for index in 0..self.part_count {
            let dot = if index == 0 { "" } else { "." };
            let leading_zeros = &"000000000"[..self.leading_zeros[index].into()];
            write!(f, "{dot}{leading_zeros}{}", self.numbers[index])?;
        }
        Ok(())
    }
}

/// The version that the user asks for, such as `12.9` or `latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VersionReq<K: VersionKind> {
    /// Any version, preferably the newest. It is written `latest` or `auto`.
    Newest,
    /// Any version that starts with this one.
    Prefix(Version<K>),
}

impl<K: VersionKind> VersionReq<K> {
    /// Returns whether `version` meets the request.
    pub fn matches(&self, version: &Version<K>) -> bool {
        self.version()
            .is_none_or(|prefix| prefix.is_prefix_of(version))
    }

    pub fn version(&self) -> Option<&Version<K>> {
        match self {
            Self::Newest => None,
            Self::Prefix(version) => Some(version),
        }
    }
}

impl<K: VersionKind> FromStr for VersionReq<K> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_lowercase();
        if ["latest", "auto"].contains(&lower.as_str()) {
            return Ok(Self::Newest);
        }
        // Accept `v12`, `12.x` and `12.*`.
        let bare = lower
            .trim_start_matches('v')
            .trim_end_matches(".x")
            .trim_end_matches(".*");
        // On failure, parse the original text so that the error quotes what the user wrote.
        let version: Version<K> = bare.parse().or_else(|_| text.parse())?;
        Ok(Self::Prefix(Version::new(version.parts())))
    }
}

impl<K: VersionKind> fmt::Display for VersionReq<K> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Newest => f.write_str("latest"),
            Self::Prefix(version) => version.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_compared_as_whole_numbers() {
        let python = |text: &str| text.parse::<PythonVersion>().unwrap();
        assert!(python("3.9") < python("3.10"));
        assert!(!python("3.1").is_prefix_of(&python("3.10")));
        assert!(python("3.10").is_prefix_of(&python("3.10.4")));
    }

    #[test]
    fn a_driver_branch_is_not_older_than_its_releases() {
        let driver = |text: &str| text.parse::<DriverVersion>().unwrap();
        assert!(!driver("580").is_below(&driver("580.65.06")));
        assert!(driver("580.64").is_below(&driver("580.65.06")));
        assert_eq!(driver("580.65.06").to_string(), "580.65.06");
        assert_eq!(driver("455.32.00").to_string(), "455.32.00");
    }

    #[test]
    fn malformed_versions_are_refused() {
        for text in [
            "",
            ".",
            "12.",
            "12..1",
            "12.9.1.1",
            "+12",
            "12,9",
            "99999999999",
            "494967295",
            "0.9",
            "12.9-1",
        ] {
            assert!(text.parse::<CudaVersion>().is_err(), "{text}");
        }
    }
}
