//! Lists and removes the images that were built with this cache.
//!
//! cudabox writes a record file in the cache for each image that it tags, and finds the images
//! through those files. A Docker label would not do, because pulled images and images built `FROM`
//! a labelled image have the label too.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::SystemTime;

use tracing::debug;

use super::{CacheCategory, CacheItem, CacheLocation, files};
use crate::files::folder_entries;
use crate::host::Context;
use crate::host::docker::{ImageId, is_helper_image};
use crate::host::store::BuiltImageRecord;
use crate::model::{ImageRef, LogError, Result};

/// An image that cudabox built and that Docker still has.
#[derive(Debug)]
pub(super) struct RecordedImage {
    id: ImageId,
    /// The tags that cudabox gave the image and that still point to it.
    tags: Vec<ImageRef>,
    /// The image's record files.
    record_paths: Vec<PathBuf>,
    /// Whether one of `tags` was given with `--tag`.
    is_named_by_user: bool,
}

/// An image record, with the path and the modification time of its file.
struct RecordFile {
    path: PathBuf,
    last_used: SystemTime,
    record: BuiltImageRecord,
}

/// Reads the image records, the most recently used first.
fn read_records(context: &Context) -> Vec<RecordFile> {
    let mut records = Vec::new();
    for entry in folder_entries(&context.store.image_records_folder()) {
        let path = entry.path();
        let modified = entry.metadata().and_then(|metadata| metadata.modified());
        if let Some(last_used) = modified.ok_or_log("read an image record's time")
            && let Some(record) = BuiltImageRecord::read(&path)
        {
            records.push(RecordFile {
                path,
                last_used,
                record,
            });
        }
    }
    records.sort_by_key(|file| Reverse(file.last_used));
    records
}

/// Lists the recorded images of the current Docker host, and deletes the records of images that no
/// longer exist.
pub(super) async fn list(context: &Context) -> Result<Vec<CacheItem>> {
    let mut items = Vec::<CacheItem>::new();
    for RecordFile {
        path,
        last_used,
        record,
    } in read_records(context)
    {
        let engine = context.engine().await?;
        // `record.engine` is the address of the Docker host on which the image was tagged.
        if record.engine != engine.host() {
            continue;
        }
        let id = ImageRef::new_unchecked(record.id);
        let tag = ImageRef::new_unchecked(record.tag);
        let Some(image) = engine.inspect_image(&id).await? else {
            files::remove(&path).log_error("remove the record of a deleted image");
            continue;
        };
        // This is `None` if the tag has since been removed, or moved to another image.
        let valid_tag = engine
            .inspect_image(&tag)
            .await?
            .is_some_and(|tagged| tagged.id == image.id)
            .then_some(tag);
        // Older records lack `is_named_by_user`. For those, a tag counts as the user's unless it
        // belongs to an image that cudabox built for its own use.
        let is_named_by_user = valid_tag
            .as_ref()
            .is_some_and(|tag| record.is_named_by_user.unwrap_or(!is_helper_image(tag)));
        let already_listed = items.iter_mut().find_map(|item| match &mut item.location {
            CacheLocation::Docker(recorded) if recorded.id == image.id => Some(recorded),
            _ => None,
        });
        match already_listed {
            Some(recorded) => {
                recorded.tags.extend(valid_tag);
                recorded.record_paths.push(path);
                recorded.is_named_by_user |= is_named_by_user;
            }
            None => {
                let recorded = RecordedImage {
                    id: image.id,
                    tags: valid_tag.into_iter().collect(),
                    record_paths: vec![path],
                    is_named_by_user,
                };
                items.push(CacheItem {
                    kind: CacheCategory::Images,
                    bytes: image.size,
                    last_used,
                    location: CacheLocation::Docker(recorded),
                });
            }
        }
    }
    Ok(items)
}

impl RecordedImage {
    pub fn name(&self) -> String {
        self.tags
            .first()
            .map_or_else(|| self.id.to_string(), ImageRef::to_string)
    }

    /// Returns whether a prune must keep this image. An image that the user named with `--tag` is
    /// removed only if `prune_all` is set.
    pub async fn must_keep(&self, context: &Context, prune_all: bool) -> Result<bool> {
        if self.is_named_by_user && !prune_all {
            debug!(image = self.name(), "keeping an image that the user tagged");
            return Ok(true);
        }
        let is_in_use = context
            .engine()
            .await?
            .is_image_in_use(&self.id, self.tags.len())
            .await?;
        debug!(
            image = self.name(),
            is_in_use, "checked whether an image can be pruned"
        );
        Ok(is_in_use)
    }

    /// Removes the image and its records. Returns `false` if Docker keeps it.
    pub async fn remove(&self, context: &Context) -> Result<bool> {
        let engine = context.engine().await?;
        for tag in &self.tags {
            engine.untag(tag).await;
        }
        engine.remove_untagged(&self.id).await;
        let is_gone = engine
            .inspect_image(&ImageRef::new_unchecked(self.id.to_string()))
            .await?
            .is_none();
        debug!(image = self.name(), is_gone, "pruned an image");
        if is_gone {
            for path in &self.record_paths {
                files::remove(path)?;
            }
        }
        Ok(is_gone)
    }
}
