//! Reads the files of an image's layers, and applies their whiteouts to get the final file system.
//!
//! A whiteout is a `.wh.NAME` entry, which deletes `NAME` from the layers below. The entry
//! `.wh..wh..opq` deletes everything that those layers have in its directory.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Bound;

use tar::{Entries, Entry};

/// The files of one layer, each with a `T` that the caller computed for it, and the paths that the
/// layer deletes.
pub struct LayerListing<T> {
    files: Vec<(String, T)>,
    /// The deleted paths. A path that ends in `/` deletes only the directory's contents.
    whiteouts: Vec<String>,
}

impl<T> LayerListing<T> {
    /// Reads a layer. `select` receives each file's path, with no slash at either end, and returns
    /// the value to keep for it, or `None` to leave the file out.
    pub fn read<R: Read>(
        entries: Entries<R>,
        mut select: impl FnMut(&str, &mut Entry<R>) -> io::Result<Option<T>>,
    ) -> io::Result<Self> {
        let mut layer = Self {
            files: Vec::new(),
            whiteouts: Vec::new(),
        };
        for entry in entries {
            let mut entry = entry?;
            let path = String::from_utf8_lossy(&entry.path_bytes())
                .trim_start_matches("./")
                .trim_matches('/')
                .to_owned();
            let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
            if name == ".wh..wh..opq" {
                layer.whiteouts.push(folder.into());
            } else if let Some(deleted) = name.strip_prefix(".wh.") {
                layer.whiteouts.push(format!("{folder}{deleted}"));
            } else if let Some(value) = select(&path, &mut entry)? {
                layer.files.push((path, value));
            }
        }
        Ok(layer)
    }
}

/// Applies `layers`, lowest first, and returns the files that remain.
pub fn merge_layers<'a, T>(
    layers: impl IntoIterator<Item = &'a LayerListing<T>>,
) -> BTreeMap<&'a str, &'a T> {
    let mut files = BTreeMap::new();
    for layer in layers {
        for whiteout in &layer.whiteouts {
            remove_recursively(&mut files, whiteout);
        }
        files.extend(
            layer
                .files
                .iter()
                .map(|(path, value)| (path.as_str(), value)),
        );
    }
    files
}

fn remove_recursively<T>(files: &mut BTreeMap<&str, T>, path: &str) {
    let prefix = if path.is_empty() || path.ends_with('/') {
        path.to_owned()
    } else {
        format!("{path}/")
    };
    let descendants: Vec<_> = files
        .range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded))
        .map(|(descendant, _)| *descendant)
        .take_while(|descendant| descendant.starts_with(&prefix))
        .collect();
    for descendant in descendants {
        files.remove(descendant);
    }
    files.remove(path);
}

#[cfg(test)]
mod tests {
    use tar::Archive;

    use super::*;

    #[test]
    fn whiteouts_remove_files_folders_and_folder_contents() {
        let layer = |paths: &[&str]| {
            let mut tar = tar::Builder::new(Vec::new());
            for path in paths {
                let mut header = tar::Header::new_gnu();
                header.set_size(0);
                tar.append_data(&mut header, path, io::empty()).unwrap();
            }
            let bytes = tar.into_inner().unwrap();
            LayerListing::read(Archive::new(&bytes[..]).entries().unwrap(), |_, _| {
                Ok(Some(()))
            })
            .unwrap()
        };
        let layers = [
            layer(&["a", "a/x", "a.b", "b", "b/x", "c", "./d"]),
            layer(&["b/y", ".wh.a", "b/.wh..wh..opq", ".wh.c"]),
        ];
        assert_eq!(
            Vec::from_iter(merge_layers(&layers).into_keys()),
            ["a.b", "b", "b/y", "d"]
        );
    }
}
