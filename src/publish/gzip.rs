//! Compresses a layer with gzip, in parallel, to the same bytes on any number of cores.
//!
//! These bytes are part of every published digest. Changing the format here, or a change in
//! zlib-rs's output, changes the digest of every image.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::thread::{self, JoinHandle};

use flate2::{Compress, Compression, Crc, FlushCompress};
use futures::{StreamExt, TryStreamExt, stream};

use crate::build::ImageContents;
use crate::host::Context;
use crate::host::store::{Store, run_blocking};
use crate::model::{Blob, CacheKey, HashingReader, IoContext, Result};

const COMPRESSION_LEVEL: u32 = 6;
/// Each chunk is deflated on its own and ends on a byte boundary, so the chunks concatenate into
/// one ordinary stream.
const CHUNK_BYTES: u64 = 1 << 20;
/// A gzip header with no file name, time or operating system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// An empty deflate block that is marked as the last, and so ends the stream.
const EMPTY_LAST_BLOCK: [u8; 2] = [3, 0];
/// Each thread needs about 3 MB of memory.
const MAX_THREADS: usize = 12;

const MAX_PARALLEL_LAYERS: usize = 3;

/// Compresses the layers in parallel, and passes each one with its position to `on_layer`.
/// Returns the results in the layers' order.
pub async fn compress_layers<T>(
    context: &Context,
    contents: &ImageContents,
    on_layer: impl AsyncFn(usize, Blob) -> Result<T>,
) -> Result<Vec<T>> {
    // The largest layers start first, so that none of them is left to run alone at the end.
    let mut layers: Vec<_> = contents.layers.iter().copied().enumerate().collect();
    layers.sort_by_key(|(_, layer)| Reverse(layer.size));

    let compress_and_handle = async |(position, layer)| -> Result<_> {
        let compressed = compress_layer(&context.store, layer).await?;
        Ok((position, on_layer(position, compressed).await?))
    };
    let results: BTreeMap<_, _> = stream::iter(layers)
        .map(compress_and_handle)
        .buffer_unordered(MAX_PARALLEL_LAYERS)
        .try_collect()
        .await?;
    Ok(results.into_values().collect())
}

/// Returns the gzip of a cached layer. It is made once and then kept in the cache.
pub async fn compress_layer(store: &Store, layer: Blob) -> Result<Blob> {
    // The 1 is the version of this output format.
    let key = CacheKey::of_text(format!("gzip 1 of {}", layer.sha256));
    let _lock = store.lock_key(key).await?;
    if let Some(blob) = store.get_record(key)
        && store.is_intact(&blob).await
    {
        tracing::debug!(%key, layer = %layer.sha256, "compressed layer: cache hit");
        return Ok(blob);
    }
    tracing::debug!(%key, layer = %layer.sha256, "compressed layer: cache miss");

    let store = store.clone();
    run_blocking(move || {
        let path = store.path(&layer.sha256);
        let mut input = HashingReader::new(File::open(&path).io_context("read", &path)?);
        let mut writer = store.writer()?;
        let threads = thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_THREADS);
        compress(&mut input, &mut writer, threads).io_context("compress", &path)?;
        if input.hasher.blob() != layer {
            return Err(store.remove_damaged(&layer, "a layer"));
        }
        let blob = writer.finish()?;
        store.put_record(key, &blob)?;
        Ok(blob)
    })
    .await
}

fn compress(mut input: impl Read, out: &mut impl Write, threads: usize) -> io::Result<()> {
    out.write_all(&HEADER)?;

    let mut crc = Crc::new();
    let mut workers = VecDeque::new();
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
        if input.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0 {
            break;
        }
        crc.update(&chunk);
        while workers.len() > threads
            && let Some(oldest) = workers.pop_front()
        {
            write_chunk(oldest, out)?;
        }
        workers.push_back(thread::Builder::new().spawn(move || deflate(&chunk))?);
    }
    for worker in workers {
        write_chunk(worker, out)?;
    }

    out.write_all(&EMPTY_LAST_BLOCK)?;
    out.write_all(&crc.sum().to_le_bytes())?;
    out.write_all(&crc.amount().to_le_bytes())
}

/// Waits for a thread, and writes the chunk that it deflated.
fn write_chunk(worker: JoinHandle<io::Result<Vec<u8>>>, out: &mut impl Write) -> io::Result<()> {
    let deflated = worker.join().expect("deflating does not panic")?;
    out.write_all(&deflated)
}

fn deflate(chunk: &[u8]) -> io::Result<Vec<u8>> {
    // The buffer has room for the whole output, so its size cannot affect the stream.
    let mut deflated = Vec::with_capacity(chunk.len() + chunk.len() / 8 + 64);
    // `false` selects raw deflate, with no zlib header.
    let mut compressor = Compress::new(Compression::new(COMPRESSION_LEVEL), false);
    compressor.compress_vec(chunk, &mut deflated, FlushCompress::Sync)?;
    assert!(
        compressor.total_in() == chunk.len() as u64 && deflated.len() < deflated.capacity(),
        "the output buffer is too small"
    );
    Ok(deflated)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Sha256;

    fn gzip(input: &[u8], threads: usize) -> Vec<u8> {
        let mut compressed = Vec::new();
        let mut decompressed = Vec::new();
        compress(input, &mut compressed, threads).unwrap();
        flate2::read::GzDecoder::new(&compressed[..])
            .read_to_end(&mut decompressed)
            .unwrap();
        assert!(decompressed == input);
        compressed
    }

    #[test]
    fn output_is_fixed_for_any_thread_count() {
        let text =
            (0..150_000u64).flat_map(|n| format!("{} {}\n", n * n % 9973, n / 7).into_bytes());
        let noise = (0..40_000u32)
            .flat_map(|n| hex::decode(Sha256::of(n.to_le_bytes()).to_string()).unwrap());
        let input: Vec<_> = text.chain(noise).chain(vec![0; 1 << 20]).collect();
        for threads in [1, 3, 12] {
            assert_eq!(
                Sha256::of(gzip(&input, threads)).short(),
                "89093a2e59cdbcf5"
            );
        }
        assert_eq!(gzip(&[], 1).len(), 20);
        gzip(&input[..CHUNK_BYTES as usize], 1);
    }
}
