//! The times of the steps' files.
//!
//! A file has two. Its layer stores one that depends only on the base, the lock and the step, so that every clone gives
//! the same layers. A `run` step sees another, which keeps the files in the order in which they were really written.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::tree::{Changes, Tree};
use crate::build::inputs;
use crate::formats::tar_entries::{self, Name};
use crate::model::Sha256;

/// Touching a file copies it within the engine's storage, which is worth avoiding from this size on.
const LARGE_FILE: u64 = 16 << 20;
/// How many of a script's newest files keep their order, and their size. Those before them share one time.
const MAX_ORDERED_FILES: usize = 256;
const MAX_ORDERED_BYTES: u64 = 32 << 20;
/// The least [`Slot::reach`] of several files, however new the base is.
const LEAST_REACH: u64 = 4;
/// Python reads a time as a float, which is exact to this.
const TICK: Duration = Duration::from_micros(1);

/// The stretch of time that one step has to itself, in seconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Slot {
    /// What its layer stores.
    pub time: u64,
    /// How far before and after that its files may be seen.
    reach: u64,
    /// The time of the base's newest file. Every slot is later.
    start: u64,
}

/// A slot for each step, given how many times it may need to tell apart.
///
/// They end near `locked` at the latest, since build tools loop or fail on files from the future.
pub fn slots(start: u64, locked: u64, counts: &[usize]) -> Vec<Slot> {
    let wide = counts.iter().filter(|count| **count > 1).count().max(1) as u64;
    // Powers of two, so that one more file or a later lock rarely moves the steps that follow.
    let widest = 1 << (locked.saturating_sub(start) / (4 * wide)).max(LEAST_REACH).ilog2();
    let mut end = start;
    let slot = |count: &usize| {
        let reach = if *count > 1 { (count.next_power_of_two() as u64).min(widest) } else { 0 };
        let time = end + 1 + reach;
        end = time + reach;
        Slot { time, reach, start }
    };
    counts.iter().map(slot).collect()
}

/// Puts `times` in order within so many seconds.
///
/// Some tools compare whole seconds. Where there are too few for all, the times that lie closest together share one.
fn spread(times: impl IntoIterator<Item = Duration>, seconds: u64) -> HashMap<Duration, Duration> {
    let times = Vec::from_iter(BTreeSet::from_iter(times));
    let mut by_gap = Vec::from_iter(1..times.len());
    by_gap.sort_by_key(|at| std::cmp::Reverse(times[*at] - times[at - 1]));
    let starts_a_second = BTreeSet::from_iter(by_gap.into_iter().take(seconds.saturating_sub(1) as usize));
    let mut offsets = HashMap::new();
    let mut offset = Duration::ZERO;
    for (at, time) in times.into_iter().enumerate() {
        if starts_a_second.contains(&at) {
            offset = Duration::from_secs(offset.as_secs() + 1);
        } else if at > 0 && offset.subsec_micros() < 999_999 {
            offset += TICK;
        }
        offsets.insert(time, offset);
    }
    offsets
}

/// A copied file on this machine.
#[derive(Clone, Copy)]
pub struct Original {
    pub written: SystemTime,
    pub size: u64,
}

/// Where a step's files come from.
#[derive(Clone)]
pub enum Source {
    /// Its script writes them.
    Script,
    /// This machine, with an item for each entry of the copy.
    Copy(Vec<Option<Original>>),
    /// Another image, whose times are the same for every clone.
    Image,
}

impl Source {
    /// How many times it may need to tell apart. It must not depend on the clone.
    pub fn count(&self) -> usize {
        match self {
            Self::Script => 1,
            Self::Copy(originals) => originals.iter().flatten().count(),
            Self::Image => 64,
        }
    }
}

/// What later steps are to see as the time of each of a copy's entries.
fn seen_of_entries(originals: &[Option<Original>], slot: Slot) -> Vec<Option<Duration>> {
    let oldest = originals.iter().flatten().map(|file| file.written).min().unwrap_or(SystemTime::UNIX_EPOCH);
    let age = |file: &Original| file.written.duration_since(oldest).unwrap_or_default();
    let offsets = spread(originals.iter().flatten().map(age), slot.reach);
    // The largest file keeps its stored time. Otherwise none does, so that steps treat every clone's files alike.
    let largest = originals.iter().flatten().max_by_key(|file| file.size).filter(|file| file.size >= LARGE_FILE);
    let lead = largest.map_or(Duration::from_secs(slot.reach), |file| offsets[&age(file)]);
    let seen = |file: &Original| Duration::from_secs(slot.time) + offsets[&age(file)] - lead;
    originals.iter().map(|original| original.as_ref().map(seen)).collect()
}

