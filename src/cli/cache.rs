//! `cudabox cache`.

use std::time::SystemTime;

use indicatif::DecimalBytes;
use jiff::{Span, ZonedDateTime};
use serde_json::json;
use strum::IntoEnumIterator;

use super::Outcome;
use crate::host::cache::{self, Item, Kind, Limits};
use crate::host::{Context, Terminal};
use crate::model::{Cause, Finding, Result, counted};

const USUAL_AGE: &str = "30d";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show how much cudabox keeps. This is the default
    Size,
    /// Print the cache's folder
    Dir,
    /// Hash every stored file, and remove those that are damaged
    Check,
    /// Remove cudabox's own files and images: without flags, those unused for 30 days
    Prune(Prune),
}

#[derive(clap::Args)]
struct Prune {
    /// Remove what has not been used for this long, as in 12h, 30d or 6mo
    #[arg(long, value_name = "AGE", value_parser = time_before)]
    older_than: Option<SystemTime>,
    /// Remove the least recently used until this much is left, as in 50GB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_size: Option<u64>,
    /// Remove everything, also the images that were named with `build --tag`
    #[arg(long, conflicts_with_all = ["older_than", "max_size"])]
    all: bool,
    /// Leave images alone, and do not count them
    #[arg(long)]
    keep_images: bool,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
}

fn time_before(age: &str) -> Result<SystemTime, &'static str> {
    let age = age.trim().to_lowercase();
    // `6m` could be minutes or months.
    let span = age.parse::<Span>().ok().filter(|span| !span.is_negative() && !age.ends_with('m'));
    let time = span.and_then(|span| ZonedDateTime::now().checked_sub(span).ok());
    time.and_then(|time| time.timestamp().try_into().ok()).ok_or("give a number and min, h, d, w, mo or y")
}

fn size(text: &str) -> Result<u64, &'static str> {
    let size =
        text.parse::<bytesize::ByteSize>().ok().filter(|size| size.0 == 0 || text.ends_with(char::is_alphabetic));
    size.map(|size| size.0).ok_or("give a number and a unit, as in 500MB or 1.5TB")
}

pub async fn run(args: &Args, terminal: &Terminal) -> Result<Outcome> {
    let context = Context::new(terminal, true)?;
    let folder = context.settings.cache.display().to_string();
    match args.action.as_ref().unwrap_or(&Action::Size) {
        Action::Dir => Ok(Outcome::text(terminal, "folder", &folder)),
        Action::Size => {
            terminal.status("Cache", &folder);
            Ok(table(terminal, &Vec::from_iter(&cache::items(&context, true).await?)).with("folder", folder))
        }
        Action::Check => check(&context).await,
        Action::Prune(args) => prune(args, &context).await,
    }
}

async fn check(context: &Context) -> Result<Outcome> {
    let spinner = context.terminal.spinner("hashing the store");
    let (count, damaged) = cache::damaged(&context.store).await?;
    drop(spinner);
    for name in &damaged {
        let finding = Finding::error(Cause::HashMismatch, format!("{name} was damaged, and has been removed"));
        context.terminal.emit(finding.fix("the next build that needs it gets it again; if this recurs, test the disk"));
    }
    context.terminal.result(format!("{} checked, {} damaged", counted(count, "file"), damaged.len()));
    Ok(Outcome::answer(damaged.is_empty()).with("checked", count).with("damaged", damaged))
}

async fn prune(args: &Prune, context: &Context) -> Result<Outcome> {
    let limits = match (args.older_than, args.max_size.or(args.all.then_some(0))) {
        (None, None) => Limits { used_since: time_before(USUAL_AGE).ok(), bytes: None },
        (used_since, bytes) => Limits { used_since, bytes },
    };
    if !args.dry_run {
        context.store.have_alone().await?;
    }
    if let Some(engine) = context.engine().await.ok().filter(|_| !args.dry_run && !args.keep_images) {
        engine.remove_orphans().await;
    }
    let (items, mut removed) = (cache::items(context, !args.keep_images).await?, Vec::new());
    for item in limits.excess(&items) {
        let goes = !item.is_wanted(context, args.all).await? && (args.dry_run || item.remove(context).await?);
        match item.image_name() {
            Some(name) if !goes => context.terminal.status("Keeping", name + ": a container, image or name needs it"),
            Some(name) => context.terminal.status(if args.dry_run { "Unused" } else { "Removed" }, name),
            None => {}
        }
        removed.extend(goes.then_some(item));
    }
    context.terminal.result(if args.dry_run { "Would remove:" } else { "Removed:" });
    let images: Vec<_> = removed.iter().filter_map(|item| item.image_name()).collect();
    Ok(table(&context.terminal, &removed).with("removed_images", images))
}

fn table(terminal: &Terminal, items: &[&Item]) -> Outcome {
    let line = |name: String, count: usize, bytes| {
        terminal.result(format!("{name:20} {count:>7} {:>11}", DecimalBytes(bytes).to_string()));
    };
    let row = |kind: Kind| {
        let sizes: Vec<_> = items.iter().filter(|item| item.kind == kind).map(|item| item.bytes).collect();
        let bytes: u64 = sizes.iter().sum();
        if !sizes.is_empty() {
            line(kind.to_string(), sizes.len(), bytes);
        }
        json!({"kind": kind, "count": sizes.len(), "bytes": bytes})
    };
    let (kinds, bytes) = (Vec::from_iter(Kind::iter().map(row)), items.iter().map(|item| item.bytes).sum());
    line("total".into(), items.len(), bytes);
    Outcome::default().with("kinds", kinds).with("bytes", bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_and_sizes_need_a_unit_that_cannot_be_misread() {
        let hours = |age| time_before(age).map(|time| (time.elapsed().unwrap().as_secs() + 60) / 3600).ok();
        assert_eq!(["12h", " 12 Hours", "120min"].map(hours), [Some(12), Some(12), Some(2)]);
        assert_eq!(["30", "6m", "6M", "-1d", "1d ago", "99999y"].map(hours), [None; 6]);
        assert_eq!(["50GB", "1.5 kb", "1KiB", "0"].map(|text| size(text).unwrap()), [50_000_000_000, 1500, 1024, 0]);
        assert!(["50", "GB", "-1GB", "5 apples"].iter().all(|text| size(text).is_err()));
    }
}
