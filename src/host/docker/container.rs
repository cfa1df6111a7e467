//! Creates and controls a container, and removes it when its handle is dropped.

use std::io::{self, Read};
use std::path::Path;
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
use tracing::debug;

use super::orphans::owner_labels;
use super::{Engine, ImageId, is_conflict, is_not_found};
use crate::host::cleanup::finish_blocking;
use crate::host::store::{join_task, run_blocking};
use crate::model::{Cause, Error, LogError, Result};

/// How long to wait for Docker to remove a container.
pub(super) const REMOVAL_TIMEOUT: Duration = Duration::from_secs(20);
/// The keys that detach from a container, chosen to be hard to type by accident. Docker's default
/// starts with Ctrl-P, which shells use for their history.
const DETACH_KEYS: &str = "ctrl-@,ctrl-^,ctrl-_";

/// The stdin of a container, or of a command in one.
pub type ContainerStdin = Pin<Box<dyn AsyncWrite + Send>>;

/// A file or a folder to copy into a container, with its absolute path.
pub enum ContainerFile<'a> {
    /// A folder that every user may write to.
    Folder(&'a str),
    File(&'a str, &'a [u8]),
    /// An executable file.
    Program(&'a str, &'a [u8]),
}

/// A piece of a container's output.
pub enum OutputChunk {
    Stdout(bytes::Bytes),
    Stderr(bytes::Bytes),
}

/// A container that is removed when this value is dropped.
pub struct Container<'a> {
    pub(super) engine: &'a Engine,
    pub(super) id: String,
    /// The paths at which the user's own files are mounted.
    pub(super) user_mount_paths: Vec<String>,
    is_auto_removed: bool,
    removal: RemovalGuard,
}

/// How Docker knows a new container, and how long the container lives.
#[derive(Clone, Copy)]
pub(super) struct ContainerIdentity<'a> {
    pub name: Option<&'a str>,
    /// Whether it outlives this process. Docker then keeps it and its log until the user removes it.
    pub is_detached: bool,
    pub is_podman: bool,
}

impl Engine {
    /// Creates a container only to read its files. It is never started, so the image needs no
    /// shell.
    pub async fn create_unstarted(&self, image: &ImageId) -> Result<Container<'_>> {
        let body = ContainerCreateBody {
            image: Some(image.to_string()),
            cmd: Some(vec!["true".into()]),
            ..Default::default()
        };
        Container::create(self, body).await
    }
}

impl<'a> Container<'a> {
    /// Creates a container whose stdin is tied to this process's connection to Docker. The stdin
    /// therefore closes when this process ends, even if the process is killed.
    pub(super) async fn create(engine: &'a Engine, body: ContainerCreateBody) -> Result<Self> {
        let identity = ContainerIdentity {
            name: None,
            is_detached: false,
            is_podman: engine.is_podman(),
        };
        Self::create_as(engine, body, identity).await
    }

