//! Ranks the findings of all checks, and interprets each symptom in the context of its report.
//!
//! A report is the text that is diagnosed: pasted output, or a capture. A capture is the output of
//! cudabox's script that describes a machine or an image. A finding is an error, warning or note
//! for the user. A symptom is a known error message from `symptoms.toml`. A cause is the id of a
//! kind of problem.
//!
//! A rule is a check of the report's versions or settings. A symptom's weight says how strongly it
//! points to its cause: `Sure`, `Likely` or `Possible`. Its `forms` is the pattern that matches its
//! wordings, and its `meaning` is the message for the user.

use super::evidence::Evidence;
use super::observe::Os;
use super::symptoms::{Symptom, Weight};
use super::{kernel_module, loader, markers, remedies, stack, version_mentions};
use crate::check::rules;
use crate::model::facts::{KernelSupport, Sm, ToolkitRelease};
use crate::model::version::CudnnVersion;
use crate::model::{Cause, Finding, join_words, pattern};

/// The most lines of the report that are quoted under one finding.
const MAX_QUOTED_LINES: usize = 4;

/// Returns one finding for each cause that the report shows, with the likeliest first.
pub fn ranked_findings(evidence: &Evidence) -> Vec<Finding> {
    let mut findings = match stack::check_platform(evidence) {
        Some(unsupported) => vec![unsupported],
        None => collect_findings(evidence),
    };
    // The sort is stable, so findings of equal severity stay in order of confidence.
    findings.sort_by_key(|finding| finding.severity);

    for finding in &mut findings {
        if finding.fix.is_empty() {
            finding.fix = remedies::fix_on_machine(finding.cause, evidence.observed);
        }
    }
    merge_by_cause(findings)
}

/// Collects findings in order of confidence. Weak evidence is used only if no error is found.
fn collect_findings(evidence: &Evidence) -> Vec<Finding> {
    let symptoms_of_weight = |weight| {
        evidence
            .symptoms
            .iter()
            .filter(move |symptom| symptom.weight == weight)
            .filter_map(|symptom| interpret_symptom(evidence, symptom))
    };
    let from_rules = [
        kernel_module::check(evidence),
        loader::check(evidence),
        stack::check(evidence),
    ]
    .concat();
    let from_symptoms: Vec<_> = symptoms_of_weight(Weight::Sure).collect();

    let root_causes = from_rules.iter().filter(|finding| {
        from_symptoms
            .iter()
            .any(|symptom| is_root_cause(finding, symptom.cause))
    });
    let mut findings: Vec<_> = root_causes.cloned().collect();
    findings.extend(
        from_symptoms
            .iter()
            .map(|symptom| with_rule_details(symptom, &from_rules)),
    );
    findings.extend(from_rules);

    if !findings.iter().any(Finding::is_error) {
        let best_guess = symptoms_of_weight(Weight::Likely)
            .next()
            .or_else(|| version_mentions::check(evidence))
            .or_else(|| symptoms_of_weight(Weight::Possible).next());
        findings.extend(best_guess);
    }
    findings
}

/// Copies the message and fix from a rule's finding of the same cause into a symptom's finding. The
/// rule's message has the exact versions, and the symptom proves that the problem has an effect.
fn with_rule_details(symptom: &Finding, from_rules: &[Finding]) -> Finding {
    match from_rules.iter().find(|rule| rule.cause == symptom.cause) {
        Some(rule) if rule.is_error() || rule.cause == Cause::HostCompilerUnsupported => Finding {
            message: rule.message.clone(),
            fix: rule.fix.clone(),
            ..symptom.clone()
        },
        _ => symptom.clone(),
    }
}

