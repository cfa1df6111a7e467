//! Runs an image's checks for `build`, `verify` and `publish`, on its own Docker host or on the one
//! that `--gpu-host` names.
//!
//! A check is one test that runs in the image. A probe is a small CUDA test program. A bundle is
//! one archive with everything that an offline build needs. A finding is an error, warning or note
//! for the user.

use tokio::sync::Mutex;

use super::probe_compiler::compiler_image;
use crate::build;
use crate::host::Context;
use crate::host::docker::{AttachMethod, DockerHost, DockerImage, ImageId, helper_tag};
use crate::host::store::Store;
use crate::model::{
    CacheKey, Cause, Error, Finding, ImageRef, LogError, Result, Severity, last_lines,
};
use crate::plan::LockedRecipe;
use crate::plan::lock::Lock;
use crate::publish::VerificationStatus;
use crate::recipe::Recipe;
use crate::verify::{self, CheckStatus, VerificationReport};

/// Where and how the checks get a GPU.
pub struct GpuOptions {
    /// Whether the command fails if the checks cannot run on a GPU.
    pub is_required: bool,
    /// The only method of attaching the GPU that may be tried.
    pub via: Option<AttachMethod>,
    /// The Docker host to which images are sent for their checks.
    pub host: Option<DockerHost>,
}

/// The results of one image's checks.
pub struct Verification {
    pub name: ImageRef,
    /// The image's id on the host that ran the checks.
    pub id: ImageId,
    pub report: VerificationReport,
    /// The finding that explains why CUDA was not tested on a GPU, if it was not.
    pub untested_gpu_finding: Option<Finding>,
}

impl Verification {
    /// Whether no check failed, and a GPU was used if one was required.
    pub fn is_success(&self) -> bool {
        self.report.count(CheckStatus::Failed) == 0
            && !self
                .untested_gpu_finding
                .as_ref()
                .is_some_and(Finding::is_error)
    }
}

/// Verifies images with the GPU options of one command.
pub struct Verifier {
    options: GpuOptions,
    gpu_host: Option<Context>,
    /// Allows one verification at a time on the GPU host. Several hosts may build for it, and some
    /// checks need the GPU to themselves.
    gpu_host_lock: Mutex<()>,
    /// The recipes of the nvcc images that came in a bundle.
    bundled_compilers: Vec<LockedRecipe>,
}

impl Verifier {
    /// Connects to the GPU host at once, so that an unreachable host is reported before a build.
    pub(super) async fn new(context: &Context, options: GpuOptions) -> Result<Self> {
        let gpu_host = options
            .host
            .as_ref()
            .map(|host| context.with_docker_host(host));
        if let Some(gpu_host) = &gpu_host {
            gpu_host.engine().await?;
        }
        Ok(Self {
            options,
            gpu_host,
            gpu_host_lock: Mutex::default(),
            bundled_compilers: Vec::new(),
        })
    }

    /// Compiles the probes with a bundle's own nvcc images, which need no network.
    pub(super) fn use_bundled_compilers(&mut self, compilers: Vec<(Recipe, Lock)>) {
        self.bundled_compilers = compilers
            .into_iter()
            .map(|(recipe, lock)| LockedRecipe::new(recipe, lock))
            .collect();
    }

    pub(super) fn gpu_host(&self) -> Option<&Context> {
        self.gpu_host.as_ref()
    }

    /// Verifies an image that is on the context's Docker host.
    pub async fn verify(
        &self,
        context: &Context,
        name: &ImageRef,
        image: &DockerImage,
    ) -> Result<Verification> {
        let verification = match &self.gpu_host {
            None => self.run_checks(context, name, &image.id).await?,
            Some(gpu_host) => {
                let _guard = self.gpu_host_lock.lock().await;
                let mut gpu_host = gpu_host.clone();
                gpu_host.terminal = context.terminal.clone();
                let remote_image = send_image(context, &gpu_host, name, image).await?;
                self.run_checks(&gpu_host, name, &remote_image.id).await?
            }
        };
        record_status(&context.store, &image.id, &verification.report);
        Ok(verification)
    }

    async fn run_checks(
        &self,
        context: &Context,
        name: &ImageRef,
        id: &ImageId,
    ) -> Result<Verification> {
        context.terminal.status("Verifying", name.as_str());
        let report = verify::verify(context, id, self.options.via, async |os, cuda| {
            compiler_image(context, &self.bundled_compilers, os, cuda).await
        })
        .await?;
        let untested_gpu_finding = self.explain_untested_gpu(name, &report);
        Ok(Verification {
            name: name.clone(),
            id: id.clone(),
            report,
            untested_gpu_finding,
        })
    }

    fn explain_untested_gpu(
        &self,
        name: &ImageRef,
        report: &VerificationReport,
    ) -> Option<Finding> {
        let severity = if self.options.is_required {
            Severity::Error
        } else if self.options.via.is_some() {
            Severity::Warning
        } else {
            Severity::Note
        };
        if let Some(no_gpu) = &report.no_gpu_reason {
            let finding = Finding::new(
                severity,
                Cause::NoGpu,
                "no GPU could be attached, so nothing has run on one",
            );
            let fix = format!("run `cudabox verify {name}` on a machine where `nvidia-smi` works");
            return Some(Finding {
                output: last_lines(&no_gpu.reasons()),
                ..finding.with_fix(fix)
            });
        }
        let reason = report.no_probes_reason.as_ref()?;
        let finding = Finding::new(
            severity,
            Cause::NotTested,
            format!("CUDA was not tried on the GPU: {reason}"),
        );
        Some(finding.with_fix("fix that problem, or verify this image's `devel` variant"))
    }
}

fn status_key(image: &ImageId) -> CacheKey {
    CacheKey::new("verification status", image)
}

/// Returns the result of the last checks that ran in an image, as `cudabox images` shows it.
pub(super) fn recorded_status(store: &Store, image: &ImageId) -> VerificationStatus {
    (store.get_record(status_key(image))).unwrap_or(VerificationStatus::Unknown)
}

fn record_status(store: &Store, image: &ImageId, report: &VerificationReport) {
    let mut status = VerificationStatus::of(report);
    // A run without a GPU does not change what a run with one has shown.
    if status == VerificationStatus::NotTested {
        status = status.max(recorded_status(store, image));
    }
    (store.put_record(status_key(image), &status)).log_error("record the checks' result");
}

/// Copies an image from one Docker host to another, unless it is there already.
async fn send_image(
    from: &Context,
    to: &Context,
    name: &ImageRef,
    image: &DockerImage,
) -> Result<DockerImage> {
    let destination = to.engine().await?;
    let remote_image = match destination
        .inspect_image(&ImageRef::new_unchecked(image.id.to_string()))
        .await?
    {
        Some(remote_image) => remote_image,
        None => {
            from.terminal
                .status("Sending", format!("{name} to {}", destination.host()));
            // The digest is dropped, because Docker does not accept a digest in a tag.
            let mut tag = ImageRef::new_unchecked(format!("{}:{}", name.repository(), name.tag()));
            // Another name is used if the destination needs this one, for example for an image that
            // cudabox did not build.
            if build::is_protected_tag(to, &tag).await? {
                tag = helper_tag("cudabox-sent", tag.as_str());
            }
            build::load_image(to, &build::image_contents(from, image).await?, &tag).await?
        }
    };
    if remote_image.layers != image.layers {
        let message = format!(
            "{name} at {} was replaced while it was being sent",
            destination.host()
        );
        return Err(Error::external(Cause::Docker, message, "try again"));
    }
    Ok(remote_image)
}
