//! Reads the contents of `.deb` files without extracting anything to disk.
//!
//! A `.deb` is an `ar` archive whose members include `control.tar` (metadata) and `data.tar`
//! (files).

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Mutex;

use super::{DebPackage, Origin};
use crate::formats::decompress;
use crate::model::facts::Arch;
use crate::model::{Blob, core_count};

const MAX_TEXT_BYTES: u64 = 16 << 20;

/// The size from which an xz member is decompressed on several threads. On one thread, such a
/// package takes longer than all the other packages of an image together.
const PARALLEL_XZ_BYTES: u64 = 300_000_000;

/// Lets only one package at a time use several threads, since each thread holds a 24 MB block.
static PARALLEL_XZ_LOCK: Mutex<()> = Mutex::new(());

/// Calls `read` with the decompressed `member` of a deb, which is `control.tar` or `data.tar`.
pub fn read_member<T>(
    deb: impl Read,
    member: &str,
    read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
) -> io::Result<T> {
    let mut members = ar::Archive::new(deb);
    while let Some(entry) = members.next_entry() {
        let entry = entry?;
        let name = String::from_utf8_lossy(entry.header().identifier()).into_owned();
        if name.starts_with(member) {
            let is_huge = name.ends_with(".xz") && entry.header().size() >= PARALLEL_XZ_BYTES;
            if is_huge && let Ok(_guard) = PARALLEL_XZ_LOCK.try_lock() {
                return read(&mut parallel_xz_decoder(entry)?);
            }
            return read(&mut decompress(&name, entry)?);
        }
    }
    Err(io::Error::other(format!("it has no {member}")))
}

/// Returns the path and text of the first file in `member` whose file name is in `names`.
fn find_text(deb: &Path, member: &str, names: &[&str]) -> io::Result<Option<(String, String)>> {
    read_member(BufReader::new(File::open(deb)?), member, |archive| {
        for entry in tar::Archive::new(archive).entries()? {
            let entry = entry?;
            let path = entry
                .path()?
                .to_string_lossy()
                .trim_start_matches("./")
                .to_owned();
            if names.contains(&path.rsplit('/').next().unwrap_or_default()) {
                let text = io::read_to_string(decompress(&path, entry)?.take(MAX_TEXT_BYTES))?;
                return Ok(Some((path, text)));
            }
        }
        Ok(None)
    })
}

/// Lists the packages that a local `.deb` provides: the repository inside it if it is one of
/// NVIDIA's installers, or else the package itself. `blob` is the size and hash of that file. Each
/// package's path is where the installer unpacks it, or `.` for the file itself.
pub fn scan_local_deb(deb: &Path, blob: Blob, arch: Arch) -> io::Result<Vec<DebPackage>> {
    let parse =
        |text: &str| DebPackage::parse_all(text, Origin::Installer, arch).map_err(io::Error::other);
    let (_, control) = find_text(deb, "control.tar", &["control"])?
        .ok_or_else(|| io::Error::other("it has no control file"))?;
    let stanza = format!(
        "{}\nFilename: .\nSize: {}\nSHA256: {}\n",
        control.trim_end(),
        blob.size,
        blob.sha256
    );
    let deb_itself = parse(&stanza)?;
    let package = deb_itself
        .first()
        .ok_or_else(|| io::Error::other(format!("it is not for {arch}")))?;
    // NVIDIA's installers have names such as `cuda-repo-ubuntu2404-12-9-local`.
    let is_installer = package.name.contains("-repo-");
    if !is_installer {
        return Ok(deb_itself);
    }

    let (index_path, text) = find_text(deb, "data.tar", &["Packages", "Packages.gz"])?
        .ok_or_else(|| io::Error::other("it holds no index"))?;
    let folder = index_path.rsplit_once('/').map_or("", |(folder, _)| folder);
    let mut packages = parse(&text)?;
    for (path, _) in packages
        .iter_mut()
        .filter_map(|package| package.file.as_mut())
    {
        *path = format!("{folder}/{path}");
    }
    Ok(packages)
}

fn parallel_xz_decoder(compressed: impl Read) -> io::Result<impl Read> {
    let cores = core_count();
    let mut settings = liblzma::stream::MtStreamBuilder::new();
    let stream = settings
        // The decoder uses fewer threads if four would need more than 128 MiB.
        .threads(cores.min(4) as u32)
        .memlimit_threading(128 << 20)
        .memlimit_stop(u64::MAX)
        .decoder()?;
    Ok(liblzma::read::XzDecoder::new_stream(compressed, stream))
}
