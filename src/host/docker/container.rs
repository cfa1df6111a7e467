//! A container that lasts as long as its value does.

use std::pin::Pin;
use std::time::Duration;

use bollard::Docker;
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::errors::Error as ApiError;
use bollard::models::{ContainerCreateBody, HealthConfig, HostConfigLogConfig};
use bollard::query_parameters::{
    AttachContainerOptionsBuilder, CreateContainerOptions, DownloadFromContainerOptionsBuilder,
    KillContainerOptionsBuilder, RemoveContainerOptionsBuilder, ResizeContainerTTYOptionsBuilder,
    StartContainerOptions, UploadToContainerOptionsBuilder, WaitContainerOptionsBuilder,
};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::io::AsyncWrite;
use tokio::task::JoinHandle;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Engine, ImageId, is_not_found};
use crate::host::store::{blocking, joined};
use crate::model::{Cause, Error, Result};

/// How long the engine has to take a container away.
pub(super) const REMOVAL_PATIENCE: Duration = Duration::from_secs(20);
/// Docker's default starts with Ctrl-P, which shells use for their history.
const DETACH_KEYS: &str = "ctrl-@,ctrl-^,ctrl-_";

pub type Input = Pin<Box<dyn AsyncWrite + Send>>;

/// Something to put in a container, at an absolute path.
pub enum Entry<'a> {
    /// One that any user may write to.
    Folder(&'a str),
    File(&'a str, &'a [u8]),
    Program(&'a str, &'a [u8]),
}

/// A piece of what a container printed.
pub enum Printed {
    Stdout(bytes::Bytes),
    Stderr(bytes::Bytes),
}

pub struct Container<'a> {
    pub(super) engine: &'a Engine,
    pub(super) id: String,
    /// Where the user's own files are mounted.
    pub(super) mounted: Vec<String>,
    is_auto_removed: bool,
    _removal: Removal,
}

impl Engine {
    /// A container that is never started, and so needs no shell: it is only read.
    pub async fn unstarted(&self, image: &ImageId) -> Result<Container<'_>> {
        let (image, cmd) = (Some(image.to_string()), Some(vec!["true".into()]));
        Container::create(self, ContainerCreateBody { image, cmd, ..Default::default() }).await
    }
}

