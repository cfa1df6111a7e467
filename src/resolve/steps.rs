//! Locks what a recipe's steps read: the URLs that they download and the images that they copy
//! from.
//!
//! A step is a custom build instruction in the recipe, like a line of a Dockerfile. Locking records
//! a hash for each input, so that later builds get the same bytes. A blob is the size and SHA-256
//! of a file, not its content.

use std::collections::BTreeMap;

use super::Locker;
use super::base::lock_image;
use crate::model::Result;
use crate::plan::lock::{LockedBase, LockedDownload};

impl Locker<'_> {
    /// Returns the size and hash of each download. A URL in the previous lock is not fetched again.
    pub async fn lock_downloads(&self) -> Result<Vec<LockedDownload>> {
        let addresses: BTreeMap<_, _> = self
            .recipe
            .downloads()
            .map(|url| (url.to_string(), url))
            .collect();
        let mut downloads = Vec::new();
        for (url, address) in addresses {
            let previous = self
                .previous
                .iter()
                .flat_map(|lock| &lock.downloads)
                .find(|download| download.url == url);
            let blob = match previous {
                Some(previous) => previous.blob,
                None => self.download_and_hash(address).await?,
            };
            downloads.push(LockedDownload { url, blob });
        }
        Ok(downloads)
    }

    /// Locks each image that a step copies files from, in the same way as a base image.
    pub async fn lock_copied_images(&self) -> Result<Vec<LockedBase>> {
        let references: BTreeMap<_, _> = self
            .recipe
            .copy_source_images()
            .map(|image| (image.as_str(), image))
            .collect();
        let mut images = Vec::new();
        for reference in references.into_values() {
            let previous = self
                .previous
                .iter()
                .flat_map(|lock| &lock.images)
                .find(|image| image.is_for(reference));
            let (locked, _) = lock_image(
                self.context,
                self.recipe.arch,
                reference,
                previous,
                self.update,
            )
            .await?;
            // A step copies only files, so the image's configuration does not matter.
            images.push(LockedBase {
                config: None,
                ..locked
            });
        }
        Ok(images)
    }
}
