//! One index as sorted lines of text, in which a package is found without parsing the others.
//!
//! Unpacking and parsing Debian's index takes far longer than solving, so this form is kept in the cache: a line for
//! each package, an empty line, a line for each name that a package provides, and a seal.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::files;
use crate::formats::deb::{Origin, Package};
use crate::model::Sha256;
use crate::model::facts::Arch;

/// Ubuntu's `universe` is the largest, at under 100 MB.
const MAX_INDEX_BYTES: u64 = 512 << 20;
const BATCH_BYTES: u64 = 1 << 20;
const SEAL_BYTES: usize = 65;

pub struct Catalog {
    pub origin: Origin,
    arch: Arch,
    text: String,
    packages: Vec<Line>,
    provided: Vec<Line>,
}

/// A name, a tab, and the rest, as places in the text.
struct Line {
    name: Range<usize>,
    end: usize,
}

/// The lines of a catalog, in the order of the index.
#[derive(Default)]
struct Unsorted {
    packages: String,
    provided: String,
}

impl Unsorted {
    fn add(&mut self, packages: &[Package]) {
        for package in packages {
            self.packages.extend([package.to_line().as_str(), "\n"]);
            self.provided.extend(package.provides.iter().map(|it| format!("{}\t{}\n", it.name, package.name)));
        }
    }

    fn text(self) -> String {
        fn sorted(text: &str) -> Vec<&str> {
            let mut lines: Vec<_> = text.split_inclusive('\n').collect();
            lines.sort_by_cached_key(|line| line.split('\t').next());
            lines
        }
        [sorted(&self.packages), vec!["\n"], sorted(&self.provided)].concat().concat()
    }
}

impl Catalog {
    pub fn of(packages: &[Package], origin: Origin, arch: Arch) -> Self {
        let mut lines = Unsorted::default();
        lines.add(packages);
        Self::from_text(lines.text(), origin, arch)
    }

    /// Reads a `Packages` file some stanzas at a time, so that it is never in memory whole.
    pub fn parse(index: impl Read, origin: Origin, arch: Arch) -> Result<Self, String> {
        let (mut index, mut lines) = (BufReader::new(index.take(MAX_INDEX_BYTES + 1)), Unsorted::default());
        loop {
            let mut batch = Vec::new();
            let mut count = index.by_ref().take(BATCH_BYTES).read_to_end(&mut batch);
            while count.as_ref().is_ok_and(|count| *count > 0) && !batch.ends_with(b"\n\n") {
                count = index.read_until(b'\n', &mut batch);
            }
            let is_last = count.map_err(|error| error.to_string())? == 0;
            if index.get_ref().limit() == 0 {
                return Err("it is larger than 512 MiB".into());
            }
            lines.add(&Package::parse_all(&String::from_utf8_lossy(&batch), origin, arch)?);
            if is_last {
                return Ok(Self::from_text(lines.text(), origin, arch));
            }
        }
    }

    fn from_text(text: String, origin: Origin, arch: Arch) -> Self {
        let (mut lines, mut start) = (text.split('\n'), 0);
        let mut section = || {
            let places = lines.by_ref().map_while(|line| {
                let at = start;
                start += line.len() + 1;
                Some(Line { name: at..at + line.find('\t')?, end: at + line.len() })
            });
            places.collect()
        };
        Self { origin, arch, packages: section(), provided: section(), text }
    }

    /// Where the catalog of the index file with this hash is kept.
    pub fn path(cache: &Path, index: &Sha256, arch: Arch) -> PathBuf {
        cache.join(format!("catalogs-v1/{index}-{arch}"))
    }

    /// Nothing if the file is missing, damaged, or another index's.
    pub fn open(path: &Path, origin: Origin, arch: Arch) -> Option<Self> {
        let mut bytes = fs::read(path).ok()?;
        let found = bytes.split_off(bytes.len().checked_sub(SEAL_BYTES)?);
        let whole = String::from_utf8(bytes).ok().filter(|text| found == seal(path, text).as_bytes());
        whole.map(|text| Self::from_text(text, origin, arch))
    }

    /// A cache that cannot be written to costs only time.
    pub fn keep(&self, path: &Path) {
        files::write_atomically(path, [self.text.as_str(), &seal(path, &self.text)].concat().as_bytes()).ok();
    }

    /// Sorted, and once for each version.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.packages.iter().map(|line| self.name(line))
    }

    /// The names that have an essential version.
    pub fn essentials(&self) -> impl Iterator<Item = &str> {
        self.packages.iter().filter(|line| Package::line_is_essential(self.whole(line))).map(|line| self.name(line))
    }

    pub fn versions(&self, name: &str) -> impl Iterator<Item = Package> {
        let lines = self.named(&self.packages, name).iter();
        lines.filter_map(|line| Package::from_line(self.whole(line), self.origin, self.arch))
    }

    pub fn providers(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.named(&self.provided, name).iter().map(|line| &self.text[line.name.end + 1..line.end])
    }

    fn named<'a>(&self, lines: &'a [Line], name: &str) -> &'a [Line] {
        let from = &lines[lines.partition_point(|line| self.name(line) < name)..];
        &from[..from.iter().take_while(|line| self.name(line) == name).count()]
    }

    fn name(&self, line: &Line) -> &str {
        &self.text[line.name.clone()]
    }

    fn whole(&self, line: &Line) -> &str {
        &self.text[line.name.start..line.end]
    }
}

/// It covers the file's name too, which is the hash that the signature vouches for.
fn seal(path: &Path, text: &str) -> String {
    let name = path.file_name().unwrap_or_default().display();
    format!("{}\n", Sha256::of(format!("{name} {}", Sha256::of(text))))
}
