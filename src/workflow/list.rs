//! Selects the rows of the built-in compatibility tables that `cudabox list` shows.
//!
//! In a row, `None` means that the value is unknown.
//!
//! A CUDA series is a major and minor version, such as 12.9. A recipe is the description of an
//! image that the compatibility rules check. Field names that start with `sm` refer to compute
//! capabilities, which `dotted` formats as in `8.9`.

use std::fmt::Display;

use serde::Serialize;
use serde_json::json;

use super::flag_recipe::recipe_from_flags;
use crate::check;
use crate::model::facts::{
    CudnnRelease, Distro, Framework, FrameworkBuild, Gpu, Sm, ToolkitRelease,
};
use crate::model::version::{
    CudaVersion, CudnnVersion, DriverVersion, GccVersion, GlibcVersion, PythonVersion,
};
use crate::model::{Result, Target};
use crate::recipe::Recipe;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct CudaListing {
    cuda: &'static CudaVersion,
    oldest_driver: &'static DriverVersion,
    /// The oldest driver that can compile this toolkit's PTX.
    ptx_driver: &'static DriverVersion,
    newest_gcc: &'static GccVersion,
    #[serde(rename = "oldest-card")]
    oldest_gpu: String,
    #[serde(rename = "newest-card")]
    newest_gpu: Option<String>,
    os: Vec<String>,
}

#[derive(Serialize)]
pub struct CudnnListing {
    cudnn: &'static CudnnVersion,
    cuda: Vec<String>,
    #[serde(rename = "oldest-card")]
    oldest_gpu: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct GpuListing {
    gpu: &'static str,
    capability: String,
    architecture: &'static str,
    first_cuda: Option<&'static CudaVersion>,
    last_cuda: String,
    last_driver: String,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct FrameworkListing {
    version: String,
    variant: &'static str,
    index: &'static str,
    cuda: CudaVersion,
    oldest_python: &'static PythonVersion,
    newest_python: &'static PythonVersion,
    /// The compute capabilities for which the build contains compiled kernels.
    kernels: Option<Vec<String>>,
    ptx: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct OsListing {
    os: String,
    codename: &'static str,
    first_cuda: &'static CudaVersion,
    last_cuda: String,
    /// The CUDA version that the distribution itself packages.
    own_cuda: Option<&'static CudaVersion>,
    python: &'static PythonVersion,
    glibc: &'static GlibcVersion,
    gcc: Vec<String>,
}

/// What the listed rows must be compatible with.
pub struct ListConstraints<'a> {
    pub gpus: &'a [String],
    pub driver: Option<&'a str>,
    pub cuda: Option<&'a str>,
    pub os: Option<&'a str>,
    pub python: Option<&'a str>,
}

/// Selects the rows that match a name and the [`ListConstraints`].
pub struct ListFilter {
    /// The constraints as a recipe, which the compatibility rules can check.
    recipe: Recipe,
    /// The OS, if the user gave one.
    os: Option<&'static Distro>,
    /// The GPU, OS or version to search for. If it is empty, every row matches.
    name: String,
}

impl ListFilter {
    pub fn new(name: String, constraints: &ListConstraints) -> Result<Self> {
        let ListConstraints {
            gpus,
            driver,
            cuda,
            os,
            python,
        } = *constraints;
        let recipe = recipe_from_flags(
            json!({"os": os, "cuda": cuda, "python": python}),
            gpus,
            driver,
        )?;
        Ok(Self {
            os: os.is_some().then_some(recipe.os),
            recipe,
            name,
        })
    }

    /// Whether `version` starts with the searched `name`. `12.1` matches 12.1.1, but not 12.10.
    fn matches_version(&self, version: impl Display) -> bool {
        self.name.is_empty() || format!("{version}.").starts_with(&format!("{}.", self.name))
    }

    /// Returns the newest release of each CUDA series that fits `recipe`, oldest series first.
    fn toolkits(&self, recipe: &Recipe) -> Vec<&'static ToolkitRelease> {
        let series = recipe.cuda.toolkits[0]
            .version
            .version()
            .map(|version| version.series());
        let fits = |release: &&ToolkitRelease| {
            series
                .as_ref()
                .is_none_or(|series| series.is_prefix_of(&release.cuda))
                && self.os.is_none_or(|os| os.nvidia_repo_has(&release.cuda))
                && check::toolkit_runs(recipe, &release.cuda)
        };
        // `ToolkitRelease::series()` yields the latest release of each series, newest series first.
        let mut releases: Vec<_> = ToolkitRelease::series().filter(fits).collect();
        releases.reverse();
        releases
    }

    pub fn cuda(&self) -> Vec<CudaListing> {
        let series_matches = |newest: &&ToolkitRelease| {
            let mut releases_in_series = ToolkitRelease::all()
                .iter()
                .filter(|other| other.cuda.series() == newest.cuda.series());
            releases_in_series.any(|release| self.matches_version(&release.cuda))
        };
        let to_listing = |release: &'static ToolkitRelease| {
            let systems = Distro::all()
                .iter()
                .filter(|os| os.nvidia_repo_has(&release.cuda));
            CudaListing {
                cuda: &release.cuda,
                oldest_driver: &release.driver_floor,
                ptx_driver: &release.driver_branch,
                newest_gcc: &release.gcc_max,
                oldest_gpu: release.sm_min.dotted(),
                newest_gpu: release.sm_list.last().map(|sm| sm.dotted()),
                os: systems.map(|os| os.codename.clone()).collect(),
            }
        };
        self.toolkits(&self.recipe)
            .into_iter()
            .filter(series_matches)
            .map(to_listing)
            .collect()
    }

