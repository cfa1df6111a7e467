//! Locks the files that are neither debs nor wheels: installers, NVIDIA's archives and Python
//! interpreters.
//!
//! To lock a file is to record its name, size and SHA-256. A redist is a set of NVIDIA's
//! redistributable archives, listed in a JSON manifest for each release. A blob is the size and
//! SHA-256 of a file, not its content.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tracing::debug;

use super::Locker;
use crate::host::settings::Settings;
use crate::host::store::{Download, run_blocking};
use crate::model::version::PythonVersion;
use crate::model::{Blob, Cause, Error, RedactedUrl, RelativePath, Result, SafeName, join_words};
use crate::plan::layers::{FileSource, LayerFiles, LayerSpec, Publisher, Redist};
use crate::plan::lock::LockedFile;
use crate::recipe::FileLocation;

/// The files of one layer, and the exact version of the software in them if that is known.
#[derive(Default)]
pub struct LockedFiles {
    pub files: Vec<LockedFile>,
    pub version: Option<String>,
}

/// Returns the size and SHA-256 of a local file that a recipe refers to.
pub async fn hash_local(path: &Path) -> Result<Blob> {
    let owned_path = path.to_owned();
    let blob = run_blocking(move || Blob::of_file(&owned_path)).await;
    blob.map_err(|error| {
        Error::input(
            format!("cannot read {}: {error}", path.display()),
            "check the recipe's `file`",
        )
    })
}

impl Locker<'_> {
    /// Locks the files that a layer installs.
    pub async fn lock_files(&self, spec: &LayerSpec) -> Result<LockedFiles> {
        match &spec.files {
            None => Ok(LockedFiles::default()),
            Some(LayerFiles::Single(source) | LayerFiles::Installer(source)) => Ok(LockedFiles {
                files: vec![self.lock_file(spec, source).await?],
                version: None,
            }),
            Some(LayerFiles::Redist(redist)) => self.lock_redist(spec, redist).await,
            Some(LayerFiles::Python(requested)) => self.lock_python(spec, requested).await,
        }
    }

    async fn lock_python(
        &self,
        spec: &LayerSpec,
        requested: &PythonVersion,
    ) -> Result<LockedFiles> {
        let (version, path) = match self.previous_python(spec, requested) {
            Some(previous) => previous,
            None => {
                self.uv()
                    .await?
                    .standalone_python(requested, &self.recipe.platform(requested))
                    .await?
            }
        };
        let file = self
            .lock_file(spec, &FileSource::Published(Publisher::Python, path))
            .await?;
        Ok(LockedFiles {
            files: vec![file],
            version: Some(version.to_string()),
        })
    }

    /// Returns the version and download path of the previously locked Python, if it still fits.
    fn previous_python(
        &self,
        spec: &LayerSpec,
        requested: &PythonVersion,
    ) -> Option<(PythonVersion, String)> {
        // The lock's `stack` has the chosen versions of CUDA, cuDNN and Python.
        let version = self
            .previous?
            .stack
            .python
            .as_ref()
            .filter(|version| requested.is_prefix_of(version))?;
        let path = self.previous_files(spec).next()?.path.as_ref()?;
        Some((version.clone(), path.to_string()))
    }

    fn previous_files(&self, spec: &LayerSpec) -> impl Iterator<Item = &LockedFile> {
        self.previous
            .iter()
            .flat_map(|lock| &lock.files)
            .filter(move |file| file.layer == spec.name)
    }

    /// Locks a file that has no published hash, by hashing the first download.
    async fn lock_file(&self, spec: &LayerSpec, source: &FileSource) -> Result<LockedFile> {
        let (publisher, path) = match source {
            FileSource::Published(publisher, path) => {
                (Some(*publisher), Some(parse_relative_path(path)?))
            }
            FileSource::Recipe(_) => (None, None),
        };
        let name = SafeName::sanitize(&source.file_name());
        let blob = match self.locate(source) {
            FileLocation::Path(local) => hash_local(&local).await?,
            FileLocation::Url(address) => {
                let previous = self
                    .previous_files(spec)
                    .find(|file| file.name == name && file.path == path);
                match previous {
                    // The name of a user's file does not identify its URL, so the URL must match
                    // too.
                    Some(file) if publisher.is_some() || self.was_in_previous_recipe(&address) => {
                        file.blob
                    }
                    _ => self.download_and_hash(&address).await?,
                }
            }
        };
        Ok(LockedFile {
            name,
            layer: spec.name.clone(),
            publisher,
            path,
            blob,
        })
    }

    /// Returns true if the recipe contained this URL when the previous lock was made.
    fn was_in_previous_recipe(&self, address: &RedactedUrl) -> bool {
        let url = address.to_string();
        // `asked` has the recipe's values from the time of locking.
        self.previous.is_some_and(|lock| {
            lock.asked
                .values()
                .flatten()
                .any(|input| input.ends_with(&url))
        })
    }

    /// Downloads a file into the cache, and returns its size and SHA-256.
    pub async fn download_and_hash(&self, address: &RedactedUrl) -> Result<Blob> {
        self.context.terminal.status(
            "Fetching",
            format!("{} to learn its hash", address.file_name()),
        );
        self.context.store.fetch_unhashed(address).await
    }

    fn locate(&self, source: &FileSource) -> FileLocation {
        match source {
            FileSource::Published(publisher, path) => {
                FileLocation::Url(publisher_url(*publisher, &self.context.settings).join(path))
            }
            FileSource::Recipe(location) => location.clone(),
        }
    }

    /// Returns the path of a locked file on this machine, after downloading it if necessary.
    pub async fn fetch_file(&self, source: &FileSource, blob: Blob) -> Result<PathBuf> {
        match self.locate(source) {
            FileLocation::Path(local) => Ok(local),
            FileLocation::Url(address) => {
                self.context
                    .store
                    .fetch(&Download::new(blob, address))
                    .await?;
                Ok(self.context.store.path(&blob.sha256))
            }
        }
    }

    /// Locks NVIDIA's redistributable archives, from the first candidate release that has a
    /// manifest.
    async fn lock_redist(&self, spec: &LayerSpec, redist: &Redist) -> Result<LockedFiles> {
        for release in &redist.releases {
            let address = self
                .context
                .settings
                .nvidia_downloads
                .join(&redist.manifest(release));
            let bytes = match self.context.store.fetch_latest(&address).await {
                Err(error) if error.has_cause(Cause::NotOnMirror) => {
                    debug!("the mirror has no manifest at {address}");
                    continue;
                }
                bytes => bytes?,
            };
            let not_a_manifest = |why: String| {
                Error::external(
                    Cause::Network,
                    format!("{address} is not a manifest: {why}"),
                    "check CUDABOX_NVIDIA_DOWNLOADS",
                )
            };
            let manifest: Value = serde_json::from_slice(&bytes)
                .map_err(|error| not_a_manifest(error.to_string()))?;
            let version = manifest[redist.product]["version"]
                .as_str()
                .unwrap_or(release)
                .to_owned();
            return Ok(LockedFiles {
                files: redist_archives(&manifest, redist, release, &spec.name)?,
                version: Some(version),
            });
        }
        let message = format!(
            "NVIDIA has no manifest of {} {}",
            redist.product,
            join_words(redist.releases.iter().take(4), "or")
        );
        Err(Error::refused(
            Cause::PackageNotFound,
            message,
            "choose another version or `from`",
        )
        .with_span(self.recipe.span_of(redist.product)))
    }
}

