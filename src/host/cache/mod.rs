//! All that cudabox keeps: files in its cache folder, and the images that it made. Only those are listed or removed.

mod files;
mod images;

use std::time::SystemTime;

use serde::Serialize;

pub use files::damaged;

use super::Context;
use super::store::blocking;
use crate::model::{Finding, Result, Severity};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumIter)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    #[strum(to_string = "packages and layers")]
    Files,
    #[strum(to_string = "indexes and records")]
    Indexes,
    Tools,
    /// Downloads that can be resumed, and what killed commands were writing.
    Unfinished,
    Images,
}

#[derive(Debug)]
pub struct Item {
    pub kind: Kind,
    pub bytes: u64,
    pub used: SystemTime,
    place: Location,
}

#[derive(Debug)]
enum Location {
    Disk(std::path::PathBuf),
    Engine(images::Own),
}

#[derive(Default)]
pub struct Limits {
    pub used_since: Option<SystemTime>,
    pub bytes: Option<u64>,
}

/// The most recently used first. Without Docker, the files alone.
pub async fn items(context: &Context, with_images: bool) -> Result<Vec<Item>> {
    let (cache, store) = (context.settings.cache.clone(), context.store.clone());
    let mut items = blocking(move || files::all(&cache, &store)).await;
    if with_images {
        match images::all(context).await {
            Ok(images) => items.extend(images),
            Err(error) => context.terminal.emit(Finding {
                severity: Severity::Warning,
                message: format!("images are left out: {}", error.finding.message),
                ..*error.finding
            }),
        }
    }
    items.sort_by_key(|item| std::cmp::Reverse(item.used));
    Ok(items)
}

impl Limits {
    /// Of items with the most recently used first, those that must go.
    pub fn excess<'a>(&self, items: &'a [Item]) -> &'a [Item] {
        let mut total = 0u64;
        let fits = |item: &&Item| {
            total = total.saturating_add(item.bytes);
            self.used_since.is_none_or(|time| item.used >= time)
                && self.bytes.is_none_or(|most| most > 0 && total <= most)
        };
        &items[items.iter().take_while(fits).count()..]
    }
}

impl Item {
    pub fn image_name(&self) -> Option<String> {
        if let Location::Engine(own) = &self.place { Some(own.name()) } else { None }
    }

    pub async fn is_wanted(&self, context: &Context, everything: bool) -> Result<bool> {
        if let Location::Engine(own) = &self.place { own.is_wanted(context, everything).await } else { Ok(false) }
    }

    /// False for an image that something else still needs.
    pub async fn remove(&self, context: &Context) -> Result<bool> {
        match &self.place {
            Location::Disk(path) => files::remove(path).map(|()| true),
            Location::Engine(own) => own.remove(context).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_least_recently_used_go_until_both_limits_hold() {
        let day = |number: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * number);
        let item = |(used, bytes)| Item { kind: Kind::Files, bytes, used: day(used), place: Location::Disk("".into()) };
        let items = [(9, 0), (8, 10), (7, 50), (6, 1)].map(item);
        let gone = |since: Option<u64>, bytes| Limits { used_since: since.map(day), bytes }.excess(&items).len();
        assert_eq!([gone(None, None), gone(Some(7), None), gone(None, Some(61)), gone(None, Some(59))], [0, 1, 0, 2]);
        assert_eq!([gone(Some(9), Some(60)), gone(Some(7), Some(10)), gone(None, Some(0))], [3, 2, 4]);
    }
}
