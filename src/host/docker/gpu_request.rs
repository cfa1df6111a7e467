//! Writes the request for GPUs into a container's configuration, in each form that some engine
//! understands.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, HostConfig, Mount, MountType,
};
use serde::{Deserialize, Serialize};

use super::driver::HostDriver;
use super::{AttachMethod, GpuSelection};

/// The name under which NVIDIA's container toolkit registers its runtime with Docker.
pub(super) const NVIDIA_RUNTIME: &str = "nvidia";
/// The security option that keeps SELinux from confining a container.
pub(super) const NO_SELINUX_LABEL: &str = "label=disable";
/// The variable that tells NVIDIA's runtime and hook which GPUs to attach.
const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// A form of request, in the order in which they are tried. An [`AttachMethod`] has one or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray, Serialize, Deserialize)]
pub enum GpuRequestForm {
    /// `docker run --gpus`. From 29.2 on, Docker serves it through CDI if it can, and otherwise
    /// through NVIDIA's hook. Podman ignores it.
    GpusOption,
    /// `docker run --runtime nvidia`. On a Jetson, the hook refuses to run in any other way.
    NvidiaRuntime,
    /// Only the variable, which is enough for a Podman that is set up with NVIDIA's hook or runtime.
    VariableOnly,
    Cdi,
    Devices,
}

impl GpuRequestForm {
    pub(super) fn method(self) -> AttachMethod {
        match self {
            Self::GpusOption | Self::NvidiaRuntime | Self::VariableOnly => AttachMethod::Runtime,
            Self::Cdi => AttachMethod::Cdi,
            Self::Devices => AttachMethod::Devices,
        }
    }
}

/// A request for some GPUs.
pub(super) struct GpuRequest {
    pub form: GpuRequestForm,
    gpus: GpuSelection,
    /// The driver's nodes and files, if they are mounted one by one.
    driver: Option<HostDriver>,
}

impl GpuRequest {
    /// Creates a request. The error says which part of the driver is missing.
    pub fn new(form: GpuRequestForm, gpus: &GpuSelection) -> Result<Self, String> {
        let driver = (form == GpuRequestForm::Devices).then(|| HostDriver::find(gpus));
        Ok(Self {
            form,
            gpus: gpus.clone(),
            driver: driver.transpose()?,
        })
    }

    pub fn apply(&self, body: &mut ContainerCreateBody) {
        // CUDA images set the variable to `all`. If NVIDIA's runtime is the engine's default, it
        // would then add every GPU to those that CDI or the mounts give. `void` turns it off.
        let visible_devices = match self.form.method() {
            AttachMethod::Runtime => Some(self.gpus.names().join(",")),
            _ if self.gpus == GpuSelection::All => None,
            _ => Some("void".into()),
        };
        if let Some(value) = visible_devices {
            let env = body.env.get_or_insert_default();
            env.retain(|line| line.split('=').next() != Some(VISIBLE_DEVICES));
            env.push(format!("{VISIBLE_DEVICES}={value}"));
        }

        let host = body.host_config.get_or_insert_default();
        match self.form {
            GpuRequestForm::GpusOption => {
                host.device_requests = Some(vec![runtime_request(&self.gpus)]);
            }
            GpuRequestForm::NvidiaRuntime => host.runtime = Some(NVIDIA_RUNTIME.into()),
            GpuRequestForm::VariableOnly | GpuRequestForm::Cdi | GpuRequestForm::Devices => {
                // SELinux denies a confined container the use of the device nodes.
                host.security_opt = Some(vec![NO_SELINUX_LABEL.into()]);
            }
        }
        if self.form == GpuRequestForm::Cdi {
            host.device_requests = Some(vec![cdi_request(&self.gpus)]);
        }
        if let Some(driver) = &self.driver {
            mount_driver(driver, host);
        }
    }
}

fn mount_driver(driver: &HostDriver, host: &mut HostConfig) {
    let device = |node: &String| DeviceMapping {
        path_on_host: Some(node.clone()),
        path_in_container: Some(node.clone()),
        cgroup_permissions: Some("rw".into()),
    };
    host.devices = Some(driver.nodes.iter().map(device).collect());
    for (container_path, host_path) in &driver.files {
        host.mounts.get_or_insert_default().push(Mount {
            typ: Some(MountType::BIND),
            source: Some(host_path.display().to_string()),
            target: Some(container_path.clone()),
            read_only: Some(true),
            ..Default::default()
        });
    }
}

/// Returns the request that the `docker` client sends for `--gpus`.
fn runtime_request(gpus: &GpuSelection) -> DeviceRequest {
    let (count, device_ids) = match gpus {
        // Docker reads a count of -1 as all GPUs.
        GpuSelection::All => (-1, None),
        GpuSelection::Count(count) => (i64::from(*count), None),
        GpuSelection::Chosen(ids) => (0, Some(ids.clone())),
    };
    DeviceRequest {
        driver: Some(String::new()),
        count: Some(count),
        device_ids,
        capabilities: Some(vec![vec!["gpu".into()]]),
        options: Some(HashMap::new()),
    }
}

/// Returns the request that the `docker` client sends for `--device nvidia.com/gpu=…`.
fn cdi_request(gpus: &GpuSelection) -> DeviceRequest {
    let names = gpus.names().into_iter();
    DeviceRequest {
        driver: Some("cdi".into()),
        device_ids: Some(names.map(|name| format!("nvidia.com/gpu={name}")).collect()),
        ..Default::default()
    }
}
