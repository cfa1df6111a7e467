//! Chooses the Docker host in the same way as the `docker` client, and otherwise looks for a
//! rootless Docker or for Podman.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt, fs};

use bollard::{API_DEFAULT_VERSION, Docker};
use serde_json::Value;

use crate::model::{Cause, Error, LogError, LogIoError, Result, Sha256};

const SCHEMES: [&str; 6] = ["unix", "tcp", "ssh", "npipe", "http", "https"];

/// The address of a Docker daemon.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DockerHost {
    address: String,
    /// The folder with the TLS certificates of a Docker context.
    tls_folder: Option<PathBuf>,
}

impl DockerHost {
    /// Returns the host from `DOCKER_HOST`, or else from the current context, or else the default
    /// one.
    pub fn current() -> Result<Self> {
        if let Some(address) = non_empty_env_var("DOCKER_HOST") {
            return Ok(Self {
                address,
                tls_folder: None,
            });
        }
        let name = non_empty_env_var("DOCKER_CONTEXT")
            .or_else(|| json_field(&config_folder().join("config.json"), "/currentContext"));
        let name = name.unwrap_or_default();
        let host = Self::of_context(&name).ok_or_else(|| {
            Error::external(
                Cause::Docker,
                format!("there is no Docker context `{name}`"),
                "see `docker context ls`",
            )
        })?;
        // Over ssh, Podman's address names a socket, whereas Docker's runs a program.
        if host.address.starts_with("ssh://")
            && non_empty_env_var("CONTAINER_HOST").as_ref() == Some(&host.address)
        {
            return Err(Error::external(
                Cause::Docker,
                "cudabox cannot use an ssh:// address in CONTAINER_HOST",
                "forward Podman's socket with `ssh -L LOCAL_PATH:REMOTE_PATH`, and set \
                 CONTAINER_HOST to unix://LOCAL_PATH",
            ));
        }
        Ok(host)
    }

    /// Returns the host of a Docker context, or `None` if there is no such context. An empty name
    /// means the default context.
    fn of_context(name: &str) -> Option<Self> {
        if ["", "default"].contains(&name) {
            return Some(Self {
                address: non_empty_env_var("DOCKER_HOST").unwrap_or_else(default_address),
                tls_folder: None,
            });
        }
        let folder = config_folder().join("contexts");
        // Docker names the folder of a context after the hash of its name.
        let id = Sha256::of(name);
        let address = json_field(
            &folder.join(format!("meta/{id}/meta.json")),
            "/Endpoints/docker/Host",
        )?;
        Some(Self {
            address,
            tls_folder: Some(folder.join(format!("tls/{id}/docker")))
                .filter(|tls_folder| tls_folder.is_dir()),
        })
    }

    /// Creates an API client, without connecting yet.
    pub(super) fn client(&self) -> Result<Docker, bollard::errors::Error> {
        let Some(tls_folder) = &self.tls_folder else {
            return Docker::connect_with_host(&self.address);
        };
        let [key, certificate, authority] =
            ["key.pem", "cert.pem", "ca.pem"].map(|name| tls_folder.join(name));
        Docker::connect_with_ssl(
            &self.address,
            &key,
            &certificate,
            &authority,
            // The timeout in seconds. `Engine::connect` replaces it before the first request.
            0,
            API_DEFAULT_VERSION,
        )
    }
}

/// Parses an address in the syntax of `DOCKER_HOST`, or the name of a Docker context.
impl FromStr for DockerHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            Some((scheme, rest))
                // A host that starts with `-` would be read as an option by ssh.
                if SCHEMES.contains(&scheme) && !rest.is_empty() && !rest.starts_with('-') =>
            {
                Some(Self {
                    address: text.into(),
                    tls_folder: None,
                })
            }
            None if !text.is_empty() => Self::of_context(text),
            _ => None,
        }
        .ok_or_else(|| {
            "give a name from `docker context ls`, or unix://PATH, tcp://HOST:PORT or \
             ssh://USER@HOST"
                .into()
        })
    }
}

impl fmt::Display for DockerHost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.address)
    }
}

#[cfg(unix)]
fn default_address() -> String {
    super::sockets::find(non_empty_env_var("CONTAINER_HOST"))
}

/// Returns Docker's pipe, on which a Podman machine listens too if Docker does not.
#[cfg(not(unix))]
fn default_address() -> String {
    "npipe:////./pipe/docker_engine".into()
}

fn non_empty_env_var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn config_folder() -> PathBuf {
    non_empty_env_var("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".docker")))
        .unwrap_or_default()
}

/// Returns the string at a JSON pointer in one of Docker's configuration files.
fn json_field(file: &Path, pointer: &str) -> Option<String> {
    let bytes = fs::read(file).ok_if_exists("read Docker's configuration")?;
    let json: Value = serde_json::from_slice(&bytes).ok_or_log("parse Docker's configuration")?;
    Some(json.pointer(pointer)?.as_str()?.to_owned())
}
