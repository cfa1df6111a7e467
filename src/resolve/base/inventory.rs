//! Runs a script in a base image to list its CUDA, cuDNN, Python and Python packages.
//!
//! An image that cudabox built also contains its lock, the record of the exact versions in it.

use tracing::debug;

use crate::formats::wheel::ProvidedPackage;
use crate::host::Context;
use crate::host::docker::{Exec, ImageId};
use crate::model::version::{CudaVersion, PythonVersion};
use crate::model::{Cause, Error, ImageRef, LogError, Result};
use crate::plan::lock::Lock;

const EMBEDDED_LOCK: &str = "/usr/share/cudabox/recipe.yaml.lock";

/// The `label: value` lines that `inventory.sh` printed in an image.
pub struct BaseInventory(pub String);

impl BaseInventory {
    /// Runs the script in a container of `image`. `name` is for error messages.
    pub async fn collect(context: &Context, name: &ImageRef, image: &ImageId) -> Result<Self> {
        debug!("listing the contents of {name} in a container");
        let sandbox = context.engine().await?.sandbox(image, None).await?;
        let result = sandbox
            .run(Exec::script(
                include_str!("inventory.sh"),
                &[include_str!("inventory.py")],
            ))
            .await?;
        // The script prints `end: ` last, so its absence means that the script was cut short.
        if !result.output.ends_with("end: \n") {
            let message = format!("cannot list what the base {name} contains");
            let error = Error::refused(
                Cause::BaseMismatch,
                message,
                "check that it starts, with `cudabox shell`",
            );
            return Err(error.with_output(&result.output));
        }
        Ok(Self(result.output))
    }

    /// Returns the value of each line that has this label.
    pub fn values(&self, label: &'static str) -> impl Iterator<Item = &str> {
        self.0
            .lines()
            .filter_map(move |line| line.strip_prefix(label)?.strip_prefix(": "))
    }

    pub fn has(&self, label: &'static str) -> bool {
        self.values(label).next().is_some()
    }

    /// Returns the `major.minor` of the first CUDA version that has this label.
    pub fn cuda_series(&self, label: &'static str) -> Option<CudaVersion> {
        self.values(label)
            .find_map(CudaVersion::parse_prefix)
            .map(|version| version.series())
    }

    pub fn python(&self) -> Option<PythonVersion> {
        self.values("python").find_map(PythonVersion::parse_prefix)
    }

    /// Returns the Python packages, in the order of Python's search path.
    pub fn packages(&self) -> Vec<ProvidedPackage> {
        let parse =
            |json| serde_json::from_str(json).ok_or_log("read a Python package of the base image");
        self.values("package").filter_map(parse).collect()
    }

    /// Returns the image's Python version if that Python has pip and is not just a dependency of
    /// the OS. The latter is shown by a virtual environment, or by packages that did not come with
    /// the OS.
    pub fn python_with_packages(&self) -> Option<PythonVersion> {
        let has_pip = self
            .packages()
            .iter()
            .any(|package| package.name.as_ref() == "pip");
        // `venv` means that /opt/venv exists. `added` lists the packages from outside /usr/lib,
        // other than pip, setuptools and wheel.
        let is_in_use = self.has("venv") || self.has("added");
        if has_pip && is_in_use {
            self.python()
        } else {
            None
        }
    }
}

/// Reads the lock that cudabox left in this image, or in an image that it was built on.
pub async fn read_embedded_lock(
    context: &Context,
    name: &ImageRef,
    image: &ImageId,
) -> Result<Option<Lock>> {
    let text = context
        .engine()
        .await?
        .read_files(image, &[EMBEDDED_LOCK])
        .await?
        .pop()
        .flatten();
    text.map(|text| Lock::from_text(&format!("the lock inside {name}"), &text))
        .transpose()
}
