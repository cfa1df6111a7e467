//! Which engine to talk to: what the `docker` client would decide.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt, fs};

use bollard::{API_DEFAULT_VERSION, Docker};
use serde_json::Value;

use crate::model::{Cause, Error, Result, Sha256};

const DEFAULT_HOST: &str = if cfg!(windows) { "npipe:////./pipe/docker_engine" } else { "unix:///var/run/docker.sock" };

const SCHEMES: [&str; 6] = ["unix", "tcp", "ssh", "npipe", "http", "https"];

/// Where an engine listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    address: String,
    /// The folder of a context's own certificates.
    tls: Option<PathBuf>,
}

impl Host {
    /// `DOCKER_HOST`, else the chosen context's address, else the local socket.
    pub fn current() -> Result<Self> {
        if let Some(address) = variable("DOCKER_HOST") {
            return Ok(Self { address, tls: None });
        }
        let name =
            variable("DOCKER_CONTEXT").or_else(|| field(&config_folder().join("config.json"), "/currentContext"));
        let name = name.unwrap_or_default();
        Self::of_context(&name).ok_or_else(|| {
            Error::external(Cause::Docker, format!("there is no Docker context `{name}`"), "see `docker context ls`")
        })
    }

    fn of_context(name: &str) -> Option<Self> {
        if ["", "default"].contains(&name) {
            return Some(Self { address: variable("DOCKER_HOST").unwrap_or(DEFAULT_HOST.into()), tls: None });
        }
        let (folder, id) = (config_folder().join("contexts"), Sha256::of(name));
        let address = field(&folder.join(format!("meta/{id}/meta.json")), "/Endpoints/docker/Host")?;
        Some(Self { address, tls: Some(folder.join(format!("tls/{id}/docker"))).filter(|tls| tls.is_dir()) })
    }

    pub(super) fn client(&self) -> Result<Docker, bollard::errors::Error> {
        let Some(tls) = &self.tls else { return Docker::connect_with_host(&self.address) };
        let [key, certificate, authority] = ["key.pem", "cert.pem", "ca.pem"].map(|name| tls.join(name));
        Docker::connect_with_ssl(&self.address, &key, &certificate, &authority, 0, API_DEFAULT_VERSION)
    }
}

/// An address as in `DOCKER_HOST`, or a context's name.
impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            Some((scheme, rest)) if SCHEMES.contains(&scheme) && !rest.is_empty() && !rest.starts_with('-') => {
                Some(Self { address: text.into(), tls: None })
            }
            None if !text.is_empty() => Self::of_context(text),
            _ => None,
        }
        .ok_or_else(|| {
            "give a name from `docker context ls`, or unix://PATH, tcp://HOST:PORT or ssh://USER@HOST".into()
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.address)
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn config_folder() -> PathBuf {
    variable("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker"))).unwrap_or_default()
}

fn field(file: &Path, pointer: &str) -> Option<String> {
    Some(serde_json::from_slice::<Value>(&fs::read(file).ok()?).ok()?.pointer(pointer)?.as_str()?.to_owned())
}
