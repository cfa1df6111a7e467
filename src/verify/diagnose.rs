//! From what a failed check printed to its cause.

use super::check::{Check, labelled, last_line};
use super::survey::Card;
use crate::doctor;
use crate::host::docker::{Ending, Ran};
use crate::model::{Cause, Finding, last_lines, listed};

fn cause_of(output: &str, cards: &[Card]) -> (Cause, &'static str) {
    let cards: Vec<_> = cards.iter().filter_map(|card| card.sm).collect();
    let cause = doctor::cause_in_image(output, &cards).unwrap_or(Cause::CheckFailed);
    (cause, doctor::fix_in_image(cause))
}

/// The checks' findings, with those that failed for one cause told as one.
pub fn findings(checks: &[Check]) -> Vec<Finding> {
    let mut groups: Vec<(&Finding, Vec<&Check>)> = Vec::new();
    for (check, finding) in checks.iter().filter_map(|check| Some((check, check.finding.as_ref()?))) {
        // Failures of no known cause may have nothing in common.
        let is_known = finding.is_error() && finding.cause != Cause::CheckFailed;
        let is_alike = |first: &Finding| first.is_error() && (first.cause, &first.fix) == (finding.cause, &finding.fix);
        match groups.iter_mut().find(|(first, _)| is_known && is_alike(first)) {
            Some((_, alike)) => alike.push(check),
            None => groups.push((finding, vec![check])),
        }
    }
    let as_one = |(first, checks): (&Finding, Vec<&Check>)| match checks.as_slice() {
        [_] => first.clone(),
        _ => {
            let names = listed(checks.iter().map(|check| format!("`{}`", check.name)), "and");
            Finding { message: format!("the checks {names} failed: {}", checks[0].summary), ..first.clone() }
        }
    };
    groups.into_iter().map(as_one).collect()
}

pub fn failure(name: &str, ran: &Ran, cards: &[Card]) -> Check {
    let told = |line: &&str| !["loaded: ", "kernels: "].iter().any(|label| line.starts_with(label));
    let shown = ran.output.lines().filter(told).collect::<Vec<_>>().join("\n");
    let stated = labelled(&shown, "error").last();
    let complaint = stated.or_else(|| shown.lines().find(|line| line.to_lowercase().contains("error:")));
    let what = match (ran.ending, last_line(complaint.unwrap_or(&shown))) {
        (Ending::TimedOut(limit), _) => format!("it did not finish in {} s", limit.as_secs()),
        (Ending::Exited(status), Some(line)) if stated.is_some() || (status == 0 && complaint.is_some()) => line,
        (Ending::Exited(0), _) => "it ended without the expected result".into(),
        (Ending::Exited(status), Some(line)) => format!("exit status {status}: {line}"),
        (Ending::Exited(status), None) => format!("exit status {status}"),
    };
    let (cause, fix) = cause_of(&ran.output, cards);
    let mut check = Check::failed(name, cause, &what, fix).with_libraries(&ran.output);
    let mut lines = last_lines(&shown);
    lines.retain(|line| !what.ends_with(line.trim_start_matches("error: ").trim()));
    check.finding.iter_mut().for_each(|finding| finding.output = lines.clone());
    check
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::facts::Sm;

    fn cause(output: &str, sm: u16) -> String {
        let card = Card { name: String::new(), driver: String::new(), sm: Some(Sm(sm)), exclusive: false };
        cause_of(output, &[card]).0.to_string()
    }

    #[test]
    fn the_cause_follows_from_the_error() {
        for (output, expected) in [
            ("error: CUDA error 34 from cudaGetDeviceCount", "stub-library-loaded"),
            ("error: CUDA error 35 from x\nloaded: /usr/local/cuda/lib64/stubs/libcuda.so", "stub-library-loaded"),
            ("error: CUDA error 35 from cudaGetDeviceCount", "driver-too-old"),
            ("error: TensorFlow sees no GPU\ndriver: CUDA error 100 from cuInit\nshadowed: a", "gpu-hidden"),
            ("error: CUDA error 209 from the kernel's launch", "no-kernel-image"),
            ("error: CUDA error 222 from the kernel's launch", "ptx-newer-than-driver"),
            ("error: CUDA error 802 from cudaGetDeviceCount", "fabric-manager-missing"),
            ("error: CUDA error 803 from x\nloaded: /usr/lib64/libcuda.so.1", "driver-library-mismatch"),
            ("error: CUDA error 803 from x\nloaded: /usr/local/cuda/compat/libcuda.so.1", "compat-library-mismatch"),
            ("error: CUDA error 804 from cudaGetDeviceCount", "compat-library-mismatch"),
            ("error: RuntimeError: cuDNN version incompatibility\nshadowed: a in place of b", "library-shadowed"),
            ("error: RuntimeError: cuDNN version incompatibility", "cudnn-version-mismatch"),
            ("error: torch 2.9.0+cpu was built without CUDA", "framework-cpu-build"),
            ("error: #error -- unsupported GNU version! gcc versions later than 11", "host-compiler-unsupported"),
            (
                r#"error: exception specification is incompatible with that of previous function "cospi""#,
                "glibc-too-new",
            ),
            ("error: libcudnn_graph.so.9: cannot open shared object file", "cudnn-missing"),
            ("error: libcublasLt.so.13: cannot open shared object file", "cuda-library-missing"),
            ("error: libcurl.so.4: cannot open shared object file", "check-failed"),
            ("error: CUDA error 340 from x", "check-failed"),
            ("error: wrong answer: element 3 is 0, not 2", "check-failed"),
        ] {
            assert_eq!(cause(output, 90), expected, "{output}");
        }
    }

    #[test]
    fn one_cause_is_told_once() {
        let check = |name, output: &str| failure(name, &Ran { ending: Ending::Exited(1), output: output.into() }, &[]);
        let (stub, odd) = ("error: CUDA error 34 from x", "error: wrong answer");
        let told = findings(&[check("a", stub), check("b", odd), check("c", stub), check("d", odd)]);
        let messages: Vec<_> = told.iter().map(|finding| finding.message.as_str()).collect();
        let first = "the checks `a` and `c` failed: CUDA error 34 from x";
        assert_eq!(messages, [first, "the check `b` failed: wrong answer", "the check `d` failed: wrong answer"]);
    }

    #[test]
    fn the_summary_is_the_line_that_says_why() {
        for (status, output, expected) in [
            (1, "Traceback\nerror: it broke\nloaded: /lib/libc.so.6", "it broke"),
            (2, "a.cu(3): error: no such name\n1 error detected", "exit status 2: a.cu(3): error: no such name"),
            (0, "Generated:\n  trace.qdstrm", "it ended without the expected result"),
            (139, "", "exit status 139"),
        ] {
            let ran = Ran { ending: Ending::Exited(status), output: output.into() };
            assert_eq!(failure("name", &ran, &[]).summary, expected);
        }
    }

    #[test]
    fn a_framework_without_a_kernel_is_judged_by_those_that_it_has() {
        let output = "kernels: sm_75 sm_80 sm_90\nerror: CUDA error: no kernel image is available for execution";
        assert_eq!(cause(output, 120), "gpu-too-new-for-framework");
        assert_eq!(cause(output, 70), "gpu-too-old-for-framework");
        assert_eq!(cause(output, 86), "no-kernel-image");
    }
}
