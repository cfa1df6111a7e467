//! Reads and writes tar entries reproducibly: nothing in a header depends on when or where it was
//! written.

mod reading;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use tar::{EntryType, Header};

pub use reading::{for_each_entry, for_each_layer_entry, for_each_relative_entry};

pub const BLOCK_BYTES: u64 = 512;
/// The name prefix of a whiteout, which is a file that marks a lower layer's path as deleted.
pub const WHITEOUT: &[u8] = b".wh.";

/// A path relative to the root, with no slash at either end. It is stored as bytes, as Linux does,
/// on every system that cudabox runs on.
pub type TarPath = Vec<u8>;

/// The metadata of one file, folder or link in a tar.
#[derive(Clone)]
pub struct TarEntry {
    pub path: TarPath,
    /// The target of a symbolic or hard link. It is empty for other entries.
    pub link: Vec<u8>,
    pub header: Header,
    /// The extended attributes, by their keys in the pax extended header, such as
    /// `SCHILY.xattr.user.a`.
    pub attributes: BTreeMap<String, Vec<u8>>,
    /// The mtime in the archive that the entry was read from. It is not copied to `header`.
    pub modified: u64,
    /// The position of the entry's data in the archive that it was read from.
    pub offset: u64,
}

impl TarEntry {
    fn new(path: impl Into<TarPath>, header: Header) -> Self {
        Self {
            path: path.into(),
            link: Vec::new(),
            header,
            attributes: BTreeMap::new(),
            modified: EPOCH,
            offset: 0,
        }
    }

    pub fn file(path: impl Into<TarPath>, size: u64, executable: bool) -> Self {
        Self::new(path, header(EntryType::Regular, size, executable))
    }

    pub fn folder(path: impl Into<TarPath>, mode: u32) -> Self {
        let mut folder = Self::new(path, header(EntryType::Directory, 0, true));
        folder.header.set_mode(mode);
        folder
    }

    pub fn symlink(path: impl Into<TarPath>, target: impl Into<Vec<u8>>) -> Self {
        let mut link = Self {
            link: target.into(),
            ..Self::new(path, header(EntryType::Symlink, 0, true))
        };
        link.header.set_mode(0o777);
        link
    }

    /// Returns a second name for the file `target`, which must come earlier in the same archive.
    pub fn hard_link(
        path: impl Into<TarPath>,
        target: impl Into<TarPath>,
        executable: bool,
    ) -> Self {
        Self {
            link: target.into(),
            ..Self::new(path, header(EntryType::Link, 0, executable))
        }
    }

    /// Returns the entry that removes `path` from the layers below.
    pub fn whiteout(path: &[u8]) -> Self {
        let (folder, name) = path.split_at(path.len() - file_name(path).len());
        Self::file([folder, WHITEOUT, name].concat(), 0, false)
    }

    pub fn kind(&self) -> EntryType {
        self.header.entry_type()
    }

    pub fn is_hard_link(&self) -> bool {
        self.kind() == EntryType::Link
    }

    pub fn size(&self) -> u64 {
        self.header.size().unwrap_or_default()
    }

    /// Writes the entry's headers and then its data. Fails if `data` is shorter than the entry.
    pub fn write(&self, mut out: &mut dyn Write, data: impl Read) -> io::Result<()> {
        self.write_headers(out)?;

        let size = self.size();
        let mut data = io::BufReader::with_capacity(size.min(1 << 18) as usize, data.take(size));
        if io::copy(&mut data, &mut out)? != size {
            return Err(io::Error::other(format!(
                "{} is truncated",
                String::from_utf8_lossy(&self.path)
            )));
        }
        let padding = size.next_multiple_of(BLOCK_BYTES) - size;
        out.write_all(&[0; BLOCK_BYTES as usize][..padding as usize])
    }

    /// Writes the pax records and GNU long names that the entry needs, and then its own header.
    fn write_headers(&self, out: &mut dyn Write) -> io::Result<()> {
        if !self.attributes.is_empty() {
            let mut records = tar::Builder::new(Vec::new());
            records.append_pax_extensions(
                self.attributes
                    .iter()
                    .map(|(key, value)| (key.as_str(), &value[..])),
            )?;
            out.write_all(records.get_ref())?;
        }

        let mut path = self.path.clone();
        if self.kind().is_dir() {
            path.push(b'/');
        }
        let mut main_header = self.header.clone();
        let fields = main_header.as_old_mut();
        let names = [
            (&path, &mut fields.name, EntryType::GNULongName),
            (&self.link, &mut fields.linkname, EntryType::GNULongLink),
        ];
        for (name, field, long_name_type) in names {
            let length = name.len().min(field.len());
            field[..length].copy_from_slice(&name[..length]);
            if name.len() > field.len() {
                let long_name = [name, &b"\0"[..]].concat();
                Self::new(
                    // GNU tar gives this fixed name to the extra entry that carries a long name.
                    "././@LongLink",
                    header(long_name_type, long_name.len() as u64, false),
                )
                .write(out, &long_name[..])?;
            }
        }
        main_header.set_cksum();
        out.write_all(main_header.as_bytes())
    }
}

/// Writes the two empty blocks that end a tar.
pub fn write_end(out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&[0; 2 * BLOCK_BYTES as usize])
}

/// Removes `.` and empty components from a path. Rejects a path that contains `..`, or that Docker
/// would read as a whiteout.
pub fn normalize_path(path: &[u8]) -> io::Result<TarPath> {
    if path
        .split(|byte| *byte == b'/')
        .any(|name| name.starts_with(WHITEOUT))
    {
        return Err(forbidden_path(path));
    }
    normalize_layer_path(path)
}

/// Does what [`normalize_path`] does, and also rejects an absolute path and a NUL byte.
pub fn normalize_relative_path(path: &[u8]) -> io::Result<TarPath> {
    if path.starts_with(b"/") || path.contains(&0) {
        return Err(forbidden_path(path));
    }
    normalize_path(path)
}

/// Removes `.` and empty components from a path in a layer. Rejects `..`, but allows whiteouts.
fn normalize_layer_path(path: &[u8]) -> io::Result<TarPath> {
    let names: Vec<_> = path
        .split(|byte| *byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
        .collect();
    if names.contains(&&b".."[..]) {
        return Err(forbidden_path(path));
    }
    Ok(names.join(&b'/'))
}

fn forbidden_path(path: &[u8]) -> io::Error {
    io::Error::other(format!(
        "it holds the forbidden path {}",
        String::from_utf8_lossy(path)
    ))
}

pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

/// Returns the folders that contain a path, outermost first.
pub fn ancestors(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.iter()
        .enumerate()
        .filter(|(_, byte)| **byte == b'/')
        .map(|(index, _)| &path[..index])
}

/// The mtime of every file that comes from a package. It is not zero because a zip file cannot hold
/// a time before 1980, so Python could not build a wheel from such files.
pub const EPOCH: u64 = 1_000_000_000;

/// Returns a header owned by root and dated [`EPOCH`], so that the same files give the same
/// archive.
pub fn header(kind: EntryType, size: u64, executable: bool) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(if executable { 0o755 } else { 0o644 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(EPOCH);
    header
}
