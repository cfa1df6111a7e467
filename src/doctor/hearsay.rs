//! Reports that say only that something fails, and name versions in passing that cannot work together.

use super::case::Case;
use super::observe::Mentions;
use super::signs;
use crate::check::rules::{self, Setting};
use crate::model::facts::{Framework, Gpu, Sm, Support};
use crate::model::version::{CudaVersion, DriverVersion};
use crate::model::{Cause, Finding, Target, pattern};

/// The first driver branch of each CUDA from before the tables. From mesonbuild/meson:mesonbuild/modules/cuda.py.
const OLD_FLOORS: [([u32; 2], u32); 8] = [
    ([7, 5], 352),
    ([8, 0], 367),
    ([9, 0], 384),
    ([9, 1], 390),
    ([9, 2], 396),
    ([10, 0], 410),
    ([10, 1], 418),
    ([10, 2], 440),
];

/// From each release of TensorFlow on, the CUDA and the cuDNN whose files it loads by name. Since CUDA 11 those names
/// hold only the major. From tensorflow/docs:site/en/install/source.md.
const TENSORFLOW_LOADS: [([u32; 2], &[u32], u32); 8] = [
    ([1, 0], &[8, 0], 5),
    ([1, 3], &[8, 0], 6),
    ([1, 5], &[9, 0], 7),
    ([1, 13], &[10, 0], 7),
    ([2, 1], &[10, 1], 7),
    ([2, 4], &[11], 8),
    ([2, 15], &[12], 8),
    ([2, 18], &[12], 9),
];

/// Where several versions are named, a rule takes the one that speaks least for it.
pub fn judge(case: &Case) -> Option<Finding> {
    if case.capture.is_some() {
        return None;
    }
    let said = case.mentions();
    // A card that is too new starts, and fails only in its first kernel.
    let fails_in_a_library = signs::of_a_failed_kernel().is_in(case.text);
    let fails = !case.works && (case.fails || signs::of_trouble().is_in(case.text) || !case.complaints().is_empty());
    let (cause, why) = match (fails, fails_in_a_library) {
        (true, _) if signs::of_a_failed_build().is_in(case.text) => build(case, said),
        (true, _) => driver(case, said).or_else(|| card(case, said)).or_else(|| tensorflow(case, said)),
        (_, true) => card(case, said),
        _ => None,
    }?;
    let finding = Finding::error(cause, format!("{why}, to judge by what the text mentions"));
    Some(case.showing(finding, pattern!(r"(?i)(cuda|cudnn|torch|tensorflow|driver|gcc)\D{0,16}\d|[rg]tx ?\d|\bcu\d\d")))
}

type Reason = Option<(Cause, String)>;

fn cards(case: &Case, said: &Mentions) -> Vec<Sm> {
    let printed: Vec<_> = case.seen.gpus.iter().map(|gpu| gpu.sm).collect();
    if printed.is_empty() { said.cards.clone() } else { printed }
}

/// The first CUDA that has code for the card. That of an earlier card of its major will do, but not on Turing.
fn first_cuda(card: Sm) -> Option<CudaVersion> {
    Gpu::of_sm(if card == Sm(75) { card } else { Sm(card.0 / 10 * 10) }).first_cuda
}

fn toolkits(case: &Case, said: &Mentions) -> Vec<CudaVersion> {
    let in_use = case.seen.toolkits.first().filter(|toolkit| toolkit.has_nvcc);
    in_use.map_or_else(|| said.toolkits.clone(), |toolkit| vec![toolkit.version.clone()])
}

/// The CUDAs that the program may run with. torch 2 brings its own, whatever toolkit is installed.
fn runtimes(case: &Case, said: &Mentions) -> Vec<CudaVersion> {
    match &case.seen.torch_cuda {
        Some(cuda) => vec![cuda.clone()],
        None if !said.builds.is_empty() || said.torch.last() >= Some(&[2, 0]) => said.builds.clone(),
        None => toolkits(case, said),
    }
}

