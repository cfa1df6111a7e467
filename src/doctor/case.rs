//! A report under examination, and the questions that several rules ask of it.

use std::cell::OnceCell;

use super::capture::Capture;
use super::observe::{Mentions, Observed};
use super::signs;
use super::symptoms::{self, Symptom, Weight};
use crate::model::facts::Framework;
use crate::model::{Cause, Finding, Pattern, Severity, pattern};

pub struct Case<'a> {
    pub text: &'a str,
    pub seen: &'a Observed,
    pub capture: Option<Capture<'a>>,
    /// In the table's order.
    pub symptoms: Vec<&'static Symptom>,
    /// Whether some program is seen to have started CUDA.
    pub works: bool,
    /// Whether some program is seen to have found no GPU, or to have failed on it.
    pub fails: bool,
    mentions: OnceCell<Mentions>,
}

impl<'a> Case<'a> {
    pub fn new(text: &'a str, seen: &'a Observed, capture: Option<Capture<'a>>) -> Self {
        let found_none = signs::of_no_gpu().is_in(text) && !signs::of_measured_success().is_in(text);
        let works = signs::of_the_program().is_in(text) || (signs::of_success().is_in(text) && !found_none);
        let symptoms: Vec<_> = symptoms::shown_in(text).filter(|it| !works || it.weight != Weight::Possible).collect();
        let fails = found_none || !symptoms.is_empty();
        Self { text, seen, capture, works, fails, symptoms, mentions: OnceCell::new() }
    }

    pub fn mentions(&self) -> &Mentions {
        self.mentions.get_or_init(|| Mentions::read(self.text))
    }

    /// Whether it has a symptom of any of these.
    pub fn shows(&self, causes: &[Cause]) -> bool {
        self.symptoms.iter().any(|symptom| causes.contains(&symptom.cause))
    }

    pub fn env(&self, name: &str) -> Option<&'a str> {
        self.seen.env.get(name).map(String::as_str)
    }

    /// With the lines that show it.
    pub fn showing(&self, finding: Finding, lines: &Pattern) -> Finding {
        Finding { output: lines.lines(self.text), ..finding }
    }

    /// Lines that say that something about CUDA went wrong, whatever it was.
    pub fn complaints(&self) -> Vec<String> {
        let complaint = pattern!(
            r"(?i)\b(cuda|nccl|cudnn|cublas) ?(runtime |driver )?(error|failure)|(CUDNN|CUBLAS|CUSOLVER|CUSPARSE)_STATUS_[^S]",
            r"CUDA_ERROR_|\b(nvcc|ptxas) fatal|nvidia-container-cli: |Failed to initialize NVML|NVRM: Xid|\bERR!",
            r"(?i)(cuda|nvcc|cuinit).{0,40}\b(failed|fails|not working|not available)|(failed|unable) to (init|load|find|use).{0,30}(cuda|gpu)",
            r"(Error|Exception): .*(CUDA|cuDNN|NVIDIA|libcu)"
        );
        let found_none = signs::of_no_gpu();
        let mut lines =
            if !self.works && found_none.is_in(self.text) { found_none } else { complaint }.lines(self.text);
        // What was measured outranks what is said.
        if lines.is_empty() && !self.works && self.capture.is_none() && signs::kernels(self.text).is_none() {
            lines = signs::of_an_unused_gpu().lines(self.text);
        }
        lines.retain(|line| !signs::of_no_consequence().is_in(line));
        lines
    }

    /// Whether a container is seen to have been started without asking for a GPU.
    pub fn lacks_gpu_request(&self) -> bool {
        let request = pattern!(
            r"--gpus|runtime[=: ]+nvidia|nvidia-docker|nvidia\.com/gpu|driver: nvidia|--nv\b|nvidia-container-cli"
        );
        let is_inside = self.seen.driver.is_none() && self.is_in_container();
        (is_inside || pattern!(r"\b(docker|podman)[ -](container )?(run|compose|build)\b").is_in(self.text))
            && !request.is_in(self.text)
    }

    pub fn is_in_container(&self) -> bool {
        // Docker names a container's host after its id, and NVIDIA's images have this folder on the loader's path.
        let marks = pattern!(
            r"@[0-9a-f]{12}:|host(name)?[:=] ?[0-9a-f]{12}\b|/usr/local/nvidia/lib",
            r"(?i)docker (container|image)|\b(in|inside|within|from|using|with) (of )?(a |the |my )?(docker|container)\b|nvcr\.io/"
        );
        self.capture.is_none() && marks.is_in(self.text)
    }

    /// How much a fault of the toolkit weighs. Frameworks bring their own CUDA, and need no toolkit to run.
    pub fn toolkit_severity(&self) -> Severity {
        let has_framework = Framework::all()
            .map(Framework::spec)
            .any(|it| it.has_cuda_wheels() && self.seen.python_packages.contains_key(it.name));
        if self.works || has_framework { Severity::Warning } else { Severity::Error }
    }
}
