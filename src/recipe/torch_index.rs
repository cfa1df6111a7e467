//! PyTorch's own index, which has a folder for each build, and the ways in which files name it.

use pep440_rs::{Version, VersionSpecifier};
use pep508_rs::Requirement;

use super::requirements;
use super::yaml::node::Node;
use crate::model::facts::{TORCH_FAMILY, overlap};
use crate::model::upstream::{ROLE_START, TORCH_INDEX, is_cuda_variant};
use crate::model::{RedactedUrl, Result, versions_of};

pub fn role_of(variant: &str) -> String {
    format!("{ROLE_START}{variant}")
}

/// The CUDA build that a requirement's version names, as `==0.0.27+cu118` does.
pub fn variant_in_version(requirement: &Requirement) -> Option<String> {
    let versions = versions_of(requirement);
    let mut labels = versions.iter().filter_map(|it| Some(it.version().local().first()?.to_string()));
    labels.find(|label| is_cuda_variant(label))
}

/// The role for a package outside torch's family that has to come from PyTorch's index, where `line` names that.
///
/// No other index has a version such as `0.0.27+cu118`, and the default one has xformers for one build of torch only.
pub fn role_beside_torch(requirement: &Requirement, line: &IndexLine) -> Option<String> {
    if TORCH_FAMILY.contains(&requirement.name.as_ref()) {
        return None;
    }
    if let Some(variant) = variant_in_version(requirement) {
        return Some(role_of(&variant));
    }
    let variant = line.variant.filter(|_| requirement.name.as_ref() == "xformers")?;
    // PyTorch's index lacks most older releases, which pip then takes from the default one.
    let published = VersionSpecifier::greater_than_equal_version(Version::new([0, 0, 23])).into();
    let is_too_old = line.is_extra && !overlap(&versions_of(requirement), &published);
    (!is_too_old).then(|| role_of(variant))
}

/// The folder that a URL names, if it is PyTorch's: `cu128`, `cpu`, `nightly/cu128`, or empty for every build.
pub fn folder_of(url: &str) -> Option<&str> {
    let rest = url.strip_prefix(TORCH_INDEX).filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
    Some(rest.trim_end_matches("torch_stable.html").trim_matches('/'))
}

/// The version of a wheel in one of the CUDA folders, with its build: `2.3.1+cu118`.
pub fn version_of_wheel(address: &RedactedUrl) -> Option<Version> {
    let url = address.to_string();
    let variant = folder_of(&url)?.split_once('/').map(|(folder, _)| folder).filter(|it| is_cuda_variant(it))?;
    let file = address.file_name();
    let release = file.strip_suffix(".whl")?.split('-').nth(1)?.split(['+', '%']).next()?;
    format!("{release}+{variant}").parse().ok()
}

/// A line of `pip` that names PyTorch's index.
#[derive(Clone, Copy, Default)]
pub struct IndexLine<'a> {
    /// Absent for the page that lists every build, where each requirement names its own.
    pub variant: Option<&'a str>,
    /// Whether pip would also look on the default index.
    pub is_extra: bool,
}

pub const INDEX_OPTIONS: [&str; 5] = ["--index-url", "-i", "--extra-index-url", "--find-links", "-f"];

/// Reads an item that names an index. Any but PyTorch's is refused, since addresses belong to the machine.
pub fn index_line(item: &Node) -> Result<Option<IndexLine<'_>>> {
    let Some((option, url)) = item.text().ok().and_then(|line| requirements::option(line, &INDEX_OPTIONS)) else {
        return Ok(None);
    };
    let is_extra = !["--index-url", "-i"].contains(&option);
    match folder_of(url) {
        Some("") => Ok(Some(IndexLine { variant: None, is_extra })),
        Some(variant) if is_cuda_variant(variant) => Ok(Some(IndexLine { variant: Some(variant), is_extra })),
        Some(other) => Err(item.error(
            format!("PyTorch's index has no released CUDA build under `{other}`"),
            "name a folder such as `cu128`, or remove this line to have a build chosen",
        )),
        None if is_extra => Err(item.error(
            "of further indexes, only PyTorch's may be named by its address",
            "remove this line, write each of its packages as `{name: NAME, index: company}`, and set CUDABOX_INDEX_COMPANY",
        )),
        None => Err(item.error(
            "the default index is a setting of each machine",
            "remove this line, and if it is not PyPI, set CUDABOX_PYTHON_INDEX",
        )),
    }
}
