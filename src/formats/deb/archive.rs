//! Looks inside `.deb` files, without writing any of their content to this machine.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Mutex;

use super::{Origin, Package};
use crate::formats::decompress;
use crate::model::Blob;
use crate::model::facts::Arch;

const MAX_TEXT_BYTES: u64 = 16 << 20;

/// Opens a package's `control.tar` or `data.tar`.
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
            let is_huge = name.ends_with(".xz") && entry.header().size() >= HUGE_XZ;
            return match is_huge.then(|| MANY_CORES.try_lock()) {
                Some(Ok(_turn)) => read(&mut on_many_cores(entry)?),
                _ => read(&mut decompress(&name, entry)?),
            };
        }
    }
    Err(io::Error::other(format!("it has no {member}")))
}

/// The path and text of the first file in `member` that has one of `names`.
fn find_text(deb: &Path, member: &str, names: &[&str]) -> io::Result<Option<(String, String)>> {
    read_member(BufReader::new(File::open(deb)?), member, |archive| {
        for entry in tar::Archive::new(archive).entries()? {
            let entry = entry?;
            let path = entry.path()?.to_string_lossy().trim_start_matches("./").to_owned();
            if names.contains(&path.rsplit('/').next().unwrap_or_default()) {
                let text = io::read_to_string(decompress(&path, entry)?.take(MAX_TEXT_BYTES))?;
                return Ok(Some((path, text)));
            }
        }
        Ok(None)
    })
}

/// What a local `.deb` offers: the repository inside one of NVIDIA's installers, or else itself.
///
/// Each package's path is where the installer unpacks it, or `.` for the file itself.
pub fn scan_local_deb(deb: &Path, blob: Blob, arch: Arch) -> io::Result<Vec<Package>> {
    let parse = |text: &str| Package::parse_all(text, Origin::Installer, arch).map_err(io::Error::other);
    let (_, control) =
        find_text(deb, "control.tar", &["control"])?.ok_or_else(|| io::Error::other("it has no control file"))?;
    let itself =
        parse(&format!("{}\nFilename: .\nSize: {}\nSHA256: {}\n", control.trim_end(), blob.size, blob.sha256))?;
    if !itself.first().ok_or_else(|| io::Error::other(format!("it is not for {arch}")))?.name.contains("-repo-") {
        return Ok(itself);
    }
    let (index, text) = find_text(deb, "data.tar", &["Packages", "Packages.gz"])?
        .ok_or_else(|| io::Error::other("it holds no index"))?;
    let folder = index.rsplit_once('/').map_or("", |(folder, _)| folder);
    let mut packages = parse(&text)?;
    packages
        .iter_mut()
        .filter_map(|package| package.file.as_mut())
        .for_each(|(path, _)| *path = format!("{folder}/{path}"));
    Ok(packages)
}

/// On one core, this takes longer than all the other packages of an image do.
const HUGE_XZ: u64 = 300_000_000;

/// One package at a time has them, since each core holds a block of 24 MB.
static MANY_CORES: Mutex<()> = Mutex::new(());

fn on_many_cores(packed: impl Read) -> io::Result<impl Read> {
    let mut settings = liblzma::stream::MtStreamBuilder::new();
    let stream = settings.threads(4).memlimit_threading(128 << 20).memlimit_stop(u64::MAX).decoder()?;
    Ok(liblzma::read::XzDecoder::new_stream(packed, stream))
}
