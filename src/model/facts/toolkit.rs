//! Releases of the CUDA toolkit and of cuDNN, oldest first.

use std::sync::LazyLock;

use serde::Deserialize;

use super::{Sm, load, open, words};
use crate::model::version::{CudaVersion, CudnnVersion, DriverVersion, GccVersion, GlibcVersion};

#[derive(Debug, Deserialize)]
pub struct ToolkitRelease {
    pub cuda: CudaVersion,
    /// The first driver branch that can compile this release's PTX.
    pub driver_branch: DriverVersion,
    /// The driver that came with it, which is part of its installers' names.
    #[serde(deserialize_with = "open")]
    pub linux_driver: Option<DriverVersion>,
    /// The oldest driver that runs it, by minor-version compatibility.
    #[serde(rename = "linux_driver_floor")]
    pub driver_floor: DriverVersion,
    pub gcc_min: GccVersion,
    pub gcc_max: GccVersion,
    #[serde(deserialize_with = "open")]
    pub glibc_max: Option<GlibcVersion>,
    pub sm_min: Sm,
    #[serde(deserialize_with = "words")]
    pub sm_list: Vec<Sm>,
    #[serde(deserialize_with = "open")]
    pub runfile: Option<String>,
}

impl ToolkitRelease {
    pub fn all() -> &'static [Self] {
        static ROWS: LazyLock<Vec<ToolkitRelease>> = LazyLock::new(|| load(include_str!("tables/toolkits.csv")));
        &ROWS
    }

    pub fn newest() -> &'static Self {
        Self::all().last().expect("the table has rows")
    }

    /// The row of this release, else the newest row of its series.
    pub fn of(version: &CudaVersion) -> Option<&'static Self> {
        let newest_like = |start: &CudaVersion| {
            let up_to = &Self::all()[..Self::all().partition_point(|row| !start.is_below(&row.cuda))];
            up_to.last().filter(|row| start.covers(&row.cuda))
        };
        newest_like(version).or_else(|| newest_like(&version.series()))
    }

    /// The oldest driver that runs `version`, which for an unlisted one follows from its major.
    pub fn floor_of(version: &CudaVersion) -> Option<&'static DriverVersion> {
        Self::of(version).or_else(|| Self::of(&version.cut(1))).map(|row| &row.driver_floor)
    }

    /// The newest release of each series, newest first.
    pub fn series() -> impl Iterator<Item = &'static Self> {
        Self::all().chunk_by(|a, b| a.cuda.parts()[..2] == b.cuda.parts()[..2]).rev().filter_map(<[_]>::last)
    }

    /// NVIDIA's manifests of archives start with this release.
    pub fn first_with_archives() -> CudaVersion {
        CudaVersion::new(&[11, 4, 2])
    }

    /// Earlier manifests have `cuda_compat` for Jetson boards alone, and from 13.4 it is published with the drivers.
    pub fn has_compat_archive(version: &CudaVersion) -> bool {
        version.major() == 13 && (1..=3).contains(&version.minor())
    }

    pub fn accepts(&self, gcc: &GccVersion) -> bool {
        (&self.gcc_min..=&self.gcc_max).contains(&gcc)
    }
}

#[derive(Debug, Deserialize)]
pub struct CudnnRelease {
    pub cudnn: CudnnVersion,
    #[serde(deserialize_with = "words")]
    pub cuda_majors: Vec<u32>,
    #[serde(deserialize_with = "open")]
    pub sm_min: Option<Sm>,
}

impl CudnnRelease {
    pub fn all() -> &'static [Self] {
        static ROWS: LazyLock<Vec<CudnnRelease>> = LazyLock::new(|| load(include_str!("tables/cudnn.csv")));
        &ROWS
    }

    /// NVIDIA's manifests of archives start with this series, and so do its wheels.
    pub fn first_with_archives() -> CudnnVersion {
        CudnnVersion::new(&[8, 5])
    }

    pub fn runs_on(&self, card: Sm) -> bool {
        self.sm_min.is_none_or(|oldest| oldest <= card)
    }

    /// The first version that has dropped `card`, where earlier ones have it.
    pub fn first_without(card: Sm) -> Option<CudnnVersion> {
        let last = Self::all().iter().rposition(|row| row.runs_on(card))?;
        let (with, without) = (&Self::all()[last].cudnn, &Self::all().get(last + 1)?.cudnn);
        Some(without.cut(if with.series() == without.series() { 3 } else { 2 }))
    }
}