fn card(case: &Case, said: &Mentions) -> Reason {
    let runtimes = runtimes(case, said);
    cards(case, said).into_iter().rev().find_map(|card| {
        let first = first_cuda(card)?;
        let too_new = |what: String| Some((Cause::GpuTooNewForFramework, format!("{what} predates an {card} card")));
        if let Some(cuda) = runtimes.last().filter(|cuda| cuda.is_below(&first)) {
            return too_new(format!("CUDA {cuda}"));
        }
        if let Some([major, minor]) = said.torch.last().filter(|release| torch_predates(**release, card)) {
            return too_new(format!("torch {major}.{minor}"));
        }
        if let Some(([major, minor], cuda, _)) = tensorflow_loads(said)
            && cuda.is_below(&first)
        {
            return too_new(format!("TensorFlow {major}.{minor}"));
        }
        let cuda = runtimes.first()?;
        let mut builds = Framework::Torch.builds().iter().rev().filter(|build| build.cuda.series() == *cuda);
        let torch_lacks = !said.builds.is_empty() && builds.next()?.code.support(card) == Support::CardTooOld;
        (torch_lacks || rules::oldest_card(cuda)? > card)
            .then(|| (Cause::GpuTooOldForFramework, format!("builds for CUDA {cuda} have dropped an {card} card")))
    })
}

fn torch_predates(release: [u32; 2], card: Sm) -> bool {
    /// The first torch that was built with CUDA 11.
    const AMPERE: [u32; 2] = [1, 7];
    let builds = Framework::Torch.builds().iter().filter(|build| build.series() == release.map(u64::from));
    let supports: Vec<_> = builds.map(|build| build.code.support(card)).collect();
    match supports.is_empty() {
        true => release < AMPERE && card >= Sm(80),
        false => supports.iter().all(|support| *support == Support::CardTooNew),
    }
}

fn driver(case: &Case, said: &Mentions) -> Reason {
    let cuda = runtimes(case, said).into_iter().next()?;
    let driver = case.seen.driver.as_ref().or(said.drivers.last())?;
    let setting = Setting { arch: case.seen.arch.unwrap_or_default(), compat: false, machine: "this setup" };
    let ruled =
        rules::floor(setting, &Target { gpu: None, driver: Some(driver.clone()) }, &format!("CUDA {cuda}"), &cuda);
    let message = ruled.map(|finding| finding.message).or_else(|| {
        let (_, floor) = OLD_FLOORS.iter().find(|(series, _)| *series == [cuda.major(), cuda.minor()])?;
        (driver.is_below(&DriverVersion::new(&[*floor])))
            .then(|| format!("CUDA {cuda} needs driver {floor} or newer, but this setup has {driver}"))
    })?;
    Some((Cause::DriverTooOld, message))
}

fn tensorflow_loads(said: &Mentions) -> Option<([u32; 2], CudaVersion, u32)> {
    let release = *said.tensorflow.last()?;
    let (_, cuda, cudnn) = TENSORFLOW_LOADS.iter().rfind(|(since, ..)| *since <= release)?;
    Some((release, CudaVersion::new(cuda), *cudnn))
}

fn tensorflow(case: &Case, said: &Mentions) -> Reason {
    let ([major, minor], cuda, cudnn) = tensorflow_loads(said).filter(|_| !case.text.contains("and-cuda"))?;
    let name = format!("TensorFlow {major}.{minor}");
    let present = [toolkits(case, said), said.builds.clone()].concat();
    if let Some(other) = present.last().filter(|_| present.iter().all(|it| !cuda.covers(it) && !it.covers(&cuda))) {
        return Some((Cause::CudaLibraryMissing, format!("{name} loads the libraries of CUDA {cuda}, not {other}")));
    }
    let other = said.cudnns.last().filter(|_| said.cudnns.iter().all(|it| it.major() != cudnn))?;
    Some((Cause::CudnnMissing, format!("{name} loads cuDNN {cudnn}, not {other}")))
}

fn build(case: &Case, said: &Mentions) -> Reason {
    let toolkits = toolkits(case, said);
    let nvcc = toolkits.last()?;
    let own = case.seen.torch_cuda.as_ref().map_or(&said.builds[..], std::slice::from_ref);
    if let Some(first) =
        own.first().filter(|_| own.iter().all(|it| toolkits.iter().all(|nvcc| nvcc.major() != it.major())))
    {
        let message =
            format!("an extension is compiled with nvcc {nvcc}, but the framework was built with CUDA {first}");
        return Some((Cause::FrameworkToolkitMismatch, message));
    }
    if let Some(refusal) = said.gccs.first().and_then(|gcc| rules::against_gcc(nvcc, gcc)) {
        return Some((refusal.cause, refusal.message));
    }
    let card =
        cards(case, said).into_iter().find(|card| first_cuda(*card).is_some_and(|first| nvcc.is_below(&first)))?;
    Some((Cause::GpuTooNewForToolkit, format!("nvcc {nvcc} predates an {card} card")))
}
