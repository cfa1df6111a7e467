//! What a symptom means in the light of the rest of the report.

use super::case::Case;
use super::observe::Os;
use super::signs;
use super::symptoms::{Symptom, Weight};
use crate::check::rules;
use crate::model::facts::{Sm, Support};
use crate::model::{Cause, Finding, listed, pattern};

/// `None` if the report does not say which of its causes it has.
pub fn symptom(case: &Case, symptom: &Symptom) -> Option<Finding> {
    let seen = case.seen;
    let has_driver = seen.driver.is_some() || seen.driver_cuda.is_some();
    let as_listed = || (symptom.cause, symptom.meaning.clone());
    let no_driver = || (Cause::DriverNotLoaded, "no NVIDIA driver is to be found".to_owned());
    let no_module = pattern!("kernel driver does not appear|nvidia/version does not exist|Found no NVIDIA driver");
    let (cause, message) = match (symptom.cause, symptom.weight) {
        (Cause::GpuHidden | Cause::DriverTooOld | Cause::DriverNotLoaded, Weight::Likely)
            if symptom.fix.is_empty() && case.lacks_gpu_request() =>
        {
            (Cause::ContainerWithoutGpu, "the container was started without asking for a GPU".into())
        }
        (Cause::DriverNotLoaded, Weight::Likely)
            if symptom.fix.is_empty() && case.is_in_container() && !is_hosts(case) =>
        {
            (Cause::ContainerWithoutGpu, "the driver was not passed into the container".into())
        }
        (Cause::GpuHidden, _) if case.env("CUDA_VISIBLE_DEVICES").is_some_and(|value| !value.starts_with('0')) => {
            (Cause::GpuHidden, "CUDA_VISIBLE_DEVICES names no card that this machine has".into())
        }
        (Cause::GpuHidden, _) if no_module.is_in(case.text) => no_driver(),
        (Cause::GpuHidden, _) if !has_driver && !case.text.contains("CUDA_VISIBLE_DEVICES") => return None,
        (Cause::UvmUnavailable, _) if seen.os == Some(Os::Windows) || seen.wsl => {
            (Cause::DriverNotLoaded, "the Windows driver has stopped, or is damaged".into())
        }
        (Cause::DriverTooOld, Weight::Likely)
            if pattern!(r"(?i)driver version\D{0,24}0(\.0)?\b").is_in(case.text) && !has_driver =>
        {
            no_driver()
        }
        (Cause::NoKernelImage, _) => missing_kernel(case).unwrap_or_else(as_listed),
        (Cause::GpuTooNewForToolkit, _) => unknown_architecture(case).unwrap_or_else(as_listed),
        (Cause::CudnnVersionMismatch, _) if has_own_cudnn(case) => {
            (Cause::LibraryShadowed, "another cuDNN is loaded in place of the one that the framework brings".into())
        }
        // A framework that works has all that it needs, whatever another one that was only imported says.
        (Cause::CudaLibraryMissing, _) if case.works && is_only_tensorflows_import(case) => return None,
        // Without a driver, TensorFlow lists every library that it lacks before it says so.
        (Cause::CudaLibraryMissing | Cause::CudnnMissing, _) if no_module.is_in(case.text) && !has_driver => {
            return None;
        }
        // A framework that works has no use for nvcc, and people try `nvcc -V` only to report it.
        (Cause::NvccNotOnPath, _) if is_only_asked_its_version(case) => {
            let message = "nvcc is not on PATH, which matters only for compiling";
            return Some(case.showing(Finding::warning(symptom.cause, message), &symptom.forms));
        }
        _ => as_listed(),
    };
    let fix = if cause == symptom.cause { &symptom.fix } else { "" };
    Some(case.showing(Finding::error(cause, message).fix(fix), &symptom.forms))
}

/// Whether a fault among the facts is the reason for a symptom that has a cause of its own.
pub fn lies_behind(fact: &Finding, symptom: Cause) -> bool {
    use Cause::*;
    fact.is_error()
        && matches!(
            (fact.cause, symptom),
            (WrongNvccOnPath, GpuTooNewForToolkit | FrameworkToolkitMismatch | HostCompilerUnsupported)
                | (LibraryShadowed, CudnnVersionMismatch)
                | (FrameworkCpuBuild, CudaHomeUnset)
                | (CompatLibraryMismatch, DriverLibraryMismatch)
        )
}

/// Whether it is the container toolkit, on the host, that finds no driver.
fn is_hosts(case: &Case) -> bool {
    case.text.contains("nvidia-container-cli")
}

fn is_only_tensorflows_import(case: &Case) -> bool {
    case.text.contains("Ignore above cudart dlerror") && !case.text.contains("Cannot dlopen some GPU libraries")
}

