//! Defines the evidence that `cudabox doctor` parses from a report, and the queries that several
//! checks share.
//!
//! A report is the text that is diagnosed: pasted output, or a capture. A capture is the output of
//! cudabox's script that describes a machine or an image. A symptom is a known error message from
//! `symptoms.toml`. A finding is an error, warning or note for the user.

use std::cell::OnceCell;

use super::capture::Capture;
use super::markers;
use super::observe::{ObservedSetup, VersionMentions};
use super::symptoms::{self, Symptom, Weight};
use crate::model::facts::Framework;
use crate::model::{Cause, Finding, Pattern, Severity, pattern};

/// A report's text, with everything that has been parsed from it.
pub struct Evidence<'a> {
    /// The report's text, after `observe::normalize`.
    pub text: &'a str,
    pub observed: &'a ObservedSetup,
    pub capture: Option<Capture<'a>>,
    /// The known error messages in the text, in the order of `symptoms.toml`.
    pub symptoms: Vec<&'static Symptom>,
    /// Whether the report shows that a program started CUDA.
    pub cuda_works: bool,
    /// Whether the report shows that a program found no GPU, or failed while using it.
    pub cuda_fails: bool,
    mentions: OnceCell<VersionMentions>,
}

impl<'a> Evidence<'a> {
    pub fn new(text: &'a str, observed: &'a ObservedSetup, capture: Option<Capture<'a>>) -> Self {
        let found_no_gpu = markers::no_gpu_found().is_match(text)
            && !markers::collect_env_success().is_match(text);
        let cuda_works = markers::program_error().is_match(text)
            || (markers::cuda_started().is_match(text) && !found_no_gpu);
        // A `Possible` symptom is only a guess, so it is dropped if CUDA works.
        let symptoms: Vec<_> = symptoms::find_in(text)
            .filter(|symptom| !cuda_works || symptom.weight != Weight::Possible)
            .collect();
        let cuda_fails = found_no_gpu || !symptoms.is_empty();
        Self {
            text,
            observed,
            capture,
            cuda_works,
            cuda_fails,
            symptoms,
            mentions: OnceCell::new(),
        }
    }

    /// Returns the versions that the text mentions in passing. They are parsed on first use.
    pub fn mentions(&self) -> &VersionMentions {
        self.mentions
            .get_or_init(|| VersionMentions::read(self.text))
    }

    /// Returns whether the report has a symptom of any of `causes`.
    pub fn has_symptom_of(&self, causes: &[Cause]) -> bool {
        self.symptoms
            .iter()
            .any(|symptom| causes.contains(&symptom.cause))
    }

    /// Returns whether the report states the driver's version or its CUDA version.
    pub fn has_driver(&self) -> bool {
        self.observed.driver.is_some() || self.observed.driver_cuda.is_some()
    }

    pub fn has_complete_capture(&self) -> bool {
        self.capture.as_ref().is_some_and(Capture::is_complete)
    }

    pub fn env(&self, name: &str) -> Option<&'a str> {
        self.observed.env.get(name).map(String::as_str)
    }

    /// Returns `finding` with its `output` set to the report's lines that match the pattern
    /// `lines`.
    pub fn quote_lines(&self, finding: Finding, lines: &Pattern) -> Finding {
        Finding {
            output: lines.matching_lines(self.text),
            ..finding
        }
    }

    /// Returns the lines that report any kind of CUDA failure.
    pub fn error_lines(&self) -> Vec<String> {
        // Matches lines such as `CUDA error: ...`, `CUDNN_STATUS_NOT_INITIALIZED` and `nvcc fatal`.
        // `_STATUS_[^S]` leaves out `_STATUS_SUCCESS`.
        let cuda_error = pattern!(
            r"(?i)\b(cuda|nccl|cudnn|cublas) ?(runtime |driver )?(error|failure)|(CUDNN|CUBLAS|CUSOLVER|CUSPARSE)_STATUS_[^S]",
            r"CUDA_ERROR_|\b(nvcc|ptxas) fatal|nvidia-container-cli: |Failed to initialize NVML|NVRM: Xid|\bERR!",
            r"(?i)(cuda|nvcc|cuinit).{0,40}\b(failed|fails|not working|not available)|(failed|unable) to (init|load|find|use).{0,30}(cuda|gpu)",
            r"(Error|Exception): .*(CUDA|cuDNN|NVIDIA|libcu)"
        );
        let no_gpu_pattern = markers::no_gpu_found();
        let failure = if !self.cuda_works && no_gpu_pattern.is_match(self.text) {
            no_gpu_pattern
        } else {
            cuda_error
        };
        let mut lines = failure.matching_lines(self.text);
        // A user's statement that the GPU is unused counts only if no tool's output contradicts it.
        if lines.is_empty()
            && !self.cuda_works
            && self.capture.is_none()
            && markers::listed_kernels(self.text).is_none()
        {
            lines = markers::unused_gpu_claim().matching_lines(self.text);
        }
        lines.retain(|line| !markers::harmless_warning().is_match(line));
        lines
    }

    /// Returns whether the report shows a container that was started without requesting a GPU.
    pub fn lacks_gpu_request(&self) -> bool {
        // Matches the ways to give a container a GPU, such as `--gpus` and `--runtime=nvidia`.
        let gpu_request = pattern!(
            r"--gpus|runtime[=: ]+nvidia|nvidia-docker|nvidia\.com/gpu|driver: nvidia|--nv\b|nvidia-container-cli"
        );
        let is_in_driverless_container = self.observed.driver.is_none() && self.is_in_container();
        (is_in_driverless_container
            || pattern!(r"\b(docker|podman)[ -](container )?(run|compose|build)\b")
                .is_match(self.text))
            && !gpu_request.is_match(self.text)
    }

    /// Returns whether pasted text appears to come from inside a container.
    pub fn is_in_container(&self) -> bool {
        // Docker uses a container's id as its host name, and NVIDIA's images put
        // /usr/local/nvidia/lib on the loader's path.
        let container_marker = pattern!(
            r"@[0-9a-f]{12}:|host(name)?[:=] ?[0-9a-f]{12}\b|/usr/local/nvidia/lib",
            r"(?i)docker (container|image)|\b(in|inside|within|from|using|with) (of )?(a |the |my )?(docker|container)\b|nvcr\.io/"
        );
        self.capture.is_none() && container_marker.is_match(self.text)
    }

    /// Returns the severity of a problem with the CUDA toolkit. It is only a warning if CUDA works
    /// or a framework is installed, because frameworks bundle their own CUDA libraries.
    pub fn toolkit_severity(&self) -> Severity {
        let has_framework = Framework::all().map(Framework::spec).any(|spec| {
            spec.has_cuda_wheels() && self.observed.python_packages.contains_key(spec.name)
        });
        if self.cuda_works || has_framework {
            Severity::Warning
        } else {
            Severity::Error
        }
    }
}
