//! Records which images cudabox built and when it last used each, for `cache prune`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::debug;

use super::Store;
use crate::files;
use crate::model::{LogError, Result, Sha256};

/// A stored note that cudabox gave an image a tag on some Docker host.
#[derive(Serialize, Deserialize)]
pub struct BuiltImageRecord {
    /// The address of the Docker host.
    pub engine: String,
    pub id: String,
    pub tag: String,
    /// Whether the user chose the tag with `--tag`. Older records do not say.
    pub is_named_by_user: Option<bool>,
}

impl BuiltImageRecord {
    pub fn read(path: &Path) -> Option<Self> {
        let json = fs::read(path).ok_or_log("read an image record")?;
        serde_json::from_slice(&json).ok_or_log("parse an image record")
    }
}

impl Store {
    pub fn image_records_folder(&self) -> PathBuf {
        self.root().join("images")
    }

    pub fn put_image_record(&self, record: &BuiltImageRecord) -> Result<()> {
        debug!(id = record.id, tag = record.tag, "recording an image");
        let name = Sha256::of(format!("{} {} {}", record.engine, record.id, record.tag));
        self.write_json(self.image_records_folder().join(name.to_string()), record)
    }

    /// Marks an image as just used, if cudabox built it.
    pub fn mark_image_used(&self, id: &str) {
        for path in files::folder_entries(&self.image_records_folder()).map(|entry| entry.path()) {
            if BuiltImageRecord::read(&path).is_some_and(|record| record.id == id) {
                super::mark_used(&path);
            }
        }
    }
}
