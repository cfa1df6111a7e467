//! Locks one wheel for each package that uv resolves.
//!
//! uv is the Python package manager that resolves the requirements. A layer is one layer of the
//! Docker image. A provided package is in the image without being downloaded as a wheel: it comes
//! from the base image or is built from source. A blob is the size and SHA-256 of a file, not its
//! content.

use futures::{StreamExt, TryStreamExt, stream};

use super::{Distribution, PackageRelease, UvInputs};
use crate::formats::wheel::Platform;
use crate::model::facts::TORCH_FAMILY;
use crate::model::{Blob, Cause, Error, Result, SafeName};
use crate::plan::layers::{LayerSpec, WheelRequirements};
use crate::plan::lock::Wheel;
use crate::resolve::Locker;

const CONCURRENT_REQUESTS: usize = 8;

impl Locker<'_> {
    /// Locks the wheels of a layer other than the virtual environment.
    pub async fn lock_layer_wheels(
        &self,
        spec: &LayerSpec,
        platform: &Platform,
    ) -> Result<Vec<Wheel>> {
        let Some(requested) = &spec.wheels else {
            return Ok(Vec::new());
        };
        let previous = self.previous_wheels(&spec.name);
        self.resolve_wheels(
            requested,
            UvInputs::default(),
            &spec.name,
            &previous,
            platform,
        )
        .await
    }

    pub(super) fn previous_wheels(&self, layer: &str) -> Vec<&Wheel> {
        self.previous
            .iter()
            .flat_map(|lock| &lock.wheels)
            .filter(|wheel| wheel.layer == layer)
            .collect()
    }

    /// Resolves `requested` and locks its wheels, except for the provided packages in `inputs`. The
    /// versions in `previous` are kept wherever they still fit.
    pub(super) async fn resolve_wheels(
        &self,
        requested: &WheelRequirements,
        mut inputs: UvInputs,
        layer: &str,
        previous: &[&Wheel],
        platform: &Platform,
    ) -> Result<Vec<Wheel>> {
        inputs.prefer(
            previous
                .iter()
                .map(|wheel| (wheel.name.clone(), wheel.version.clone())),
        );
        let mut releases = self
            .uv()
            .await?
            .resolve(requested, platform, &inputs)
            .await?;
        releases.retain(|release| !inputs.provides(release));
        self.lock_releases(requested, &releases, layer, previous, platform)
            .await
    }

    /// Locks the best file of each release.
    ///
    /// Every package that has an index in `requested` must be a direct requirement, because
    /// otherwise uv would not have taken it from the index that is recorded here.
    pub(super) async fn lock_releases(
        &self,
        requested: &WheelRequirements,
        releases: &[PackageRelease],
        layer: &str,
        previous: &[&Wheel],
        platform: &Platform,
    ) -> Result<Vec<Wheel>> {
        let lock_release = async |release: &PackageRelease| {
            let file = release.best_file(platform)?;
            let file_name = SafeName::sanitize(&file.address.file_name());
            let previous_wheel = previous.iter().find(|wheel| {
                wheel.file == file_name
                    && file.sha256.is_none_or(|sha256| sha256 == wheel.blob.sha256)
            });
            let blob = match previous_wheel {
                Some(wheel) => wheel.blob,
                None => self.size_and_hash(file).await?,
            };

            let index = requested.indexes.get(&file.name).cloned();
            let uses_torch_index = index.is_none() && TORCH_FAMILY.contains(&file.name.as_ref());
            // `torch_index` is a folder of PyTorch's index, such as `cu126`.
            let torch_index = if uses_torch_index {
                requested.torch_index.as_deref().map(SafeName::sanitize)
            } else {
                None
            };
            Ok::<_, Error>(Wheel {
                name: file.name.clone(),
                version: file.version.clone(),
                layer: layer.into(),
                torch_index,
                index,
                file: file_name,
                blob,
            })
        };
        stream::iter(releases)
            .map(lock_release)
            .buffered(CONCURRENT_REQUESTS)
            .try_collect()
            .await
    }

    /// Returns a file's size and SHA-256. It is downloaded only if the index and the server do not
    /// report both.
    pub(super) async fn size_and_hash(&self, file: &Distribution) -> Result<Blob> {
        let size = match file.size {
            None if file.sha256.is_some() => self.context.http.size(&file.address).await,
            size => size,
        };
        if let (Some(size), Some(sha256)) = (size, file.sha256) {
            return Ok(Blob { size, sha256 });
        }

        let blob = self.download_and_hash(&file.address).await?;
        if file
            .sha256
            .is_some_and(|listed_hash| listed_hash != blob.sha256)
        {
            let message = format!("{} is not the file that its index lists", file.address);
            return Err(Error::external(
                Cause::HashMismatch,
                message,
                "use another index",
            ));
        }
        Ok(blob)
    }
}
