//! Recognises PyTorch's package index in URLs and requirements files.
//!
//! The index has one folder for each CUDA build of torch. A build's label, such as `cu128` for CUDA
//! 12.8, is called its variant. The default index is PyPI or the mirror that replaces PyPI.

use pep440_rs::{Version, VersionSpecifier};
use pep508_rs::Requirement;

use super::requirements;
use super::yaml::node::Node;
use crate::model::facts::{TORCH_FAMILY, specifiers_overlap};
use crate::model::upstream::{TORCH_INDEX, TORCH_ROLE_PREFIX, is_cuda_variant};
use crate::model::{RedactedUrl, Result, versions_of};

/// Returns the index name for a CUDA build, such as `pytorch-cu128`.
pub fn index_name_for(variant: &str) -> String {
    format!("{TORCH_ROLE_PREFIX}{variant}")
}

/// Returns the CUDA build in a requirement's version, such as `cu118` for `==0.0.27+cu118`.
pub fn variant_in_version(requirement: &Requirement) -> Option<String> {
    let versions = versions_of(requirement);
    let mut labels = versions
        .iter()
        .filter_map(|specifier| Some(specifier.version().local().first()?.to_string()));
    labels.find(|label| is_cuda_variant(label))
}

/// Returns an index name, such as `pytorch-cu118`, if the package must come from PyTorch's index.
/// Returns `None` for torch, torchvision and torchaudio, whose index follows from torch's variant.
///
/// Two kinds of package qualify. The first has a version such as `0.0.27+cu118`, which no other
/// index has. The second is xformers, which the default index has for only one build of torch.
/// xformers comes from the folder for the variant in `option`.
pub fn torch_index_for(requirement: &Requirement, option: &TorchIndexOption) -> Option<String> {
    if TORCH_FAMILY.contains(&requirement.name.as_ref()) {
        return None;
    }
    if let Some(variant) = variant_in_version(requirement) {
        return Some(index_name_for(&variant));
    }
    if requirement.name.as_ref() != "xformers" {
        return None;
    }
    let variant = option.variant?;
    // PyTorch's index lacks most older releases, which pip then takes from the default index.
    let versions_on_torch_index =
        VersionSpecifier::greater_than_equal_version(Version::new([0, 0, 23])).into();
    let is_too_old = option.also_searches_default_index
        && !specifiers_overlap(&versions_of(requirement), &versions_on_torch_index);
    if is_too_old {
        return None;
    }
    Some(index_name_for(variant))
}

/// Returns the folder in a URL of PyTorch's index, such as `cu128`, `cpu` or `nightly/cu128`.
/// Returns `""` for the page that lists every build, and `None` for any other site.
pub fn folder_of(url: &str) -> Option<&str> {
    let rest = url
        .strip_prefix(TORCH_INDEX)
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
    Some(rest.trim_end_matches("torch_stable.html").trim_matches('/'))
}

/// Returns the version, such as `2.3.1+cu118`, of a wheel in one of the index's CUDA folders.
pub fn version_of_wheel(wheel_url: &RedactedUrl) -> Option<Version> {
    let url = wheel_url.to_string();
    let variant = folder_of(&url)?
        .split_once('/')
        .map(|(folder, _)| folder)
        .filter(|folder| is_cuda_variant(folder))?;
    let file_name = wheel_url.file_name();
    // In `torch-2.3.1%2Bcu118-….whl`, the release is `2.3.1`. `%2B` is an encoded `+`.
    let release = file_name
        .strip_suffix(".whl")?
        .split('-')
        .nth(1)?
        .split(['+', '%'])
        .next()?;
    format!("{release}+{variant}").parse().ok()
}

/// A pip option, such as `--index-url`, that names PyTorch's index.
#[derive(Clone, Copy, Default)]
pub struct TorchIndexOption<'a> {
    /// The CUDA build, such as `cu128`. It is `None` for the page that lists every build.
    pub variant: Option<&'a str>,
    /// Whether pip would also look on the default index.
    pub also_searches_default_index: bool,
}

/// The pip options that name an index.
pub const INDEX_OPTIONS: [&str; 5] = [
    "--index-url",
    "-i",
    "--extra-index-url",
    "--find-links",
    "-f",
];

/// Parses an item of a recipe's `pip` list if the item is an index option. Only PyTorch's index is
/// accepted. The URLs of other indexes are set in environment variables, not in a recipe.
pub fn parse_index_option(item: &Node) -> Result<Option<TorchIndexOption<'_>>> {
    let Some((option, url)) = item
        .text()
        .ok()
        .and_then(|line| requirements::leading_option(line, &INDEX_OPTIONS))
    else {
        return Ok(None);
    };
    let is_extra_index = !["--index-url", "-i"].contains(&option);
    match folder_of(url) {
        Some("") => Ok(Some(TorchIndexOption {
            variant: None,
            also_searches_default_index: is_extra_index,
        })),
        Some(variant) if is_cuda_variant(variant) => Ok(Some(TorchIndexOption {
            variant: Some(variant),
            also_searches_default_index: is_extra_index,
        })),
        Some(other) => Err(item.error(
            format!("PyTorch's index has no released CUDA build under `{other}`"),
            "name a folder such as `cu128`, or remove this line to have a build chosen",
        )),
        None if is_extra_index => Err(item.error(
            "the only extra index that a recipe may name by its URL is PyTorch's",
            "remove this line, write each of its packages as `{name: NAME, index: company}`, \
             and set CUDABOX_INDEX_COMPANY",
        )),
        None => Err(item.error(
            "the default index is a setting of the machine, and cannot be set in a recipe",
            "remove this line, and if it is not PyPI, set CUDABOX_PYTHON_INDEX",
        )),
    }
}