    /// Creates a container as [`Self::create`] does, except that it may be named or detached.
    pub(super) async fn create_as(
        engine: &'a Engine,
        mut body: ContainerCreateBody,
        identity: ContainerIdentity<'_>,
    ) -> Result<Self> {
        // Podman forgets the exit status when it removes a container, and then reports 0.
        let is_auto_removed = !identity.is_podman && !identity.is_detached;
        if identity.is_podman {
            // Podman can be configured to map ids in other ways, such as `keep-id`. Root would then
            // not be the user of a rootless Podman, and other users not themselves.
            body.host_config.get_or_insert_default().userns_mode = Some("host".into());
        }
        // A detached container has no owner, so it is never removed as an orphan.
        if !identity.is_detached {
            body.open_stdin = Some(true);
            body.stdin_once = Some(true);
            body.attach_stdin = Some(true);
            // The test `NONE` turns off the image's health check.
            body.healthcheck = Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            });
            body.labels.get_or_insert_default().extend(owner_labels());
            let host_config = body.host_config.get_or_insert_default();
            host_config.auto_remove = Some(is_auto_removed);
            host_config.log_config = Some(HostConfigLogConfig {
                typ: Some("none".into()),
                config: None,
            });
        }
        let options = identity.name.map(|name| CreateContainerOptions {
            name: Some(name.into()),
            ..Default::default()
        });

        // Create the container in a separate task. If Ctrl-C cancels the caller, that task still
        // learns the id, so the container can be removed.
        let docker = engine.docker.clone();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let creation = tokio::spawn(async move {
            let created = docker
                .create_container(options, body)
                .await
                .map(|response| response.id);
            let id = created.as_ref().ok().cloned();
            sender
                .send(created)
                .map_err(|_| "the caller was cancelled")
                .log_error("hand over a new container");
            id
        });
        let removal = RemovalGuard {
            docker: engine.docker.clone(),
            creation,
            is_podman: identity.is_podman,
            is_cancelled: false,
        };
        let created = receiver.await.expect("the task answers before it ends");
        let id = created.map_err(|error| engine.api_error("create a container", &error))?;
        Ok(Self {
            engine,
            id,
            user_mount_paths: Vec::new(),
            is_auto_removed,
            removal,
        })
    }

    /// Removes the container. Dropping it does the same, but blocks the thread meanwhile.
    pub async fn remove(mut self) {
        let removal = remove(&self.engine.docker, &self.id, self.removal.is_podman);
        let removed = tokio::time::timeout(REMOVAL_TIMEOUT, removal).await;
        removed.log_error("remove the container in time");
        self.removal.is_cancelled = true;
    }

    /// Starts the container, leaves it running, and returns its id.
    pub async fn start_detached(mut self) -> Result<String> {
        self.engine
            .docker
            .start_container(&self.id, None::<StartContainerOptions>)
            .await
            .map_err(|error| self.engine.api_error("start a container", &error))?;
        self.removal.is_cancelled = true;
        Ok(self.id)
    }

    /// Attaches to the container's streams and starts it.
    pub async fn start(
        &self,
    ) -> Result<(
        ContainerStdin,
        impl Stream<Item = OutputChunk> + Unpin + use<>,
    )> {
        let docker = &self.engine.docker;
        let to_error = |error| self.engine.api_error("start a container", &error);
        let options = AttachContainerOptionsBuilder::new()
            .stream(true)
            .stdin(true)
            .stdout(true)
            .stderr(true);
        let options = options.detach_keys(DETACH_KEYS).build();
        let AttachContainerResults { input, output } = docker
            .attach_container(&self.id, Some(options))
            .await
            .map_err(to_error)?;
        docker
            .start_container(&self.id, None::<StartContainerOptions>)
            .await
            .map_err(to_error)?;
        Ok((input, output_chunks(output)))
    }

    /// Returns a future of the exit status. Call this before `start` and await it afterwards,
    /// because Docker may forget a container as soon as it has ended.
    pub fn status(&self) -> impl Future<Output = Result<u8>> {
        let wait = |condition| {
            let options = WaitContainerOptionsBuilder::new()
                .condition(condition)
                .build();
            let docker = self.engine.docker.clone();
            let id = self.id.clone();
            tokio::spawn(async move { docker.wait_container(&id, Some(options)).next().await })
        };
        let removal = self.is_auto_removed.then(|| wait("removed"));
        async move {
            match join_task(removal.unwrap_or_else(|| wait("not-running"))).await {
                Some(Ok(ended)) => Ok(ended.status_code as u8),
                Some(Err(ApiError::DockerContainerWaitError { code, .. })) => Ok(code as u8),
                Some(Err(error)) => Err(self.engine.api_error("wait for the container", &error)),
                None => Err(Error::external(
                    Cause::Docker,
                    "lost Docker while the container ran",
                    "check that Docker is running",
                )),
            }
        }
    }

    /// Sends a signal. A failure is only logged, because the container may have just ended.
    pub async fn signal(&self, name: &str) {
        let options = KillContainerOptionsBuilder::new().signal(name).build();
        self.engine
            .docker
            .kill_container(&self.id, Some(options))
            .await
            .log_error("signal the container");
    }

    /// Resizes the container's TTY.
    pub async fn resize(&self, (columns, rows): (u16, u16)) {
        let options = ResizeContainerTTYOptionsBuilder::new()
            .w(columns.into())
            .h(rows.into())
            .build();
        self.engine
            .docker
            .resize_container_tty(&self.id, options)
            .await
            .log_error("resize the container's TTY");
    }

    /// Copies files into the container. Every user can read them, because the image may not run as
    /// root.
    pub async fn copy_in(&self, entries: &[ContainerFile<'_>]) -> Result<()> {
        let mut tar = tar::Builder::new(Vec::new());
        for entry in entries {
            let (kind, mode, path, bytes) = match *entry {
                ContainerFile::Folder(path) => (tar::EntryType::Directory, 0o777, path, &[][..]),
                ContainerFile::File(path, bytes) => (tar::EntryType::Regular, 0o644, path, bytes),
                ContainerFile::Program(path, bytes) => {
                    (tar::EntryType::Regular, 0o755, path, bytes)
                }
            };
            // Docker would write through the mount and change the user's own file.
            if self
                .user_mount_paths
                .iter()
                .any(|mount| Path::new(path).starts_with(mount))
            {
                continue;
            }
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(bytes.len() as u64);
            tar.append_data(&mut header, path.trim_start_matches('/'), bytes)
                .expect("cudabox chose this path, so it is valid");
        }
        let body = bollard::body_full(
            tar.into_inner()
                .expect("writing a tar to memory cannot fail")
                .into(),
        );
        let options = UploadToContainerOptionsBuilder::new().path("/").build();
        let sent = self
            .engine
            .docker
            .upload_to_container(&self.id, Some(options), body)
            .await;
        sent.map_err(|error| {
            self.engine
                .api_error("copy files into the container", &error)
        })
    }

    /// Streams a tar of `path` to `read`. Returns `None` if the path does not exist.
    pub async fn read_archive<T: Send + 'static>(
        &self,
        path: &str,
        read: impl FnOnce(&mut dyn Read) -> T + Send + 'static,
    ) -> Result<Option<T>> {
        let options = DownloadFromContainerOptionsBuilder::new()
            .path(path)
            .build();
        let mut chunks = self
            .engine
            .docker
            .download_from_container(&self.id, Some(options))
            .boxed();
        let first = match chunks.try_next().await {
            Err(error) if is_not_found(&error) => return Ok(None),
            first => first.map_err(|error| {
                self.engine
                    .api_error(&format!("copy {path} out of the container"), &error)
            })?,
        };
        let all = futures::stream::iter(first.map(Ok)).chain(chunks.map_err(io::Error::other));
        let mut reader = SyncIoBridge::new(StreamReader::new(all));
        Ok(Some(run_blocking(move || read(&mut reader)).await))
    }

    /// Returns the content of `path`, or `None` if it is not a regular file.
    pub async fn read_file(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let options = DownloadFromContainerOptionsBuilder::new()
            .path(path)
            .build();
        match self
            .engine
            .docker
            .download_from_container(&self.id, Some(options))
            .try_collect::<Vec<_>>()
            .await
        {
            Ok(chunks) => Ok(first_file_content(&chunks.concat())),
            Err(error) if is_not_found(&error) => Ok(None),
            Err(error) => Err(self
                .engine
                .api_error(&format!("copy {path} out of the container"), &error)),
        }
    }
}

