//! Computes the keys under which results are cached.

use std::fmt;

use serde::Serialize;

use super::Sha256;
use crate::model::serde_as_text;

/// The version of the key encoding, which [`CacheKey::new`] hashes into every key. Raise it if the
/// encoding changes.
const ENCODING_VERSION: u32 = 1;

/// A hash of everything that a cached result depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheKey(Sha256);

serde_as_text!(CacheKey);

impl CacheKey {
    /// Hashes `inputs` as JSON. `kind` is a label for the type of result, such as `layer`, so that
    /// different work on equal inputs gets different keys.
    ///
    /// Pass a path as `path.as_os_str()`: a `Path` that is not UTF-8 cannot be serialized.
    pub fn new(kind: &str, inputs: impl Serialize) -> Self {
        let json = serde_json::to_vec(&(ENCODING_VERSION, kind, inputs))
            .expect("the inputs of a key serialize as JSON");
        Self(Sha256::of(json))
    }

    /// Hashes `text` alone, without a version or a kind. Existing caches contain records under such
    /// keys, so a caller must not change the wording of its text.
    pub fn of_text(text: impl AsRef<str>) -> Self {
        Self(Sha256::of(text.as_ref()))
    }

    /// Returns the first 16 hexadecimal digits, for use in an image tag.
    pub fn short(&self) -> String {
        self.0.short()
    }
}

/// A file's own hash is the key for work on that file.
impl From<Sha256> for CacheKey {
    fn from(hash: Sha256) -> Self {
        Self(hash)
    }
}

impl std::str::FromStr for CacheKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

impl fmt::Display for CacheKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_hash_of_its_version_kind_and_inputs() {
        let expected = Sha256::of(r#"[1,"layer",["a",[1,2],null]]"#);
        assert_eq!(
            CacheKey::new("layer", ("a", [1, 2], None::<u8>)),
            expected.into()
        );
    }

    #[test]
    fn moving_text_between_inputs_changes_the_key() {
        assert_ne!(
            CacheKey::new("layer", ("a b", "c")),
            CacheKey::new("layer", ("a", "b c"))
        );
    }
}
