//! Lists a container's files, and compares two listings to find what a script changed.
//!
//! The files are listed from inside the container, because Docker's own list of changes differs
//! between storage drivers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead};
use std::time::Duration;

use crate::formats::tar_entries::{self, TarPath};
use crate::model::shell::shell;

/// The paths that an engine adds to every container, or while it copies files into one.
const IGNORED_PATHS: [&str; 8] = [
    "/.dockerenv",
    "/run/.containerenv",
    "/.cudabox",
    "/.pivot_root*",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/mtab",
    "/etc/resolv.conf",
];
/// The mount points whose contents are not listed. `find` fails on a folder that vanishes, as those
/// in `/proc` do. Each has the mode that layers give it.
const MOUNTS: [(&str, u32); 3] = [("/dev", 0o755), ("/proc", 0o555), ("/sys", 0o555)];

/// Returns the mode and owner of one of the kernel's mount points, or `None` for any other path.
/// A container shows those of the mounted file system, which a rootless engine's root does not own.
pub fn mount_point_access(path: &[u8]) -> Option<FileAccess> {
    let mut mounts = MOUNTS.iter();
    let (_, mode) = mounts.find(|(point, _)| &point.as_bytes()[1..] == path)?;
    Some(FileAccess {
        mode: *mode,
        owner: 0,
        group: 0,
    })
}