    pub fn cudnn(&self) -> Vec<CudnnListing> {
        let toolkits = self.toolkits(&self.recipe);
        let fits = |release: &&CudnnRelease| {
            self.matches_version(&release.cudnn)
                && toolkits
                    .iter()
                    .any(|toolkit| release.cuda_majors.contains(&toolkit.cuda.major()))
                && self.recipe.gpus().all(|gpu| release.runs_on(gpu.sm))
        };
        let to_listing = |release: &'static CudnnRelease| CudnnListing {
            cudnn: &release.cudnn,
            cuda: release
                .cuda_majors
                .iter()
                .map(ToString::to_string)
                .collect(),
            oldest_gpu: release.sm_min.map(Sm::dotted),
        };
        CudnnRelease::all()
            .iter()
            .filter(fits)
            .map(to_listing)
            .collect()
    }

    pub fn gpus(&self) -> Vec<GpuListing> {
        let driver = self
            .recipe
            .targets
            .first()
            .and_then(|target| target.driver.as_ref());
        let has_constraints = driver.is_some()
            || self.os.is_some()
            || self.recipe.cuda.toolkits[0].version.version().is_some();
        let mut one_gpu_recipe = self.recipe.clone();
        let mut runs_any_toolkit = |gpu: &Gpu| {
            one_gpu_recipe.targets = vec![Target {
                gpu: Some(gpu.clone()),
                driver: driver.cloned(),
            }];
            !has_constraints || !self.toolkits(&one_gpu_recipe).is_empty()
        };
        let has_name = |gpu: &Gpu, name: &str| {
            name.parse() == Ok(gpu.sm)
                || name.eq_ignore_ascii_case(&gpu.architecture)
                || gpu.has_in_name(name)
        };
        let is_requested = |gpu: &Gpu| {
            let mut requested_gpus = self.recipe.gpus().peekable();
            (self.name.is_empty() || has_name(gpu, &self.name))
                && (requested_gpus.peek().is_none()
                    || requested_gpus.any(|requested| has_name(gpu, &requested.name)))
        };
        let to_listing = |gpu: &'static Gpu| GpuListing {
            gpu: gpu.short_name(),
            capability: gpu.sm.dotted(),
            architecture: &gpu.architecture,
            first_cuda: gpu.first_cuda.as_ref(),
            last_cuda: last_or_current(gpu.last_cuda.as_ref()),
            last_driver: last_or_current(gpu.last_driver_branch.as_ref()),
        };
        Gpu::all()
            .iter()
            .filter(|gpu| is_requested(gpu) && runs_any_toolkit(gpu))
            .map(to_listing)
            .collect()
    }

    pub fn framework_builds(&self, framework: Framework) -> Vec<FrameworkListing> {
        // Only a Python version with a minor part, such as 3.12, narrows the list.
        let python = self
            .recipe
            .python
            .as_ref()
            .filter(|python| python.parts().len() > 1);
        let python = python.map(|python| python.series());
        let cuda = self.recipe.cuda.toolkits[0].version.version();
        let fits = |build: &&FrameworkBuild| {
            let pythons = &build.python_min..=&build.python_max;
            (self.matches_version(&build.version) || self.name.eq_ignore_ascii_case(&build.variant))
                // A wheel brings its own CUDA, so only the major versions have to match.
                && cuda.is_none_or(|cuda| cuda.major() == build.cuda.major())
                && python.as_ref().is_none_or(|python| pythons.contains(&python))
                && check::build_runs(&self.recipe, build)
        };
        let to_listing = |build: &'static FrameworkBuild| {
            let cubins = &build.code.cubins;
            let is_code_known = !cubins.is_empty();
            FrameworkListing {
                version: build.version.to_string(),
                // A variant is a name such as `cu128`. A build with none needs the image's CUDA.
                variant: if build.variant.is_empty() {
                    "local"
                } else {
                    &build.variant
                },
                index: if build.is_on_default_index(self.recipe.arch) {
                    "pypi"
                } else {
                    "pytorch"
                },
                cuda: build.cuda.series(),
                oldest_python: &build.python_min,
                newest_python: &build.python_max,
                kernels: is_code_known.then(|| cubins.iter().map(|sm| sm.dotted()).collect()),
                ptx: build
                    .code
                    .ptx
                    .map(Sm::dotted)
                    .or_else(|| is_code_known.then(|| "none".into())),
            }
        };
        framework
            .builds()
            .iter()
            .filter(fits)
            .map(to_listing)
            .collect()
    }

    pub fn systems(&self) -> Vec<OsListing> {
        let toolkits = self.toolkits(&self.recipe);
        let named = Distro::find(&self.name);
        let fits = |os: &&Distro| {
            (self.name.is_empty()
                || named == Some(os)
                || self.name.eq_ignore_ascii_case(&os.family.to_string()))
                && self.os.is_none_or(|requested| requested == *os)
                && toolkits
                    .iter()
                    .any(|toolkit| os.nvidia_repo_has(&toolkit.cuda))
        };
        let to_listing = |os: &'static Distro| OsListing {
            os: os.id(),
            codename: &os.codename,
            first_cuda: &os.cuda_min,
            last_cuda: last_or_current(os.cuda_max.as_ref()),
            own_cuda: os.own_cuda.as_ref(),
            python: &os.python_default,
            glibc: &os.glibc,
            gcc: os.gcc_available.iter().map(ToString::to_string).collect(),
        };
        Distro::all().iter().filter(fits).map(to_listing).collect()
    }
}

/// Returns the last supported version, or `current` if support has not ended.
fn last_or_current(last: Option<&impl ToString>) -> String {
    last.map_or("current".into(), ToString::to_string)
}
