//! Streams a tar to Docker while it is being written, so that it is never held on disk or in
//! memory.

use std::io::{self, BufWriter, Write};

use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::host::store::join_task;
use crate::model::{Cause, Error, Result};

const CHUNK_BYTES: usize = 1 << 18;

/// The tar that is being streamed to Docker.
pub type TarWriter = tar::Builder<Box<dyn Write>>;
pub(super) type Body = ReaderStream<tokio::io::DuplexStream>;

/// Runs `send` on the tar that `write` produces. If both fail, the error of `write` is returned.
/// The exception is when `write` failed because Docker stopped reading: the error of `send` then
/// says why.
pub(super) async fn upload<T>(
    write: impl FnOnce(&mut TarWriter) -> Result<()> + Send + 'static,
    send: impl AsyncFnOnce(Body) -> Result<T>,
) -> Result<T> {
    let (reader, writer) = tokio::io::duplex(4 * CHUNK_BYTES);
    let writer = SyncIoBridge::new(writer);
    let writing = tokio::task::spawn_blocking(move || {
        let mut tar: TarWriter =
            tar::Builder::new(Box::new(BufWriter::with_capacity(CHUNK_BYTES, writer)));
        write(&mut tar)?;
        tar.into_inner()
            .and_then(|mut inner| inner.flush())
            .map_err(upload_error)
    });
    let sent = send(ReaderStream::with_capacity(reader, CHUNK_BYTES)).await;
    match (join_task(writing).await, sent) {
        (Err(error), Err(docker_error)) if error.has_cause(Cause::Docker) => Err(docker_error),
        (Err(error), _) => Err(error),
        (Ok(()), sent) => sent,
    }
}

/// Converts a failed write to the tar, which means that Docker has stopped reading.
pub fn upload_error(error: io::Error) -> Error {
    Error::external(
        Cause::Docker,
        format!("Docker stopped reading: {error}"),
        "see the Docker daemon's log, and try again",
    )
}