/// Keeps the first finding of each cause, and adds the quoted lines of later ones to it.
fn merge_by_cause(findings: Vec<Finding>) -> Vec<Finding> {
    let mut merged: Vec<Finding> = Vec::new();
    for finding in findings {
        let Some(first) = merged.iter_mut().find(|first| first.cause == finding.cause) else {
            merged.push(finding);
            continue;
        };
        for line in finding.output {
            if first.output.len() < MAX_QUOTED_LINES && !first.output.contains(&line) {
                first.output.push(line);
            }
        }
    }
    merged
}

/// Turns a symptom into a finding, choosing among its possible causes by the rest of the report.
/// Returns `None` if the report does not show which cause applies, or shows that it is harmless.
fn interpret_symptom(evidence: &Evidence, symptom: &Symptom) -> Option<Finding> {
    let observed = evidence.observed;
    let has_driver = evidence.has_driver();
    let default_explanation = || (symptom.cause, symptom.meaning.clone());
    let no_driver = || {
        (
            Cause::DriverNotLoaded,
            "no NVIDIA driver was found".to_owned(),
        )
    };
    let missing_kernel_module = pattern!(
        "kernel driver does not appear|nvidia/version does not exist|Found no NVIDIA driver"
    );
    let (cause, message) = match (symptom.cause, symptom.weight) {
        (Cause::GpuHidden | Cause::DriverTooOld | Cause::DriverNotLoaded, Weight::Likely)
            if symptom.fix.is_empty() && evidence.lacks_gpu_request() =>
        {
            (
                Cause::ContainerWithoutGpu,
                "the container was started without asking for a GPU".into(),
            )
        }
        (Cause::DriverNotLoaded, Weight::Likely)
            if symptom.fix.is_empty() && evidence.is_in_container() && !is_host_error(evidence) =>
        {
            (
                Cause::ContainerWithoutGpu,
                "the driver was not passed into the container".into(),
            )
        }
        (Cause::GpuHidden, _)
            if evidence
                .env("CUDA_VISIBLE_DEVICES")
                .is_some_and(|value| !value.starts_with('0')) =>
        {
            (
                Cause::GpuHidden,
                "CUDA_VISIBLE_DEVICES names no GPU that this machine has".into(),
            )
        }
        (Cause::GpuHidden, _) if missing_kernel_module.is_match(evidence.text) => no_driver(),
        (Cause::GpuHidden, _) if !has_driver && !evidence.text.contains("CUDA_VISIBLE_DEVICES") => {
            return None;
        }
        (Cause::UvmUnavailable, _) if observed.os == Some(Os::Windows) || observed.wsl => (
            Cause::DriverNotLoaded,
            "the Windows driver has stopped, or is damaged".into(),
        ),
        // A `driver version` of 0 or 0.0 means that there is no driver.
        (Cause::DriverTooOld, Weight::Likely)
            if pattern!(r"(?i)driver version\D{0,24}0(\.0)?\b").is_match(evidence.text)
                && !has_driver =>
        {
            no_driver()
        }
        (Cause::NoKernelImage, _) => {
            explain_missing_kernel(evidence).unwrap_or_else(default_explanation)
        }
        (Cause::GpuTooNewForToolkit, _) => {
            explain_unknown_architecture(evidence).unwrap_or_else(default_explanation)
        }
        (Cause::CudnnVersionMismatch, _) if bundles_newer_cudnn(evidence) => (
            Cause::LibraryShadowed,
            "another cuDNN is loaded in place of the one that the framework bundles".into(),
        ),
        // If one framework works, a warning that TensorFlow prints on import is irrelevant.
        (Cause::CudaLibraryMissing, _)
            if evidence.cuda_works && is_tensorflow_import_warning(evidence) =>
        {
            return None;
        }
        // Without a driver, TensorFlow first reports every library as missing.
        (Cause::CudaLibraryMissing | Cause::CudnnMissing, _)
            if missing_kernel_module.is_match(evidence.text) && !has_driver =>
        {
            return None;
        }
        // Frameworks do not need nvcc, and people often run `nvcc -V` only for their report.
        (Cause::NvccNotOnPath, _) if is_nvcc_version_query(evidence) => {
            let message = "nvcc is not on PATH, which matters only for compiling";
            return Some(
                evidence.quote_lines(Finding::warning(symptom.cause, message), &symptom.forms),
            );
        }
        _ => default_explanation(),
    };
    // The symptom's fix suits only its own cause. `ranked_findings` replaces an empty fix with the
    // cause's usual one.
    let fix = if cause == symptom.cause {
        &symptom.fix
    } else {
        ""
    };
    Some(evidence.quote_lines(Finding::error(cause, message).with_fix(fix), &symptom.forms))
}

