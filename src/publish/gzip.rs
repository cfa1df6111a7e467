//! A layer's gzip, whose bytes follow from the layer alone, on any number of cores.
//!
//! These bytes are part of every published digest. A change to anything here, or to zlib-rs, changes all of them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::thread;

use flate2::{Compress, Compression, Crc, FlushCompress};

use crate::host::store::{Store, blocking};
use crate::model::{Blob, CacheKey, Hashing, IoContext, Result, Sha256};

const LEVEL: u32 = 6;
/// Each is deflated alone, and ends on a byte, so that they join into one ordinary stream.
const PIECE_BYTES: u64 = 1 << 20;
/// With no name, time or system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const EMPTY_LAST_BLOCK: [u8; 2] = [3, 0];
/// Each holds about 3 MB.
const MAX_THREADS: usize = 12;

/// The gzip of a stored layer. It is made once, and kept in the store.
pub async fn compressed(store: &Store, layer: Blob) -> Result<Blob> {
    let key = CacheKey::of_text(format!("gzip 1 of {}", layer.sha256));
    let _turn = store.lock_key(key).await?;
    if let Some(blob) = store.get_record(key)
        && store.is_sound(&blob).await
    {
        return Ok(blob);
    }
    let store = store.clone();
    blocking(move || {
        let path = store.path(&layer.sha256);
        let (mut plain, mut writer) = (Hashing::new(File::open(&path).or_cannot("read", &path)?), store.writer()?);
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        compress(&mut plain, &mut writer, threads).or_cannot("compress", &path)?;
        if plain.hasher.blob() != layer {
            return Err(store.damaged(&layer, "a layer"));
        }
        let blob = writer.finish()?;
        store.put_record(key, &blob).map(|()| blob)
    })
    .await
}

fn compress(mut plain: impl Read, out: &mut impl Write, threads: usize) -> io::Result<()> {
    out.write_all(&HEADER)?;
    let (mut sum, mut pending) = (Crc::new(), VecDeque::new());
    loop {
        let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
        let has_ended = plain.by_ref().take(PIECE_BYTES).read_to_end(&mut piece)? == 0;
        sum.update(&piece);
        while let Some(oldest) = (has_ended || pending.len() > threads).then(|| pending.pop_front()).flatten() {
            let deflated: io::Result<Vec<u8>> = thread::JoinHandle::join(oldest).expect("deflating does not panic");
            out.write_all(&deflated?)?;
        }
        if has_ended {
            return out
                .write_all(&[&EMPTY_LAST_BLOCK[..], &sum.sum().to_le_bytes(), &sum.amount().to_le_bytes()].concat());
        }
        pending.push_back(thread::Builder::new().spawn(move || deflate(&piece))?);
    }
}

fn deflate(piece: &[u8]) -> io::Result<Vec<u8>> {
    // With room for it all, where a buffer ends cannot affect the stream.
    let mut deflated = Vec::with_capacity(piece.len() + piece.len() / 8 + 64);
    let mut state = Compress::new(Compression::new(LEVEL), false);
    state.compress_vec(piece, &mut deflated, FlushCompress::Sync)?;
    assert!(state.total_in() == piece.len() as u64 && deflated.len() < deflated.capacity(), "deflate had room");
    Ok(deflated)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gzip(plain: &[u8], threads: usize) -> Vec<u8> {
        let (mut packed, mut again) = (Vec::new(), Vec::new());
        compress(plain, &mut packed, threads).unwrap();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut again).unwrap();
        assert!(again == plain);
        packed
    }

    #[test]
    fn the_bytes_never_change_and_do_not_depend_on_the_cores() {
        let text = (0..150_000u64).flat_map(|n| format!("{} {}\n", n * n % 9973, n / 7).into_bytes());
        let noise = (0..40_000u32).flat_map(|n| hex::decode(Sha256::of(n.to_le_bytes()).to_string()).unwrap());
        let plain: Vec<_> = text.chain(noise).chain(vec![0; 1 << 20]).collect();
        for threads in [1, 3, 12] {
            assert_eq!(Sha256::of(gzip(&plain, threads)).short(), "89093a2e59cdbcf5");
        }
        assert_eq!(gzip(&[], 1).len(), 20);
        gzip(&plain[..PIECE_BYTES as usize], 1);
    }
}
