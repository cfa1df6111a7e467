//! The files that a stack of layers comes to.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};

use tar::{Archive, Entries, Entry};

use crate::formats::installed::Installed;
use crate::host::store::Store;
use crate::model::{Blob, IoContext, Result};

/// What is kept of some of a layer's files, and what the layer removes from those below.
pub struct Layer<T> {
    files: Vec<(String, T)>,
    /// One that ends in `/` stands for what is in the folder.
    removed: Vec<String>,
}

impl<T> Layer<T> {
    /// Paths have no slash at either end.
    pub fn read<R: Read>(
        entries: Entries<R>,
        mut keep: impl FnMut(&str, &mut Entry<R>) -> io::Result<Option<T>>,
    ) -> io::Result<Self> {
        let mut layer = Self { files: Vec::new(), removed: Vec::new() };
        for entry in entries {
            let mut entry = entry?;
            let path =
                String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").trim_matches('/').to_owned();
            let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
            match name.strip_prefix(".wh.") {
                Some(".wh..opq") => layer.removed.push(folder.into()),
                Some(name) => layer.removed.push(format!("{folder}{name}")),
                None => layer.files.extend(keep(&path, &mut entry)?.map(|kept| (path, kept))),
            }
        }
        Ok(layer)
    }
}

/// `layers` start with the lowest.
pub fn merged<'a, T>(layers: impl IntoIterator<Item = &'a Layer<T>>) -> BTreeMap<&'a str, &'a T> {
    let mut files = BTreeMap::<&str, _>::new();
    for layer in layers {
        for gone in &layer.removed {
            let folder = if gone.is_empty() || gone.ends_with('/') { gone.clone() } else { format!("{gone}/") };
            let from = (std::ops::Bound::Included(folder.as_str()), std::ops::Bound::Unbounded);
            let inside =
                files.range::<str, _>(from).map(|(path, _)| *path).take_while(|path| path.starts_with(&folder));
            for path in Vec::from_iter(inside).into_iter().chain([gone.as_str()]) {
                files.remove(path);
            }
        }
        files.extend(layer.files.iter().map(|(path, kept)| (path.as_str(), kept)));
    }
    files
}

/// The packages in stored layers. It reads only their headers and records.
pub fn installed(store: &Store, layers: &[Blob]) -> Result<Installed> {
    let records = |layer: &Blob| {
        let path = store.path(&layer.sha256);
        let record = |path: &str, entry: &mut Entry<File>| {
            let mut bytes = Vec::new();
            let read = Installed::wants(path).map(|most| entry.take(most).read_to_end(&mut bytes)).transpose()?;
            Ok(read.map(|_| bytes))
        };
        File::open(&path)
            .and_then(|file| Layer::read(Archive::new(file).entries_with_seek()?, record))
            .or_cannot("read", &path)
    };
    let (layers, mut installed) = (layers.iter().map(records).collect::<Result<Vec<_>>>()?, Installed::default());
    merged(&layers).into_iter().for_each(|(path, bytes)| installed.read(path, &String::from_utf8_lossy(bytes)));
    Ok(installed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_removes_files_folders_and_what_is_in_folders() {
        let layer = |paths: &[&str]| {
            let mut tar = tar::Builder::new(Vec::new());
            for path in paths {
                let mut header = tar::Header::new_gnu();
                header.set_size(0);
                tar.append_data(&mut header, path, io::empty()).unwrap();
            }
            let bytes = tar.into_inner().unwrap();
            Layer::read(Archive::new(&bytes[..]).entries().unwrap(), |_, _| Ok(Some(()))).unwrap()
        };
        let layers =
            [layer(&["a", "a/x", "a.b", "b", "b/x", "c", "./d"]), layer(&["b/y", ".wh.a", "b/.wh..wh..opq", ".wh.c"])];
        assert_eq!(Vec::from_iter(merged(&layers).into_keys()), ["a.b", "b", "b/y", "d"]);
    }
}
