//! Locks what is neither a deb nor a wheel: installers, archives and interpreters.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Locker;
use crate::host::settings::Settings;
use crate::host::store::{Download, blocking};
use crate::model::{Blob, Cause, Error, RedactedUrl, RelativePath, Result, SafeName, listed};
use crate::plan::layers::{FileSource, Files, LayerSpec, Publisher, Redist};
use crate::plan::lock::File;
use crate::recipe::FileLocation;

/// A part's files, and the version that they turned out to be.
#[derive(Default)]
pub struct Found {
    pub files: Vec<File>,
    pub version: Option<String>,
}

pub async fn hash_local(path: &Path) -> Result<Blob> {
    let own = path.to_owned();
    let blob = blocking(move || Blob::of_file(&own)).await;
    blob.map_err(|error| Error::input(format!("cannot read {}: {error}", path.display()), "check the recipe's `file`"))
}

impl Locker<'_> {
    pub(super) async fn files(&self, part: &LayerSpec) -> Result<Found> {
        match &part.files {
            None => Ok(Found::default()),
            Some(Files::One(source) | Files::Installer(source)) => {
                Ok(Found { files: vec![self.file(part, source).await?], version: None })
            }
            Some(Files::Redist(redist)) => self.redist(part, redist).await,
            Some(Files::Python(wanted)) => {
                let same_python =
                    self.previous.filter(|lock| lock.stack.python.as_ref().is_some_and(|before| wanted.covers(before)));
                let kept = same_python.and_then(|lock| {
                    Some((lock.stack.python.clone()?, self.before(part).next()?.path.as_ref()?.to_string()))
                });
                let (version, path) = match kept {
                    Some(kept) => kept,
                    None => self.uv().await?.standalone_python(wanted, &self.platform(wanted)).await?,
                };
                let file = self.file(part, &FileSource::Published(Publisher::Python, path)).await?;
                Ok(Found { files: vec![file], version: Some(version.to_string()) })
            }
        }
    }

    fn before(&self, part: &LayerSpec) -> impl Iterator<Item = &File> {
        self.previous.iter().flat_map(|lock| &lock.files).filter(move |file| file.layer == part.layer)
    }

    /// Nobody publishes these files' hashes, so the first download sets them.
    async fn file(&self, part: &LayerSpec, source: &FileSource) -> Result<File> {
        let (source_role, path) = match source {
            FileSource::Published(publisher, path) => (Some(*publisher), Some(plain(path)?)),
            FileSource::Own(_) => (None, None),
        };
        let name = SafeName::of(&source.file_name());
        let blob = match self.locate(source) {
            Err(local) => hash_local(&local).await?,
            Ok(address) => {
                // The name of the user's own file says nothing of its URL, so the recipe must have had that too.
                let same_url = || {
                    self.previous.is_some_and(|lock| {
                        lock.asked.values().flatten().any(|asked| asked.ends_with(&address.to_string()))
                    })
                };
                match self
                    .before(part)
                    .find(|file| file.name == name && file.path == path && (path.is_some() || same_url()))
                {
                    Some(file) => file.blob,
                    None => self.discover(&address).await?,
                }
            }
        };
        Ok(File { name, layer: part.layer.clone(), source: source_role, path, blob })
    }

    pub(super) async fn discover(&self, address: &RedactedUrl) -> Result<Blob> {
        self.context.terminal.status("Fetching", format!("{} to learn its hash", address.file_name()));
        self.context.store.discover(address).await
    }

    /// An address, or else a path on this machine.
    fn locate(&self, source: &FileSource) -> Result<RedactedUrl, PathBuf> {
        match source {
            FileSource::Published(publisher, path) => Ok(publisher_url(*publisher, &self.context.settings).join(path)),
            FileSource::Own(FileLocation::Url(address)) => Ok(address.clone()),
            FileSource::Own(FileLocation::Path(path)) => Err(path.clone()),
        }
    }

    /// Where a locked file's bytes are on this machine, once they have been fetched.
    pub(super) async fn on_disk(&self, source: &FileSource, blob: Blob) -> Result<PathBuf> {
        match self.locate(source) {
            Err(local) => Ok(local),
            Ok(from) => self
                .context
                .store
                .fetch(&Download::new(blob, from))
                .await
                .map(|()| self.context.store.path(&blob.sha256)),
        }
    }

    async fn redist(&self, part: &LayerSpec, redist: &Redist) -> Result<Found> {
        for release in &redist.releases {
            let address = self.context.settings.nvidia_downloads.join(&redist.manifest(release));
            let bytes = match self.context.store.latest(&address).await {
                Err(error) if error.is(Cause::NotOnMirror) => continue,
                bytes => bytes?,
            };
            let unreadable = |why: String| {
                Error::external(
                    Cause::Network,
                    format!("{address} is not a manifest: {why}"),
                    "check CUDABOX_NVIDIA_DOWNLOADS",
                )
            };
            let manifest: Value = serde_json::from_slice(&bytes).map_err(|error| unreadable(error.to_string()))?;
            let version = manifest[redist.product]["version"].as_str().unwrap_or(release).to_owned();
            return Ok(Found { files: archives(&manifest, redist, release, &part.layer)?, version: Some(version) });
        }
        let message =
            format!("NVIDIA has no manifest of {} {}", redist.product, listed(redist.releases.iter().take(4), "or"));
        Err(Error::refused(Cause::PackageNotFound, message, "choose another version or `from`")
            .at(self.recipe.place(redist.product)))
    }
}

