//! The images that were built with this cache. A label would not tell: images made `FROM` them, or pulled, have it too.

use std::path::PathBuf;

use super::files::{self, entries};
use super::{Item, Kind, Location};
use crate::host::Context;
use crate::host::docker::{ImageId, is_helper};
use crate::host::store::Claim;
use crate::model::{ImageRef, Result};

#[derive(Debug)]
pub(super) struct Own {
    id: ImageId,
    /// The names that cudabox gave it and that it still has.
    tags: Vec<ImageRef>,
    claims: Vec<PathBuf>,
    /// Whether one of `tags` was given with `--tag`.
    is_named_by_user: bool,
}

pub(super) async fn all(context: &Context) -> Result<Vec<Item>> {
    let mut items = Vec::<Item>::new();
    let mut claims: Vec<_> = entries(&context.store.claims())
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, Claim::read(&entry.path())?, entry.path())))
        .collect();
    claims.sort_by_key(|(used, ..)| std::cmp::Reverse(*used));
    for (used, claim, path) in claims {
        let engine = context.engine().await?;
        if claim.engine != engine.host() {
            continue;
        }
        let (id, tag) = (ImageRef::known(claim.id), ImageRef::known(claim.tag));
        let Some(image) = engine.image(&id).await? else {
            files::remove(&path).ok();
            continue;
        };
        let tag = engine.image(&tag).await?.is_some_and(|named| named.id == image.id).then_some(tag);
        let is_named_by_user = tag.as_ref().is_some_and(|tag| claim.is_named_by_user.unwrap_or(!is_helper(tag)));
        let earlier = items.iter_mut().find_map(|item| match &mut item.place {
            Location::Engine(own) if own.id == image.id => Some(own),
            _ => None,
        });
        match earlier {
            Some(own) => {
                own.tags.extend(tag);
                own.claims.push(path);
                own.is_named_by_user |= is_named_by_user;
            }
            None => {
                let own = Own { id: image.id, tags: tag.into_iter().collect(), claims: vec![path], is_named_by_user };
                items.push(Item { kind: Kind::Images, bytes: image.size, used, place: Location::Engine(own) });
            }
        }
    }
    Ok(items)
}

impl Own {
    pub fn name(&self) -> String {
        self.tags.first().map_or_else(|| self.id.to_string(), ImageRef::to_string)
    }

    /// Only a prune of `everything` takes an image that the user named with `--tag`.
    pub async fn is_wanted(&self, context: &Context, everything: bool) -> Result<bool> {
        if self.is_named_by_user && !everything {
            return Ok(true);
        }
        context.engine().await?.is_wanted(&self.id, self.tags.len()).await
    }

    pub async fn remove(&self, context: &Context) -> Result<bool> {
        let engine = context.engine().await?;
        for tag in &self.tags {
            engine.untag(tag).await;
        }
        engine.discard(&self.id).await;
        let is_gone = engine.image(&ImageRef::known(self.id.to_string())).await?.is_none();
        self.claims.iter().filter(|_| is_gone).try_for_each(|path| files::remove(path)).map(|()| is_gone)
    }
}
