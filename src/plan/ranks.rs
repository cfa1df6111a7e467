//! The order in which copied files were last written, by which `make` and its like decide what to rebuild.

use std::collections::BTreeSet;
use std::fs;
use std::time::SystemTime;

use super::{LocalFileKind, LocalFiles};
use crate::model::{IoContext, Result};

impl LocalFiles {
    /// For each entry that is a file, when it was last written. One that cudabox generates has no such time.
    pub fn times(&self) -> Result<Vec<Option<SystemTime>>> {
        let mut times = Vec::new();
        for (entry, kind) in &self.entries {
            let path = self.root.join(entry);
            times.push(match kind {
                LocalFileKind::File { .. } if self.source(entry) == path => {
                    Some(fs::metadata(&path).and_then(|file| file.modified()).or_cannot("read", &path)?)
                }
                _ => None,
            });
        }
        Ok(times)
    }

    /// For each entry, how many different times are older than its own. What is no file has 0.
    pub fn ranks(&self) -> Result<Vec<usize>> {
        let times = self.times()?;
        let different = Vec::from_iter(BTreeSet::from_iter(times.iter().flatten()));
        Ok(times.iter().map(|time| different.partition_point(|other| Some(**other) < *time)).collect())
    }
}
