//! Creates the container of `cudabox run` and `cudabox shell`, and parses the options that they
//! share with `docker run`.
//!
//! Those two commands run a program or a shell in an image, with the current folder mounted.

use std::collections::HashMap;
use std::path::{self, PathBuf};
use std::str::FromStr;

use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, PortBinding};

use super::{Container, Engine, GpuAttachment, ImageId};
use crate::model::{ImageRef, Result};

/// The description of a container for the user to work in.
pub struct LaunchOptions<'a> {
    pub image: &'a ImageId,
    /// The command. An empty list runs the image's default command.
    pub command: Vec<String>,
    /// Whether the command is passed to the image's entrypoint.
    pub through_entrypoint: bool,
    pub gpu: Option<&'a GpuAttachment>,
    pub user: Option<&'a CallingUser>,
    /// The folder of this machine that is mounted at `workdir`.
    pub workspace: PathBuf,
    pub workdir: &'a str,
    pub env: Vec<String>,
    pub volumes: &'a [Volume],
    pub ports: &'a [Ports],
    pub capabilities: &'a [String],
    pub tty: bool,
    pub host: &'a DockerHostInfo,
}

/// The ids of the user who runs cudabox.
pub struct CallingUser {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// The properties of the Docker host that affect a new container.
pub struct DockerHostInfo {
    /// Whether Docker is rootless, so that root in a container is the calling user.
    pub rootless: bool,
    /// Whether the daemon has `docker-init`, which `docker run --init` uses.
    has_init: bool,
    memory_bytes: i64,
}

impl Engine {
    /// Asks Docker for the properties of its host.
    pub async fn host_info(&self) -> Result<DockerHostInfo> {
        let (info, version) = futures::try_join!(self.docker.info(), self.docker.version())
            .map_err(|error| self.api_error("report its configuration", &error))?;
        Ok(DockerHostInfo {
            rootless: info
                .security_options
                .iter()
                .flatten()
                .any(|option| option.contains("rootless")),
            has_init: version
                .components
                .iter()
                .flatten()
                .any(|component| component.name == "docker-init"),
            memory_bytes: info.mem_total.unwrap_or_default(),
        })
    }

