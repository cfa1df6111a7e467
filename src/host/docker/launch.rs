//! Creates the container of `cudabox run`, `shell` and `task`.
//!
//! Those commands run a program or a shell in an image, with the user's folder mounted.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, PortBinding};
use serde::{Deserialize, Serialize};

use super::container::ContainerIdentity;
use super::gpu_request::NO_SELINUX_LABEL;
use super::{Container, ContainerFile, Engine, GpuAttachment, ImageId, is_not_found};
use crate::model::{LogError, PublishedPort, Result, Volume, VolumeSource};

/// The description of a container for the user to work in.
#[derive(Clone)]
pub struct LaunchOptions<'a> {
    pub image: &'a ImageId,
    /// The command. An empty list runs the image's default command.
    pub command: Vec<String>,
    /// Whether the command is passed to the image's entrypoint.
    pub through_entrypoint: bool,
    pub gpu: Option<&'a GpuAttachment>,
    pub user: Option<&'a CallingUser>,
    pub workdir: String,
    pub env: Vec<String>,
    /// What cudabox mounts, as opposed to the user's `volumes`.
    pub mounts: Vec<BindMount>,
    pub volumes: &'a [Volume],
    pub ports: &'a [PublishedPort],
    pub capabilities: &'a [String],
    pub network: Option<&'a str>,
    pub name: Option<&'a str>,
    /// Whether the container outlives this process.
    pub is_detached: bool,
    pub tty: bool,
    pub host: &'a DockerHostInfo,
}

/// A file or a folder of this machine in a container. Docker refuses it if its host lacks the path.
#[derive(Clone)]
pub struct BindMount {
    pub source: PathBuf,
    pub target: String,
    pub is_read_only: bool,
}

impl BindMount {
    pub fn writable(source: PathBuf, target: &str) -> Self {
        Self {
            source,
            target: target.into(),
            is_read_only: false,
        }
    }
}

/// The ids of the user who runs cudabox.
pub struct CallingUser {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// The properties of the Docker host that affect a new container.
#[derive(Serialize, Deserialize)]
pub struct DockerHostInfo {
    /// Whether Docker is rootless, so that root in a container is the calling user.
    pub rootless: bool,
    /// Whether the engine may have a program for `docker run --init`. Podman does not say.
    has_init: bool,
    /// Whether SELinux may confine containers. Podman 4.3 does not say.
    has_selinux: bool,
    is_podman: bool,
    memory_bytes: i64,
}

impl Engine {
    /// Asks Docker for the properties of its host.
    pub async fn host_info(&self) -> Result<DockerHostInfo> {
        let (info, version, is_podman) = (self.info().await?, &self.version, self.is_podman());
        let has_option = |name| {
            let mut options = info.security_options.iter().flatten();
            options.any(|option| option.contains(name))
        };
        let mut components = version.components.iter().flatten();
        Ok(DockerHostInfo {
            rootless: has_option("rootless") || (is_podman && self.is_rootless_podman().await?),
            has_init: is_podman || components.any(|component| component.name == "docker-init"),
            has_selinux: is_podman || has_option("selinux"),
            is_podman,
            memory_bytes: info.mem_total.unwrap_or_default(),
        })
    }

