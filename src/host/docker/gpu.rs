//! Attaches GPUs to a container. It tries NVIDIA's container runtime, then the Container Device
//! Interface (CDI), then mounting the device nodes and driver files directly.
//!
//! Each method is tested in a sandbox: an idle container in which commands can be run.

use bollard::models::ContainerCreateBody;
use serde::{Deserialize, Serialize};
use strum::VariantArray;
use tracing::debug;

use super::gpu_request::{GpuRequest, GpuRequestForm, NVIDIA_RUNTIME};
use super::podman::PodmanVersion;
use super::{ContainerFile, Engine, Exec, GpuSelection, ImageId, Sandbox};
use crate::model::shell::shell;
use crate::model::{Cause, Error, ExitClass, LogError, LogIoError, Result};

/// The first API version with CDI. Older daemons accept a CDI request and may ignore it.
const FIRST_API_WITH_CDI: [u32; 2] = [1, 44];
/// The first Podman that passes on a CDI request from Docker's API, whatever API version it names.
const FIRST_PODMAN_WITH_CDI: PodmanVersion = (5, 4);
const LOADER_CACHE: &str = "/etc/ld.so.cache";

/// The ways to give a container a GPU, in the order in which they are tried.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display, Serialize, Deserialize,
)]
pub enum AttachMethod {
    /// NVIDIA's container runtime, as `docker run --gpus` or `--runtime nvidia` uses it
    #[strum(to_string = "NVIDIA's runtime")]
    Runtime,
    /// The Container Device Interface, from Docker 25 and Podman 5.4 on
    #[strum(to_string = "CDI")]
    Cdi,
    /// Pass /dev/nvidia* to the container, and mount the driver's libraries
    #[strum(to_string = "plain devices")]
    Devices,
}

/// The configuration that gives a container its GPUs.
pub struct GpuAttachment {
    pub method: AttachMethod,
    request: GpuRequest,
    /// The image's `ld.so.cache`, regenerated with the driver mounted. Some programs, such as
    /// Triton, look for libcuda only there.
    loader_cache: Option<Vec<u8>>,
}

impl GpuAttachment {
    fn new(request: GpuRequest, loader_cache: Option<Vec<u8>>) -> Self {
        Self {
            method: request.form.method(),
            request,
            loader_cache,
        }
    }

    /// Adds the GPUs to a container's configuration.
    pub(super) fn apply(&self, body: &mut ContainerCreateBody) {
        self.request.apply(body);
    }

    /// Returns the loader cache to copy in before the container starts, since nothing will run
    /// `ldconfig` there.
    pub(super) fn loader_cache(&self) -> Option<ContainerFile<'_>> {
        self.loader_cache
            .as_deref()
            .map(|bytes| ContainerFile::File(LOADER_CACHE, bytes))
    }
}

/// The reason that each attachment method failed.
#[derive(Debug)]
pub struct NoGpu(Vec<(AttachMethod, String)>);

impl NoGpu {
    /// Returns one line for each method that was tried.
    pub fn reasons(&self) -> String {
        self.0
            .iter()
            .map(|(method, reason)| format!("{method}: {reason}\n"))
            .collect()
    }
}

/// The result of [`Engine::attach_gpus`] in a form that can be stored.
#[derive(Serialize, Deserialize)]
pub enum GpuSearchResult {
    Found {
        form: GpuRequestForm,
        loader_cache: Option<Vec<u8>>,
    },
    /// The reason that each method failed.
    NotFound(String),
}

impl GpuSearchResult {
    pub fn of(result: &Result<GpuAttachment, String>) -> Self {
        match result {
            Ok(gpu) => Self::Found {
                form: gpu.request.form,
                loader_cache: gpu.loader_cache.clone(),
            },
            Err(reasons) => Self::NotFound(reasons.clone()),
        }
    }

    /// Returns the attachment that the search found, without testing it again.
    pub fn into_attachment(self, gpus: &GpuSelection) -> Option<GpuAttachment> {
        let Self::Found { form, loader_cache } = self else {
            return None;
        };
        let request = GpuRequest::new(form, gpus).ok_or_log("attach the GPU as before")?;
        Some(GpuAttachment::new(request, loader_cache))
    }
}

/// Returns the loaded driver's version and its device nodes. A stored result holds only while they
/// stay the same.
pub fn driver_state() -> Vec<String> {
    let mut state: Vec<_> = crate::files::folder_entries("/dev".as_ref())
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| name.starts_with("nvidia"))
        .collect();
    state.sort();
    let version = std::fs::read_to_string("/sys/module/nvidia/version");
    state.extend(version.ok_if_exists("read the NVIDIA module's version"));
    state
}

