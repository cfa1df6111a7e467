//! Reads the `pylock.toml` file (PEP 751) in which uv, the Python resolver, lists the packages that
//! it chose.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use pep440_rs::Version;
use pep508_rs::PackageName;
use serde::Deserialize;

use super::uv::unreadable_output_error;
use super::{Distribution, PackageRelease};
use crate::model::{IoContext, RedactedUrl, Result};

#[derive(Deserialize)]
struct PyLock {
    #[serde(default)]
    packages: Vec<PyLockPackage>,
}

#[derive(Deserialize)]
pub struct PyLockPackage {
    pub name: PackageName,
    version: Option<Version>,
    #[serde(default)]
    wheels: Vec<PyLockFile>,
    sdist: Option<PyLockFile>,
}

#[derive(Deserialize)]
struct PyLockFile {
    url: Option<String>,
    size: Option<u64>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

pub fn read_packages(path: &Path) -> Result<Vec<PyLockPackage>> {
    let text = fs::read_to_string(path).io_context("read", path)?;
    let lock: PyLock =
        toml::from_str(&text).map_err(|error| unreadable_output_error(error.message()))?;
    Ok(lock.packages)
}

impl PyLockPackage {
    /// Converts the package, leaving out files that are not on an HTTP server.
    ///
    /// uv omits credentials from the URLs that it writes, so they are restored from `index_urls`.
    pub fn into_release(
        self,
        include_sdist: bool,
        index_urls: &[RedactedUrl],
    ) -> Result<PackageRelease> {
        let Self {
            name,
            version,
            wheels: mut listed_files,
            sdist,
        } = self;
        let version =
            version.ok_or_else(|| unreadable_output_error(&format!("{name} has no version")))?;
        if include_sdist {
            listed_files.extend(sdist);
        }
        let to_distribution = |file: PyLockFile| {
            Some(Distribution {
                name: name.clone(),
                version: version.clone(),
                address: index_urls
                    .iter()
                    .fold(file.url?.parse().ok()?, RedactedUrl::with_credentials_of),
                size: file.size,
                sha256: file.hashes.get("sha256").and_then(|hash| hash.parse().ok()),
            })
        };
        let files = listed_files
            .into_iter()
            .filter_map(to_distribution)
            .collect();
        Ok(PackageRelease {
            name,
            version,
            files,
        })
    }
}
