//! Splits a deb in two: a layer of its large files, and an uncompressed deb in which those are empty.
//!
//! dpkg installs the second with orders to skip those files, so it lists them, runs every script and trigger in its
//! own order, and finds them in place.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, BufWriter, Read, Seek, Write};

use md5::{Digest, Md5};
use tar::EntryType;

use super::unpack::{Payload, Unpacked, blame};
use crate::formats::deb::read_member;
use crate::formats::tar_entries::{self, Member, Name};
use crate::host::store::{Store, Writer};
use crate::model::{Blob, Result, SafeName};
use crate::plan::layers::is_static_library;

/// dpkg tries every order to skip on every file, so only files that are worth one get one.
const LARGE_FILE: u64 = 256 << 10;
/// Slim bases tell dpkg to leave these out.
const OPTIONAL: [&str; 6] = ["doc", "groff", "info", "lintian", "locale", "man"];

#[derive(Clone, Debug, serde::Serialize)]
pub struct DebInput {
    pub name: SafeName,
    pub blob: Blob,
    /// Without it, all is left to dpkg.
    pub placing: Option<Placing>,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Placing {
    pub keeps_static: bool,
}

impl DebInput {
    pub fn split(&self, store: &Store) -> Result<Unpacked> {
        let mut deb = store.open(&self.blob, self.name.as_str())?;
        let (mut layer, mut rest) = (store.writer()?, store.writer()?);
        let mut sorter =
            Sorter { placing: self.placing, sums: self.placing.map(|_| Sums::default()), ..Sorter::default() };
        let mut split = || {
            let mut control = Vec::new();
            read_member(&mut deb, "control.tar", |tar| {
                tar_entries::each(tar, |member, data| sorter.control(member, data, &mut control))
            })?;
            deb.rewind()?;
            let mut data = BufWriter::new(tempfile::tempfile_in(store.root())?);
            read_member(&mut deb, "data.tar", |tar| {
                tar_entries::each(tar, |member, bytes| sorter.data(member, bytes, &mut layer, &mut data))
            })?;
            if let Some(Sums { text, .. }) = &sorter.sums {
                for_dpkg(Member::file("md5sums", text.len() as u64, false), &mut &text[..], &mut control)?;
            }
            tar_entries::end(&mut control)?;
            tar_entries::end(&mut data)?;
            tar_entries::end(&mut layer)?;
            let mut data = data.into_inner()?;
            let size = data.stream_position()?;
            data.rewind()?;
            let mut ar = ar::Builder::new(&mut rest);
            ar.append(&ar::Header::new("debian-binary".into(), 4), &b"2.0\n"[..])?;
            ar.append(&ar::Header::new("control.tar".into(), control.len() as u64), &control[..])?;
            ar.append(&ar::Header::new("data.tar".into(), size), data)
        };
        blame(split(), store, self.name.as_str())?;
        let Sorter { folders, files, others, .. } = sorter;
        let payload = (!files.is_empty())
            .then(|| Ok::<_, crate::model::Error>(Payload { layer: layer.finish()?, folders, files }));
        Ok(Unpacked { payload: payload.transpose()?, rest: Some(rest.finish()?), others })
    }
}

#[derive(Default)]
struct Sorter {
    placing: Option<Placing>,
    /// For a package that ships none. dpkg would take them itself, but is not shown every file.
    sums: Option<Sums>,
    conffiles: HashSet<String>,
    /// The modes of the package's folders that are root's.
    offered: HashMap<Name, u32>,
    folders: BTreeMap<String, u32>,
    files: Vec<String>,
    others: Vec<String>,
}

impl Sorter {
    fn control(&mut self, member: Member, data: &mut dyn Read, out: &mut dyn Write) -> io::Result<()> {
        self.sums.take_if(|_| member.path == b"md5sums");
        if member.path != b"conffiles" {
            return for_dpkg(member, data, out);
        }
        let text = io::read_to_string(data)?;
        self.conffiles = text.lines().map(|line| line.trim().trim_start_matches('/').to_owned()).collect();
        for_dpkg(member, &mut text.as_bytes(), out)
    }

