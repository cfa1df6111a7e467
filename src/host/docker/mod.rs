//! The Docker Engine, through its API. Nothing here needs the `docker` client.

mod archive;
mod build;
mod container;
mod driver;
mod gpu;
mod helper_images;
mod host;
mod image;
mod launch;
mod login;
mod orphans;
mod sandbox;
mod unpack;
mod upload;
mod workshop;

use std::io;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::query_parameters::InspectNetworkOptions;
use tokio::sync::OnceCell;

pub use build::{BuildRequest, Network, step_failure};
pub use container::{Container, Entry, Printed};
pub use gpu::{Attachment, Gpus, NoGpu, Via};
pub use helper_images::{helper_tag, is_helper};
pub use host::Host;
pub use image::{Image, ImageId};
pub use launch::{Account, Launch, Ports, Volume};
pub use login::{lack_of_login, registry_access};
pub use sandbox::{Ending, Exec, Ran, Sandbox};
pub use upload::{TarWriter, hung_up};
pub use workshop::{BuildContainer, Setting};

use crate::model::facts::Arch;
use crate::model::{Cause, Error, Result, root_cause};

/// The engine answers a build only once it has read the whole context, which may be gigabytes.
const PATIENCE: Duration = Duration::from_secs(6 * 3600);
const GREETING_PATIENCE: Duration = Duration::from_secs(20);

pub struct Engine {
    docker: Docker,
    host: String,
    is_podman: OnceCell<bool>,
}

impl Engine {
    /// Without `host`, to the engine that the `docker` client would use.
    pub async fn connect(host: Option<&Host>) -> Result<Self> {
        let host = host.cloned().map_or_else(Host::current, Ok)?;
        let greet = async { host.client()?.with_timeout(GREETING_PATIENCE).negotiate_version().await };
        match greet.await {
            Ok(docker) => {
                Ok(Self { docker: docker.with_timeout(PATIENCE), host: host.to_string(), is_podman: OnceCell::new() })
            }
            Err(error) => Err(unreachable(&host.to_string(), &error)),
        }
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub async fn ping(&self) -> Result<()> {
        let answer = self.docker.clone().with_timeout(GREETING_PATIENCE).ping().await;
        answer.map(drop).map_err(|error| unreachable(&self.host, &error))
    }

    pub async fn arch(&self) -> Result<Option<Arch>> {
        let version = self.docker.version().await.map_err(|error| self.fault("tell its version", &error))?;
        Ok(version.arch.and_then(|name| name.parse().ok()))
    }

    async fn is_podman(&self) -> Result<bool> {
        let ask = async || {
            let version = self.docker.version().await.map_err(|error| self.fault("tell its version", &error))?;
            Ok(version.components.iter().flatten().any(|component| component.name.starts_with("Podman")))
        };
        self.is_podman.get_or_try_init(ask).await.copied()
    }

    /// The name of Docker's network mode.
    async fn network_mode(&self, network: Network) -> &'static str {
        match network {
            Network::None => "none",
            // An engine without a bridge gives a container the host's network or none.
            Network::Outside if self.docker.inspect_network("bridge", None::<InspectNetworkOptions>).await.is_err() => {
                "host"
            }
            Network::Outside => "default",
        }
    }

    /// `cannot {doing}`, with the engine's own reason.
    fn fault(&self, doing: &str, error: &ApiError) -> Error {
        match error {
            ApiError::DockerResponseServerError { message: why, .. } | ApiError::DockerStreamError { error: why } => {
                let fix = match why.contains("no space left") {
                    true => "free some space: `docker system df` shows what Docker holds",
                    false => "see the engine's log, and try again",
                };
                Error::external(Cause::Docker, format!("Docker cannot {doing}: {}", why.trim()), fix)
            }
            _ => {
                let message = format!("lost Docker at {} while trying to {doing}: {}", self.host, root_cause(error));
                Error::external(Cause::Docker, message, "check that the engine is running, and try again")
            }
        }
    }
}

fn unreachable(host: &str, error: &ApiError) -> Error {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let denied = causes
        .any(|cause| cause.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::PermissionDenied));
    let (message, fix) = match error {
        _ if denied => (
            format!("this user may not use Docker's socket at {host}"),
            "run `sudo usermod -aG docker $USER` and log in again, or use rootless Docker",
        ),
        ApiError::SocketNotFoundError(_) => (
            format!("Docker is not running: there is no socket at {host}"),
            "install or start Docker, or point DOCKER_HOST at an engine",
        ),
        _ => (format!("Docker does not answer at {host}: {}", root_cause(error)), "start Docker, or check DOCKER_HOST"),
    };
    Error::external(Cause::Docker, message, fix)
}

fn is_not_found(error: &ApiError) -> bool {
    matches!(error, ApiError::DockerResponseServerError { status_code: 404, .. })
}
