//! Looks up versions and images in a lock.
//!
//! A lock records the exact versions and hashes of everything that a recipe installs.

use std::collections::BTreeMap;

use super::{Deb, Lock, LockedBase, LockedConda, LockedStack, Wheel};
use crate::model::facts::Framework;
use crate::model::{DebVersion, Error, ImageRef, Result, SafeName, join_words};

impl Lock {
    /// Returns the display name and version of each main component, from CUDA up to the frameworks.
    pub(super) fn named_versions(&self) -> Vec<(String, String)> {
        let LockedStack {
            cuda,
            cudnn,
            nccl,
            tensorrt,
            python,
            ..
        } = &self.stack;
        let mut versions = vec![("CUDA".into(), join_words(cuda, "and"))];
        versions.extend(
            cudnn
                .iter()
                .map(|version| ("cuDNN".into(), version.to_string())),
        );
        versions.extend(
            nccl.iter()
                .map(|version| ("NCCL".into(), version.to_string())),
        );
        versions.extend(
            tensorrt
                .iter()
                .map(|version| ("TensorRT".into(), version.to_string())),
        );
        versions.extend(
            python
                .iter()
                .map(|version| ("Python".into(), version.to_string())),
        );
        let framework_version = |wheel: &Wheel| {
            Some((
                Framework::of_wheel(wheel.name.as_ref())?.to_string(),
                wheel.version.to_string(),
            ))
        };
        versions.extend(self.wheels.iter().filter_map(framework_version));
        let from_conda = self.conda.iter().flat_map(LockedConda::frameworks);
        versions.extend(from_conda.map(|(name, version)| (name.to_string(), version.to_string())));
        // These frameworks were already installed in the base image.
        let base_frameworks = self.stack.base.iter().flat_map(|base| &base.frameworks);
        versions
            .extend(base_frameworks.map(|(name, version)| {
                (SafeName::sanitize(name).to_string(), version.to_string())
            }));
        versions
    }

    /// Returns a summary such as `CUDA 13.0.2, cuDNN 9.14.0.64, torch 2.11.0`.
    pub fn headline(&self) -> String {
        self.named_versions()
            .iter()
            .map(|(name, version)| format!("{name} {version}"))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Returns the main versions for JSON output, where `cuda` is only the default toolkit.
    pub fn versions(&self) -> BTreeMap<String, String> {
        let default_cuda = self
            .stack
            .cuda
            .first()
            .map(|version| ("cuda".into(), version.to_string()));
        self.named_versions()
            .into_iter()
            .map(|(name, version)| (name.to_lowercase(), version))
            .chain(default_cuda)
            .collect()
    }

    /// Returns the locked debs as the finished image has them: a patch replaces its package.
    pub fn installed_debs(&self) -> impl Iterator<Item = &Deb> {
        let debs = self.debs.iter().chain(&self.patches);
        BTreeMap::from_iter(debs.map(|deb| (&deb.name, deb))).into_values()
    }

    /// Returns the version of each deb in the finished image, with those of the base image if
    /// [`Self::knows_base_debs`].
    pub fn deb_versions(&self) -> BTreeMap<&str, &DebVersion> {
        let locked = self.installed_debs().map(|deb| (&deb.name, &deb.version));
        let all = self.base_debs.iter().chain(locked);
        all.map(|(name, version)| (name.as_str(), version))
            .collect()
    }

    pub fn knows_base_debs(&self) -> bool {
        self.base.is_none() || !self.base_debs.is_empty()
    }

    /// Returns the entry of an image that a step copies from.
    pub fn image(&self, reference: &ImageRef) -> Result<&LockedBase> {
        self.images
            .iter()
            .find(|locked| locked.is_for(reference))
            .ok_or_else(|| Self::missing_entry_error(&format!("the image {reference}")))
    }

    /// Returns the error for a missing entry, which means that the lock was edited or badly merged.
    pub fn missing_entry_error(what: &str) -> Error {
        Error::input(format!("the lock lacks {what}"), "run `cudabox lock`")
    }
}
