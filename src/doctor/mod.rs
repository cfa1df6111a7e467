//! From a capture or pasted text to the likeliest cause. This is pure, and nothing in the text is ever run.
//!
//! Evidence is taken in this order: what rules CUDA out altogether, messages that have one cause, what follows from
//! the facts by `check`'s rules, messages that have several causes, versions named in passing, and last, mere hints.

pub mod capture;
mod case;
mod compiling;
pub mod diff;
mod hearsay;
mod host;
mod loader;
mod manager;
pub mod observe;
mod remedies;
mod signs;
mod stack;
mod symptoms;
#[cfg(test)]
mod tests;
mod weigh;

pub use remedies::fix_in_image;

use crate::doctor::capture::Capture;
use crate::model::facts::Sm;
use crate::model::{Cause, Finding, Result, pattern};
use case::Case;
use observe::Observed;
use symptoms::Weight;

pub struct Diagnosis {
    pub seen: Observed,
    /// Likeliest first.
    pub findings: Vec<Finding>,
    pub verdict: Verdict,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Faulty,
    Healthy,
    NotEnough { ask: &'static str, unexplained: Vec<String> },
    NothingAboutCuda,
}

pub fn diagnose(text: &str) -> Result<Diagnosis> {
    let capture = Capture::find(text)?;
    let seen = capture.as_ref().map_or_else(|| observe::read(text), |capture| capture.observed(text));
    let tidied = observe::tidy(text);
    let case = Case::new(&tidied, &seen, capture);
    let mut findings = findings(&case);
    let verdict = verdict(&case, &mut findings);
    Ok(Diagnosis { seen, findings, verdict })
}

fn findings(case: &Case) -> Vec<Finding> {
    let of_weight =
        |weight| case.symptoms.iter().filter(move |it| it.weight == weight).filter_map(|it| weigh::symptom(case, it));
    let mut found = Vec::from_iter(stack::platform(case));
    if found.is_empty() {
        let facts = [host::judge(case), loader::judge(case), stack::judge(case)].concat();
        let sure: Vec<_> = of_weight(Weight::Sure).collect();
        // The facts say it more exactly than a message does, and the message proves that it matters.
        let sharpened = |symptom: &Finding| match facts.iter().find(|fact| fact.cause == symptom.cause) {
            Some(fact) if !fact.is_error() && fact.cause != Cause::HostCompilerUnsupported => symptom.clone(),
            Some(fact) => Finding { message: fact.message.clone(), fix: fact.fix.clone(), ..symptom.clone() },
            None => symptom.clone(),
        };
        found.extend(facts.iter().filter(|fact| sure.iter().any(|it| weigh::lies_behind(fact, it.cause))).cloned());
        found.extend(sure.iter().map(sharpened));
        found.extend(facts.iter().cloned());
        if !found.iter().any(Finding::is_error) {
            let likely = of_weight(Weight::Likely).next().or_else(|| hearsay::judge(case));
            found.extend(likely.or_else(|| of_weight(Weight::Possible).next()));
        }
    }
    found.sort_by_key(|finding| finding.severity);

    let mut told: Vec<Finding> = Vec::new();
    for mut finding in found {
        if finding.fix.is_empty() {
            finding.fix = remedies::fix_on_machine(finding.cause, case.seen);
        }
        match told.iter_mut().find(|first| first.cause == finding.cause) {
            Some(first) => finding.output.into_iter().for_each(|line| {
                if first.output.len() < 4 && !first.output.contains(&line) {
                    first.output.push(line);
                }
            }),
            None => told.push(finding),
        }
    }
    told
}

fn verdict(case: &Case, findings: &mut Vec<Finding>) -> Verdict {
    if findings.iter().any(Finding::is_error) {
        return Verdict::Faulty;
    }
    let seen = case.seen;
    let subject = pattern!(r"(?i)cuda|cudnn|cublas|nvidia|nvcc|nccl|tensorrt|\bgpus?\b");
    if case.capture.is_none() && seen.gpu_names.is_empty() && seen.driver.is_none() && !subject.is_in(case.text) {
        return Verdict::NothingAboutCuda;
    }
    let own_faults = signs::of_the_program().lines(case.text);
    if !own_faults.is_empty() {
        let note =
            Finding::note(Cause::ProgramFault, "the program reached the GPU: this error is its own, not the setup's");
        let fix =
            "for memory, use a smaller batch or model; otherwise run it with CUDA_LAUNCH_BLOCKING=1 to find the line";
        findings.push(Finding { output: own_faults, ..note.fix(fix) });
        return Verdict::Healthy;
    }
    let unexplained = case.complaints();
    let harmless = signs::of_no_consequence().lines(case.text);
    if !harmless.is_empty() && unexplained.is_empty() && !case.fails {
        let note = Finding::note(Cause::Harmless, "setups that work print this too");
        findings.push(Finding { output: harmless, ..note.fix("nothing needs to be done about it") });
        return Verdict::Healthy;
    }
    let has_driver = seen.driver.is_some() || seen.driver_cuda.is_some();
    let is_whole = case.capture.as_ref().is_some_and(Capture::is_whole);
    let has_kernels = !seen.gpus.is_empty() && signs::kernels(case.text).is_some();
    // Both versions come from nvidia-smi. One alone may be what someone typed beside a complaint.
    let has_answered = seen.driver.is_some() && seen.driver_cuda.is_some();
    let answers = has_answered || (has_driver && !signs::of_trouble().is_in(case.text));
    if case.works || (unexplained.is_empty() && (is_whole || has_kernels || (answers && case.capture.is_none()))) {
        if !unexplained.is_empty() {
            let warning =
                Finding::warning(Cause::Unexplained, "CUDA starts, and no known fault of a setup explains this");
            findings.push(Finding { output: unexplained, ..warning.fix("`cudabox capture` shows more of the setup") });
        }
        return Verdict::Healthy;
    }
    let ask = match () {
        _ if case.capture.is_some() && !is_whole => "cudabox capture",
        _ if is_whole => "CUDA_LAUNCH_BLOCKING=1 COMMAND-THAT-FAILS",
        _ if !has_driver => "nvidia-smi",
        _ if seen.torch_cuda.is_none() && case.text.contains("torch") => "python -m torch.utils.collect_env",
        _ => "cudabox capture",
    };
    Verdict::NotEnough { ask, unexplained }
}

/// Why a check failed in an image that has these cards attached.
pub fn cause_in_image(output: &str, cards: &[Sm]) -> Option<Cause> {
    // With no GPU attached, frameworks are right to find no driver.
    let mut causes = symptoms::shown_in(output).filter(|it| it.weight != Weight::Possible).map(|symptom| symptom.cause);
    let cause = causes.find(|cause| *cause != Cause::DriverNotLoaded || !cards.is_empty())?;
    let by_kernels = || weigh::by_kernels(output, cards.iter().copied()).map(|(cause, _)| cause);
    Some(if cause == Cause::NoKernelImage { by_kernels().unwrap_or(cause) } else { cause })
}

/// What is plainly stated, in the order of the stack.
pub fn facts(seen: &Observed) -> Vec<(&'static str, String)> {
    let package = |name: &str| Some(seen.python_packages.get(name)?.version.split('+').next()?.to_owned());
    let gpu = match seen.gpu_names.as_slice() {
        [only] if !only.ends_with("...") => Some(only.clone()),
        _ => None,
    };
    let facts = [
        ("os", seen.os.as_ref().map(|os| os.id())),
        ("gpu", gpu),
        ("driver", seen.driver.as_ref().map(ToString::to_string)),
        ("toolkit", seen.toolkits.first().map(|toolkit| toolkit.version.series().to_string())),
        ("gcc", seen.gcc.clone()),
        ("cudnn", seen.cudnn.as_ref().map(|cudnn| cudnn.cut(3).to_string())),
        ("python", seen.python.as_ref().map(|python| python.series().to_string())),
        ("torch", package("torch")),
        ("torch_cuda", seen.torch_cuda.as_ref().map(|cuda| cuda.series().to_string())),
        ("tensorflow", package("tensorflow").or_else(|| package("tensorflow-gpu"))),
        ("jax", package("jax")),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
