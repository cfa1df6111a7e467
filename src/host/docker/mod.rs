//! Talks to the Docker daemon, or to Podman, through Docker's API. Nothing here needs a client
//! program.

mod archive;
mod build;
mod build_container;
mod container;
mod driver;
mod gpu;
mod gpu_request;
mod gpu_selection;
mod helper_images;
mod host;
mod image;
mod launch;
mod login;
mod orphans;
mod pipe;
mod podman;
mod sandbox;
#[cfg(unix)]
mod sockets;
mod unpack;
mod upload;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::models::{SystemInfo, SystemVersion};
use bollard::query_parameters::InspectNetworkOptions;
use tracing::debug;

pub use build::{BuildKitRequest, NetworkAccess, step_failure};
pub use build_container::{BuildContainer, ExecOptions};
pub use container::{Container, ContainerFile, ContainerStdin, OutputChunk};
pub use gpu::{AttachMethod, GpuAttachment, GpuSearchResult, NoGpu, driver_state};
pub use gpu_selection::GpuSelection;
pub use helper_images::{helper_tag, is_helper_image};
pub use host::DockerHost;
pub use image::{DockerImage, ImageId};
pub use launch::{BindMount, CallingUser, DockerHostInfo, LaunchOptions};
pub use login::{missing_login_reason, registry_access};
pub use pipe::CommandPipe;
pub use sandbox::{Exec, ExecOutput, ExecStatus, Sandbox};
pub use upload::{TarWriter, upload_error};

use crate::model::facts::Arch;
use crate::model::{Cause, Error, LogError, LogIoError, Result, root_cause};

/// The timeout of ordinary requests. It is long because Docker answers a build only after reading
/// the whole build context, which may be gigabytes.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
/// How long to wait for the first sign of life from the daemon or a container.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

/// Words in Docker's errors, each with what the user can do.
const KNOWN_REFUSALS: [(&str, &str); 9] = [
    (
        "no space left",
        "free some space: `docker system df` shows what Docker holds",
    ),
    (
        "is already in use by",
        "choose another `--name`, or remove that container with `docker rm`",
    ),
    (
        "insufficient UIDs or GIDs",
        "ask an administrator for 65536 ids in /etc/subuid and /etc/subgid, and then run \
         `podman system migrate`",
    ),
    (
        "unable to find network",
        "check `--network` against `docker network ls`",
    ),
    ("port is already allocated", PORT_TAKEN_HINT),
    ("address already in use", PORT_TAKEN_HINT),
    (
        "bind source path does not exist",
        "the Docker host must have that folder at the same path; on a remote host, mount a \
         volume instead, as in `-v NAME:/workspace`",
    ),
    (
        "a container: network ",
        "check `--network` against `docker network ls`",
    ),
    (
        "No command specified",
        "the image has no default command, so give one",
    ),
];
const PORT_TAKEN_HINT: &str = "stop what listens on that port, or choose another with `-p`";

/// A connection to a Docker daemon.
pub struct Engine {
    docker: Docker,
    host: String,
    version: SystemVersion,
    /// The answers of [`Self::last_instruction`]. An image's id covers its history.
    last_instructions: Mutex<HashMap<ImageId, String>>,
}

impl Engine {
    /// Connects to `host`, which defaults to the one that the `docker` client would use.
    pub async fn connect(host: Option<&DockerHost>) -> Result<Self> {
        let host = host.cloned().map_or_else(DockerHost::current, Ok)?;
        debug!("connecting to Docker at {host}");
        let handshake = async {
            let client = with_request_log(host.client()?).with_timeout(HANDSHAKE_TIMEOUT);
            // bollard leaves the API's version out of its URLs, so there is none to negotiate.
            let version = client.version().await?;
            Ok((client, version))
        };
        match handshake.await {
            Ok((docker, version)) => Ok(Self {
                docker: docker.with_timeout(REQUEST_TIMEOUT),
                host: host.to_string(),
                version,
                last_instructions: Mutex::default(),
            }),
            Err(error) => Err(connection_error(&host.to_string(), &error)),
        }
    }

    /// Returns the daemon's address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Returns a text that changes when the daemon restarts, or `None` if it has no local socket.
    pub fn local_daemon_identity(&self) -> Option<String> {
        let socket = std::fs::metadata(self.host.strip_prefix("unix://")?);
        let created = socket
            .and_then(|socket| socket.modified())
            .ok_or_log("read the time of Docker's socket")?;
        let since_epoch = created.duration_since(std::time::UNIX_EPOCH);
        let nanoseconds = since_epoch.unwrap_or_default().as_nanos();
        Some(format!("{} {nanoseconds}", self.host))
    }

