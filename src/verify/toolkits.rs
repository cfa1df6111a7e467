//! The checks of one toolkit and of the libraries that go with it.

use futures::future::try_join_all;

use super::bench::Bench;
use super::check::{Check, Status, file_name, labelled};
use super::nvcc::{self, Probes};
use super::survey::{Library, Toolkit};
use crate::host::docker::Exec;
use crate::model::facts::ToolkitRelease;
use crate::model::{Cause, Result};
use crate::recipe::Recipe;

/// Asks the loader for a library and prints what it mapped, as a probe would. It needs no compiler and no GPU.
const LOAD: &str =
    r#"while read -r line; do case $line in */*.so*) echo "loaded: /${line#*/}"; esac; done </proc/self/maps"#;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Probe {
    Hello,
    DeviceQuery,
    Cublas,
    Cudnn,
    Nccl,
}

impl Probe {
    /// The shared library that it opens.
    fn library(self) -> Option<&'static str> {
        match self {
            Self::Hello => Some("cudart"),
            Self::DeviceQuery => None,
            Self::Cublas => Some("cublas"),
            Self::Cudnn => Some("cudnn"),
            Self::Nccl => Some("nccl"),
        }
    }

    fn library_is_promised(self, recipe: &Recipe) -> bool {
        match self {
            Self::Hello => !is_in_wheels(recipe),
            Self::DeviceQuery => false,
            // NVIDIA's `base` images have the runtime alone.
            Self::Cublas => recipe.cuda.profile.has_libraries() && !recipe.has_cuda_from_base(),
            Self::Cudnn => recipe.cudnn.is_some(),
            Self::Nccl => recipe.nccl.is_some(),
        }
    }
}

/// Whether the base's CUDA may be only the one in its frameworks' wheels, as in PyTorch's runtime images.
fn is_in_wheels(recipe: &Recipe) -> bool {
    recipe.has_cuda_from_base() && !recipe.cuda.profile.has_nvcc()
}

/// A failed check for each toolkit that the recipe promises and the image lacks.
pub fn missing<'a>(bench: &'a Bench) -> impl Iterator<Item = Check> + 'a {
    let promised = bench
        .recipe
        .iter()
        .filter(|recipe| !is_in_wheels(recipe))
        .flat_map(|recipe| recipe.cuda.toolkits.iter().enumerate());
    promised.filter_map(|(position, wanted)| {
        let series = wanted.version.version().map(|version| version.series());
        let is_it = |toolkit: &Toolkit| {
            series.as_ref().is_none_or(|series| toolkit.version.as_ref().is_some_and(|found| series.covers(found)))
        };
        let name = if position == 0 { "cuda".into() } else { format!("cuda-{}", wanted.version) };
        let lacking = !bench.survey.toolkits.iter().any(is_it);
        lacking.then(|| Check::broken_promise(&name, Cause::CudaLibraryMissing, &format!("CUDA {}", wanted.version)))
    })
}

/// Also gives the probes, for the checks of tools.
pub async fn check(bench: &Bench<'_>, toolkit: &Toolkit, borrowed: Option<Probes>) -> Result<(Probes, Vec<Check>)> {
    let mut checks = Vec::new();
    let probes = match &toolkit.nvcc {
        Some(nvcc) => {
            let (check, probes) = nvcc::check(bench, toolkit, nvcc).await?;
            checks.push(check);
            probes
        }
        None => {
            if bench.recipe.as_ref().is_some_and(|recipe| recipe.cuda.profile.has_nvcc()) {
                checks.push(Check::broken_promise(&toolkit.name_of("nvcc"), Cause::ToolUnavailable, "nvcc"));
            }
            borrowed.unwrap_or_else(|| Err("the image has no nvcc".into()))
        }
    };
    let wanted = match toolkit.is_default {
        true => &[Probe::Hello, Probe::DeviceQuery, Probe::Cublas, Probe::Cudnn, Probe::Nccl][..],
        false => &[Probe::Hello, Probe::Cublas],
    };
    let results = try_join_all(wanted.iter().map(|probe| run(bench, toolkit, *probe, &probes))).await?;
    checks.extend(results.into_iter().flatten());
    // Tools would only fail with it, and less clearly.
    let hello_failed = checks.iter().any(|check| check.name == "hello" && check.status == Status::Failed);
    Ok((if hello_failed { Err("`hello` failed".into()) } else { probes }, checks))
}

