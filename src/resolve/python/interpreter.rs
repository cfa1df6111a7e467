//! Asks uv which standalone builds of Python exist.
//!
//! A standalone build is a prebuilt CPython archive from python-build-standalone. uv, the Python
//! package manager, has a list of them built in.

use serde::Deserialize;

use super::uv::{Uv, unreadable_output_error};
use crate::formats::wheel::Platform;
use crate::model::version::PythonVersion;
use crate::model::{Cause, Error, RedactedUrl, Result};

/// One entry in the output of `uv python list`.
#[derive(Deserialize)]
struct StandaloneBuild {
    /// The build's full name, such as `cpython-3.12.8-linux-x86_64-gnu`.
    key: String,
    version: String,
    url: Option<String>,
}

impl StandaloneBuild {
    /// Returns the build's version and download path, or `None` for a pre-release.
    fn version_and_path(self) -> Option<(PythonVersion, String)> {
        Some((
            self.version.parse().ok()?,
            // The path is the URL's last two segments: the release's folder and the archive's name.
            self.url?.parse::<RedactedUrl>().ok()?.last_segments(2),
        ))
    }
}

impl Uv<'_> {
    /// Returns the newest standalone build of `version` that uv knows: its exact version, and its
    /// path below the download URL.
    pub async fn standalone_python(
        &self,
        version: &PythonVersion,
        platform: &Platform,
    ) -> Result<(PythonVersion, String)> {
        let mut command = self.command(&std::env::temp_dir());
        command.args(["python", "list", &version.to_string()]);
        command.args([
            "--only-downloads",
            "--all-versions",
            "--all-platforms",
            "--all-arches",
        ]);
        command.args(["--output-format", "json", "--offline"]);
        let mut builds: Vec<StandaloneBuild> = serde_json::from_slice(&self.run(command).await?)
            .map_err(|error| unreadable_output_error(&error.to_string()))?;

        // Keep the ordinary glibc builds. Variants, such as free-threaded Python, have other keys.
        builds.retain(|build| {
            build.key
                == format!(
                    "cpython-{}-linux-{}-gnu",
                    build.version,
                    platform.arch.uname()
                )
        });
        builds
            .into_iter()
            .filter_map(StandaloneBuild::version_and_path)
            .max()
            .ok_or_else(|| {
                let message = format!(
                    "uv knows no released build of Python {version} for {}",
                    platform.arch
                );
                Error::refused(
                    Cause::PythonUnsupported,
                    message,
                    "check the version, or upgrade uv",
                )
            })
    }
}
