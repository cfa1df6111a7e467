//! Reads the members of a tar.
//!
//! The `tar` crate splits pax records at line ends, and so drops every value that holds the byte 10. Capabilities and
//! ACLs are binary, and often do.

use std::collections::BTreeMap;
use std::io::{self, Read};

use tar::{EntryType, Header};

use super::{BLOCK, Member, Name, header, name, name_in_layer};

/// Linux allows an attribute 64 KiB, and a path far less.
const MAX_RECORD_BYTES: u64 = 16 << 20;

/// What the entries before a member say of it, by pax's keys.
type Records = BTreeMap<String, Vec<u8>>;

/// Gives `take` each member of an archive, and its bytes.
pub fn each(archive: &mut dyn Read, take: impl FnMut(Member, &mut dyn Read) -> io::Result<()>) -> io::Result<()> {
    read(archive, name, take)
}

/// The same for one of cudabox's own layers, which may hold whiteouts.
pub fn each_of_layer(
    layer: &mut dyn Read,
    take: impl FnMut(Member, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    read(layer, name_in_layer, take)
}

fn read(
    archive: &mut dyn Read,
    name: fn(&[u8]) -> io::Result<Name>,
    mut take: impl FnMut(Member, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut records = Records::new();
    let mut offset = 0;
    while let Some(old) = next_header(archive)? {
        offset += BLOCK;
        let size = number(&records, "size").map_or_else(|| old.entry_size(), Ok)?;
        let mut data = (&mut *archive).take(size);
        match old.entry_type() {
            EntryType::XGlobalHeader => {}
            EntryType::XHeader => records.extend(pax_records(&small(&mut data)?)?),
            EntryType::GNULongName => drop(records.insert("path".into(), long_name(&mut data)?)),
            EntryType::GNULongLink => drop(records.insert("linkpath".into(), long_name(&mut data)?)),
            EntryType::GNUSparse => return Err(io::Error::other("it holds a sparse file")),
            _ => take(Member { offset, ..member(&old, size, std::mem::take(&mut records), name)? }, &mut data)?,
        }
        let padding = size.wrapping_neg() % BLOCK;
        let rest = data.limit().saturating_add(padding);
        if io::copy(&mut (&mut *archive).take(rest), &mut io::sink())? != rest {
            return Err(cut_short());
        }
        offset += size + padding;
    }
    Ok(())
}

fn cut_short() -> io::Error {
    io::Error::other("its archive is cut short")
}

fn next_header(archive: &mut dyn Read) -> io::Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK as usize);
    archive.take(BLOCK).read_to_end(&mut block)?;
    if block.iter().all(|byte| *byte == 0) {
        return Ok(None);
    }
    if block.len() as u64 != BLOCK {
        return Err(cut_short());
    }
    let found = Header::from_byte_slice(&block);
    let mut summed = found.clone();
    summed.set_cksum();
    if summed.cksum()? != found.cksum()? {
        return Err(io::Error::other("a header of its archive is damaged"));
    }
    Ok(Some(summed))
}

fn member(old: &Header, size: u64, mut records: Records, name: fn(&[u8]) -> io::Result<Name>) -> io::Result<Member> {
    let kind = if old.entry_type().is_contiguous() { EntryType::Regular } else { old.entry_type() };
    let path = records.remove("path").unwrap_or_else(|| old.path_bytes().into_owned());
    let link = records.remove("linkpath").unwrap_or_else(|| old.link_name_bytes().unwrap_or_default().into_owned());
    let mut member = Member::new(name(&path)?, header(kind, if kind.is_file() { size } else { 0 }, false));
    member.link = if member.is_hard_link() { name(&link)? } else { link };
    member.modified = number(&records, "mtime").or(old.mtime().ok()).unwrap_or_default();
    let new = &mut member.header;
    new.set_mode(old.mode()? & 0o7777);
    new.set_uid(number(&records, "uid").map_or_else(|| old.uid(), Ok)?);
    new.set_gid(number(&records, "gid").map_or_else(|| old.gid(), Ok)?);
    // dpkg goes by the names where there are any.
    new.set_username(old.username().ok().flatten().unwrap_or_default())?;
    new.set_groupname(old.groupname().ok().flatten().unwrap_or_default())?;
    if matches!(kind, EntryType::Char | EntryType::Block) {
        new.set_device_major(old.device_major()?.unwrap_or_default())?;
        new.set_device_minor(old.device_minor()?.unwrap_or_default())?;
    }
    records.retain(|key, _| key.strip_prefix("SCHILY.xattr.").is_some_and(is_the_images));
    member.attributes = records;
    Ok(member)
}

/// Whether an extended attribute belongs to the image, and not to the engine's storage or the host's security module.
fn is_the_images(attribute: &str) -> bool {
    let starts_with_any = |starts: &[&str]| starts.iter().any(|start| attribute.starts_with(start));
    starts_with_any(&["security.capability", "system.posix_acl_", "user."])
        && !starts_with_any(&["user.overlay.", "user.fuseoverlayfs.", "user.containers."])
}

/// The whole part of a record's number.
fn number(records: &Records, key: &str) -> Option<u64> {
    str::from_utf8(records.get(key)?).ok()?.split('.').next()?.parse().ok()
}

fn small(data: &mut io::Take<impl Read>) -> io::Result<Vec<u8>> {
    if data.limit() > MAX_RECORD_BYTES {
        return Err(io::Error::other("a header of its archive is too large"));
    }
    let mut bytes = Vec::new();
    data.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn long_name(data: &mut io::Take<impl Read>) -> io::Result<Vec<u8>> {
    let mut name = small(data)?;
    name.pop_if(|byte| *byte == 0);
    Ok(name)
}

/// Each is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
fn pax_records(mut bytes: &[u8]) -> io::Result<Records> {
    fn first(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
        let space = bytes.iter().position(|byte| *byte == b' ')?;
        let (record, rest) = bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|byte| *byte == b'=')?;
        Some((&pair[..equals], &pair[equals + 1..], rest))
    }
    let mut records = Records::new();
    while !bytes.is_empty() {
        let (key, value, rest) = first(bytes).ok_or_else(|| io::Error::other("a pax record is malformed"))?;
        records.insert(String::from_utf8_lossy(key).into_owned(), value.to_vec());
        bytes = rest;
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::formats::tar_entries::end;

    proptest! {
        #![proptest_config(crate::tests::seeded(200))]

        #[test]
        fn what_is_written_is_read_back_and_no_damage_panics(
            path in "[a-z\n ]{1,150}",
            attributes in btree_map("SCHILY\\.xattr\\.user\\.[a-c]{1,3}", vec(8..12_u8, 0..9), 0..3),
            bytes in vec(any::<u8>(), 0..600),
            (at, byte) in any::<(prop::sample::Index, u8)>(),
        ) {
            let mut tar = Vec::new();
            let written = Member { attributes, ..Member::file(path, bytes.len() as u64, false) };
            for _ in 0..2 {
                written.write(&mut tar, &bytes[..]).unwrap();
            }
            end(&mut tar).unwrap();
            let mut read = Vec::new();
            each(&mut &tar[..], |member, _| {
                read.push((member.path, member.attributes, tar[member.offset as usize..][..bytes.len()].to_vec()));
                Ok(())
            })
            .unwrap();
            prop_assert_eq!(read, vec![(written.path, written.attributes, bytes); 2]);

            *at.get_mut(&mut tar) = byte;
            each(&mut &tar[..], |_, _| Ok(())).ok();
        }
    }
}