    fn data(
        &mut self,
        mut member: Member,
        data: &mut dyn Read,
        layer: &mut Writer,
        rest: &mut dyn Write,
    ) -> io::Result<()> {
        let path = String::from_utf8_lossy(&member.path).into_owned();
        let drops_static = self.placing.is_some_and(|it| !it.keeps_static);
        if drops_static && member.kind().is_file() && is_static_library(&format!("/{path}")) {
            member.header.set_size(0);
            return for_dpkg(member, data, rest);
        }
        let mut data = Summing { data, md5: self.sums.is_some().then(Md5::default) };
        if self.can_place(&member, &path) {
            for folder in tar_entries::folders(&member.path) {
                let mode = self.offered[folder];
                if self.folders.insert(String::from_utf8_lossy(folder).into(), mode).is_none() {
                    Member::folder(folder, mode).write(layer, io::empty())?;
                }
            }
            member.write(layer, &mut data)?;
            for_dpkg(Member::file(member.path.clone(), 0, false), &mut io::empty(), rest)?;
            self.files.push(path);
        } else {
            if !member.kind().is_dir() {
                self.others.push(path);
            } else if is_roots(&member) {
                self.offered.insert(member.path.clone(), member.header.mode()?);
            }
            for_dpkg(member.clone(), &mut data, rest)?;
        }
        if let Some((sums, md5)) = self.sums.as_mut().zip(data.md5) {
            sums.add(&member, md5);
        }
        Ok(())
    }

    /// Outside `/usr` and `/opt` lie the links of the merged `/usr`, and the files that dpkg treats with most care.
    fn can_place(&self, member: &Member, path: &str) -> bool {
        let is_large = match member.kind() {
            EntryType::Regular => member.size() >= LARGE_FILE,
            EntryType::Link => self.files.iter().any(|file| file.as_bytes() == member.link),
            _ => false,
        };
        let is_optional =
            || path.strip_prefix("usr/share/").is_some_and(|rest| OPTIONAL.iter().any(|it| rest.starts_with(it)));
        self.placing.is_some()
            && is_large
            && is_roots(member)
            && (path.starts_with("usr/") || path.starts_with("opt/"))
            && !is_optional()
            && !self.conffiles.contains(path)
            // It becomes a pattern, in a line of dpkg's configuration.
            && path.len() < 900
            && path.chars().all(|c| c.is_ascii_alphanumeric() || "/+-._~@:".contains(c))
            && tar_entries::folders(&member.path).all(|folder| self.offered.contains_key(folder))
    }
}

/// A package's `md5sums`.
#[derive(Default)]
struct Sums {
    by_path: HashMap<Name, String>,
    text: Vec<u8>,
}

impl Sums {
    fn add(&mut self, member: &Member, md5: Md5) {
        let sum = match member.kind() {
            EntryType::Regular => Some(hex::encode(md5.finalize())),
            EntryType::Link => self.by_path.get(&member.link).cloned(),
            _ => None,
        };
        if let Some(sum) = sum {
            self.text.extend([sum.as_bytes(), b"  ", &member.path, b"\n"].concat());
            self.by_path.insert(member.path.clone(), sum);
        }
    }
}

struct Summing<'a> {
    data: &'a mut dyn Read,
    md5: Option<Md5>,
}

impl Read for Summing<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.data.read(buffer)?;
        self.md5.iter_mut().for_each(|md5| md5.update(&buffer[..count]));
        Ok(count)
    }
}

fn is_roots(Member { header, .. }: &Member) -> bool {
    let is_root = |name: Option<&[u8]>| matches!(name, None | Some(b"" | b"root"));
    matches!((header.uid(), header.gid()), (Ok(0), Ok(0)))
        && is_root(header.username_bytes())
        && is_root(header.groupname_bytes())
}

/// dpkg's paths start with a dot.
fn for_dpkg(mut member: Member, data: &mut dyn Read, out: &mut dyn Write) -> io::Result<()> {
    let dotted = |path: &[u8]| if path.is_empty() { b".".to_vec() } else { [b"./", path].concat() };
    member.path = dotted(&member.path);
    if member.is_hard_link() {
        member.link = dotted(&member.link);
    }
    member.write(out, data)
}