impl<'a> Container<'a> {
    /// Its stdin is this process's connection, so it sees the end of input when this process ends in any way.
    pub(super) async fn create(engine: &'a Engine, mut body: ContainerCreateBody) -> Result<Self> {
        for flag in [&mut body.open_stdin, &mut body.stdin_once, &mut body.attach_stdin] {
            *flag = Some(true);
        }
        body.healthcheck = Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() });
        body.labels.get_or_insert_default().extend(super::orphans::owner_labels());
        let host = body.host_config.get_or_insert_default();
        // Podman forgets the exit status with the container, and then reports 0.
        let is_auto_removed = !engine.is_podman().await?;
        host.auto_remove = Some(is_auto_removed);
        host.log_config = Some(HostConfigLogConfig { typ: Some("none".into()), config: None });

        // A task of its own, so that a container whose creation Ctrl-C cuts short is still found and removed.
        let (docker, (emit, told)) = (engine.docker.clone(), tokio::sync::oneshot::channel());
        let creation = tokio::spawn(async move {
            let created = docker.create_container(None::<CreateContainerOptions>, body).await.map(|made| made.id);
            let id = created.as_ref().ok().cloned();
            emit.send(created).ok();
            id
        });
        let removal = Removal { docker: engine.docker.clone(), creation };
        let created = told.await.expect("the task answers before it ends");
        let id = created.map_err(|error| engine.fault("create a container", &error))?;
        Ok(Self { engine, id, mounted: Vec::new(), is_auto_removed, _removal: removal })
    }

    /// Connects to the container's streams and starts it.
    pub async fn start(&self) -> Result<(Input, impl Stream<Item = Printed> + Unpin + use<>)> {
        let (docker, fault) = (&self.engine.docker, |error| self.engine.fault("start a container", &error));
        let options = AttachContainerOptionsBuilder::new().stream(true).stdin(true).stdout(true).stderr(true);
        let options = options.detach_keys(DETACH_KEYS).build();
        let AttachContainerResults { input, output } =
            docker.attach_container(&self.id, Some(options)).await.map_err(fault)?;
        docker.start_container(&self.id, None::<StartContainerOptions>).await.map_err(fault)?;
        Ok((input, printed(output)))
    }

    /// The exit status. Ask before `start`, since the engine may forget a container as soon as it has ended, and await
    /// it afterwards.
    pub fn status(&self) -> impl Future<Output = Result<u8>> {
        let wait = |condition| {
            let options = WaitContainerOptionsBuilder::new().condition(condition).build();
            let (docker, id) = (self.engine.docker.clone(), self.id.clone());
            tokio::spawn(async move { docker.wait_container(&id, Some(options)).next().await })
        };
        let removal = self.is_auto_removed.then(|| wait("removed"));
        async move {
            match joined(removal.unwrap_or_else(|| wait("not-running"))).await {
                Some(Ok(ended)) => Ok(ended.status_code as u8),
                Some(Err(ApiError::DockerContainerWaitError { code, .. })) => Ok(code as u8),
                Some(Err(error)) => Err(self.engine.fault("wait for the container", &error)),
                None => Err(Error::external(
                    Cause::Docker,
                    "lost Docker while the container ran",
                    "check that the engine is running",
                )),
            }
        }
    }

    /// The container may have ended meanwhile, so a refusal means nothing.
    pub async fn signal(&self, name: &str) {
        let options = KillContainerOptionsBuilder::new().signal(name).build();
        self.engine.docker.kill_container(&self.id, Some(options)).await.ok();
    }

    pub async fn resize(&self, (columns, rows): (u16, u16)) {
        let options = ResizeContainerTTYOptionsBuilder::new().w(columns.into()).h(rows.into()).build();
        self.engine.docker.resize_container_tty(&self.id, options).await.ok();
    }

    /// Any user can read what is put, since the image's may not be root.
    pub async fn put(&self, entries: &[Entry<'_>]) -> Result<()> {
        let mut tar = tar::Builder::new(Vec::new());
        for entry in entries {
            let (kind, mode, path, bytes) = match *entry {
                Entry::Folder(path) => (tar::EntryType::Directory, 0o777, path, &[][..]),
                Entry::File(path, bytes) => (tar::EntryType::Regular, 0o644, path, bytes),
                Entry::Program(path, bytes) => (tar::EntryType::Regular, 0o755, path, bytes),
            };
            // The engine would write through the mount, to the user's own file.
            if self.mounted.iter().any(|mount| std::path::Path::new(path).starts_with(mount)) {
                continue;
            }
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(bytes.len() as u64);
            tar.append_data(&mut header, path.trim_start_matches('/'), bytes).expect("a path of cudabox's own");
        }
        let body = bollard::body_full(tar.into_inner().expect("a tar in memory").into());
        let options = UploadToContainerOptionsBuilder::new().path("/").build();
        let sent = self.engine.docker.upload_to_container(&self.id, Some(options), body).await;
        sent.map_err(|error| self.engine.fault("copy files into the container", &error))
    }

    /// Gives `read` a tar of what is at `path`, if anything is.
    pub async fn archive<T: Send + 'static>(
        &self,
        path: &str,
        read: impl FnOnce(&mut dyn std::io::Read) -> T + Send + 'static,
    ) -> Result<Option<T>> {
        let options = DownloadFromContainerOptionsBuilder::new().path(path).build();
        let mut chunks = self.engine.docker.download_from_container(&self.id, Some(options)).boxed();
        let first = match chunks.try_next().await {
            Err(error) if is_not_found(&error) => return Ok(None),
            first => first.map_err(|error| self.engine.fault(&format!("copy {path} out of the container"), &error))?,
        };
        let all = futures::stream::iter(first.map(Ok)).chain(chunks.map_err(std::io::Error::other));
        let mut reader = SyncIoBridge::new(StreamReader::new(all));
        Ok(Some(blocking(move || read(&mut reader)).await))
    }

    /// The bytes of a plain file, if there is one.
    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let options = DownloadFromContainerOptionsBuilder::new().path(path).build();
        match self.engine.docker.download_from_container(&self.id, Some(options)).try_collect::<Vec<_>>().await {
            Ok(chunks) => Ok(only_file(&chunks.concat())),
            Err(error) if is_not_found(&error) => Ok(None),
            Err(error) => Err(self.engine.fault(&format!("copy {path} out of the container"), &error)),
        }
    }
}

/// Ends where the connection breaks; asking for the status then says why.
pub(super) fn printed(output: impl Stream<Item = Result<LogOutput, ApiError>>) -> impl Stream<Item = Printed> {
    output.scan((), |(), piece| {
        std::future::ready(piece.ok().map(|piece| match piece {
            LogOutput::StdErr { message } => Printed::Stderr(message),
            other => Printed::Stdout(other.into_bytes()),
        }))
    })
}

fn only_file(tar: &[u8]) -> Option<Vec<u8>> {
    let mut archive = tar::Archive::new(tar);
    let mut entry = archive.entries().ok()?.next()?.ok().filter(|entry| entry.header().entry_type().is_file())?;
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut entry, &mut bytes).ok()?;
    Some(bytes)
}

/// Ends when the container is gone.
pub(super) async fn remove(docker: &Docker, id: &str) {
    let options = RemoveContainerOptionsBuilder::new().force(true).v(true).build();
    if docker.remove_container(id, Some(options)).await.is_err_and(|error| !is_not_found(&error)) {
        // The engine is already removing it.
        let options = WaitContainerOptionsBuilder::new().condition("removed").build();
        docker.wait_container(id, Some(options)).next().await;
    }
}

struct Removal {
    docker: Docker,
    creation: JoinHandle<Option<String>>,
}

impl Drop for Removal {
    /// Blocks, because after Ctrl-C the process ends as soon as this returns.
    fn drop(&mut self) {
        let removal = async {
            let Ok(Some(id)) = (&mut self.creation).await else { return };
            remove(&self.docker, &id).await;
        };
        let runtime = tokio::runtime::Handle::current();
        tokio::task::block_in_place(|| runtime.block_on(tokio::time::timeout(REMOVAL_PATIENCE, removal))).ok();
    }
}