fn is_only_asked_its_version(case: &Case) -> bool {
    let has_other_symptom = case.symptoms.iter().any(|it| it.cause != Cause::NvccNotOnPath);
    pattern!(r"nvcc (-V|--version)").is_in(case.text)
        && (case.works || has_other_symptom || signs::of_no_gpu().is_in(case.text))
}

/// Whether a wheel has brought a newer cuDNN than the one that was loaded.
fn has_own_cudnn(case: &Case) -> bool {
    let mut wheels = case.seen.python_packages.iter().filter(|(name, _)| name.starts_with("nvidia-cudnn-cu"));
    let loaded = case.seen.cudnn.as_ref();
    wheels.any(|(_, wheel)| {
        loaded
            .zip(crate::model::version::CudnnVersion::leading(&wheel.version))
            .is_some_and(|(loaded, own)| loaded.is_below(&own))
    })
}

/// By the kernels that the framework says that it has.
pub fn by_kernels(text: &str, mut cards: impl Iterator<Item = Sm>) -> Option<(Cause, String)> {
    let code = signs::kernels(text)?;
    let kernels = listed(code.cubins.iter().map(|sm| sm.dotted()), "and");
    cards.find_map(|card| {
        let (cause, what) = match code.support(card) {
            Support::CardTooNew => (Cause::GpuTooNewForFramework, "is too old for"),
            Support::CardTooOld => (Cause::GpuTooOldForFramework, "has dropped"),
            _ => return None,
        };
        Some((cause, format!("this build of the framework {what} an {card} card: its kernels are for {kernels}")))
    })
}

fn missing_kernel(case: &Case) -> Option<(Cause, String)> {
    /// Current builds of every framework start at Turing, and few older builds lack anything else before Ampere.
    const TURING: Sm = Sm(75);
    const BLACKWELL: Sm = Sm(100);
    let named = pattern!(
        r"(?i)capability:? \(?(sm_\d+|\d+\.\d)",
        r"\b(sm_?\d+)\)? (?:is )?not",
        r"architecture: (sm_?\d+)",
        r"\b(?:CC|SM) (\d+\.\d)\b"
    )
    .values(case.text);
    let mut cards: Vec<Sm> =
        case.seen.gpus.iter().map(|gpu| gpu.sm).chain(named.filter_map(|it| it.parse().ok())).collect();
    if cards.is_empty() {
        cards.extend(&case.mentions().cards);
    }
    if signs::kernels(case.text).is_some() {
        return by_kernels(case.text, cards.into_iter());
    }
    let is_framework = pattern!(
        r"(?i)torch|tensorflow|jax|cupy|onnx|paddle|mxnet|vllm|CUDA architecture|CUDA_LAUNCH_BLOCKING",
        r"(?i)ggml|llama|ctranslate|whisper|xgboost|tensorrt|rapids|comfyui|xformers|bitsandbytes"
    );
    // What people compile themselves needs only another flag.
    if !is_framework.is_in(case.text) && pattern!(r"nvcc|-arch|gencode|(?i:\bc?make\b)").is_in(case.text) {
        return None;
    }
    // Someone who has just bought a card also names the one that it replaces.
    let newest = cards.iter().max();
    let card = *newest.filter(|card| **card >= BLACKWELL).or(cards.iter().find(|card| **card < TURING)).or(newest)?;
    Some(match card < TURING {
        true => (
            Cause::GpuTooOldForFramework,
            format!("this build has no kernels for an {card} card, which it has likely dropped"),
        ),
        false => (
            Cause::GpuTooNewForFramework,
            format!("this build has no kernels for an {card} card, which it likely predates"),
        ),
    })
}

/// nvcc says the same of an architecture that it has dropped and of one that it has yet to learn.
fn unknown_architecture(case: &Case) -> Option<(Cause, String)> {
    let asked: Sm = pattern!(r"(?:architecture|Value)\s+\W?(?:sm|compute)_(\d+)").value(case.text)?.parse().ok()?;
    let cuda = case.seen.toolkits.first().map(|toolkit| &toolkit.version).or(case.mentions().toolkits.last());
    let oldest = match cuda {
        // Toolkits from before the tables all know Kepler.
        Some(cuda) => rules::oldest_card(cuda).unwrap_or(Sm(30)),
        // Only toolkits that still have Maxwell word it so.
        None if case.text.contains("option 'gpu-architecture'") => Sm(50),
        None => crate::model::facts::ToolkitRelease::newest().sm_min,
    };
    let nvcc = cuda.map_or("this nvcc".into(), |cuda| format!("nvcc {}", cuda.series()));
    Some(match asked < oldest {
        true => (Cause::GpuTooOldForToolkit, format!("{nvcc} has dropped {asked}, which the build asks for")),
        false => (Cause::GpuTooNewForToolkit, format!("{nvcc} predates {asked}, which the build asks for")),
    })
}
