//! The members of a tar, with nothing in their headers that depends on when or where they were written.

mod reading;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use tar::{EntryType, Header};

pub use reading::{each, each_of_layer};

const BLOCK: u64 = 512;
/// A file of such a name removes another from the layers below.
pub const WHITEOUT: &[u8] = b".wh.";

/// A path from the root, with no slash at either end. It is bytes, as Linux has it, whatever this machine is.
pub type Name = Vec<u8>;

#[derive(Clone)]
pub struct Member {
    pub path: Name,
    pub link: Vec<u8>,
    pub header: Header,
    /// Extended attributes, by the keys of their pax records.
    pub attributes: BTreeMap<String, Vec<u8>>,
    /// Its time in the archive that it was read from, which `header` does not repeat.
    pub modified: u64,
    /// Where its bytes start in that archive.
    pub offset: u64,
}

impl Member {
    fn new(path: impl Into<Name>, header: Header) -> Self {
        Self { path: path.into(), link: Vec::new(), header, attributes: BTreeMap::new(), modified: EPOCH, offset: 0 }
    }

    pub fn file(path: impl Into<Name>, size: u64, executable: bool) -> Self {
        Self::new(path, header(EntryType::Regular, size, executable))
    }

    pub fn folder(path: impl Into<Name>, mode: u32) -> Self {
        let mut folder = Self::new(path, header(EntryType::Directory, 0, true));
        folder.header.set_mode(mode);
        folder
    }

    pub fn symlink(path: impl Into<Name>, target: impl Into<Vec<u8>>) -> Self {
        let mut link = Self { link: target.into(), ..Self::new(path, header(EntryType::Symlink, 0, true)) };
        link.header.set_mode(0o777);
        link
    }

    pub fn whiteout(path: &[u8]) -> Self {
        let name = path.len() - file_name(path).len();
        Self::file([&path[..name], WHITEOUT, &path[name..]].concat(), 0, false)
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

    /// `data` must have the member's size.
    pub fn write(&self, mut out: &mut dyn Write, data: impl Read) -> io::Result<()> {
        if !self.attributes.is_empty() {
            let mut records = tar::Builder::new(Vec::new());
            records.append_pax_extensions(self.attributes.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
            out.write_all(records.get_ref())?;
        }
        let (mut own, mut path) = (self.header.clone(), self.path.clone());
        if self.kind().is_dir() {
            path.push(b'/');
        }
        let fields = own.as_old_mut();
        let names = [
            (&path, &mut fields.name, EntryType::GNULongName),
            (&self.link, &mut fields.linkname, EntryType::GNULongLink),
        ];
        for (text, field, long) in names {
            field.iter_mut().zip(text).for_each(|(to, from)| *to = *from);
            if text.len() > field.len() {
                let whole = [text, &b"\0"[..]].concat();
                Self::new("././@LongLink", header(long, whole.len() as u64, false)).write(out, &whole[..])?;
            }
        }
        own.set_cksum();
        out.write_all(own.as_bytes())?;
        let mut data = io::BufReader::with_capacity(self.size().min(1 << 18) as usize, data.take(self.size()));
        if io::copy(&mut data, &mut out)? != self.size() {
            return Err(io::Error::other(format!("{} is cut short", String::from_utf8_lossy(&self.path))));
        }
        out.write_all(&[0; BLOCK as usize][..(self.size().next_multiple_of(BLOCK) - self.size()) as usize])
    }
}

pub fn end(out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&[0; 2 * BLOCK as usize])
}

/// Refuses a path that would lead out of its folder, or that Docker would take for an order to remove a file.
pub fn name(path: &[u8]) -> io::Result<Name> {
    if path.split(|byte| *byte == b'/').any(|name| name.starts_with(WHITEOUT)) {
        return Err(forbidden(path));
    }
    name_in_layer(path)
}

/// Like [`name`], where a whiteout is in its place.
fn name_in_layer(path: &[u8]) -> io::Result<Name> {
    let names: Vec<_> = path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")).collect();
    if names.contains(&&b".."[..]) {
        return Err(forbidden(path));
    }
    Ok(names.join(&b'/'))
}

fn forbidden(path: &[u8]) -> io::Error {
    io::Error::other(format!("it holds the forbidden path {}", String::from_utf8_lossy(path)))
}

pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

/// The folders that lead to a path, outermost first.
pub fn folders(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(at, _)| &path[..at])
}

/// The time of the packages' files. Not zero, which a zip file cannot hold: Python could not build a wheel of them.
pub const EPOCH: u64 = 1_000_000_000;

/// Owned by root and from no particular time, so that the same files give the same context.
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
