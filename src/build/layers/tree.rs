//! The files of a container, and what a script did to them.
//!
//! They are listed from inside, since the engine's own account of changes differs between storage drivers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead};
use std::time::Duration;

use crate::formats::tar_entries::{self, Name};

/// What the engine puts in every container, and for a moment while it copies files into one.
const NOT_THE_IMAGES: [&str; 8] = [
    "/.dockerenv",
    "/run/.containerenv",
    "/.cudabox",
    "/.pivot_root*",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/mtab",
    "/etc/resolv.conf",
];
/// Not even read, since `find` fails on a folder that vanishes, as a process's does.
const MOUNTS: [&str; 3] = ["/dev", "/proc", "/sys"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Access {
    pub mode: u32,
    pub owner: u32,
    pub group: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File {
    pub size: u64,
    /// Since 1970.
    pub written: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Content {
    File(File),
    Folder,
    /// Its kind as `find` spells it, and a hash of a link's target.
    Other(u8, u64),
}

#[derive(Clone, Copy, Debug)]
struct Node {
    content: Content,
    access: Access,
    /// The time of the last change of any kind, which no program can set back.
    changed: Duration,
    /// Whether that change was more than a write, which to a folder is a file added or removed.
    was_handled: bool,
    /// Only if it has several names.
    inode: Option<u64>,
}

#[derive(Default)]
pub struct Tree(BTreeMap<Name, Node>);

#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub written: BTreeSet<Name>,
    /// The files among those that have the bytes and the time that they had.
    pub only_metadata: BTreeSet<Name>,
    pub removed: Vec<Name>,
    /// Those that look the same but have been handled. Only their bytes and extended attributes can tell.
    pub doubtful: Vec<Name>,
}

impl Tree {
    pub fn command(volume: Option<&str>) -> String {
        let any = |paths: &[&str]| Vec::from_iter(paths.iter().map(|it| format!("-path '{it}'"))).join(" -o ");
        let (skipped, mounts) = (any(&NOT_THE_IMAGES), any(&[&MOUNTS, volume.as_slice()].concat()));
        let print = r"-printf '%y %m %U %G %s %T@ %C@ %n %i\0%l\0%P\0'";
        format!(r"find / -ignore_readdir_race -mindepth 1 \( {skipped} \) -prune -o {print} \( {mounts} \) -prune")
    }

    /// Reads what [`Self::command`] prints.
    pub fn read(listing: impl BufRead) -> io::Result<Self> {
        let mut fields = listing.split(0);
        let mut tree = BTreeMap::new();
        while let (Some(facts), Some(link), Some(path)) = (fields.next(), fields.next(), fields.next()) {
            let node = Node::read(&facts?, &link?).ok_or_else(|| io::Error::other("`find` printed something else"))?;
            // A tar cannot hold a socket.
            if !matches!(node.content, Content::Other(b's', _)) {
                tree.insert(path?, node);
            }
        }
        Ok(Self(tree))
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(path.as_bytes())
    }

    /// `None` for what is absent or no folder.
    pub fn folder(&self, path: &[u8]) -> Option<Access> {
        self.0.get(path).filter(|node| node.content == Content::Folder).map(|node| node.access)
    }

    /// `None` for what is absent or no plain file.
    pub fn file(&self, path: &[u8]) -> Option<File> {
        let Content::File(file) = self.0.get(path)?.content else { return None };
        Some(file)
    }

    pub fn files(&self) -> impl Iterator<Item = File> {
        self.0.keys().filter_map(|path| self.file(path))
    }

    /// The paths below a folder, relative to it.
    pub fn below(&self, folder: &str) -> impl Iterator<Item = &[u8]> {
        let start = format!("{folder}/").into_bytes();
        self.0.range(start.clone()..).map_while(move |(path, _)| path.strip_prefix(&start[..]))
    }

    pub fn changes_since(&self, before: &Self) -> Changes {
        let mut changes = Changes::default();
        for (path, node) in &self.0 {
            let Some(old) = before.0.get(path).filter(|old| old.content == node.content) else {
                changes.written.insert(path.clone());
                continue;
            };
            if old.access != node.access {
                changes.add_metadata(path.clone());
            } else if old.changed != node.changed && (node.content != Content::Folder || node.was_handled) {
                changes.doubtful.push(path.clone());
            }
        }
        // A new hard link is one only if its layer has the old name too.
        let linked = HashSet::<_>::from_iter(changes.written.iter().filter_map(|path| self.0[path].inode));
        let is_linked = |path: &mut Name| self.0[path].inode.is_some_and(|inode| linked.contains(&inode));
        for path in Vec::from_iter(changes.doubtful.extract_if(.., is_linked)) {
            changes.add_metadata(path);
        }
        // What was in a folder that is gone goes with it.
        let is_outermost =
            |path: &&Name| tar_entries::folders(path).next_back().is_none_or(|folder| self.folder(folder).is_some());
        changes.removed =
            before.0.keys().filter(|path| !self.0.contains_key(*path)).filter(is_outermost).cloned().collect();
        // A folder that leads to a change is archived anyway.
        let leading = changes.written.iter().chain(&changes.removed).flat_map(|path| tar_entries::folders(path));
        let leading = HashSet::<_>::from_iter(leading);
        changes.doubtful.retain(|path| !leading.contains(&path[..]));
        changes
    }
}

impl Node {
    fn read(facts: &[u8], link: &[u8]) -> Option<Self> {
        let facts = Vec::from_iter(str::from_utf8(facts).ok()?.split(' '));
        let [kind, mode, owner, group, size, written, changed, names, inode] = facts[..] else { return None };
        let content = match kind.as_bytes() {
            b"f" => Content::File(File { size: size.parse().ok()?, written: time(written) }),
            b"d" => Content::Folder,
            other => {
                let mut hasher = DefaultHasher::new();
                link.hash(&mut hasher);
                Content::Other(*other.first()?, hasher.finish())
            }
        };
        let mode = u32::from_str_radix(mode, 8).ok()?;
        Some(Self {
            content,
            access: Access { mode, owner: owner.parse().ok()?, group: group.parse().ok()? },
            changed: time(changed),
            was_handled: changed != written,
            inode: inode.parse().ok().filter(|_| names != "1" && content != Content::Folder),
        })
    }
}

/// `find` prints seconds with ten decimals. A time before 1970 counts as 1970.
fn time(text: &str) -> Duration {
    let (seconds, decimals) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds = decimals.get(..9).and_then(|digits| digits.parse().ok());
    Duration::new(seconds.parse().unwrap_or_default(), nanoseconds.unwrap_or_default())
}

impl Changes {
    pub fn add_metadata(&mut self, path: Name) {
        self.written.insert(path.clone());
        self.only_metadata.insert(path);
    }

    /// The paths to archive, with the folders that lead to them, and those to remove: of the ones that `take` picks.
    pub fn share(&self, take: impl Fn(&[u8]) -> bool) -> (BTreeSet<&[u8]>, Vec<Name>) {
        let (written, removed) =
            (self.written.iter().filter(|path| take(path)), self.removed.iter().filter(|path| take(path)));
        let folders = written.clone().chain(removed.clone()).flat_map(|path| tar_entries::folders(path));
        (folders.chain(written.map(Vec::as_slice)).collect(), removed.cloned().collect())
    }
}
