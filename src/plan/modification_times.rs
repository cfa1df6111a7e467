//! Reads the modification times of copied files, whose order tells `make` and similar tools what to
//! rebuild.

use std::collections::BTreeSet;
use std::fs;
use std::time::SystemTime;

use super::{LocalFileKind, LocalFiles};
use crate::model::{IoContext, Result};

impl LocalFiles {
    /// Returns each entry's modification time. Folders, symlinks and generated files have none.
    pub fn modification_times(&self) -> Result<Vec<Option<SystemTime>>> {
        let mut times = Vec::new();
        for (entry, kind) in &self.entries {
            let path = self.root.join(entry);
            times.push(match kind {
                // A generated file is read from somewhere other than `root`.
                LocalFileKind::File { .. } if self.source(entry) == path => Some(
                    fs::metadata(&path)
                        .and_then(|file| file.modified())
                        .io_context("read", &path)?,
                ),
                _ => None,
            });
        }
        Ok(times)
    }

    /// Returns each entry's rank by modification time. For example, the times `[30, 10, 30]` have
    /// the ranks `[1, 0, 1]`. An entry without a time gets 0.
    pub fn modification_ranks(&self) -> Result<Vec<usize>> {
        let times = self.modification_times()?;
        let distinct = Vec::from_iter(BTreeSet::from_iter(times.iter().flatten()));
        Ok(times
            .iter()
            .map(|time| distinct.partition_point(|other| Some(**other) < *time))
            .collect())
    }
}
