//! Lists the shared libraries and the symlinks in layers and debs, to tell what a path in the image
//! will contain before the image exists.
//!
//! A `Blob` is the hash and size of a file.

use std::collections::HashMap;
use std::io::{self, Read, Seek};
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use crate::formats::deb::read_member;
use crate::model::{Blob, Hasher};

/// The number of symlinks that Linux follows in one path.
const MAX_SYMLINKS: usize = 40;

#[derive(Clone)]
enum LibraryFile {
    Library(Blob),
    Symlink(PathBuf),
}

/// The libraries and symlinks, by their paths from the root.
#[derive(Clone, Default)]
pub struct LibraryFiles(HashMap<PathBuf, LibraryFile>);

impl LibraryFiles {
    pub fn add_layer(&mut self, layer: impl Read + Seek) -> io::Result<()> {
        self.add_entries(tar::Archive::new(layer).entries_with_seek()?)
    }

    pub fn add_deb(&mut self, deb: impl Read) -> io::Result<()> {
        read_member(deb, "data.tar", |tar| {
            self.add_entries(tar::Archive::new(tar).entries()?)
        })
    }

    fn add_entries(&mut self, entries: tar::Entries<impl Read>) -> io::Result<()> {
        for entry in entries {
            let entry = entry?;
            let path = Path::new("/").join(entry.path()?).components().collect();
            if let (EntryType::Symlink, Some(target)) =
                (entry.header().entry_type(), entry.link_name()?)
            {
                self.0
                    .insert(path, LibraryFile::Symlink(target.into_owned()));
            } else if entry.size() > 0 && is_library(&path) {
                self.0
                    .insert(path, LibraryFile::Library(Hasher::of(entry)?.blob()));
            }
        }
        Ok(())
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Returns the library that an absolute path leads to.
    pub fn library_at(&self, path: &Path) -> Option<Blob> {
        let mut path = path.to_owned();
        'follow: for _ in 0..MAX_SYMLINKS {
            let mut resolved = PathBuf::new();
            let mut components = path.components();
            while let Some(component) = components.next() {
                if component == Component::ParentDir {
                    resolved.pop();
                    continue;
                }
                resolved.push(component);
                match self.0.get(&resolved) {
                    Some(LibraryFile::Library(library)) => return Some(*library),
                    Some(LibraryFile::Symlink(target)) => {
                        resolved.pop();
                        path = resolved.join(target).join(components);
                        continue 'follow;
                    }
                    None => {}
                }
            }
            break;
        }
        None
    }
}

fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().contains(".so")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::tar_entries::TarEntry;

    #[test]
    fn a_path_is_followed_through_symlinks_to_folders_and_files() {
        let lib = "usr/local/cuda-13.0/targets/x86_64-linux/lib";
        let entries = [
            TarEntry::symlink("./usr/local/cuda-13.0/lib64", "targets/x86_64-linux/lib"),
            TarEntry::file(format!("{lib}/libcupti.so.2025.3.1"), 5, false),
            TarEntry::symlink(format!("{lib}/libcupti.so.13"), "libcupti.so.2025.3.1"),
            TarEntry::symlink("usr/lib/up.so", "../local/cuda-13.0/lib64/libcupti.so.13"),
            TarEntry::symlink("usr/lib/loop.so", "/usr/lib/loop.so"),
        ];
        let mut layer = Vec::new();
        for entry in entries {
            entry.write(&mut layer, &b"cupti"[..]).unwrap();
        }
        let mut files = LibraryFiles::default();
        files.add_layer(io::Cursor::new(layer)).unwrap();

        let paths = [
            "/usr/local/cuda-13.0/lib64/libcupti.so.13",
            "/usr/lib/up.so",
            "/usr/lib/loop.so",
            "/usr/lib/libcupti.so.13",
        ];
        let cupti = Some(Blob::of(b"cupti"));
        assert_eq!(
            paths.map(|path| files.library_at(path.as_ref())),
            [cupti, cupti, None, None]
        );
    }
}
