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
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use flate2::{Compress, Compression, Crc, FlushCompress};
use futures::{StreamExt, TryStreamExt, stream};

use crate::build::ImageContents;
use crate::host::Context;
use crate::host::store::{Store, run_blocking};
use crate::model::{Blob, CacheKey, HashingReader, IoContext, Result, core_count};

const COMPRESSION_LEVEL: u32 = 6;
/// Each chunk is deflated on its own and ends on a byte boundary, so the chunks concatenate into
/// one ordinary stream.
const CHUNK_BYTES: u64 = 1 << 20;
/// The unit that is either deflated or stored as it is.
const BLOCK_BYTES: usize = 1 << 15;
/// A gzip header with no file name, time or operating system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// An empty deflate block that is marked as the last, and so ends the stream.
const EMPTY_LAST_BLOCK: [u8; 2] = [3, 0];
/// Each thread needs about 3 MB of memory.
const MAX_THREADS: usize = 8;

const MAX_PARALLEL_LAYERS: usize = 4;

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
    // The 2 is the version of this output format.
    let key = CacheKey::of_text(format!("gzip 2 of {}", layer.sha256));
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
        let threads = core_count().min(MAX_THREADS);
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
    thread::scope(|scope| {
        // The workers take the chunks in turn.
        let mut workers = VecDeque::new();
        let mut pending: VecDeque<Receiver<io::Result<Vec<u8>>>> = VecDeque::new();
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
            let is_end = input.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)? == 0;
            let max_pending = if is_end { 0 } else { threads };
            while pending.len() > max_pending
                && let Some(oldest) = pending.pop_front()
            {
                out.write_all(&oldest.recv().expect("deflating does not panic")?)?;
            }
            if is_end {
                return io::Result::Ok(());
            }

            crc.update(&chunk);
            if workers.len() < threads {
                let (worker, jobs) = mpsc::channel();
                thread::Builder::new().spawn_scoped(scope, || deflate_chunks(jobs))?;
                workers.push_front(worker);
            }
            let (result, deflated) = mpsc::channel();
            let sent = workers[0].send((chunk, result));
            sent.expect("a worker runs until its channel is closed");
            workers.rotate_left(1);
            pending.push_back(deflated);
        }
    })?;

    out.write_all(&EMPTY_LAST_BLOCK)?;
    out.write_all(&crc.sum().to_le_bytes())?;
    out.write_all(&crc.amount().to_le_bytes())
}

/// A chunk, and the channel that receives its deflate blocks.
type DeflateJob = (Vec<u8>, Sender<io::Result<Vec<u8>>>);

fn deflate_chunks(jobs: Receiver<DeflateJob>) {
    for (chunk, result) in jobs {
        // The result is no longer wanted after a failure to read or write.
        if result.send(deflate(&chunk)).is_err() {
            return;
        }
    }
}

fn deflate(chunk: &[u8]) -> io::Result<Vec<u8>> {
    // The buffer has room for the whole output, so its size cannot affect the stream.
    let mut out = Vec::with_capacity(chunk.len() + chunk.len() / 8 + 1024);
    let mut run_start = 0;
    for (number, block) in chunk.chunks(BLOCK_BYTES).enumerate() {
        if looks_compressed(block) {
            let start = number * BLOCK_BYTES;
            deflate_run(&chunk[run_start..start], &mut out)?;
            run_start = start + block.len();
            // A stored block starts with a zero, its length and the length's complement.
            let length = block.len() as u16;
            out.push(0);
            out.extend([length, !length].map(u16::to_le_bytes).as_flattened());
            out.extend(block);
        }
    }
    deflate_run(&chunk[run_start..], &mut out)?;
    Ok(out)
}

/// Appends deflate blocks that refer to no earlier data, and that end on a byte boundary.
fn deflate_run(bytes: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    // `false` selects raw deflate, with no zlib header.
    let mut compressor = Compress::new(Compression::new(COMPRESSION_LEVEL), false);
    compressor.compress_vec(bytes, out, FlushCompress::Sync)?;
    assert!(
        compressor.total_in() == bytes.len() as u64 && out.len() < out.capacity(),
        "the output buffer is too small"
    );
    Ok(())
}

/// Returns whether a whole block's bytes are distributed like random ones. More than half of CUDA's
/// libraries is GPU code that is compressed already, on which deflate is slowest and saves nothing.
fn looks_compressed(block: &[u8]) -> bool {
    /// An odd step samples every position in a word.
    const SAMPLE_STEP: usize = 7;

    if block.len() < BLOCK_BYTES {
        return false;
    }
    let mut counts = [0_u64; 256];
    let mut equal_pairs = 0;
    for byte in block.iter().step_by(SAMPLE_STEP) {
        equal_pairs += counts[usize::from(*byte)];
        counts[usize::from(*byte)] += 1;
    }
    // Among random bytes, one pair in 256 is equal. A counting sequence has fewer such pairs.
    let samples = BLOCK_BYTES.div_ceil(SAMPLE_STEP) as u64;
    let random_pairs = samples * (samples - 1) / 2 / 256;
    (97..=104).contains(&(equal_pairs * 100 / random_pairs))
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
                "60ec9b224cafce3c"
            );
        }
        assert_eq!(gzip(&[], 1).len(), 20);
        gzip(&input[..CHUNK_BYTES as usize], 1);
    }

    #[test]
    fn only_random_bytes_are_stored_as_they_are() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise = Vec::from_iter((0..BLOCK_BYTES).map(|_| random.u8(..)));
        let counting = Vec::from_iter((0..BLOCK_BYTES).map(|n| n as u8));
        let half_zeros = [&noise[..BLOCK_BYTES / 2], &[0; BLOCK_BYTES / 2]].concat();
        assert_eq!(
            [&noise, &counting, &half_zeros].map(|block| looks_compressed(block)),
            [true, false, false]
        );
        for _ in 0..20 {
            let blocks = (0..40).map(|_| [&noise, &counting, &half_zeros][random.usize(..3)]);
            let input = Vec::from_iter(blocks.flatten().copied());
            gzip(&input[random.usize(..100)..], 3);
        }
    }
}