    /// Returns the folder in which the engine keeps images, or `None` if that is on another machine
    /// or in a virtual one.
    pub async fn storage_folder(&self) -> Option<PathBuf> {
        self.host.strip_prefix("unix://")?;
        let info = self.info().await.ok_or_log("find the engine's storage")?;
        let hostname = std::fs::read_to_string("/proc/sys/kernel/hostname")
            .ok_if_exists("read the hostname")?;
        let folder = PathBuf::from(info.docker_root_dir?);
        (info.name? == hostname.trim() && folder.is_dir()).then_some(folder)
    }

    /// Checks that the daemon still answers.
    pub async fn ping(&self) -> Result<()> {
        let answer = self
            .docker
            .clone()
            .with_timeout(HANDSHAKE_TIMEOUT)
            .ping()
            .await;
        answer
            .map(drop)
            .map_err(|error| connection_error(&self.host, &error))
    }

    /// Returns the Docker host's architecture, if cudabox supports it.
    pub fn arch(&self) -> Option<Arch> {
        self.version.arch.as_ref()?.parse().ok()
    }

    async fn info(&self) -> Result<SystemInfo> {
        let info = self.docker.info().await;
        info.map_err(|error| self.api_error("report its configuration", &error))
    }

    /// Returns the Docker network mode for `network`: `none`, `default` or `host`.
    async fn network_mode(&self, network: NetworkAccess) -> &'static str {
        match network {
            NetworkAccess::None => "none",
            NetworkAccess::Allowed => {
                // A daemon without a bridge can give a container only the host's network.
                let bridge = self
                    .docker
                    .inspect_network("bridge", None::<InspectNetworkOptions>)
                    .await;
                if bridge.as_ref().is_err_and(is_not_found) {
                    debug!("Docker has no bridge network, so the host's is used");
                    "host"
                } else if bridge.ok_or_log("find Docker's bridge network").is_some() {
                    "default"
                } else {
                    "host"
                }
            }
        }
    }

    /// Converts an API error. With the action `list images`, the message is "Docker cannot list
    /// images: ...".
    fn api_error(&self, action: &str, error: &ApiError) -> Error {
        let name = if self.is_podman() { "Podman" } else { "Docker" };
        let (message, fix) = match error {
            ApiError::DockerResponseServerError {
                message: reason, ..
            }
            | ApiError::DockerStreamError { error: reason } => {
                let message = format!("{name} cannot {action}: {}", reason.trim());
                let fix = KNOWN_REFUSALS
                    .iter()
                    .find(|(words, _)| message.contains(words))
                    .map_or("see Docker's log, and try again", |(_, fix)| fix);
                (message, fix)
            }
            _ => {
                let message = format!(
                    "lost {name} at {} while trying to {action}: {}",
                    self.host,
                    root_cause(error)
                );
                (message, "check that Docker is running, and try again")
            }
        };
        let fix = fix
            .replace("`docker ", &format!("`{} ", name.to_lowercase()))
            .replace("Docker", name);
        Error::external(Cause::Docker, message, fix)
    }
}

/// Makes the client log the method and path of every request. The query and the body are left out,
/// because build arguments and environment variables may hold secrets.
fn with_request_log(docker: Docker) -> Docker {
    docker.with_request_modifier(|request| {
        debug!("{} {}", request.method(), request.uri().path());
        request
    })
}

/// Explains why the daemon at `host` cannot be reached.
fn connection_error(host: &str, error: &ApiError) -> Error {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    });
    let is_denied = causes.any(|cause| {
        cause
            .downcast_ref::<io::Error>()
            .is_some_and(|io| io.kind() == io::ErrorKind::PermissionDenied)
    });
    if let Some(start_hint) = podman::start_hint(host) {
        let (message, fix) = if is_denied {
            (
                format!("this user may not use Podman's socket at {host}"),
                "use your own Podman: unset DOCKER_HOST and CONTAINER_HOST, and run \
                 `systemctl --user enable --now podman.socket`",
            )
        } else {
            (
                format!("Podman's service is not running at {host}"),
                start_hint,
            )
        };
        return Error::external(Cause::Docker, message, fix);
    }
    let (message, fix) = match error {
        _ if is_denied => (
            format!("this user may not use Docker's socket at {host}"),
            "run `sudo usermod -aG docker $USER` and log in again, or use rootless Docker",
        ),
        ApiError::SocketNotFoundError(_) => (
            format!("Docker is not running: there is no socket at {host}"),
            "install or start Docker or Podman, or point DOCKER_HOST at a Docker daemon",
        ),
        _ => (
            format!("Docker does not answer at {host}: {}", root_cause(error)),
            "start Docker, or check DOCKER_HOST",
        ),
    };
    Error::external(Cause::Docker, message, fix)
}

fn is_not_found(error: &ApiError) -> bool {
    matches!(
        error,
        ApiError::DockerResponseServerError {
            status_code: 404,
            ..
        }
    )
}

fn is_conflict(error: &ApiError) -> bool {
    matches!(
        error,
        ApiError::DockerResponseServerError {
            status_code: 409,
            ..
        }
    )
}
