//! Describes the releases of the CUDA toolkit and of cuDNN. Both tables list the oldest first.
//!
//! A series is a major and minor version: CUDA 12.9.0 and 12.9.1 are both in the series 12.9.

use std::sync::LazyLock;

use serde::Deserialize;

use super::{Sm, load, optional, word_list};
use crate::model::version::{CudaVersion, CudnnVersion, DriverVersion, GccVersion, GlibcVersion};

/// A release of the CUDA toolkit, from `toolkits.csv`.
#[derive(Debug, Deserialize)]
pub struct ToolkitRelease {
    pub cuda: CudaVersion,
    /// The first driver branch that can compile this release's PTX.
    pub driver_branch: DriverVersion,
    /// The driver that was released with this toolkit. Its version is part of the installers'
    /// names.
    #[serde(deserialize_with = "optional")]
    pub linux_driver: Option<DriverVersion>,
    /// The oldest driver that runs this toolkit through minor-version compatibility.
    #[serde(rename = "linux_driver_floor")]
    pub driver_floor: DriverVersion,
    pub gcc_min: GccVersion,
    pub gcc_max: GccVersion,
    /// The newest glibc that the release's headers compile against.
    #[serde(deserialize_with = "optional")]
    pub glibc_max: Option<GlibcVersion>,
    pub sm_min: Sm,
    #[serde(deserialize_with = "word_list")]
    pub sm_list: Vec<Sm>,
    /// The file name of the release's `.run` installer.
    #[serde(deserialize_with = "optional")]
    pub runfile: Option<String>,
}

impl ToolkitRelease {
    pub fn all() -> &'static [Self] {
        static ROWS: LazyLock<Vec<ToolkitRelease>> =
            LazyLock::new(|| load(include_str!("tables/toolkits.csv")));
        &ROWS
    }

    pub fn newest() -> &'static Self {
        Self::all().last().expect("the table has rows")
    }

    /// Returns the row of this release, or else the newest row of its series.
    pub fn of(version: &CudaVersion) -> Option<&'static Self> {
        let newest_with_prefix = |prefix: &CudaVersion| {
            let rows_up_to_prefix =
                &Self::all()[..Self::all().partition_point(|row| !prefix.is_below(&row.cuda))];
            rows_up_to_prefix
                .last()
                .filter(|row| prefix.is_prefix_of(&row.cuda))
        };
        newest_with_prefix(version).or_else(|| newest_with_prefix(&version.series()))
    }

    /// Returns the oldest driver that runs `version`. An unlisted version gets the answer for the
    /// newest release with the same major version.
    pub fn minimum_driver(version: &CudaVersion) -> Option<&'static DriverVersion> {
        Self::of(version)
            .or_else(|| Self::of(&version.truncated(1)))
            .map(|row| &row.driver_floor)
    }

    /// Returns the newest release of each series, newest first.
    pub fn series() -> impl Iterator<Item = &'static Self> {
        Self::all()
            .chunk_by(|left, right| left.cuda.parts()[..2] == right.cuda.parts()[..2])
            .rev()
            .filter_map(<[_]>::last)
    }

    /// Returns the first release that NVIDIA publishes as redistributable archives.
    pub fn first_with_archives() -> CudaVersion {
        CudaVersion::new(&[11, 4, 2])
    }

    /// Returns whether the release has a `cuda_compat` archive for servers. Releases before 13.1
    /// have the archive only for Jetson boards. From 13.4 the archive is published with the
    /// drivers.
    pub fn has_compat_archive(version: &CudaVersion) -> bool {
        version.major() == 13 && (1..=3).contains(&version.minor())
    }

    /// Returns whether this release's nvcc accepts this version of gcc.
    pub fn supports_gcc(&self, gcc: &GccVersion) -> bool {
        (&self.gcc_min..=&self.gcc_max).contains(&gcc)
    }
}

/// A release of cuDNN, from `cudnn.csv`.
#[derive(Debug, Deserialize)]
pub struct CudnnRelease {
    pub cudnn: CudnnVersion,
    #[serde(deserialize_with = "word_list")]
    pub cuda_majors: Vec<u32>,
    #[serde(deserialize_with = "optional")]
    pub sm_min: Option<Sm>,
}

impl CudnnRelease {
    pub fn all() -> &'static [Self] {
        static ROWS: LazyLock<Vec<CudnnRelease>> =
            LazyLock::new(|| load(include_str!("tables/cudnn.csv")));
        &ROWS
    }

    /// Returns the first series that NVIDIA publishes as redistributable archives and as wheels.
    pub fn first_with_archives() -> CudnnVersion {
        CudnnVersion::new(&[8, 5])
    }

    pub fn runs_on(&self, gpu: Sm) -> bool {
        self.sm_min.is_none_or(|oldest| oldest <= gpu)
    }

    /// Returns the first version that no longer supports `gpu`, if earlier versions did.
    pub fn first_without_support_for(gpu: Sm) -> Option<CudnnVersion> {
        let last = Self::all().iter().rposition(|row| row.runs_on(gpu))?;
        let last_supported = &Self::all()[last].cudnn;
        let first_unsupported = &Self::all().get(last + 1)?.cudnn;

        // Keep the patch number only if support ended in the middle of a series.
        Some(first_unsupported.truncated(
            if last_supported.series() == first_unsupported.series() {
                3
            } else {
                2
            },
        ))
    }
}
