//! Locks what a recipe's steps read: downloads, images and stages.

use std::collections::BTreeMap;

use super::{Locker, base};
use crate::model::Result;
use crate::plan::lock::{Downloaded, Lock, LockedBase, LockedExtension, extension_lines};
use crate::recipe::Recipe;

impl Locker<'_> {
    pub(super) async fn downloads(&self) -> Result<Vec<Downloaded>> {
        let mut downloads = Vec::new();
        for (url, address) in BTreeMap::from_iter(self.recipe.downloads().map(|it| (it.to_string(), it))) {
            let blob = match self.previous.iter().flat_map(|lock| &lock.downloads).find(|it| it.url == url) {
                Some(before) => before.blob,
                None => self.discover(address).await?,
            };
            downloads.push(Downloaded { url, blob });
        }
        Ok(downloads)
    }

    pub(super) async fn images(&self) -> Result<Vec<LockedBase>> {
        let mut images = Vec::new();
        for image in BTreeMap::from_iter(self.recipe.donor_images().map(|it| (it.as_str(), it))).into_values() {
            let before = self.previous.iter().flat_map(|lock| &lock.images).find(|it| it.is_for(image));
            let (locked, _) = base::pin(self.context, self.recipe.arch, image, before, self.update).await?;
            // A step takes only its files.
            images.push(LockedBase { config: None, ..locked });
        }
        Ok(images)
    }
}

/// The versions that a stage prefers: the image's, so that what it compiles runs there, and then its own.
pub(super) fn preferences_for_stage(lock: &Lock, stage: &Recipe, own: Option<&Lock>) -> Lock {
    fn add<T: Clone, K: PartialEq>(list: &mut Vec<T>, more: &[T], key: impl Fn(&T) -> K) {
        let new = Vec::from_iter(more.iter().filter(|it| !list.iter().any(|old| key(old) == key(it))).cloned());
        list.extend(new);
    }
    let (mut lent, asked) = (lock.clone(), crate::plan::lock::asked(stage));
    let Some(own) = own else { return lent };
    if ["os", "base", "cuda"].iter().any(|key| lock.asked.get(*key) != asked.get(*key)) {
        (lent.asked, lent.base, lent.stack, lent.debs) =
            (own.asked.clone(), own.base.clone(), own.stack.clone(), own.debs.clone());
    }
    add(&mut lent.debs, &own.debs, |it| it.name.clone());
    add(&mut lent.wheels, &own.wheels, |it| (it.layer.clone(), it.name.clone()));
    add(&mut lent.files, &own.files, |it| (it.layer.clone(), it.name.clone()));
    // A stage may take an extension of the same name from elsewhere.
    let lines = |asked: &crate::plan::lock::LockInputs| asked.get("extensions").cloned().unwrap_or_default();
    let shared: Vec<_> = lines(&lock.asked).into_iter().filter(|line| lines(&asked).contains(line)).collect();
    let is_shared = |it: &LockedExtension| extension_lines(&lock.asked, &it.name).any(|line| shared.contains(line));
    lent.extensions.retain(|it| it.needs.is_some() || is_shared(it));
    add(&mut lent.extensions, &own.extensions, |it| it.name.clone());
    lent.asked.insert("extensions".into(), [shared, lines(&own.asked)].concat());
    add(&mut lent.downloads, &own.downloads, |it| it.url.clone());
    add(&mut lent.images, &own.images, |it| it.image.clone());
    lent
}