impl Engine {
    /// Starts a sandbox with the GPUs, using the first method that works, or only `only_method` if
    /// given. The inner error means that no method worked. The outer error is any other failure.
    pub async fn attach_gpus(
        &self,
        image: &ImageId,
        only_method: Option<AttachMethod>,
        gpus: &GpuSelection,
    ) -> Result<Result<(Sandbox<'_>, GpuAttachment), NoGpu>> {
        let mut failures = Vec::new();
        for &form in GpuRequestForm::VARIANTS {
            let method = form.method();
            if only_method.is_some_and(|allowed| allowed != method) || !self.has_form(form).await? {
                continue;
            }
            let request = match self.obstacle_to(form) {
                Some(reason) => Err(reason),
                None => GpuRequest::new(form, gpus),
            };
            let attempt = match request {
                Ok(request) => {
                    self.try_attachment(image, GpuAttachment::new(request, None))
                        .await?
                }
                Err(reason) => Err(reason),
            };
            match attempt {
                Ok(attached) => {
                    debug!(?form, "attached the GPU with {method}");
                    return Ok(Ok(attached));
                }
                Err(reason) => {
                    debug!(?form, "cannot attach the GPU with {method}: {reason}");
                    failures.push((method, reason));
                }
            }
        }
        Ok(Err(NoGpu(failures)))
    }

    /// Returns whether this form of request exists on the engine. Each method has one that does.
    async fn has_form(&self, form: GpuRequestForm) -> Result<bool> {
        let is_podman = self.is_podman();
        Ok(match form {
            GpuRequestForm::GpusOption => !is_podman,
            GpuRequestForm::NvidiaRuntime => {
                !is_podman
                    && (self.info().await?.runtimes)
                        .is_some_and(|runtimes| runtimes.contains_key(NVIDIA_RUNTIME))
            }
            GpuRequestForm::VariableOnly => is_podman,
            GpuRequestForm::Cdi | GpuRequestForm::Devices => true,
        })
    }

    /// Returns why this form of request cannot work, if that is known without trying it.
    fn obstacle_to(&self, form: GpuRequestForm) -> Option<String> {
        let api = self.version.api_version.as_deref().unwrap_or_default();
        let api_numbers = Vec::from_iter(api.split('.').flat_map(str::parse::<u32>));
        match (form, self.podman_version()) {
            (GpuRequestForm::Cdi, Some((major, minor))) => ((major, minor) < FIRST_PODMAN_WITH_CDI)
                .then(|| format!("it needs the API of Podman 5.4, and this is {major}.{minor}")),
            (GpuRequestForm::Cdi, None) => (api_numbers[..] < FIRST_API_WITH_CDI[..])
                .then(|| format!("it needs Docker 25 (API 1.44), and this daemon has API {api}")),
            // The driver's files are looked up on this machine, so the daemon must run here too.
            (GpuRequestForm::Devices, _) if !self.host.starts_with("unix://") => {
                Some("Docker is not on a local socket".into())
            }
            _ => None,
        }
    }

    /// Starts a sandbox with `gpu` and checks that the GPU is there. The inner error says why not.
    async fn try_attachment(
        &self,
        image: &ImageId,
        mut gpu: GpuAttachment,
    ) -> Result<Result<(Sandbox<'_>, GpuAttachment), String>> {
        let sandbox = match self.sandbox(image, Some(&gpu)).await {
            Ok(sandbox) => sandbox,
            // Only an `External` error, such as Docker refusing the request, lets the next method
            // be tried.
            Err(error) if error.exit_class != ExitClass::External => return Err(error),
            Err(error) => return failure_reason(&error.finding.message).map(Err),
        };
        let find_device = Exec::script(&shell!("commands.sh", has_gpu_device).text(), &[]);
        if !sandbox.run(find_device).await?.succeeded() {
            return Ok(Err(
                "the request was accepted, but the container has no NVIDIA device".into(),
            ));
        }
        // If ldconfig fails the libraries still load, since they are in the loader's default
        // folders.
        let refresh =
            Exec::script(&shell!("commands.sh", refresh_loader_cache).text(), &[]).run_as_root();
        if gpu.method == AttachMethod::Devices && sandbox.run(refresh).await?.succeeded() {
            gpu.loader_cache = sandbox.container.read_file(LOADER_CACHE).await?;
        }
        Ok(Ok((sandbox, gpu)))
    }
}

/// Extracts from Docker's error why a method failed. Returns `Err` if NVIDIA's runtime rejected the
/// image's requirements, because trying another method would hide that problem.
fn failure_reason(message: &str) -> Result<String> {
    // The message contains text such as `unsatisfied condition: cuda>=12.9, please update ...`.
    if let Some((_, rest)) = message.split_once("unsatisfied condition: ") {
        let condition = rest
            .split([',', '\n'])
            .next()
            .unwrap_or_default()
            .trim_end_matches(": unknown");
        return Err(Error::refused(
            Cause::DriverTooOld,
            format!(
                "NVIDIA's runtime rejects the image: it requires {condition}, which this \
                     machine does not meet"
            ),
            "upgrade the driver, or use an image with an older CUDA",
        ));
    }
    let reason = message.split_once(" cannot start a container: ");
    Ok(reason.map_or(message, |(_, reason)| reason).to_owned())
}