fn plain(path: &str) -> Result<RelativePath> {
    path.parse().map_err(|why: String| Error::external(Cause::UntrustedIndex, why, "check the mirror that named it"))
}

pub(super) fn archives(manifest: &Value, redist: &Redist, release: &str, layer: &str) -> Result<Vec<File>> {
    let mut files = Vec::new();
    for component in redist.required.iter().chain(&redist.optional) {
        let platform = &manifest[component][&redist.platform];
        // cuDNN has a build for each CUDA major, and cuda-compat one for its release's series.
        let series = release.rsplit_once('.').map_or(release, |(series, _)| series);
        let variants = [format!("cuda{}", redist.cuda_major), format!("cuda{series}")];
        let entry = variants.iter().find_map(|variant| platform.get(variant)).unwrap_or(platform);
        let fields = || {
            let blob =
                Blob { size: entry["size"].as_str()?.parse().ok()?, sha256: entry["sha256"].as_str()?.parse().ok()? };
            Some((entry["relative_path"].as_str()?, blob))
        };
        match fields() {
            Some((path, blob)) => files.push(File {
                name: SafeName::of(path.rsplit('/').next().unwrap_or_default()),
                layer: layer.into(),
                source: Some(Publisher::Nvidia),
                path: Some(plain(&format!("{}/{path}", redist.folder()))?),
                blob,
            }),
            None if redist.required.contains(component) => {
                let message = format!(
                    "the manifest of {} {release} has no {component} for CUDA {} on {}",
                    redist.product, redist.cuda_major, redist.platform
                );
                return Err(Error::refused(Cause::PackageNotFound, message, "choose another version or `from`"));
            }
            None => {}
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    files.dedup();
    Ok(files)
}

/// This machine's address for a publisher's downloads.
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
        let entry = serde_json::json!({"relative_path": "a/compat.tar.xz", "size": "1", "sha256": "0".repeat(64)});
        let manifest = serde_json::json!({"cuda_compat": {"linux-x86_64": {"cuda13.1": entry}}});
        let redist = Redist {
            product: "cuda",
            releases: Vec::new(),
            platform: "linux-x86_64".into(),
            cuda_major: 13,
            required: vec!["cuda_compat"],
            optional: Vec::new(),
        };
        assert_eq!(archives(&manifest, &redist, "13.1.1", "cuda").unwrap()[0].name.to_string(), "compat.tar.xz");
        assert!(archives(&manifest, &redist, "13.2.0", "cuda").is_err());
    }
}