    /// Creates the container without starting it.
    pub async fn launch(&self, options: LaunchOptions<'_>) -> Result<Container<'_>> {
        let mut bindings: HashMap<String, Option<Vec<PortBinding>>> = HashMap::new();
        for (container_port, binding) in options
            .ports
            .iter()
            .flat_map(|ports| ports.0.iter().cloned())
        {
            bindings
                .entry(container_port)
                .or_default()
                .get_or_insert_default()
                .push(binding);
        }
        let workdir = options.workdir;
        let workspace = Mount {
            typ: Some(MountType::BIND),
            source: Some(options.workspace.display().to_string()),
            target: Some(workdir.into()),
            ..Default::default()
        };
        let is_workdir_replaced = options
            .volumes
            .iter()
            .any(|volume| volume.target.trim_end_matches('/') == workdir);
        let exposed_ports = Some(bindings.keys().cloned().collect());
        let mut host_config = HostConfig {
            mounts: (!is_workdir_replaced).then(|| vec![workspace]),
            binds: Some(
                options
                    .volumes
                    .iter()
                    .map(|volume| volume.bind.clone())
                    .collect(),
            ),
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
            ..Default::default()
        };
        if let Some(gpu) = options.gpu {
            gpu.apply(&mut host_config);
        }

        // The image's default command expects the image's working directory.
        let mut image_workdir = None;
        if options.command.is_empty() {
            let image = self
                .inspect_image(&ImageRef::new_unchecked(options.image.to_string()))
                .await?;
            image_workdir = image
                .and_then(|image| image.config.working_dir)
                // An empty path or `/` means that the image sets no directory of its own.
                .filter(|folder| folder.len() > 1);
        }

        let body = ContainerCreateBody {
            image: Some(options.image.to_string()),
            // One empty string clears the image's entrypoint.
            entrypoint: (!options.through_entrypoint).then(|| vec![String::new()]),
            cmd: Some(options.command).filter(|command| !command.is_empty()),
            user: Some(
                options
                    .user
                    .map_or("0:0".into(), |user| format!("{}:{}", user.uid, user.gid)),
            ),
            working_dir: Some(image_workdir.unwrap_or(workdir.into())),
            env: Some(options.env),
            tty: Some(options.tty),
            exposed_ports,
            host_config: Some(host_config),
            ..Default::default()
        };
        let mut container = Container::create(self, body).await?;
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
}

/// A mount in the syntax of Docker's `-v SOURCE:TARGET[:OPTIONS]`.
#[derive(Clone, Debug)]
pub struct Volume {
    /// The whole mount, in the form that Docker receives.
    bind: String,
    target: String,
}

impl FromStr for Volume {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text
            .split_once(":/")
            .filter(|(source, _)| !source.is_empty());
        let (source, rest) = parts
            .ok_or("write a folder or volume and an absolute path, as in `./data:/data:ro`")?;
        let source = if source.starts_with('.') || source.contains('/') {
            // The path must exist, or Docker would create it with root as its owner.
            path::Path::new(source)
                .canonicalize()
                .map_err(|error| format!("{source}: {error}"))?
        } else {
            source.into()
        };
        let target = format!("/{}", rest.split(':').next().unwrap_or_default());
        // On Windows a canonical path starts with a prefix that Docker does not understand.
        Ok(Self {
            bind: format!(
                "{}:/{rest}",
                source.to_string_lossy().trim_start_matches(r"\\?\")
            ),
            target,
        })
    }
}

/// Published ports in the syntax of Docker's `-p [[ADDRESS:]HOST:]CONTAINER[/PROTOCOL]`. A port may
/// be a range.
///
/// The default address is loopback, so that other machines cannot reach a container that can write
/// to the user's folder.
///
/// Each item pairs a container port, such as `8888/tcp`, with its address and port on the host.
#[derive(Clone, Debug)]
pub struct Ports(Vec<(String, PortBinding)>);

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        Self::parse(&text.trim().to_lowercase())
            .ok_or("write it as in `8888:8888` or `127.0.0.1:6006:6006/tcp`")
    }
}

impl Ports {
    fn parse(text: &str) -> Option<Self> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
        };
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let mut parts = ports.rsplitn(3, ':');
        let container_ports = range(parts.next()?)?;
        let host_ports: Vec<String> = match parts.next().unwrap_or_default() {
            // An empty port lets Docker choose one.
            "" => vec![String::new(); container_ports.len()],
            ports => range(ports)?.map(|port| port.to_string()).collect(),
        };
        let address = parts
            .next()
            .filter(|address| !address.is_empty())
            .unwrap_or("127.0.0.1")
            .trim_matches(['[', ']']);
        let is_valid = ["tcp", "udp", "sctp"].contains(&protocol)
            && host_ports.len() == container_ports.len()
            && address.parse::<std::net::IpAddr>().is_ok();
        if !is_valid {
            return None;
        }

        let binding = |port| PortBinding {
            host_ip: Some(address.into()),
            host_port: Some(port),
        };
        let bindings = container_ports
            .zip(host_ports)
            .map(|(container_port, host_port)| {
                (format!("{container_port}/{protocol}"), binding(host_port))
            });
        Some(Self(bindings.collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_as_docker_reads_them() {
        let read = |text: &str| {
            let shown = |(container_port, binding): (String, PortBinding)| {
                format!(
                    "{}|{}|{container_port}",
                    binding.host_ip.unwrap(),
                    binding.host_port.unwrap()
                )
            };
            text.parse::<Ports>()
                .map(|ports| ports.0.into_iter().map(shown).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(read("8888").unwrap(), "127.0.0.1||8888/tcp");
        assert_eq!(read("80:8888/UDP").unwrap(), "127.0.0.1|80|8888/udp");
        assert_eq!(read("0.0.0.0:80:8888").unwrap(), "0.0.0.0|80|8888/tcp");
        assert_eq!(read("127.0.0.1::80").unwrap(), "127.0.0.1||80/tcp");
        assert_eq!(read("[::1]:1-2:3-4").unwrap(), "::1|1|3/tcp ::1|2|4/tcp");
        for text in [
            "",
            "http",
            "70000",
            "1-2:3",
            "2-1",
            "localhost:80:80",
            "80/quic",
        ] {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_volume_is_a_name_or_a_path_that_exists() {
        assert_eq!(
            "models:/models:ro".parse::<Volume>().unwrap().bind,
            "models:/models:ro"
        );
        let here = std::env::current_dir().unwrap().canonicalize().unwrap();
        assert_eq!(
            ".:/src".parse::<Volume>().unwrap().bind,
            format!("{}:/src", here.display())
        );
        for text in ["/data", ":/data", "data:data", "./no-such-folder:/data"] {
            assert!(text.parse::<Volume>().is_err(), "{text}");
        }
    }
}
