//! Getting a GPU into a container: by NVIDIA's runtime, else CDI, else as plain devices.

use std::collections::HashMap;
use std::str::FromStr;

use bollard::models::{DeviceMapping, DeviceRequest, HostConfig, Mount, MountType};
use strum::VariantArray;

use super::driver::HostDriver;
use super::{Engine, Exec, ImageId, Sandbox};
use crate::model::{Cause, Error, ExitClass, Result};

/// Older engines accept a CDI request and may ignore it.
const FIRST_API_WITH_CDI: (usize, usize) = (1, 44);
const LOADER_CACHE: &str = "/etc/ld.so.cache";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display, VariantArray)]
pub enum Via {
    /// NVIDIA's container runtime, as `docker run --gpus` uses it
    #[strum(to_string = "NVIDIA's runtime")]
    Runtime,
    /// The Container Device Interface, in Docker 25 and later
    #[strum(to_string = "CDI")]
    Cdi,
    /// This machine's device nodes, with its driver's files mounted
    #[strum(to_string = "plain devices")]
    Devices,
}

/// Which GPUs, as docker's `--gpus` says it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gpus {
    All,
    /// Zero is `none`.
    Count(u16),
    /// Indexes or UUIDs.
    Chosen(Vec<String>),
}

impl FromStr for Gpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Docker needs the quotes in '"device=0,1"', so people type them.
        let bare = text.trim().trim_matches(['"', '\'']);
        let (key, value) = bare.split_once('=').unwrap_or(("count", bare));
        let ids: Vec<_> = value.split(',').map(|id| id.trim().to_owned()).collect();
        let is_id = |id: &String| !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric() || "-:/".contains(c));
        match (key.to_lowercase().as_str(), value.to_lowercase().as_str()) {
            ("count" | "device", "all") => Some(Self::All),
            ("count", "none") => Some(Self::Count(0)),
            ("count", number) => number.parse().ok().map(Self::Count),
            ("device", _) => ids.iter().all(is_id).then_some(Self::Chosen(ids)),
            _ => None,
        }
        .ok_or_else(|| "write `all`, `none`, a number of GPUs, or `device=0,1`".into())
    }
}

/// What a container must be given to see the GPU.
pub struct Attachment {
    pub via: Via,
    means: Means,
    /// The image's loader cache with the mounted driver in it. Triton, for one, finds libcuda only there.
    loader_cache: Option<Vec<u8>>,
}

enum Means {
    Request(DeviceRequest),
    Files(HostDriver),
}

impl Attachment {
    pub(super) fn apply(&self, host: &mut HostConfig) {
        match &self.means {
            Means::Request(request) => host.device_requests = Some(vec![request.clone()]),
            Means::Files(driver) => {
                let device = |node: &String| DeviceMapping {
                    path_on_host: Some(node.clone()),
                    path_in_container: Some(node.clone()),
                    cgroup_permissions: Some("rw".into()),
                };
                host.devices = Some(driver.nodes.iter().map(device).collect());
                host.mounts.get_or_insert_default().extend(driver.files.iter().map(|(inside, outside)| Mount {
                    typ: Some(MountType::BIND),
                    source: Some(outside.display().to_string()),
                    target: Some(inside.clone()),
                    read_only: Some(true),
                    ..Default::default()
                }));
            }
        }
    }

    /// A file that a container needs before it starts, since nothing will run `ldconfig` in it.
    pub(super) fn loader_cache(&self) -> Option<super::Entry<'_>> {
        self.loader_cache.as_deref().map(|bytes| super::Entry::File(LOADER_CACHE, bytes))
    }
}

/// Why each way that was tried gave no GPU.
#[derive(Debug)]
pub struct NoGpu(Vec<(Via, String)>);

impl NoGpu {
    pub fn reasons(&self) -> String {
        self.0.iter().map(|(via, why)| format!("{via}: {why}\n")).collect()
    }
}

impl Engine {
    /// A sandbox that has the GPU, by the first way that works, or only by `via`.
    pub async fn attach(
        &self,
        image: &ImageId,
        via: Option<Via>,
        gpus: &Gpus,
    ) -> Result<Result<(Sandbox<'_>, Attachment), NoGpu>> {
        let mut refusals = Vec::new();
        for &way in Via::VARIANTS.iter().filter(|way| via.is_none_or(|only| only == **way)) {
            let tried = match self.means(way, gpus) {
                Ok(means) => self.try_with(image, Attachment { via: way, means, loader_cache: None }).await?,
                Err(why) => Err(why),
            };
            match tried {
                Ok(attached) => return Ok(Ok(attached)),
                Err(why) => refusals.push((way, why)),
            }
        }
        Ok(Err(NoGpu(refusals)))
    }

