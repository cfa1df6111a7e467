//! Sends the engine a tar while it is being written, so that none of it waits on disk or in memory.

use std::io::{self, BufWriter, Write};

use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::host::store::joined;
use crate::model::{Cause, Error, Result};

const CHUNK: usize = 1 << 18;

pub type TarWriter = tar::Builder<Box<dyn Write>>;
pub(super) type Body = ReaderStream<tokio::io::DuplexStream>;

/// Runs `send` on what `write` writes. The writer's own failure comes first, since the engine's follows from it.
pub(super) async fn upload<T>(
    write: impl FnOnce(&mut TarWriter) -> Result<()> + Send + 'static,
    send: impl AsyncFnOnce(Body) -> Result<T>,
) -> Result<T> {
    let (reader, writer) = tokio::io::duplex(4 * CHUNK);
    let writer = SyncIoBridge::new(writer);
    let writing = tokio::task::spawn_blocking(move || {
        let mut tar: TarWriter = tar::Builder::new(Box::new(BufWriter::with_capacity(CHUNK, writer)));
        write(&mut tar)?;
        tar.into_inner().and_then(|mut inner| inner.flush()).map_err(hung_up)
    });
    let sent = send(ReaderStream::with_capacity(reader, CHUNK)).await;
    match (joined(writing).await, sent) {
        (Err(error), Err(engines)) if error.is(Cause::Docker) => Err(engines),
        (Err(error), _) => Err(error),
        (Ok(()), sent) => sent,
    }
}

/// For a write to the tar that failed: the engine has stopped reading.
pub fn hung_up(error: io::Error) -> Error {
    Error::external(Cause::Docker, format!("Docker stopped reading: {error}"), "see the engine's log, and try again")
}
