//! Joins neighbouring layers into one, for an image that would have more than Docker takes.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Seek, SeekFrom, Write};

use tar::EntryType;

use super::LAYOUT;
use super::unpack::blame;
use crate::formats::tar_entries::{self, Member, Name, WHITEOUT};
use crate::host::store::Store;
use crate::model::{Blob, CacheKey, Result};

/// A folder with a file of this name hides all that the layers below have in it.
const OPAQUE: &[u8] = b".wh..wh..opq";

/// One layer that does what `layers` do, lowest first.
pub fn merged(store: &Store, layers: &[Blob]) -> Result<Blob> {
    let key = CacheKey::new("merged layers", (LAYOUT, &layers));
    if let Some(kept) = store.get_record(key).filter(|blob| store.has(blob)) {
        return Ok(kept);
    }
    let mut files = layers.iter().map(|layer| store.open(layer, "a layer")).collect::<Result<Vec<_>>>()?;
    let mut out = store.writer()?;
    blame(merge(&mut files, &mut out), store, "the layers to merge")?;
    let blob = out.finish()?;
    store.put_record(key, &blob).map(|()| blob)
}

#[derive(Clone)]
enum Entry {
    Removed,
    /// With the position of the layer that has its bytes. Hard links are copies of their target's entry.
    Present(usize, Box<Member>),
}

#[derive(Default)]
struct Stack {
    entries: BTreeMap<Name, Entry>,
    /// The folders that replace what the layers below the merged ones have there.
    opaque: Vec<Name>,
}

impl Stack {
    fn remove_below(&mut self, path: &[u8]) {
        let start = [path, b"/"].concat();
        let below = self.entries.range(start.clone()..).map(|(path, _)| path).take_while(|it| it.starts_with(&start));
        for path in Vec::from_iter(below.cloned()) {
            self.entries.remove(&path);
        }
        self.opaque.retain(|folder| folder != path && !folder.starts_with(&start));
    }

    fn add(&mut self, layer: usize, member: Member) -> io::Result<()> {
        let path = member.path.clone();
        let name = tar_entries::file_name(&path);
        let folder = &path[..path.len() - name.len()];
        if name == OPAQUE {
            let folder = folder.strip_suffix(b"/").unwrap_or_default();
            self.remove_below(folder);
            self.opaque.push(folder.into());
        } else if let Some(name) = name.strip_prefix(WHITEOUT) {
            let removed = [folder, name].concat();
            self.remove_below(&removed);
            self.entries.insert(removed, Entry::Removed);
        } else if member.kind().is_dir() {
            let earlier = self.entries.insert(path.clone(), Entry::Present(layer, member.into()));
            if earlier.is_some_and(|earlier| !matches!(earlier, Entry::Present(_, it) if it.kind().is_dir())) {
                self.opaque.push(path);
            }
        } else {
            let entry = if member.is_hard_link() {
                self.entries.get(&member.link).cloned().ok_or_else(|| io::Error::other("a hard link leads nowhere"))?
            } else {
                Entry::Present(layer, member.into())
            };
            self.remove_below(&path);
            self.entries.insert(path, entry);
        }
        Ok(())
    }
}

fn merge(layers: &mut [impl Read + Seek], out: &mut dyn Write) -> io::Result<()> {
    let mut stack = Stack::default();
    for (position, layer) in layers.iter_mut().enumerate() {
        tar_entries::each_of_layer(layer, |member, _| stack.add(position, member))?;
    }
    let mut first_names = HashMap::new();
    for (path, entry) in stack.entries {
        let Entry::Present(layer, mut member) = entry else {
            Member::whiteout(&path).write(out, io::empty())?;
            continue;
        };
        member.header.set_mtime(member.modified);
        member.path = path.clone();
        let first = first_names.entry((layer, member.offset)).or_insert_with(|| path.clone());
        if *first != path {
            member.link = first.clone();
            member.header.set_entry_type(EntryType::Link);
            member.header.set_size(0);
        }
        layers[layer].seek(SeekFrom::Start(member.offset))?;
        member.write(out, &mut layers[layer])?;
        if stack.opaque.contains(&path) {
            Member::file([&path[..], b"/", OPAQUE].concat(), 0, false).write(out, io::empty())?;
        }
    }
    tar_entries::end(out)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// A folder has no bytes.
    type Files = BTreeMap<Name, Option<Vec<u8>>>;

    /// What an engine does with a layer.
    fn unpack(files: &mut Files, layer: &[u8]) {
        let clear = |files: &mut Files, folder: &[u8]| files.retain(|it, _| !it.starts_with(&[folder, b"/"].concat()));
        tar_entries::each_of_layer(&mut &layer[..], |member, data| {
            let name = tar_entries::file_name(&member.path);
            let folder = &member.path[..member.path.len() - name.len()];
            if name == OPAQUE {
                clear(files, &folder[..folder.len() - 1]);
            } else if let Some(name) = name.strip_prefix(WHITEOUT) {
                files.remove(&[folder, name].concat());
                clear(files, &[folder, name].concat());
            } else if member.kind().is_dir() {
                files.insert(member.path, None);
            } else {
                let own = Some(io::read_to_string(data)?.into_bytes());
                let bytes = if member.is_hard_link() { files[&member.link].clone() } else { own };
                clear(files, &member.path);
                files.insert(member.path, bytes);
            }
            Ok(())
        })
        .unwrap();
    }

    /// A layer that does one thing to one path.
    fn layer(number: usize, (path, action): &(String, u8)) -> Vec<u8> {
        let mut tar = Vec::new();
        let mut members = Vec::from_iter(tar_entries::folders(path.as_bytes()).map(|it| Member::folder(it, 0o755)));
        members.push(match action {
            0 => Member::whiteout(path.as_bytes()),
            1 => Member::folder(path.as_str(), 0o755),
            _ => Member::file(path.as_str(), 2, false),
        });
        if *action == 3 {
            let mut link = Member::symlink("link", path.as_str());
            link.header.set_entry_type(EntryType::Link);
            members.push(link);
        }
        for member in members {
            member.write(&mut tar, format!("{number:02}").as_bytes()).unwrap();
        }
        tar
    }

    fn join(layers: &[Vec<u8>]) -> Vec<u8> {
        let mut out = Vec::new();
        merge(&mut Vec::from_iter(layers.iter().map(io::Cursor::new)), &mut out).unwrap();
        out
    }

    proptest! {
        #![proptest_config(crate::tests::seeded(500))]

        #[test]
        fn a_merged_layer_gives_the_files_that_its_parts_do(actions in vec(("[ab](/[ab]){0,2}", 0..4_u8), 10)) {
            let layers = Vec::from_iter(actions.iter().enumerate().map(|(number, action)| layer(number, action)));
            let twice = join(&[&layers[3..5], &[join(&layers[5..8])], &layers[8..]].concat());
            let [apart, together] = [layers.clone(), [&layers[..3], &[twice]].concat()].map(|layers| {
                let mut files = Files::new();
                layers.iter().for_each(|layer| unpack(&mut files, layer));
                files
            });
            prop_assert_eq!(apart, together);
        }
    }
}