/// Nothing, for a library that is neither found nor promised.
async fn run(bench: &Bench<'_>, toolkit: &Toolkit, probe: Probe, probes: &Probes) -> Result<Option<Check>> {
    let name = toolkit.name_of(&probe.to_string());
    let mut library = probe.library().and_then(|stem| bench.survey.library(stem, toolkit));
    if bench.recipe.as_ref().is_some_and(|recipe| probe.library_is_promised(recipe)) {
        let Some(library) = &mut library else {
            let cause = if probe == Probe::Cudnn { Cause::CudnnMissing } else { Cause::CudaLibraryMissing };
            return Ok(Some(Check::broken_promise(
                &name,
                cause,
                &format!("lib{}", probe.library().unwrap_or_default()),
            )));
        };
        // The promise is that programs find it unaided.
        library.folder.take_if(|_| toolkit.is_default);
    }
    if library.is_none() && ![Probe::Hello, Probe::DeviceQuery].contains(&probe) {
        return Ok(None);
    }
    let program = match probes {
        Ok(programs) if bench.has_gpu => &programs.plain,
        _ => {
            let why = probes.as_ref().err().filter(|_| bench.has_gpu).map_or("no GPU", String::as_str);
            return load(bench, &name, library.as_ref(), why).await.map(Some);
        }
    };

    let exec = Exec::new([program, &probe.to_string()]).args(library.iter().map(|library| &library.name));
    let folder = library.as_ref().and_then(|library| library.folder.as_deref());
    let (mut check, ran) = bench.probe(&name, bench.preferring(folder, exec)).await?;
    if probe == Probe::DeviceQuery && check.status == Status::Passed {
        check.listing = ran.output.split_once("\nresult: ").map(|(listing, _)| listing.into());
    }
    Ok(Some(dropped_card(bench, toolkit, &check).unwrap_or(check)))
}

/// The same failure, better explained, if the toolkit no longer builds for one of the cards.
fn dropped_card(bench: &Bench, toolkit: &Toolkit, check: &Check) -> Option<Check> {
    let release = ToolkitRelease::of(toolkit.version.as_ref()?).filter(|_| check.status == Status::Failed)?;
    let card = bench.survey.cards.iter().find(|card| card.sm.is_some_and(|sm| sm < release.sm_min))?;
    let what = format!("{}; CUDA {} starts at {}", check.summary, release.cuda.series(), release.sm_min);
    let fix = format!("name the {} under the recipe's `targets`, with `cuda: auto`", card.name);
    Some(Check::failed(&check.name, Cause::GpuTooOldForToolkit, &what, &fix))
}

/// What is left to try when the probe cannot run.
async fn load(bench: &Bench<'_>, name: &str, library: Option<&Library>, why: &str) -> Result<Check> {
    let Some(library) = library else { return Ok(Check::not_tested(name, why)) };
    let exec = Exec::script(r#"LD_PRELOAD=$1 exec /bin/sh -c "$2""#, &[&library.name, LOAD]);
    let ran = bench.run(bench.preferring(library.folder.as_deref(), exec)).await?;
    // The loader only warns about a library that it cannot preload.
    let stem = library.name.split_inclusive(".so").next().unwrap_or_default();
    Ok(match ran.succeeded() && labelled(&ran.output, "loaded").any(|path| file_name(path).starts_with(stem)) {
        true => Check::not_tested(name, format!("{why}; {} loads", library.name)).with_libraries(&ran.output),
        false => bench.failure(name, &ran),
    })
}
