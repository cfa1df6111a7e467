//! Locks a part's wheels: one file for each package that uv resolves.

use futures::{StreamExt, TryStreamExt, stream};
use pep508_rs::Requirement;

use super::Locker;
use super::python::{Distribution, Given, Release};
use crate::formats::wheel::{Platform, Provided};
use crate::model::facts::TORCH_FAMILY;
use crate::model::{Blob, Cause, Error, Result, SafeName, exactly};
use crate::plan::layers::{LayerSpec, Wheels};
use crate::plan::lock::Wheel;

/// What the environment has beside the wheels that are resolved for it: the base's packages, and the extensions.
#[derive(Default)]
pub struct Present {
    pub given: Given,
    pub requirements: Vec<Requirement>,
    /// Those that nothing may replace.
    pub held: Vec<Requirement>,
}

impl Present {
    pub fn add(&mut self, package: Provided, is_held: bool) {
        self.held.retain(|it| it.name != package.name);
        self.given.provided.retain(|it| it.name != package.name);
        self.given.preferred.retain(|(name, _)| *name != package.name);
        self.held.extend(is_held.then(|| exactly(&package.name, &package.version)));
        self.given.preferred.push((package.name.clone(), package.version.clone()));
        self.given.provided.push(package);
    }
}

impl Locker<'_> {
    /// For a part other than the environment.
    pub(super) async fn wheels(&self, part: &LayerSpec, platform: &Platform) -> Result<Vec<Wheel>> {
        let Some(wanted) = &part.wheels else { return Ok(Vec::new()) };
        self.resolve(wanted, Given::default(), &part.layer, &self.previous_wheels(&part.layer), platform).await
    }

    pub(super) fn previous_wheels(&self, layer: &str) -> Vec<&Wheel> {
        self.previous.iter().flat_map(|lock| &lock.wheels).filter(|wheel| wheel.layer == layer).collect()
    }

    /// Without those that `given` provides. The versions of `before` are kept wherever they still fit.
    pub(super) async fn resolve(
        &self,
        wanted: &Wheels,
        mut given: Given,
        layer: &str,
        before: &[&Wheel],
        platform: &Platform,
    ) -> Result<Vec<Wheel>> {
        given.prefer(before.iter().map(|wheel| (wheel.name.clone(), wheel.version.clone())));
        let mut releases = self.uv().await?.resolve(wanted, platform, &given).await?;
        releases.retain(|release| !given.provides(release));
        self.lock_files(wanted, &releases, layer, before, platform).await
    }

    /// Each package that `wanted` gives an index is among its direct requirements, and so has come from there.
    pub(super) async fn lock_files(
        &self,
        wanted: &Wheels,
        releases: &[Release],
        layer: &str,
        before: &[&Wheel],
        platform: &Platform,
    ) -> Result<Vec<Wheel>> {
        let wheel = async |release: &Release| {
            let file = release.best_file(platform)?;
            let name = SafeName::of(&file.address.file_name());
            let is_same = |it: &&&Wheel| it.file == name && file.sha256.is_none_or(|sha256| sha256 == it.blob.sha256);
            let blob = match before.iter().find(is_same) {
                Some(wheel) => wheel.blob,
                None => self.blob(file).await?,
            };
            let index = wanted.indexes.get(&file.name).cloned();
            let is_torchs = index.is_none() && TORCH_FAMILY.contains(&file.name.as_ref());
            Ok::<_, Error>(Wheel {
                name: file.name.clone(),
                version: file.version.clone(),
                layer: layer.into(),
                torch_index: wanted.torch_index.as_deref().filter(|_| is_torchs).map(SafeName::of),
                index,
                file: name,
                blob,
            })
        };
        stream::iter(releases).map(wheel).buffered(8).try_collect().await
    }

    pub(super) async fn blob(&self, file: &Distribution) -> Result<Blob> {
        let size = match file.size {
            None if file.sha256.is_some() => self.context.http.size(&file.address).await,
            size => size,
        };
        if let (Some(size), Some(sha256)) = (size, file.sha256) {
            return Ok(Blob { size, sha256 });
        }
        let blob = self.discover(&file.address).await?;
        if file.sha256.is_some_and(|listed| listed != blob.sha256) {
            return Err(Error::external(
                Cause::HashMismatch,
                format!("{} is not the file that its index lists", file.address),
                "use another index",
            ));
        }
        Ok(blob)
    }
}
