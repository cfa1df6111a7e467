//! Lists the files of a built image, and reads its packages and their licences from them.
//!
//! `Store` is cudabox's cache on disk, and a `Blob` is the hash and size of a file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};

use tar::{Archive, EntryType};

use super::layer_files::{LayerListing, merge_layers};
use crate::formats::installed::{DeclaredLicense, InstalledPackages};
use crate::host::store::Store;
use crate::model::{Blob, IoContext, Result};

const DOC_FOLDER: &str = "usr/share/doc/";
const MAX_COPYRIGHT_BYTES: u64 = 8 << 20;
const MAX_LINK_DEPTH: usize = 8;

#[derive(Clone)]
enum ImageFile {
    /// A regular file. Only the text of a file that describes a package is kept.
    Regular(Option<String>),
    Symlink(String),
}

/// The files and symbolic links of an image, by their paths without the leading slash.
pub struct FinalFileSystem(BTreeMap<String, ImageFile>);

impl FinalFileSystem {
    /// Reads cached layers, and seeks past the contents of all files that describe no package.
    pub fn read(store: &Store, layers: &[Blob]) -> Result<Self> {
        let mut listings = Vec::new();
        for layer in layers {
            let path = store.path(&layer.sha256);
            let listing = File::open(&path).and_then(read_layer);
            listings.push(listing.io_context("read", &path)?);
        }
        let files = merge_layers(&listings).into_iter();
        Ok(Self(
            files
                .map(|(path, file)| (path.to_owned(), file.clone()))
                .collect(),
        ))
    }

    pub fn regular_files(&self) -> impl Iterator<Item = &str> {
        let files = self.0.iter();
        files
            .filter(|(_, file)| matches!(file, ImageFile::Regular(_)))
            .map(|(path, _)| path.as_str())
    }

    pub fn installed_packages(&self) -> InstalledPackages {
        let mut installed = InstalledPackages::default();
        for (path, file) in &self.0 {
            if let ImageFile::Regular(Some(text)) = file
                && InstalledPackages::bytes_to_read(path).is_some()
            {
                installed.add_file(path, text);
            }
        }
        for deb in &mut installed.debs {
            if let Some((path, text)) = self.copyright_of(&deb.name) {
                deb.license = DeclaredLicense::of_copyright(&path, text);
            }
        }
        installed
    }

    /// Returns the path and the text of a deb's copyright file. Debs that come from one source
    /// often share it, through a link to the file or to its folder.
    fn copyright_of(&self, name: &str) -> Option<(String, &str)> {
        let mut folder = format!("{DOC_FOLDER}{name}");
        for _ in 0..MAX_LINK_DEPTH {
            let path = format!("{folder}/copyright");
            let target = match (self.0.get(&folder), self.0.get(&path)) {
                (_, Some(ImageFile::Regular(text))) => return Some((path, text.as_deref()?)),
                (_, Some(ImageFile::Symlink(target))) => target.strip_suffix("/copyright")?,
                (Some(ImageFile::Symlink(target)), None) => target.trim_end_matches('/'),
                _ => return None,
            };
            folder = format!("{DOC_FOLDER}{}", target.rsplit('/').next()?);
        }
        None
    }
}

fn read_layer(layer: File) -> io::Result<LayerListing<ImageFile>> {
    let mut texts = BTreeMap::new();
    LayerListing::read(Archive::new(layer).entries_with_seek()?, |path, entry| {
        let target = entry.link_name_bytes();
        let target = target.map(|target| String::from_utf8_lossy(&target).into_owned());
        let is_copyright = path.starts_with(DOC_FOLDER) && path.ends_with("/copyright");
        let max_bytes =
            InstalledPackages::bytes_to_read(path).or(is_copyright.then_some(MAX_COPYRIGHT_BYTES));
        Ok(match (entry.header().entry_type(), max_bytes) {
            (EntryType::Symlink, _) => target.map(ImageFile::Symlink),
            (EntryType::Link, _) => {
                let text = target.and_then(|it| texts.get(it.trim_start_matches("./")).cloned());
                Some(ImageFile::Regular(text))
            }
            (EntryType::Regular, None) => Some(ImageFile::Regular(None)),
            (EntryType::Regular, Some(max_bytes)) => {
                let mut bytes = Vec::new();
                entry.take(max_bytes).read_to_end(&mut bytes)?;
                let text = String::from_utf8_lossy(&bytes).into_owned();
                texts.insert(path.to_owned(), text.clone());
                Some(ImageFile::Regular(Some(text)))
            }
            _ => None,
        })
    })
}
