//! The one rule that tells a file from an image, for every argument that may be either.

use std::path::Path;

use crate::model::ImageRef;

pub const RECIPE_ENDINGS: &[&str] = &["yaml", "yml"];
pub const LOCK_ENDINGS: &[&str] = &["lock"];
const TEXT_ENDINGS: &[&str] = &["txt", "text", "log", "out", "err", "md", "json"];

/// A name with a file's ending and no tag is a missing file, not an image to look for in a registry.
pub fn names_a_file(word: &Path) -> bool {
    let has_tag = word.file_name().is_some_and(|name| name.to_string_lossy().contains(':'));
    word == Path::new("-")
        // An image is often named after a folder.
        || word.metadata().is_ok_and(|found| !found.is_dir())
        || (!has_tag && has_ending(word, &[RECIPE_ENDINGS, LOCK_ENDINGS, TEXT_ENDINGS].concat()))
}

pub fn image_named(word: &Path) -> Option<ImageRef> {
    word.to_str().filter(|_| !names_a_file(word))?.parse().ok()
}

/// Every ending counts, so that a copy such as `a.yaml.lock.old` stays a lock.
pub fn has_ending(word: &Path, endings: &[&str]) -> bool {
    let name = word.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split('.').skip(1).any(|ending| endings.contains(&ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tests run in the package's folder.
    #[test]
    fn a_word_is_a_file_or_an_image() {
        for file in ["-", "LICENSE", "Cargo.toml", "absent.txt", "absent.YML", "absent.yaml.lock.old"] {
            assert!(names_a_file(Path::new(file)) && image_named(Path::new(file)).is_none(), "{file}");
        }
        for image in ["debian", "src", "my.app", "ghcr.io/a/b", "cuda:12.9", "absent.txt:latest", "logs.md/app"] {
            assert!(image_named(Path::new(image)).is_some(), "{image}");
        }
    }
}