/// What a step did to the times that later steps see. It is kept with the step's layers.
#[derive(Default, Serialize, Deserialize)]
pub struct Effect {
    removed: Vec<JsonName>,
    written: Vec<(JsonName, Seen)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Seen {
    AsStored,
    /// As this entry of the copy, whatever its time is in the clone at hand.
    Entry(usize),
    At(Duration),
}

/// A path with a character for each byte, since JSON holds only text.
#[derive(Serialize, Deserialize)]
struct JsonName(String);

impl JsonName {
    fn of(path: &[u8]) -> Self {
        Self(path.iter().copied().map(char::from).collect())
    }

    fn path(&self) -> Name {
        self.0.chars().map(|char| char as u8).collect()
    }
}

/// The files that steps see with another time than their layer has.
#[derive(Default)]
pub struct Ledger(BTreeMap<Name, Times>);

#[derive(Clone, Copy, Debug)]
struct Times {
    stored: u64,
    seen: Duration,
}

/// The times to store in one layer.
#[derive(Clone, Default)]
pub struct Stamps {
    pub of_files: HashMap<Name, u64>,
    /// For Python's bytecode, the time that its source has in the container, and the time that it is stored with.
    pub of_sources: HashMap<Name, (u64, u64)>,
}

impl Ledger {
    pub fn key(&self) -> Sha256 {
        Sha256::of(self.script())
    }

    /// A shell script that gives the files the times to be seen. It is bytes, as their names are.
    pub fn script(&self) -> Vec<u8> {
        const FILES_A_LINE: usize = 200;
        let mut by_time: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (path, times) in &self.0 {
            by_time.entry(times.seen).or_default().push(path);
        }
        let mut script = Vec::new();
        for (time, paths) in by_time {
            for paths in paths.chunks(FILES_A_LINE) {
                script.extend(format!("touch -cm -d @{}.{:09} --", time.as_secs(), time.subsec_nanos()).bytes());
                for path in paths {
                    let escaped = Vec::from_iter(path.split(|byte| *byte == b'\'')).join(&br"'\''"[..]);
                    script.extend([b" '/", &escaped[..], b"'"].concat());
                }
                script.push(b'\n');
            }
        }
        script
    }

    pub fn apply(&mut self, effect: &Effect, source: &Source, slot: Slot) {
        let removed = BTreeSet::from_iter(effect.removed.iter().map(JsonName::path));
        self.0.retain(|path, _| !removed.contains(path) && !tar_entries::folders(path).any(|it| removed.contains(it)));
        let entries = match source {
            Source::Copy(originals) => seen_of_entries(originals, slot),
            _ => Vec::new(),
        };
        for (name, seen) in &effect.written {
            let seen = match *seen {
                Seen::AsStored => None,
                Seen::Entry(position) => entries.get(position).copied().flatten(),
                Seen::At(time) => Some(time),
            };
            match seen.filter(|seen| *seen != Duration::from_secs(slot.time)) {
                Some(seen) => self.0.insert(name.path(), Times { stored: slot.time, seen }),
                None => self.0.remove(&name.path()),
            };
        }
    }