    /// Creates the container without starting it.
    pub async fn launch(&self, options: LaunchOptions<'_>) -> Result<Container<'_>> {
        let mut bindings: HashMap<String, Option<Vec<PortBinding>>> = HashMap::new();
        for port in options.ports {
            let binding = PortBinding {
                host_ip: Some(port.address.to_string()),
                // An empty port lets Docker choose one.
                host_port: Some(port.host.map(|port| port.to_string()).unwrap_or_default()),
            };
            bindings
                .entry(format!("{}/{}", port.container, port.protocol))
                .or_default()
                .get_or_insert_default()
                .push(binding);
        }
        let mount = |mount: &BindMount| Mount {
            typ: Some(MountType::BIND),
            source: Some(host_path_text(&mount.source)),
            target: Some(mount.target.clone()),
            read_only: Some(mount.is_read_only),
            ..Default::default()
        };
        let exposed_ports = Some(bindings.keys().cloned().collect());
        let host_config = HostConfig {
            mounts: Some(options.mounts.iter().map(mount).collect()),
            binds: Some(options.volumes.iter().map(bind_text).collect()),
            network_mode: options.network.map(String::from),
            port_bindings: Some(bindings),
            group_add: options
                .user
                .map(|user| user.groups.iter().map(u32::to_string).collect()),
            cap_add: Some(options.capabilities.to_vec()),
            // Outside a container, Linux lets /dev/shm use half of the memory.
            shm_size: Some(options.host.memory_bytes / 2),
            // Without an init, the command is process 1, which ignores unhandled signals such as
            // Ctrl-C.
            init: Some(options.host.has_init),
            // SELinux would hide the mounted folders. The alternative is to relabel the user's files.
            security_opt: (options.host.has_selinux).then(|| vec![NO_SELINUX_LABEL.into()]),
            ..Default::default()
        };

        let mut body = ContainerCreateBody {
            image: Some(options.image.to_string()),
            // One empty string clears the image's entrypoint.
            entrypoint: (!options.through_entrypoint).then(|| vec![String::new()]),
            cmd: Some(options.command).filter(|command| !command.is_empty()),
            user: Some(
                options
                    .user
                    .map_or("0:0".into(), |user| format!("{}:{}", user.uid, user.gid)),
            ),
            working_dir: Some(options.workdir),
            env: Some(options.env),
            tty: Some(options.tty),
            exposed_ports,
            host_config: Some(host_config),
            ..Default::default()
        };
        if let Some(gpu) = options.gpu {
            gpu.apply(&mut body);
        }
        let new_volumes = match options.user {
            Some(_) => self.missing_volumes(options.volumes).await,
            None => Vec::new(),
        };
        let identity = ContainerIdentity {
            name: options.name,
            is_detached: options.is_detached,
            is_podman: options.host.is_podman,
        };
        let mut container = match Container::create_as(self, body.clone(), identity).await {
            // Podman's init, catatonit, is a separate package.
            Err(error) if error.finding.message.contains("init binary") => {
                tracing::debug!("running without an init: {error}");
                body.host_config.get_or_insert_default().init = Some(false);
                Container::create_as(self, body, identity).await?
            }
            created => created?,
        };
        if !new_volumes.is_empty() {
            // Docker has just created these, for root alone.
            container.copy_in(&new_volumes).await?;
        }
        container.user_mount_paths = options
            .volumes
            .iter()
            .map(|volume| volume.target.clone())
            .collect();
        // The loader cache is an `/etc/ld.so.cache` that lists the mounted driver libraries.
        if let Some(loader_cache) = options.gpu.and_then(GpuAttachment::loader_cache) {
            container.copy_in(&[loader_cache]).await?;
        }
        Ok(container)
    }

    /// Returns the targets of the writable named volumes that Docker does not have yet.
    async fn missing_volumes<'a>(&self, volumes: &'a [Volume]) -> Vec<ContainerFile<'a>> {
        let mut targets = Vec::new();
        for volume in volumes.iter().filter(|volume| !volume.is_read_only()) {
            if let VolumeSource::Named(name) = &volume.source {
                match self.docker.inspect_volume(name).await {
                    Err(error) if is_not_found(&error) => {
                        targets.push(ContainerFile::Folder(&volume.target));
                    }
                    inspected => inspected.log_error("look for a volume"),
                }
            }
        }
        targets
    }
}

/// Returns a volume in the syntax of Docker's `-v`.
fn bind_text(volume: &Volume) -> String {
    let source = match &volume.source {
        VolumeSource::Named(name) => name.clone(),
        _ => host_path_text(&volume.host_path().unwrap_or_default()),
    };
    volume.with_source_text(&source)
}

fn host_path_text(path: &Path) -> String {
    // On Windows a canonical path starts with a prefix that Docker does not understand.
    path.to_string_lossy().trim_start_matches(r"\\?\").into()
}