/// A file's permission bits and numeric owner. It is stored in the cache as JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct FileAccess {
    pub mode: u32,
    pub owner: u32,
    pub group: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegularFile {
    pub size: u64,
    /// The mtime, as a time since 1970.
    pub modified: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TreeNodeKind {
    File(RegularFile),
    Folder,
    /// A symlink or special file: its type letter in `find`, and a hash of its link target.
    Other(u8, u64),
}

#[derive(Clone, Copy, Debug)]
struct TreeNode {
    kind: TreeNodeKind,
    access: FileAccess,
    /// The ctime, which every kind of change updates and no program can set back.
    ctime: Duration,
    /// Whether the ctime differs from the mtime. For a folder, that means that the last change was
    /// not just adding or removing a file.
    has_metadata_change: bool,
    /// The inode number, if the file has several hard links.
    inode: Option<u64>,
}

/// A listing of all the files in a container.
#[derive(Default)]
pub struct FileTree(BTreeMap<TarPath, TreeNode>);

/// The differences between two listings.
#[derive(Debug, Default, PartialEq)]
pub struct TreeChanges {
    /// The paths that are new or changed.
    pub written: BTreeSet<TarPath>,
    /// The written paths whose content and mtime did not change.
    pub only_metadata: BTreeSet<TarPath>,
    /// The removed paths, without the contents of removed folders.
    pub removed: Vec<TarPath>,
    /// The paths of which only the ctime changed. Their content and extended attributes must be
    /// compared to learn whether the files really differ.
    pub unconfirmed: Vec<TarPath>,
}

impl FileTree {
    /// Returns the command that lists a container's files. It skips `volume`, the folder in which a
    /// script's input files are mounted.
    pub fn list_command(volume: Option<&str>) -> String {
        let any_of = |paths: &[&str]| {
            let tests: Vec<_> = paths.iter().map(|path| format!("-path '{path}'")).collect();
            tests.join(" -o ")
        };
        let mounts = [&MOUNTS.map(|(point, _)| point), volume.as_slice()].concat();
        shell!(
            "snapshot.sh",
            list_files,
            ignored = any_of(&IGNORED_PATHS),
            volume = volume.unwrap_or("/"),
            mounts = any_of(&mounts)
        )
        .text()
    }

    /// Reads what [`Self::list_command`] prints.
    pub fn read(listing: impl BufRead) -> io::Result<Self> {
        // Each file has three NUL-terminated fields.
        let mut fields = listing.split(0);
        let mut tree = BTreeMap::new();
        while let (Some(metadata), Some(link), Some(path)) =
            (fields.next(), fields.next(), fields.next())
        {
            let path = path?;
            let mut node = TreeNode::read(&metadata?, &link?)
                .ok_or_else(|| io::Error::other("the output of `find` has an unexpected format"))?;
            node.access = mount_point_access(&path).unwrap_or(node.access);
            // `s` is `find`'s letter for a socket, which a tar cannot hold.
            if !matches!(node.kind, TreeNodeKind::Other(b's', _)) {
                tree.insert(path, node);
            }
        }
        Ok(Self(tree))
    }

    /// Adds a path that a layer puts on top. `folder` is its access if it is a folder. Only the
    /// path's existence and a folder's access are known afterwards.
    pub fn insert(&mut self, path: &[u8], folder: Option<FileAccess>) {
        let kind = if folder.is_some() {
            TreeNodeKind::Folder
        } else {
            // `0` is the byte after `/`, so this range is what was inside the path.
            let descendants = [path, b"/"].concat()..[path, b"0"].concat();
            self.0.extract_if(descendants, |_, _| true).for_each(drop);
            TreeNodeKind::Other(b'f', 0)
        };
        let node = TreeNode {
            kind,
            access: folder.unwrap_or(FileAccess {
                mode: 0,
                owner: 0,
                group: 0,
            }),
            ctime: Duration::ZERO,
            has_metadata_change: false,
            inode: None,
        };
        self.0.insert(path.to_vec(), node);
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(path.as_bytes())
    }

    /// Returns a folder's mode and owner, or `None` if the path is absent or not a folder.
    pub fn folder(&self, path: &[u8]) -> Option<FileAccess> {
        self.0
            .get(path)
            .filter(|node| node.kind == TreeNodeKind::Folder)
            .map(|node| node.access)
    }

    /// Returns a file's size and mtime, or `None` if the path is absent or not a regular file.
    pub fn file(&self, path: &[u8]) -> Option<RegularFile> {
        let TreeNodeKind::File(file) = self.0.get(path)?.kind else {
            return None;
        };
        Some(file)
    }

    pub fn files(&self) -> impl Iterator<Item = RegularFile> {
        self.0.keys().filter_map(|path| self.file(path))
    }

    /// Returns the paths inside a folder, relative to it.
    pub fn descendants(&self, folder: &str) -> impl Iterator<Item = &[u8]> {
        let start = format!("{folder}/").into_bytes();
        self.0
            .range(start.clone()..)
            .map_while(move |(path, _)| path.strip_prefix(&start[..]))
    }

    /// Compares this listing with an earlier one.
    pub fn changes_since(&self, before: &Self) -> TreeChanges {
        let mut changes = TreeChanges::default();
        for (path, node) in &self.0 {
            let Some(old) = before.0.get(path).filter(|old| old.kind == node.kind) else {
                changes.written.insert(path.clone());
                continue;
            };
            if old.access != node.access {
                changes.add_metadata_change(path.clone());
            } else if old.ctime != node.ctime
                && (node.kind != TreeNodeKind::Folder || node.has_metadata_change)
            {
                changes.unconfirmed.push(path.clone());
            }
        }

        // A new hard link works only if the same layer also holds the file's old path.
        let written_inodes =
            HashSet::<_>::from_iter(changes.written.iter().filter_map(|path| self.0[path].inode));
        let shares_written_inode = |path: &mut TarPath| {
            self.0[path]
                .inode
                .is_some_and(|inode| written_inodes.contains(&inode))
        };
        for path in Vec::from_iter(changes.unconfirmed.extract_if(.., shares_written_inode)) {
            changes.add_metadata_change(path);
        }

        // Removing a folder removes its contents, so only the outermost path is listed.
        let is_outermost = |path: &&TarPath| {
            tar_entries::ancestors(path)
                .next_back()
                .is_none_or(|folder| self.folder(folder).is_some())
        };
        changes.removed = before
            .0
            .keys()
            .filter(|path| !self.0.contains_key(*path))
            .filter(is_outermost)
            .cloned()
            .collect();

        // A folder that contains a change is archived anyway, so it need not be confirmed.
        let parents = changes
            .written
            .iter()
            .chain(&changes.removed)
            .flat_map(|path| tar_entries::ancestors(path));
        let parents = HashSet::<_>::from_iter(parents);
        changes
            .unconfirmed
            .retain(|path| !parents.contains(&path[..]));
        changes
    }
}

impl TreeNode {
    fn read(metadata: &[u8], link: &[u8]) -> Option<Self> {
        let metadata = Vec::from_iter(str::from_utf8(metadata).ok()?.split(' '));
        let [
            type_letter,
            mode,
            owner,
            group,
            size,
            mtime_text,
            ctime_text,
            link_count,
            inode,
        ] = metadata[..]
        else {
            return None;
        };
        let kind = match type_letter.as_bytes() {
            b"f" => TreeNodeKind::File(RegularFile {
                size: size.parse().ok()?,
                modified: parse_time(mtime_text),
            }),
            b"d" => TreeNodeKind::Folder,
            other => {
                let mut hasher = DefaultHasher::new();
                link.hash(&mut hasher);
                TreeNodeKind::Other(*other.first()?, hasher.finish())
            }
        };
        let is_hard_linked = link_count != "1" && kind != TreeNodeKind::Folder;
        let mode = u32::from_str_radix(mode, 8).ok()?;
        Some(Self {
            kind,
            access: FileAccess {
                mode,
                owner: owner.parse().ok()?,
                group: group.parse().ok()?,
            },
            ctime: parse_time(ctime_text),
            has_metadata_change: ctime_text != mtime_text,
            inode: if is_hard_linked {
                inode.parse().ok()
            } else {
                None
            },
        })
    }
}

/// Parses a time from `find`, which is seconds with ten decimals. A time before 1970 counts as
/// 1970.
fn parse_time(text: &str) -> Duration {
    let (seconds, decimals) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds = decimals.get(..9).and_then(|digits| digits.parse().ok());
    Duration::new(
        seconds.parse().unwrap_or_default(),
        nanoseconds.unwrap_or_default(),
    )
}

impl TreeChanges {
    /// Records a path whose metadata alone changed.
    pub fn add_metadata_change(&mut self, path: TarPath) {
        self.written.insert(path.clone());
        self.only_metadata.insert(path);
    }

    /// Selects the changes whose path `include` accepts. Returns the paths to archive, including
    /// their parent folders, and the paths to remove.
    pub fn select(&self, include: impl Fn(&[u8]) -> bool) -> (BTreeSet<&[u8]>, Vec<TarPath>) {
        let written = self.written.iter().filter(|path| include(path));
        let removed = self.removed.iter().filter(|path| include(path));
        let folders = written
            .clone()
            .chain(removed.clone())
            .flat_map(|path| tar_entries::ancestors(path));
        let to_archive = folders.chain(written.map(Vec::as_slice)).collect();
        (to_archive, removed.cloned().collect())
    }
}