/// Returns whether `finding`, which comes from a rule, is the underlying reason for `symptom`.
fn is_root_cause(finding: &Finding, symptom: Cause) -> bool {
    finding.is_error()
        && matches!(
            (finding.cause, symptom),
            (
                Cause::WrongNvccOnPath,
                Cause::GpuTooNewForToolkit
                    | Cause::FrameworkToolkitMismatch
                    | Cause::HostCompilerUnsupported
            ) | (Cause::LibraryShadowed, Cause::CudnnVersionMismatch)
                | (Cause::FrameworkCpuBuild, Cause::CudaHomeUnset)
                | (Cause::CompatLibraryMismatch, Cause::DriverLibraryMismatch)
        )
}

/// Returns whether the error comes from the NVIDIA Container Toolkit, which runs on the host.
fn is_host_error(evidence: &Evidence) -> bool {
    evidence.text.contains("nvidia-container-cli")
}

/// Returns whether the only missing library is the cudart that TensorFlow warns about on import.
fn is_tensorflow_import_warning(evidence: &Evidence) -> bool {
    evidence.text.contains("Ignore above cudart dlerror")
        && !evidence.text.contains("Cannot dlopen some GPU libraries")
}

/// Returns whether nvcc was run only to print its version, in a report about something else.
fn is_nvcc_version_query(evidence: &Evidence) -> bool {
    let has_other_symptom = evidence
        .symptoms
        .iter()
        .any(|symptom| symptom.cause != Cause::NvccNotOnPath);
    pattern!(r"nvcc (-V|--version)").is_match(evidence.text)
        && (evidence.cuda_works
            || has_other_symptom
            || markers::no_gpu_found().is_match(evidence.text))
}

/// Returns whether an installed wheel bundles a newer cuDNN than the one that was loaded.
fn bundles_newer_cudnn(evidence: &Evidence) -> bool {
    let Some(loaded) = &evidence.observed.cudnn else {
        return false;
    };
    evidence
        .observed
        .python_packages
        .iter()
        .filter(|(name, _)| name.starts_with("nvidia-cudnn-cu"))
        .filter_map(|(_, wheel)| CudnnVersion::parse_prefix(&wheel.version))
        .any(|bundled| loaded.is_below(&bundled))
}

/// Returns the cause and a message if the kernel architectures that a framework lists in `text` do
/// not cover one of `gpus`.
pub fn check_listed_kernels(
    text: &str,
    mut gpus: impl Iterator<Item = Sm>,
) -> Option<(Cause, String)> {
    let compiled_code = markers::listed_kernels(text)?;
    let kernels = join_words(compiled_code.cubins.iter().map(|sm| sm.dotted()), "and");
    gpus.find_map(|gpu| {
        let (cause, problem) = match compiled_code.support(gpu) {
            KernelSupport::GpuTooNew => (Cause::GpuTooNewForFramework, "is too old for"),
            KernelSupport::GpuTooOld => (Cause::GpuTooOldForFramework, "no longer supports"),
            _ => return None,
        };
        Some((
            cause,
            format!(
                "this build of the framework {problem} an {gpu} GPU: its kernels are for {kernels}"
            ),
        ))
    })
}