/// Converts Docker's output stream. The returned stream simply ends if the connection breaks. The
/// error surfaces when the caller asks for the exit status.
pub(super) fn output_chunks(
    output: impl Stream<Item = Result<LogOutput, ApiError>>,
) -> impl Stream<Item = OutputChunk> {
    output.scan((), |(), chunk| {
        std::future::ready(chunk.ok_or_log("read the container's output").map(
            |chunk| match chunk {
                LogOutput::StdErr { message } => OutputChunk::Stderr(message),
                other => OutputChunk::Stdout(other.into_bytes()),
            },
        ))
    })
}

/// Returns the content of a tar's first entry, if that is a regular file.
fn first_file_content(tar: &[u8]) -> Option<Vec<u8>> {
    let mut archive = tar::Archive::new(tar);
    let mut entries = archive
        .entries()
        .ok_or_log("read a tar from the container")?;
    let mut entry = entries.next()?.ok_or_log("read a tar from the container")?;
    if !entry.header().entry_type().is_file() {
        return None;
    }
    let mut bytes = Vec::new();
    entry
        .read_to_end(&mut bytes)
        .ok_or_log("read a file from the container")?;
    Some(bytes)
}

/// Removes a container and waits until it is gone.
pub(super) async fn remove(docker: &Docker, id: &str, is_podman: bool) {
    if is_podman {
        // Podman's forced removal first asks the container to stop, and waits ten seconds.
        let options = KillContainerOptionsBuilder::new().signal("SIGKILL").build();
        match docker.kill_container(id, Some(options)).await {
            Err(error) if is_not_found(&error) || is_conflict(&error) => {}
            killed => killed.log_error("kill the container"),
        }
    }
    let options = RemoveContainerOptionsBuilder::new()
        .force(true)
        .v(true)
        .build();
    match docker.remove_container(id, Some(options)).await {
        Ok(()) => return,
        Err(error) if is_not_found(&error) => return,
        Err(error) if is_conflict(&error) => debug!(id, "Docker is already removing the container"),
        failed => failed.log_error("remove the container"),
    }

    let options = WaitContainerOptionsBuilder::new()
        .condition("removed")
        .build();
    match docker
        .wait_container(id, Some(options))
        .next()
        .await
        .transpose()
    {
        Err(error) if is_not_found(&error) => {}
        // bollard reports a non-zero exit status as an error without a message.
        Err(ApiError::DockerContainerWaitError { error, .. }) if error.is_empty() => {}
        waited => waited.log_error("wait for the container's removal"),
    }
}

/// Removes a container when it is dropped, even one that is still being created.
struct RemovalGuard {
    docker: Docker,
    /// The task that creates the container. It returns the container's id, or `None` if it failed.
    creation: JoinHandle<Option<String>>,
    is_podman: bool,
    is_cancelled: bool,
}

impl Drop for RemovalGuard {
    /// Blocks until the container is gone, because after Ctrl-C the process ends as soon as this
    /// returns.
    fn drop(&mut self) {
        if self.is_cancelled {
            return;
        }
        let removal = async {
            let created = (&mut self.creation)
                .await
                .ok_or_log("wait for the container's creation");
            let Some(id) = created.flatten() else { return };
            remove(&self.docker, &id, self.is_podman).await;
        };
        finish_blocking(REMOVAL_TIMEOUT, removal).log_error("remove the container in time");
    }
}
