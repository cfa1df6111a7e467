//! Assigns each step its own range of mtimes, called its time window, so that a later step's files
//! are always newer. Tools such as make rely on that.
//!
//! A step is one of the user's own instructions, such as `run` or `copy`. A file's stored mtime is
//! the one in its layer, and is the same for every git clone of a project. Later steps may see
//! another mtime within the window. `lock_time` is the date in the lock file, which pins the
//! image's packages.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use serde::Serialize;

/// A file of at least this size keeps its stored mtime if possible, because changing an mtime makes
/// Docker copy the whole file.
const LARGE_FILE_BYTES: u64 = 16 << 20;
/// The lowest value of the limit on [`TimeWindow::radius`]. It applies if the base image is so new
/// that there is little or no room before `lock_time`.
const MIN_RADIUS_LIMIT: u64 = 4;
/// The smallest difference between two mtimes. Python reads an mtime as a float, which is exact to
/// this precision.
const TICK: Duration = Duration::from_micros(1);

/// The range of mtimes that belongs to one step, in seconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct TimeWindow {
    /// The middle of the window, which is the mtime that the step's layer stores.
    pub time: u64,
    /// How far the window extends before and after `time`.
    pub radius: u64,
    /// The mtime of the base's newest file. Every window is later.
    pub base_time: u64,
}

/// Returns consecutive windows after `base_time`. Each of `counts` is the number of distinct mtimes
/// that a step may need.
///
/// The last window ends near `lock_time` at the latest, because build tools loop or fail on files
/// from the future.
pub fn time_windows(base_time: u64, lock_time: u64, counts: &[usize]) -> Vec<TimeWindow> {
    let multi_mtime_steps = counts.iter().filter(|count| **count > 1).count().max(1) as u64;
    // A window is two radii wide, so with 4 the windows fill about half of the available time.
    let available_radius = lock_time.saturating_sub(base_time) / (4 * multi_mtime_steps);
    // Radii are powers of two, so that one more file or a later lock rarely moves later steps.
    let max_radius: u64 = 1 << available_radius.max(MIN_RADIUS_LIMIT).ilog2();

    let mut windows = Vec::new();
    let mut end = base_time;
    for &count in counts {
        let radius = if count > 1 {
            (count.next_power_of_two() as u64).min(max_radius)
        } else {
            0
        };
        let time = end + 1 + radius;
        end = time + radius;
        windows.push(TimeWindow {
            time,
            radius,
            base_time,
        });
    }
    windows
}

/// Maps each of `times` to an offset of less than `seconds`, keeping their order.
///
/// Some tools compare whole seconds, so each time gets its own second if there are enough. If not,
/// the times that are closest together share one.
pub fn ordered_offsets(
    times: impl IntoIterator<Item = Duration>,
    seconds: u64,
) -> HashMap<Duration, Duration> {
    let times = Vec::from_iter(BTreeSet::from_iter(times));
    let mut indexes_by_widest_gap: Vec<_> = (1..times.len()).collect();
    indexes_by_widest_gap.sort_by_key(|&index| Reverse(times[index] - times[index - 1]));
    let indexes_starting_a_second: BTreeSet<_> = indexes_by_widest_gap
        .into_iter()
        .take(seconds.saturating_sub(1) as usize)
        .collect();

    let mut offsets = HashMap::new();
    let mut offset = Duration::ZERO;
    for (index, time) in times.into_iter().enumerate() {
        if indexes_starting_a_second.contains(&index) {
            offset = Duration::from_secs(offset.as_secs() + 1);
        } else if index > 0 && offset.subsec_micros() < 999_999 {
            offset += TICK;
        }
        offsets.insert(time, offset);
    }
    offsets
}

/// A file on this machine that a step copies.
#[derive(Clone, Copy)]
pub struct HostFile {
    pub modified: SystemTime,
    pub size: u64,
}

/// Where a step's files come from.
#[derive(Clone)]
pub enum FileOrigin {
    /// The step's script writes them.
    Script,
    /// They are copied from this machine. There is an item for each entry of the copy, which is
    /// `None` for a folder or link.
    Copy(Vec<Option<HostFile>>),
    /// They are copied from another image, whose mtimes are the same on every machine.
    Image,
}

impl FileOrigin {
    /// Returns how many distinct mtimes the step may need. The number must be the same for every
    /// clone of a project.
    pub fn distinct_times(&self) -> usize {
        match self {
            Self::Script => 1,
            Self::Copy(files) => files.iter().flatten().count(),
            // This is a fixed allowance, whatever the number of files.
            Self::Image => 64,
        }
    }
}

/// Returns the mtime that later steps see for each entry of a copy.
pub fn visible_copy_mtimes(
    entries: &[Option<HostFile>],
    window: TimeWindow,
) -> Vec<Option<Duration>> {
    let files = || entries.iter().flatten();
    let oldest = files()
        .map(|file| file.modified)
        .min()
        .unwrap_or(SystemTime::UNIX_EPOCH);
    let since_oldest = |file: &HostFile| file.modified.duration_since(oldest).unwrap_or_default();
    let offsets = ordered_offsets(files().map(since_oldest), window.radius);

    // If the largest file reaches `LARGE_FILE_BYTES`, the mtimes are shifted so that it keeps its
    // stored mtime. Otherwise no file keeps it, so that steps treat the files of every clone alike.
    let largest = files()
        .max_by_key(|file| file.size)
        .filter(|file| file.size >= LARGE_FILE_BYTES);
    let shift = match largest {
        Some(file) => offsets[&since_oldest(file)],
        None => Duration::from_secs(window.radius),
    };
    let visible =
        |file: &HostFile| Duration::from_secs(window.time) + offsets[&since_oldest(file)] - shift;
    entries
        .iter()
        .map(|entry| entry.as_ref().map(visible))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::formats::tar_entries::EPOCH;

    proptest! {
        #![proptest_config(crate::tests::seeded(300))]

        #[test]
        fn copies_keep_their_order_within_a_step_and_follow_each_other(
            copies in vec(vec((0..40_u64, any::<bool>()), 1..20), 1..5),
            room in prop_oneof![0..100_u64, Just(1 << 30)],
        ) {
            let start = EPOCH;
            let counts = Vec::from_iter(copies.iter().map(Vec::len));
            let mut newest = Duration::from_secs(start);
            for (files, window) in copies.iter().zip(time_windows(start, start + room, &counts)) {
                let host_file = |&(time, is_large): &(u64, bool)| {
                    let modified = SystemTime::UNIX_EPOCH + Duration::from_millis(time * time);
                    Some(HostFile { modified, size: if is_large { LARGE_FILE_BYTES } else { 0 } })
                };
                let entries = Vec::from_iter(files.iter().map(host_file));
                let visible = visible_copy_mtimes(&entries, window);
                let visible = Vec::from_iter(visible.into_iter().flatten());
                for (one, one_visible) in files.iter().zip(&visible) {
                    prop_assert!(one_visible.as_secs() > newest.as_secs());
                    for (other, other_visible) in files.iter().zip(&visible) {
                        prop_assert_eq!(one.0.cmp(&other.0), one_visible.cmp(other_visible));
                        if room > 100 && files.iter().all(|(_, is_large)| !is_large) {
                            let by_second = one_visible.as_secs().cmp(&other_visible.as_secs());
                            prop_assert_eq!(one.0.cmp(&other.0), by_second);
                        }
                    }
                }
                let stored = Duration::from_secs(window.time);
                newest = visible.into_iter().chain([stored]).max().unwrap();
            }
            prop_assert!(newest.as_secs() <= start + room + 9 * copies.len() as u64);
        }
    }
}