fn parse_relative_path(path: &str) -> Result<RelativePath> {
    path.parse().map_err(|why: String| {
        Error::external(Cause::UntrustedIndex, why, "check the mirror that named it")
    })
}

/// Returns the archives in `manifest` of the components that `redist` asks for.
pub fn redist_archives(
    manifest: &Value,
    redist: &Redist,
    release: &str,
    layer: &str,
) -> Result<Vec<LockedFile>> {
    let mut files = Vec::new();
    for component in redist.required.iter().chain(&redist.optional) {
        let platform = &manifest[component][&redist.platform];
        // cuDNN has an entry for each CUDA major version, such as `cuda12`. cuda-compat has one for
        // the release's `major.minor`, such as `cuda12.9`.
        let series = release
            .rsplit_once('.')
            .map_or(release, |(series, _)| series);
        let variants = [
            format!("cuda{}", redist.cuda_major),
            format!("cuda{series}"),
        ];
        let entry = variants
            .iter()
            .find_map(|variant| platform.get(variant))
            .unwrap_or(platform);
        let path_and_blob = || {
            let blob = Blob {
                size: entry["size"].as_str()?.parse().ok()?,
                sha256: entry["sha256"].as_str()?.parse().ok()?,
            };
            Some((entry["relative_path"].as_str()?, blob))
        };
        match path_and_blob() {
            Some((path, blob)) => files.push(LockedFile {
                name: SafeName::sanitize(path.rsplit('/').next().unwrap_or_default()),
                layer: layer.into(),
                publisher: Some(Publisher::Nvidia),
                path: Some(parse_relative_path(&format!("{}/{path}", redist.folder()))?),
                blob,
            }),
            None if redist.required.contains(component) => {
                let message = format!(
                    "the manifest of {} {release} has no {component} for CUDA {} on {}",
                    redist.product, redist.cuda_major, redist.platform
                );
                return Err(Error::refused(
                    Cause::PackageNotFound,
                    message,
                    "choose another version or `from`",
                ));
            }
            None => {}
        }
    }
    files.sort_by(|left, right| left.name.cmp(&right.name));
    files.dedup();
    Ok(files)
}

/// Returns the URL from which this machine downloads a publisher's files.
pub fn publisher_url(publisher: Publisher, settings: &Settings) -> &RedactedUrl {
    match publisher {
        Publisher::Nvidia => &settings.nvidia_downloads,
        Publisher::Python => &settings.python_downloads,
        Publisher::Samples => &settings.samples_downloads,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_component_is_found_under_its_series() {
        let entry = serde_json::json!({
            "relative_path": "a/compat.tar.xz",
            "size": "1",
            "sha256": "0".repeat(64),
        });
        let manifest = serde_json::json!({"cuda_compat": {"linux-x86_64": {"cuda13.1": entry}}});
        let redist = Redist {
            product: "cuda",
            releases: Vec::new(),
            platform: "linux-x86_64".into(),
            cuda_major: 13,
            required: vec!["cuda_compat"],
            optional: Vec::new(),
        };
        assert_eq!(
            redist_archives(&manifest, &redist, "13.1.1", "cuda").unwrap()[0]
                .name
                .to_string(),
            "compat.tar.xz"
        );
        assert!(redist_archives(&manifest, &redist, "13.2.0", "cuda").is_err());
    }
}