    /// The times for the layer of a step that turned `before` into `after`.
    pub fn date(
        &self,
        changes: &Changes,
        before: &Tree,
        after: &Tree,
        source: &Source,
        slot: Slot,
    ) -> (Stamps, Effect) {
        let rewritten = || changes.written.difference(&changes.only_metadata);
        let files = Vec::from_iter(rewritten().filter_map(|path| Some((path, after.file(path)?))));
        let mut stored = HashMap::new();
        let mut seen = HashMap::new();
        match source {
            Source::Copy(_) => {
                for (path, file) in &files {
                    seen.insert(*path, inputs::position(file.written).map_or(Seen::AsStored, Seen::Entry));
                }
            }
            Source::Image => {
                let offsets = spread(files.iter().map(|(_, file)| file.written), slot.reach);
                stored.extend(files.iter().map(|(path, file)| (*path, slot.time + offsets[&file.written].as_secs())));
            }
            Source::Script => {
                // `mv` and `cp -p` keep the time that an earlier step gave a file.
                let earlier = Duration::from_secs(slot.start + 1)..Duration::from_secs(slot.time);
                let mut own = Vec::new();
                for (path, file) in &files {
                    if earlier.contains(&file.written) {
                        seen.insert(*path, Seen::At(file.written));
                    } else {
                        own.push((*path, *file));
                    }
                }
                let offsets = newest_in_order(own.iter().map(|(_, file)| (file.written, file.size)));
                for (path, file) in own {
                    if let Some(offset) = offsets.get(&file.written) {
                        seen.insert(path, Seen::At(Duration::from_secs(slot.time) + *offset));
                    }
                }
            }
        }

        let stored_time = |path: &Name| match after.file(path) {
            Some(file) if !changes.written.contains(path) || changes.only_metadata.contains(path) => {
                self.0.get(path).map_or(file.written.as_secs(), |times| times.stored)
            }
            _ => stored.get(path).copied().unwrap_or(slot.time),
        };
        let mut stamps = Stamps::default();
        for path in &changes.written {
            stamps.of_files.insert(path.clone(), stored_time(path));
            if let Some(source) = source_of_bytecode(path)
                && let Some(file) = after.file(&source)
            {
                stamps.of_sources.insert(path.clone(), (file.written.as_secs(), stored_time(&source)));
            }
        }
        let replaced_folders = rewritten().filter(|path| before.folder(path).is_some() && after.folder(path).is_none());
        let mark = |path: &Name| (JsonName::of(path), seen.get(path).copied().unwrap_or(Seen::AsStored));
        let effect = Effect {
            removed: changes.removed.iter().chain(replaced_folders).map(|path| JsonName::of(path)).collect(),
            written: rewritten().map(mark).collect(),
        };
        (stamps, effect)
    }
}

/// Offsets within one second for the newest of these times, each given with the size of a file that has it.
fn newest_in_order(files: impl Iterator<Item = (Duration, u64)>) -> HashMap<Duration, Duration> {
    let mut files = Vec::from_iter(files);
    files.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    let mut times = Vec::new();
    let mut bytes = 0;
    // The last time that is taken gets no offset, as do all before it.
    for (time, size) in files.into_iter().take(MAX_ORDERED_FILES) {
        times.push(time);
        bytes += size;
        if bytes > MAX_ORDERED_BYTES {
            break;
        }
    }
    spread(times, 1)
}

/// `a/b.py` for `a/__pycache__/b.cpython-312.pyc`.
fn source_of_bytecode(path: &[u8]) -> Option<Name> {
    let name = tar_entries::file_name(path.strip_suffix(b".pyc")?);
    let folder = tar_entries::folders(path).next_back()?.strip_suffix(b"__pycache__")?;
    Some([folder, name.split(|byte| *byte == b'.').next()?, b".py"].concat())
}

/// The length of the header of Python's bytecode, up to the end of the source's time.
pub const BYTECODE_HEAD: u64 = 12;

/// Keeps bytecode valid whose source is stored with another time than Python saw. Its layout is PEP 552's.
pub fn redate_bytecode(head: &mut [u8], (seen, stored): (u64, u64)) {
    if let [_, _, b'\r', b'\n', 0, 0, 0, 0, time @ ..] = head
        && *time == (seen as u32).to_le_bytes()
    {
        time.copy_from_slice(&(stored as u32).to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::seeded(300))]

        #[test]
        fn copies_keep_their_order_within_a_step_and_follow_each_other(
            copies in vec(vec((0..40_u64, any::<bool>()), 1..20), 1..5),
            room in prop_oneof![0..100_u64, Just(1 << 30)],
        ) {
            let start = crate::formats::tar_entries::EPOCH;
            let counts = Vec::from_iter(copies.iter().map(Vec::len));
            let mut newest = Duration::from_secs(start);
            for (files, slot) in copies.iter().zip(slots(start, start + room, &counts)) {
                let original = |&(time, is_large): &(u64, bool)| {
                    let written = SystemTime::UNIX_EPOCH + Duration::from_millis(time * time);
                    Some(Original { written, size: if is_large { LARGE_FILE } else { 0 } })
                };
                let seen = seen_of_entries(&Vec::from_iter(files.iter().map(original)), slot);
                let seen = Vec::from_iter(seen.into_iter().flatten());
                for (one, one_seen) in files.iter().zip(&seen) {
                    prop_assert!(one_seen.as_secs() > newest.as_secs());
                    for (other, other_seen) in files.iter().zip(&seen) {
                        prop_assert_eq!(one.0.cmp(&other.0), one_seen.cmp(other_seen));
                        if room > 100 && files.iter().all(|(_, is_large)| !is_large) {
                            prop_assert_eq!(one.0.cmp(&other.0), one_seen.as_secs().cmp(&other_seen.as_secs()));
                        }
                    }
                }
                newest = seen.into_iter().chain([Duration::from_secs(slot.time)]).max().unwrap();
            }
            prop_assert!(newest.as_secs() <= start + room + 9 * copies.len() as u64);
        }
    }
}
