//! Wheels and interpreters, found by running uv.

pub mod git;
mod resolution;
mod uv;

use pep440_rs::Version;
use pep508_rs::PackageName;
use serde::Deserialize;

pub use resolution::{Given, Outcome, Sdists};
pub use uv::Uv;

use crate::formats::wheel::Platform;
use crate::model::version::PythonVersion;
use crate::model::{Cause, Error, RedactedUrl, Result, Sha256};

/// One file of a resolution.
#[derive(Clone, Debug)]
pub struct Distribution {
    pub name: PackageName,
    pub version: Version,
    pub address: RedactedUrl,
    /// Some indexes publish neither.
    pub size: Option<u64>,
    pub sha256: Option<Sha256>,
}

impl Distribution {
    pub fn is_wheel(&self) -> bool {
        self.address.file_name().ends_with(".whl")
    }
}

/// A package of a resolution, with each of its files.
#[derive(Clone)]
pub struct Release {
    pub name: PackageName,
    pub version: Version,
    pub files: Vec<Distribution>,
}

impl Release {
    /// The wheel that pip would take, else the source.
    pub fn best_file(&self, platform: &Platform) -> Result<&Distribution> {
        let fitting = self.files.iter().filter_map(|file| Some((platform.rank(&file.address.file_name())?, file)));
        fitting.max_by_key(|(rank, _)| *rank).map(|(_, file)| file).ok_or_else(|| {
            let message = format!("{} has no wheel on an index for {platform}", self.name);
            Error::refused(
                Cause::PackageNotFound,
                message,
                format!("choose another version, or compile it: `{{name: {}, from: source}}`", self.name),
            )
        })
    }
}

impl Uv<'_> {
    /// The newest standalone build of `version` that uv knows: its version, and its path among the downloads.
    pub async fn standalone_python(
        &self,
        version: &PythonVersion,
        platform: &Platform,
    ) -> Result<(PythonVersion, String)> {
        #[derive(Deserialize)]
        struct Build {
            key: String,
            version: String,
            url: Option<String>,
        }
        let mut command = self.command(&std::env::temp_dir());
        command.args([
            "python",
            "list",
            &version.to_string(),
            "--only-downloads",
            "--all-versions",
            "--all-platforms",
            "--all-arches",
        ]);
        command.args(["--output-format", "json", "--offline"]);
        let builds: Vec<Build> =
            serde_json::from_slice(&self.run(command).await?).map_err(|error| uv::unreadable(&error.to_string()))?;
        let ours = builds
            .into_iter()
            .filter(|build| build.key == format!("cpython-{}-linux-{}-gnu", build.version, platform.arch.machine()));
        let released = ours
            .filter_map(|build| Some((build.version.parse().ok()?, build.url?.parse::<RedactedUrl>().ok()?.tail(2))));
        released.max().ok_or_else(|| {
            let message = format!("uv knows no released build of Python {version} for {}", platform.arch);
            Error::refused(Cause::PythonUnsupported, message, "check the version, or upgrade uv")
        })
    }
}