    fn means(&self, via: Via, gpus: &Gpus) -> Result<Means, String> {
        let api = self.docker.client_version();
        match via {
            Via::Runtime => Ok(Means::Request(runtime_request(gpus))),
            Via::Cdi if (api.major_version, api.minor_version) < FIRST_API_WITH_CDI => {
                Err(format!("it needs Docker 25 (API 1.44), and this engine has API {api}"))
            }
            Via::Cdi => Ok(Means::Request(cdi_request(gpus))),
            Via::Devices if !self.host.starts_with("unix://") => Err("the engine is not on a local socket".into()),
            Via::Devices => HostDriver::find(gpus).map(Means::Files),
        }
    }

    async fn try_with(
        &self,
        image: &ImageId,
        mut gpu: Attachment,
    ) -> Result<Result<(Sandbox<'_>, Attachment), String>> {
        let sandbox = match self.sandbox(image, Some(&gpu)).await {
            Ok(sandbox) => sandbox,
            Err(error) if error.fault != ExitClass::External => return Err(error),
            Err(error) => return refusal(&error.finding.message).map(Err),
        };
        // Podman and others accept requests that they do not honour. WSL has /dev/dxg.
        if !sandbox.run(Exec::script("[ -e /dev/nvidiactl ] || [ -e /dev/dxg ]", &[])).await?.succeeded() {
            return Ok(Err("the engine accepted the request, but the container has no NVIDIA device".into()));
        }
        // Without ldconfig the libraries still load, since they are in the loader's own folders.
        let refresh = Exec::script("PATH=/sbin:/usr/sbin:$PATH; ldconfig", &[]).by_root();
        if gpu.via == Via::Devices && sandbox.run(refresh).await?.succeeded() {
            gpu.loader_cache = sandbox.container.get(LOADER_CACHE).await?;
        }
        Ok(Ok((sandbox, gpu)))
    }
}

/// Why the engine refused. An image that NVIDIA's runtime turns away is an error: another way would hide that.
fn refusal(message: &str) -> Result<String> {
    if let Some((_, rest)) = message.split_once("unsatisfied condition: ") {
        let condition = rest.split([',', '\n']).next().unwrap_or_default().trim_end_matches(": unknown");
        return Err(Error::refused(
            Cause::DriverTooOld,
            format!("NVIDIA's runtime turns the image away: it requires {condition}, which this machine does not meet"),
            "upgrade the driver, or use an image with an older CUDA",
        ));
    }
    Ok(message.strip_prefix("Docker cannot start a container: ").unwrap_or(message).to_owned())
}

/// What the docker client sends for `--gpus`.
fn runtime_request(gpus: &Gpus) -> DeviceRequest {
    let (count, device_ids) = match gpus {
        Gpus::All => (-1, None),
        Gpus::Count(count) => (i64::from(*count), None),
        Gpus::Chosen(ids) => (0, Some(ids.clone())),
    };
    DeviceRequest {
        driver: Some(String::new()),
        count: Some(count),
        device_ids,
        capabilities: Some(vec![vec!["gpu".into()]]),
        options: Some(HashMap::new()),
    }
}

/// What the docker client sends for `--device nvidia.com/gpu=…`.
fn cdi_request(gpus: &Gpus) -> DeviceRequest {
    let ids = match gpus {
        Gpus::All => vec!["all".into()],
        Gpus::Count(count) => (0..*count).map(|index| index.to_string()).collect(),
        Gpus::Chosen(ids) => ids.clone(),
    };
    let device_ids = Some(ids.iter().map(|id| format!("nvidia.com/gpu={id}")).collect());
    DeviceRequest { driver: Some("cdi".into()), device_ids, ..Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_read_as_people_type_them() {
        let chosen = |ids: &[&str]| Gpus::Chosen(ids.iter().map(|id| id.to_string()).collect());
        for (text, expected) in [
            ("all", Gpus::All),
            ("ALL", Gpus::All),
            ("device=all", Gpus::All),
            ("none", Gpus::Count(0)),
            ("2", Gpus::Count(2)),
            ("count=2", Gpus::Count(2)),
            ("device=0,1", chosen(&["0", "1"])),
            ("\"device=0, 1\"", chosen(&["0", "1"])),
            ("device=GPU-3a23c669", chosen(&["GPU-3a23c669"])),
        ] {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for text in ["", "0,1", "-1", "device=", "device=0,,1", "device=0,capabilities=video", "driver=amd"] {
            assert!(text.parse::<Gpus>().is_err(), "{text}");
        }
    }
}
