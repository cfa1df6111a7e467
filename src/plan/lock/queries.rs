//! Questions that other modules ask of a lock.

use std::collections::BTreeMap;

use super::{Lock, LockedBase, LockedStack, Wheel};
use crate::model::facts::Framework;
use crate::model::{Error, ImageRef, Result, SafeName, listed};

impl Lock {
    /// The stack's versions under the names that people write, in the order of the chain.
    pub(super) fn named_versions(&self) -> Vec<(String, String)> {
        let LockedStack { cuda, cudnn, nccl, tensorrt, python, .. } = &self.stack;
        let mut rows = vec![("CUDA".into(), listed(cuda, "and"))];
        rows.extend(cudnn.iter().map(|version| ("cuDNN".into(), version.to_string())));
        rows.extend(nccl.iter().map(|version| ("NCCL".into(), version.to_string())));
        rows.extend(tensorrt.iter().map(|version| ("TensorRT".into(), version.to_string())));
        rows.extend(python.iter().map(|version| ("Python".into(), version.to_string())));
        let framework =
            |wheel: &Wheel| Some((Framework::of_wheel(wheel.name.as_ref())?.to_string(), wheel.version.to_string()));
        rows.extend(self.wheels.iter().filter_map(framework));
        let of_base = self.stack.base.iter().flat_map(|base| &base.frameworks);
        rows.extend(of_base.map(|(name, version)| (SafeName::of(name).to_string(), version.to_string())));
        rows
    }

    /// Such as `CUDA 13.0.2, cuDNN 9.14.0.64, torch 2.11.0`.
    pub fn headline(&self) -> String {
        self.named_versions().iter().map(|(name, version)| format!("{name} {version}")).collect::<Vec<_>>().join(", ")
    }

    /// For JSON, where `cuda` is the default toolkit alone.
    pub fn versions(&self) -> BTreeMap<String, String> {
        let default = self.stack.cuda.first().map(|version| ("cuda".into(), version.to_string()));
        self.named_versions().into_iter().map(|(name, version)| (name.to_lowercase(), version)).chain(default).collect()
    }

    pub fn image(&self, reference: &ImageRef) -> Result<&LockedBase> {
        self.images.iter().find(|it| it.is_for(reference)).ok_or_else(|| Self::lacks(&format!("the image {reference}")))
    }

    /// For a lock that was edited or badly merged.
    pub fn lacks(what: &str) -> Error {
        Error::input(format!("the lock lacks {what}"), "run `cudabox lock`")
    }
}