/// Decides whether a "no kernel image" error means that the GPU is too new or too old.
fn explain_missing_kernel(evidence: &Evidence) -> Option<(Cause, String)> {
    /// Current builds of every framework need Turing or newer, and older builds rarely lack any
    /// architecture before Ampere.
    const TURING: Sm = Sm(75);
    const BLACKWELL: Sm = Sm(100);
    // Matches `capability 8.6`, `sm_120 is not`, `architecture: sm_35` or `CC 6.1`.
    let named_architectures = pattern!(
        r"(?i)capability:? \(?(sm_\d+|\d+\.\d)",
        r"\b(sm_?\d+)\)? (?:is )?not",
        r"architecture: (sm_?\d+)",
        r"\b(?:CC|SM) (\d+\.\d)\b"
    )
    .values(evidence.text);
    let mut gpus: Vec<Sm> = evidence
        .observed
        .gpus
        .iter()
        .map(|gpu| gpu.sm)
        .chain(named_architectures.filter_map(|name| name.parse().ok()))
        .collect();
    if gpus.is_empty() {
        gpus.extend(&evidence.mentions().gpus);
    }
    if markers::listed_kernels(evidence.text).is_some() {
        return check_listed_kernels(evidence.text, gpus.into_iter());
    }
    let framework_name = pattern!(
        r"(?i)torch|tensorflow|jax|cupy|onnx|paddle|mxnet|vllm|CUDA architecture|CUDA_LAUNCH_BLOCKING",
        r"(?i)ggml|llama|ctranslate|whisper|xgboost|tensorrt|rapids|comfyui|xformers|bitsandbytes"
    );
    // Code that users compile themselves only needs another `-arch` flag.
    if !framework_name.is_match(evidence.text)
        && pattern!(r"nvcc|-arch|gencode|(?i:\bc?make\b)").is_match(evidence.text)
    {
        return None;
    }
    // Someone who has just bought a GPU often mentions the one that it replaces as well.
    let newest = gpus.iter().max();
    let gpu = *newest
        .filter(|gpu| **gpu >= BLACKWELL)
        .or(gpus.iter().find(|gpu| **gpu < TURING))
        .or(newest)?;
    if gpu < TURING {
        let message =
            format!("this build has no kernels for an {gpu} GPU, which it has likely dropped");
        Some((Cause::GpuTooOldForFramework, message))
    } else {
        let message =
            format!("this build has no kernels for an {gpu} GPU, which it likely predates");
        Some((Cause::GpuTooNewForFramework, message))
    }
}

/// Decides whether an architecture that nvcc rejects is too old or too new for it. nvcc prints the
/// same error in both cases.
fn explain_unknown_architecture(evidence: &Evidence) -> Option<(Cause, String)> {
    // Matches `Unsupported gpu architecture 'compute_120'` or `Value 'sm_30' is not defined`.
    let requested_sm: Sm = pattern!(r"(?:architecture|Value)\s+\W?(?:sm|compute)_(\d+)")
        .value(evidence.text)?
        .parse()
        .ok()?;
    let cuda = evidence
        .observed
        .toolkits
        .first()
        .map(|toolkit| &toolkit.version)
        .or(evidence.mentions().toolkits.last());
    let oldest_supported_sm = match cuda {
        // Every toolkit that is older than the fact tables supports Kepler.
        Some(cuda) => rules::oldest_supported_sm(cuda).unwrap_or(Sm(30)),
        // Only toolkits that still support Maxwell use this wording.
        None if evidence.text.contains("option 'gpu-architecture'") => Sm(50),
        None => ToolkitRelease::newest().sm_min,
    };
    let nvcc_name = cuda.map_or("this nvcc".into(), |cuda| format!("nvcc {}", cuda.series()));
    if requested_sm < oldest_supported_sm {
        Some((
            Cause::GpuTooOldForToolkit,
            format!("{nvcc_name} has dropped {requested_sm}, which the build asks for"),
        ))
    } else {
        Some((
            Cause::GpuTooNewForToolkit,
            format!("{nvcc_name} predates {requested_sm}, which the build asks for"),
        ))
    }
}
