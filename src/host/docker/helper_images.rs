//! The names of the images that cudabox builds for its own use.

use crate::model::ImageRef;

/// The repositories of the images that cudabox makes for its own use.
const HELPERS: [&str; 7] = [
    "cudabox-base",
    "cudabox-bisect",
    "cudabox-compiler",
    "cudabox-override",
    "cudabox-packages",
    "cudabox-sent",
    "cudabox-stage",
];

pub fn is_helper(name: &ImageRef) -> bool {
    HELPERS.contains(&name.repository())
}

pub fn helper_tag(repository: &str, name: &str) -> ImageRef {
    const LONGEST_TAG: usize = 128;
    let name = name.replace(['/', ':'], "_");
    let name = name[name.len().saturating_sub(LONGEST_TAG)..].trim_start_matches(['.', '-']);
    ImageRef::known(format!("{repository}:{name}"))
}
