//! Stores an apt index as sorted lines of text, in which one package can be found without parsing
//! the others.
//!
//! Decompressing and parsing Debian's index takes far longer than solving, so this form, called a
//! catalog, is cached. The file has a line for each package, an empty line, a line for each virtual
//! name in a `Provides` field, and a checksum.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::files;
use crate::formats::deb::{DebPackage, Origin};
use crate::model::facts::Arch;
use crate::model::{LogError, Sha256};

/// The size limit of an uncompressed index. The largest, Ubuntu's `universe`, is under 100 MB.
const MAX_INDEX_BYTES: u64 = 512 << 20;
const BATCH_BYTES: u64 = 1 << 20;
/// The length of a SHA-256 in hexadecimal, with its newline.
const CHECKSUM_BYTES: usize = 65;

/// The packages of one apt index.
pub struct Catalog {
    pub origin: Origin,
    /// Whether the index belongs to the distro's suite of security updates.
    pub is_security: bool,
    arch: Arch,
    text: String,
    packages: Vec<CatalogLine>,
    /// The lines for virtual names. Each has the virtual name and a package that provides it.
    provided: Vec<CatalogLine>,
}

/// The byte offsets of one line of a catalog, which is a name, a tab and further fields.
struct CatalogLine {
    name: Range<usize>,
    end: usize,
}

/// The two sections of a catalog, still in the order of the index.
#[derive(Default)]
struct UnsortedLines {
    packages: String,
    provided: String,
}

impl UnsortedLines {
    fn add(&mut self, packages: &[DebPackage]) {
        for package in packages {
            self.packages.extend([package.to_line().as_str(), "\n"]);
            self.provided.extend(
                package
                    .provides
                    .iter()
                    .map(|provided| format!("{}\t{}\n", provided.name, package.name)),
            );
        }
    }

    fn into_sorted_text(self) -> String {
        fn sorted(text: &str) -> Vec<&str> {
            let mut lines: Vec<_> = text.split_inclusive('\n').collect();
            lines.sort_by_cached_key(|line| line.split('\t').next());
            lines
        }
        [sorted(&self.packages), vec!["\n"], sorted(&self.provided)]
            .concat()
            .concat()
    }
}

impl Catalog {
    pub fn of(packages: &[DebPackage], origin: Origin, arch: Arch) -> Self {
        let mut lines = UnsortedLines::default();
        lines.add(packages);
        Self::from_text(lines.into_sorted_text(), origin, arch)
    }

    /// Parses a `Packages` file in batches, so that the whole of it is never in memory.
    pub fn parse(index: impl Read, origin: Origin, arch: Arch) -> Result<Self, String> {
        let mut index = BufReader::new(index.take(MAX_INDEX_BYTES + 1));
        let mut lines = UnsortedLines::default();
        loop {
            let mut batch = Vec::new();
            let has_more = read_batch(&mut index, &mut batch).map_err(|error| error.to_string())?;
            if index.get_ref().limit() == 0 {
                return Err("it is larger than 512 MiB".into());
            }
            lines.add(&DebPackage::parse_all(
                &String::from_utf8_lossy(&batch),
                origin,
                arch,
            )?);
            if !has_more {
                return Ok(Self::from_text(lines.into_sorted_text(), origin, arch));
            }
        }
    }

    fn from_text(text: String, origin: Origin, arch: Arch) -> Self {
        let mut lines = text.split('\n');
        let mut offset = 0;
        // A section ends at the first line without a tab.
        let mut next_section = || {
            let section = lines.by_ref().map_while(|line| {
                let start = offset;
                offset += line.len() + 1;
                Some(CatalogLine {
                    name: start..start + line.find('\t')?,
                    end: start + line.len(),
                })
            });
            section.collect()
        };
        let packages = next_section();
        let provided = next_section();
        Self {
            origin,
            is_security: false,
            arch,
            text,
            packages,
            provided,
        }
    }

    /// Returns where the catalog is cached for the index file that has this hash.
    pub fn path(cache: &Path, index_hash: &Sha256, arch: Arch) -> PathBuf {
        cache.join(format!("catalogs-v1/{index_hash}-{arch}"))
    }

    /// Reads a cached catalog. Returns `None` if the file is missing, damaged or for another index.
    pub fn open(path: &Path, origin: Origin, arch: Arch) -> Option<Self> {
        if !path.exists() {
            return None;
        }
        let bytes = fs::read(path).ok_or_log("read a cached catalog")?;
        let text = strip_checksum(path, bytes)
            .ok_or("it is damaged")
            .ok_or_log("use a cached catalog")?;
        Some(Self::from_text(text, origin, arch))
    }

    /// Writes the catalog to the cache. A failure is only logged, since it costs nothing but time.
    pub fn save(&self, path: &Path) {
        files::write_atomically(
            path,
            [self.text.as_str(), &checksum(path, &self.text)]
                .concat()
                .as_bytes(),
        )
        .log_error("cache a catalog");
    }

    /// Returns the sorted package names. A name is repeated for each of its versions.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.packages.iter().map(|line| self.name(line))
    }

    /// Returns the names of the packages that have a version marked `Essential: yes`.
    pub fn essentials(&self) -> impl Iterator<Item = &str> {
        self.packages
            .iter()
            .filter(|line| DebPackage::line_is_essential(self.line_text(line)))
            .map(|line| self.name(line))
    }

    pub fn versions(&self, name: &str) -> impl Iterator<Item = DebPackage> {
        let lines = self.lines_named(&self.packages, name).iter();
        lines.filter_map(|line| DebPackage::from_line(self.line_text(line), self.origin, self.arch))
    }

    /// Returns the names of the packages that provide `name`.
    pub fn providers(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.lines_named(&self.provided, name)
            .iter()
            .map(|line| &self.text[line.name.end + 1..line.end])
    }

    fn lines_named<'a>(&self, lines: &'a [CatalogLine], name: &str) -> &'a [CatalogLine] {
        let from_first_match = &lines[lines.partition_point(|line| self.name(line) < name)..];
        &from_first_match[..from_first_match
            .iter()
            .take_while(|line| self.name(line) == name)
            .count()]
    }

    fn name(&self, line: &CatalogLine) -> &str {
        &self.text[line.name.clone()]
    }

    fn line_text(&self, line: &CatalogLine) -> &str {
        &self.text[line.name.start..line.end]
    }
}

/// Returns a catalog's last line. The checksum also covers the file's name, which is the index's
/// hash from the signed `Release` file.
fn checksum(path: &Path, text: &str) -> String {
    let name = path.file_name().unwrap_or_default().display();
    format!("{}\n", Sha256::of(format!("{name} {}", Sha256::of(text))))
}

/// Returns the text of a cached catalog if the checksum at its end is correct.
fn strip_checksum(path: &Path, mut bytes: Vec<u8>) -> Option<String> {
    let stored = bytes.split_off(bytes.len().checked_sub(CHECKSUM_BYTES)?);
    String::from_utf8(bytes)
        .ok()
        .filter(|text| stored == checksum(path, text).as_bytes())
}

/// Reads about [`BATCH_BYTES`], up to the end of a stanza. Returns false at the end of the input.
fn read_batch(index: &mut impl BufRead, batch: &mut Vec<u8>) -> io::Result<bool> {
    let mut bytes_read = index.by_ref().take(BATCH_BYTES).read_to_end(batch)?;
    while bytes_read > 0 && !batch.ends_with(b"\n\n") {
        bytes_read = index.read_until(b'\n', batch)?;
    }
    Ok(bytes_read > 0)
}
